"""The figures of a study's report, apart from its contours."""

import math
from itertools import cycle, groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from numpy.typing import ArrayLike
from scipy.ndimage import binary_opening

from massmap.core.filters import smooth_gaussian
from massmap.report import labels
from massmap.report.labels import (
    ESTIMATOR_LABELS,
    flag_unconverged,
    format_pipeline,
    format_symbols,
)
from massmap.results.constraint import Constraint
from massmap.results.study import Results
from massmap.statistics.statistic import Block

COLOURS = "#555555", "#d55e00", "#009e73", "#0072b2", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
_WIDTH_INCHES = 10
_DISPLAY_SMOOTHING_ARCMIN = 2
_MAX_ROWS, _MAX_NODES = 11, 100
_COUNT_LABELS = "peaks", "minima"


def _create_figure(height: float, width: float = _WIDTH_INCHES) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def create_panels(count: int, height: float, column_count: int = 4) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` axes, in rows that are `height` inches high."""
    row_count = math.ceil(count / column_count)
    column_count = math.ceil(count / row_count)
    figure = _create_figure(height * row_count, min(_WIDTH_INCHES, 1 + 4 * column_count))
    return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]


def plot_figures_of_merit(results: Results) -> Figure:
    """Plot each pipeline's held-out and in-sample figures of merit, and the prior's."""
    constraints = results.constraints
    key = labels.get_headline_key(results)
    figure = _create_figure(1.3 + 0.3 * len(constraints))
    axes = figure.add_subplot()
    rows = np.arange(len(constraints))
    held_out, in_sample = (np.array([c.fom[r][key] for c in constraints]) for r in ESTIMATOR_LABELS)
    errors = abs(np.transpose([c.interval[key] for c in constraints]) - held_out)
    axes.errorbar(
        held_out, rows, xerr=errors, fmt="o", color=COLOURS[3], label="held out, 95% interval"
    )
    axes.plot(in_sample, rows, "D", color=COLOURS[1], fillstyle="none", label="in sample")
    axes.axvline(results.prior.fom[key], color="0.4", linestyle=":", label="prior alone")
    names = [flag_unconverged(format_pipeline(c), *c.posteriors.values()) for c in constraints]
    axes.set_yticks(rows, names)
    axes.set(xlim=(0, None), ylim=(len(constraints) - 0.5, -0.5))
    axes.set_xlabel(f"figure of merit on ({format_symbols(key)})")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def plot_example_maps(results: Results) -> Figure:
    """Plot the truth and each reconstruction of one tile, and outline large masked regions."""
    example, pixel_arcmin = results.example, results.survey.pixel_arcmin
    assert example is not None and pixel_arcmin is not None
    mask = example.mask
    ny, nx = mask.shape
    smoothing = max(_DISPLAY_SMOOTHING_ARCMIN, pixel_arcmin)
    images = {"True convergence": example.truth}
    for reconstruction in example.maps:
        if reconstruction.denoised:
            images[reconstruction.method_label] = reconstruction.kappa
        else:
            title = f"{reconstruction.method_label}, smoothed by {smoothing:g}'"
            images[title] = smooth_gaussian(reconstruction.kappa, smoothing / pixel_arcmin)
    height = float(np.clip(2.9 * ny / nx, 1, 6)) + 0.4
    figure, axes = create_panels(len(images), height, column_count=3)
    scale = example.truth.std()
    holes = binary_opening(~mask, np.ones((3, 3)))
    extent = 0, nx * pixel_arcmin / 60, 0, ny * pixel_arcmin / 60
    for ax, (title, image) in zip(axes, images.items(), strict=True):
        artist = ax.imshow(image - image[mask].mean(), "magma", origin="lower", extent=extent)
        artist.set_clim(-2 * scale, 4 * scale)
        if holes.any():
            ax.contour(holes, [0.5], colors="white", linewidths=0.5, origin="lower", extent=extent)
        ax.set(title=title, xlabel="degrees")
    figure.colorbar(artist, ax=axes, label="convergence", shrink=0.7, extend="both")
    return figure


def plot_robustness(results: Results) -> Figure:
    """Plot the shift that each systematic error causes in each pipeline."""
    constraints = results.constraints
    figure = _create_figure(1.2 + 0.3 * len(constraints))
    (axes,) = figure.subplots(1, len(constraints[0].robustness), squeeze=False, sharey=True)
    for ax, *shifts in zip(axes, *(c.robustness for c in constraints), strict=True):
        sigmas, errors = [s.sigmas for s in shifts], [s.sigmas_error for s in shifts]
        ax.barh(range(len(constraints)), sigmas, 0.6, xerr=errors, color=COLOURS[3])
        ax.axvline(0, color="k", linewidth=0.5)
        ax.set_title(labels.format_shift(shifts[0]))
        ax.set_xlabel(f"shift of {format_symbols([shifts[0].parameter])} (sigma)")
    axes[0].set_yticks(range(len(constraints)), [format_pipeline(c) for c in constraints])
    axes[0].invert_yaxis()
    return figure


def plot_emulator_errors(results: Results) -> Figure:
    """Plot the leave-one-out errors over all nodes and bins, in percent and in sigma."""
    constraints = results.constraints[::-1]
    figure = _create_figure(1 + 0.3 * len(constraints))
    units = {"percent": "error (%)", "sigma": "error / the survey's error"}
    for ax, (unit, label) in zip(figure.subplots(1, 2, sharey=True), units.items(), strict=True):
        errors = [c.emulator[unit][np.isfinite(c.emulator[unit])] for c in constraints]
        ax.boxplot(errors, orientation="horizontal", whis=(2.5, 97.5), showfliers=False)
        ax.set_yticks(range(1, len(constraints) + 1), [format_pipeline(c) for c in constraints])
        ax.set_xlabel(label)
    return figure


def plot_coverage(results: Results) -> Figure:
    """Plot the fraction of mocks whose truth lies within each credible level."""
    figure = _create_figure(3.8, width=7.5)
    axes = figure.add_subplot(aspect=1)
    axes.set(xlabel="credible level", ylabel="mocks with the truth inside")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
    for constraint in results.constraints:
        if constraint.coverage:
            axes.ecdf(constraint.coverage.levels, label=format_pipeline(constraint))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def can_plot_as_grid(family: list[Constraint]) -> bool:
    """Return whether all pipelines have the same blocks, and few enough for one row each."""
    layouts = {tuple(block.y_label for block in c.layout.blocks) for c in family}
    return len(layouts) == 1 and len(layouts.pop()) <= _MAX_ROWS


def plot_node_means(results: Results, family: list[Constraint]) -> Figure:
    """Plot each node's mean data vector, with a row per block and a column per pipeline."""
    row_count = len(family[0].layout.blocks)
    figure = _create_figure(1.1 + 1.5 * row_count)
    grid = figure.subplots(row_count, len(family), squeeze=False)
    for column, constraint, title in zip(grid.T, family, labels.format_titles(family), strict=True):
        blocks = constraint.layout.blocks
        means = np.split(constraint.node_means, _get_block_sizes(blocks).cumsum()[:-1], axis=1)
        for ax, block, values in zip(column, blocks, means, strict=True):
            lines = _draw_node_lines(ax, results, block.centres, values)
            if block.y_label in _COUNT_LABELS and np.nanmax(values) > 30 * (np.nanmin(values) + 1):
                ax.set_yscale("symlog", linthresh=1, linscale=0.4)
                ax.yaxis.set_minor_locator(NullLocator())
                ax.yaxis.set_major_formatter("{x:,.0f}")
            ax.autoscale_view()
            label = labels.format_block(block)
            ax.text(0.97, 0.93, label, transform=ax.transAxes, ha="right", va="top")
            ax.set_ylabel(block.y_label if constraint is family[0] else "")
        column[0].set_title(title)
        column[-1].set_xlabel(block.x_label)
    figure.colorbar(lines, ax=grid, label=lines.get_label(), aspect=12 + 5 * row_count)
    return figure


def plot_node_deviations(results: Results, family: list[Constraint]) -> Figure:
    """Plot each node's deviation from the mean of all nodes, in sigma, for long data vectors."""
    figure, axes = create_panels(len(family), 2.1, column_count=1)
    figure.set_figwidth(_WIDTH_INCHES)
    for ax, constraint in zip(axes, family, strict=True):
        means = constraint.node_means[:, constraint.used]
        scores = (means - np.nanmean(means, axis=0)) / constraint.std
        lines = _draw_node_lines(ax, results, np.arange(scores.shape[1]), scores)
        ax.autoscale_view()
        ax.set(
            title=format_pipeline(constraint), ylabel="sigma", xlim=(-0.5, scores.shape[1] - 0.5)
        )
        _label_segments(ax, constraint)
    figure.colorbar(lines, ax=axes, label=lines.get_label(), aspect=12 + 5 * len(axes))
    return figure


def plot_correlations(_: Results, family: list[Constraint]) -> Figure:
    """Plot the correlation matrix of the bins in use, with lines between its segments."""
    figure, axes = create_panels(len(family), 3.2)
    for ax, constraint, title in zip(axes, family, labels.format_titles(family), strict=True):
        artist = ax.imshow(
            constraint.correlation, "RdBu_r", vmin=-1, vmax=1, interpolation="nearest"
        )
        for end in _label_segments(ax, constraint, rotation=90):
            ax.axhline(end, color="0.3", linewidth=0.5, linestyle="--")
        ax.set(yticks=[], title=title)
    figure.colorbar(artist, ax=axes, label="correlation", shrink=0.8)
    return figure


def _get_block_sizes(blocks: list[Block]) -> np.ndarray:
    return np.array([len(block.centres) for block in blocks])


def _draw_node_lines(
    ax: Axes, results: Results, x: ArrayLike, values: np.ndarray
) -> LineCollection:
    """Draw a line for each node, coloured by its S_8 or else its first parameter."""
    names = results.parameters.names
    name = "S_8" if "S_8" in names else names[0]
    values = values[:_MAX_NODES]
    lines = LineCollection(
        [np.c_[x, curve] for curve in values],
        array=np.array(results.parameters.nodes)[:_MAX_NODES, names.index(name)],
        linewidths=0.7,
        label=format_symbols([name]),
    )
    ax.add_collection(lines)
    if np.size(x) == 1:
        ax.scatter(np.repeat(x, len(values)), values, 6, lines.get_array())
    return lines


def _label_segments(ax: Axes, constraint: Constraint, rotation: int = 0) -> np.ndarray:
    """Label the bins in use by block, or by statistic and map if many; return the boundaries."""
    blocks = constraint.layout.blocks
    if len(blocks) <= _MAX_ROWS and len({block.y_label for block in blocks}) == 1:
        names = [labels.format_block(block) for block in blocks]
    else:
        names = [f"{b.y_label}\n{b.sources if b.name else ''}".strip() for b in blocks]
    runs = groupby(np.repeat(names, _get_block_sizes(blocks))[constraint.used])
    run_names, sizes = zip(*((name, len(list(run))) for name, run in runs), strict=True)
    ends = np.cumsum(sizes) - 0.5
    for end in ends[:-1]:
        ax.axvline(end, color="0.3", linewidth=0.5, linestyle="--")
    tick_labels = [label.replace("\n", " ") for label in run_names] if rotation else run_names
    angle = rotation if len(ends) > 1 else 0
    ax.set_xticks(ends - np.divide(sizes, 2), tick_labels, rotation=angle, size=7)
    return ends[:-1]


def plot_data_vector(results: Results, constraint: Constraint) -> Figure:
    """Draw the residuals in sigma and, unless the study is blind, the data and their best fit."""
    observed = constraint.observed
    assert observed is not None and observed.best_fit is not None and observed.errors is not None
    data, fit, errors = observed.data[constraint.used], observed.best_fit, observed.errors
    figure = _create_figure(2.4 if results.is_blind else 4.6)
    x = np.arange(len(data))
    if results.is_blind:
        bottom = figure.subplots()
    else:
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        top.errorbar(x, data, errors, fmt=".", color="k", linewidth=0.8, label="observed")
        top.plot(x, fit, "_", color=COLOURS[1], markersize=9, markeredgewidth=1.5, label="best fit")
        if (data > 0).mean() > 0.8 and data.max() > 30 * np.median(errors):
            top.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(errors.min())))
            top.yaxis.set_major_formatter("{x:g}")
        top.set_ylabel("value")
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.axes[0].set_title(format_pipeline(constraint))
    bottom.axhspan(-1, 1, color="0.9")
    bottom.plot(x, (data - fit) / errors, ".", color="k")
    bottom.set_ylabel("difference (sigma)")
    for axes in figure.axes:
        _label_segments(axes, constraint)
    return figure


def plot_subset_agreement(results: Results, constraint: Constraint) -> Figure:
    """Plot the amplitude from each scale cut and from each source bin."""
    assert constraint.observed is not None
    name = labels.get_amplitude_name(results)
    posterior = constraint.observed.posterior
    rows = [(f"scales from {subset.label}", subset) for subset in constraint.by_scale or []]
    rows += [(f"source bin {subset.label}", subset) for subset in constraint.by_source_bin or []]
    figure = _create_figure(1.2 + 0.35 * len(rows), width=7.5)
    axes = figure.add_subplot()
    mean, std = posterior.mean[name], posterior.std[name]
    axes.axvspan(mean - std, mean + std, color="0.9")
    means, errors = [subset.mean for _, subset in rows], [subset.std for _, subset in rows]
    axes.errorbar(means, range(len(rows)), xerr=errors, fmt="o", color=COLOURS[3])
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set_xlabel(format_symbols([name]))
    axes.set(title=format_pipeline(constraint), ylim=(len(rows) - 0.5, -0.5))
    return figure


def plot_scale_cuts(results: Results, constraint: Constraint) -> Figure:
    """Plot the error, and the bias from ignoring each effect, against the smallest scale."""
    steps = constraint.by_scale or []
    name = format_symbols([labels.get_amplitude_name(results)])
    scales = [step.label for step in steps]
    effects = list(steps[0].biases)
    figure, axes = create_panels(2 if effects else 1, 3.2)
    axes[0].plot(scales, [step.std for step in steps], "o-", color=COLOURS[3])
    axes[0].set(title=format_pipeline(constraint), ylabel=f"error of {name}", ylim=(0, None))
    for effect, colour in zip(effects, cycle(COLOURS), strict=False):
        biases = [step.biases[effect] for step in steps]
        axes[1].plot(scales, biases, "o-", color=colour, label=labels.format_effect(effect))
    if effects:
        axes[1].axhspan(-0.5, 0.5, color="0.92")
        axes[1].set(title="If no effect were modelled", ylabel=f"bias of {name} (sigma)")
        figure.legend(loc="outside right center", frameon=False, fontsize=8)
    for ax in axes:
        ax.set_xlabel("smallest scale")
    return figure
