"""Inference on statistics that were computed elsewhere."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from massmap.inference.prior import Prior
from massmap.inference.table import SimulationTable, is_covariance_matrix, to_data_vector
from massmap.io.arrays import ArrayFile
from massmap.io.node_tables import read_nodes
from massmap.io.small_tables import read_columns
from massmap.results.constraint import Names
from massmap.results.files import require_no_foreign_outputs, save_results
from massmap.results.study import Results, SurveySummary
from massmap.simulation.design import Design
from massmap.simulation.suites.seeds import SeedSharing
from massmap.statistics.statistic import Block, Layout
from massmap.study.analysis.comparison import compare_pipelines
from massmap.study.analysis.constraint import ANALYSIS_STEP_COUNT, analyse_pipeline
from massmap.study.analysis.inputs import AnalysisInputs
from massmap.study.config.sections import ArraysSection, Settings
from massmap.study.config.study_file import load_settings
from massmap.study.design.priors import Priors, build_priors
from massmap.utils.arrays import to_finite_array
from massmap.utils.errors import InputError
from massmap.utils.files import lock_directory
from massmap.utils.progress import Progress, show_progress

EXTERNAL_SURVEY = SurveySummary("statistics computed elsewhere")
_PROGRESS_DELAY_SECONDS = 3


def build_simulation_table(
    design: Design,
    training: ArrayLike,
    covariance: ArrayLike | None,
    skies: SeedSharing | ArrayLike | None,
) -> SimulationTable:
    """Build the table of full surveys at the nodes, with a covariance set, a matrix, or neither."""
    values = to_finite_array("training", training)
    values = values[:, None] if values.ndim == 2 else values
    if values.ndim != 3 or len(values) != len(design.nodes) or not values.size:
        raise InputError(
            f"training has shape {np.shape(training)}; give ({len(design.nodes)} nodes, bins) or "
            f"({len(design.nodes)} nodes, realisations, bins)"
        )
    _, realisation_count, bin_count = values.shape
    ids = _assign_realisation_ids(design.nodes, realisation_count, skies)
    surveys, matrix = np.empty((0, bin_count)), None
    if covariance is not None:
        surveys = to_finite_array("covariance", covariance)
        if surveys.ndim != 2 or surveys.shape[1] != bin_count:
            raise InputError(
                f"covariance has shape {surveys.shape}; give (realisations, {bin_count}) surveys, "
                f"a ({bin_count}, {bin_count}) matrix, or none"
            )
        if is_covariance_matrix(surveys):
            surveys, matrix = np.empty((0, bin_count)), surveys
    points = design.nodes.repeat(realisation_count, axis=0)
    return SimulationTable.of(
        design.names,
        np.r_[points, np.tile(design.fiducial, (len(surveys), 1))],
        np.r_[values.reshape(-1, bin_count), surveys],
        sky=np.r_[ids, len(ids) + np.arange(len(surveys))],
        is_covariance=np.arange(len(ids) + len(surveys)) >= len(ids),
        covariance_matrix=matrix,
    )


def _assign_realisation_ids(
    nodes: np.ndarray, realisation_count: int, skies: SeedSharing | ArrayLike | None
) -> np.ndarray:
    """Return a label below the row count for each (node, realisation), equal for equal seeds.

    `skies` is that of `infer`. Rows of `nodes` that are equal count as realisations of one node.
    """
    shape = len(nodes), realisation_count
    if skies is None or isinstance(skies, str):
        if skies not in (None, "shared", "independent"):
            raise InputError(f'skies is {skies!r}; give "shared", "independent" or the seeds')
        _, node, counts = np.unique(nodes, axis=0, return_inverse=True, return_counts=True)
        if skies == "independent" or (skies is None and counts.min() * realisation_count == 1):
            return np.arange(len(nodes) * realisation_count)
        seeds = np.empty(len(nodes), int)  # the rank of each row among those of its node
        seeds[node.argsort(kind="stable")] = np.concatenate([np.arange(n) for n in counts])
    else:
        seeds = np.asarray(skies)
        if seeds.shape not in (shape, shape[:1]):
            raise InputError(f"skies has shape {seeds.shape}; give seeds of {shape[:1]} or {shape}")
        if seeds.dtype.kind not in "iuUS" and not all(isinstance(s, str) for s in seeds.flat):
            seeds = to_finite_array("skies", seeds)
    labels = np.unique(seeds.ravel(), return_inverse=True)[1]
    if seeds.ndim == 2:
        return labels
    return (labels[:, None] * realisation_count + np.arange(realisation_count)).ravel()


def build_table_inputs(
    table: SimulationTable,
    prior: Prior,
    settings: Settings,
    observed: ArrayLike | None,
    names: Sequence[str] = ("data", "statistic"),
) -> AnalysisInputs:
    """Build the analysis inputs for a table whose bins have no known meaning."""
    bin_count = table.statistics.shape[1]
    data = None if observed is None else to_data_vector("observed", observed, bin_count)
    layout = Layout((Block("", tuple(range(bin_count)), "bin", "value"),))
    labels, in_use = Names(*names, *names), np.ones(bin_count, bool)
    inference, seed = settings.inference, settings.seed
    return AnalysisInputs(
        labels, labels.statistic, table, layout, in_use, prior, inference, seed, data
    )


def read_arrays(settings: Settings, arrays: ArraysSection) -> tuple[list[AnalysisInputs], Priors]:
    """Read the analysis inputs of each statistic in [arrays], and build their priors."""
    nodes = read_nodes(arrays.table, arrays.parameters)
    design = Design(tuple(arrays.parameters), nodes, np.array(arrays.fiducial))
    if len({(s.method, s.statistic) for s in arrays.statistics}) < len(arrays.statistics):
        raise InputError("two [[arrays.statistics]] have the same method and statistic; rename one")
    if len({s.observed is None for s in arrays.statistics}) > 1:
        raise InputError("give an observed vector for every one of [[arrays.statistics]], or none")
    priors = build_priors(design, settings.inference)
    skies: SeedSharing | ArrayLike | None = arrays.skies
    if column := arrays.seed_column:
        if arrays.skies:
            raise InputError("arrays.skies and arrays.seed_column are both set; keep one")
        skies = read_columns(arrays.table, [], [column])[column]
    inputs = []
    families = [s.statistic for s in arrays.statistics]
    for s in sorted(arrays.statistics, key=lambda s: families.index(s.statistic)):
        covariance, observed = (
            ArrayFile.from_location(p).read() if p else None for p in (s.covariance, s.observed)
        )
        training = ArrayFile.from_location(s.training).read()
        try:
            table = build_simulation_table(design, training, covariance, skies)
            names = s.method, s.statistic
            inputs.append(build_table_inputs(table, priors.prior, settings, observed, names))
        except InputError as error:
            raise InputError(f"for {s.training}, {error}") from None
    return inputs, priors


def infer(
    nodes: ArrayLike,
    training: ArrayLike,
    covariance: ArrayLike | None = None,
    *,
    names: Sequence[str],
    fiducial: ArrayLike,
    skies: SeedSharing | ArrayLike | None = None,
    **options: Any,
) -> Results:
    """Infer parameters from one statistic that was measured on simulations at some nodes.

    A node is a point of parameter space at which simulations were run.

    Args:
        nodes: (nodes, p), the parameters of the simulations.
        training: (nodes, realisations, bins), or (nodes, bins) for one realisation at each node.
            Each realisation is a full survey.
        covariance: (realisations, bins) independent surveys at any one point, or their
            (bins, bins) covariance matrix. With None, the training set's covariance is used.
        names: The names of the p parameters.
        fiducial: (p,), the point of the forecast.
        skies: Which realisations share a random seed: "shared" if the k-th of all nodes do,
            "independent" if none do, or the seeds themselves, as numbers or strings. Seeds have
            shape (nodes, realisations), or (nodes,) if the k-th realisations of nodes with equal
            seeds match. By default several realisations are taken as shared, and single ones as
            independent, so you must give the seeds of single realisations that share any.
        options: Keywords of `infer_from_table`, such as `observed`, `prior`, `seed` and `folder`.
    """
    points, centre = to_finite_array("nodes", nodes), to_finite_array("fiducial", fiducial)
    design = Design(tuple(names), points, centre)
    table = build_simulation_table(design, training, covariance, skies)
    return infer_from_table(table, fiducial=centre, **options)


def infer_from_table(
    table: SimulationTable,
    *,
    fiducial: ArrayLike,
    observed: ArrayLike | None = None,
    seed: int = 1,
    folder: str | Path | None = None,
    progress: Progress | None = None,
    **choices: Any,
) -> Results:
    """Run a study's full inference on a table of simulations, in this process.

    Args:
        table: The simulations, in any design.
        fiducial: The point of the forecast.
        observed: (bins,), a survey's data vector, to get its posterior too.
        seed: The seed of the random numbers that the inference and its checks use.
        folder: Where to store the results, for `write_report`.
        progress: It is called with a stage's name, how much of it is done, and its total. By
            default, a run that lasts over three seconds shows a bar.
        choices: Any entries of a study file's [inference] section, such as `prior`.
    """
    if choices.keys() & {"bands", "smallest_scale_arcmin"}:
        raise InputError("arrays have no starlet bands or scales; pass only the bins to be used")
    inference = {name: value for name, value in choices.items() if value is not None}
    settings = load_settings({"seed": seed, "inference": inference})
    nodes = np.unique(table.parameters[~table.is_covariance], axis=0)
    design = Design(tuple(table.names), nodes, to_finite_array("fiducial", fiducial))
    priors = build_priors(design, settings.inference)
    inputs = build_table_inputs(table, priors.prior, settings, observed)
    if folder is not None:
        require_no_foreign_outputs(Path(folder))
    with nullcontext(progress) if progress else show_progress(_PROGRESS_DELAY_SECONDS) as report:
        steps = count(1)
        constraint = analyse_pipeline(
            inputs, lambda: report("Inference", next(steps), ANALYSIS_STEP_COUNT)
        )
    results = compare_pipelines([inputs], [constraint], EXTERNAL_SURVEY, settings, priors.notes)
    if folder is not None:
        with lock_directory(Path(folder)):
            save_results(results, Path(folder))
    return results
