"""The default map against closed forms: sparse galaxies, reduced shear, and the stated noise."""

import numpy as np
import pytest
import truths
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table, vstack
from catalogues import bin_catalogue, find_sky_peaks, make_map_images, run_command
from scipy import ndimage

from massmap import Catalogue, Fields, InputError, ShearMap, Spectrum, map_shear
from massmap.catalogue import patch_sample


def compute_gaussian_lens(offset, height, width):
    """Return kappa and gamma at complex offsets from a Gaussian halo."""
    u = abs(offset) ** 2 / (2 * width**2)
    kappa = height * np.exp(-u)
    return kappa, (kappa + height * np.expm1(-u) / u) * offset / offset.conj()


def compute_isothermal_lens(offset, height):
    """Return kappa and gamma of an isothermal halo with a core of 1', which fills any field."""
    s2 = abs(offset) ** 2 + 1
    return height * (s2 + 1) / (2 * s2**1.5), -height * offset**2 / (2 * s2**1.5)


def draw_positions(rng, density, side):
    return rng.uniform(-side / 2, side / 2, (round(density * side**2), 2)) @ [1, 1j]


def draw_noise(rng, z, sigma=0.27):
    return truths.draw_noise(rng, np.full(len(z), sigma))


def build_table(z, e, name="e"):
    return Table({"x": z.real, "y": z.imag, f"{name}1": e.real, f"{name}2": e.imag})


def compute_pixel_positions(finished):
    x, y = finished.wcs.pixel_to_world_values(*np.indices(finished.e.shape)[::-1])
    return x + 1j * y


@pytest.fixture
def map_table(tmp_path):
    def map_table(table, method="ks", pixel=None, smoothing=None):
        table.write(tmp_path / "table.fits", overwrite=True)
        (field,) = Fields(Catalogue(tmp_path / "table.fits"), pixel)
        rng = np.random.default_rng(0)
        return map_shear(field.shear, method, wcs=field.wcs, rng=rng, smoothing_arcmin=smoothing)

    return map_table


@pytest.mark.parametrize("method", ["ks", "iks"])
@pytest.mark.parametrize("density", [0.2, 1.5, 200])
@pytest.mark.parametrize(("pixel", "smoothing"), [(None, None), (0.3, 0.3), (None, 0.1)])
def test_the_map_is_the_true_one_under_its_stated_smoothing(
    rng, map_table, no_noise_draws, method, density, pixel, smoothing
):
    spacing = density**-0.5
    z, width = draw_positions(rng, density, 60 * spacing), 3 * spacing
    sizes = (size and size * spacing for size in (pixel, smoothing))
    actual = map_table(
        build_table(z, compute_gaussian_lens(z, 0.1, width)[1], "gamma"), method, *sizes
    )
    assert actual.smoothing_arcmin < 4.5 * spacing
    widened, offset = np.hypot(width, actual.smoothing_arcmin), compute_pixel_positions(actual)
    expected = 0.1 * (width / widened) ** 2 * np.exp(-(abs(offset) ** 2) / (2 * widened**2))
    error = (actual.e - expected)[abs(offset) < 20 * spacing]
    assert abs(error - error.mean()).max() < 0.05 * expected.max()
    assert abs(complex(*actual.peaks()[0].position)) < 2 * spacing


@pytest.mark.parametrize("method", ["wiener", "mcalens"])
def test_denoised_maps_keep_their_amplitude_on_small_pixels(rng, map_table, no_noise_draws, method):
    z = draw_positions(rng, 1, 50)
    table = build_table(z, compute_gaussian_lens(z, 0.1, 4)[1], "gamma")
    heights = [np.ptp(map_table(table, method, pixel).e) for pixel in (None, 0.4)]
    assert heights[1] == pytest.approx(heights[0], rel=0.08)


