"""The held-out estimator's coverage and freedom from spurious information, on known models."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from toys import LinearToy, compute_grid_level

import massmap
from massmap import HeldOut, InSample, sample
from massmap.inference.intervals import run_bootstrap
from massmap.inference.samples import Samples, compute_figure_of_merit
from massmap.inference.validation import credible_level, credible_levels, run_placebo_test


def compute_forecast_fom(estimator, toy):
    return compute_figure_of_merit(
        sample(estimator.forecast(), toy.prior, effective_size=2000).covariance
    )


def test_noisy_training_inflates_the_in_sample_fom_but_not_the_held_out_one(rng):
    ratios = {InSample: [], HeldOut: []}
    for index in range(9):
        toy = LinearToy(rng, bins=120, parameters=2, strength=0.35)
        table, exact = (
            toy.build_table(2, covariance_count=1000),
            compute_figure_of_merit(toy.posterior_covariance),
        )
        for estimator in ratios if index < 4 else [HeldOut]:
            ratios[estimator].append(
                compute_forecast_fom(estimator.fit(table, toy.prior), toy) / exact
            )
    print(f"over the analytic value: {[np.round(values, 2) for values in ratios.values()]}")
    assert np.mean(ratios[InSample]) > 1.2
    # A fold's 45 rows give each slope a noise variance of 3 / 45, so its weights keep at most
    # 0.35^2 / (0.35^2 + 3 / 45) = 0.65 of the information. On another seed, 48 toys gave 0.56 with
    # a standard deviation of 0.075, which is 3 standard errors of the mean of 9.
    assert np.mean(ratios[HeldOut]) == pytest.approx(0.56, abs=0.075)


@pytest.mark.parametrize(
    ("build_table", "max_inside_68"),
    [
        (
            lambda toy: toy.build_tiled_table(tile_count=19, cone_count=10, covariance_count=124),
            0.78,
        ),
        (lambda toy: toy.build_table(10, shared_fraction=0.95), 0.78),
        (
            lambda toy: toy.build_table(2, covariance_count=100, shared_fraction=1.0),
            0.9,
        ),  # conservative
        (lambda toy: toy.build_table(1, covariance_matrix=np.eye(30)), 0.78),
    ],
    ids=["19 correlated tiles", "no covariance set", "two realisations", "one each"],
)
def test_posteriors_cover_the_truth_in_any_design(rng, build_table, max_inside_68):
    """Average over 16 studies, since all mocks of one study share the error of its simulations."""
    levels = []
    for index in range(16):
        toy = LinearToy(rng, bins=30, parameters=2, strength=1.5)
        estimator, truths = HeldOut.fit(build_table(toy), toy.prior), rng.uniform(-1, 1, (20, 2))
        data, grid = toy.observe(truths), toy.prior.grid(11)
        if index < 4:
            levels += [*credible_levels(estimator, toy.prior, truths, data)[0]]
        else:  # the same levels by brute force, which is cheaper in two dimensions
            pairs = zip(map(estimator.likelihood, data), truths, strict=True)
            levels += [compute_grid_level(likelihood, grid, truth) for likelihood, truth in pairs]
    inside_68, inside_95 = np.less.outer(levels, [0.68, 0.95]).mean(axis=0)
    print(f"coverage {inside_68:.3f}, {inside_95:.3f}")
    assert 0.6 <= inside_68 <= max_inside_68
    assert inside_95 >= 0.9


@pytest.mark.parametrize("area_factor", [1, 100])
def test_a_placebo_returns_its_prior(rng, area_factor):
    toy = LinearToy(rng, bins=60, strength=1, nodes=1000)
    width, _ = run_placebo_test(
        replace(toy.build_table(1), area_factor=area_factor), toy.prior, rng
    )
    assert width > 0.9


def test_pure_noise_constrains_nothing_however_large_the_survey(rng):
    toy = LinearToy(rng, bins=100, parameters=2, strength=0, nodes=200)
    table = replace(toy.build_table(1), area_factor=1000.0)
    assert compute_forecast_fom(HeldOut.fit(table, toy.prior), toy) == pytest.approx(
        3, rel=0.1
    )  # the prior's
    assert compute_forecast_fom(InSample.fit(table, toy.prior), toy) > 30


def test_credible_levels_of_a_gaussian_are_those_of_chi_squared(rng):
    prior, covariance = LinearToy(rng).prior, np.array([[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]])
    samples = Samples.weighted(rng.multivariate_normal(np.zeros(3), covariance, 5000))
    for radius in (0.8, 1.51, 2.45):
        level = credible_level(samples, np.array([radius, 0.9 * radius, 50]), prior)
        assert level == pytest.approx(stats.chi2.cdf(radius**2, 2), abs=0.07)


def test_the_bootstrap_std_matches_that_of_repeated_studies(rng):
    toy = LinearToy(rng, bins=20, parameters=2, strength=1.2, nodes=300)
    estimators = [HeldOut.fit(toy.build_table(1), toy.prior) for _ in range(50)]
    expected = np.std(np.log([compute_forecast_fom(estimator, toy) for estimator in estimators]))
    changes = [
        run_bootstrap(
            estimator,
            sample(estimator.forecast(), toy.prior),
            lambda samples: [compute_figure_of_merit(samples.covariance)],
            40,
            seed,
        )
        for seed, estimator in enumerate(estimators[:5])
    ]
    print(f"bootstrap over repeated studies: {np.std(changes) / expected:.2f}")
    assert np.std(changes) == pytest.approx(expected, rel=0.3)


def test_a_change_in_the_last_digits_moves_no_figure_of_merit(rng):
    toy = LinearToy(rng, bins=36, strength=0.6, nodes=64)
    table = toy.build_table(10, shared_fraction=0.5)
    perturbed = replace(table, statistics=table.statistics * (1 + 1e-6 * toy.draw_noise(640)))
    first, second = (
        massmap.infer_from_table(t, fiducial=toy.fiducial, bootstrap=10).constraints[0].fom
        for t in (table, perturbed)
    )
    for estimator, foms in first.items():
        assert second[estimator] == pytest.approx(foms, rel=0.005)


def test_real_n_body_statistics_find_a_node_that_was_left_out(data):
    """The cosmo-SLICS l1-norm, as it is: 800 bins, and ten cones that all nodes share."""
    archive = np.load(data / "cosmoslics/l1_norm.npz")
    nodes, l1, names = archive["params"], archive["l1"], ["Omega_m", "sigma_8", "h", "w0"]
    amplitude = nodes[:, 1] * np.sqrt(nodes[:, 0] / 0.3)
    bounds = np.c_[nodes, amplitude]
    inner = np.flatnonzero(((bounds > bounds.min(0)) & (bounds < bounds.max(0))).all(axis=1))
    results = massmap.infer(
        *(np.delete(nodes, inner[0], 0), np.delete(l1, inner[0], 0)),
        **{"names": names, "fiducial": [0.29, 0.83, 0.69, -1], "observed": l1[inner[0], 0]},
        bootstrap=10,
    )
    posterior = results.constraints[0].observed.posterior
    assert posterior.std["S_8"] < 0.7 * results.prior.std["S_8"]
    assert abs(posterior.mean["S_8"] - amplitude[inner[0]]) < 3 * posterior.std["S_8"]
