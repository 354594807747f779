"""Detection of significant starlet coefficients, and projection on them.

These are v_j = c_j - h_j c_(j+1), and their synthesis is c_j = h_j c_(j+1) + v_j.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from massmap.core.depth import compute_step_weight, is_uneven, measure_local_depth
from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.fourier import irfft, rfft
from massmap.core.lensing import ShearFit, compute_shear
from massmap.core.maps import ShearMap
from massmap.core.starlet import (
    TAPS,
    build_cascade,
    compute_white_noise_levels,
    require_scales,
    smooth_b3,
)
from massmap.mapping.methods.kaiser_squires import kaiser_squires
from massmap.utils.errors import require_positive
from massmap.utils.jit import kernel, row_kernel

_INITIAL_SMOOTHING_PIXELS = 15
_EDGE_AMPLIFICATION = 3


def _iterate_bands(image: np.ndarray, scales: int) -> Iterator[np.ndarray]:
    """Yield the planes v_j of a contiguous float32 image, finest first."""
    for j in range(scales):
        coarser = smooth_b3(image, j)
        yield image - smooth_b3(coarser, j)
        image = coarser


def compute_edge_noise_factors(shape: tuple[int, int], scales: int) -> np.ndarray:
    """Return the noise of each v_j over that far from the edges, at least 1: (scales, ny, nx).

    The filters repeat the last pixel past an edge, so near one they average fewer pixels.
    """
    factors = np.empty((scales, *shape), np.float32)
    signs = np.array([1, -2, 1])
    for j, plane in enumerate(factors):
        (along_y, interior), (along_x, _) = (_compute_filter_products(n, j) for n in shape)
        variance = np.einsum("t,ty,tx->yx", signs / (signs @ interior**2), along_y, along_x)
        plane[:] = np.sqrt(variance.clip(1))
    return factors


@lru_cache(maxsize=64)
def _compute_filter_products(n: int, j: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a.a, a.b and b.b for the 1-D filters that make v_j = (a x a - b x b) c_0.

    They are given at each of n pixels, and far from any edge.
    """
    half_width = 6 * 2**j - 2

    def compute_products(length: int) -> np.ndarray:
        a = build_cascade(length, range(j), half_width)
        b = build_cascade(length, [*range(j), j, j], half_width)
        return np.array([(p * q).sum(axis=1, dtype=float) for p, q in ((a, a), (a, b), (b, b))])

    width = 2 * half_width + 1
    shortest = compute_products(width)  # only the middle pixel of this axis sees neither edge
    interior = shortest[:, half_width]
    if n < width:
        return compute_products(n), interior
    return np.insert(shortest, [half_width] * (n - width), interior[:, None], axis=1), interior


class Support:
    """A set of starlet coefficients, Omega, made from one boolean plane for each band."""

    def __init__(self, planes: Iterable[np.ndarray]):
        self._pixels = []
        for plane in planes:
            self._shape = plane.shape
            self._pixels.append(np.column_stack(np.divmod(np.flatnonzero(plane), plane.shape[1])))
        self._scale_count = len(self._pixels)
        while self._pixels and not len(self._pixels[-1]):
            self._pixels.pop()  # nothing needs the cascade beyond the last band in use

    def build_planes(self) -> np.ndarray:
        """Return True for each coefficient in the set: (scales, ny, nx)."""
        planes = np.zeros((self._scale_count, *self._shape), bool)
        for plane, pixels in zip(planes, self._pixels, strict=False):
            plane[tuple(pixels.T)] = True
        return planes

    def project(self, image: np.ndarray, scratch: np.ndarray) -> np.ndarray:
        """Rebuild an image from only those of its starlet coefficients that are in the set.

        Both arguments are overwritten, and one of them is returned.
        """
        coefficients = []
        for j, pixels in enumerate(self._pixels):
            coefficients.append(_analyse_at(image, smooth_b3(image, j, scratch), 2**j, pixels))
            image, scratch = scratch, image
        image[:] = 0
        for j in reversed(range(len(self._pixels))):
            _scatter_add(image, self._pixels[j], coefficients[j])
            if j:
                image, scratch = smooth_b3(image, j - 1, scratch), image
        return image


