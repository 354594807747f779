"""The statistics of one map, against brute force, closed forms and another code."""

from functools import partial

import numpy as np
import pytest
import truths
from scipy import ndimage, stats

import massmap
from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint
from massmap.core.starlet import compute_white_noise_levels
from massmap.statistics.histogram import Quantiles, Rebinned
from massmap.statistics.l1_norm import L1Norm
from massmap.statistics.peak_counts import StarletPeaks
from massmap.statistics.signal_to_noise import compute_gaussian_snr, compute_starlet_snr


def compute_brute_force_snr(transform, kappa, sigma, mask):
    """Return S/N, whose noise variance is the sum of the squared responses to each pixel."""
    filled = np.where(mask, sigma, sigma[mask].max())
    impulses = np.diag(filled.ravel()).reshape(-1, *mask.shape)
    return transform(kappa) / np.sqrt(sum(transform(impulse) ** 2 for impulse in impulses))


def count_brute_force_peaks(transform, kappa, sigma, mask):
    snr = compute_brute_force_snr(transform, kappa, sigma, mask)
    heights = [plane[tuple(truths.find_peaks(plane, mask).T)] for plane in snr]
    return [np.histogram(h, np.linspace(-2, 6, 21))[0] for h in heights]


@pytest.mark.parametrize("shape", [(24, 30), (25, 19)])
def test_peak_counts_equal_brute_force(rng, shape):
    sigma, mask = rng.uniform(0.5, 2, shape), rng.random(shape) > 0.2
    kappa = rng.normal(0, 2, shape)
    expected = count_brute_force_peaks(lambda k: truths.compute_starlet(k, 5), kappa, sigma, mask)
    np.testing.assert_array_equal(massmap.starlet_peaks(kappa, sigma, mask), expected)
    (expected,) = count_brute_force_peaks(
        lambda k: ndimage.gaussian_filter(k, 1.5)[None], kappa, sigma, mask
    )
    counts = massmap.gaussian_peaks(kappa, sigma, mask, 0.5, smoothing_arcmin=0.75)
    assert expected.sum() > 5
    np.testing.assert_array_equal(counts, expected)


def test_a_plateau_is_not_a_peak():
    kappa = np.zeros((9, 9))
    kappa[2, 2:4] = kappa[6, 6] = kappa[0, 7] = 1.1
    counts = massmap.gaussian_peaks(kappa, 1.0, np.ones((9, 9)), smoothing_arcmin=0)
    assert counts.sum() == counts[7] == 1


def test_noise_has_unit_snr_in_every_band(rng):
    sigma = np.where(np.indices((64, 80))[1] % 2, 0.1, 0.5)  # an off-centre filter would show
    footprint = Footprint.from_arrays(sigma, np.ones(sigma.shape), 1.0)
    draws = sigma * rng.standard_normal((300, *sigma.shape))
    snr = np.array(
        [
            [*compute_starlet_snr(k, footprint, 4), *compute_gaussian_snr(k, footprint, 2)]
            for k in draws
        ]
    )
    np.testing.assert_allclose(snr.std(axis=(0, 2, 3)), 1, atol=0.04)


def test_noise_levels_follow_a_changed_sigma(rng):
    kappa, sigma, mask = rng.normal(size=(40, 40)), np.ones((40, 40)), np.ones((40, 40), bool)
    first = massmap.starlet_peaks(kappa, sigma, mask)
    sigma *= 2
    np.testing.assert_array_equal(massmap.starlet_peaks(2 * kappa, sigma, mask), first)


def test_white_noise_levels_are_the_published_ones():
    expected = [0.8908, 0.2007, 0.0855, 0.0412, 0.0204]
    np.testing.assert_allclose(compute_white_noise_levels(5), expected, atol=5e-5)


@pytest.mark.parametrize("seed", range(8))
def test_filters_equal_scipy_on_random_grids(seed):
    rng = np.random.default_rng(seed)
    image, width = rng.normal(size=rng.integers(3, 70, 2)), rng.uniform(0.3, 20)
    expected = ndimage.gaussian_filter(image, width)
    np.testing.assert_allclose(smooth_gaussian(image, width), expected, atol=1e-5)
    np.testing.assert_allclose(
        massmap.starlet(image, 6), truths.compute_starlet(image, 6), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(4))
def test_l1_norm_minima_and_moments_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    shape, edges = tuple(rng.integers(18, 30, 2)), np.sort(rng.normal(0, 2, (4, 7)))
    sigma, mask = rng.uniform(0.5, 2, shape), rng.random(shape) > 0.2
    kappa = rng.normal(1, 2, shape)
    snr = compute_brute_force_snr(lambda k: truths.compute_starlet(k, 3), kappa, sigma, mask)
    norms, depths = [], []
    for plane, plane_edges in zip(snr, edges, strict=True):
        norms.append(np.histogram(plane[mask], plane_edges, weights=abs(plane[mask]))[0])
        lowest = ndimage.minimum_filter(plane, 3, mode="constant", cval=-np.inf)
        depths.append(np.histogram(-plane[mask & (plane == lowest)], plane_edges)[0])
    arguments = kappa, sigma, mask, 3
    np.testing.assert_allclose(massmap.l1_norm(*arguments, edges=edges), norms, 1e-4, 1e-3)
    np.testing.assert_array_equal(massmap.minima(*arguments, edges=edges), depths)
    central = stats.moment(snr[:, mask], [2, 3, 4], axis=1).T
    np.testing.assert_allclose(massmap.moments(*arguments), central, rtol=1e-3, atol=1e-5)


