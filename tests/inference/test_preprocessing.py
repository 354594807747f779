"""Failed simulations, statistics that span decades, and the range of the simulations."""

from dataclasses import replace

import numpy as np
import pytest
from toys import LinearToy, build_flat_prior

import massmap
from massmap import Emulator, HeldOut, InputError, InSample, Parameter, Prior, SimulationTable
from massmap.inference.screening import find_failed_rows
from massmap.inference.transform import Transform
from massmap.study.analysis.nuisances import compute_unmodelled_biases
from massmap.study.config.study_file import load_settings
from massmap.study.infer import build_table_inputs

PRIOR = build_flat_prior(2)
COUNT_SLOPES = np.random.default_rng(2).normal(0, 2.5, (2, 10))
GRID = np.stack(np.meshgrid(*[np.linspace(-0.1, 0.3, 150)] * 2), axis=-1).reshape(-1, 2)


def compute_rates(points):
    return np.exp(2 + np.asarray(points) @ COUNT_SLOPES)


def compute_grid_moments(log_likelihood):
    weights = np.exp(log_likelihood - log_likelihood.max())
    mean = np.average(GRID, 0, weights)
    return mean, np.sqrt(np.average((GRID - mean) ** 2, 0, weights))


@pytest.mark.parametrize(
    ("rows", "bins", "value"),
    [
        ([17], slice(None), 0),
        ([17], 3, -999),
        ([3, 17, 200], slice(None), 1e30),
        (list(range(40, 50)), slice(None), 1),
        ([260], slice(None), 50),
    ],
    ids=["zeros", "one bin", "several rows", "whole node", "covariance set"],
)
def test_failed_rows_are_found(rng, rows, bins, value):
    table = LinearToy(rng, parameters=2).build_table(10, covariance_count=100, shared_fraction=0.5)
    statistics = table.statistics + 100
    statistics[rows, bins] = value
    is_failed = find_failed_rows(replace(table, statistics=statistics), PRIOR)
    assert np.flatnonzero(is_failed).tolist() == rows


