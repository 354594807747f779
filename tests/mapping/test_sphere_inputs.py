"""Sign conventions, fill values and projections of shear maps; tile noise; profile centres."""

import healpy
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from healpix_maps import build_disc_mask, compute_halo, draw_convergence, write_maps
from skies import shear_of

import massmap
from massmap import GriddedShear, HealpixShear, InputError, SphericalFields
from massmap.cli.map_tables import PeakList, ProfileRequest
from massmap.mapping.methods import registry as methods

NSIDE = 32
FOOTPRINT = build_disc_mask(NSIDE, 20, -30, 70)


def simulate_shear(rng, *, is_skewed=True, noise=1e-3):
    """Return (Q, U) within FOOTPRINT, and 0 outside it."""
    shear = shear_of(draw_convergence(rng, NSIDE, is_skewed)) + rng.normal(
        0, noise, (2, FOOTPRINT.size)
    )
    return shear * FOOTPRINT


def write_shear(path, shear, **options):
    return write_maps(path, dict(zip(("g1", "g2"), shear, strict=True)), **options)


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_convention_is_inferred_and_shared_with_a_noisy_bin(rng, tmp_path, signs):
    bins = [simulate_shear(rng, noise=noise) for noise in (1e-3, 0.1)]
    paths = [
        write_shear(tmp_path / f"{i}.fits", b * np.c_[list(signs)]) for i, b in enumerate(bins)
    ]
    fields = SphericalFields([HealpixShear(path) for path in paths])
    for actual, (q, u) in zip(fields, bins, strict=True):
        np.testing.assert_allclose(actual.gamma, -q + 1j * u, atol=1e-7)


def test_undetermined_convention_requires_a_frame_or_a_header_card(rng, tmp_path):
    gaussian = write_shear(tmp_path / "gaussian.fits", -simulate_shear(rng, is_skewed=False))
    with pytest.raises(InputError, match=r"give --frame healpix or --frame east \("):
        SphericalFields(HealpixShear(gaussian))
    q, u = noise = simulate_shear(rng, noise=0.1)
    lensed = simulate_shear(rng, is_skewed=False) * [[-1], [1]]
    healpy.write_map(tmp_path / "default.fits", lensed, dtype=np.float32)
    with pytest.raises(InputError, match="--frame west"):
        SphericalFields(HealpixShear(tmp_path / "default.fits"))
    for card, sign in ("COSMO", 1), ("IAU", -1):
        path = write_shear(tmp_path / f"{card}.fits", noise, extra_header=[("POLCCONV", card)])
        (actual,) = SphericalFields(HealpixShear(path))
        np.testing.assert_allclose(actual.gamma, -q + 1j * sign * u, atol=1e-7)


def test_source_bins_in_different_conventions_are_refused(rng, tmp_path):
    shear = simulate_shear(rng)
    bins = [HealpixShear(write_shear(tmp_path / f"{s}.fits", s * shear)) for s in (1, -1)]
    with pytest.raises(InputError, match="another sign convention"):
        list(SphericalFields(bins))


@pytest.mark.parametrize("fill", [(0, 0), (-2e-5, 3e-6), (-1, -1), (1, 1)])
@pytest.mark.parametrize("has_sigma", [False, True])
def test_any_fill_value_is_masked(rng, tmp_path, fill, has_sigma):
    g1, g2 = np.where(FOOTPRINT, simulate_shear(rng), np.c_[list(fill)])
    maps = {"g1": g1, "g2": g2} | ({"sigma": np.full_like(g1, 1e-3)} if has_sigma else {})
    actual = HealpixShear(write_maps(tmp_path / "shear.fits", maps), components="one").read()
    np.testing.assert_array_equal(actual.mask, FOOTPRINT)


def test_rounded_shear_has_no_fill_value(rng, tmp_path):
    g1, g2 = rng.normal(0, 0.01, (2, FOOTPRINT.size)).round(2)
    path = write_maps(tmp_path / "shear.fits", {"g1": g1, "g2": g2, "counts": np.ones_like(g1)})
    assert HealpixShear(path).read().mask.all()


@pytest.mark.parametrize("kind", ["mask", "weights", "counts", "sigma"])
@pytest.mark.parametrize("fill", [0, -1, healpy.UNSEEN])
def test_a_third_map_under_default_names_is_not_read_as_shear(rng, tmp_path, kind, fill):
    uniform = rng.random(FOOTPRINT.size)
    third = {
        "mask": 1,
        "weights": uniform,
        "counts": (50 * uniform).round(),
        "sigma": uniform / 100,
    }
    maps = [*simulate_shear(rng), np.where(FOOTPRINT, third[kind], fill)]
    healpy.write_map(tmp_path / "shear.fits", maps, dtype=np.float32)
    with pytest.raises(InputError, match="U_POLARISATION is read as e2"):
        HealpixShear(tmp_path / "shear.fits", frame="healpix").read()


