"""Weights for a map whose parts were observed to very different depths.

The iterations of Starck et al. (2021) weight each pixel by W = eta / sigma^2, where eta is the
noise variance of the deepest pixels. A deep sub-field would make W tiny, and stall the iterations,
everywhere else. On such a map, which is called uneven, eta therefore varies across the map.
"""

from dataclasses import dataclass

import numpy as np

from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.maps import ShearMap
from massmap.utils.jit import row_kernel

_SLOW_WEIGHT = 0.08  # fifty steps of this size still converge to within 2%
_STALLED_WEIGHT = 1 / 40
_PATCH_PIXELS = 2.0
_MEDIAN_RADIUS = 2
_MAX_SHAPE_NOISE = 0.5  # the largest shape noise that one galaxy can plausibly have
_OUTLIER_SIGMA_RATIO = 5  # a pixel with this multiple of the deepest pixels' sigma may be masked
_TYPICAL_SIGMA_RANGE = 0.1, 0.3  # the shape noise of about ten galaxies, and of one


@dataclass(frozen=True, eq=False)
class LocalDepth:
    """The median noise variance around each pixel, and the pixel's weight relative to it.

    Attributes:
        eta: The median sigma^2 of the observed pixels in a 5 x 5 square; 0 where masked.
        weight: eta / sigma^2, at most 1; 0 where masked.
    """

    eta: np.ndarray
    weight: np.ndarray


@cache_per_footprint
def is_uneven(footprint: Footprint) -> bool:
    """Return whether any patch of the map is too shallow or too deep for a single eta.

    Isolated pixels, as from Poisson fluctuations of the galaxy count, are not a patch.
    """
    mask, weight = footprint.mask, footprint.weight
    slow = mask & (weight < _SLOW_WEIGHT)
    stalled = mask & (weight < _STALLED_WEIGHT)
    too_deep = mask & (footprint.sigma**2 < footprint.eta / 2)
    if not (slow.any() or too_deep.any()):
        return False
    observed = smooth_gaussian(mask, _PATCH_PIXELS)
    observed = observed.clip(0.9 * observed[mask].mean())  # a few pixels at an edge are no patch

    def compute_max_fraction(pixels: np.ndarray) -> float:
        return float((smooth_gaussian(pixels, _PATCH_PIXELS) / observed).max())

    limits = (slow, 0.8), (stalled, 0.5), (too_deep, 0.5)
    return any(compute_max_fraction(pixels) > limit for pixels, limit in limits)


@cache_per_footprint
def measure_local_depth(footprint: Footprint) -> LocalDepth:
    """Measure the depth around each pixel. A median keeps the edge of a sub-field sharp."""
    median_sigma = np.zeros(footprint.shape, np.float32)
    _apply_median_filter(median_sigma, footprint.sigma)
    ratio = median_sigma / np.where(footprint.mask, footprint.sigma, 1)
    return LocalDepth(median_sigma.astype(float) ** 2, np.minimum(ratio, 1) ** 2)


def compute_step_weight(footprint: Footprint) -> np.ndarray:
    """Return each pixel's weight W = eta / sigma^2 in an iteration, with a local eta if uneven."""
    return measure_local_depth(footprint).weight if is_uneven(footprint) else footprint.weight


def compute_field_eta(footprint: Footprint) -> float:
    """Return the noise variance below which pixels have equal weight in field-wide statistics.

    Inverse-variance weights would let a deep sub-field dominate, although its few structures are
    not a representative sample. So only unusually noisy pixels are down-weighted.
    """
    median_sigma = np.clip(np.median(footprint.sigma[footprint.mask]), *_TYPICAL_SIGMA_RANGE)
    return max(footprint.eta, float(median_sigma) ** 2)


def mask_noise_outliers(shear: ShearMap) -> ShearMap:
    """Mask the pixels that are noisier than any one galaxy, and far noisier than the deepest.

    They do not constrain a shear below 1, and their noise would spread over the whole map.
    """
    limit = max(_MAX_SHAPE_NOISE, _OUTLIER_SIGMA_RATIO * shear.footprint.eta**0.5)
    if shear.sigma.max() <= limit:
        return shear
    return ShearMap.on(_mask_sigma_above(shear.footprint, limit), shear.gamma)


@cache_per_footprint
def _mask_sigma_above(footprint: Footprint, limit: float) -> Footprint:
    kept = footprint.mask & (footprint.sigma <= limit)
    return Footprint.from_arrays(footprint.sigma, kept, footprint.pixel_arcmin, footprint.counted)


@row_kernel
def _apply_median_filter(start: int, stop: int, out: np.ndarray, sigma: np.ndarray) -> None:
    ny, nx = sigma.shape
    ordered = np.empty((2 * _MEDIAN_RADIUS + 1) ** 2, np.float32)
    for y in range(start, stop):
        for x in range(nx):
            if sigma[y, x] == 0:
                continue
            count = 0
            for row in range(max(y - _MEDIAN_RADIUS, 0), min(y + _MEDIAN_RADIUS + 1, ny)):
                for column in range(max(x - _MEDIAN_RADIUS, 0), min(x + _MEDIAN_RADIUS + 1, nx)):
                    value, index = sigma[row, column], count
                    if value > 0:
                        while index > 0 and ordered[index - 1] > value:
                            ordered[index] = ordered[index - 1]
                            index -= 1
                        ordered[index] = value
                        count += 1
            out[y, x] = ordered[count // 2]
