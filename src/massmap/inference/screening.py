"""Detection and exclusion of failed simulations in a table.

A large residual alone proves nothing, since many statistics have heavy tails, and removing those
would shrink the errors. A row has failed only if a gap separates it from all other rows that
their own tail cannot explain.
"""

from dataclasses import replace

import numpy as np

from massmap.inference.likelihood import SimulatedRange
from massmap.inference.prior import Prior
from massmap.inference.regression import Basis
from massmap.inference.table import SimulationTable
from massmap.inference.training_set import fit_least_squares, require_valid_design, select_used_rows
from massmap.utils.errors import InputError

_MAX_FAILED_FRACTION = 0.25  # the robust scales are quartiles, which more failures would corrupt
_FALSE_ALARM_PROBABILITY = 1e-4  # for a power-law tail; any lighter tail has less
_MAX_TAIL_SIZE = 50  # fixes the tail's exponent to 14%
# The minimum ratio of a failed row's residual to the largest other one. Below it, one row in 500
# adds under a tenth to a bin's variance. A whole node needs more, as the fit may be at fault there.
_MIN_GAP, _MIN_NODE_GAP = 4.0, 10.0
_MIN_NONZERO_BINS = 3  # in every other row, for a row of zeros to be more than low counts
# The first limits the cost. The second limits a node's mean leverage to 1/4, so that the fit cannot
# absorb a failed node.
_MAX_TERMS, _MIN_NODES_PER_TERM = 100, 4
_MAX_QUANTILE_ROWS = 500  # fixes a quartile to 2 percentiles
_FIT_ITERATIONS = 3  # one fit to the central rows, and two that restore the rows near them
_MAX_LISTED_ROWS = 20  # keeps a message short


def screen_simulations(
    table: SimulationTable, prior: Prior
) -> tuple[SimulationTable, Prior, np.ndarray]:
    """Drop failed simulations, and truncate the prior to the range of the others.

    Returns the remaining table, the truncated prior, and the indices of the dropped rows.
    """
    require_valid_design(table, prior)
    # Beside the rows of one dominant realisation, all others would seem to have failed.
    is_used = select_used_rows(table)
    is_failed = find_failed_rows(drop_rows(table, np.flatnonzero(~is_used)), prior)
    failed_rows = np.flatnonzero(is_used)[is_failed]
    table = drop_rows(table, failed_rows)
    try:
        require_valid_design(table, prior)
    except InputError as error:
        raise InputError(f"without the failed {format_rows(failed_rows)}, {error}") from None
    nodes = table.parameters[~table.is_covariance]
    return table, SimulatedRange.from_prior(prior, nodes).truncate_prior(prior), failed_rows


def find_failed_rows(table: SimulationTable, prior: Prior) -> np.ndarray:
    """Return True for each row that is a failed simulation, shape (maps,)."""
    is_failed = np.zeros(len(table.sky), bool)
    for in_set in (~table.is_covariance, table.is_covariance):
        for tile in np.unique(table.tile[in_set]):
            in_tile = in_set & (table.tile == tile)
            is_failed[in_tile] = _find_zero_rows(table.statistics[in_tile])
        for is_logarithmic in (True, False):
            indices = np.flatnonzero(in_set & ~is_failed)
            if len(indices) * _MAX_FAILED_FRACTION >= 1:
                is_failed[indices] = _find_outliers(table, indices, prior, is_logarithmic)
    return is_failed


def drop_rows(table: SimulationTable, indices: np.ndarray) -> SimulationTable:
    """Return the table without the rows at these indices."""
    if not len(indices):
        return table
    columns = "parameters", "statistics", "sky", "tile", "is_covariance"
    return replace(table, **{name: np.delete(getattr(table, name), indices, 0) for name in columns})


def _find_zero_rows(values: np.ndarray) -> np.ndarray:
    """Flag rows of zeros, unless other rows are mostly zero too, as low counts are."""
    is_zero = ~values.any(axis=1)
    if not 0 < is_zero.mean() < 0.5:
        return np.zeros(len(values), bool)
    is_nonzero = values[~is_zero] != 0
    nonzero_counts = is_nonzero[:, is_nonzero.mean(axis=0) > 0.5].sum(axis=1)
    return is_zero & (nonzero_counts.min() >= _MIN_NONZERO_BINS)


