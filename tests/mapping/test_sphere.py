"""HEALPix maps, against healpy, dense algebra and a halo whose shear is known in closed form."""

import csv

import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from catalogues import run_command
from healpix_maps import SPECTRUM, build_disc_mask, compute_halo, draw_convergence, write_maps
from skies import shear_of

import massmap
from massmap.catalogue.spherical_tiles import cover_with_tiles
from massmap.mapping.methods.method import Method
from massmap.mapping.methods.registry import METHODS

FROM_HEALPIX = {"healpix": (1, 1), "west": (-1, 1), "east": (-1, -1)}


def run_map_command(directory, *arguments):
    assert run_command("map", *arguments, "-o", directory / "map.fits", "--overwrite") is None
    return fits.getdata(directory / "map.fits")


@pytest.fixture(scope="module")
def survey():
    """Q, U and the galaxies in each pixel of a disc, at nside 64."""
    rng = np.random.default_rng(2)
    counts = rng.poisson(5000, 12 * 64**2) * build_disc_mask(64, 20, -30, 60)
    noise = 0.26 * rng.normal(size=(2, len(counts))) / np.sqrt(counts.clip(1))
    q, u = (shear_of(draw_convergence(rng, 64, skewed=True)) + noise) * (counts > 0)
    return {"Q": q, "U": u, "N": counts}


@pytest.mark.parametrize("lmax", [None, 40])
def test_kaiser_squires_equals_healpys(rng, lmax):
    q, u = rng.normal(size=(2, 12 * 32**2)) * (mask := build_disc_mask(32, 100, 60, 70))
    shear = massmap.SphericalShear(q + 1j * u, 1.0, mask, frame="healpix")
    actual = massmap.spherical_kaiser_squires(shear, lmax)
    ell = np.arange((lmax or 95) + 1)
    gain = np.sqrt(ell * (ell + 1) / ((ell + 2) * (ell - 1)).clip(1)) * (ell > 1)
    _, *modes = healpy.map2alm([0 * q, q, u], lmax, iter=0)
    for image, mode in zip((actual.e, actual.b), modes, strict=True):
        expected = healpy.alm2map(healpy.almxfl(mode, gain), 32)
        assert abs(image - expected).max() < 1e-4 * expected.std()


def test_wiener_equals_dense_algebra(rng):
    ell, m = healpy.Alm.getlm(23)
    columns, variances = [], []
    for index, phase in (
        (i, p) for i in np.flatnonzero(ell > 1) for p in (1, 1j)[: 1 + (m[i] > 0)]
    ):
        modes = phase * (np.arange(len(ell)) == index).astype(complex)
        lensed = modes * np.sqrt(
            (ell[index] + 2) * (ell[index] - 1) / (ell[index] * (ell[index] + 1))
        )
        as_e, as_b = (
            healpy.alm2map_spin(x, 8, 2, 23) for x in ([lensed, 0 * modes], [0 * modes, lensed])
        )
        columns.append([healpy.alm2map(modes, 8), np.ravel(as_e), np.ravel(as_b)])
        variances.append(SPECTRUM(ell[index]) / (1 + (m[index] > 0)))
    to_map, *parts = (np.transpose(part) for part in zip(*columns, strict=True))
    mask, sigma = build_disc_mask(8, 30, 40, 100), 3e-4 * np.exp(rng.normal(size=768))
    data = 1e-3 * rng.normal(size=(2, 768))
    lens, precision = np.hstack(parts), np.tile(mask / sigma**2, 2)
    matrix = np.diag(1 / np.tile(variances, 2)) + lens.T * precision @ lens
    e, b = np.linalg.solve(matrix, lens.T @ (precision * data.ravel())).reshape(2, -1) @ to_map.T
    shear = massmap.SphericalShear(data[0] + 1j * data[1], sigma, mask, frame="healpix")
    actual = massmap.spherical_wiener(shear, SPECTRUM)
    assert max((actual.e - e).std(), (actual.b - b).std()) < 2e-3 * e.std()