def read_grid(directory, rng, projection, matrix_arcmin, y_offset=0):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = [f"RA---{projection}", f"DEC--{projection}"] if projection else ["X", "Y"]
    wcs.wcs.cd, wcs.wcs.crpix = np.divide(matrix_arcmin, 60), [20.5, 20.5 - y_offset]
    paths = [directory / f"{name}.fits" for name in ("g1", "g2", "counts")]
    for path, image in zip(
        paths, [*rng.normal(0, 0.01, (2, 40, 40)), np.ones((40, 40))], strict=True
    ):
        fits.writeto(path, image, wcs.to_header())
    source = GriddedShear(*paths[:2], counts=paths[2], pixel_arcmin=None if projection else 1)
    return source.read().shear


@pytest.mark.parametrize(
    ("projection", "matrix", "y_offset", "expected"),
    [
        ("CAR", [[-1, 0], [0, 1]], 0, 1),
        ("CAR", [[-2, 0], [0, 1]], -3600, 1),  # cos(60 degrees) = 1/2
        ("MER", [[-1, 0], [0, 1]], 60 * np.degrees(np.arccosh(2)), 0.5),  # at Dec 60
        ("TAN", [[-0.6, 0.8], [0.8, 0.6]], 0, 1),
        ("TAN", [[-37.5, 0], [0, 37.5]], 0, 37.5),
        ("", [[1, 0], [0, 1]], 0, 1),
    ],
)
def test_pixel_size_is_measured_on_the_sky(rng, tmp_path, projection, matrix, y_offset, expected):
    actual = read_grid(tmp_path, rng, projection, matrix, y_offset).pixel_arcmin
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("projection", "matrix", "y_offset"),
    [
        ("CAR", [[-1, 0], [0, 1]], -3600),
        ("CEA", [[-1, 0], [0, 1]], 1500),
        ("TAN", [[-1, 0], [0, 1]], 2400),
        ("TAN", [[-1, 0.28], [0, 0.96]], 0),
        ("TAN", [[-1, 0], [0, 1.1]], 0),
        ("MER", [[-60, 0], [0, 60]], 60),
        ("AIT", [[-540, 0], [0, 540]], 0),
        ("", [[1, 0], [0, 2]], 0),
    ],
)
def test_distorted_grids_are_refused(rng, tmp_path, projection, matrix, y_offset):
    with pytest.raises(InputError, match=r"reproject|regrid"):
        read_grid(tmp_path, rng, projection, matrix, y_offset)


def test_stitched_tiles_have_their_stated_noise(rng, monkeypatch):
    # Without inpainting the method is linear and fast; the tiles' noise alone gives 0.85 here.
    linear = methods.Method("Tiled KS", massmap.kaiser_squires)
    monkeypatch.setitem(methods.METHODS, "iks", linear)
    mask = build_disc_mask(64, 10, -30, 22)
    noise = rng.normal(0, 0.01, (mask.size, 2)) @ [1, 1j]
    shear = massmap.SphericalShear(noise, 0.01, mask, frame="west")
    tiled, exact = (massmap.map_sphere(shear, method, rng=rng) for method in ("iks", "ks"))
    actual, expected = (np.std([m.snr[mask], m.snr_b[mask]]) for m in (tiled, exact))
    assert actual == pytest.approx(expected, abs=0.05)


def test_profile_of_a_healpix_peak_is_centred_on_the_lens(rng, tmp_path):
    centre = 0.02, -60.05
    ra, dec = (centre + rng.uniform(-0.6, 0.6, (40_000, 2)) * [2, 1]).T
    gamma = 5 * compute_halo(ra, dec, centre, 2 / 60)[1] + rng.normal(0, 0.05, (len(ra), 2)) @ [
        1,
        1j,
    ]
    columns = {"ra": ra % 360, "dec": dec, "gamma1": gamma.real, "gamma2": gamma.imag}
    Table(columns).write(tmp_path / "galaxies.fits")
    catalogue = massmap.Catalogue(tmp_path / "galaxies.fits", frame="west")
    fields = SphericalFields(catalogue, 256)
    finished = massmap.map_sphere(next(iter(fields)), rng=rng)
    peak = finished.peaks()[0]

    profile = massmap.shear_profile(catalogue, peak, [1, 2, 3, 4])

    def measure_offset_arcmin(position):
        return SkyCoord(*position, unit="deg").separation(SkyCoord(*centre, unit="deg")).arcmin

    assert measure_offset_arcmin(profile.meta["centre"]) < 0.3
    assert measure_offset_arcmin(peak.position) > 2
    peaks = PeakList()
    peaks.add_map(0, finished)
    request = ProfileRequest.from_options(["1"], [1, 2, 3, 4])
    request.write([tmp_path / "profile.csv"], fields.catalogues, peaks)
    np.testing.assert_allclose(Table.read(tmp_path / "profile.csv")["gt"], profile["gt"])
