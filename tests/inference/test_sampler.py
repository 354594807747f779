"""The samplers on known posteriors, with one mode or several, and their tests of convergence."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from toys import build_flat_prior, compute_std

from massmap import sample
from massmap.inference import importance
from massmap.inference.mcmc import run_chains
from massmap.inference.samples import Samples
from massmap.simulation.design import COSMO_SLICS
from massmap.study.config.sections import InferenceSection
from massmap.study.design.priors import build_priors


@pytest.mark.parametrize(
    ("centres", "widths", "masses"),
    [
        ([[-0.5] * 5, [0.5] * 5], [0.06, 0.015], [0.3, 0.7]),
        ([[-0.4] * 10, [0.5] * 10], [0.04, 0.025], [0.85, 0.15]),
        ([[0, -0.6], [0, 0], [0, 0.6]], [0.05, 0.004, 0.02], [0.2, 0.5, 0.3]),
        ([[-0.3, 0, 0], [1, 0.5, 0.5]], [0.08, 0.01], [0.5, 0.5]),  # the bound halves the second
    ],
)
def test_each_mode_gets_its_mass_and_width(centres, widths, masses):
    centres, widths = np.array(centres), np.array(widths)
    dimensions = centres.shape[1]

    def compute_log_terms(points):
        chi_squared = ((points[:, None] - centres) ** 2).sum(axis=2) / widths**2
        return np.log(masses) - chi_squared / 2 - dimensions * np.log(widths)

    samples = sample(
        lambda points: np.logaddexp.reduce(compute_log_terms(points), axis=1),
        build_flat_prior(dimensions),
    )
    labels = compute_log_terms(samples.points).argmax(axis=1)
    expected = masses * np.where(centres[:, 0] == 1, 0.5, 1)
    actual = np.bincount(labels, samples.weights)
    squares = (samples.points - centres[labels])[:, -1] ** 2
    assert samples.converged
    np.testing.assert_allclose(actual, expected / expected.sum(), atol=0.015)
    np.testing.assert_allclose(
        np.bincount(labels, samples.weights * squares) / actual, widths**2, rtol=0.1
    )


@pytest.mark.parametrize("fault", ["evidence", "mean"])
def test_runs_that_disagree_have_not_converged(fault, monkeypatch):
    """The runs alternate their calls, so each sees another likelihood."""
    monkeypatch.setattr(importance, "_LOG2_MAX_POINTS", 13)
    calls = count()

    def compute_log_likelihood(points):
        is_second_run = len(points) > 600 and next(calls) % 2
        shift, offset = (0.05 * is_second_run, 0) if fault == "mean" else (0, is_second_run)
        return offset - ((points - shift) ** 2).sum(axis=1) / (2 * 0.2**2)

    samples = sample(compute_log_likelihood, build_flat_prior(2), effective_size=2000, max_steps=20)
    assert not samples.converged


def test_more_modes_than_the_search_holds_have_not_converged(monkeypatch):
    monkeypatch.setattr("massmap.inference.modes.MAX_MODES", 2)
    monkeypatch.setattr(importance, "MAX_MODES", 2)
    monkeypatch.setattr(importance, "_LOG2_MAX_POINTS", 14)
    samples = sample(
        lambda points: 3000 * np.cos(10 * points).sum(axis=1), build_flat_prior(2), max_steps=20
    )
    assert not samples.converged


@pytest.mark.parametrize("dimensions", [3, 16])
def test_the_sampler_finds_a_narrow_posterior(rng, dimensions):
    axes = np.linalg.qr(rng.normal(size=(dimensions, dimensions)))[0]
    std, centre = np.geomspace(1e-3, 0.1, dimensions), rng.uniform(-0.5, 0.5, dimensions)
    samples = sample(
        lambda x: -(((x - centre) @ axes / std) ** 2).sum(axis=1) / 2, build_flat_prior(dimensions)
    )
    along = replace(samples, points=(samples.points - centre) @ axes / std)
    np.testing.assert_allclose(compute_std(along), 1, atol=0.02)
    np.testing.assert_allclose(along.mean, 0, atol=0.03)


def test_the_sampler_keeps_the_prior_flat_in_sigma_8_though_it_moves_in_s_8():
    prior = build_priors(
        COSMO_SLICS, InferenceSection(prior={"h": {"mean": 0.7, "sigma": 0.02}})
    ).prior

    def compute_log_likelihood(points):
        return -(((prior.with_derived(points)[:, -1] - 0.85) / 0.03) ** 2) / 2

    grid = prior.grid(18)
    expected, actual = (
        Samples.weighted(grid, compute_log_likelihood(grid)),
        sample(compute_log_likelihood, prior),
    )
    np.testing.assert_allclose(compute_std(actual), compute_std(expected), rtol=0.01)
    assert abs((actual.mean - expected.mean) / compute_std(expected)).max() < 0.02
    assert compute_std(actual)[2] == pytest.approx(0.02, rel=0.01)


def test_chains_find_a_gaussian_and_a_short_one_is_not_converged():
    def run_steps(step_count):
        return run_chains(
            lambda x: -(x**2).sum(axis=1) / 0.02,
            build_flat_prior(2),
            np.random.default_rng(3),
            step_count,
        )

    assert not run_steps(100).converged
    long = run_steps(5000)
    assert long.converged
    np.testing.assert_allclose(compute_std(long), 0.1, rtol=0.03)
