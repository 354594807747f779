"""Signal-to-noise (S/N) maps: the filtered map over sqrt(filter^2 convolved with sigma^2).

sigma is the shear noise, whatever method made the map, and takes its largest observed value in
masked pixels. A denoised map is therefore far from unit variance.
"""

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.filters import compute_smoothed_std, smooth_gaussian
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.starlet import compute_starlet_std, starlet
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError

# A starlet band of some scale starts from the map under a Gaussian of a quarter of that scale. So
# a Gaussian filter counts as having the scale of this many standard deviations.
SCALE_PER_SIGMA = 4


def compute_gaussian_snr(
    kappa: ArrayLike, footprint: Footprint, smoothing_arcmin: float
) -> np.ndarray:
    """Return the S/N under a Gaussian of this standard deviation, shape (1, ny, nx)."""
    smoothing_arcmin = to_arcmin("smoothing_arcmin", smoothing_arcmin)
    if not 0 <= smoothing_arcmin <= max(footprint.shape) * footprint.pixel_arcmin:
        raise InputError(f"smoothing_arcmin must be 0 to the map's width, got {smoothing_arcmin:g}")
    sigma_pixels = smoothing_arcmin / footprint.pixel_arcmin
    smoothed = smooth_gaussian(validate_map(kappa, footprint), sigma_pixels)
    return (smoothed * _compute_inverse_gaussian_noise(footprint, sigma_pixels))[None]


def compute_starlet_snr(kappa: ArrayLike, footprint: Footprint, scales: int) -> np.ndarray:
    """Return the S/N of each starlet plane, shape (scales + 1, ny, nx)."""
    planes = starlet(validate_map(kappa, footprint), scales)
    planes *= _compute_inverse_starlet_noise(footprint, scales)
    return planes


def compute_band_scales(scales: int, pixel_arcmin: float) -> dict[str, float]:
    """Return each starlet plane's scale in arcminutes, by its name, such as "4'" or "coarse"."""
    *sizes, coarse = (2 ** (j + 1) * pixel_arcmin for j in range(scales + 1))
    return {f"{size:g}'": size for size in sizes} | {"coarse": coarse}


def validate_map(kappa: ArrayLike, footprint: Footprint) -> np.ndarray:
    """Return the map as contiguous float32; it must be finite, and of the footprint's shape."""
    image = np.ascontiguousarray(kappa, np.float32)
    if image.shape != footprint.shape:
        raise InputError(f"kappa has shape {image.shape}, but the mask has {footprint.shape}")
    if not np.isfinite(image).all():
        raise InputError("kappa has NaN or infinite pixels, which filters spread; set them to 0")
    return image


@cache_per_footprint
def _compute_inverse_gaussian_noise(footprint: Footprint, sigma_pixels: float) -> np.ndarray:
    return 1 / compute_smoothed_std(footprint.filled_variance, sigma_pixels)


@cache_per_footprint
def _compute_inverse_starlet_noise(footprint: Footprint, scales: int) -> np.ndarray:
    return 1 / compute_starlet_std(footprint.filled_variance, scales)