@row_kernel
def add_nonnegative(start: int, stop: int, image: np.ndarray, step: np.ndarray) -> None:
    """Update image <- max(0, image + step)."""
    for y in range(start, stop):
        row, change = image[y], step[y]
        for x in range(len(row)):
            row[x] = max(np.float32(0), row[x] + change[x])


@kernel
def _analyse_at(
    finer: np.ndarray, coarser: np.ndarray, step: int, pixels: np.ndarray
) -> np.ndarray:
    ny, nx = finer.shape
    values = np.empty(len(pixels), np.float32)
    for i in range(len(pixels)):
        y, x = pixels[i, 0], pixels[i, 1]
        x0, x1 = np.uint64(max(x - 2 * step, 0)), np.uint64(max(x - step, 0))
        x3, x4 = np.uint64(min(x + step, nx - 1)), np.uint64(min(x + 2 * step, nx - 1))
        value = finer[y, x]
        for tap in range(5):
            r = np.uint64(min(max(y + (tap - 2) * step, 0), ny - 1))
            value -= TAPS[tap] * (
                TAPS[0] * (coarser[r, x0] + coarser[r, x4])
                + TAPS[1] * (coarser[r, x1] + coarser[r, x3])
                + TAPS[2] * coarser[r, np.uint64(x)]
            )
        values[i] = value
    return values


@kernel
def _scatter_add(image: np.ndarray, pixels: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(pixels)):
        image[pixels[i, 0], pixels[i, 1]] += values[i]


def detect_support(shear: ShearMap, threshold: float = 5.0, scales: int | None = None) -> Support:
    """Select the coefficients of the noise-weighted KS map that exceed `threshold` sigma."""
    footprint = shear.footprint
    if scales is None:
        scales = max(1, math.floor(math.log(min(footprint.shape))) - 1)
    require_scales(scales)
    require_positive("threshold", threshold)
    fit = ShearFit(shear.gamma)
    estimate = smooth_gaussian(kaiser_squires(shear).e, _INITIAL_SMOOTHING_PIXELS)
    fit.set_map(estimate)
    estimate += fit.compute_e_mode(fit.compute_residual(np.sqrt(compute_step_weight(footprint))))
    levels = _compute_thresholds(footprint, threshold, scales)
    bands = _iterate_bands(estimate, scales)
    return Support(band > level for band, level in zip(bands, levels, strict=True))


@cache_per_footprint
def _compute_thresholds(footprint: Footprint, threshold: float, scales: int) -> np.ndarray:
    """Return the level that each coefficient must exceed: (scales, ny, nx)."""
    is_finest = np.arange(scales) == 0
    sigmas = threshold + is_finest  # the finest band has a threshold one sigma higher
    levels = compute_edge_noise_factors(footprint.shape, scales)
    levels *= (sigmas * compute_white_noise_levels(scales))[:, None, None]
    if is_uneven(footprint):
        return levels * _compute_local_noise(footprint, scales)
    return levels * math.sqrt(footprint.eta)


def _compute_local_noise(footprint: Footprint, scales: int) -> np.ndarray:
    """Return the rms noise of the weighted shear in the observed pixels under each coefficient."""
    ny, nx = footprint.shape
    variance = rfft(measure_local_depth(footprint).weight * footprint.sigma.astype(float) ** 2)
    observed = rfft(footprint.mask.astype(float))
    # The initial estimate leaks some noise from the shallow regions into even the deepest, and
    # the edges of holes and of the grid amplify that noise.
    leaked_variance = np.mean(footprint.sigma**2) / (4 * math.pi * _INITIAL_SMOOTHING_PIXELS**2)
    impulse = np.zeros((ny, nx), np.float32)
    impulse[ny // 2, nx // 2] = 1
    noise = np.empty((scales, ny, nx), np.float32)
    for plane, wavelet in zip(noise, _iterate_bands(impulse, scales), strict=True):
        response = np.fft.ifftshift(abs(compute_shear(wavelet)).astype(float) ** 2)
        # A small floor keeps the ratio defined in the middle of a wide hole.
        response_modes = rfft(response + 1e-14 * response.max())
        total, weight = (irfft(response_modes * modes, nx) for modes in (variance, observed))
        plane[:] = np.sqrt(abs(total / weight) + _EDGE_AMPLIFICATION**2 * leaked_variance)
    return noise
