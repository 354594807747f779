"""Contours of posteriors, drawn by GetDist."""

from collections.abc import Mapping, Sequence

from getdist import MCSamples, plots
from matplotlib import pyplot, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from massmap.report import labels
from massmap.report.figures import COLOURS, create_panels
from massmap.report.labels import ESTIMATOR_LABELS, flag_unconverged, format_symbols
from massmap.results.constraint import Constraint
from massmap.results.posterior import Posterior
from massmap.results.study import Results
from massmap.utils.files import make_unique_names

_SMOOTHING = {
    "smooth_scale_1D": 0.3,
    "smooth_scale_2D": 0.3,
    "fine_bins_2D": 64,
    "boundary_correction_order": 0,
}
_MAX_PARAMETERS = 6
_WIDTH_INCHES = 8


@rc_context({"text.parse_math": True})  # GetDist's labels are LaTeX
def plot_triangle(
    results: Results,
    posteriors: Mapping[str, Posterior],
    show_fiducial: bool = True,
    with_nuisances: bool = False,
) -> Figure:
    """Plot the 68% and 95% contours of each pair of parameters, and each marginal.

    A parameter for which every posterior only returns the prior is omitted.
    """
    names = results.parameters.names
    omitted = set.intersection(*(set(posterior.prior_only) for posterior in posteriors.values()))
    if not with_nuisances:
        omitted |= set(results.prior.nuisances)
    plotted = [name for name in names if name in results.headline or name not in omitted]
    plotted.sort(key=lambda name: name in results.prior.nuisances)
    identifiers = dict(zip(names, make_unique_names(names), strict=True))
    fiducial = dict(zip(identifiers.values(), results.parameters.fiducial, strict=True))
    plotter = plots.get_subplot_plotter(width_inch=_WIDTH_INCHES, scaling=False)
    plotter.settings.axes_fontsize, plotter.settings.axes_labelsize = 10, 13
    plotter.settings.linewidth = 1.3
    plotter.triangle_plot(
        _to_getdist(posteriors),
        [identifiers[name] for name in plotted[:_MAX_PARAMETERS]],
        filled=len(posteriors) == 1,
        contour_colors=_get_colours(len(posteriors)),
        markers=fiducial if show_fiducial else None,
        legend_labels=[],
    )
    figure = plotter.fig
    pyplot.close(figure)
    if results.is_blind and not show_fiducial:  # an observation's values are then only differences
        for axes in figure.axes:
            for axis in (axes.xaxis, axes.yaxis):
                label = axis.get_label_text()
                axis.label.set_text(f"Δ{label}" if label else "")
    for legend in figure.legends:
        legend.remove()
    legend = figure.legend(
        *_build_legend_entries(posteriors), loc="upper right", frameon=False, fontsize=10
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # the labels come from users
    return figure


def plot_added_bands(results: Results, constraints: list[Constraint]) -> Figure:
    """Plot the headline contours as finer bands are added: in sample above, held out below."""
    figure, axes = create_panels(2 * len(constraints), 2.8, column_count=len(constraints))
    names = results.parameters.names
    columns = [names.index(name) for name in results.headline]
    titled = list(zip(constraints, labels.format_titles(constraints), strict=True))
    cells = [(estimator, *pair) for estimator in reversed(ESTIMATOR_LABELS) for pair in titled]
    for ax, (estimator, constraint, title) in zip(axes, cells, strict=True):
        steps = [(step.bands, step.posteriors) for step in constraint.fewer_bands]
        steps.append((constraint.bands, constraint.posteriors))
        posteriors = {f"from {bands[0]}": by_estimator[estimator] for bands, by_estimator in steps}
        for samples, colour in zip(_to_getdist(posteriors), _get_colours(len(steps)), strict=True):
            density = samples.get2DDensity(*columns)
            levels = sorted(set(density.getContourLevels((0.95, 0.68))))  # equal on a plateau
            ax.contour(
                density.x, density.y, density.P, levels, colors=colour, linewidths=[0.6, 1.1]
            )
        for line, column in zip((ax.axvline, ax.axhline), columns, strict=True):
            line(results.parameters.fiducial[column], color="k", linestyle="--", linewidth=0.5)
        x, y = (format_symbols([name]) for name in results.headline)
        ax.set(title=f"{title},\n{ESTIMATOR_LABELS[estimator]}", xlabel=x, ylabel=y)
        ax.legend(*_build_legend_entries(posteriors), frameon=False, fontsize=7, loc="upper right")
    return figure


def _to_getdist(posteriors: Mapping[str, Posterior]) -> list[MCSamples]:
    return [posterior.to_getdist(**_SMOOTHING) for posterior in posteriors.values()]


def _get_colours(count: int) -> Sequence[str]:
    return [COLOURS[i % len(COLOURS)] for i in range(count)]


def _build_legend_entries(posteriors: Mapping[str, Posterior]) -> tuple[list[Line2D], list[str]]:
    lines = [Line2D([], [], color=colour) for colour in _get_colours(len(posteriors))]
    return lines, [flag_unconverged(label, p) for label, p in posteriors.items()]
