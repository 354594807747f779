"""The shape noise of single galaxies, and of the pixels that hold them.

A galaxy adds a term of length w |e| / sum w, in a random direction. Each pixel keeps its few
longest terms exactly. The others are many or short, so their sum is close to a Gaussian, of which
the pixel keeps the variance. Memory therefore does not grow with the number of galaxies.
"""

import math
from collections.abc import Iterable

import numpy as np

_OCTAVE_COUNT = 2200  # every power of two that a float can hold
_INLIER_QUANTILE = 0.99
_OUTLIER_OCTAVES = 3
_CLASSES_PER_OCTAVE = 128  # so the weights within a class differ by under 1%
_CLASS_COUNT = _OCTAVE_COUNT * _CLASSES_PER_OCTAVE
# The first split is the best of hundreds, so it needs a high significance. Once the noise is known
# to depend on the weight, a false split costs little: it adds the sampling error of one segment.
_FIRST_SPLIT_SIGMA = 4.5
_LATER_SPLIT_SIGMA = 2.5
_MIN_SEGMENT_GALAXIES = 30  # these give their shape noise to 9%

_EXACT_TERM_COUNT = 3
_BOX_GALAXIES = 30  # the lensing signal is measured in boxes that hold about this many
_MIN_BOX_GALAXIES = 5  # the signal is not measured in a box with fewer


