"""The starlet l1-norm (Ajani, Starck & Pettorino 2021)."""

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.statistics.histogram import PAPER_EDGES, StarletHistogram
from massmap.statistics.statistic import prepare_map
from massmap.utils.jit import kernel

_CHUNK_PIXELS = 2048  # fits in the L1 cache, and its float32 sum stays accurate


def l1_norm(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 5,
    *,
    edges: ArrayLike = PAPER_EDGES,
) -> np.ndarray:
    """Sum |S/N| over the observed pixels in each bin of each plane, shape (scales + 1, bins).

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed.
        scales: The number of starlet bands. The coarse plane follows them.
        edges: The edges of the bins, in S/N: one row for all planes, or a row for each.
    """
    return L1Norm(scales)(*prepare_map(kappa, sigma, mask), edges)


class L1Norm(StarletHistogram):
    """`l1_norm` as a `Statistic`."""

    label = y_label = "l1-norm"

    def measure_plane(
        self, plane: np.ndarray, footprint: Footprint, edges: np.ndarray
    ) -> np.ndarray:
        return -np.diff(_sum_above_edges(plane.ravel(), footprint.counted.ravel(), edges))


@kernel
def _sum_above_edges(snr: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Sum |S/N| at or above each edge, over the pixels of the mask.

    A pass for each edge vectorises. Passes stop at the first edge above all values.
    """
    norms, buffer = np.zeros(len(edges)), np.empty(_CHUNK_PIXELS, np.float32)
    for start in range(0, len(snr), _CHUNK_PIXELS):
        values, mask_chunk = snr[start : start + _CHUNK_PIXELS], mask[start : start + _CHUNK_PIXELS]
        for i in range(len(values)):
            buffer[i] = values[i] if mask_chunk[i] else np.float32(0)
        for k in range(len(edges)):
            edge, norm = edges[k], np.float32(0)
            for i in range(len(values)):
                norm += abs(buffer[i]) if buffer[i] >= edge else np.float32(0)
            if norm == 0:
                break
            norms[k] += norm
    return norms
