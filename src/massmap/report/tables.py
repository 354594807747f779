"""The report's tables, as rows that the page, the CSV files and the terminal all show."""

import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from massmap.report import labels
from massmap.report.labels import ESTIMATOR_LABELS, format_number, format_pipeline, format_symbols
from massmap.results.constraint import (
    LISTED_FAMILY,
    Constraint,
    FewerBands,
    Gain,
    get_main_posterior,
)
from massmap.results.posterior import Posterior
from massmap.results.study import Results

_Cell = str | int | float
_Rows = Iterable[Iterable[_Cell]]


@dataclass(frozen=True)
class ReportTable:
    """A header and its rows."""

    header: list[str]
    rows: list[list[_Cell]]

    def drop_empty_columns(self) -> ReportTable:
        """Return a copy without the columns that are blank in every row."""
        indices = [i for i in range(len(self.header)) if any(row[i] != "" for row in self.rows)]
        rows = [[row[i] for i in indices] for row in self.rows]
        return ReportTable([self.header[i] for i in indices], rows)

    def format_rows(self) -> list[list[str]]:
        """Return the rows as text, with numbers rounded for display."""
        return [
            [format_number(c) if isinstance(c, float) else str(c) for c in r] for r in self.rows
        ]

    def find_numeric_columns(self) -> list[bool]:
        """Return whether each column contains numbers."""
        columns = zip(*self.rows, strict=True)
        return [any(not isinstance(cell, str) for cell in column) for column in columns]

    def write_csv(self, path: Path) -> None:
        """Write the table as a CSV file, with its numbers at full precision."""
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(map(_escape_formula, self.header))
            writer.writerows(map(_escape_formula, row) for row in self.rows)


def _escape_formula(cell: _Cell) -> _Cell:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def build_summary_table(results: Results) -> ReportTable:
    """Tabulate the headline figure of merit of each pipeline."""
    key = labels.get_headline_key(results)
    rows: list[list[_Cell]] = [
        [
            c.method_label,
            labels.format_statistic(c),
            c.fom["in_sample"][key],
            c.fom["held_out"][key],
            "{} to {}".format(*map(format_number, c.interval[key])),
            _format_gain(c.gain, key) if c.gain else "",
            *(shift.sigmas for shift in c.robustness),
            _format_note(*c.posteriors.values(), *filter(None, [c.gain])),
        ]
        for c in results.constraints
    ]
    baseline = next((c.gain.over for c in results.constraints if c.gain), None)
    gain = f"Gain over {baseline.method_label}" if baseline else "Gain"
    first = results.constraints[0]
    if first.family == LISTED_FAMILY:
        gain = "Gain over the first"
    shifts = [f"Sigma for {labels.format_shift(shift)}" for shift in first.robustness]
    header = ["Method", "Statistic", "In sample", "Held out", "95% interval", gain, *shifts, "Note"]
    prior_fom = results.prior.fom[key]
    return _add_prior_row(ReportTable(header, rows), "", prior_fom, prior_fom)


def build_forecast_table(results: Results) -> ReportTable:
    """Tabulate the held-out errors that a forecast quotes."""
    names = labels.get_quoted_names(results)
    header = [format_symbols([name]) for name in names]
    table = _tabulate(results, header, lambda c: [[c.posteriors["held_out"].std[n] for n in names]])
    return _add_prior_row(table, *(results.prior.std[name] for name in names))


def build_observed_table(results: Results) -> ReportTable:
    """Tabulate each pipeline's measurement of the non-nuisance parameters, and its fit."""
    names = [name for name in results.parameters.names if name not in results.prior.nuisances]
    names.sort(key=lambda name: name != "S_8")

    def build_rows(constraint: Constraint) -> _Rows:
        if constraint.observed:
            posterior, fit = constraint.observed.posterior, constraint.observed.goodness
            estimates = (labels.format_estimate(posterior, name) for name in names)
            yield *estimates, fit.chi_squared, fit.dof, fit.p_value, _format_warnings(posterior)

    header = [*(format_symbols([name]) for name in names), "χ²", "Freedom", "p", "Note"]
    return _tabulate(results, header, build_rows)


