"""Corrections for strong lenses: reduced shear, and leakage into the B mode."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from massmap.core.filters import smooth_gaussian
from massmap.core.fourier import fft
from massmap.core.lensing import invert_shear_modes
from massmap.core.maps import ShearMap

_KAPPA_NOISE = 0.05  # in the factor 1 - kappa; it adds a quarter of a percent to the variance
_MIN_NOISE_GAIN = 0.5  # near kappa = 1 the error of kappa dominates, so the noise does not vanish
_CRITICAL_KAPPA = 0.9  # a first solution that exceeds this has a critical curve
_CORE_KAPPA = 0.7  # the pixels above this are then solved again
_MAX_ITERATIONS = 100
_KAPPA_TOLERANCE = 1e-3
_MAX_SUBCRITICAL_ITERATIONS = 5
_SUBCRITICAL_TOLERANCE = 0.01  # on the next iteration's change in kappa
_RING_RADIUS_RATIO = 1.5  # wide rings absorb little of the noise

_Operator = Callable[[np.ndarray], np.ndarray]


def solve_flat_shear(
    reduced: ShearMap, area: np.ndarray, min_smoothing_pixels: float
) -> tuple[ShearMap, np.ndarray]:
    """Return the true shear, and the factor that it puts on the noise of each pixel.

    The kappa is that of KS, with no more smoothing than its noise needs. Inside a critical curve
    the mean shape e is 1 / g* instead of g, and the first solution saturates at kappa = 1. Such a
    core is then solved again, for e* gamma = 1 - kappa.

    Args:
        reduced: The mean shapes, inside a masked border.
        area: The `PixelCoverage.area` of the same grid.
        min_smoothing_pixels: The narrowest Gaussian that bridges the gaps between galaxies.
    """
    shapes, mask = reduced.gamma, area > 0
    pixel_noise = math.sqrt(np.sum((area * reduced.sigma) ** 2) / area.sum())
    noise_limit = pixel_noise / (2 * math.sqrt(math.pi) * _KAPPA_NOISE)
    smoothing = min(max(noise_limit, min_smoothing_pixels, 0.5), max(mask.shape) / 8)

    def compute_kappa(gamma: np.ndarray) -> np.ndarray:
        kappa = smooth_gaussian(invert_shear_modes(fft(area * gamma)).e, smoothing)
        return kappa - _estimate_zero_point(kappa, gamma, mask)

    def is_converged(kappa: np.ndarray, change: np.ndarray) -> bool:
        return change[mask].max() < _KAPPA_TOLERANCE

    solve = partial(_iterate_shear, shapes, compute_kappa, is_converged, _MAX_ITERATIONS)
    gamma, kappa = solve(shapes)
    if kappa[reduced.mask].max() > _CRITICAL_KAPPA:
        core = kappa > _CORE_KAPPA
        width = max(smoothing, math.sqrt(core.sum() / math.pi) / 5)
        # Where e is small it does not constrain the shear, which then follows its neighbourhood.
        weight = core * (1 - abs(shapes) ** 2).clip(0)
        gamma, kappa = solve(gamma, lambda g: weight * smooth_gaussian(area * g, width))
    return ShearMap.on(reduced.footprint, gamma), (1 - kappa).clip(_MIN_NOISE_GAIN)


def solve_subcritical_shear(
    shapes: np.ndarray, compute_kappa: _Operator
) -> tuple[np.ndarray, np.ndarray]:
    """Return (gamma, kappa) on pixels too wide to resolve a critical curve, as on the sphere."""
    return _iterate_shear(
        shapes,
        lambda gamma: compute_kappa(gamma).clip(-_CORE_KAPPA, _CORE_KAPPA),
        lambda kappa, change: change.max() * kappa.max() < _SUBCRITICAL_TOLERANCE,
        _MAX_SUBCRITICAL_ITERATIONS,
        shapes,
    )


def _iterate_shear(
    shapes: np.ndarray,
    compute_kappa: _Operator,
    is_converged: Callable[[np.ndarray, np.ndarray], bool],
    max_iterations: int,
    gamma: np.ndarray,
    compute_core_term: _Operator | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Iterate gamma = (1 - kappa) e from `gamma` (Seitz & Schneider 1995); return gamma, kappa."""
    previous = np.zeros((), np.float32)
    for _ in range(max_iterations):
        kappa = compute_kappa(gamma)
        update = (1 - kappa.clip(-1, 3)) * shapes
        if compute_core_term:
            update += compute_core_term(gamma)
        needs_damping = kappa.max() > _CORE_KAPPA
        gamma = (gamma + update) / 2 if needs_damping else update
        if is_converged(kappa, abs(kappa - previous)):
            break
        previous = kappa
    return gamma, kappa