def test_sparse_pixels_have_unit_snr_and_keep_their_holes_masked(rng, map_table, no_noise_draws):
    z = draw_positions(rng, 1, 50)
    z = z[abs(z - 5) > 8]
    maps = [map_table(build_table(z, draw_noise(rng, z)), pixel=0.5) for _ in range(25)]
    actual, distance = maps[0], abs(compute_pixel_positions(maps[0]) - 5)
    assert truths.compute_rms(np.array([m.snr[actual.surveyed] for m in maps])) == pytest.approx(
        1, abs=0.04
    )
    assert not actual.surveyed[distance < 6].any()
    assert actual.surveyed[(distance > 10) & (distance < 18)].all()
    evenly_weighted = 0.27 / np.sqrt(4 * np.pi) / actual.smoothing_arcmin
    assert actual.std.max() < 1.5 * evenly_weighted


@pytest.mark.parametrize("deep_columns", [12, 60])
def test_a_far_deeper_region_does_not_change_a_cluster(rng, no_noise_draws, deep_columns):
    y, x = np.indices((96, 96))
    gamma = compute_gaussian_lens(x - 72.5 + 1j * (y - 48), 0.3, 3)[1]
    even, uneven = (
        map_shear(ShearMap(gamma, np.where(x < deep_columns, s, 0.05), x >= 0, 1.0), rng=rng).e
        for s in (0.05, 5e-5)
    )
    assert uneven.max() == pytest.approx(even.max(), rel=0.02)


@pytest.mark.parametrize("method", ["ks", "iks", "wiener", "mcalens"])
def test_reduced_shear_gives_the_map_of_the_true_shear(rng, map_table, no_noise_draws, method):
    z = draw_positions(rng, 100, 16)
    kappa, gamma = compute_isothermal_lens(z - 1 + 2j, 0.4)
    e = draw_noise(rng, z, 0.03)
    expected = map_table(build_table(z, gamma + e, "gamma"), method, 0.3, 0.3).e
    actual = map_table(build_table(z, gamma / (1 - kappa) + e), method, 0.3, 0.3).e
    assert abs(actual - expected).max() < 0.03 * expected.max()


@pytest.mark.parametrize("method", ["ks", "mcalens"])
@pytest.mark.parametrize("height", [1.3, 2.2])
def test_a_critical_lens_has_one_peak(rng, map_table, no_noise_draws, method, height):
    z = draw_positions(rng, 100, 16)
    kappa, gamma = compute_isothermal_lens(z - 1 + 2j, height)
    g = gamma / (1 - kappa)
    e = np.where(abs(g) > 1, 1 / g.conj(), g) + draw_noise(rng, z, 0.03)
    actual = map_table(build_table(z, e), method, 0.3, 0.3)
    is_peak = (ndimage.maximum_filter(actual.e, 3) == actual.e) & (actual.e > 0.2)
    (position,) = compute_pixel_positions(actual)[is_peak]
    assert abs(position - 1 + 2j) < 0.3
    assert actual.e.max() > 0.5 * height


def test_weak_fields_get_no_noisier_and_true_shear_can_be_stated(rng, map_table, tmp_path):
    z = draw_positions(rng, 10, 60)
    e = draw_noise(rng, z)
    linear = map_table(build_table(z, e, "gamma")).e
    assert map_table(build_table(z, e)).e.std() == pytest.approx(linear.std(), rel=0.025)
    stated = make_map_images(tmp_path, build_table(z, e), "--true-shear")["KAPPA_E"]
    np.testing.assert_array_equal(stated, linear)


@pytest.mark.parametrize("outlier", [999, 1e200])
def test_an_outlying_weight_changes_nothing(rng, map_table, outlier):
    z = draw_positions(rng, 10, 40)
    table = build_table(z, draw_noise(rng, z))
    table["weight"], table["e1"][0], table["e2"][0] = rng.uniform(0.5, 2, len(z)), 0.01, 0
    clean = map_table(table)
    table["weight"][0] = outlier
    np.testing.assert_allclose(map_table(table).snr, clean.snr, atol=0.1)


