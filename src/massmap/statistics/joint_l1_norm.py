"""The starlet l1-norm of pairs of maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.maps import merge_counted_masks
from massmap.statistics.joint import JointStatistic, convert_levels, prepare_stack
from massmap.statistics.statistic import Block
from massmap.utils.errors import InputError, require_count
from massmap.utils.jit import kernel

_GRID_LIMIT_SNR = 3.0  # the cells span plus and minus this, and the outer ones are open


def joint_l1_norm(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 4,
    *,
    cells: int = 6,
    levels: ArrayLike | None = None,
) -> np.ndarray:
    """Return the l1-norm in a grid of two S/N values, for each starlet plane and pair of maps.

    Each observed pixel adds (|u_i| + |u_j|) / 2 to the cell that holds (u_i, u_j). The grid has
    `cells` even steps from -3 to 3 along each axis, and its outer cells are open. The result is
    (scales + 1, pairs, cells, cells).

    Args:
        kappa: Convergence maps, such as one for each source bin: (maps, y, x).
        sigma: The noise of one shear component: a number or a map, for all maps or for each.
        mask: True where observed, for all maps or for each.
        scales: The number of starlet bands. The coarse plane follows them.
        cells: The number of cells along each axis of the grid.
        levels: The typical rms of each plane's S/N, by which it is divided: (maps, scales + 1).
    """
    statistic = JointL1Norm(scales, cells, levels=convert_levels(levels))
    return statistic(*prepare_stack(kappa, sigma, mask))


@dataclass(frozen=True)
class JointL1Norm(JointStatistic):
    """`joint_l1_norm` as a `Statistic`."""

    cells: int = 6

    label = "joint l1-norm"
    is_additive = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("cells", self.cells, 2, 50)

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        size = len(_list_pairs(len(sources))) * self.cells**2
        return self.build_band_blocks(pixel_arcmin, sources, [size] * (self.scales + 1))

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        pairs = _list_pairs(len(kappa))
        counted = merge_counted_masks(footprints).ravel()
        planes = self.compute_planes(kappa, footprints).reshape(self.scales + 1, len(kappa), -1)
        return np.array(
            [
                [_sum_in_cells(band[i], band[j], counted, self.cells) for i, j in pairs]
                for band in planes
            ]
        )


def _list_pairs(map_count: int) -> list[tuple[int, int]]:
    if map_count < 2:
        raise InputError("the joint l1-norm needs two or more maps; give it several source bins")
    return list(combinations(range(map_count), 2))


@kernel
def _sum_in_cells(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray, cells: int
) -> np.ndarray:
    """Return the l1-norm in each cell. The indices have their own loop, which vectorises."""
    per_unit = np.float32(cells / 2 / _GRID_LIMIT_SNR)
    middle, top = np.float32(cells / 2), np.float32(cells - 1)
    cell_indices, zero = np.empty(len(mask), np.uint16), np.float32(0)
    for i in range(len(mask)):
        row = np.int32(min(max(first[i] * per_unit + middle, zero), top))
        column = np.int32(min(max(second[i] * per_unit + middle, zero), top))
        cell_indices[i] = row * np.int32(cells) + column
    sums = np.zeros(cells * cells)
    for i in range(len(mask)):
        sums[cell_indices[i]] += mask[i] * (abs(first[i]) + abs(second[i]))
    return sums.reshape(cells, cells) / 2
