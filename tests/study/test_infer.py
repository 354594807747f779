"""Statistics computed elsewhere, through `infer` and through [arrays]."""

import numpy as np
import pytest
from astropy.table import Table
from catalogues import run_command
from toys import LinearToy

import massmap
from massmap.report.checks import evaluate_checks

KEY = "p0,p1"


def draw_noise(toy, *shape):
    return toy.rng.standard_normal((*shape, len(toy.slopes)))


def simulate_training(toy, realisation_count, sigma=1.0):
    return (toy.nodes @ toy.slopes.T)[:, None] + sigma * draw_noise(
        toy, len(toy.nodes), realisation_count
    )


def run_arrays(toy, directory, client, statistics, **inference):
    """Run a study of [arrays]; `statistics` maps each method to its named arrays."""
    Table(toy.nodes, names=toy.names).write(directory / "nodes.csv")
    entries = []
    for method, arrays in statistics.items():
        files = {name: directory / f"{method}_{name}.npy" for name in arrays}
        for name, values in arrays.items():
            np.save(files[name], values)
        entries.append({"method": method, "statistic": "toy"} | files)
    arrays = {"table": directory / "nodes.csv", "parameters": toy.names, "fiducial": [0, 0]}
    arrays |= {"skies": "independent", "statistics": entries}
    settings = {"arrays": arrays, "inference": {"bootstrap": 10} | inference}
    return massmap.run_study(settings, directory / "out", client=client)


def assert_posterior(posterior, mean, covariance):
    std = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(list(posterior.std.values()), std, rtol=0.1)
    assert abs((list(posterior.mean.values()) - mean) / std).max() < 0.25


@pytest.mark.parametrize("parameters", [1, 3])
def test_plain_arrays_with_any_parameters_give_the_analytic_posterior(rng, tmp_path, parameters):
    toy, names = LinearToy(rng, parameters=parameters), ["$m_\\nu$ <b>", "A s", "n"][:parameters]
    observed, expected = draw_noise(toy), toy.posterior_covariance
    results = massmap.infer(
        toy.nodes,
        simulate_training(toy, 200),
        draw_noise(toy, 4000),
        names=names,
        fiducial=toy.fiducial,
        observed=observed,
        folder=tmp_path,
        bootstrap=10,
    )
    posterior = results.constraints[0].observed.posterior
    assert_posterior(posterior, expected @ toy.slopes.T @ observed, expected)
    assert "&lt;b&gt;" in massmap.write_report(tmp_path).read_text("utf-8")


def test_the_covariance_may_be_absent_or_a_matrix(rng, client, tmp_path):
    """The matrix is that of a survey with twice the errors of the training set's."""
    toy = LinearToy(rng, parameters=2)
    observed, expected = draw_noise(toy), toy.posterior_covariance
    plain = {"training": simulate_training(toy, 80), "observed": observed}
    statistics = {"absent": plain, "matrix": plain | {"covariance": 4 * np.eye(12)}}
    absent, matrix = run_arrays(toy, tmp_path, client, statistics).constraints
    assert_posterior(absent.observed.posterior, expected @ toy.slopes.T @ observed, expected)
    assert_posterior(matrix.observed.posterior, expected @ toy.slopes.T @ observed, 4 * expected)


def test_a_gaussian_prior_adds_its_precision(rng, client, tmp_path):
    toy = LinearToy(rng, parameters=2)
    observed, precision = draw_noise(toy), np.array([1 / 0.05**2, 0])
    statistics = {"toy": {"training": simulate_training(toy, 80), "observed": observed}}
    prior = {"p0": {"mean": 0.1, "sigma": 0.05}}
    (entry,) = run_arrays(toy, tmp_path, client, statistics, prior=prior).constraints
    expected = np.linalg.inv(toy.slopes.T @ toy.slopes + np.diag(precision))
    mean = expected @ (toy.slopes.T @ observed + 0.1 * precision)
    assert_posterior(entry.observed.posterior, mean, expected)


def test_gain_interval_is_narrow_and_contains_the_true_gain(rng, client, tmp_path):
    """Noise that is 1.2 times lower raises the figure of merit of two parameters 1.44 times."""
    toy = LinearToy(rng, parameters=2)
    plain = {"training": simulate_training(toy, 40)}
    statistics = {
        "ks": plain,
        "better": {"training": simulate_training(toy, 40, 1 / 1.2)},
        "same": plain,
    }
    _, better, same = run_arrays(toy, tmp_path, client, statistics, bootstrap=50).constraints
    gain = better.gain.held_out[KEY]
    assert 1.44 / 1.3 < gain.low < 1.44 < gain.high < 1.44 * 1.3
    # Replicates are paired, so the noise that two pipelines share cancels from their ratio.
    assert list(same.gain.held_out[KEY].values()) == pytest.approx([1, 1, 1])


def test_the_arrays_template_runs_and_a_bad_fit_fails_its_check(rng, client, tmp_path):
    toy = LinearToy(rng, parameters=2)
    Table(0.1 * toy.nodes + [0.3, 0.8], names=["Omega_m", "sigma_8"]).write(tmp_path / "nodes.csv")
    np.save(tmp_path / "training", simulate_training(toy, 20))
    np.save(tmp_path / "covariance", draw_noise(toy, 200))
    np.save(tmp_path / "observed", np.full(12, 4))
    file = tmp_path / "study.toml"
    assert run_command("init", "arrays", "-o", file) is None
    assert "exists" in run_command("init", "-o", file)
    text = file.read_text().replace("# observed", "observed")
    file.write_text(text + "[inference]\nbootstrap = 10")
    fit = evaluate_checks(massmap.run_study(file, tmp_path / "out", client=client))[0]
    assert (fit.name, fit.passed) == ("Goodness of fit", False)