@pytest.mark.parametrize("realisation_count", [1, 10])
def test_heavy_tails_and_low_counts_keep_every_row(rng, realisation_count):
    points = rng.uniform(-1, 1, (250 // realisation_count, 2)).repeat(realisation_count, axis=0)
    labels = np.arange(250) % (realisation_count if realisation_count > 1 else 250)
    for _ in range(10):
        fields = rng.lognormal(size=(250, 100))[labels] * np.exp(0.3 * points[:, :1])
        moments = np.transpose([(fields**order).mean(axis=1) for order in (2, 3, 4)])
        peaks = rng.poisson(
            np.exp(np.linspace(1, -4, 10) + rng.normal(size=(250, 1)) + points[:, :1])
        )
        for values in (moments, peaks, rng.poisson(compute_rates(points))):
            table = SimulationTable.of(PRIOR.names, points, values, sky=labels)
            assert not find_failed_rows(table, PRIOR).any()


def test_a_failed_node_is_named_and_leaves_the_exact_errors(rng):
    toy = LinearToy(rng, parameters=2, nodes=80)
    training = 100 + toy.observe(toy.nodes[:, None].repeat(4, axis=1))
    training[5] = 0
    results = massmap.infer(
        toy.nodes, training, names=toy.names, fiducial=[0, 0], skies="independent", bootstrap=10
    )
    (entry,) = results.constraints
    assert entry.failed_rows == [20, 21, 22, 23]
    assert any("rows 20, 21, 22, 23" in note for note in results.notes)
    actual = list(entry.posteriors["held_out"].std.values())
    np.testing.assert_allclose(actual, np.sqrt(np.diag(toy.posterior_covariance)), rtol=0.15)
    assert np.isnan(entry.node_means[5]).all()
    np.testing.assert_allclose(entry.node_means[6], training[6].mean(axis=0))


@pytest.mark.parametrize(
    ("tile_count", "area_factor", "has_matrix"),
    [(1, 1, False), (4, 1, False), (1, 5, False), (1, 1, True)],
)
def test_wide_counts_give_nearly_the_poisson_posterior(rng, tile_count, area_factor, has_matrix):
    points = rng.uniform(-1, 1, (2000, 2))
    table = SimulationTable.of(
        PRIOR.names,
        points,
        rng.poisson(compute_rates(points) / tile_count),
        tile=np.arange(2000) % tile_count,
        area_factor=area_factor,
        covariance_matrix=np.diag(compute_rates([0, 0])) if has_matrix else None,
    )
    observed, rates = compute_rates([0.1, 0.1]), compute_rates(GRID)
    mean, std = compute_grid_moments(area_factor * (np.log(rates) @ observed - rates.sum(axis=1)))
    likelihood = HeldOut.fit(table, PRIOR).likelihood(observed)
    actual_mean, actual_std = compute_grid_moments(likelihood(GRID))
    np.testing.assert_allclose(actual_std, std, rtol=0.35)
    assert (abs(actual_mean - mean) < std).all()


@pytest.mark.parametrize("estimator", [HeldOut, InSample])
def test_a_given_matrix_holds_at_the_data_if_the_simulations_have_no_noise(rng, estimator):
    points, matrix = rng.uniform(-1, 1, (500, 2)), 0.04 * np.eye(10)
    table = SimulationTable.of(PRIOR.names, points, compute_rates(points), covariance_matrix=matrix)
    truth = np.array([[0.4, 0.3]])
    derivatives = COUNT_SLOPES * compute_rates(truth)
    likelihood = estimator.fit(table, PRIOR).likelihood(compute_rates(truth)[0])
    samples = massmap.sample(likelihood, PRIOR, effective_size=500)
    expected = np.sqrt(np.diag(np.linalg.inv(derivatives @ derivatives.T / 0.04)))
    np.testing.assert_allclose(np.sqrt(np.diag(samples.covariance)), expected, rtol=0.35)


def test_ordinary_statistics_are_not_transformed(rng):
    points = rng.uniform(-1, 1, (500, 2))
    counts = rng.poisson(np.exp(3 + 0.2 * points @ COUNT_SLOPES))
    for values in (counts, points @ COUNT_SLOPES + rng.normal(size=(500, 10))):
        table = SimulationTable.of(PRIOR.names, points, values)
        assert not Transform.fit(table, PRIOR).scales.any()


@pytest.mark.parametrize("estimator", [HeldOut, InSample])
def test_a_likelihood_ends_with_its_simulations(rng, estimator):
    toy = LinearToy(rng, bins=4, parameters=2, strength=0.3, nodes=100)
    wide = Prior((Parameter("p0", -5, 5, 0), Parameter("p1", -1, 1, 0)))
    likelihood = estimator.fit(toy.build_table(2), wide).likelihood(toy.mean([0.5, 0]))
    values = likelihood(np.array([[1, 1], [1.3, 0], [0, -1.05]]))
    assert np.isfinite(values).tolist() == [True, False, False]
    assert abs(massmap.sample(likelihood, wide, effective_size=500).points).max() < 1.2
    with pytest.raises(InputError, match="p0 = 3, outside the simulated range"):
        likelihood.mean(np.array([[3, 0]]))
    with pytest.raises(InputError, match="fiducial point has p0 = 4"):
        estimator.fit(toy.build_table(2), Prior((Parameter("p0", -5, 5, 4), wide.parameters[1])))


def test_an_emulator_refuses_points_beyond_its_nodes(rng):
    nodes = np.linspace(0, 1, 8)[:, None]
    emulator = Emulator.fit(nodes, nodes[:, None] + rng.normal(0, 0.001, (8, 3, 1)))
    assert emulator.predict([[1.05]])[0, 0] == pytest.approx(1.05, abs=0.01)
    for method in (emulator.predict, emulator.error):
        with pytest.raises(InputError, match="parameter 0 = 2, outside"):
            method([[2]])


@pytest.mark.parametrize(("fiducial", "sigma"), [(0, None), (0.001, None), (0, 0.2)])
def test_a_nuisance_centred_on_zero_biases_by_one_prior_sigma(rng, fiducial, sigma):
    toy = LinearToy(rng, parameters=2, strength=3, nodes=2000)
    toy.slopes[:, 1] = 0.5 * toy.slopes[:, 0] + 0.3 * toy.slopes[:, 1]
    nuisance = Parameter("A", -1, 1, fiducial, sigma and 0, sigma, is_nuisance=True)
    prior = Prior((Parameter("p0", -1, 1, 0), nuisance))
    table = SimulationTable.of(prior.names, toy.nodes, toy.observe(toy.nodes))
    inputs = replace(build_table_inputs(table, prior, load_settings(), None), effects={"A": ["A"]})
    fisher = toy.slopes.T @ toy.slopes
    expected = (sigma or 3**-0.5) * fisher[0, 1] / np.sqrt(fisher[0, 0])
    actual = compute_unmodelled_biases(inputs, HeldOut.fit(table, prior), "p0")["A"]
    assert actual == pytest.approx(expected, rel=0.1)
