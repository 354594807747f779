"""The goodness of fit of a whole data vector, and the agreement of pipelines."""

from dataclasses import replace

import numpy as np
import pytest
from toys import LinearToy

import massmap
from massmap import HeldOut, SimulationTable, sample
from massmap.inference.goodness import MisfitTest
from massmap.inference.tension import compute_error_modes, compute_tension
from massmap.inference.training_set import TrainingSet
from massmap.report.checks import evaluate_checks


def build_count_table(toy):
    means = np.geomspace(1, 60, len(toy.slopes))
    toy.observe = lambda points: 1.0 * toy.rng.poisson(means * np.exp(0.3 * toy.mean(points)))
    return SimulationTable.of(toy.names, toy.nodes, toy.observe(toy.nodes))


def build_large_survey(toy):
    table = toy.build_table(1, area_factor=25)
    toy.observe = lambda points: toy.mean(points) + toy.draw_noise() / 5
    return table


@pytest.mark.parametrize(
    ("bin_count", "node_count", "build_table"),
    [
        (90, 60, lambda toy: toy.build_table(1)),
        (40, 200, build_count_table),
        (30, 12, lambda toy: toy.build_table(2, covariance_matrix=np.eye(30))),
        (30, 12, lambda toy: toy.build_tiled_table(4, 10, 60)),
        (30, 200, build_large_survey),
    ],
    ids=["more bins than simulations", "counts", "matrix", "tiles", "large survey"],
)
def test_p_values_are_uniform_on_mocks_and_small_for_a_misfit(
    rng, bin_count, node_count, build_table
):
    null, outlying, diffuse = [], [], []
    for _ in range(8):
        toy, truth = LinearToy(rng, bin_count, 2, 0.5, node_count), rng.uniform(-0.8, 0.8, 2)
        test = MisfitTest(TrainingSet.from_table(build_table(toy), toy.prior), truth)
        null += [test.evaluate(toy.observe(truth)).p_value for _ in range(50)]
        offsets = 8 * (np.arange(bin_count) >= bin_count - 3), 2 * rng.choice([-1, 1], bin_count)
        for p_values, offset in zip((outlying, diffuse), offsets, strict=True):
            p_values.append(test.evaluate(toy.observe(truth) + offset * test.errors).p_value)
    # The 50 mocks of a table share its noise, so the mean has a standard error of 0.035.
    assert np.mean(null) == pytest.approx(0.5, abs=0.1)
    assert 0.01 < np.mean(np.array(null) < 0.05) < 0.11
    assert max(np.median(outlying), np.median(diffuse)) < 0.003


def test_nested_vectors_differ_by_the_difference_of_their_variances(rng):
    """The part has 0.7 of the information, so independent errors would be 2.4 times too large."""
    toy = LinearToy(rng, bins=10, parameters=1, nodes=1500)
    toy.slopes[:] = 4
    table, data, modes = toy.build_table(1), toy.observe([0.1]), []
    for bins in (np.arange(10) < 7, np.ones(10, bool)):
        estimator = HeldOut.fit(table.select(bins), toy.prior)
        likelihood = estimator.likelihood(data[bins])
        samples = sample(likelihood, toy.prior, effective_size=1000)
        modes.append(compute_error_modes(estimator.response, likelihood, samples, "p0"))
    sigma, p_value = compute_tension(2 * np.sqrt(1 / 112 - 1 / 160), *modes)
    assert sigma == pytest.approx(2, rel=0.1)
    assert p_value == pytest.approx(0.046, abs=0.025)


def test_the_report_finds_outlying_bins_and_pipelines_that_disagree(rng):
    toy = LinearToy(rng, bins=130, parameters=2, strength=1, nodes=500)
    training, data = toy.observe(toy.nodes), toy.observe([0.1, 0.2])

    def infer(observed):
        options = {"names": toy.names, "fiducial": toy.fiducial, "bootstrap": 10}
        return massmap.infer(toy.nodes, training[:, : len(observed)], observed=observed, **options)

    full = infer(data)

    def run_checks(part, is_blind=False):
        entries = [*full.constraints, *part.constraints]
        return {
            c.name: c
            for c in evaluate_checks(replace(full, constraints=entries, is_blind=is_blind))
        }

    valid = run_checks(infer(data[:100]))
    assert valid["Goodness of fit"].passed
    assert valid["Pipelines"].passed
    # A shift of 3 posterior widths is only 2.3 sigma between independent pipelines.
    faulty = infer(data[:100] + 0.33 * toy.slopes[:100, 0] + 8 * (np.arange(100) == 50))
    failed = run_checks(faulty)
    assert not failed["Goodness of fit"].passed
    assert not failed["Pipelines"].passed
    assert "sigma" in failed["Pipelines"].detail
    assert "sigma" not in run_checks(faulty, is_blind=True)["Pipelines"].detail
