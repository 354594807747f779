"""Nothing that a blind study displays or stores reveals the observed values."""

import json
import pprint
import shutil
import zipfile
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

import massmap
from massmap.cli.study import _print_summary
from massmap.report.blinding import apply_blinding
from massmap.report.checks import evaluate_checks
from massmap.report.figure_specs import list_figures
from massmap.report.tables import build_tables
from massmap.results.files import save_results

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "released/format_3"


def build_results(offset):
    """Return two pipelines. `offset` moves the first; the second is fixed, as a prior would be."""
    results = massmap.load_results(SAMPLE_DIRECTORY)
    (constraint,) = results.constraints
    observed, (subset, *_) = constraint.observed, constraint.by_scale
    posterior = replace(
        observed.posterior,
        mean={name: mean + offset for name, mean in observed.posterior.mean.items()},
        points=observed.posterior.points.astype(float) + offset,
        fiducial_level=0.5 + offset,
    )
    moved = replace(
        constraint,
        observed=replace(
            observed,
            posterior=posterior,
            data=observed.data + 100 * offset,
            best_fit=observed.best_fit + 100 * offset,
        ),
        by_scale=[replace(subset, mean=subset.mean + offset), subset],
        by_source_bin=[subset],
        edges=constraint.edges | {"S_8": [0.3 + 10 * offset, 0.4]},
    )
    return replace(results, constraints=[moved, replace(constraint, method="other")])


def collect_text(results, capsys):
    constraint = results.constraints[0]
    records = (
        results,
        constraint,
        constraint.observed,
        constraint.observed.posterior,
        constraint.by_scale,
    )
    _print_summary(results)
    return [
        *(to_text(record) for record in records for to_text in (repr, str, pprint.pformat)),
        results._repr_html_(),
        capsys.readouterr().out,
        evaluate_checks(results),
        build_tables(apply_blinding(results)),
    ]


def test_displayed_text_is_independent_of_the_observed_values(capsys):
    first, second = (collect_text(build_results(offset), capsys) for offset in (0, 0.03))
    assert first == second
    assert f"std={build_results(0).constraints[0].observed.posterior.std}" in first[0]


def test_figures_are_independent_of_the_observed_values():
    def collect_lines(offset):
        results = apply_blinding(build_results(offset))
        sections = "measurement", "observed", "data_vector", "agreement"
        figures = [p.draw(results) for p in list_figures(results) if p.section in sections]
        axes = [ax for figure in figures for ax in figure.axes]
        return np.vstack([line.get_xydata() for ax in axes for line in ax.lines])

    np.testing.assert_allclose(collect_lines(0), collect_lines(0.03), atol=1e-6)


def test_blind_report_fails_a_check_on_the_true_values():
    results = build_results(offset=2)  # over 3 sigma from the fixed subset
    (check,) = (check for check in evaluate_checks(results) if check.name == "Source bins")
    assert check.passed is False
    assert "over 3 sigma" in results._repr_html_()


def assert_files_are_sealed(directory):
    for path in directory.rglob("results.json"):
        assert json.loads(path.read_text()).keys() == {"format", "versions", "is_blind", "sealed"}
        with np.load(path.with_suffix(".npz")) as arrays:
            assert {array.dtype.name for array in arrays.values()} == {"uint8"}
        assert b"S_8" not in path.with_suffix(".npz").read_bytes()


def test_stored_results_are_sealed_and_load_unchanged(tmp_path):
    expected = build_results(0.03)
    save_results(expected, tmp_path)
    save_results(expected, tmp_path)
    assert not (tmp_path / "earlier").exists()
    assert_files_are_sealed(tmp_path)
    actual = massmap.load_results(tmp_path)
    np.testing.assert_equal(asdict(actual), asdict(expected))


def test_readable_outputs_of_an_earlier_run_are_sealed_without_loss(tmp_path):
    directory = shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "study")
    expected = massmap.load_results(directory)
    (directory / "report.html").write_text("unblinded")
    save_results(build_results(0.03), directory)
    assert_files_are_sealed(directory)
    (archive,) = (directory / "earlier").iterdir()
    np.testing.assert_equal(asdict(massmap.load_results(archive)), asdict(expected))
    assert not (archive / "report.html").exists()
    assert zipfile.Path(archive / "report.zip", "report.html").read_text() == "unblinded"
