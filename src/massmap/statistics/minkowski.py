"""Minkowski functionals of the regions above thresholds (Kratochvil et al. 2012)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.statistics.histogram import OPEN_EDGE, PAPER_EDGES, SmoothedHistogram
from massmap.statistics.statistic import Block, prepare_map
from massmap.utils.arrays import to_plain_array
from massmap.utils.jit import kernel


def minkowski_functionals(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    pixel_arcmin: float = 1.0,
    *,
    smoothing_arcmin: float = 2.0,
    thresholds: ArrayLike = PAPER_EDGES,
) -> np.ndarray:
    """Return V0, V1 and V2 of the Gaussian-filtered S/N map, shape (3, thresholds).

    For the region at or above a threshold, they are its area, a quarter of its boundary's length in
    arcminutes, and its Euler characteristic, each over the observed area in square arcminutes.
    Only squares of four observed pixels count, so the mask's boundary adds nothing.

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed.
        pixel_arcmin: The side of a pixel, in arcminutes.
        smoothing_arcmin: The standard deviation of the Gaussian filter, in arcminutes.
        thresholds: The values of S/N at which the functionals are measured, in increasing order.
    """
    edges = np.r_[-OPEN_EDGE, to_plain_array("thresholds", thresholds).ravel(), OPEN_EDGE]
    return Minkowski(smoothing_arcmin)(*prepare_map(kappa, sigma, mask, pixel_arcmin), edges)[0]


class Minkowski(SmoothedHistogram):
    """`minkowski_functionals` as a `Statistic`, whose thresholds are the inner edges."""

    label = "Minkowski functionals"
    y_label = "V"
    is_additive = False

    def build_blocks(
        self, pixel_arcmin: float, sources: Sequence[str], edges: ArrayLike = PAPER_EDGES
    ) -> list[Block]:
        (block,) = super().build_blocks(pixel_arcmin, sources, edges)
        thresholds = tuple(np.ravel(edges)[1:-1].tolist())
        scales = block.scales_arcmin and block.scales_arcmin[: len(thresholds)]
        block = replace(block, centres=thresholds, scales_arcmin=scales)
        return [replace(block, name=f"V{k} at {block.name}") for k in range(3)]

    def measure_plane(
        self, plane: np.ndarray, footprint: Footprint, edges: np.ndarray
    ) -> np.ndarray:
        in_pixels = _average_over_squares(plane, footprint.counted, edges[1:-1])
        return in_pixels / [[1], [4 * footprint.pixel_arcmin], [footprint.pixel_arcmin**2]]


@kernel
def _average_over_squares(
    plane: np.ndarray, mask: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Average area, length and Euler characteristic over the squares between four pixel centres.

    The contour in a square is that of the plane through its corners. A square with one corner above
    the threshold adds 1/4 to the Euler characteristic, and one with three subtracts 1/4.
    """
    zero, one, half, tiny = np.float32(0), np.float32(1), np.float32(0.5), np.float32(1e-15)
    n, sums, square_count = plane.shape[1] - 1, np.zeros((3, len(thresholds))), 0.0
    observed, centre, half_range, inverse_gradient, max_length = np.empty((5, n), np.float32)
    for y in range(len(plane) - 1):
        a, b, c, d = plane[y], plane[y, 1:], plane[y + 1], plane[y + 1, 1:]
        lower, upper = mask[y], mask[y + 1]
        for x in range(n):
            observed[x] = lower[x] & lower[x + 1] & upper[x] & upper[x + 1]
        for x in range(n):
            gx, gy = half * abs(b[x] - a[x] + d[x] - c[x]), half * abs(c[x] - a[x] + d[x] - b[x])
            centre[x] = half * half * (a[x] + b[x] + c[x] + d[x])
            half_range[x] = half * (gx + gy)
            inverse_gradient[x] = one / (min(gx, gy) + tiny)
            max_length[x] = observed[x] * np.sqrt(gx * gx + gy * gy) / (max(gx, gy) + tiny)
        square_count += observed.sum()
        for k in range(len(thresholds)):
            t, area, length, euler = thresholds[k], zero, zero, zero
            for x in range(n):
                corners = np.float32(a[x] >= t) + np.float32(b[x] >= t)
                corners += np.float32(c[x] >= t) + np.float32(d[x] >= t)
                area += observed[x] * corners
                euler += observed[x] * (np.float32(corners == 1) - np.float32(corners == 3))
                fraction = (half_range[x] - abs(t - centre[x])) * inverse_gradient[x]
                length += max_length[x] * min(max(fraction, zero), one)
            sums[0, k] += area / 4
            sums[1, k] += length
            sums[2, k] += euler / 4
    return sums / max(square_count, 1)
