"""The report's page, files, checks and summary."""

import csv
import html
import os
import shutil
import subprocess
from dataclasses import replace

import getdist
import numpy as np
import pytest
from catalogues import run_command

import massmap
from massmap.inference.goodness import Goodness
from massmap.report import tables
from massmap.report.answer import summarise_study
from massmap.report.checks import evaluate_checks
from massmap.results.constraint import Observed, Ratio
from massmap.results.files import save_results
from massmap.results.study import Observation

KEY = "Omega_m,sigma_8"
GOOD_FIT, BAD_FIT = Goodness(10.0, 10, 0.44), Goodness(40.0, 10, 2e-5)


def replace_first(results, **changes):
    """Return results with only the first pipeline, whose fields are replaced by `changes`."""
    return replace(results, constraints=[replace(results.constraints[0], **changes)])


def test_tables_figures_and_chains_are_saved_and_agree_with_the_results(study):
    constraint = massmap.load_results(study)["constraints"][0]
    first, *_ = csv.DictReader((study / "tables/summary.csv").read_text("utf-8-sig").splitlines())
    assert float(first["Held out"]) == constraint["fom"]["held_out"][KEY]
    chain = getdist.loadMCSamples(str(study / "chains/ks_gaussian_peaks_held_out"), no_cache=True)
    fom = np.linalg.det(chain.cov(["Omega_m", "sigma_8"])) ** -0.5
    assert fom == pytest.approx(constraint["fom"]["held_out"][KEY], rel=1e-3)
    assert chain.ranges.getUpper("S_8") == pytest.approx(
        constraint.posteriors["held_out"].ranges["S_8"][1]
    )
    figures = list((study / "figures").iterdir())
    assert len(figures) == (study / "report.html").read_text("utf-8").count("<img") > 12
    assert all(file.read_bytes().startswith(b"%PDF") for file in figures)


def test_getdist_reloads_independent_weighted_samples(study, tmp_path):
    posterior = massmap.load_results(study).constraints[0].posteriors["held_out"]
    posterior.to_getdist().saveAsText(str(tmp_path / "saved"))
    for root in (study / "chains/ks_gaussian_peaks_held_out", tmp_path / "saved"):
        chain = getdist.loadMCSamples(str(root), no_cache=True, settings={"ignore_rows": 0.3})
        assert chain.sampler == "uncorrelated"
        assert chain.getEffectiveSamplesGaussianKDE(0) == pytest.approx(
            posterior.effective_size, abs=1
        )


@pytest.fixture
def valid_results(study):
    """Results that pass every check."""
    results = massmap.load_results(study)
    constraint = results.constraints[0]
    fom, posterior = constraint.fom["held_out"][KEY], constraint.posteriors["held_out"]
    return replace_first(
        replace(results, observation=Observation([], GOOD_FIT)),
        interval={KEY: [0.9 * fom, 1.1 * fom]},
        placebo_width=0.98,
        prediction_error=0.2,
        observed=Observed(constraint.node_means[0], posterior, GOOD_FIT),
        coverage=replace(constraint.coverage, mocks=250, inside_68=0.68, inside_95=0.95),
    )


def list_failures(results):
    return {check.name: check.detail for check in evaluate_checks(results) if not check.passed}


def test_each_check_fails_on_its_own_fault_alone(valid_results):
    constraint = valid_results.constraints[0]
    fom, (simulated,) = constraint.fom["held_out"][KEY], constraint.simulated_data
    outlier = replace(simulated, posterior=replace(simulated.posterior, fiducial_level=0.97))
    faulty = {
        "Goodness of fit": replace_first(
            valid_results, observed=replace(constraint.observed, goodness=BAD_FIT)
        ),
        "B modes": replace(valid_results, observation=Observation([], BAD_FIT)),
        "Training set": replace_first(valid_results, interval={KEY: [fom / 1.4, fom * 1.4]}),
        "Convergence": replace_first(valid_results, checks_converged=False),
        "Placebo": replace_first(valid_results, placebo_width=0.85),
        "Emulator": replace_first(valid_results, prediction_error=0.6),
        "Simulated data": replace_first(valid_results, simulated_data=[outlier]),
        "Coverage": replace_first(
            valid_results, coverage=replace(constraint.coverage, inside_68=0.55)
        ),
    }
    assert {check.name: check.passed for check in evaluate_checks(valid_results)} == dict.fromkeys(
        faulty, True
    )
    for name, results in faulty.items():
        assert list(list_failures(results)) == [name]
    # (ln 1.4 / ln 1.2)^2 is 3.4.
    assert "About 4 times as many" in list_failures(faulty["Training set"])["Training set"]


