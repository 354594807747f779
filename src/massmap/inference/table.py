"""The table of simulations that inference starts from, and a covariance matrix given with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from massmap.utils.arrays import to_finite_array
from massmap.utils.errors import InputError

MAX_BINS = 5000  # a (bins, bins) matrix then takes 200 MB
# The antisymmetric part of a square sample set is as large as its symmetric part, a ratio of 1.
# Rounding a matrix to two digits gives under 0.05.
_MAX_ANTISYMMETRIC_RATIO = 0.3
_MAX_ROUNDING_ERROR = 0.1  # of a correlation coefficient; the last of two digits is at most this
# The factor by which a variance must exceed the rounding error, which is only a rough estimate.
_ROUNDING_MARGIN = 10


@dataclass(frozen=True, eq=False)
class SimulationTable:
    """One statistic, measured on every simulated map. Make one with `SimulationTable.of`.

    Each row is one map of one tile. A survey's data vector is the sum of one row for each tile.
    Any design fits: many maps at a few cosmologies, or one map at each of thousands.

    Attributes:
        names: The names of the parameters.
        parameters: (maps, parameters), the values with which each map was simulated.
        statistics: (maps, bins), what each map adds to a survey's data vector.
        sky: (maps,) labels. Maps that share any random numbers, in their structures or in their
            noise, have the same label. Keep such maps on one side when you split the table.
        tile: (maps,), the tile that each map shows, counted from 0.
        is_covariance: (maps,), True for a separate covariance set. Only the covariance of those
            maps is used, so they may come from another code or cosmology.
        tile_shares: (tiles,), each tile's fraction of the simulated area.
        area_factor: The survey's area over that of its simulated tiles.
        covariance_matrix: (bins, bins), the covariance of a survey, where that is known already.
    """

    names: list[str]
    parameters: np.ndarray
    statistics: np.ndarray
    sky: np.ndarray
    tile: np.ndarray
    is_covariance: np.ndarray
    tile_shares: np.ndarray
    area_factor: float = 1.0
    covariance_matrix: np.ndarray | None = None

    @staticmethod
    def of(
        names: Sequence[str],
        parameters: ArrayLike,
        statistics: ArrayLike,
        *,
        sky: ArrayLike | None = None,
        tile: ArrayLike = 0,
        is_covariance: ArrayLike = False,
        tile_areas: ArrayLike | None = None,
        area_factor: float = 1.0,
        covariance_matrix: ArrayLike | None = None,
    ) -> SimulationTable:
        """Check the arrays. By default each row is a whole survey, independent of the others.

        The arguments are the attributes of the table, except that `tile_areas` may have any unit.
        """
        points = to_finite_array("parameters", parameters)
        values = to_finite_array("statistics", statistics, keep_dtype=True)
        if values.ndim != 2 or points.shape != (len(values), len(names)) or not len(values):
            raise InputError(
                f"the parameters have shape {points.shape} and the statistics {values.shape}; "
                f"give (maps, {len(names)}) and (maps, bins)"
            )
        if not 0 < values.shape[1] <= MAX_BINS:
            raise InputError(f"there are {values.shape[1]:,} bins; give 1 to {MAX_BINS:,}")
        if not 0 < area_factor < np.inf:
            raise InputError(f"area_factor must be finite and positive, got {area_factor}")
        row_count = len(values)
        labels = _to_column("sky", np.arange(row_count) if sky is None else sky, row_count)
        tiles = np.unique(_to_column("tile", tile, row_count), return_inverse=True)[1]
        count = tiles.max() + 1
        areas = to_finite_array("tile_areas", np.ones(count) if tile_areas is None else tile_areas)
        if areas.shape != (count,) or not (areas > 0).all():
            raise InputError(f"tile_areas must be {count} positive areas, got {areas}")
        return SimulationTable(
            list(names),
            points,
            values,
            np.unique(labels, return_inverse=True)[1],
            tiles,
            _to_column("is_covariance", is_covariance, row_count).astype(bool),
            areas / areas.sum(),
            float(area_factor),
            None if covariance_matrix is None else _repair_covariance(covariance_matrix, values),
        )

    def select(self, bins: np.ndarray) -> SimulationTable:
        """Return a copy with only the bins where the boolean array `bins` is True."""
        matrix = self.covariance_matrix
        return replace(
            self,
            statistics=self.statistics[:, bins],
            covariance_matrix=None if matrix is None else matrix[np.ix_(bins, bins)],
        )

    def filled_bins(self) -> np.ndarray:
        """Return True for the bins that vary, and are not zero in most surveys.

        The others are far from Gaussian, so they are dropped from the data vector.
        """
        if self.covariance_matrix is not None:
            return np.diag(self.covariance_matrix) > 0
        values = self.statistics[self.is_covariance if self.is_covariance.any() else slice(None)]
        tile_count = len(self.tile_shares) * self.area_factor
        zero_probability = (values == 0).mean(axis=0) ** tile_count  # in all tiles at once
        is_filled = (zero_probability <= 0.5) & (np.ptp(values, axis=0) > 0)
        if not is_filled.any():
            raise InputError("every bin of the statistic is empty or constant; use a larger survey")
        return is_filled


def to_data_vector(name: str, data: ArrayLike, bin_count: int) -> np.ndarray:
    """Return a survey's (bins,) data vector; raise InputError for another shape or for NaN."""
    vector = to_finite_array(name, data)
    if vector.shape != (bin_count,):
        raise InputError(f"{name} has shape {vector.shape}; give {bin_count} values, one per bin")
    return vector