def build_tables(results: Results) -> dict[str, ReportTable]:
    """Return every table that has rows, keyed by the stem of its file name."""
    first = results.constraints[0]
    key, amplitude = labels.get_headline_key(results), labels.get_amplitude_name(results)
    symbols = [format_symbols([name]) for name in results.parameters.names]
    ignored_effects = first.by_scale[0].biases if first.by_scale else {}
    tabulate = partial(_tabulate, results)
    tables = {
        "summary": build_summary_table(results),
        "merits": _build_estimator_table(results, "fom", map(format_symbols, results.prior.fom)),
        "errors": _build_estimator_table(results, "std", symbols),
        "observed": build_observed_table(results),
        "budget": tabulate(
            ["Total", *map(labels.format_effect, first.error_budget or {})],
            partial(_build_budget_rows, amplitude=amplitude),
        ),
        "scales": tabulate(
            ["Smallest scale", "Bins", "Figure of merit", f"Error of {format_symbols([amplitude])}"]
            + [f"Bias from {labels.format_effect(name)}" for name in ignored_effects],
            _build_scale_rows,
        ),
        "gains": tabulate(
            ["Over", "Parameters", "Ratio", "Low", "High", "Verdict", "Note"], _build_gain_rows
        ),
        "robustness": tabulate(
            ["Error", "Parameter", "Shift", "In sigma", "Its error", "Note"], _build_robustness_rows
        ),
        "accuracy": ReportTable(
            ["Method", "Shear smoothing (arcmin)", "RMSE", "Best kernel (arcmin)"],
            [list(row.values()) for row in results.accuracy or []],
        ),
        "bands": tabulate(
            ["Bands", "In sample", "Held out", "Note"], partial(_build_band_rows, key=key)
        ),
        "simulated_data": tabulate(
            ["Bands", "Figure of merit", "Credible level of the truth (%)", "Note"],
            partial(_build_simulated_data_rows, key=key),
        ),
        "emulator": tabulate(
            [
                *("Bins used", "Empty bins dropped", "Median error (%)", "95th percentile (%)"),
                *("Median error (sigma)", "95th percentile (sigma)", "Placebo width"),
            ],
            _build_emulator_rows,
        ),
        "convergence": tabulate(
            ["Recipe", "Effective samples", "Gelman-Rubin", "Note"], _build_convergence_rows
        ),
        "coverage": tabulate(
            ["Mocks", "Inside 68% (%)", "Inside 95% (%)", "Held-out merit", "Note"],
            partial(_build_coverage_rows, key=key),
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _tabulate(
    results: Results, header: list[str], build_rows: Callable[[Constraint], _Rows]
) -> ReportTable:
    """Collect the rows of every pipeline, with its label as the first column."""
    rows = [[format_pipeline(c), *row] for c in results.constraints for row in build_rows(c)]
    return ReportTable(["Pipeline", *header], rows)


def _add_prior_row(table: ReportTable, *cells: _Cell) -> ReportTable:
    padding = [""] * (len(table.header) - len(cells) - 1)
    return ReportTable(table.header, [*table.rows, ["Prior alone", *cells, *padding]])


def _build_estimator_table(results: Results, field: str, columns: Iterable[str]) -> ReportTable:
    """Tabulate `field`, "fom" or "std", of each estimator's forecast and of the prior."""

    def build_rows(constraint: Constraint) -> _Rows:
        for estimator, label in ESTIMATOR_LABELS.items():
            posterior = constraint.posteriors[estimator]
            yield label, *posterior[field].values(), _format_warnings(posterior)

    table = _tabulate(results, ["Recipe", *columns, "Note"], build_rows)
    return _add_prior_row(table, "", *results.prior[field].values())


def _build_budget_rows(constraint: Constraint, amplitude: str) -> _Rows:
    if constraint.error_budget:
        yield get_main_posterior(constraint).std[amplitude], *constraint.error_budget.values()


def _build_scale_rows(constraint: Constraint) -> _Rows:
    for subset in constraint.by_scale or []:
        yield subset.label, subset.bins, subset.fom, subset.std, *subset.biases.values()


def _build_gain_rows(constraint: Constraint) -> _Rows:
    for gain in filter(None, (constraint.gain, constraint.statistic_gain)):
        baseline = f"{gain.over.method_label}, {gain.over.statistic_label}"
        for key, ratio in gain.held_out.items():
            verdict = labels.classify_gain(ratio)
            yield baseline, format_symbols(key), *ratio.values(), verdict, _format_note(gain)


def _build_robustness_rows(constraint: Constraint) -> _Rows:
    for shift in constraint.robustness:
        names = labels.format_shift(shift), format_symbols([shift.parameter])
        yield *names, shift.shift, shift.sigmas, shift.sigmas_error, _format_note(shift)


def _build_band_rows(constraint: Constraint, key: str) -> _Rows:
    if constraint.fewer_bands:
        for step in (*constraint.fewer_bands, FewerBands(constraint.bands, constraint.posteriors)):
            pair = step.posteriors["in_sample"], step.posteriors["held_out"]
            yield " ".join(step.bands), *(p.fom[key] for p in pair), _format_note(*pair)


def _build_simulated_data_rows(constraint: Constraint, key: str) -> _Rows:
    for step in constraint.simulated_data:
        level = round(100 * (step.posterior.fiducial_level or 0))
        yield " ".join(step.bands), step.posterior.fom[key], level, _format_note(step.posterior)


def _build_emulator_rows(constraint: Constraint) -> _Rows:
    emulator = constraint.emulator
    errors = [np.nanquantile(abs(e), [0.5, 0.95]) for e in (emulator.percent, emulator.sigma)]
    counts = int(constraint.used.sum()), constraint.empty_bins
    yield *counts, *np.ravel(errors).tolist(), constraint.placebo_width


def _build_convergence_rows(constraint: Constraint) -> _Rows:
    for estimator, label in ESTIMATOR_LABELS.items():
        posterior = constraint.posteriors[estimator]
        yield label, posterior.effective_size, f"{posterior.r_hat:.4f}", _format_note(posterior)


def _build_coverage_rows(constraint: Constraint, key: str) -> _Rows:
    if coverage := constraint.coverage:
        posterior = constraint.posteriors["held_out"]
        percentages = (round(100 * f, 6) for f in (coverage.inside_68, coverage.inside_95))
        yield coverage.mocks, *percentages, posterior.fom[key], _format_note(posterior, coverage)


def _format_gain(gain: Gain, key: str) -> str:
    ratio = gain.held_out[key]
    return f"{ratio.ratio:.2f} ({ratio.low:.2f} to {ratio.high:.2f}): {labels.classify_gain(ratio)}"


def _format_note(*records: labels.SamplerResult) -> str:
    return "" if all(record.converged for record in records) else labels.NOT_CONVERGED


def _format_warnings(posterior: Posterior) -> str:
    """Return warnings on convergence, and on non-nuisance parameters that keep their prior."""
    fom_names = ",".join(posterior.fom).split(",")
    names = [name for name in posterior.prior_only if name in fom_names]
    warning = f"prior only: {format_symbols(names)}" if names else ""
    return "; ".join(filter(None, (_format_note(posterior), warning)))
