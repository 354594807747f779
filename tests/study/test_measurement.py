"""The analysis and the report of a measurement with nuisances."""

import re
from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table
from catalogues import run_command
from toys import LinearToy

import massmap
from massmap import HeldOut, Parameter, Prior, SimulationTable, sample
from massmap.report.answer import summarise_study
from massmap.report.blinding import apply_blinding
from massmap.report.checks import evaluate_checks
from massmap.study.analysis.nuisances import compute_error_budget, compute_unmodelled_biases
from massmap.study.analysis.posteriors import compute_edge_heights, summarise_posterior
from massmap.study.config.study_file import load_settings
from massmap.study.infer import build_table_inputs

SOURCES = {"z": [0.2, 0.6, 1.0, 1.6], "nz": [[0, 1, 0, 0], [0, 0, 1, 0]]}
TRUTH = {"Omega_m": 0.3, "sigma_8": 0.7, "alignment": 1, "baryons": 14, "reduced_shear": 1}


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """Twelve galaxies in each pixel of each of two source bins, with little noise."""
    sources = massmap.Sources.tabulated(**SOURCES, density=[60, 60])
    survey = massmap.MockTiles(1, (48, 48), 3.0, 1.0, (1e6, 1e6))
    effects = [massmap.Baryons(), massmap.Alignment(), massmap.ReducedShear()]
    tile = massmap.ForwardModel(massmap.LightConeSuite(sources), survey, effects)(TRUTH, seed=5)
    shears = np.array([shear.gamma for shear in tile.shears])
    rng, per_pixel = np.random.default_rng(0), 12
    z, y, x = (index.repeat(per_pixel) for index in np.nonzero(shears))
    e = shears[z, y, x] + rng.normal(0, 0.07, (len(x), 2)) @ [1, 1j]
    positions = 3 * (np.array([x, y]) + rng.random((2, len(x))))
    path = tmp_path_factory.mktemp("observed") / "galaxies.fits"
    Table({"x": positions[0], "y": positions[1], "z": z + 0.5, "e1": e.real, "e2": e.imag}).write(
        path
    )
    return {"path": path, "z_edges": [0, 1, 2]}


@pytest.fixture(scope="module")
def measured(catalogue, client):
    settings = {
        "methods": ["ks"],
        "statistics": ["l1_norm"],
        "source_bins": "each",
        "options": {"l1_norm": {"scales": 2}},
        "observation": catalogue,
        "survey": {"pixel_arcmin": 3, "sources": SOURCES},
        "simulations": {"maps": 640},
        "inference": {"bootstrap": 10},
        "blind": True,
    }
    directory = catalogue["path"].parent / "study"
    return directory, massmap.run_study(settings, directory, client=client)


def test_an_observation_is_marginalised_by_default_and_recovers_the_truth(measured):
    _, results = measured
    posterior = results.constraints[0].observed.posterior
    assert {"shear_bias_2", "redshift_shift_1", "alignment", "baryons"} <= set(
        results.prior.nuisances
    )
    assert (
        abs(posterior.mean["S_8"] - 0.7)
        < 2.5 * posterior.std["S_8"]
        < results.prior.std["S_8"] * 1.3
    )
    assert posterior.to_getdist().getLower("S_8") == 0.3
    assert max(results.constraints[0].edges["S_8"]) < 0.05
    # So small a field barely measures Omega_m, which may then peak at a prior bound.
    failed = {check.name for check in evaluate_checks(results) if check.passed is False}
    assert failed <= {"Prior"}


def test_a_blind_report_shows_every_check_and_no_central_value(measured, capsys):
    directory, results = measured
    value = results.constraints[0].observed.posterior.mean["S_8"]
    opening = re.compile(r"S₈ = ([\d.]+|\(hidden\)) ±")
    page = massmap.write_report(directory).read_text("utf-8")
    assert opening.search(page)[1] == opening.search(results._repr_html_())[1] == "(hidden)"
    assert all(text in page for text in ("Goodness of fit", "Error budget", "Marginalised over"))
    assert not list(directory.glob("chains/*observed*"))
    assert not any(str(value) in path.read_text() for path in directory.rglob("*.json"))
    shown = apply_blinding(results).constraints[0].observed.posterior.points[:, 0]
    assert np.ptp(shown) > np.ptp(results.prior.box["Omega_m"])  # no bound reveals the offset
    assert f"{value:.2f}" not in (directory / "tables/observed.csv").read_text("utf-8")
    assert run_command("report", directory, "--unblind") is None
    assert float(opening.search(capsys.readouterr().out)[1]) == pytest.approx(value, abs=0.006)
    assert "S_8" in (directory / "chains/ks_l1_norm_observed.ranges").read_text()


@pytest.mark.parametrize(
    ("name", "field"), [("Scales", "by_scale"), ("Source bins", "by_source_bin")]
)
def test_an_inconsistent_data_subset_fails_its_check(measured, name, field):
    _, results = measured
    *others, last = results.constraints[0][field]
    moved = [*others, replace(last, mean=last.mean + 6 * last.std)]
    results = replace(results, constraints=[replace(results.constraints[0], **{field: moved})])
    (check,) = (check for check in evaluate_checks(results) if check.name == name)
    assert check.passed is False
    assert last.label in check.detail


