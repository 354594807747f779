"""A small study from end to end, through the command."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from catalogues import run_command

import massmap
from massmap.core.footprint import Footprint
from massmap.results.files import save_results
from massmap.study.cluster import Workers
from massmap.study.pipelines.products import Accuracy

KEY = "Omega_m,sigma_8"
ARRAYS = """
[arrays]
table = "nodes.csv"
parameters = ["a"]
fiducial = [0]
statistics = [{method = "a", statistic = "b", training = "t.npy", covariance = "c.npy"}]
"""


def test_results_hold_both_figures_of_merit_of_every_pipeline(study):
    results = json.loads((study / "results.json").read_text())
    assert [(c["method"], c["statistic"]) for c in results["constraints"]] == [
        ("ks", "gaussian_peaks"),
        ("ks", "gaussian_peaks_4"),
        ("mcalens", "gaussian_peaks"),
        ("ks", "starlet_peaks"),
        ("mcalens", "starlet_peaks"),
    ]
    for entry in results["constraints"]:
        for estimator in ("in_sample", "held_out"):
            assert len(entry["fom"][estimator]) == 8  # six pairs, all four, and (Omega_m, S_8)
            # Even this tiny survey must beat the prior alone, and narrow it most in S_8.
            assert entry["fom"][estimator][KEY] > 1.1 * results["prior"]["fom"][KEY]
            assert (
                entry["posteriors"][estimator]["std"]["S_8"] < 0.9 * results["prior"]["std"]["S_8"]
            )
    assert results["prior"]["fom"][KEY] == pytest.approx(76, abs=1)


def test_more_structure_makes_more_high_peaks(study):
    results = massmap.load_results(study)
    s_8 = np.array(results["parameters"]["nodes"])[:, -1]
    high_peaks = results["constraints"][0]["node_means"][:, -2:].sum(axis=1)
    assert np.corrcoef(s_8, high_peaks)[0, 1] > 0.5


def test_gains_are_ratios_to_ks_with_the_same_statistic(study):
    *_, ks, mcalens = massmap.load_results(study)["constraints"]
    assert ks["gain"] is None
    for key, gain in mcalens["gain"]["held_out"].items():
        assert gain["ratio"] == mcalens["fom"]["held_out"][key] / ks["fom"]["held_out"][key]


def test_fitted_edges_fill_the_bins_of_a_denoised_map(study):
    *_, mcalens = massmap.load_results(study)["constraints"]
    assert mcalens["used"][:12].all()  # the survey is too small for the coarser bands


def test_more_shear_raises_s_8_and_the_report_says_so(study):
    shifts = [c["robustness"][0]["sigmas"] for c in massmap.load_results(study)["constraints"]]
    assert np.median(shifts) > 0.3
    assert "sigma for a shear bias +0.3" in (study / "report.html").read_text("utf-8")


@pytest.mark.parametrize("noise", [1, 20])
def test_the_best_kernel_is_found_however_noisy_the_map(rng, noise):
    """A kernel s damps a wave by exp(-k^2 s^2 / 2), and leaves 1 / (4 pi s^2) of white noise."""
    k, widths = 2 * np.pi / 150, np.linspace(1, 50, 500)
    truth = np.tile(np.cos(k * (np.arange(600) + 0.5)), (600, 1))
    noisy = massmap.MassMap(truth + rng.normal(0, noise, truth.shape), None)
    expected = np.sqrt(
        np.expm1(-((k * widths) ** 2) / 2) ** 2 / 2 + (noise / widths) ** 2 / 4 / np.pi
    )
    rmse, arcmin = Accuracy()(noisy, truth, Footprint.from_arrays(1.0, np.ones(truth.shape), 0.5))
    assert rmse == pytest.approx(expected.min(), rel=0.1)
    assert arcmin == pytest.approx(0.5 * widths[expected.argmin()], rel=0.25)


def test_changed_results_archive_the_earlier_ones(study, tmp_path):
    directory = shutil.copytree(study, tmp_path / "copy")
    results = massmap.load_results(directory)
    save_results(results, directory)
    assert not (directory / "earlier").exists()
    save_results(replace(results, headline=["h", "w0"]), directory)
    (earlier,) = (directory / "earlier").iterdir()
    assert massmap.load_results(earlier)["headline"] == ["Omega_m", "sigma_8"]
    assert (earlier / "report.html").read_bytes() == (study / "report.html").read_bytes()


def test_the_table_holds_every_map_behind_a_constraint(study):
    results = massmap.load_results(study)
    entry, nodes = results.constraints[0], np.array(results.parameters.nodes)[:, :4]
    table, training = entry.table, ~entry.table.is_covariance
    assert table.names == ["Omega_m", "sigma_8", "h", "w0"]
    assert (training.sum(), table.is_covariance.sum()) == (25 * 4 * 2, 50 * 2)
    assert len(set(table.sky[training])) == 4 * 2
    assert not set(table.sky[training]) & set(table.sky[~training])
    surveys = [
        table.statistics[(table.parameters == node).all(axis=1)].sum(0) / 4 for node in nodes
    ]
    np.testing.assert_allclose(surveys, entry.node_means, atol=1e-4)


def test_a_posterior_goes_to_getdist_with_the_priors_ranges(study):
    results = massmap.load_results(study)
    posterior = results.constraints[0].posteriors["held_out"]
    samples, nodes = posterior.to_getdist(), np.array(results.parameters.nodes)
    assert samples.getParamNames().getDerivedNames() == ["S_8"]
    for name, values in zip(results.parameters.names, nodes.T, strict=True):
        bounds = samples.ranges.getLower(name), samples.ranges.getUpper(name)
        assert bounds == pytest.approx((values.min(), values.max()))
        assert bounds[0] - 1e-6 <= samples[name].min() < samples[name].max() <= bounds[1] + 1e-6
        assert samples.mean(name) == pytest.approx(posterior.mean[name], rel=1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "neither a file nor a preset"),
        ("seed = ", "not TOML"),
        ("[survey]\ntile = 3", "survey.tile is unknown; did you mean survey.tiles?"),
        ("[survey]\ntiles = 0", "survey.tiles = 0"),
        ("methods = ['magic']", "choose from ks"),
        ("statistics = ['magic']", "not a known statistic"),
        ("[options.mcalens]\nsteps = 3", "choose from iterations"),
        ("[options.mcalens]\niterations = 2.5", "integer"),
        ("[options.mcalens]\niterations = 0", "greater than 0"),
        ("[survey]\nsources = {z = [0, 1], nz = [1, 1]}", "survey.sources.density is missing"),
        (
            "[survey]\nsources = {z = [0, 1], nz = [[1], [1, 1]], density = [1, 1]}",
            "nz have shape (2, 2)",
        ),
        ("preset = 'paper'\n[observation]\npath = 'a.fits'", "give survey.sources"),
        ("[observation]\npath = 'a.fits'\nsign = 1", "observation.sign is unknown"),
        ("[simulations]\ncovariance = 11", "too few for 4 parameters; use at least 12"),
        ("[simulations]\nmaps = 100\ntraining = 4", "keep one"),
        ("[survey]\ntiles = 1\n[simulations]\ntraining = 1", "show one sky (one random seed)"),
        ("[simulations]\ncovariance = 100000\nnoise_draws = 1000", "past the limit"),
        ("[inference.prior]\nh = [0.3, 0.9]", "within the light cones' range [0.4, 1]"),
        (
            "simulations.training = 4\ninference.prior.h = [0.5, 0.9]",
            "nodes' range [0.6034, 0.8129]",
        ),
        (
            "statistics = ['power_spectrum']\ninference.bands = ['coarse']",
            "no statistic has starlet bands",
        ),
        ("[inference.prior]\nh = [0.75, 0.8]", "leaves out the fiducial"),
        ("source_bins = [[1, 5]]", "must name bins 1 to 4"),
        ("source_bins = [[0, 1]]", "lists of bins from 1"),
        ("source_bins = {l1 = 'each'}", "not a known statistic"),
        ("methods = ['ks']\npipelines = [{method = 'ks', statistic = 'minima'}]", "keep one"),
        ("pipelines = [{method = 'ks'}]", "pipelines.0.statistic is missing"),
        ("[inference]\nbands = ['3']", "must be among"),
        (ARRAYS + "[systematics]\nshear_bias = 0.1", "systematics has no effect beside [arrays]"),
        (ARRAYS + "[simulations]\nmocks = 9", "simulations has no effect"),
        (ARRAYS + "[inference]\nbands = ['coarse']", "inference.bands has no effect"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(Workers, "client", property(lambda _: pytest.fail("work has started")))
    if text:
        (tmp_path / "study.toml").write_text(text)
    assert cause in run_command("study", tmp_path / "study.toml", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_users_own_files_are_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "not from a study" in run_command("study", "-o", tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