def _find_outliers(
    table: SimulationTable, indices: np.ndarray, prior: Prior, is_logarithmic: bool
) -> np.ndarray:
    """Flag the outliers among these rows, about a trimmed least-squares polynomial."""
    points, tile = table.parameters[indices], table.tile[indices]
    values = table.statistics[indices] / table.tile_shares[tile, None]
    sample = np.random.default_rng(0).permutation(len(values))[:_MAX_QUANTILE_ROWS]
    lower, median, upper = np.quantile(values[sample], [0.25, 0.5, 0.75], axis=0)
    has_spread = (lower < median) & (median < upper)  # sparse counts have no robust scale
    if not has_spread.any():
        return np.zeros(len(values), bool)
    values = values[:, has_spread] / np.median(abs(values[sample][:, has_spread]), axis=0)
    # A bin of one sign whose quartiles differ twofold may grow exponentially toward a corner.
    is_wide = (lower * upper >= 0) & (upper - lower > np.minimum(abs(lower), abs(upper)))
    is_compressed = is_wide[has_spread] | is_logarithmic
    linear = values.clip(-1e100, 1e100)
    values = np.where(is_compressed, np.arcsinh(linear), linear)
    tile_masks = [tile == label for label in np.unique(tile)]
    node = np.unique(points, axis=0, return_inverse=True)[1]
    terms = np.transpose(tile_masks).astype(float)
    if not table.is_covariance[indices[0]] and np.ptp(points, axis=0).all():
        max_terms = min((node.max() + 1) / _MIN_NODES_PER_TERM, _MAX_TERMS)
        terms = np.c_[terms, Basis.from_points(points, prior, 3, max_terms)(points)[:, 1:]]
    else:
        node = np.arange(len(values))

    def compute_distances(residuals: np.ndarray) -> np.ndarray:
        scale = np.quantile(abs(residuals[sample]), 1 - _MAX_FAILED_FRACTION, axis=0)
        distances = np.linalg.norm(residuals / scale.clip(1e-6), axis=1).clip(1e-6)
        for in_tile in tile_masks:
            distances[in_tile] /= np.median(distances[in_tile])
        return distances

    if len(values) < 2 * terms.shape[1]:
        return np.zeros(len(values), bool)
    medians = [np.median(values[in_tile][:_MAX_QUANTILE_ROWS], axis=0) for in_tile in tile_masks]
    fitted = np.array(medians)[np.unique(tile, return_inverse=True)[1]]
    distances = compute_distances(values - fitted)
    for iteration in range(_FIT_ITERATIONS):
        # The first fit uses only the central rows; later ones take back all that are near them.
        limit = np.quantile(distances, 1 - _MAX_FAILED_FRACTION) * (_MIN_GAP if iteration else 1)
        is_fitted = distances <= limit
        centre = np.mean(medians, axis=0)
        fitted = centre + terms @ fit_least_squares(terms[is_fitted], values[is_fitted] - centre)
        distances = compute_distances(values - fitted)
    if not is_logarithmic:
        # Relative residuals keep the size of a huge value, which a logarithm would hide.
        limited = fitted.clip(-100, 100)
        relative = (linear - np.sinh(limited)) / np.cosh(limited)
        distances = compute_distances(np.where(is_compressed, relative, values - fitted))
    return _split_at_gap(distances, table.sky[indices], node)


def _split_at_gap(distances: np.ndarray, realisation: np.ndarray, node: np.ndarray) -> np.ndarray:
    """Flag the rows above the lowest significant gap in the sorted distances.

    Rows of one realisation share their extremes, and rows of one node share the fit's error. So
    where most rows of such a group are above a gap, they are compared with other groups' maxima.
    """
    ranked = np.sort(distances)[::-1][: int(_MAX_FAILED_FRACTION * len(distances)) + 1]
    gaps = ranked[:-1] / ranked[1:]
    for index in np.flatnonzero(gaps > _MIN_GAP)[::-1]:
        is_above = distances >= ranked[index]
        is_significant = _is_gap_significant(gaps[index], distances[~is_above])
        for labels, min_gap in ((realisation, _MIN_GAP), (node, _MIN_NODE_GAP)):
            labels = np.unique(labels, return_inverse=True)[1]
            counts_above = np.bincount(labels, is_above)
            if (counts_above > np.maximum(np.bincount(labels) / 2, 1)).any():
                maxima = np.zeros(len(counts_above))
                np.maximum.at(maxima, labels[~is_above], distances[~is_above])
                is_significant &= gaps[index] > min_gap
                is_significant &= _is_gap_significant(gaps[index], maxima[maxima > 0])
        if is_significant:
            return is_above
    return np.zeros(len(distances), bool)


def _is_gap_significant(gap: float, distances: np.ndarray) -> bool:
    """Test the ratio `gap` above the largest distance against a power-law tail (Hill 1975).

    In such a tail, ln(gap) over the mean log excess of n values follows an F(2, 2n) distribution.
    """
    size = min(len(distances) // 2, _MAX_TAIL_SIZE)
    if not size:
        return False
    tail = np.log(np.sort(distances)[-size - 1 :])
    total_excess = (tail - tail[0]).sum()
    return bool((total_excess / (total_excess + np.log(gap))) ** size < _FALSE_ALARM_PROBABILITY)


def format_rows(indices: np.ndarray) -> str:
    """Return row indices as text, such as "row 17" or "rows 3, 4"."""
    text = ", ".join(map(str, indices[:_MAX_LISTED_ROWS]))
    if len(indices) > _MAX_LISTED_ROWS:
        text += f" and {len(indices) - _MAX_LISTED_ROWS} more"
    return f"row {text}" if len(indices) == 1 else f"rows {text}"
