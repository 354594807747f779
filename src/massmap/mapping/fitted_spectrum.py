"""The fit of a smooth convergence spectrum to the shear itself."""

import numpy as np
from scipy.optimize import minimize

from massmap.core.depth import compute_field_eta
from massmap.core.fourier import compute_band_powers
from massmap.core.harmonics import Harmonics
from massmap.core.maps import ShearMap
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.methods.kaiser_squires import kaiser_squires

# Broad priors on ln C at ell = 1000 and on the slope, which span Stage-III and Stage-IV surveys.
# They dominate the fit only where the data are uninformative.
_PRIOR_MEAN = np.array([np.log(1e-10), 1.2])
_PRIOR_WIDTH = np.array([2.0, 0.3])
_TURNOVER_ELL = 50
_BAND_COUNT = 40
_MODEL_ERROR = 0.2  # the fractional deviation of a real spectrum from a power law


def fit_spectrum(shear: ShearMap) -> Spectrum:
    """Fit a power law, flat below ell = 50, to the E-mode power of the weighted shear.

    The likelihood is Whittle's, with the noise power known from sigma. No band's error is taken
    below that of the power law itself, or the many small-scale modes of deep data would set its
    slope.
    """
    footprint = shear.footprint
    weight = footprint.compute_relative_weight(compute_field_eta(footprint))
    weighted = weight * shear.gamma / np.sqrt(np.mean(weight**2))
    e_mode = kaiser_squires(ShearMap.on(footprint, weighted)).e
    ell, power, modes = compute_band_powers(e_mode, footprint.pixel_arcmin, _BAND_COUNT)
    noise = np.average(footprint.sigma**2, weights=weight**2)
    noise *= (footprint.pixel_arcmin * RADIANS_PER_ARCMIN) ** 2
    return _fit_power_law(ell, power, modes * footprint.mask.mean(), noise)


def fit_spherical_spectrum(shear: SphericalShear) -> Spectrum:
    """Fit the power law of `fit_spectrum` to HEALPix shear, weighting pixels by their depth."""
    precision = shear.precision
    weight = np.minimum(precision / np.median(precision[shear.mask]), 1)
    harmonics = Harmonics(shear.nside, 2 * shear.nside, shear.mask)
    e_modes = harmonics.analyse_shear(weight * shear.gamma)[0]
    ell, power, modes = harmonics.compute_band_powers(e_modes, _BAND_COUNT)
    noise = np.average(shear.sigma.astype(float) ** 2, weights=weight**2) * harmonics.pixel_area
    mode_counts = modes / 2 * shear.mask.mean()
    return _fit_power_law(ell, power / np.mean(weight**2, dtype=float), mode_counts, noise)


def _fit_power_law(ell: np.ndarray, power: np.ndarray, modes: np.ndarray, noise: float) -> Spectrum:
    """Return the most probable power law for band powers that average `modes` complex modes."""

    def compute_cost(theta: np.ndarray, mode_counts: np.ndarray) -> float:
        expected = _evaluate_power_law(ell, theta) + noise
        prior = (((theta - _PRIOR_MEAN) / _PRIOR_WIDTH) ** 2).sum() / 2
        return mode_counts @ (power / expected + np.log(expected / noise)) + prior

    initial = minimize(compute_cost, _PRIOR_MEAN, (modes,), method="Nelder-Mead").x
    signal_fraction = 1 / (1 + noise / _evaluate_power_law(ell, initial))
    effective_modes = 1 / (1 / modes + (_MODEL_ERROR * signal_fraction) ** 2)
    best = minimize(compute_cost, initial, (effective_modes,), method="Nelder-Mead").x
    table = np.geomspace(1, 1e6, 120)
    return Spectrum(table, _evaluate_power_law(table, best))


def _evaluate_power_law(ell: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Return C_ell for theta = (ln C_1000, slope). It never rises, as `Spectrum` requires."""
    return np.exp(theta[0]) * (np.hypot(ell, _TURNOVER_ELL) / 1000) ** -max(theta[1], 0)
