"""The aperture mass (Schneider 1996), with the filter of Schirmer et al. (2007)."""

import math

import numpy as np

from massmap.core.aperture import (
    DEFAULT_RADIUS_ARCMIN,
    compute_aperture_filter,
    convert_radius_to_pixels,
)
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.fourier import fft, find_fast_size, ifft
from massmap.core.maps import MassMap, ShearMap
from massmap.mapping.methods.method import Method

_MIN_WEIGHT = 1e-9  # an aperture with less total weight is empty, up to round-off


def aperture_mass(shear: ShearMap, radius_arcmin: float = DEFAULT_RADIUS_ARCMIN) -> MassMap:
    """Return the filtered means of the tangential and of the cross shear around each pixel.

    The first is pi R^2 sum(w Q gamma_t) / sum(w), over the pixels within the radius R, where
    w = 1 / sigma^2. The filter Q follows the shear of a halo, and its integral is 1. The result
    equals the convergence under a filter whose integral is 0, and needs no shear from beyond R.

    Args:
        shear: The observed shear. The edges of its grid do not wrap around.
        radius_arcmin: The radius R of the aperture, in arcminutes.
    """
    radius = convert_radius_to_pixels(radius_arcmin, shear.pixel_arcmin)
    kernel_modes, weight, normalisation = _build_kernel(shear.footprint, radius)
    summed = _convolve(weight * shear.gamma, kernel_modes) * normalisation
    return MassMap(summed.real, summed.imag)


def compute_aperture_std(
    footprint: Footprint, radius_arcmin: float, noise_gain: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return the exact standard deviation of `aperture_mass`, for noise of sigma * noise_gain."""
    radius = convert_radius_to_pixels(radius_arcmin, footprint.pixel_arcmin)
    kernel_modes, weight, normalisation = _build_kernel(footprint, radius)
    squared = fft((abs(ifft(kernel_modes)) ** 2).astype(complex))
    variance = _convolve((weight * footprint.sigma * noise_gain).astype(float) ** 2, squared).real
    return (np.sqrt(variance.clip(0)) * normalisation).astype(np.float32)


@cache_per_footprint
def _build_kernel(footprint: Footprint, radius: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel's modes, each pixel's weight, and pi R^2 / sum(w) around each pixel."""
    half_width = math.ceil(radius)
    sides = [find_fast_size(max(n, half_width + 1) + half_width) for n in footprint.shape]
    y, x = np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in sides), indexing="ij")
    distance = np.hypot(x, y)
    to_tangential = -(((x - 1j * y) / distance.clip(1)) ** 2)
    kernel = compute_aperture_filter(distance / radius) / radius**2 * to_tangential
    weight = footprint.precision / footprint.precision.max()
    inside = distance < radius
    total = _convolve(weight.astype(float), fft(inside.astype(complex))).real
    has_data = total > _MIN_WEIGHT
    normalisation = has_data * np.count_nonzero(inside) / total.clip(_MIN_WEIGHT)
    return fft(kernel.astype(np.complex64)), weight, normalisation.astype(np.float32)


def _convolve(image: np.ndarray, kernel_modes: np.ndarray) -> np.ndarray:
    """Convolve an image, zero-padded to the kernel's grid, and crop it to its original shape."""
    ny, nx = image.shape
    padded = np.zeros_like(kernel_modes)
    padded[:ny, :nx] = image
    return ifft(fft(padded, padded) * kernel_modes)[:ny, :nx]


METHOD = Method("Aperture mass", aperture_mass, is_filtered=True)
