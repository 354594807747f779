"""The report: one self-contained page, with its figures, tables and chains as files beside it."""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from massmap.report import labels
from massmap.report.answer import summarise_study
from massmap.report.blinding import apply_blinding
from massmap.report.checks import evaluate_checks
from massmap.report.figure_specs import list_figures, render_figure
from massmap.report.labels import format_symbols
from massmap.report.tables import build_tables
from massmap.report.templates import TEMPLATES
from massmap.results.files import load_results
from massmap.results.report_files import PAGE_NAME, SUBDIRECTORIES, install_report
from massmap.results.study import BUILT_IN_DESCRIPTION, Results
from massmap.utils.files import generate_temporary_name, lock_directory, make_unique_names

# map_on(function, shared, items) returns function(shared, item) for each item.
MapOn = Callable[[Callable[[Any, Any], Any], Any, Sequence[Any]], list[Any]]


def write_report(folder: str | Path, *, unblind: bool = False, map_on: MapOn | None = None) -> Path:
    """Build report.html, figures/, tables/ and chains/ from the results stored in `folder`.

    Args:
        folder: The output directory of a finished study.
        unblind: Show an observation's central values, even if the study was blind.
        map_on: To draw in parallel, a function that is called as ``map_on(f, shared, items)`` and
            returns ``f(shared, item)`` for each item.
    """
    folder = Path(folder)
    results = load_results(folder)
    if unblind:
        results = replace(results, is_blind=False)
    with (
        lock_directory(folder),
        TemporaryDirectory(prefix=generate_temporary_name(), dir=folder) as name,
    ):
        _write_files(results, Path(name), map_on or _map_serially)
        install_report(Path(name), folder, results.is_blind)
    return folder / PAGE_NAME


def _map_serially(function: Callable[..., Any], shared: Any, items: Sequence[Any]) -> list[Any]:
    return [function(shared, item) for item in items]


def _write_files(unblinded: Results, directory: Path, map_on: MapOn) -> None:
    results = apply_blinding(unblinded)
    for name in SUBDIRECTORIES:
        (directory / name).mkdir()
    tables = build_tables(results)
    for name, table in tables.items():
        table.write_csv(directory / "tables" / f"{name}.csv")
    _write_chains(results, directory / "chains")
    page = TEMPLATES.get_template("page.html").render(
        results=results,
        answer=summarise_study(results),
        checks=evaluate_checks(unblinded),
        tables=tables,
        pictures=_write_figures(results, directory / "figures", map_on),
        amplitude=format_symbols([labels.get_amplitude_name(results)]),
        priors=labels.describe_priors(results),
        headline=format_symbols(results.headline),
        built_in=results.survey.suite == BUILT_IN_DESCRIPTION,
        settings=dict(_flatten_settings(results.settings)),
    )
    (directory / PAGE_NAME).write_text(page, "utf-8")


def _write_chains(results: Results, directory: Path) -> None:
    """Write each main posterior in the format that `getdist.loadMCSamples` reads."""
    constraints = results.constraints
    stems = make_unique_names(f"{c.method}_{c.statistic}" for c in constraints)
    for constraint, stem in zip(constraints, stems, strict=True):
        posteriors = dict(constraint.posteriors)
        if constraint.observed and not results.is_blind:
            posteriors["observed"] = constraint.observed.posterior
        for estimator, posterior in posteriors.items():
            samples = posterior.to_getdist()
            root = str(directory / f"{stem}_{estimator}")
            samples.precision = "%.6g"
            samples.saveAsText(root)
            samples.saveTextMetadata(root, {"converged": posterior.converged})


def _write_figures(
    results: Results, directory: Path, map_on: MapOn
) -> dict[str, list[dict[str, str]]]:
    """Save each figure as a PDF, and return the captions and PNG data of each section."""
    # The tables of simulations are large, and no figure shows them.
    results = replace(results, constraints=[replace(c, table=None) for c in results.constraints])
    specs = list(list_figures(results))
    sections: dict[str, list[dict[str, str]]] = {}
    names = make_unique_names(spec.section + spec.suffix for spec in specs)
    rendered = map_on(render_figure, results, specs)
    for spec, name, (png, pdf) in zip(specs, names, rendered, strict=True):
        (directory / f"{name}.pdf").write_bytes(pdf)
        image = {"caption": spec.caption, "data": base64.b64encode(png).decode()}
        sections.setdefault(spec.section, []).append(image)
    return sections


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
