"""The mask and noise of a map, and the cached results that depend on them alone."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Concatenate

import numpy as np
from numpy.typing import ArrayLike

from massmap.utils.arrays import exclude_from_mask, split_masked, to_arcmin
from massmap.utils.errors import InputError, require_positive

MAX_PIXELS = 8192**2
MIN_SIDE = 3
_MAX_CACHED_RESULTS = 64
_LARGE_MAP_PIXELS = 512**2


@dataclass(frozen=True, eq=False)
class Footprint:
    """Where a grid was observed, and how deeply. Build one with `Footprint.from_arrays`.

    Attributes:
        sigma: Noise standard deviation of one shear component, [y, x]; 0 where masked.
        mask: True where observed.
        pixel_arcmin: Side of a pixel.
        counted: The observed pixels that statistics count: fewer than all where tiles overlap.
    """

    sigma: np.ndarray
    mask: np.ndarray
    pixel_arcmin: float
    counted: np.ndarray
    _results: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def from_arrays(
        sigma: ArrayLike, mask: ArrayLike, pixel_arcmin: float, core: np.ndarray | None = None
    ) -> Footprint:
        """Validate and copy the inputs, and return their footprint.

        Inputs that equal recent ones give the same object, so its cached results are reused.
        If `core` is given, statistics count only the observed pixels where it is True.
        """
        pixel_arcmin = to_arcmin("pixel_arcmin", pixel_arcmin)
        require_positive("pixel_arcmin", pixel_arcmin)
        sigma, is_masked = split_masked("sigma", sigma)
        observed = exclude_from_mask(mask, is_masked)
        if observed.ndim != 2 or min(observed.shape) < MIN_SIDE or observed.size > MAX_PIXELS:
            raise InputError(
                f"the map has shape {observed.shape}; give a 2-D [y, x] array with at least "
                f"{MIN_SIDE} pixels a side and at most {MAX_PIXELS:,} in total"
            )
        observed = validate_mask(observed)
        if np.shape(sigma) not in ((), observed.shape):
            raise InputError(
                f"sigma has shape {np.shape(sigma)} and the mask {observed.shape}; "
                "give a scalar, or an array of the mask's shape"
            )
        noise = np.where(observed, sigma, 0).astype(np.float32, order="C", copy=False)
        counted = observed if core is None else observed & core
        for recent in tuple(_cache):
            pairs = (recent.sigma, noise), (recent.counted, counted)
            if recent.pixel_arcmin == pixel_arcmin and all(np.array_equal(*p) for p in pairs):
                return recent
        require_valid_sigma(noise, observed)
        for array in (noise, observed, counted):
            array.flags.writeable = False
        if noise.size > _LARGE_MAP_PIXELS or (_cache and _cache[0].sigma.size > _LARGE_MAP_PIXELS):
            _cache.clear()
        footprint = Footprint(noise, observed, pixel_arcmin, counted)
        _cache.appendleft(footprint)
        return footprint

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle and copy the inputs alone. Cached results can be recomputed."""
        return Footprint.from_arrays, (self.sigma, self.mask, self.pixel_arcmin, self.counted)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the grid, (ny, nx)."""
        return self.mask.shape[0], self.mask.shape[1]

    @cached_property
    def eta(self) -> float:
        """The smallest noise variance of an observed pixel, which sets the iterations' step.

        A single very deep pixel would stall every other, so eta is at least a quarter of the
        variance that 1% of the pixels fall below.
        """
        sigma = self.sigma[self.mask]
        return float(max(sigma.min(), np.quantile(sigma, 0.01) / 2)) ** 2

    @cached_property
    def weight(self) -> np.ndarray:
        """W = eta / sigma^2 where observed, at most 1; 0 where masked."""
        return self.compute_relative_weight(self.eta)

    def compute_relative_weight(self, variance: float) -> np.ndarray:
        """Return variance / sigma^2 where observed, at most 1; 0 where masked."""
        full = np.float32(variance)
        return self.mask * full / np.maximum(self.sigma**2, full)

    @property
    def filled_variance(self) -> np.ndarray:
        """sigma^2, with the largest observed value in masked pixels."""
        return np.where(self.mask, self.sigma, self.sigma.max()) ** 2

    @property
    def precision(self) -> np.ndarray:
        """1 / sigma^2 where observed; 0 where masked."""
        return self.mask / self.filled_variance

    def draw_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one realisation of complex Gaussian shear noise."""
        pairs = rng.standard_normal((*self.shape, 2), dtype=np.float32)
        return pairs.view(np.complex64)[..., 0] * self.sigma


# Several are cached, as for the maps of several source bins; but only one if it is large.
_cache: deque[Footprint] = deque(maxlen=8)


def require_valid_sigma(sigma: np.ndarray, mask: np.ndarray) -> None:
    """Raise InputError if sigma is not positive and finite in every observed pixel."""
    invalid_count = np.count_nonzero(mask & ~(np.isfinite(sigma) & (sigma > 0)))
    if invalid_count:
        raise InputError(
            f"sigma is zero, negative or not finite in {invalid_count} observed pixels; mask them, "
            "or for noise-free shear give any constant"
        )


def validate_mask(mask: np.ndarray) -> np.ndarray:
    """Return a boolean copy of a mask, which must hold only 0 and 1, and at least one 1."""
    if mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise InputError("the mask holds values other than 0 and 1; threshold it, as mask > 0.5")
    if not mask.any():
        raise InputError("every pixel is masked; the mask must be True where shear was observed")
    return mask.astype(bool, order="C")


def cache_per_footprint[**P, T](
    function: Callable[Concatenate[Footprint, P], T],
) -> Callable[Concatenate[Footprint, P], T]:
    """Cache a function's recent results on the footprint, so that they are freed with it."""

    @wraps(function)
    def call_cached(footprint: Footprint, /, *args: P.args, **kwargs: P.kwargs) -> T:
        results = footprint._results
        key = (function, *args, *kwargs.items())
        result = results.get(key)
        if result is None:
            if len(results) >= _MAX_CACHED_RESULTS:
                results.clear()
            result = results[key] = function(footprint, *args, **kwargs)
        return result

    return call_cached
