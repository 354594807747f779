"""Both estimators against known posteriors, and each without the other."""

from dataclasses import replace

import numpy as np
import pytest
from toys import CurvedToy, LinearToy, compute_std

import massmap
from massmap import HeldOut, InputError, InSample, SimulationTable, sample
from massmap.inference import in_sample
from massmap.inference.bias import compute_shift
from massmap.inference.goodness import MisfitTest
from massmap.inference.samples import compute_figure_of_merit
from massmap.inference.training_set import TrainingSet


@pytest.mark.parametrize("estimator", [InSample, HeldOut])
@pytest.mark.parametrize("design", ["covariance set", "matrix", "shared seeds", "one each"])
def test_the_analytic_posterior_of_a_linear_model_is_recovered(rng, estimator, design):
    toy = LinearToy(rng, nodes=8000 if design == "one each" else 25)
    table = {
        "covariance set": lambda: toy.build_table(300, covariance_count=8000),
        "matrix": lambda: toy.build_table(300, covariance_matrix=np.eye(12)),
        "shared seeds": lambda: toy.build_table(2500, shared_fraction=0.5),
        "one each": lambda: toy.build_table(1),
    }[design]()
    data, exact = toy.observe([0.1, -0.1, 0.0]), toy.posterior_covariance
    samples = sample(estimator.fit(table, toy.prior).likelihood(data), toy.prior)
    std = np.sqrt(np.diag(exact))
    width, shifts = compute_std(samples) / std, (samples.mean - exact @ toy.slopes.T @ data) / std
    print(f"widths {width.round(3)}, shifts {shifts.round(3)}")
    np.testing.assert_allclose(width, 1, atol=0.05)
    np.testing.assert_allclose(shifts, 0, atol=0.15)


def test_one_realisation_at_each_of_many_nodes_gives_a_curved_models_posterior(rng):
    toy = CurvedToy(rng, bins=500, parameters=8, strength=0.7, nodes=2500)
    data, training = toy.observe(rng.uniform(-0.5, 0.5, 8)), toy.observe(toy.nodes)
    table = SimulationTable.of(toy.names, toy.nodes, training)
    samples = sample(HeldOut.fit(table, toy.prior).likelihood(data), toy.prior)
    exact = sample(lambda x: -((toy.mean(x) - data) ** 2).sum(axis=1) / 2, toy.prior)
    shifts = (samples.mean - exact.mean) / compute_std(exact)
    width = compute_std(samples) / compute_std(exact)
    print(f"shifts {shifts.round(2)}, widths {width.round(2)}")
    assert abs(shifts).max() < 0.3
    assert abs(width - 1).max() < 0.1
    best_point = samples.points[samples.log_likelihood.argmax()]
    assert (
        MisfitTest(TrainingSet.from_table(table, toy.prior), best_point).evaluate(data).p_value
        > 0.01
    )


def test_a_gaussian_prior_and_a_covariance_set_from_outside_the_nodes(rng):
    toy = LinearToy(rng, parameters=2, strength=2.5, nodes=600)
    data, prior = toy.observe([0.2, 0.0]), {"p1": {"mean": 0.1, "sigma": 0.1}}
    results = massmap.infer(
        *(toy.nodes, toy.observe(toy.nodes), toy.observe(np.full((3000, 2), 3.0))),
        **{"names": toy.names, "fiducial": [3, 3], "observed": data, "prior": prior},
        bootstrap=10,
    )
    exact = np.linalg.inv(toy.slopes.T @ toy.slopes + np.diag([0, 100]))
    mean, std = exact @ (toy.slopes.T @ data + [0, 10]), np.sqrt(np.diag(exact))
    posterior = results.constraints[0].observed.posterior
    np.testing.assert_allclose(list(posterior.std.values()), std, rtol=0.06)
    assert abs((list(posterior.mean.values()) - mean) / std).max() < 0.25
    assert "outside the simulations" in results.notes[0]


def test_a_data_vector_may_be_longer_than_its_covariance_set(rng):
    toy, progress = LinearToy(rng, bins=300, parameters=2, strength=0.7), []
    training = toy.observe(toy.nodes[:, None].repeat(40, axis=1))
    results = massmap.infer(
        *(toy.nodes, training, toy.draw_noise(200)),
        **{"names": toy.names, "fiducial": toy.fiducial, "observed": toy.observe(toy.fiducial)},
        bootstrap=10,
        progress=lambda stage, done, total: progress.append(done / total),
    )
    (entry,), exact = results.constraints, compute_figure_of_merit(toy.posterior_covariance)
    assert entry.compressed
    assert 0.8 < entry.fom["held_out"]["p0,p1"] / exact < 1.15
    assert entry.observed.goodness.p_value > 0.01
    assert len(progress) > 3
    assert progress[-1] == 1


def test_a_larger_survey_divides_the_covariance_by_its_area(rng):
    toy = LinearToy(rng, parameters=2, strength=0.5, nodes=400)
    table = replace(toy.build_table(10), area_factor=50.0)
    forecast = sample(HeldOut.fit(table, toy.prior).forecast(), toy.prior)
    exact = np.sqrt(np.diag(toy.posterior_covariance) / 50)
    np.testing.assert_allclose(compute_std(forecast), exact, rtol=0.08)


