"""The filter of the aperture mass, which serves both gridded shear and single galaxies."""

import numpy as np

from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError

DEFAULT_RADIUS_ARCMIN = 10.0
_X_CORE = 0.15  # the fraction of the radius within which the filter is flat
_MIN_RADIUS_PIXELS = 2
_MAX_RADIUS_PIXELS = 200
_INTEGRATION_STEPS = 10_000


def compute_aperture_filter(x: np.ndarray) -> np.ndarray:
    """Return the filter Q(x) of Schirmer et al. (2007), with x = distance / aperture radius.

    Q is 0 from x = 1 outward, and its integral over the unit disc is 1.
    """
    steps = (np.arange(_INTEGRATION_STEPS) + 0.5) / _INTEGRATION_STEPS
    return _compute_profile(x) * (x < 1) / np.mean(2 * np.pi * steps * _compute_profile(steps))


def _compute_profile(x: np.ndarray) -> np.ndarray:
    x = np.clip(x, 1e-9, 1)
    return np.tanh(x / _X_CORE) / (x / _X_CORE) / (1 + np.exp(6 - 150 * x) + np.exp(-47 + 50 * x))


def convert_radius_to_pixels(radius_arcmin: float, pixel_arcmin: float) -> float:
    """Convert an aperture radius to pixels; raise InputError if it is out of range."""
    radius_arcmin = to_arcmin("the aperture's radius", radius_arcmin)
    if not _MIN_RADIUS_PIXELS <= radius_arcmin / pixel_arcmin <= _MAX_RADIUS_PIXELS:
        raise InputError(
            f"the aperture's radius must be {_MIN_RADIUS_PIXELS} to {_MAX_RADIUS_PIXELS} pixels of "
            f"{pixel_arcmin:g}', got {radius_arcmin:g}'"
        )
    return radius_arcmin / pixel_arcmin


def choose_default_radius(smoothing_arcmin: float, pixel_arcmin: float) -> float:
    """Return the default radius, in arcmin, for data with this Kaiser-Squires smoothing."""
    return round(DEFAULT_RADIUS_ARCMIN * max(smoothing_arcmin, pixel_arcmin / 2), 6)