def _to_column(name: str, values: ArrayLike, row_count: int) -> np.ndarray:
    if np.shape(values) not in ((), (row_count,)):
        raise InputError(f"{name} must have shape ({row_count},), got {np.shape(values)}")
    column = np.broadcast_to(values, row_count).copy()
    return to_finite_array(name, column) if column.dtype.kind == "f" else column


def is_covariance_matrix(array: np.ndarray) -> bool:
    """Return whether a finite 2-D array is meant as a matrix, valid or not, and not as samples."""
    if array.shape[0] != array.shape[1]:
        return False
    if not (np.triu(array, 1).any() and np.tril(array, -1).any()):
        return True
    return any(map(_is_nearly_symmetric, (array, array / _get_scales(array))))


def _repair_covariance(covariance: ArrayLike, statistics: np.ndarray) -> np.ndarray:
    """Return a (bins, bins) covariance without the asymmetry and negative modes of its rounding.

    Args:
        covariance: The matrix as it was given.
        statistics: (maps, bins). The matrix may be singular only in directions in which these are
            constant, as when a bin is the sum of others.
    """
    matrix, bins = to_finite_array("covariance_matrix", covariance), statistics.shape[1]
    if matrix.shape != (bins, bins):
        raise InputError(f"the covariance matrix has shape {matrix.shape}; give ({bins}, {bins})")
    variances = np.diag(matrix)
    is_invalid = (variances < 0) | ((variances == 0) & matrix.any(axis=0))
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(
            f"the covariance matrix has variance {variances[index]:g} in bin {index}; give "
            "positive variances, saved with enough digits"
        )
    scales = _get_scales(matrix)
    correlation = matrix / scales
    _require_symmetric(matrix, correlation)
    is_used = variances > 0
    if not is_used.any():
        raise InputError("the covariance matrix is 0; give positive variances")
    used = np.ix_(is_used, is_used)
    standardised = statistics[:, is_used] / np.sqrt(variances[is_used])
    repaired = (matrix + matrix.T) / 2
    repaired[used] += _compute_rounding_correction(correlation[used], standardised) * scales[used]
    return repaired


def _get_scales(matrix: np.ndarray) -> np.ndarray:
    """Return the divisors that give a unit diagonal, with 1 for a bin of zero variance."""
    std = np.sqrt(abs(np.diag(matrix)))
    return np.outer(*[np.where(std > 0, std, 1)] * 2)


def _is_nearly_symmetric(array: np.ndarray) -> bool:
    # Samples with a large mean in every bin are symmetric too, until that mean is removed.
    centred = array - array.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    return all(
        np.linalg.norm(a - a.T) <= _MAX_ANTISYMMETRIC_RATIO * np.linalg.norm(a + a.T)
        for a in (array, centred)
    )


def _require_symmetric(matrix: np.ndarray, correlation: np.ndarray) -> None:
    if np.triu(matrix, 1).any() != np.tril(matrix, -1).any():
        raise InputError(
            "the covariance matrix is triangular, so it could be half of a matrix or a Cholesky "
            "factor; give the full symmetric matrix"
        )
    asymmetry = abs(correlation - correlation.T)
    if asymmetry.max() > _MAX_ROUNDING_ERROR:
        i, j = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise InputError(
            f"the covariance matrix has {matrix[i, j]:g} at [{i}, {j}] and {matrix[j, i]:g} at "
            f"[{j}, {i}]; give a symmetric matrix"
        )


def _compute_rounding_correction(correlation: np.ndarray, standardised: np.ndarray) -> np.ndarray:
    """Return the matrix that raises the eigenvalues which rounding hides to the rounding error."""
    eigenvalues, eigenvectors = np.linalg.eigh((correlation + correlation.T) / 2)
    rounding_error = max(
        -2 * eigenvalues[0],
        np.linalg.norm(correlation - correlation.T, axis=0).max() / 2,
        np.finfo(float).eps * len(correlation) * eigenvalues[-1],
    )
    is_unresolved = eigenvalues < rounding_error
    modes = eigenvectors[:, is_unresolved]
    # Rounding also tilts the modes, which leaks some of the statistics' variance into them.
    max_variance = rounding_error * (_ROUNDING_MARGIN + standardised.var(axis=0).mean())
    is_varying = (standardised @ modes).var(axis=0) > min(max_variance, _MAX_ROUNDING_ERROR)
    if eigenvalues[0] < -_MAX_ROUNDING_ERROR or is_varying.any():
        raise InputError(
            f"the covariance matrix is not positive definite: its correlation matrix has the "
            f"eigenvalue {eigenvalues[0]:.2g}; save it with more digits, estimate it from more "
            "realisations than bins, or give the realisations themselves"
        )
    return modes * (rounding_error - eigenvalues[is_unresolved]) @ modes.T