def test_tiles_of_unequal_area_add_up_to_their_survey(rng):
    """No point has every tile, and each tile has an offset of its own."""
    toy, fractions = LinearToy(rng, parameters=2, nodes=6000), np.array([0.6, 0.3, 0.1])
    tile, offsets = rng.integers(3, size=6000), 20 * toy.draw_noise(3)
    values = fractions[tile, None] * toy.mean(toy.nodes) + offsets[tile]
    values += np.sqrt(fractions[tile, None]) * toy.draw_noise(6000)
    table = SimulationTable.of(toy.names, toy.nodes, values, tile=tile, tile_areas=fractions)
    likelihood = HeldOut.fit(table, toy.prior).likelihood(toy.mean([0.3, 0]) + offsets.sum(axis=0))
    samples, std = sample(likelihood, toy.prior), np.sqrt(np.diag(toy.posterior_covariance))
    np.testing.assert_allclose(compute_std(samples), std, rtol=0.04)
    assert abs((samples.mean - [0.3, 0]) / std).max() < 0.15


def test_noise_that_grows_with_a_parameter_is_followed(rng):
    toy = LinearToy(rng, bins=4, parameters=1, strength=10, nodes=5000)
    values = toy.mean(toy.nodes) + np.exp(0.5 * toy.nodes) * toy.draw_noise(5000)
    estimator = HeldOut.fit(SimulationTable.of(toy.names, toy.nodes, values), toy.prior)
    for truth in (-0.7, 0.7):
        (width,) = compute_std(sample(estimator.likelihood(toy.mean([truth])), toy.prior))
        exact = np.exp(0.5 * truth) * np.sqrt(toy.posterior_covariance[0, 0])
        assert width == pytest.approx(exact, rel=0.05)


def test_a_shift_in_sigma_is_the_analytic_one(rng):
    toy = LinearToy(rng, parameters=2, strength=2)
    estimator, error = HeldOut.fit(toy.build_table(200), toy.prior), rng.normal(0, 1, 12)
    actual = compute_shift(estimator, ("bias", 1), error + rng.normal(0, 0.02, (8, 12)), "p0")
    exact = (toy.posterior_covariance @ toy.slopes.T @ error)[0]
    assert actual.sigmas == pytest.approx(exact / np.sqrt(toy.posterior_covariance[0, 0]), abs=0.1)
    assert actual.sigmas_error == pytest.approx(0.02 / np.sqrt(8), rel=0.6)


def test_empty_bins_are_found_and_copied_ones_change_nothing(rng):
    counts = rng.poisson([5, 5, 0, 0.1], (200, 4))
    table = SimulationTable.of(["a"], rng.random((200, 1)), counts)
    assert table.filled_bins().tolist() == [True, True, False, False]
    toy = LinearToy(rng, parameters=2)
    table = toy.build_table(40)
    doubled = replace(table, statistics=np.c_[table.statistics, table.statistics[:, :3]])
    expected, actual = (
        sample(HeldOut.fit(t, toy.prior).forecast(), toy.prior) for t in (table, doubled)
    )
    np.testing.assert_allclose(compute_std(actual), compute_std(expected), rtol=0.02)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"covariance": np.eye(5, 12) + 1}, "5 covariance realisations are too few"),
        ({"covariance": np.ones((50, 11))}, "covariance has shape"),
        ({"training": np.ones((24, 12))}, "training has shape"),
        ({"training": np.full((25, 12), np.nan)}, "NaN"),
        ({"training": np.ones((25, 12))}, "empty or constant"),
        ({"skies": "shared"}, "one sky"),
        ({"prior": {"p0": [-3, 3]}}, "within the nodes' range"),
        ({"prior": {"q": [0, 1]}}, "the prior names 'q'"),
        ({"bands": ["coarse"]}, "no starlet bands"),
        ({"observed": np.ones(3)}, "observed has shape"),
    ],
)
def test_invalid_arrays_are_refused(rng, change, cause):
    toy = LinearToy(rng)
    arguments = {"training": toy.observe(toy.nodes), "names": toy.names, "fiducial": toy.fiducial}
    with pytest.raises(InputError, match=cause):
        massmap.infer(toy.nodes, **arguments | change)


def test_held_out_results_ignore_the_in_sample_estimator(rng, monkeypatch):
    toy = LinearToy(rng, bins=20, parameters=2, nodes=200)
    table, data, constraints = toy.build_table(1), toy.observe([0.1, 0.2]), []
    for max_bin_count in (20, 0):
        monkeypatch.setattr(in_sample, "_MAX_UNCOMPRESSED_BINS", max_bin_count)
        results = massmap.infer_from_table(table, fiducial=[0, 0], observed=data, bootstrap=10)
        constraints += results.constraints
    first, second = constraints
    assert first.fom["in_sample"] != second.fom["in_sample"]
    assert first.fom["held_out"] == second.fom["held_out"]
    assert first.interval == second.interval
    assert first.observed.goodness == second.observed.goodness
    assert first.observed.posterior.mean == second.observed.posterior.mean


def test_in_sample_estimator_compresses_without_a_held_out_fit(rng, monkeypatch):
    toy = LinearToy(rng, bins=130, parameters=2, nodes=200)
    table = toy.build_table(1)
    expected = InSample.fit(table, toy.prior, HeldOut.fit(table, toy.prior))
    monkeypatch.delattr(HeldOut, "fit")
    actual = InSample.fit(table, toy.prior)
    assert actual.is_compressed
    np.testing.assert_allclose(
        actual.forecast()(toy.nodes), expected.forecast()(toy.nodes), rtol=1e-9
    )
