"""The smoothing, the pixel size and the border with which a map is reconstructed."""

import math
from dataclasses import replace

import numpy as np

from massmap.catalogue.binning import CatalogueShear
from massmap.catalogue.counted import round_up
from massmap.core.fourier import find_fast_size
from massmap.core.maps import ShearMap, choose_border_pixels
from massmap.mapping.coverage import PixelCoverage
from massmap.mapping.noise import NoisyMap

BINNING_VARIANCE = 1 / 12  # of a position within its pixel
_DEFAULT_MARGIN = 1.5  # over the minimum smoothing, for the sparser parts of an uneven field
_NEGLIGIBLE_PIXELS = 0.5  # galaxies that need no more than this may be left unsmoothed


def choose_ks_smoothing(
    shear: ShearMap, coverage: PixelCoverage, requested_arcmin: float | None
) -> float:
    """Return the requested or default smoothing, raised to the minimum for these data."""
    pixel = shear.pixel_arcmin
    min_pixels = coverage.min_smoothing_pixels
    if requested_arcmin is None:
        default = shear.smoothing_arcmin if isinstance(shear, CatalogueShear) else 1.0
        requested_arcmin = max(min(default, max(shear.mask.shape) * pixel / 8), pixel)
        min_pixels *= _DEFAULT_MARGIN
    if min_pixels < _NEGLIGIBLE_PIXELS:
        if requested_arcmin == 0 or not isinstance(shear, CatalogueShear):
            return requested_arcmin
        min_pixels = max(min_pixels, math.sqrt(BINNING_VARIANCE))
    min_arcmin = min_pixels * pixel
    return requested_arcmin if requested_arcmin >= min_arcmin else round_up(min_arcmin)


def compute_kernel_width(shear: ShearMap, smoothing_arcmin: float) -> float:
    """Return the width of the Gaussian to apply, in pixels, net of the blur of binning galaxies."""
    width = smoothing_arcmin / shear.pixel_arcmin
    if not isinstance(shear, CatalogueShear):
        return width
    variance = max(width**2 - BINNING_VARIANCE, 0)
    if variance == 0 or variance > 0.9:
        return math.sqrt(variance)
    # Sampled at integer offsets, a narrow Gaussian has a variance below width^2.
    widths, offsets = np.linspace(0.2, 1, 81), np.arange(-5, 6)
    taps = np.exp(-0.5 * (offsets / widths[:, None]) ** 2)
    return float(np.interp(variance, taps @ offsets**2 / taps.sum(axis=1), widths))


def downsample_shear(shear: ShearMap, block_size: int) -> ShearMap:
    """Return the inverse-variance mean of each block of `block_size` x `block_size` pixels."""
    precision = shear.mask / np.where(shear.mask, shear.sigma.astype(float), 1) ** 2
    total = _sum_blocks(precision, block_size)
    mask = total > 0
    total[~mask] = 1
    parts = _sum_blocks(precision * shear.gamma, block_size) / total, total**-0.5, mask
    if not isinstance(shear, CatalogueShear):
        return ShearMap(*parts, block_size * shear.pixel_arcmin)
    return CatalogueShear(
        *parts,
        block_size * shear.pixel_arcmin,
        counts=_sum_blocks(shear.counts, block_size),
        core=np.ones(mask.shape, bool),
        is_reduced=shear.is_reduced,
        smoothing_arcmin=shear.smoothing_arcmin,
    )


def upsample_map(maps: NoisyMap, block_size: int, shape: tuple[int, ...]) -> NoisyMap:
    """Interpolate the map of `downsample_shear` back to the fine grid, by splines."""
    from scipy.ndimage import zoom  # SciPy is slow to import

    def upsample(image: np.ndarray, order: int) -> np.ndarray:
        fine = zoom(image, block_size, order=order, mode="nearest", grid_mode=True)
        return fine[: shape[0], : shape[1]].copy()

    e, b = upsample(maps.e, 3), None if maps.b is None else upsample(maps.b, 3)
    return replace(maps, e=e, b=b, std=upsample(maps.std, 1), std_b=upsample(maps.std_b, 1))


def _sum_blocks(image: np.ndarray, block_size: int) -> np.ndarray:
    for axis, side in enumerate(image.shape):
        image = np.add.reduceat(image, np.arange(0, side, block_size), axis)
    return image


def compute_border(
    shear: ShearMap, smoothing_pixels: float
) -> tuple[list[tuple[int, int]], tuple[slice, ...]]:
    """Return the widths of a border that gives a fast FFT size, and the slices inside it."""
    widths, interior = [], []
    for n in shear.mask.shape:
        extra = find_fast_size(n + max(choose_border_pixels(n), int(8 * smoothing_pixels + 4))) - n
        widths.append((extra // 2, extra - extra // 2))
        interior.append(slice(extra // 2, extra // 2 + n))
    return widths, tuple(interior)
