"""Moments across starlet bands and across maps."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.maps import merge_counted_masks
from massmap.statistics.joint import JointStatistic, convert_levels, prepare_stack
from massmap.statistics.statistic import Block
from massmap.utils.errors import InputError
from massmap.utils.jit import kernel

_SATURATION_SNR = 3.0  # without saturation, a few clusters would dominate the higher moments
_MAX_PLANE_COUNT = 64
_CHUNK_PIXELS = 512  # fits in the L1 and L2 caches
_NO_FACTOR = -1


def cross_moments(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 4,
    *,
    levels: ArrayLike | None = None,
) -> np.ndarray:
    """Return the means of products of starlet planes over the observed pixels, as one vector.

    Each plane's S/N, u, is first saturated to u / sqrt(1 + u^2 / 9). The products are those of any
    two and any three planes of any maps, and of any four planes of the first map. They are in order
    of the finest band that they hold.

    Args:
        kappa: Convergence maps, such as those of `signal_modes`: (maps, y, x).
        sigma: The noise of one shear component: a number or a map, for all maps or for each.
        mask: True where observed, for all maps or for each.
        scales: The number of bands, which the coarse plane follows.
        levels: (maps, scales + 1), the typical rms of each plane's S/N, by which it is divided.
    """
    return CrossMoments(scales, levels=convert_levels(levels))(*prepare_stack(kappa, sigma, mask))


class CrossMoments(JointStatistic):
    """`cross_moments` as a `Statistic`."""

    label = "cross-moments"

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        finest_band = _list_products(len(sources), self.scales + 1)[:, 0] // len(sources)
        return self.build_band_blocks(pixel_arcmin, sources, np.bincount(finest_band).tolist())

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        products = _list_products(len(kappa), self.scales + 1)
        counted = merge_counted_masks(footprints)
        planes = self.compute_planes(kappa, footprints).reshape(-1, counted.size)
        return _sum_products(planes, counted.ravel(), products) / max(counted.sum(), 1)


@cache
def _list_products(map_count: int, band_count: int) -> np.ndarray:
    """Return the four factors of each product, by band and then by map; the last is a plane."""
    if map_count * band_count > _MAX_PLANE_COUNT:
        raise InputError(
            f"{map_count} maps of {band_count} planes exceed {_MAX_PLANE_COUNT} planes; use fewer"
        )
    all_planes = range(map_count * band_count)
    first_map = range(0, map_count * band_count, map_count)
    products = []
    for order, planes in ((2, all_planes), (3, all_planes), (4, first_map)):
        padding = [_NO_FACTOR] * (4 - order)
        for *leading, last in combinations_with_replacement(planes, order):
            products.append((*leading, *padding, last))
    return np.array(sorted(products, key=lambda factors: factors[0] // map_count))


@kernel
def _sum_products(planes: np.ndarray, mask: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Sum each product over the mask. Consecutive products reuse their common leading factors."""
    sums, shared = np.zeros(len(products)), np.empty(_CHUNK_PIXELS, np.float32)
    saturated = np.ones((len(planes) + 1, _CHUNK_PIXELS), np.float32)  # the last row is _NO_FACTOR
    one, inverse_square = np.float32(1), np.float32(_SATURATION_SNR**-2)
    for start in range(0, len(mask), _CHUNK_PIXELS):
        counted_chunk = mask[start : start + _CHUNK_PIXELS]
        for plane_index in range(len(planes)):
            u, out = planes[plane_index, start : start + _CHUNK_PIXELS], saturated[plane_index]
            for i in range(len(counted_chunk)):
                out[i] = (
                    np.float32(counted_chunk[i])
                    * u[i]
                    / np.sqrt(one + inverse_square * u[i] * u[i])
                )
            out[len(counted_chunk) :] = 0
        for k in range(len(products)):
            a, b, c = products[k, 0], products[k, 1], products[k, 2]
            if k == 0 or (a, b, c) != (products[k - 1, 0], products[k - 1, 1], products[k - 1, 2]):
                x, y, z = saturated[a], saturated[b], saturated[c]
                for i in range(_CHUNK_PIXELS):
                    shared[i] = x[i] * y[i] * z[i]
            last, total = saturated[products[k, 3]], np.float32(0)
            for i in range(_CHUNK_PIXELS):
                total += shared[i] * last[i]
            sums[k] += total
    return sums
