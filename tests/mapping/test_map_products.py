"""The products of a map: its peaks, its picture, its header, the aperture mass and profiles."""

import shlex

import numpy as np
import pytest
import treecorr
import truths
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from catalogues import build_halo_catalogue, make_map_images, run_command
from matplotlib.figure import Figure
from scipy.integrate import quad

import massmap
from massmap.mapping.methods.aperture_mass import compute_aperture_std


def evaluate_schirmer_filter(x):
    return np.tanh(x / 0.15) / (x / 0.15) / (1 + np.exp(6 - 150 * x) + np.exp(50 * x - 47))


FILTER_AREA = quad(lambda x: 2 * x * evaluate_schirmer_filter(x), 1e-9, 1, points=[0.04, 0.94])[0]


def map_catalogue(path, method="ks", **options):
    (field,) = massmap.Fields(massmap.Catalogue(path))
    rng = np.random.default_rng(0)
    return massmap.map_shear(field.shear, method, rng=rng, wcs=field.wcs, **options)


def test_the_aperture_mass_equals_a_direct_sum_over_galaxies(rng, tmp_path):
    table, _ = build_halo_catalogue(rng, ra=0.1, dec=70, noise=0.25)
    images = make_map_images(
        tmp_path, table, "--method", "aperture_mass", "--aperture", 8, "--true-shear"
    )
    galaxies, expected = SkyCoord(table["ra"], table["dec"], unit="deg"), []
    y, x = np.array(np.nonzero(images["MASK"]))[:, ::40]
    for centre in images["WCS"].pixel_to_world(x, y):
        near = (distance := galaxies.separation(centre).arcmin / 8) < 1
        from_west = galaxies[near].position_angle(centre).radian + np.pi / 2
        rotated = -(table["e1"] + 1j * table["e2"])[near] * np.exp(-2j * from_west)
        weights = table["weight"][near]
        expected.append(
            np.average(
                rotated * evaluate_schirmer_filter(distance[near]) / FILTER_AREA, weights=weights
            )
        )
    actual = (images["KAPPA_E"] + 1j * images["KAPPA_B"])[y, x]
    assert np.std(actual - expected) < 0.005 * np.std(expected)


def test_the_gridded_aperture_mass_equals_a_sum_over_pixels(rng):
    sigma, mask = rng.uniform(1, 2, (20, 26)), rng.random((20, 26)) > 0.2
    shear = massmap.ShearMap(truths.draw_noise(rng, sigma), sigma, mask, 2.0)
    actual, (y, x) = massmap.aperture_mass(shear, 11), np.indices(mask.shape)
    for position in (0, 0), (9, 13), (19, 4):
        offset = x - position[1] + 1j * (y - position[0])
        inside, weight = abs(offset) < 5.5, mask / sigma**2
        q = (
            evaluate_schirmer_filter((abs(offset) / 5.5).clip(1e-9, 1))
            / FILTER_AREA
            * inside
            * (offset != 0)
        )
        scale = 97 / (np.pi * 5.5**2) / (weight * inside).sum()  # a full aperture has 97 pixels
        expected = -scale * (weight * q * shear.gamma * np.exp(-2j * np.angle(offset))).sum()
        assert actual.complex[position] == pytest.approx(expected, rel=1e-3)
        noise = scale * np.linalg.norm(weight * q * sigma)
        assert compute_aperture_std(shear.footprint, 11)[position] == pytest.approx(noise, rel=1e-3)


@pytest.mark.parametrize("method", ["ks", "wiener", "aperture_mass"])
def test_pure_noise_has_unit_variance_and_the_expected_false_peaks(rng, tmp_path, method):
    x, y = rng.uniform(0, 330, (2, 400_000))
    e1, e2 = rng.normal(0, 0.25, (2, len(x)))
    np.savetxt(tmp_path / "cl.txt", [[10, 1e-8], [10_000, 1e-9]])
    prior = ["--spectrum", tmp_path / "cl.txt"] if method == "wiener" else []
    table = Table({"x": x, "y": y, "e1": e1, "e2": e2})
    images = make_map_images(tmp_path, table, "--method", method, "--pixel", 1, *prior)
    assert np.std([images["SNR"], images["SNR_B"]]) == pytest.approx(1, abs=0.03)
    peaks = Table.read(tmp_path / "map_peaks.csv")
    for min_snr in (3, 3.5):
        above = peaks[peaks["snr"] > min_snr]
        expected = above["expected_false"][-1]
        print(f"{method}: {len(above)} peaks above {min_snr}, for {expected} expected")
        assert abs(len(above) - expected) < 3 * np.sqrt(expected) + 1


