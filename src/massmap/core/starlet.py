"""The starlet transform (Starck, Fadili & Murtagh 2007).

From the image c_0, each c_(j+1) = h_j c_j is smoothed along both axes by the B3 spline
[1, 4, 6, 4, 1] / 16, dilated by 2^j. The last pixel is repeated past each edge.
"""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.filters import apply_separable, build_banded
from massmap.utils.arrays import split_masked
from massmap.utils.errors import InputError, require_count
from massmap.utils.jit import row_kernel

MAX_SCALES = 10
TAPS = np.array([1, 4, 6, 4, 1], np.float32) / 16


def starlet(image: ArrayLike, scales: int = 5) -> np.ndarray:
    """Split an image into starlet bands, finest first, and the coarse plane that is left.

    Band j is the difference between two successive smoothings, w_j = c_j - c_(j+1), and holds
    structures about 2^(j+1) pixels across. This is the first-generation transform.

    Returns (scales + 1, ny, nx) float32 planes, which sum to the image. The pixels that a masked
    array hides count as 0, and are masked in every plane.
    """
    require_scales(scales)
    image, is_masked = split_masked("the image", image)
    if image.ndim != 2 or np.iscomplexobj(image):
        raise InputError(f"the image must be real and 2-D, got {image.dtype} {image.shape}")
    planes = np.empty((scales + 1, *image.shape), np.float32)
    planes[0] = image
    for j in range(scales):
        smooth_b3(planes[j], j, planes[j + 1])
        planes[j] -= planes[j + 1]
    if is_masked.any():
        return np.ma.array(planes, mask=np.tile(is_masked, (scales + 1, 1, 1)))
    return planes


def require_scales(scales: int) -> None:
    """Raise InputError unless `scales` is an integer from 1 to `MAX_SCALES`."""
    require_count("scales", scales, 1, MAX_SCALES)


def smooth_b3(image: np.ndarray, j: int, out: np.ndarray | None = None) -> np.ndarray:
    """Smooth a contiguous float32 image with the filter h_j. `out` must not be the image."""
    out = np.empty_like(image) if out is None else out
    _smooth_rows(out, image, 2**j)
    return out


def compute_starlet_std(variance: np.ndarray, scales: int) -> np.ndarray:
    """Return the standard deviation of each `starlet` plane, for independent pixel noise.

    A band is the difference of two separable filters, so its square is three separable terms.
    """
    ys, xs = (_build_cascades(n, scales) for n in variance.shape)
    planes = np.stack([apply_separable(variance, y**2, x**2) for y, x in zip(ys, xs, strict=True)])
    for j in range(scales):
        margin = 2 ** (j + 1)  # by which the coarser filter reaches further
        overlap = (matrices[j] * matrices[j + 1][:, margin:-margin] for matrices in (ys, xs))
        planes[j] += planes[j + 1] - 2 * apply_separable(variance, *overlap)
    return np.sqrt(planes, out=planes)


@cache
def compute_white_noise_levels(scales: int) -> np.ndarray:
    """Return e_j, the standard deviation of each first-generation band for unit white noise."""
    side = 2 ** (scales + 2) + 1
    impulse = np.zeros((side, 1), np.float32)
    impulse[side // 2] = 1
    levels = []
    for j in range(scales):
        finer, impulse = impulse, smooth_b3(impulse, j)
        a, b = finer[:, 0].astype(float), impulse[:, 0].astype(float)
        levels.append(np.sqrt((a @ a) ** 2 - 2 * (a @ b) ** 2 + (b @ b) ** 2))
    return np.array(levels)


@lru_cache(maxsize=8)
def _build_cascades(n: int, scales: int) -> list[np.ndarray]:
    """Return the banded matrices from c_0 to c_0, c_1, ... along an axis of length n."""
    return [build_cascade(n, range(depth), 2 ** (depth + 1) - 2) for depth in range(scales + 1)]


def build_cascade(n: int, levels: Sequence[int], half_width: int) -> np.ndarray:
    """Return the banded matrix that applies h_j for each j in `levels`, on n pixels."""

    def apply_cascade(columns: np.ndarray) -> np.ndarray:
        for j in levels:
            source = np.clip(np.arange(n)[:, None] + 2**j * np.arange(-2, 3), 0, n - 1)
            columns = np.einsum("t,ntk->nk", TAPS, columns[source])
        return columns

    return build_banded(apply_cascade, n, half_width)


@row_kernel
def _smooth_rows(start: int, stop: int, out: np.ndarray, image: np.ndarray, step: int) -> None:
    ny, nx = image.shape
    outer, inner, centre = TAPS[0], TAPS[1], TAPS[2]
    padded = np.empty(nx + 4 * step, np.float32)
    p0, p1, p2 = padded, padded[step:], padded[2 * step :]
    p3, p4 = padded[3 * step :], padded[4 * step :]
    for y in range(start, stop):
        r0, r1, r2 = image[max(y - 2 * step, 0)], image[max(y - step, 0)], image[y]
        r3, r4 = image[min(y + step, ny - 1)], image[min(y + 2 * step, ny - 1)]
        for x in range(nx):
            p2[x] = outer * (r0[x] + r4[x]) + inner * (r1[x] + r3[x]) + centre * r2[x]
        left, right = p2[0], p2[nx - 1]
        for x in range(2 * step):
            p0[x] = left
            p2[np.uint64(nx + x)] = right
        row = out[y]
        for x in range(nx):
            row[x] = outer * (p0[x] + p4[x]) + inner * (p1[x] + p3[x]) + centre * p2[x]
