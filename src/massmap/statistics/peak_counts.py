"""Counts of peaks and minima, at one scale or in starlet bands."""

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.peaks import find_peaks
from massmap.statistics.histogram import PAPER_EDGES, Histogram, SmoothedHistogram, StarletHistogram
from massmap.statistics.statistic import prepare_map
from massmap.utils.jit import kernel


class PeakCounts(Histogram):
    """A histogram of the heights of each plane's peaks."""

    y_label = "peaks"

    def select_values(self, plane: np.ndarray, footprint: Footprint) -> np.ndarray:
        return plane.take(find_peaks(plane, footprint.counted))

    def measure_plane(
        self, plane: np.ndarray, footprint: Footprint, edges: np.ndarray
    ) -> np.ndarray:
        return -np.diff(_count_above(self.select_values(plane, footprint), edges))


@kernel
def _count_above(heights: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Count the heights at or above each edge. A pass for each edge vectorises."""
    counts = np.zeros(len(edges), np.int64)
    for k in range(len(edges)):
        edge, count = edges[k], np.int32(0)
        for i in range(len(heights)):
            count = np.int32(count + np.int32(heights[i] >= edge))
        counts[k] = count
    return counts


def gaussian_peaks(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    pixel_arcmin: float = 1.0,
    *,
    smoothing_arcmin: float = 2.0,
    edges: ArrayLike = PAPER_EDGES,
) -> np.ndarray:
    """Count the peaks of the Gaussian-filtered S/N map, by default in 20 bins from -2 to 6.

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed; only those pixels can be peaks.
        pixel_arcmin: The side of a pixel, in arcminutes.
        smoothing_arcmin: The standard deviation of the Gaussian filter, in arcminutes.
        edges: The edges of the bins, in S/N.
    """
    return GaussianPeaks(smoothing_arcmin)(*prepare_map(kappa, sigma, mask, pixel_arcmin), edges)[0]


class GaussianPeaks(SmoothedHistogram, PeakCounts):
    """`gaussian_peaks` as a `Statistic`."""

    label = "single-scale peaks"


def starlet_peaks(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 5,
    *,
    edges: ArrayLike = PAPER_EDGES,
) -> np.ndarray:
    """Count the peaks of each starlet plane's S/N map, shape (scales + 1, bins).

    The default is 20 bins from -2 to 6. Repeated calls with one sigma and mask reuse the noise.

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed; only those pixels can be peaks.
        scales: The number of bands, which the coarse plane follows.
        edges: The edges of the bins, in S/N: one row for all planes, or a row for each.
    """
    return StarletPeaks(scales)(*prepare_map(kappa, sigma, mask), edges)


class StarletPeaks(StarletHistogram, PeakCounts):
    """`starlet_peaks` as a `Statistic`."""

    label = "starlet peaks"


def minima(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 5,
    *,
    edges: ArrayLike = PAPER_EDGES,
) -> np.ndarray:
    """Count the minima of each starlet plane's S/N map by depth, -S/N: shape (scales + 1, bins).

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed.
        scales: The number of starlet bands. The coarse plane follows them.
        edges: The edges of the bins, in -S/N: one row for all planes, or a row for each.
    """
    return Minima(scales)(*prepare_map(kappa, sigma, mask), edges)


class Minima(StarletHistogram, PeakCounts):
    """`minima` as a `Statistic`."""

    label = y_label = "minima"
    x_label = "-S/N"

    def compute_planes(self, kappa: np.ndarray, footprint: Footprint) -> np.ndarray:
        return super().compute_planes(-kappa, footprint)