@pytest.mark.parametrize(
    ("frame", "centre"), [("healpix", (0, 90)), ("west", (70, -89)), ("east", (359.8, 20))]
)
def test_a_halo_is_found_at_the_poles_and_across_ra_zero(rng, tmp_path, frame, centre):
    lon, lat = healpy.pix2ang(128, np.arange(12 * 128**2), lonlat=True)
    kappa, gamma = compute_halo(lon, lat, centre, 1.5)
    e1, e2 = np.array(FROM_HEALPIX[frame])[:, None] * [-gamma.real, gamma.imag]
    path = write_maps(tmp_path / "shear.fits", {"g1": e1, "g2": e2})
    maps = run_map_command(tmp_path, path, "--frame", frame, "--smoothing", 0)
    near = kappa > 0.02
    assert abs(maps["KAPPA_E"] - kappa)[near].max() < 0.005

    near = healpy.query_disc(1024, healpy.ang2vec(*centre, lonlat=True), np.radians(14))
    lon, lat = healpy.pix2ang(1024, rng.choice(near, 60_000, replace=False), lonlat=True)
    kappa, gamma = compute_halo(lon, lat, centre, 1.5)
    shapes = gamma / (1 - kappa) + rng.normal(0, 0.005, (len(lon), 2)) @ [1, 1j]
    e1, e2 = np.array(FROM_HEALPIX[frame])[:, None] * [-shapes.real, shapes.imag]
    Table({"ra": lon, "dec": lat, "e1": e1, "e2": e2}).write(tmp_path / "galaxies.fits")
    run_map_command(tmp_path, tmp_path / "galaxies.fits", "--frame", frame, "--nside", 128)
    with (tmp_path / "map_peaks.csv").open() as file:
        top = max(csv.DictReader(file), key=lambda peak: float(peak["kappa"]))
    actual = SkyCoord(float(top["ra"]), float(top["dec"]), unit="deg")
    assert actual.separation(SkyCoord(*centre, unit="deg")).deg < 0.8
    smoothed = 0.1 / (1 + (27 / 90) ** 2)
    assert fits.getdata(tmp_path / "map.fits")["KAPPA_E"].max() == pytest.approx(smoothed, rel=0.05)


def test_every_layout_of_healpys_gives_one_map_which_healpy_opens(survey, tmp_path):
    expected = run_map_command(tmp_path, write_maps(tmp_path / "ring.fits", survey))[
        "KAPPA_E"
    ].copy()
    opened, header = healpy.read_map(tmp_path / "map.fits", ["KAPPA_E"], h=True)
    assert np.array_equal(opened, expected) and dict(header)["ORDERING"] == "RING"
    assert (opened[~build_disc_mask(64, 20, -30, 66)] == healpy.UNSEEN).all()
    unseen = {name: np.where(survey["N"] > 0, v, healpy.UNSEEN) for name, v in survey.items()}
    nested = {name: healpy.reorder(values, r2n=True) for name, values in unseen.items()}
    for name, values in nested.items():
        np.save(tmp_path / f"{name}.npy", values)
    q, u, n = (tmp_path / f"{name}.npy" for name in nested)
    for arguments in (
        [write_maps(tmp_path / "partial.fits", nested, nest=True, partial=True)],
        [
            write_maps(
                tmp_path / "iau.fits",
                survey | {"U": -survey["U"]},
                extra_header=[("POLCCONV", "IAU")],
            )
        ],
        [q, "--g2", u, "--counts", n, "--ordering", "nested"],
    ):
        np.testing.assert_allclose(
            run_map_command(tmp_path, *arguments)["KAPPA_E"], expected, atol=1e-7
        )
    assert len(run_map_command(tmp_path, tmp_path / "ring.fits", "--nside", 16)) == 12 * 16**2


@pytest.mark.parametrize("frame", ["west", "east"])
def test_the_sign_check_names_the_frame(survey, tmp_path, frame):
    first, second = FROM_HEALPIX[frame]
    path = write_maps(
        tmp_path / "in.fits", survey | {"Q": first * survey["Q"], "U": second * survey["U"]}
    )
    assert f"--frame {frame}" in run_command("map", path, "-o", tmp_path / "map.fits")


def test_bad_maps_get_one_line_that_names_the_cause(survey, tmp_path):
    good, output = write_maps(tmp_path / "good.fits", survey), tmp_path / "map.fits"
    coarse = write_maps(tmp_path / "coarse.fits", {"mask": np.ones(12 * 32**2)})
    galactic = write_maps(tmp_path / "galactic.fits", {"mask": np.ones(12 * 64**2)}, coord="G")
    misnamed = write_maps(tmp_path / "nested.fits", survey, nest=True, coord="C")
    wrong_nside = write_maps(tmp_path / "nside.fits", survey)
    fits.setval(wrong_nside, "NSIDE", value=32, ext=1)
    (truncated := tmp_path / "cut.fits").write_bytes(good.read_bytes()[:300_000])
    np.save(shuffled := tmp_path / "mask.npy", healpy.reorder(1.0 * (survey["N"] > 0), r2n=True))
    overstated = write_maps(
        tmp_path / "overstated.fits", {"sigma": 0.4 / np.sqrt(survey["N"].clip(1))}
    )
    for arguments, cause in (
        ([good, "--mask", coarse], "coarse.fits has nside 32"),
        ([misnamed, "--mask", galactic], "COORDSYS = G"),
        ([good, "--mask", shuffled], "mask.npy is read as RING"),
        ([misnamed], "lie in RING order"),
        ([wrong_nside], "NSIDE = 32 and 49,152 pixels"),
        ([truncated], "cut.fits cannot be read to its end"),
        ([good, "--nside", 100], "power of two"),
        ([good, "--nside", 128], "at most"),
        ([good, "--cut", "N > 1"], "does not apply to HEALPix"),
        ([good, "--sigma", overstated, "--components", "one"], "times what the noise map says"),
        ([coarse], "not clear which maps"),
    ):
        assert cause in run_command("map", *arguments, "-o", output)
    assert not list(tmp_path.glob("map*"))


