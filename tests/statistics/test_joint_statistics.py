"""The statistics of several maps, against loops over their pixels."""

from itertools import combinations, combinations_with_replacement

import numpy as np
import pytest
import truths
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter

import massmap
from massmap.core.footprint import Footprint
from massmap.statistics.cross_moments import CrossMoments
from massmap.statistics.signal_modes import Mode
from massmap.statistics.signal_to_noise import compute_starlet_snr
from massmap.study.config.study_file import load_settings
from massmap.study.pipelines.measuring import run_job
from massmap.study.plan import Plan

SHAPE, SCALES = (37, 45), 2


@pytest.fixture
def stack(rng):
    """The arguments of a statistic of three maps, its levels, and the expected planes."""
    sigma, mask = rng.uniform(0.5, 1.5, (3, *SHAPE)), rng.random(SHAPE) > 0.2
    kappa = sigma * rng.normal(size=sigma.shape) + rng.exponential(size=SHAPE)
    levels = rng.uniform(0.8, 2, (3, SCALES + 1))
    snr = [
        compute_starlet_snr(k, Footprint.from_arrays(s, mask, 1), SCALES)
        for k, s in zip(kappa, sigma, strict=True)
    ]
    return (kappa, sigma, mask, SCALES), levels, np.array(snr, float) / levels[..., None, None]


def test_cross_moments_equal_brute_force(stack):
    arguments, levels, planes = stack
    soft = (planes / np.sqrt(1 + planes**2 / 9))[..., arguments[2]]
    all_planes = [(band, index) for band in range(SCALES + 1) for index in range(3)]
    expected = [
        np.prod([soft[index, band] for band, index in factors], axis=0).mean()
        for finest in range(SCALES + 1)
        for order, candidates in ((2, all_planes), (3, all_planes), (4, all_planes[::3]))
        for factors in combinations_with_replacement(candidates, order)
        if factors[0][0] == finest
    ]
    actual = massmap.cross_moments(*arguments, levels=levels)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_joint_l1_norm_equals_a_weighted_histogram(stack):
    arguments, levels, planes = stack
    actual, edges = massmap.joint_l1_norm(*arguments, levels=levels), [-99, -2, -1, 0, 1, 2, 99]
    for band in range(SCALES + 1):
        for index, pair in enumerate(combinations(planes[:, band, arguments[2]], 2)):
            expected = np.histogram2d(*pair, [edges] * 2, weights=np.abs(pair).mean(axis=0))[0]
            np.testing.assert_allclose(actual[band, index], expected, atol=1e-3)


def test_combined_peaks_equal_brute_force(stack):
    arguments, levels, planes = stack
    expected = np.zeros((SCALES + 1, 2, 4, 4))
    for band, sign_index in np.ndindex(SCALES + 1, 2):
        combined = (1 - 2 * sign_index) * planes[:, band].sum(axis=0) / np.sqrt(3)
        for y, x in truths.find_peaks(combined, arguments[2]):
            height = sum(combined[y, x] >= edge for edge in (1.5, 2.5, 4))
            expected[band, sign_index, :, height] += [1, *planes[:, band, y, x]]
    np.testing.assert_allclose(
        massmap.combined_peaks(*arguments, levels=levels), expected, atol=1e-3
    )


def test_signal_modes_solve_the_signal_to_noise_eigenproblem(rng):
    sigma, mixing = np.array([1.0, 2.0, 0.5]), np.array([[1, 0.5], [2, 0], [3, -1]])
    kappa = np.tensordot(mixing, rng.normal(size=(2, *SHAPE)), 1)
    covariance = np.cov(gaussian_filter(kappa, (0, 2, 2)).reshape(3, -1))
    expected = eigh(covariance, np.diag(sigma**2))[1].T[:0:-1]
    expected *= np.sign(expected[:, -1:]) / abs(expected).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(massmap.signal_modes(kappa, sigma, count=2), expected, atol=1e-4)


def test_a_modes_shear_has_the_noise_of_its_footprint(rng):
    footprints = massmap.MockTiles(1, (200, 200), 1.0, 0.8, (2.0, 5.0)).footprints(0)
    shears = [massmap.ShearMap.on(f, f.draw_noise(rng)) for f in footprints]
    combined = Mode(0, (0.7, -0.3), 1).combine_shears(shears)
    assert np.array_equal(combined.mask, footprints[0].mask | footprints[1].mask)
    assert (combined.gamma.real / combined.sigma.clip(1e-9))[combined.mask].std() == pytest.approx(
        1, abs=0.02
    )


def test_only_a_tiles_core_counts(stack):
    (kappa, sigma, mask, _), _, _ = stack
    core = np.indices(SHAPE)[1] < 20
    actual = CrossMoments(SCALES)(kappa, [Footprint.from_arrays(s, mask, 1, core) for s in sigma])
    u = compute_starlet_snr(kappa[0], Footprint.from_arrays(sigma[0], mask, 1), SCALES)[0][
        mask & core
    ]
    assert actual[0] == pytest.approx(np.mean(u**2 / (1 + u**2 / 9)), rel=1e-5)


@pytest.mark.parametrize("name", ["cross_moments", "joint_l1_norm", "combined_peaks"])
def test_a_cut_in_scale_keeps_only_entries_independent_of_finer_bands(tmp_path, name):
    settings = {"methods": ["wiener"], "statistics": [name], "source_bins": "modes"}
    settings |= {"survey": {"side_pixels": 48}, "inference": {"smallest_scale_arcmin": 8}}
    plan = Plan.from_settings(load_settings(settings), tmp_path)
    values = run_job(plan.model, plan.list_pilot_jobs()[0])
    fitted = plan.fit_edges(lambda _, draw, pilot: values[plan.near_fiducial[0], draw, pilot])
    (pipeline,), footprints = fitted.pipelines, plan.model.survey.footprints(0)[:3]
    statistic = pipeline.products[0].statistic
    kappa = np.random.default_rng(0).normal(0, 0.01, (3, 48, 48))
    finer = type(statistic)(levels=tuple((3 * a, 3 * b, *rest) for a, b, *rest in statistic.levels))
    is_same = np.isclose(
        statistic(kappa, footprints), finer(kappa, footprints), 1e-6, 1e-12
    ).ravel()
    in_use = fitted.select_bins(pipeline)
    assert is_same[in_use].all() and not is_same[~in_use].all()
