"""The list of figures in a report, and their rendering to PNG and PDF."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from matplotlib import rc_context
from matplotlib.figure import Figure

from massmap.report import figures, labels
from massmap.report.contours import plot_added_bands, plot_triangle
from massmap.report.labels import ESTIMATOR_LABELS, format_pipeline
from massmap.results.constraint import LISTED_FAMILY, Constraint
from massmap.results.posterior import silence_getdist
from massmap.results.study import Results


@dataclass(frozen=True)
class FigureSpec:
    """A figure to draw from the results. Its file is named `section` + `suffix`."""

    section: str
    caption: str
    plot: Callable[..., Figure]
    subject: object = None  # the second argument of `plot`, if it takes one
    suffix: str = ""

    def draw(self, results: Results) -> Figure:
        """Call `plot` on the results and the subject."""
        return self.plot(results) if self.subject is None else self.plot(results, self.subject)


def render_figure(results: Results, spec: FigureSpec) -> tuple[bytes, bytes]:
    """Draw a figure, and return the bytes of its PNG and PDF files."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with silence_getdist(), rc_context({"font.size": 9, "axes.titlesize": 10}):
        with rc_context({"text.parse_math": False}):  # labels come from users
            figure = spec.draw(results)
        figure.savefig(png, dpi=130)
        figure.set_layout_engine(None)  # the layout is done
        figure.savefig(pdf, format="pdf")
    return png.getvalue(), pdf.getvalue()


def list_figures(results: Results) -> Iterator[FigureSpec]:
    """Yield every figure that the report can draw from `results`."""
    caption = "The held-out figure ranks the pipelines."
    yield FigureSpec("merits", caption, figures.plot_figures_of_merit)
    yield from _list_best_figures(labels.find_best(results), results.is_blind)
    if results.example:
        caption = "One tile at the fiducial point. White lines outline the larger masked regions."
        yield FigureSpec("maps", caption, figures.plot_example_maps)
    for _, family in groupby(results.constraints, lambda c: c.family):
        yield from _list_family_figures(list(family), len(results.headline))
    caption = "Boxes hold half of the errors, and whiskers 95%."
    yield FigureSpec("emulator", caption, figures.plot_emulator_errors)
    if results.constraints[0].robustness:
        caption = "Bars are the mean over pairs of surveys, and lines its standard error."
        yield FigureSpec("robustness", caption, figures.plot_robustness)
    if results.constraints[0].coverage:
        caption = "A right posterior follows the diagonal."
        yield FigureSpec("coverage", caption, figures.plot_coverage)


def _list_best_figures(best: Constraint, is_blind: bool) -> Iterator[FigureSpec]:
    """Yield the figures of a measurement or forecast, for the pipeline that the report quotes."""
    has_scale_cuts = len(best.by_scale or []) > 1
    if best.observed:
        caption = "Other parameters only return their prior, or are nuisances."
        plot = partial(plot_triangle, show_fiducial=False, with_nuisances=True)
        posteriors = {format_pipeline(best): best.observed.posterior}
        yield FigureSpec("measurement", caption, plot, posteriors)
    if best.observed and best.observed.best_fit is not None:
        caption = "Neighbouring bins are correlated, so judge the fit by its χ²."
        yield FigureSpec("data_vector", caption, figures.plot_data_vector, best)
        if not is_blind and (has_scale_cuts or best.by_source_bin):
            caption = "The grey band is the result from all of the data."
            yield FigureSpec("agreement", caption, figures.plot_subset_agreement, best)
    if has_scale_cuts:
        caption = "A cut costs precision, and lessens the bias from effects on small scales."
        yield FigureSpec("scales", caption, figures.plot_scale_cuts, best)


def _list_family_figures(family: list[Constraint], headline_count: int) -> Iterator[FigureSpec]:
    """Yield the figures that compare the pipelines of one family."""
    first = family[0]
    label = "each pipeline" if first.family == LISTED_FAMILY else first.statistic_label
    suffix, label = f"_{first.family}", label[:1].upper() + label[1:]
    if figures.can_plot_as_grid(family):
        caption = f"{label}: the survey's mean at each node."
        yield FigureSpec("histograms", caption, figures.plot_node_means, family, suffix)
    else:
        caption = f"{label}: each node's mean, less that of all nodes."
        yield FigureSpec("histograms", caption, figures.plot_node_deviations, family, suffix)
    caption = f"{label}: correlations between the bins in use."
    yield FigureSpec("correlations", caption, figures.plot_correlations, family, suffix)
    if first.observed and len(family) > 1:
        posteriors = {format_pipeline(c): c.observed.posterior for c in family if c.observed}
        plot = partial(plot_triangle, show_fiducial=False)
        yield FigureSpec("observed", f"{label}: the observation.", plot, posteriors, suffix)
    for estimator, estimator_label in ESTIMATOR_LABELS.items():
        posteriors = {format_pipeline(c): c.posteriors[estimator] for c in family}
        caption = f"{label}, {estimator_label}."
        yield FigureSpec("contours", caption, plot_triangle, posteriors, f"{suffix}_{estimator}")
    if headline_count == 2 and (with_bands := [c for c in family if c.fewer_bands]):
        caption = f"{label}: each contour uses the bands from the one named to the coarsest."
        yield FigureSpec("bands", caption, plot_added_bands, with_bands, suffix)
    for i, (tag, qualifier) in enumerate([("", ""), ("_coarse", " in the three coarsest bands")]):
        if tested := [c for c in family if len(c.simulated_data) > i]:
            posteriors = {format_pipeline(c): c.simulated_data[i].posterior for c in tested}
            caption = f"{label}{qualifier}, with the fiducial node as data."
            yield FigureSpec("simulated_data", caption, plot_triangle, posteriors, suffix + tag)