class WeightClasses:
    """Sums over the galaxies in each octave of weight, which is a range of a factor of two.

    The shape noise is measured as a step function of the weight, on finer classes than octaves.

    A weight is outlying if it lies over three octaves above those of 99% of the galaxies. Such a
    galaxy would set the noise of the whole field, so it is given the mean weight instead.
    """

    def __init__(self) -> None:
        self._counts = np.zeros(_OCTAVE_COUNT, int)
        # The rows are the sums of w, w^2, w^2 e1, w^2 e2 and w^2 |e|^2.
        self._sums = np.zeros((5, _OCTAVE_COUNT))
        # The rows are the count, and the sums of |e|^2 and |e|^4, in each class.
        self._moments = np.zeros((3, _CLASS_COUNT))

    def add_galaxies(self, weight: np.ndarray, shape: np.ndarray) -> None:
        """Add a block of galaxies, given their weights and their shapes e1 + i e2."""
        octave = _find_octaves(weight)
        self._counts += np.bincount(octave, minlength=_OCTAVE_COUNT)
        with np.errstate(over="ignore", invalid="ignore"):  # only outliers can overflow
            w2, e1, e2 = weight**2, shape.real, shape.imag
            terms = weight, w2, w2 * e1, w2 * e2, w2 * (e1**2 + e2**2)
        for total, values in zip(self._sums, terms, strict=True):
            total += np.bincount(octave, values, _OCTAVE_COUNT)
        classes, squares = _find_classes(weight), e1**2 + e2**2
        for total, values in zip(self._moments, (None, squares, squares**2), strict=True):
            total += np.bincount(classes, values, _CLASS_COUNT)

    @property
    def outlier_count(self) -> int:
        """The number of galaxies with an outlying weight."""
        return int(self._counts[self._outlier_octave :].sum())

    @property
    def sigma_e(self) -> float:
        """The shape noise of one component, over the whole field.

        Squared weights make sigma_e sqrt(sum w^2) / sum w the standard error of a weighted mean.
        """
        _, w2, e1, e2, squares = self._sums[:, : self._outlier_octave].sum(axis=1)
        variance = squares / w2 - (e1 / w2) ** 2 - (e2 / w2) ** 2
        return float(np.sqrt(max(variance, 0) / 2))

    def compute_noise_model(self, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight to use for each of these galaxies, and the variance of its shape."""
        return self._replace_outliers(weight), self._compute_variances()[_find_classes(weight)]

    def compute_inlier_mean(self, sums: np.ndarray) -> float:
        """Return a column's weighted mean from its `sum_by_octave`, without outlying weights."""
        limit = self._outlier_octave
        return float(sums[:limit].sum() / self._sums[0, :limit].sum())

    @property
    def _outlier_octave(self) -> int:
        cumulative = self._counts.cumsum()
        quantile_octave = int(np.searchsorted(cumulative, _INLIER_QUANTILE * cumulative[-1]))
        return quantile_octave + _OUTLIER_OCTAVES + 1

    def _compute_variances(self) -> np.ndarray:
        """Return the variance of one shape component in each weight class: (_CLASS_COUNT,)."""
        (classes,) = np.nonzero(self._moments[1])
        moments = self._moments[:, classes]
        starts = _find_segment_starts(moments, _FIRST_SPLIT_SIGMA)
        if len(starts) == 1:
            return np.full(_CLASS_COUNT, self.sigma_e**2)
        counts, squares, _ = moments
        # As in sigma_e, a galaxy counts by the square of the weight that it is given.
        octave, step = np.divmod(classes, _CLASSES_PER_OCTAVE)
        weight = np.ldexp(0.5 + step / (2 * _CLASSES_PER_OCTAVE), octave - _OCTAVE_COUNT // 2)
        weight = self._replace_outliers(weight)
        segment = np.searchsorted(starts, np.arange(len(classes)), "right") - 1
        relative_weight = (weight / np.maximum.reduceat(weight, starts)[segment]) ** 2
        sums = [np.bincount(segment, relative_weight * values) for values in (squares, counts)]
        variances = sums[0] / sums[1] / 2
        return variances[np.searchsorted(classes[starts[1:]], np.arange(_CLASS_COUNT), "right")]

    def _replace_outliers(self, weight: np.ndarray) -> np.ndarray:
        if not self.outlier_count:
            return weight
        limit = self._outlier_octave
        mean = self._sums[0, :limit].sum() / self._counts[:limit].sum()
        return np.where(_find_octaves(weight) < limit, weight, mean)


def _find_segment_starts(moments: np.ndarray, min_sigma: float) -> list[int]:
    """Split consecutive classes into segments of equal variance, by binary segmentation.

    The test is the likelihood ratio for exponentially distributed |e|^2, as Gaussian shapes have.
    It is divided by the excess dispersion of |e|^2, so that heavy tails cause no split.

    Args:
        moments: The count, sum of |e|^2 and sum of |e|^4 of each class, shape (3, class_count).
        min_sigma: The significance that a split needs, in standard deviations.

    Returns:
        The index of the first class of each segment.
    """
    count, squares, fourth_powers = moments.sum(axis=1)
    below = moments[:2, :-1].cumsum(axis=1)
    above = moments[:2, :0:-1].cumsum(axis=1)[:, ::-1]
    is_allowed = np.minimum(below[0], above[0]) >= _MIN_SEGMENT_GALAXIES
    if not is_allowed.any():
        return [0]
    mean = squares / count
    deviance = is_allowed * sum(2 * n * np.log(n * mean / total) for n, total in (below, above))
    dispersion = max(fourth_powers / count / mean**2 - 1, 1)
    if deviance.max() < dispersion * min_sigma**2:
        return [0]
    split = int(deviance.argmax()) + 1
    lower, upper = (
        _find_segment_starts(part, _LATER_SPLIT_SIGMA) for part in np.split(moments, [split], 1)
    )
    return lower + [split + start for start in upper]


def sum_by_octave(weight: np.ndarray, columns: Iterable[np.ndarray]) -> np.ndarray:
    """Sum each column, times the weight, in each octave of weight: (columns, octaves)."""
    octave = _find_octaves(weight)
    return np.array([np.bincount(octave, weight * values, _OCTAVE_COUNT) for values in columns])


def histogram_by_octave(weight: np.ndarray, index: np.ndarray, bin_count: int) -> np.ndarray:
    """Sum the weights at each bin index, in each octave of weight: (bin_count, octaves)."""
    flat_index = index * _OCTAVE_COUNT + _find_octaves(weight)
    return np.bincount(flat_index, weight, bin_count * _OCTAVE_COUNT).reshape(bin_count, -1)


def _find_octaves(weight: np.ndarray) -> np.ndarray:
    return np.frexp(weight)[1] + _OCTAVE_COUNT // 2


def _find_classes(weight: np.ndarray) -> np.ndarray:
    """Return each weight's class index. The classes divide each octave evenly."""
    mantissa, exponent = np.frexp(weight)
    step = ((2 * mantissa - 1) * _CLASSES_PER_OCTAVE).astype(int)
    return (exponent + _OCTAVE_COUNT // 2) * _CLASSES_PER_OCTAVE + step


class NoiseTerms:
    """The longest noise terms in each pixel of an (ny, nx) grid, and the sum of the rest."""

    def __init__(self, shape: tuple[int, int]):
        self._shape = shape
        # These are w^2 |e|^2 of each of the longest terms, and then its sum over the rest.
        self._squares = np.zeros((_EXACT_TERM_COUNT + 1, math.prod(shape)))
        self._weight_squared = np.zeros(math.prod(shape))

    def add_galaxies(self, pixel: np.ndarray, weighted: np.ndarray, weight: np.ndarray) -> None:
        """Add a block of galaxies, given each one's flat pixel index, w e and w."""
        np.add.at(self._weight_squared, pixel, weight**2)
        squares = weighted.real**2 + weighted.imag**2
        for longest in self._squares[:-1]:
            # At most one galaxy per pixel takes this rank; the displaced term tries the next rank.
            previous = longest[pixel]
            np.maximum.at(longest, pixel, squares)
            promoted = np.flatnonzero((squares == longest[pixel]) & (squares > previous))
            promoted = promoted[np.unique(pixel[promoted], return_index=True)[1]]
            squares[promoted] = previous[promoted]
        np.add.at(self._squares[-1], pixel, squares)

    def lengths(self, weighted: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the lengths of the longest terms, and then the rms length of the sum of the rest.

        Args:
            weighted, weight: The sums of w e and of w in each pixel.

        Returns:
            An array of shape (`_EXACT_TERM_COUNT` + 1, ny, nx), which is 0 in empty pixels.
        """
        squares = self._squares.reshape(-1, *self._shape)
        weight_squared = self._weight_squared.reshape(self._shape)
        fraction = _estimate_noise_fraction(weighted, weight, squares.sum(axis=0), weight_squared)
        return (np.sqrt(squares * fraction) / np.where(weight > 0, weight, 1)).astype(np.float32)


def _estimate_noise_fraction(
    weighted: np.ndarray, weight: np.ndarray, squares: np.ndarray, weight_squared: np.ndarray
) -> np.ndarray:
    """Return the fraction of |e|^2 around each pixel that is not the lensing signal's |g|^2.

    A simulation adds a signal of its own, so this one must not stay in the noise. The products of
    different galaxies' shapes measure |g|^2 with no bias from the noise.
    """
    from scipy.ndimage import uniform_filter  # SciPy is slow to import

    is_filled = weight > 0
    effective_count = (weight[is_filled] ** 2 / weight_squared[is_filled]).sum()
    box_pixel_count = _BOX_GALAXIES * weight.size / max(effective_count, 1)
    side = 2 * int(math.sqrt(box_pixel_count) / 2) + 1
    weighted, weight, squares, weight_squared = (
        uniform_filter(image, side, mode="constant") * side**2
        for image in (weighted, weight, squares, weight_squared)
    )
    is_measured = is_filled & (squares > 0) & (weight**2 > _MIN_BOX_GALAXIES * weight_squared)
    pairs = np.where(is_measured, weight**2 - weight_squared, 1)
    signal = is_measured * (abs(weighted) ** 2 - squares) / pairs
    return (1 - signal * weight_squared / np.where(is_measured, squares, 1)).clip(0)
