"""Moments of the starlet planes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.starlet import require_scales
from massmap.statistics.signal_to_noise import compute_band_scales, compute_starlet_snr
from massmap.statistics.statistic import Block, Statistic, prepare_map
from massmap.utils.jit import kernel


def moments(kappa: ArrayLike, sigma: ArrayLike, mask: ArrayLike, scales: int = 5) -> np.ndarray:
    """Return the central moments 2 to 4 of each plane's observed S/N, shape (scales + 1, 3).

    Args:
        kappa: The convergence map, [y, x].
        sigma: The noise standard deviation of one shear component: a map, or one number.
        mask: True where observed.
        scales: The number of starlet bands. The coarse plane follows them.
    """
    return Moments(scales)(*prepare_map(kappa, sigma, mask))


@dataclass(frozen=True)
class Moments(Statistic):
    """`moments` as a `Statistic`."""

    scales: int = 5
    label = "moments"

    def __post_init__(self) -> None:
        require_scales(self.scales)

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        return [
            Block(name, (2, 3, 4), "order", "moment", sources[0], True, (scale,) * 3)
            for name, scale in compute_band_scales(self.scales, pixel_arcmin).items()
        ]

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        (image,), (footprint,) = kappa, footprints
        planes = compute_starlet_snr(image, footprint, self.scales)
        mask = footprint.counted
        pixel_count = max(np.count_nonzero(mask), 1)
        sums = []
        for plane in planes:
            mean = _sum_powers(plane, mask, np.float32(0))[0] / pixel_count
            sums.append(_sum_powers(plane, mask, np.float32(mean)))
        return np.array(sums)[:, 1:] / pixel_count


@kernel
def _sum_powers(plane: np.ndarray, mask: np.ndarray, centre: float) -> np.ndarray:
    """Sum the first four powers of plane - centre over the pixels of the mask."""
    sums = np.zeros(4)
    for y in range(len(plane)):
        row, mask_row = plane[y], mask[y]
        first = second = third = fourth = np.float32(0)
        for x in range(len(row)):
            d = (row[x] - centre) * np.float32(mask_row[x])
            first, second = first + d, second + d * d
            third, fourth = third + d * d * d, fourth + (d * d) * (d * d)
        for k, total in enumerate((first, second, third, fourth)):
            sums[k] += total
    return sums
