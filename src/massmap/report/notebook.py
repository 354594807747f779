"""Notebook representations of maps and results."""

import io

from massmap.core.maps import MassMap
from massmap.report import tables
from massmap.report.answer import summarise_study
from massmap.report.blinding import apply_blinding
from massmap.report.checks import evaluate_checks
from massmap.report.labels import format_symbols
from massmap.report.map_plot import plot_map
from massmap.report.templates import TEMPLATES
from massmap.results.study import Results


def render_png(kappa: MassMap) -> bytes:
    """Return the figure of `plot_map` as the bytes of a PNG file."""
    png = io.BytesIO()
    plot_map(kappa).savefig(png, dpi=100)
    return png.getvalue()


def render_html(results: Results) -> str:
    """Return the top of the report as HTML: its summary, its first table and its checks."""
    blinded = apply_blinding(results)
    return TEMPLATES.get_template("notebook.html").render(
        answer=summarise_study(blinded),
        checks=evaluate_checks(results),
        summary=tables.build_summary_table(blinded),
        headline=format_symbols(results.headline),
    )