def test_a_heavily_weighted_low_noise_sample_does_not_set_the_noise_of_the_rest(rng, map_table):
    z = draw_positions(rng, 5, 100)
    sigma = np.where(z.real < -30, 0.05, 0.3)
    table = build_table(z, truths.draw_noise(rng, sigma))
    table["weight"] = sigma**-2
    assert map_table(table).snr_b[:, 30:].std() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize(
    ("fraction", "copies", "jitter_arcsec"), [(1, 1, 0.01), (0.05, 1, 0.01), (1, 4, 0.1), (1, 1, 4)]
)
def test_near_duplicates_are_refused(rng, map_table, monkeypatch, fraction, copies, jitter_arcsec):
    monkeypatch.setattr(patch_sample, "_MAX_GALAXIES", 5000)  # so that the sample is thinned
    z = draw_positions(rng, 20, 36)
    e, is_duplicated = draw_noise(rng, z), z.real < 36 * fraction - 18
    duplicates = [
        build_table(z + draw_noise(rng, z, jitter_arcsec / 60), e + 0.01 * copy)[is_duplicated]
        for copy in range(copies)
    ]
    table = vstack([build_table(z, e), *duplicates])
    with pytest.raises(InputError, match="listed more than once"):
        map_table(table[rng.permutation(len(table))])


def test_a_few_scattered_duplicates_and_noise_free_ones_pass(rng, map_table):
    z = draw_positions(rng, 20, 36)
    table = build_table(z, draw_noise(rng, z))
    assert map_table(vstack([table, table[:200]])).snr_b.std() < 1.15
    planes = [
        build_table(z, compute_gaussian_lens(z, height, 3)[1], "gamma") for height in (0.1, 0.11)
    ]
    assert map_table(vstack(planes)).e.max() == pytest.approx(0.105 * 9 / 10, rel=0.1)


def test_a_shape_given_to_every_failed_fit_is_dropped(rng, map_table):
    z = draw_positions(rng, 10, 40)
    e, failed = draw_noise(rng, z), rng.random(len(z)) < 0.35
    clean, corrupted = build_table(z, e)[~failed], build_table(z, np.where(failed, 1j, e))
    np.testing.assert_allclose(map_table(corrupted).snr, map_table(clean).snr, atol=1e-4)


@pytest.mark.parametrize(
    ("true_sigma", "is_refused"), [(0.05, False), (0, False), (0.07, True), (0.035, True)]
)
def test_the_noise_map_of_gridded_shear_is_checked(rng, tmp_path, true_sigma, is_refused):
    y, x = np.indices((60, 70))
    gamma = compute_gaussian_lens(x - 30.5 + 1j * (y - 30), 0.2, 3)[1]
    gamma = gamma + truths.draw_noise(rng, np.full(x.shape, true_sigma))
    sigma = np.where(rng.random(x.shape) < 0.8, 0.05, np.nan)
    g1, g2, stated = (tmp_path / f"{name}.npy" for name in ("g1", "g2", "sigma"))
    for path, image in (g1, gamma.real), (g2, gamma.imag), (stated, sigma):
        np.save(path, image)
    options = "--g2", g2, "--sigma", stated, "--components", "one", "--pixel", 1
    message = run_command("map", g1, "-o", tmp_path / "out.fits", *options)
    assert "times what the noise map says" in message if is_refused else message is None


def test_abell_370_maps_at_its_position_and_states_its_smoothing(data, tmp_path, capsys):
    images = make_map_images(tmp_path, data / "clusters/abell370.fits")
    cluster = SkyCoord(39.971, -1.582, unit="deg")
    assert find_sky_peaks(images, "SNR")[0].separation(cluster).arcmin < 0.5
    assert truths.compute_rms(images["SNR_B"][images["MASK"] > 0]) < 1.3
    printed = capsys.readouterr().out
    assert f"smoothed by {fits.getval(tmp_path / 'map.fits', 'SMOOTH'):g}'" in printed
    assert f"SNR_B: {truths.compute_rms(images['SNR_B'][images['MASK'] > 0]):.2f}" in printed