@pytest.mark.parametrize(
    ("change", "passed"),
    [({"inside_68": 0.85}, False), ({"inside_95": 0.85}, False), ({"mocks": 20}, None)],
)
def test_coverage_must_be_neither_low_nor_high_and_needs_enough_mocks(
    valid_results, change, passed
):
    coverage = replace(valid_results.constraints[0].coverage, **change)
    assert evaluate_checks(replace_first(valid_results, coverage=coverage))[-1].passed is passed


def test_a_posterior_that_has_not_converged_is_marked_wherever_it_is_shown(study):
    results = massmap.load_results(study)
    assert "Convergence" not in list_failures(results)
    constraint = results.constraints[-1]
    posteriors = {name: replace(p, converged=False) for name, p in constraint.posteriors.items()}
    gains = {
        name: replace(constraint[name], converged=False) for name in ("gain", "statistic_gain")
    }
    results = replace(results, constraints=[replace(constraint, posteriors=posteriors, **gains)])
    assert "Convergence" in list_failures(results)
    assert "not converged" in " ".join(summarise_study(results))
    for name in ("summary", "merits", "errors", "gains", "convergence", "coverage"):
        rows = [r for r in tables.build_tables(results)[name].rows if r[0] != "Prior alone"]
        assert rows
        assert all("not converged" in row[-1] for row in rows)


@pytest.mark.parametrize(
    ("low", "expected"),
    [
        (1.2, "MCALens beats KS with starlet peaks: 1.50"),
        (0.9, "No method shows a measurable gain"),
    ],
)
def test_a_winner_is_named_only_where_the_interval_excludes_one(study, low, expected):
    results = massmap.load_results(study)
    for constraint in results.constraints:
        if constraint.gain:
            constraint.gain.held_out[KEY] = Ratio(1.0, 0.8, 1.2)
    constraint.gain.held_out[KEY] = Ratio(1.5, low, 2.0)
    assert summarise_study(results)[0].startswith(expected)


def test_the_report_is_rebuilt_from_results_alone_and_escapes_text(study, tmp_path):
    label = "=<script>$\\x$"
    save_results(replace_first(massmap.load_results(study), method_label=label), tmp_path)
    assert run_command("report", tmp_path) is None
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page
    assert html.escape(label) in page
    assert f"'{label}" in (tmp_path / "tables/summary.csv").read_text("utf-8")
    (tmp_path / "results.npz").write_bytes(b"PK")
    assert "damaged" in run_command("report", tmp_path)


def test_results_and_maps_render_in_a_notebook(study, rng):
    output = replace_first(massmap.load_results(study), method_label="<b>")._repr_html_()
    assert all(text in output for text in ("Prior alone", "Placebo", "<td>&lt;b&gt;</td>"))
    shear = massmap.ShearMap(rng.normal(size=(20, 30)) + 0j, 1.0, np.ones((20, 30)), 1.0)
    kappa = massmap.kaiser_squires(shear)
    np.testing.assert_array_equal(massmap.plot_map(kappa).axes[0].images[0].get_array(), kappa.e)
    assert kappa._repr_png_().startswith(b"\x89PNG")


def test_a_browser_shows_the_full_page_from_one_file(study, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("chromium is not installed")
    probe = """<script>onload = () => { document.title = [
        [...document.images].filter(i => !i.naturalWidth).length,
        performance.getEntriesByType("resource").length,
        document.documentElement.scrollWidth > innerWidth,
        document.getElementById("checks").getBoundingClientRect().top < 600].join() }</script>"""
    page = tmp_path / "page.html"
    page.write_text((study / "report.html").read_text("utf-8") + probe, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1280,800 --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    # No broken image, no other file, no sideways scrolling, and the checks on the first screen.
    assert "<title>0,0,false,true</title>" in output
