"""Independent, correlated and mixed priors, against closed forms."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from scipy.stats import multivariate_normal

from massmap import (
    Correlation,
    InputError,
    Parameter,
    Prior,
    sample,
)
from massmap.inference.samples import Samples, compute_figure_of_merit
from massmap.report.labels import describe_priors
from massmap.simulation.design import COSMO_SLICS
from massmap.study.analysis.nuisances import compute_error_budget, compute_unmodelled_biases
from massmap.study.analysis.posteriors import summarise_posterior, summarise_prior
from massmap.study.config.sections import InferenceSection
from massmap.study.config.study_file import load_settings
from massmap.study.design.nuisances import build_nuisances
from massmap.study.design.priors import build_priors

NAMES = ("m1", "m2", "m3")
MEAN, SIGMA = np.array([0.5, -1, 0]), np.array([1, 2, 0.5])
MATRICES = {
    "regular": [[1, 0.7, -0.3], [0.7, 1, 0.1], [-0.3, 0.1, 1]],
    "rank 2": [[1, 0, 0.6], [0, 1, 0.8], [0.6, 0.8, 1]],
    "rank 1": [[1, 1, -1], [1, 1, -1], [-1, -1, 1]],
}


@dataclass
class SumLikelihood:
    data: np.ndarray

    def mean(self, points):
        return points.sum(axis=1, keepdims=True)

    def __call__(self, points):
        return -0.5 * (self.mean(points) - self.data)[:, 0] ** 2


def build_prior(matrix, reach=6):
    nuisances = (
        Parameter(name, m - reach * s, m + reach * s, m, m, s, True, True)
        for name, m, s in zip(NAMES, MEAN, SIGMA, strict=True)
    )
    return Prior((Parameter("a", -30, 30, 0), *nuisances), None, (Correlation(NAMES, matrix),))


def build_nuisance_prior(nuisances, bin_count):
    settings = load_settings(nuisances if isinstance(nuisances, Path) else {"nuisances": nuisances})
    survey = SimpleNamespace(footprints=lambda tile: [None] * bin_count)
    result = build_nuisances(settings, survey, ["shear_bias", "redshift_shift", "alignment"], {})
    return Prior(result.parameters, correlations=result.correlations)


def select_columns(prior, points, prefix):
    return points[:, [name.startswith(prefix) for name in prior.names]]


@pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)
def test_grid_draws_and_density_follow_the_covariance(matrix, rng):
    prior, covariance = build_prior(matrix), np.outer(SIGMA, SIGMA) * matrix
    grid = prior.grid(13)
    np.testing.assert_allclose(np.cov(grid[:, 1:].T), covariance, atol=0.01)
    draws = np.array([prior.draw(rng) for _ in range(500)])
    np.testing.assert_allclose(np.corrcoef(draws[:, 1:].T), matrix, atol=0.15)
    expected = multivariate_normal(MEAN, covariance, allow_singular=True).logpdf(grid[:, 1:])
    assert np.ptp(prior.log_density(grid) - expected) < 1e-9


@pytest.mark.parametrize("case", MATRICES)
def test_posterior_matches_closed_form(case, rng):
    """The Kalman update, with a wide Gaussian for the flat prior on `a`."""
    prior, slopes, data = build_prior(MATRICES[case]), rng.normal(size=(3, 4)), np.ones(3)
    mean, covariance = np.r_[0, MEAN], np.diag([1e4, 0, 0, 0])
    covariance[1:, 1:] = np.outer(SIGMA, SIGMA) * MATRICES[case]
    gain = covariance @ slopes.T @ np.linalg.inv(slopes @ covariance @ slopes.T + np.eye(3))
    mean, covariance = mean + gain @ (data - slopes @ mean), covariance - gain @ slopes @ covariance

    def compute_log_likelihood(points):
        return -0.5 * ((points @ slopes.T - data) ** 2).sum(axis=1)

    samples = sample(compute_log_likelihood, prior)
    std, tolerance = np.sqrt(covariance.diagonal()), 0.03
    assert abs((samples.mean - mean) / std).max() < tolerance
    assert abs((samples.covariance - covariance) / np.outer(std, std)).max() < tolerance


def test_bounds_of_a_dependent_parameter_cut_the_posterior():
    x, y = Parameter("x", -5, 5, 0, 0, 1), Parameter("y", 0, 5, 0, 0, 1)
    prior = Prior((x, y), correlations=(Correlation(("x", "y"), np.ones((2, 2))),))
    samples = sample(lambda points: np.zeros(len(points)), prior)
    np.testing.assert_allclose(samples.mean, np.sqrt(2 / np.pi), atol=0.01)


def test_budget_bias_and_wording_with_a_singular_prior():
    """The data are a + m1 + m2 + m3 with unit noise; that sum of nuisances has sigma 2.5."""
    prior = build_prior(MATRICES["rank 1"])
    estimator = SimpleNamespace(forecast=lambda: SumLikelihood(np.array([MEAN.sum()])))
    effects = {"m": list(NAMES)}
    posterior = summarise_posterior(sample(estimator.forecast(), prior), prior)
    budget = compute_error_budget(posterior, "a", effects)
    assert budget == pytest.approx({"statistical": 1, "m": 2.5}, rel=0.03)
    inputs = SimpleNamespace(prior=prior, effects=effects, inference=InferenceSection())
    assert compute_unmodelled_biases(inputs, estimator, "a")["m"] == pytest.approx(2.5, rel=0.03)
    results = SimpleNamespace(prior=summarise_prior(prior), effects=None)
    assert "m1, m2, m3 correlated by -1.00 to 1.00" in describe_priors(results)


def test_a_singular_matrix_may_be_rounded():
    angles = np.array([0, 0.6, 1.9])
    matrix = np.cos(angles - angles[:, None]).round(2)
    assert np.linalg.eigvalsh(matrix)[0] < 0
    np.testing.assert_allclose(
        np.corrcoef(build_prior(matrix).grid(12)[:, 1:].T), matrix, atol=0.01
    )


@pytest.mark.parametrize(("bin_count", "expected"), [(5, 0.0156), (3, 0.02), (1, 0.02)])
def test_kids_shear_bias_does_not_average_down(bin_count, expected):
    prior = build_nuisance_prior("kids_1000", bin_count)
    biases = select_columns(prior, prior.grid(12), "shear_bias")
    assert biases.mean(axis=1).std() == pytest.approx(expected, rel=0.01)


def test_kids_shifts_have_the_published_covariance_from_preset_or_file(data, tmp_path):
    published = np.loadtxt(data / "surveys/kids_1000_dz_covariance.txt")
    np.savetxt(tmp_path / "dz.csv", published, delimiter=",")
    np.save(tmp_path / "dz.npy", published)
    means = np.array([0, -0.002, -0.013, -0.011, 0.006])
    cases = [("kids_1000", published + np.outer(means, means))]
    for index, value in enumerate(['"dz.csv"', '"dz.npy"', published.tolist()]):
        path = tmp_path / f"{index}.toml"
        path.write_text(f"[nuisances]\nredshift_shift = {{ mean = 0, covariance = {value} }}")
        cases.append((path, published))
    for nuisances, expected in cases:
        prior = build_nuisance_prior(nuisances, 5)
        shifts = select_columns(prior, prior.grid(13), "redshift_shift")
        np.testing.assert_allclose(np.cov(shifts.T), expected, atol=2e-6)


def test_hsc_last_two_shifts_are_flat_and_nonlinear():
    shifts = build_nuisance_prior("hsc_y3", 4).parameters[:4]
    assert [p.sigma for p in shifts] == [0.024, 0.022, None, None]
    assert [(p.low, p.high) for p in shifts[2:]] == [(-1, 1)] * 2
    assert [p.is_nonlinear for p in shifts] == [False, False, True, True]
    assert build_nuisance_prior("hsc_y3", 1).parameters[0].high == pytest.approx(0.5575)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"mean": 0, "sigma": -1}, "greater than 0"),
        ({"mean": 0}, "either sigma or covariance"),
        ({"mean": 0, "covariance": [[1e-4, 0]]}, "must be square"),
        ({"mean": 0, "covariance": "absent.txt"}, "does not exist"),
        ({"mean": 0, "covariance": [[1e-4, 2e-4], [2e-4, 1e-4]]}, "positive semi-definite"),
        ({"mean": 0, "covariance": [[1e-4, 0], [5e-5, 1e-4]]}, "symmetric"),
        ({"mean": 0, "covariance": np.eye(3)}, "each of the 2 source bins"),
        ([[-0.1, 0.1]] * 3, "each of the 2 source bins"),
    ],
)
def test_invalid_priors_are_refused(entry, cause):
    with pytest.raises(InputError, match=cause):
        build_nuisance_prior({"shear_bias": entry}, 2)


def test_a_cut_gaussian_has_scipys_quantiles():
    parameter, levels = Parameter("a", -1, 0.5, 0, mean=0.2, sigma=0.4), np.linspace(0, 1, 9)
    expected = stats.truncnorm(-3, 0.75, 0.2, 0.4).ppf(levels)
    np.testing.assert_allclose(parameter.quantile(levels), expected, atol=1e-9)


def test_the_prior_alone_has_the_known_figure_of_merit():
    def compute_fom(near):
        prior = build_priors(COSMO_SLICS, InferenceSection(stay_near_nodes=near)).prior
        assert prior.contains(COSMO_SLICS.nodes).all()
        return compute_figure_of_merit(Samples.weighted(prior.grid(14)).covariance[:2, :2])

    assert compute_fom(False) == pytest.approx(12 / (0.5482 - 0.1019) / (1.3428 - 0.4716), rel=1e-3)
    assert compute_fom(True) == pytest.approx(76, rel=0.05)


def test_a_prior_needs_distinct_names():
    with pytest.raises(InputError, match="distinct"):
        Prior((Parameter("a", 0, 1, 0),) * 2)