def _estimate_zero_point(kappa: np.ndarray, gamma: np.ndarray, mask: np.ndarray) -> float:
    """Return the value of `kappa` that means no mass, if there is none far from its highest peak.

    Shapes cannot measure a uniform mass sheet, yet 1 - kappa depends on it, and a cluster's
    outskirts fill a small field. Where the tangential shear falls as r^-slope, the mean kappa
    within r is 2 gamma_t(r) / slope. That is applied to the nearer half of the field, with a slope
    between those of an isothermal lens and a point mass. On a wide field the result is the mean.
    """
    y, x = np.nonzero(mask)
    peak = kappa[y, x].argmax()
    offset = (x - x[peak]) + 1j * (y - y[peak])
    distance = abs(offset).clip(1)
    radius = np.median(distance)
    inner_mean = float(kappa[y, x][distance <= radius].mean())
    rings = (distance > radius / 2) & (distance <= radius), distance > radius
    if not all(ring.any() for ring in rings):
        return inner_mean
    tangential = -(gamma[y, x] * (offset.conj() / distance) ** 2).real
    near, far = (tangential[ring].mean() for ring in rings)
    near_radius, far_radius = (1 / np.mean(1 / distance[ring]) for ring in rings)
    slope = 2.0
    if near > 0 and far > 0:
        slope = np.clip(math.log(near / far) / math.log(far_radius / near_radius), 1, 2)
    return inner_mean - float(2 * far * (far_radius / radius) ** slope / slope)


def subtract_circular_lens(shear: ShearMap, kappa: np.ndarray, snr: np.ndarray) -> ShearMap:
    """Subtract the tangential shear of a circular lens, at the highest significant `kappa`.

    Such shear has no B mode, whatever its profile, until the edges of a field truncate it. So the
    residual has the same true B mode as the data, and much less leakage from the edges. The profile
    is linear in the logarithm of the radius between rings, and is fitted by least squares.
    """
    peak = np.argmax(np.where(snr > snr.max() / 2, kappa, -np.inf))
    centre_y, centre_x = divmod(int(peak), snr.shape[1])
    y, x = np.nonzero(shear.mask)
    offset = (x - centre_x) + 1j * (y - centre_y)
    radius = abs(offset).clip(1)
    phase = (offset / radius) ** 2
    weight = shear.footprint.weight[y, x]
    fraction, inner_ring = np.modf(np.log(radius) / np.log(_RING_RADIUS_RATIO))
    rings = inner_ring.astype(int) + np.arange(2)[:, None]
    basis = np.array([1 - fraction, fraction])
    normal_matrix = np.zeros((rings.max() + 1,) * 2)
    np.add.at(normal_matrix, (rings[:, None], rings), weight * basis[:, None] * basis)
    radial = (shear.gamma[y, x] * phase.conj()).real
    projections = np.bincount(rings.ravel(), (weight * basis * radial).ravel())
    profile = np.linalg.lstsq(normal_matrix, projections, rcond=None)[0]
    gamma = shear.gamma.copy()
    gamma[y, x] -= phase * (basis * profile[rings]).sum(axis=0)
    return ShearMap.on(shear.footprint, gamma)
