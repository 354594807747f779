"""The gains between pipelines, and the results of a full study."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import chain

import numpy as np

from massmap.inference.intervals import compute_interval
from massmap.inference.likelihood import SimulatedRange
from massmap.inference.prior import Prior
from massmap.inference.table import SimulationTable
from massmap.inference.training_set import label_nodes, sum_by_label
from massmap.results.constraint import LISTED_FAMILY, NO_METHOD, Constraint, Gain, Names, Ratio
from massmap.results.study import Counts, Parameters, Results, SurveySummary
from massmap.study.analysis.inputs import AnalysisInputs
from massmap.study.analysis.posteriors import summarise_prior
from massmap.study.config.sections import Settings
from massmap.utils.version import __version__

_LIBRARIES = "numpy", "scipy", "numba", "ducc0", "astropy", "emcee", "getdist", "dask"


def compare_pipelines(
    inputs: Sequence[AnalysisInputs],
    constraints: Sequence[Constraint],
    survey: SurveySummary,
    settings: Settings,
    notes: Sequence[str] = (),
) -> Results:
    """Build the results of a study, in which each constraint has its gains and its table.

    The results' notes are the given `notes`, followed by those of each constraint.
    """
    prior, table = inputs[0].prior, inputs[0].table
    nodes = table.parameters[~table.is_covariance]
    prior = SimulatedRange.from_prior(prior, nodes).truncate_prior(prior)
    counts = _count_simulations(table, prior)
    compared = []
    for index, entry in enumerate(constraints):
        gain, statistic_gain = (
            None if baseline is entry else _compute_gain(entry, baseline, counts.skies or 0)
            for baseline in _find_baselines(constraints, index)
        )
        own_table = inputs[index].table
        compared.append(replace(entry, gain=gain, statistic_gain=statistic_gain, table=own_table))
    versions = {"massmap": __version__, "python": platform.python_version()}
    return Results(
        constraints=compared,
        headline=list(prior.headline),
        parameters=_summarise_parameters(table, prior),
        prior=summarise_prior(prior),
        counts=counts,
        survey=survey,
        settings=settings.to_record(),
        notes=list(dict.fromkeys(chain(notes, *(entry.notes or [] for entry in constraints)))),
        is_blind=settings.blind,
        versions=versions | {name: version(name) for name in _LIBRARIES},
    )


def _compute_gain(entry: Constraint, baseline: Constraint, seed_count: int) -> Gain:
    """Compute the ratios of held-out figures of merit, with paired bootstrap intervals."""
    ratios = {}
    for key, fom in entry.fom["held_out"].items():
        ratio = fom / baseline.fom["held_out"][key]
        replicates = entry.bootstrap[key] / baseline.bootstrap[key]
        ratios[key] = Ratio(ratio, *compute_interval(ratio, replicates, seed_count))
    names = Names(
        baseline.method, baseline.statistic, baseline.method_label, baseline.statistic_label
    )
    return Gain(names, all(c.posteriors["held_out"].converged for c in (entry, baseline)), ratios)


def _find_baselines(constraints: Sequence[Constraint], index: int) -> tuple[Constraint, Constraint]:
    """Return the method baseline and the statistic baseline of a pipeline; either may be itself.

    These are KS (or else the first method) with the same statistic, and the same method's first
    statistic. For listed pipelines they are the first of all, and the one before.
    """
    entry = constraints[index]
    if entry.family == LISTED_FAMILY:
        return constraints[0], constraints[index - 1] if index > 1 else entry
    family = [other for other in constraints if other.family == entry.family]
    kaiser_squires = next((other for other in family if other.method.lower() == "ks"), family[0])
    return kaiser_squires, next(
        other for other in constraints if entry.method in (other.method, NO_METHOD)
    )


def _summarise_parameters(table: SimulationTable, prior: Prior) -> Parameters:
    points = table.parameters[~table.is_covariance]
    nodes = label_nodes(points, prior)
    means = points[np.unique(nodes, return_index=True)[1]]
    nuisances = [parameter.is_nuisance for parameter in prior.parameters]
    means[:, nuisances] = (sum_by_label(nodes, points) / np.bincount(nodes)[:, None])[:, nuisances]
    means, prior = means[:, prior.is_free], prior.free
    fiducial = prior.with_derived(prior.fiducial[None])[0]
    return Parameters(list(prior.all_names), fiducial.tolist(), prior.with_derived(means).tolist())


def _count_simulations(table: SimulationTable, prior: Prior) -> Counts:
    is_training = ~table.is_covariance
    tile_count = len(table.tile_shares)
    map_count = int(is_training.sum())
    node_count = label_nodes(table.parameters[is_training], prior).max() + 1
    first_tile_seeds = table.sky[table.is_covariance & (table.tile == 0)]
    covariance_count = len(np.unique(first_tile_seeds))
    return Counts(
        training=max(1, round(map_count / node_count / tile_count)),
        cones=covariance_count,
        draws=len(first_tile_seeds) // max(covariance_count, 1),
        maps=map_count,
        skies=len(np.unique(table.sky[is_training])),
    )