def test_a_profile_recovers_a_halo(rng, tmp_path):
    table, halo = build_halo_catalogue(rng, ra=359.9, dec=-80, noise=0.01)
    table.write(tmp_path / "halo.fits")
    edges = np.linspace(1, 13, 25) * units.arcmin
    profile = massmap.shear_profile(massmap.Catalogue(tmp_path / "halo.fits"), halo, edges)
    u = 0.5 * (profile["radius"] / 2) ** 2
    expected = 0.3 * (-np.expm1(-u) / u - np.exp(-u)) / (1 - 0.3 * np.exp(-u))
    assert np.std((profile["gt"] - expected) / profile["gt_err"]) < 1.3
    np.testing.assert_allclose(profile["gt"], expected, atol=0.004)
    assert abs(profile["gx"] / profile["gx_err"]).max() < 3.5


def test_cosmos_agrees_with_treecorr_and_with_its_x_ray_groups(data, tmp_path):
    make_map_images(tmp_path, data / "cosmos/catalogue.fits", "--profile", 1)
    peaks, profile = (Table.read(tmp_path / f"map_{name}.csv") for name in ("peaks", "profile"))
    rows = Table.read(data / "cosmos/catalogue.fits")
    degrees = {"ra_units": "deg", "dec_units": "deg"}
    reference = treecorr.NGCorrelation(
        min_sep=0.5, max_sep=20, nbins=10, sep_units="arcmin", brute=True
    )
    shapes = {"g1": rows["e1"], "g2": rows["e2"], "w": rows["weight"]}
    reference.process(
        treecorr.Catalog(ra=peaks["ra"][:1], dec=peaks["dec"][:1], **degrees),
        treecorr.Catalog(ra=rows["ra"], dec=rows["dec"], **shapes, **degrees),
        num_threads=1,
    )
    np.testing.assert_allclose(profile["gt"], reference.xi, atol=2e-5)
    np.testing.assert_allclose(profile["gx"], reference.xi_im, atol=2e-5)
    np.testing.assert_allclose(profile["gt_err"], np.sqrt(reference.varxi), rtol=0.1)

    groups = Table.read(data / "cosmos/xray_groups.csv")
    groups = SkyCoord(groups["ra"], groups["dec"], unit="deg")

    def is_near_group(positions):
        coordinates = SkyCoord(positions["ra"], positions["dec"], unit="deg")
        return coordinates.match_to_catalog_sky(groups)[1].arcmin < 2

    matched, chance = is_near_group(peaks).sum(), is_near_group(rows[::50]).mean() * len(peaks)
    print(f"{matched} of {len(peaks)} peaks are within 2' of a group; chance gives {chance:.1f}")
    assert matched > chance + 3 * np.sqrt(chance)


def test_a_header_reproduces_its_map(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_halo_catalogue(rng, noise=0.2)[0].write("géants d'été.fits")
    options = shlex.split("--method wiener --cut 'weight > 0.6' --m 0.1 --seed 7 --frame west")
    assert run_command("map", "géants d'été.fits", "-o", "a.fits", *options) is None
    header, first = fits.getheader("a.fits"), fits.getdata("a.fits", "SNR")
    assert (header["CUTS"], header["CAL_DIV"], header["SEED"]) == ("weight > 0.6", 1.1, 7)
    command = shlex.split(header["COMMAND"].encode().decode("unicode_escape"))
    assert run_command(*command[1:], "--overwrite") is None
    assert np.array_equal(fits.getdata("a.fits", "SNR"), first)
    assert (
        run_command("map", "géants d'été.fits", "-o", "b.fits", *options, "--spectrum", "a.fits")
        is None
    )
    np.testing.assert_allclose(fits.getdata("b.fits", "SNR"), first, atol=1e-4)


def test_a_picture_may_be_a_pdf_or_go_on_a_users_axes(rng, tmp_path):
    table, halo = build_halo_catalogue(rng, noise=0.2)
    make_map_images(tmp_path, table, "--picture", "pdf")
    assert (tmp_path / "map.pdf").read_bytes().startswith(b"%PDF")
    kappa, figure = map_catalogue(tmp_path / "catalogue.fits"), Figure()
    for ax in figure.add_subplot(121), figure.add_subplot(122, projection=kappa.wcs):
        assert massmap.plot_map(kappa, ax, positions=([halo.ra.deg], [halo.dec.deg])) is figure
        peaks, marker = (line.get_xydata()[0] for line in ax.lines)
        assert len(ax.images) == 1 and np.hypot(*(marker - peaks)) < 1.5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--aperture", 5], "--method aperture_mass"),
        (["--method", "aperture_mass", "--aperture", 0.1], "2 to 200 pixels"),
        (["--method", "aperture_mass", "--smoothing", 2], "not smoothed"),
        (["--profile", "top"], "a peak's rank"),
        (["--profile", 99], "peaks are listed"),
        (["--profile", "10,10"], "no galaxy lies"),
        (["--profile", 1, "--radii", "3,1"], "two or more that rise"),
    ],
)
def test_invalid_options_are_refused(rng, tmp_path, options, cause):
    build_halo_catalogue(rng, count=3000, noise=0.2)[0].write(tmp_path / "halo.fits")
    assert cause in run_command(
        "map", tmp_path / "halo.fits", "-o", tmp_path / "map.fits", *options
    )
    assert [path.name for path in tmp_path.iterdir()] == ["halo.fits"]