@pytest.mark.parametrize("method", ["ks", "wiener"])
def test_edges_leak_no_strong_lens_into_b_and_a_true_b_mode_stays(rng, method):
    y, x = np.indices((48, 48))
    z, mask = x + 1j * y, abs(x - 24) + abs(y - 22) < 22
    lens = compute_isothermal_lens((z - 17 - 20j) / 3, 1)[1] + truths.draw_noise(
        rng, np.full(z.shape, 0.01)
    )
    curl = 1j * compute_gaussian_lens(z - 28.3 - 25j, 0.1, 2)[1]
    options = {"rng": rng, "spectrum": Spectrum([10, 1e5], [1e-6, 1e-10])}
    alone, both, only_curl = (
        map_shear(ShearMap(gamma, 0.01, mask, 1.0), method, **options)
        for gamma in (lens, lens + curl, curl)
    )
    assert truths.compute_rms(alone.snr_b[mask]) == pytest.approx(1, abs=0.2)
    assert abs(both.b - alone.b - only_curl.b).max() < 0.05 * only_curl.b.max()


@pytest.mark.parametrize("shapes", ["ellipticity", "distortion"])
def test_calibration_ignores_outlying_weights_and_placeholders(rng, tmp_path, shapes):
    z = draw_positions(rng, 10, 30)
    table = build_table(z, draw_noise(rng, z) + 0.02)
    table["weight"], table["R"], table["c"] = rng.normal([1, 0.7, 0], 0.05, (len(z), 3)).T
    corrupted = vstack([table, table[:3000]])
    corrupted["e1"][len(z) :], corrupted["e2"][len(z) :], corrupted["R"][len(z) :] = 0, 1, 0
    corrupted.add_row([0, 0, 0.1, 0.1, 1e6, -5, 0])
    options = {"response": "R", "offset": ("c", "c"), "subtract_mean": True, "shapes": shapes}
    clean, actual = (bin_catalogue(tmp_path, t, **options).gamma for t in (table, corrupted))
    assert np.count_nonzero(abs(actual - clean) > 1e-5) == 1  # the pixel of the added galaxy


def test_an_outlying_row_does_not_coarsen_a_small_field(rng, map_table):
    z = np.r_[draw_positions(rng, 200, 6), 60 + 40j]
    actual = map_table(build_table(z, draw_noise(rng, z)))
    assert actual.pixel_arcmin <= 0.25
    assert actual.smoothing_arcmin <= 0.6


def test_the_lognormal_table_ranks_peaks_by_detection(rng, map_table):
    z = draw_positions(rng, 10, 20)
    table = build_table(z, compute_gaussian_lens(z, 0.25, 1.2)[1] + draw_noise(rng, z), "gamma")
    (peak,) = map_table(table, "lognormal", 1.0).peaks(1)
    smoothed_height = 0.25 * 1.2**2 / (1.2**2 + 1)
    assert peak.snr == pytest.approx(smoothed_height * np.sqrt(4 * np.pi * 10) / 0.27, abs=2)


@pytest.mark.parametrize("aperture_arcmin", [None, 5], ids=["pixels", "galaxies"])
def test_the_aperture_mass_of_reduced_shear_is_that_of_the_shear(
    rng, tmp_path, no_noise_draws, aperture_arcmin
):
    z = draw_positions(rng, 60, 24)
    kappa, gamma = compute_gaussian_lens(z, 0.4, 1.5)

    def map_aperture_mass(shapes, true_shear):
        build_table(z, shapes).write(path := tmp_path / "table.fits", overwrite=True)
        catalogue = Catalogue(path, true_shear=true_shear)
        (field,) = Fields(catalogue, 0.4, aperture_arcmin=aperture_arcmin)
        return map_shear(field.shear, "aperture_mass", rng=rng, aperture_arcmin=5).e

    expected = map_aperture_mass(gamma, True)
    assert map_aperture_mass(gamma / (1 - kappa), True).max() > 1.1 * expected.max()
    actual = map_aperture_mass(gamma / (1 - kappa), False)
    np.testing.assert_allclose(actual, expected, atol=0.015 * expected.max())