@pytest.mark.parametrize(("method", "nside"), [("ks", 128), ("wiener", 32), ("wiener", 128)])
def test_noise_has_unit_signal_to_noise(rng, method, nside):
    mask = build_disc_mask(nside, 10, 70, 70 if nside == 32 else 16)
    sigma = (
        0.02 * np.exp(0.3 * rng.normal(size=len(mask))) * (1 + build_disc_mask(nside, 10, 70, 8))
    )
    noise = sigma * (rng.normal(size=(len(mask), 2)) @ [1, 1j])
    shear = massmap.SphericalShear(noise, sigma, mask, frame="west")
    white = massmap.Spectrum([1, 2000], [1e-8, 1e-8])
    actual = massmap.map_sphere(shear, method, rng=rng, spectrum=white)
    assert np.std([actual.snr[mask], actual.snr_b[mask]]) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("density", [0.3, 1, 20])
def test_pixels_that_are_empty_by_chance_do_not_dilute_the_map(rng, density):
    kappa, counts = draw_convergence(rng, 64), rng.poisson(density, 12 * 64**2)
    q, u = shear_of(kappa)
    shear = massmap.SphericalShear(q + 1j * u, 1.0, counts > 0, frame="healpix")
    actual = massmap.map_sphere(shear, rng=rng, smoothing_arcmin=120).e
    expected = healpy.smoothing(healpy.remove_dipole(kappa), sigma=np.radians(2))
    assert np.polyfit(expected, actual, 1)[0] == pytest.approx(1, abs=0.03)


def test_stitched_tiles_have_no_seams_and_keep_the_largest_scales(rng, no_noise_draws):
    kappa, mask = draw_convergence(rng, 128), build_disc_mask(128, 355, 80, 12)
    kappa += (
        0.05
        * compute_halo(*healpy.pix2ang(128, np.arange(len(mask)), lonlat=True), (355, 80), 4)[0]
    )
    q, u = shear_of(kappa) + rng.normal(0, 1e-3, (2, len(mask)))
    shear = massmap.SphericalShear(q + 1j * u, 1e-3, mask, frame="healpix")
    stitched, plain = (massmap.map_sphere(shear, method, rng=rng) for method in ("iks", "ks"))
    near = np.zeros_like(mask)
    tiles = list(cover_with_tiles(stitched.surveyed, 30.0))
    for tile in tiles:
        outside = tile.compute_distance(*healpy.pix2ang(128, tile.pixels, lonlat=True))
        near[tile.pixels[abs(outside) < 0.7]] = True
    inner, expected = (
        build_disc_mask(128, 355, 80, 9),
        healpy.smoothing(kappa, sigma=np.radians(27 / 60)),
    )
    error = stitched.e - expected - np.mean((stitched.e - expected)[inner])
    assert len(tiles) > 2
    assert np.sqrt(np.mean(error[inner & near] ** 2)) < 1.15 * error[inner & ~near].std()
    assert error[inner].std() < max(
        1.5 * (plain.e - expected)[inner].std(), 0.25 * expected[inner].std()
    )


@pytest.mark.parametrize("flag", ["is_convolution", "is_filtered"])
def test_a_registered_method_is_not_replaced_by_a_built_in_one(flag, rng, monkeypatch):
    def negate_kaiser_squires(shear):
        return massmap.kaiser_squires(massmap.ShearMap.on(shear.footprint, -shear.gamma))

    monkeypatch.setitem(
        METHODS, "negated", Method("Negated", negate_kaiser_squires, **{flag: True})
    )
    mask = build_disc_mask(64, 20, -30, 10)
    gamma = rng.normal(0, 0.01, (len(mask), 2)) @ [1, 1j] * mask
    shear = massmap.SphericalShear(gamma, 0.01, mask, frame="healpix")
    actual, ks = (massmap.map_sphere(shear, name, rng=rng).e[mask] for name in ("negated", "ks"))
    assert np.corrcoef(actual, ks)[0, 1] < 0
