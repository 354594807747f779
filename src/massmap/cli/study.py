"""``massmap study``, ``init`` and ``report``."""

import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from massmap.utils.errors import InputError

if TYPE_CHECKING:
    from massmap.results.study import Results

_BYTES_PER_MB = 1e6
_BYTES_PER_GB = 1e9
_EXIT_INTERRUPTED = 130  # the shell's status for a command stopped by Ctrl-C
_LOG_WIDTH = 160  # characters on a line, where the output is not a terminal


def run_study_command(
    settings: Annotated[
        str,
        Argument(
            metavar="[STUDY.toml | PRESET]",
            help="Presets: quick, paper, coverage, tomographic, marginalised.",
        ),
    ] = "quick",
    output: Annotated[Path, Option("--output", "-o", help="Directory for the results.")] = Path(
        "massmap-study"
    ),
    workers: Annotated[
        int | None, Option(min=1, max=1024, help="Local processes.  [default: one per core]")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use this Dask cluster instead.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate the cost.")] = False,
) -> None:
    """Compare map methods and statistics, from simulations to figures of merit.

    Running the same command again resumes it.
    """
    if dry_run:
        _print_estimate(settings, output, workers)
        return
    try:
        from massmap.study.cluster import Workers
        from massmap.study.run import run_on_workers
        from massmap.utils.progress import show_progress

        with Workers(scheduler, workers) as pool:
            with show_progress() as progress:
                results = run_on_workers(pool, settings, output, progress)
            _print_summary(results)
            from massmap.report.page import write_report

            print(f"Wrote {write_report(output, map_on=pool.map if pool.is_started else None)}")
    except KeyboardInterrupt:
        print(
            f"Stopped. Finished work is in {output}; run the same command to resume.",
            file=sys.stderr,
        )
        raise Exit(_EXIT_INTERRUPTED) from None


def run_init_command(
    case: Annotated[
        Literal[
            "light-cone",
            "slics",
            "maps",
            "cosmogrid",
            "gower-street",
            "healpix",
            "arrays",
            "observation",
        ],
        Argument(help="Where the simulations or data come from."),
    ] = "light-cone",
    output: Annotated[Path, Option("--output", "-o", help="The file.")] = Path("study.toml"),
) -> None:
    """Write a short, commented study file to edit."""
    if output.exists():
        raise InputError(f"{output} exists; choose another name with -o")
    template = resources.files("massmap.study.config") / "templates" / f"{case}.toml"
    output.write_text(template.read_text().replace("THIS_FILE", output.name), "utf-8")
    print(f"Wrote {output}; edit it, then run: massmap study {output}")


def run_report_command(
    folder: Annotated[Path, Argument(help="A study's directory.")],
    unblind: Annotated[bool, Option("--unblind", help="Show a blind study's values.")] = False,
) -> None:
    """Rebuild a study's report from its stored results."""
    from massmap.report.page import write_report
    from massmap.results.files import load_results

    if unblind:
        _print_summary(replace(load_results(folder), is_blind=False))
    print(f"Wrote {write_report(folder, unblind=unblind)}")


def _print_estimate(settings: str, output: Path, workers: int | None) -> None:
    from massmap.study.estimate import estimate_study
    from massmap.utils.threads import count_available_cores

    cost = estimate_study(settings, output)
    cores = workers or count_available_cores()
    minutes = cost.seconds_on(cores) / 60
    worker_gb = cost.worker_bytes / _BYTES_PER_GB
    client_gb = cost.client_bytes / _BYTES_PER_GB
    print(f"Maps:    {cost.maps:,} for each method, of which {cost.maps_done:,} are done")
    print(f"Time:    {cost.core_hours:.3g} core-hours; {minutes:.1f} minutes on {cores} cores")
    print(f"Memory:  {worker_gb:.2f} GB per worker, and {client_gb:.2f} GB for this command")
    print(f"Disk:    {cost.disk_bytes / _BYTES_PER_MB:,.0f} MB more in {output}")


def _print_summary(stored: Results) -> None:
    """Print a study's main tables, its answer, and any check that failed."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from massmap.report import labels, tables
    from massmap.report.answer import summarise_study
    from massmap.report.blinding import apply_blinding
    from massmap.report.checks import evaluate_checks

    results = apply_blinding(stored)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    title = f"Figure of merit on ({labels.format_symbols(results.headline)})"
    tables_by_title = {title: tables.build_summary_table(results)}
    if results.constraints[0].observed:
        title = "The observation" + (
            ", each row less its hidden values" if results.is_blind else ""
        )
        tables_by_title = {title: tables.build_observed_table(results)}
    elif results.constraints[0].edges:
        tables_by_title["Forecast errors"] = tables.build_forecast_table(results)
    for title, full_table in tables_by_title.items():
        content = full_table.drop_empty_columns()
        table = Table(title=Text(title), box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        for name, numeric in zip(content.header, content.find_numeric_columns(), strict=True):
            table.add_column(name, justify="right" if numeric else "left")
        for row in content.format_rows():
            table.add_row(*row)
        console.print(table)
    console.print(" ".join(summarise_study(results)))
    for check in evaluate_checks(stored):
        if check.passed is False:
            console.print(f"Failed check: {check.name}. {check.detail}")
