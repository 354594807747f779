"""The check of the shear's measured noise against its stated sigma."""

import math
from dataclasses import dataclass

import numpy as np

from massmap.core.fourier import fft
from massmap.core.harmonics import Harmonics
from massmap.core.healpix import find_neighbours
from massmap.core.lensing import invert_shear_modes
from massmap.core.maps import ShearMap
from massmap.core.spherical_shear import SphericalShear
from massmap.utils.errors import InputError

_TOLERANCE = 0.1  # the fractional error in the noise that is always allowed
_NOISE_THRESHOLD_SIGMA = 5.0
_MIN_NOISE_FRACTION = 0.4  # of the variance; with less, lensing hides the noise or there is none
_MIN_SAMPLE_COUNT = 50
_LEAKAGE_SIGMA = 3.0  # standard errors that are added to the estimate of the signal
# Edges and aliasing leak lensing into B too. This bounds them on simulated grids of 12 x 12 pixels.
_GRID_LEAKAGE = 0.3
_MAX_SAMPLED_PIXELS = 500_000


@dataclass(frozen=True)
class NoiseEstimate:
    """The variance of the noise in one component of gamma / sigma, which is 1 if sigma is right.

    Attributes:
        lower, upper: Its bounds, which differ by the lensing that may have leaked into the B mode.
        total: The variance on the same scales, including lensing.
        sample_count: The number of independent values that were measured.
    """

    lower: float
    upper: float
    total: float
    sample_count: int


def require_consistent_noise(shear: ShearMap | SphericalShear, *, has_noise_map: bool) -> None:
    """Raise InputError if noise dominates the pixels and disagrees with sigma.

    Without a noise map, sigma was measured from the shapes and includes their lensing signal, so
    only a higher variance is an error.
    """
    if isinstance(shear, SphericalShear):
        noise = estimate_spherical_noise(shear)
    else:
        noise = _estimate_flat_noise(shear)
    if noise.sample_count < _MIN_SAMPLE_COUNT or noise.lower <= _MIN_NOISE_FRACTION * noise.total:
        return
    ratio = math.sqrt(noise.upper)
    allowed = max(_TOLERANCE, _NOISE_THRESHOLD_SIGMA / math.sqrt(noise.sample_count))
    is_too_noisy = math.log(noise.lower) / 2 > allowed
    if has_noise_map and (is_too_noisy or math.log(ratio) < -allowed):
        raise InputError(
            f"the shear's noise is {ratio:.3g} times what the noise map says; check --components "
            "and whether that map is a --variance or a --sigma, or give --counts to measure it"
        )
    if is_too_noisy:
        raise InputError(
            f"the pixels scatter {ratio:.2f} times more than independent galaxies would, as when "
            "galaxies are listed more than once; keep one row for each, with --cut if a column "
            "tells them apart"
        )


def _estimate_flat_noise(shear: ShearMap) -> NoiseEstimate:
    """Measure the noise from the B mode, and from the differences between adjacent pixels."""
    mask = shear.mask
    weight = mask / np.where(mask, shear.sigma, np.float32(1))
    whitened = shear.gamma * weight
    squared_steps, pair_count, weight_product = 0.0, 0, 0.0
    for first, second in (np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1]):
        is_pair = mask[first] & mask[second]
        step = (shear.gamma[first] - shear.gamma[second])[is_pair]
        step_sigma = np.hypot(shear.sigma[first][is_pair], shear.sigma[second][is_pair])
        squared_steps += np.sum(abs(step / step_sigma) ** 2, dtype=float) / 2
        pair_count += len(step)
        weight_product += np.sum(weight[first] * weight[second], dtype=float) / 2
    if not pair_count:
        return NoiseEstimate(0, 0, 0, 0)
    # The B mode and the steps between neighbours each hold all the noise and little lensing.
    # A wrong sign moves lensing into B, so B is measured with both signs of e2.
    b_variance = min(
        np.square(invert_shear_modes(fft(gamma)).complex.imag).sum() / mask.sum()
        for gamma in (whitened, whitened.conj())
    )
    total = float(np.mean(abs(whitened[mask]) ** 2, dtype=float)) / 2
    coherence = (1 - _GRID_LEAKAGE) * weight_product / np.sum(weight**2, dtype=float)
    upper = min(b_variance, squared_steps / pair_count)
    lower = min(upper, _subtract_leakage(b_variance, total, coherence, pair_count))
    return NoiseEstimate(lower, upper, total, pair_count)


def estimate_spherical_noise(shear: SphericalShear) -> NoiseEstimate:
    """Measure the noise from the B mode on small scales, where the mask leaks least lensing."""
    harmonics = Harmonics(shear.nside, 2 * shear.nside, shear.mask)
    weight = np.sqrt(shear.precision)
    e_modes, b_modes = harmonics.analyse_shear(shear.gamma * weight)
    _, (e_power,), (count,) = harmonics.compute_band_powers(e_modes, 1, shear.nside + 1)
    _, (b_power,), _ = harmonics.compute_band_powers(b_modes, 1, shear.nside + 1)
    sky_fraction = shear.mask.mean()
    e_variance, b_variance = np.array([e_power, b_power]) / (sky_fraction * harmonics.pixel_area)
    sample_count = max(int(count * sky_fraction / 2), 1)
    pixels = np.flatnonzero(shear.mask)
    pixels = pixels[:: 1 + len(pixels) // _MAX_SAMPLED_PIXELS]
    central, adjacent = weight[pixels].astype(float), weight[find_neighbours(shear.nside, pixels)]
    coherence = central @ adjacent.mean(axis=1) / (central @ central)
    pixel_variance = np.mean(abs(shear.gamma[pixels] * central) ** 2) / 2
    lower = _subtract_leakage(b_variance, pixel_variance, coherence, sample_count)
    return NoiseEstimate(lower, b_variance, (e_variance + b_variance) / 2, sample_count)


def _subtract_leakage(
    b_variance: float, total: float, coherence: float, sample_count: int
) -> float:
    """Return a lower bound on the noise in `b_variance`.

    `coherence` is the correlation of 1 / sigma between adjacent pixels, with 0 for masked ones.
    Multiplying by 1 / sigma splits the fraction 1 - coherence of the signal evenly between E and B.
    So b_variance = noise + (1 - coherence) signal, and total = noise + signal.
    """
    error = _LEAKAGE_SIGMA * b_variance / math.sqrt(sample_count)
    signal = (max(total - b_variance, 0) + error) / max(coherence, 1e-6)
    return b_variance - (1 - coherence) * signal