def test_a_posterior_truncated_by_its_prior_fails_a_check(rng):
    toy = LinearToy(rng, parameters=2, strength=2, nodes=300)
    options = {
        "names": toy.names,
        "fiducial": [0, 0],
        "observed": toy.mean([0.3, 0]),
        "bootstrap": 10,
    }
    training = toy.observe(toy.nodes)
    for bounds, passes in (([-0.9, 0.9], True), ([-0.9, 0.35], False)):
        results = massmap.infer(toy.nodes, training, **options, prior={"p0": bounds})
        (check,) = (check for check in evaluate_checks(results) if check.name == "Prior")
        assert check.passed is passes
    assert "its upper bound" in check.detail


def test_the_height_at_a_bound_is_that_of_the_likelihood():
    prior = Prior((Parameter("a", 0, 1, 0.5),))
    posterior = summarise_posterior(
        sample(lambda x: -((x[:, 0] - 0.775) ** 2) / 0.08, prior), prior
    )
    lower, upper = compute_edge_heights(posterior, prior)["a"]
    assert lower < 0.01
    assert upper == pytest.approx(np.exp(-0.5), rel=0.05)  # the last interval is one sigma out


def test_nuisances_give_the_analytic_errors_budget_and_biases(rng):
    toy = LinearToy(rng, parameters=3, strength=3, nodes=6000)
    toy.slopes[:, 1] += 2 * toy.slopes[:, 0]
    calibration = Parameter("m", -1, 1, 0, 0, 0.1, is_nuisance=True, is_calibration=True)
    nuisances = calibration, Parameter("A", -1, 1, 0.2, is_nuisance=True)
    prior = Prior((Parameter("p0", -1, 1, 0), *nuisances))
    table = SimulationTable.of(prior.names, toy.nodes, toy.observe(toy.nodes))
    inputs = build_table_inputs(table, prior, load_settings(), None)
    inputs, estimator = replace(inputs, effects={"m": ["m"], "A": ["A"]}), HeldOut.fit(table, prior)
    fisher = toy.slopes.T @ toy.slopes
    covariance = np.linalg.inv(fisher + np.diag([0, 100, 0]))
    posterior = inputs.sample_posterior(estimator.forecast(), 8000)
    assert posterior.std["p0"] == pytest.approx(np.sqrt(covariance[0, 0]), rel=0.05)
    assert list(posterior.fom) == ["p0"]
    budget = compute_error_budget(posterior, "p0", inputs.effects)
    assert budget["statistical"] == pytest.approx(fisher[0, 0] ** -0.5, rel=0.05)
    assert budget["m"] == pytest.approx(abs(covariance[0, 1]) / np.sqrt(covariance[1, 1]), rel=0.07)
    biases = compute_unmodelled_biases(inputs, estimator, "p0")
    expected = fisher[0, 1:] * [0.1, 0.2] / np.sqrt(fisher[0, 0])
    np.testing.assert_allclose(list(biases.values()), expected, rtol=0.05, atol=0.03)


def test_a_suites_own_nuisances_are_marginalised_and_the_rest_named(rng, tmp_path, client):
    """The amplitude of these maps is a + n, so n must widen the posterior of a."""
    labels = np.stack(
        np.broadcast_arrays(np.linspace(1, 2, 7)[:, None], rng.uniform(-0.2, 0.2, (7, 30))), -1
    )
    np.save(tmp_path / "labels.npy", labels)
    np.save(
        tmp_path / "maps.npy", 0.1 * labels.sum(-1)[..., None, None] * rng.normal(size=(30, 40, 40))
    )
    maps = {"table": tmp_path / "labels.npy", "file": tmp_path / "maps.npy", "parameters": ["a"]}
    settings = {
        "methods": ["ks"],
        "statistics": ["moments"],
        "options": {"moments": {"scales": 1}},
        "maps": maps | {"labels": ["a", "n"]},
        "survey": {"pixel_arcmin": 1},
        "nuisances": {"n": {"mean": 0, "sigma": 0.05}, "alignment": [-1, 1]},
        "inference": {"bootstrap": 10},
    }
    results = massmap.run_study(settings, tmp_path / "out", client=client)
    assert results.constraints[0].error_budget["n"] == pytest.approx(0.05, rel=0.35)
    assert re.search(
        "cannot supply them: .*intrinsic alignments", " ".join(summarise_study(results))
    )


@pytest.mark.parametrize("wiggle", [0, 1])
def test_a_misfit_common_to_all_tiles_adds_to_the_error(rng, wiggle):
    """No polynomial follows sin(40 n), whose variance is a half. Each point has two seeds."""
    prior = Prior((Parameter("a", -1, 1, 0), Parameter("n", -1, 1, 0, is_nuisance=True)))
    points = rng.uniform(-1, 1, (20_000, 2)).repeat(2, axis=0)
    values = 10 * points[:, :1] + wiggle * np.sin(40 * points[:, 1:]) + rng.normal(size=(40_000, 1))
    estimator = HeldOut.fit(SimulationTable.of(prior.names, points, values, area_factor=10), prior)
    samples = sample(estimator.likelihood([0.0]), prior)
    expected = np.sqrt(wiggle / 2 + 1 / 10) / 10
    # 20,000 pairs measure the misfit's variance to 0.007, so 3 sigma is 10% of the smaller width.
    assert np.sqrt(samples.covariance[0, 0]) == pytest.approx(expected, rel=0.1)
