"""The rows of a simulation table, rescaled for one regression and grouped by realisation."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from massmap.inference.likelihood import SimulatedRange
from massmap.inference.prior import Prior
from massmap.inference.regression import Basis
from massmap.inference.table import SimulationTable
from massmap.utils.errors import InputError

_MAX_CORRELATION = 0.999  # at 1, the mean of a realisation would get zero weight
# Least squares adds terms / rows of the noise variance to a prediction: at most 1/4 for a
# quadratic, and 1/12 for a cubic, whose terms are the smaller ones.
_ROWS_PER_TERM, _ROWS_PER_CUBIC_TERM = 4, 12
_MAX_TERMS = 220  # limits the cost; it is a cubic in 9 parameters
_TILE_PASSES = 3  # alternating fits; one is exact if all tiles have the same points


def sum_by_label(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the sum of the rows that have each label, for labels that count from 0."""
    return sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels))))) @ values


def average_by_label(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the mean of the rows that have each label, for labels that count from 0."""
    return sum_by_label(labels, values) / np.bincount(labels)[:, None]


def rank_within_label(labels: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the rank of each row's key among the rows with its label; both count from 0."""
    sizes, ranks = np.bincount(labels), np.empty(len(labels), int)
    ranks[np.lexsort((keys, labels))] = np.arange(len(labels))
    return ranks - (sizes.cumsum() - sizes)[labels]


def select_used_rows(table: SimulationTable) -> np.ndarray:
    """Return a mask that caps the training rows of each realisation, so that none dominates.

    A fit absorbs the noise of a realisation that holds most rows. The cap is the highest that keeps
    Kish's effective number of realisations at half of their number. It drops nothing unless they
    differ several-fold in size.
    """
    groups = RealisationGroups(table.sky[~table.is_covariance])
    labels, sizes = groups.labels, groups.sizes

    def is_unbalanced(cap: int) -> bool:
        capped = sizes.clip(max=cap).astype(float)
        return bool(capped.sum() ** 2 / (capped @ capped) < len(sizes) / 2)

    cap = bisect_left(range(1, sizes.max() + 1), True, key=is_unbalanced)
    # The rows are shuffled, since their order may follow a parameter or the tiles.
    ranks = rank_within_label(labels, np.random.default_rng(0).random(len(labels)))
    is_used = table.is_covariance.copy()
    is_used[~table.is_covariance] = ranks < cap
    return is_used


class RealisationGroups:
    """The realisation of each row. Any two rows of one are taken to be equally correlated.

    Attributes:
        labels: (rows,), counted from 0 without gaps.
        sizes: The number of rows of each realisation.
    """

    def __init__(self, labels: np.ndarray):
        _, self.labels, self.sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self._pair_count = float(self.sizes @ (self.sizes - 1))  # ordered, within a realisation

    def __len__(self) -> int:
        return len(self.sizes)

    def estimate_correlation(self, residuals: np.ndarray) -> float:
        """Return the correlation within a realisation, averaged over the columns of `residuals`."""
        if not self._pair_count:
            return 0.0
        scores = residuals / residuals.std(axis=0).clip(1e-300)
        total = (scores**2).mean()
        products = (sum_by_label(self.labels, scores) ** 2).sum() - (scores**2).sum()
        shared = np.clip(products / self._pair_count / scores.shape[1], 0, total)
        # Residuals have lost their mean, which held one realisation's shared variance.
        restored = shared * len(self) / max(len(self) - 1, 1)
        return min(restored / max(restored + total - shared, 1e-300), _MAX_CORRELATION)

    def count_independent_rows(self, correlation: float) -> float:
        """Return the number of independent rows that would measure a mean equally well."""
        return len(self.labels) / (1 + self._pair_count / len(self.labels) * correlation)

    def count_variance_rows(self, residuals: np.ndarray) -> float:
        """Return the number of independent rows that would measure a variance equally well."""
        return self.count_independent_rows(self.estimate_correlation(residuals) ** 2)

    def decorrelate(self, values: np.ndarray, correlation: float) -> np.ndarray:
        """Subtract part of each realisation's mean, so that the rows' noise is independent.

        Least squares on the result is generalised least squares on `values`.
        """
        if not correlation:
            return values
        removed = 1 - np.sqrt((1 - correlation) / (1 - correlation + self.sizes * correlation))
        means = sum_by_label(self.labels, values) * (removed / self.sizes)[:, None]
        return values - means[self.labels]


@dataclass(frozen=True, eq=False)
class SurveyRows:
    """Maps whose values each estimate the data vector of the whole survey.

    Attributes:
        points: (rows, parameters), the parameters with which each map was simulated.
        values: (rows, bins), each map's data vector, scaled to the whole survey.
        realisations: Which rows share a realisation.
        weight: (rows,), the root of each row's weight in a fit, which follows its tile's area.
        to_survey: (rows,). Residuals times this have, on average, the covariance of all tiles
            together.
    """

    points: np.ndarray
    values: np.ndarray
    realisations: RealisationGroups
    weight: np.ndarray
    to_survey: np.ndarray

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """A `SimulationTable` as the estimators use it.

    Attributes:
        prior: The parameters of the table's columns.
        rows: The maps that show how the statistic depends on the parameters.
        covariance_rows: A separate covariance set, less its mean; or None.
        covariance_matrix: The covariance of a survey if it was given, or None.
        area_factor: The survey's area over that of its simulated tiles.
    """

    prior: Prior
    rows: SurveyRows
    covariance_rows: SurveyRows | None
    covariance_matrix: np.ndarray | None
    area_factor: float

    @staticmethod
    def from_table(table: SimulationTable, prior: Prior) -> TrainingSet:
        """Remove each tile's offset from the survey's mean, and separate the covariance set."""
        require_valid_design(table, prior)
        training = TrainingSet(
            prior,
            _build_training_rows(table, prior),
            _build_covariance_rows(table) if table.is_covariance.any() else None,
            table.covariance_matrix,
            table.area_factor,
        )
        if training.covariance_rows is None and training.covariance_matrix is None:
            _require_independent_noise(training)
        return training

    @cached_property
    def simulated_range(self) -> SimulatedRange:
        """The range of parameters in which the rows support a prediction."""
        return SimulatedRange.from_prior(self.prior, self.rows.points)

    @cached_property
    def nodes(self) -> np.ndarray:
        """The `label_nodes` of the rows."""
        return label_nodes(self.rows.points, self.prior)

    @cached_property
    def node_means(self) -> np.ndarray:
        """The mean data vector of a survey at each node, in which tiles count by their area."""
        weights = self.rows.weight[:, None] ** 2
        totals = sum_by_label(self.nodes, self.rows.values * weights)
        return totals / sum_by_label(self.nodes, weights)

    @property
    def relative_area(self) -> float:
        """The area of the survey, over that of all training maps together."""
        return float(self.area_factor / (self.rows.to_survey**2).sum())

    @cached_property
    def plain_basis(self) -> Basis:
        """A basis small enough for least squares."""
        return build_plain_basis(self.rows.points, self.prior)

    def project(self, weights: np.ndarray) -> TrainingSet:
        """Return the training set of linear combinations, for (bins, summaries) `weights`."""
        rows, covariance, matrix = self.rows, self.covariance_rows, self.covariance_matrix
        if covariance:
            covariance = replace(covariance, values=covariance.values @ weights)
        return replace(
            self,
            rows=replace(rows, values=rows.values @ weights),
            covariance_rows=covariance,
            covariance_matrix=None if matrix is None else weights.T @ matrix @ weights,
        )

    def replace_leading(self, other: TrainingSet) -> TrainingSet:
        """Return a copy whose first summaries are those of `other`, a set of the same maps."""

        def merge_rows(rows: SurveyRows, first: SurveyRows) -> SurveyRows:
            trailing = rows.values[:, first.values.shape[1] :]
            return replace(rows, values=np.c_[first.values, trailing])

        covariance = self.covariance_rows
        if covariance and other.covariance_rows:
            covariance = merge_rows(covariance, other.covariance_rows)
        return replace(self, rows=merge_rows(self.rows, other.rows), covariance_rows=covariance)


def label_nodes(points: np.ndarray, prior: Prior) -> np.ndarray:
    """Label points by cosmology, ignoring nuisances, from 0 in order of first appearance."""
    cosmologies = points[:, [not parameter.is_nuisance for parameter in prior.parameters]]
    _, first, labels = np.unique(cosmologies, axis=0, return_index=True, return_inverse=True)
    return first.argsort().argsort()[labels]


def get_min_covariance_count(parameter_count: int) -> int:
    """Return the minimum size of a covariance set, for a Hartlap factor above 1/2."""
    return 2 * parameter_count + 4


def require_valid_design(table: SimulationTable, prior: Prior) -> None:
    """Raise InputError unless the table varies the prior's parameters in enough simulations."""
    if tuple(table.names) != prior.names:
        raise InputError(f"the table has {table.names} and the prior {prior.names}; match them")
    training = ~table.is_covariance
    node_count = len(np.unique(table.parameters[training], axis=0))
    # Each tile has a mean of its own, so realisations must differ within a tile.
    tiles = range(len(table.tile_shares))
    count = max(len(np.unique(table.sky[training & (table.tile == tile)])) for tile in tiles)
    covariance_count = len(np.unique(table.sky[table.is_covariance]))
    require_enough_simulations(len(prior.names), node_count, count, covariance_count)
    for name, values in zip(table.names, table.parameters[training].T, strict=True):
        if not np.ptp(values):
            raise InputError(f"{name} is the same in every simulation; leave it out")


def require_enough_simulations(
    parameter_count: int, node_count: int, realisation_count: int, covariance_count: int
) -> None:
    """Raise InputError if a design cannot give a slope and its error, or hold anything out."""
    if node_count < (minimum := parameter_count + 2):
        raise InputError(
            f"there are {node_count} nodes for {parameter_count} parameters; "
            f"give at least {minimum}"
        )
    if realisation_count < 2:
        raise InputError(
            "all training maps show one sky (one random seed), so its noise cannot be told from "
            "the signal; use at least 2 realisations with different seeds"
        )
    if 0 < covariance_count < (minimum := get_min_covariance_count(parameter_count)):
        raise InputError(
            f"{covariance_count} covariance realisations are too few for {parameter_count} "
            f"parameters; use at least {minimum}, or none"
        )


def _require_independent_noise(training: TrainingSet) -> None:
    """Raise InputError if rows that must give the covariance repeat a few realisations' noise.

    The inverse of a sample covariance of p summaries has a finite mean only from p + 3 samples on,
    and the fitted mean costs one more.
    """
    rows = training.rows
    min_count = 4 + sum(not parameter.is_nuisance for parameter in training.prior.parameters)
    if len(rows.realisations) >= min_count:
        return
    terms = training.plain_basis(rows.points)
    residuals = rows.values - terms @ fit_least_squares(terms, rows.values)
    correlation = rows.realisations.estimate_correlation(residuals)
    if rows.realisations.count_independent_rows(correlation) < min(min_count, len(rows) / 2):
        raise InputError(
            f"the training maps share {len(rows.realisations)} random seeds, too few to measure "
            f"the covariance; use at least {min_count}, or give a covariance set or matrix"
        )


def fit_least_squares(
    terms: np.ndarray, values: np.ndarray, weight: np.ndarray | None = None
) -> np.ndarray:
    """Return the best-fitting coefficients for each column, given any (rows, 1) root weights."""
    if weight is not None:
        terms, values = terms * weight, values * weight
    return solve_gram(terms.T @ terms, terms.T @ values)


def solve_gram(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solve normal equations. A small ridge zeroes terms that are degenerate on the design."""
    return np.linalg.solve(gram + 1e-10 * np.diag(gram).mean() * np.eye(len(gram)), moments)


def build_plain_basis(points: np.ndarray, prior: Prior) -> Basis:
    """Return the cubic, quadratic or linear basis that the row and node counts support."""
    # Round fractions, which leave 30% of the nodes to test a quadratic, and 65% to test a cubic.
    node_limit = 0.7 * len(np.unique(points, axis=0))
    max_terms = min(len(points) / _ROWS_PER_CUBIC_TERM, 0.5 * node_limit, _MAX_TERMS)
    cubic = Basis.from_points(points, prior, 3, max_terms)
    if cubic.degrees.max() == 3:
        return cubic
    max_terms = min(len(points) / _ROWS_PER_TERM, node_limit, _MAX_TERMS)
    return Basis.from_points(points, prior, 2, max_terms)


def _scale_rows(table: SimulationTable, is_selected: np.ndarray) -> tuple[SurveyRows, np.ndarray]:
    """Return the selected maps, each scaled to the whole survey, and their tiles."""
    tile, fractions = table.tile[is_selected], table.tile_shares
    counts = np.bincount(tile, minlength=len(fractions))
    if counts.min() < 2:
        raise InputError(f"tile {counts.argmin()} has {counts.min()} maps; simulate it more often")
    # Removing a tile's own mean costs one realisation's degrees of freedom.
    cell_count = np.unique(np.c_[table.sky[is_selected], tile], axis=0).shape[0]
    restored = cell_count / (cell_count - len(fractions) + 1)
    rows = SurveyRows(
        table.parameters[is_selected],
        table.statistics[is_selected] / fractions[tile, None],
        RealisationGroups(table.sky[is_selected]),
        np.sqrt(fractions[tile] * len(fractions)),
        fractions[tile] * np.sqrt(restored * len(tile) / counts[tile]),
    )
    return rows, tile


def _build_training_rows(table: SimulationTable, prior: Prior) -> SurveyRows:
    """Return the training rows less their tiles' offsets, fitted alternately with a polynomial."""
    rows, tile = _scale_rows(table, select_used_rows(table) & ~table.is_covariance)
    if len(table.tile_shares) == 1:
        return rows
    terms, values = build_plain_basis(rows.points, prior)(rows.points), rows.values
    for _ in range(_TILE_PASSES):
        fitted = terms @ fit_least_squares(terms, values, rows.weight[:, None])
        offsets = average_by_label(tile, values - fitted)
        values = values - (offsets - table.tile_shares @ offsets)[tile]
    return replace(rows, values=values)


def _build_covariance_rows(table: SimulationTable) -> SurveyRows:
    rows, tile = _scale_rows(table, table.is_covariance)
    return replace(rows, values=rows.values - average_by_label(tile, rows.values)[tile])
