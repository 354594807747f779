"""Weighted sums of the source bins that concentrate their lensing signal in a few maps.

Source bins are lensed by much the same structures, so most of their signal lies in one weighted
sum. The next few sums encode the distance of those structures, and the rest is nearly all noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.maps import ShearMap, merge_counted_masks, merge_masks
from massmap.utils.arrays import exclude_from_mask, split_masked, to_plain_array
from massmap.utils.errors import InputError, require_count

DEFAULT_MODE_COUNT = 3
_SMOOTHING_PIXELS = 2.0
_MAX_RELATIVE_WEIGHT = 2.0  # of a deep pixel, over a pixel of mean depth


def signal_modes(
    kappa: ArrayLike, sigma: ArrayLike, mask: ArrayLike = True, count: int = DEFAULT_MODE_COUNT
) -> np.ndarray:
    """Return the weights of the sums of source bins with the highest S/N, shape (count, bins).

    They are the leading eigenvectors, in order, of the covariance of the bins over their noise.
    The noise of two modes is therefore uncorrelated. The absolute weights of each mode sum to 1,
    and `numpy.tensordot(weights, kappa, 1)` gives the maps of the modes.

    Args:
        kappa: An example of the convergence, with or without noise: (bins, y, x).
        sigma: The typical noise in a pixel: one number, or one for each bin.
        mask: True where observed.
        count: The number of modes.
    """
    maps, gaps = split_masked("kappa", kappa)
    noise = to_plain_array("sigma", sigma).astype(float)
    if maps.ndim != 3 or noise.shape not in ((), maps.shape[:1]) or not (noise > 0).all():
        raise InputError(
            f"kappa has shape {maps.shape} and sigma {noise.shape}; give (bins, y, x), and a "
            "positive noise for all bins or for each"
        )
    require_count("count", count, 1, len(maps))
    is_masked = np.broadcast_to(gaps, maps.shape).any(axis=0)
    observed = (exclude_from_mask(mask) > 0) & ~is_masked
    smoothed = np.array(
        [smooth_gaussian(image * observed, _SMOOTHING_PIXELS)[observed] for image in maps]
    )
    _, vectors = np.linalg.eigh(np.atleast_2d(np.cov(smoothed / noise[..., None])))
    weights = vectors[:, ::-1][:, :count].T / noise
    return weights * np.where(weights[:, -1:] < 0, -1, 1) / abs(weights).sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Mode:
    """One of a study's `signal_modes`.

    Attributes:
        number: The rank of the mode by S/N, counted from 0.
        weights: The weight of each source bin.
        power: The variance of the mode's signal, over that of all source bins merged.
    """

    number: int
    weights: tuple[float, ...]
    power: float

    def combine_shears(self, shears: Sequence[ShearMap]) -> ShearMap:
        """Return the weighted sum of the bins' shears; a pixel is also weighted by its depth."""
        first, *others = (shear.footprint for shear in shears)
        footprint, factors = _compute_mode_footprint(first, tuple(others), self.weights)
        gamma = sum(factor * shear.gamma for factor, shear in zip(factors, shears, strict=True))
        return ShearMap.on(footprint, gamma)


def compute_mean_noise(footprints: Sequence[Footprint]) -> np.ndarray:
    """Return the noise at each bin's mean depth, over the pixels that any bin observes."""
    observed = merge_masks(footprints)
    return np.array([f.precision[observed].mean(dtype=float) for f in footprints]) ** -0.5


@cache_per_footprint
def _compute_mode_footprint(
    first: Footprint, others: tuple[Footprint, ...], weights: tuple[float, ...]
) -> tuple[Footprint, np.ndarray]:
    """Return the footprint of the sum, and the factor on each bin's shear, shape (bins, y, x)."""
    footprints = first, *others
    precisions = np.array([footprint.precision for footprint in footprints])
    depths = precisions * compute_mean_noise(footprints)[:, None, None] ** 2
    capped = depths.clip(max=_MAX_RELATIVE_WEIGHT)
    factors = (np.reshape(weights, (-1, 1, 1)) * capped).astype(np.float32)
    variance = sum((factor * f.sigma) ** 2 for factor, f in zip(factors, footprints, strict=True))
    counted = merge_counted_masks(footprints)
    footprint = Footprint.from_arrays(np.sqrt(variance), variance > 0, first.pixel_arcmin, counted)
    return footprint, factors
