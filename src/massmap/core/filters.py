"""Separable filters held as banded matrices, so that their noise is exact up to the edges."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from massmap.utils.jit import row_kernel


def build_banded(apply: Callable[[np.ndarray], np.ndarray], n: int, half_width: int) -> np.ndarray:
    """Return the banded matrix of a linear filter on columns of length n, with this half-width.

    Entry [i, k] is the weight of pixel i + k - half_width in output i. It is read from the
    response to combs of impulses too far apart to overlap.
    """
    width = 2 * half_width + 1
    pixel, tap = np.arange(n)[:, None], np.arange(width)
    response = apply((pixel % width == tap).astype(np.float32))
    return np.take_along_axis(response, (pixel + tap - half_width) % width, axis=1)


def apply_separable(image: np.ndarray, along_y: np.ndarray, along_x: np.ndarray) -> np.ndarray:
    """Filter a real image with one banded matrix for each axis."""
    for matrix in (along_y, along_x):
        source = np.ascontiguousarray(image, np.float32)
        image = np.empty(source.shape[::-1], np.float32)
        _filter_and_transpose(image.T, source, matrix)
    return image


def smooth_gaussian(image: np.ndarray, sigma_pixels: float) -> np.ndarray:
    """Smooth a real or complex image with a Gaussian that is truncated at 4 sigma.

    The edges are mirrored, as in `scipy.ndimage.gaussian_filter`.
    """
    if sigma_pixels == 0:
        return image
    if np.iscomplexobj(image):
        real, imag = (smooth_gaussian(part, sigma_pixels) for part in (image.real, image.imag))
        return real + 1j * imag
    return apply_separable(image, *(_build_gaussian(n, sigma_pixels) for n in image.shape))


def compute_smoothed_std(variance: np.ndarray, sigma_pixels: float) -> np.ndarray:
    """Return the standard deviation of independent pixel noise after `smooth_gaussian`."""
    if sigma_pixels == 0:
        return np.sqrt(variance)
    squared_matrices = (_build_gaussian(n, sigma_pixels) ** 2 for n in variance.shape)
    return np.sqrt(apply_separable(variance, *squared_matrices))


@lru_cache(maxsize=64)
def _build_gaussian(n: int, sigma_pixels: float) -> np.ndarray:
    """Return the banded matrix of a Gaussian on an axis of length n, with mirrored edges."""
    truncation = int(4 * sigma_pixels + 0.5)
    offset = np.arange(-truncation, truncation + 1)
    taps = np.exp(-0.5 * (offset / sigma_pixels) ** 2)
    pixel = np.arange(n)[:, None]
    half_width = min(truncation, n - 1)
    source = (pixel + offset) % (2 * n)
    source = np.minimum(source, 2 * n - 1 - source)
    width = 2 * half_width + 1
    entry = pixel * width + source - pixel + half_width
    matrix = np.bincount(entry.ravel(), np.tile(taps / taps.sum(), n), n * width)
    return matrix.reshape(n, width).astype(np.float32)


@row_kernel
def _filter_and_transpose(
    start: int, stop: int, out: np.ndarray, image: np.ndarray, matrix: np.ndarray
) -> None:
    """Set out = matrix @ image, for column-major `out`, in cache-sized blocks of rows."""
    ny, nx = image.shape
    half_width = matrix.shape[1] // 2
    block = np.empty((16, nx), np.float32)
    for block_start in range(start, stop, 16):
        row_count = min(16, stop - block_start)
        block[:] = 0
        for i in range(row_count):
            y, total = block_start + i, block[i]
            for source in range(max(0, y - half_width), min(ny, y + half_width + 1)):
                weight, row = matrix[y, source - y + half_width], image[source]
                for x in range(nx):
                    total[x] += weight * row[x]
        for x in range(nx):
            for i in range(row_count):
                out[np.uint64(block_start + i), x] = block[i, x]