def test_the_l1_norm_equals_that_of_wl_stats_torch_away_from_the_edges():
    y, x = np.indices((81, 97))
    kappa, sigma = np.sin(0.07 * x * y) + 0.3 * np.cos(0.2 * x), 0.7 + 0.4 * np.sin(x + y / 9) ** 2
    inner = (abs(y - 40) < 24) & (abs(x - 48) < 32)
    footprint = Footprint.from_arrays(sigma, np.ones(sigma.shape), 1.0, inner)
    # From wl-stats-torch 0.1.0, with n_scales=4, n_bins=4, S/N from -4 to 4, and that mask.
    expected = [
        [0.0, 1180.411, 1177.037, 0.0],
        [0.0, 171.262, 167.363, 0.0],
        [0.0, 925.218, 917.64, 0.0],
        [2727.349, 638.115, 527.951, 2809.917],
    ]
    norms = L1Norm(3)(kappa[None], [footprint], np.linspace(-4, 4, 5))
    print(f"largest relative difference: {abs(norms - expected).max() / norms.max():.1e}")
    np.testing.assert_allclose(norms, expected, rtol=1e-4)


def test_minkowski_functionals_of_a_masked_gaussian_field_match_tomitas_formula(rng):
    width, pixel, shape = 3, 0.5, (1000, 1100)
    mask = ndimage.gaussian_filter(rng.normal(size=shape), 4) > -0.06
    nu = np.array([-2, -1, 0, 0.5, 1, 2])
    measure = partial(massmap.minkowski_functionals, smoothing_arcmin=width * pixel, thresholds=nu)
    measured = np.mean([measure(rng.normal(size=shape), 1.0, mask, pixel) for _ in range(10)], 0)
    slope, gaussian = 1 / (width * pixel * np.sqrt(2)), np.exp(-(nu**2) / 2)  # rms along one axis
    expected = [
        stats.norm.sf(nu),
        slope * gaussian / 8,
        slope**2 * nu * gaussian / (2 * np.pi) ** 1.5,
    ]
    errors = abs(measured - expected).max(axis=1) / np.max(expected, axis=1)
    print(f"largest errors of V0, V1 and V2, over their maxima: {errors.round(3)}")
    assert (errors < [0.01, 0.02, 0.05]).all()


def test_a_ring_and_a_disc_have_their_exact_functionals():
    y, x = np.indices((101, 201)) - 50
    kappa = np.maximum(20 - np.hypot(y, x), 10 - abs(np.hypot(y, x - 100) - 30))
    v = massmap.minkowski_functionals(kappa, 1.0, y < 99, smoothing_arcmin=0, thresholds=[0.01])
    np.testing.assert_allclose(v.ravel() * 100 * 200, [1600 * np.pi, 40 * np.pi, 1], rtol=0.01)


def test_auto_and_cross_spectra_of_masked_gaussian_fields_are_unbiased(rng):
    shape, spectrum = (255, 320), massmap.Spectrum([10, 1e5], [1e-7, 1e-11])
    masks = [rng.random(shape) > 0.3, ndimage.gaussian_filter(rng.normal(size=shape), 3) > -0.07]
    measured = []
    for _ in range(30):
        shared, independent = (truths.draw_gaussian_field(rng, shape, spectrum) for _ in range(2))
        maps = np.where(masks, [shared + 0.1, independent - 0.5 * shared], 7)
        edges, cl = massmap.power_spectrum(maps, masks)
        measured.append(cl)
    ell = 2 * np.pi * np.hypot(*np.meshgrid(*(np.fft.fftfreq(n, np.pi / 10800) for n in shape)))
    expected = stats.binned_statistic(ell.ravel(), spectrum(ell).ravel(), bins=edges).statistic
    ratios = np.mean(measured, axis=0) / np.multiply.outer([[1, -0.5], [-0.5, 1.25]], expected)
    print(f"largest error of a spectrum in each bin: {abs(ratios - 1).max(axis=(0, 1)).round(3)}")
    np.testing.assert_allclose(ratios[..., 3:], 1, atol=0.04)
    np.testing.assert_allclose(ratios, 1, atol=0.2)  # the first bins have only tens of modes


@pytest.mark.parametrize("histogram", [StarletPeaks(3), L1Norm(3)])
def test_quantile_bins_are_all_filled_whatever_the_maps_scale(rng, histogram):
    footprints = [Footprint.from_arrays(1.0, np.ones((200, 200)), 1.0)]
    first, second = 1e-3 * np.exp(ndimage.gaussian_filter(rng.normal(size=(2, 1, 200, 200)), 2))
    rebinned = Rebinned(histogram).fit([Quantiles(histogram)(first, footprints)])
    assert rebinned(second, footprints)[:-1].min() > 0
    assert np.count_nonzero(histogram(second, footprints)) <= 8
