"""The Wiener filter for non-uniform noise, by preconditioned conjugate gradients.

The filtered shear is S x, where (S + N) x = gamma in the observed pixels. The prior S is diagonal
in Fourier space, and the noise N = sigma^2 in pixels. Unlike the equations for the map itself,
these do not get harder as a sub-field gets deeper, since S + N is never less than S.
"""

import numpy as np

from massmap.core.depth import is_uneven, measure_local_depth
from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.fourier import compute_quadrant_ell, fft, ifft, mirror_frequencies, view_pairs
from massmap.core.lensing import ShearFit, add_and_filter, invert_shear_modes
from massmap.core.maps import MassMap, ShearMap
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.mapping.methods.method import Method, build_convergence_error
from massmap.utils.errors import require_iterations
from massmap.utils.jit import kernel, row_kernel

_MAX_ITERATIONS = 5000
# A residual below this fraction of the data's norm is round-off in single precision. Reducing it
# further, as repeated calls on unchanged data would, ends in underflow.
_MIN_RESIDUAL = 1e-6
_ZONE_RATIO = 16  # of the variances that share one Fourier filter in the preconditioner
_MIN_NOISE = 1e-4  # of the signal's variance; less noise than that hardly changes a map
_SINGLE_PRECISION_RANGE = 1e4
_MAX_SINGLE_PRECISION_NOISE = 1e20
_TOLERANCE = 1e-5  # of the residual, which leaves an error under 0.1% of the map's rms


def compute_pixel_power(footprint: Footprint, spectrum: Spectrum) -> np.ndarray:
    """Return S = C_ell / pixel^2 for each mode with ky >= 0, with S(0) = 0."""
    ell = compute_quadrant_ell(footprint.shape, footprint.pixel_arcmin)
    power = spectrum(ell) / (footprint.pixel_arcmin * RADIANS_PER_ARCMIN) ** 2
    power[0, 0] = 0
    return mirror_frequencies(power, footprint.shape[1], 1)


class WienerSolver:
    """A Wiener filter for one footprint. Each solve starts from the previous solution."""

    def __init__(self, footprint: Footprint, spectrum: Spectrum):
        self._system = _build_system(footprint, spectrum)
        arrays = np.zeros((6, *footprint.shape), self._system.complex_type)
        self._x, self._residual, self._direction, self._work, self._scratch, self._gamma = arrays
        self._min_target = 0.0

    def solve_modes(self, gamma: np.ndarray, tolerance: float) -> np.ndarray:
        """Return FFT(A g) for the Wiener map g, once the residual has fallen by `tolerance`."""
        system = self._system
        residual, direction, work = self._residual, self._direction, self._work
        residual += (gamma - self._gamma) * system.observed
        self._gamma[:] = gamma
        system.precondition(residual, direction, self._scratch)
        norm_squared = _compute_dot(view_pairs(residual), view_pairs(direction))
        self._min_target = max(self._min_target, _MIN_RESIDUAL**2 * norm_squared)
        target = max(tolerance**2 * norm_squared, self._min_target)
        for _ in range(_MAX_ITERATIONS):
            if norm_squared <= target:
                modes = fft(self._x)
                _apply_gain(view_pairs(modes), system.power)
                return modes.astype(np.complex64, copy=False)
            system.apply(direction, work)
            step = norm_squared / _compute_dot(view_pairs(direction), view_pairs(work))
            _combine(view_pairs(self._x), 1.0, view_pairs(direction), step)
            _combine(view_pairs(residual), 1.0, view_pairs(work), -step)
            system.precondition(residual, work, self._scratch)
            previous = norm_squared
            norm_squared = _compute_dot(view_pairs(residual), view_pairs(work))
            _combine(view_pairs(direction), norm_squared / previous, view_pairs(work), 1.0)
        raise build_convergence_error(_MAX_ITERATIONS)


class _LinearSystem:
    """The matrix S + N, and an approximation to its inverse.

    The map is split into zones of similar depth. In each, the inverse is the Fourier filter for the
    zone's median noise, between two scalings that allow for the noise of each pixel.
    """

    def __init__(self, footprint: Footprint, spectrum: Spectrum):
        power = compute_pixel_power(footprint, spectrum)
        mask = footprint.mask
        min_power, median_power, max_power = np.quantile(power.ravel()[1:], (0, 0.5, 1))
        noise = np.maximum(footprint.sigma.astype(float) ** 2, _MIN_NOISE * power.mean())
        fits_single_precision = (
            max_power < _SINGLE_PRECISION_RANGE * noise[mask].min()
            and noise.max() < _MAX_SINGLE_PRECISION_NOISE
        )
        real = np.dtype(np.float32 if fits_single_precision else np.float64)
        self.complex_type = np.promote_types(real, np.complex64)
        self.power = power.astype(real)
        self._noise = noise.astype(real)
        self.observed = mask.astype(real)
        self._zones = []
        for zone in _find_zones(footprint, min_power, max_power):
            median_noise = np.median(noise[zone])
            scale = zone * np.sqrt((median_noise + median_power) / (noise + median_power))
            gain = 1 / (power + median_noise)
            # Within a zone, the mean is constrained by the long modes of the full map.
            gain[0, 0] = 1 / (max_power * (1 - zone.mean()) + median_noise)
            self._zones.append((scale.astype(real), gain.astype(real)))

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        """Set out = (S + N) x in the observed pixels."""
        _apply_gain(view_pairs(fft(x, out)), self.power)
        _combine_pixels(view_pairs(ifft(out, out)), self.observed, view_pairs(x), self._noise)

    def precondition(self, residual: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
        """Set `out` to approximately (S + N)^-1 residual."""
        out[:] = 0
        for scale, gain in self._zones:
            _scale_map(view_pairs(scratch), view_pairs(residual), scale)
            _apply_gain(view_pairs(fft(scratch, scratch)), gain)
            ifft(scratch, scratch)
            _combine_pixels(view_pairs(out), self.observed, view_pairs(scratch), scale)


@cache_per_footprint
def _build_system(footprint: Footprint, spectrum: Spectrum) -> _LinearSystem:
    return _LinearSystem(footprint, spectrum)


def _find_zones(footprint: Footprint, min_power: float, max_power: float) -> list[np.ndarray]:
    """Return masks of similar depth. Noise variance is clipped to the range of the modes' power."""
    if not is_uneven(footprint):
        return [footprint.mask]
    noise = measure_local_depth(footprint).eta.clip(min_power, max_power)
    level = np.floor(np.log(noise / noise[footprint.mask].min()) / np.log(_ZONE_RATIO))
    return [footprint.mask & (level == value) for value in np.unique(level[footprint.mask])]


@kernel
def _compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for y in range(len(a)):
        first, second = a[y], b[y]
        for x in range(len(first)):
            total += np.float64(first[x]) * second[x]
    return total


@row_kernel
def _combine(
    start: int, stop: int, out: np.ndarray, alpha: float, other: np.ndarray, beta: float
) -> None:
    """Update out <- alpha out + beta other."""
    a, b = out.dtype.type(alpha), out.dtype.type(beta)
    for y in range(start, stop):
        row, change = out[y], other[y]
        for x in range(len(row)):
            row[x] = a * row[x] + b * change[x]


@row_kernel
def _apply_gain(start: int, stop: int, modes: np.ndarray, gain: np.ndarray) -> None:
    """Update modes <- gain modes, for a real gain that holds only the rows with ky >= 0."""
    for y in range(start, stop):
        row, factor = modes[y], gain[min(y, len(modes) - y)]
        for x in range(len(factor)):
            row[2 * x] *= factor[x]
            row[2 * x + 1] *= factor[x]


@row_kernel
def _scale_map(
    start: int, stop: int, out: np.ndarray, image: np.ndarray, scale: np.ndarray
) -> None:
    """Set out = scale image."""
    for y in range(start, stop):
        row, source, factor = out[y], image[y], scale[y]
        for x in range(len(factor)):
            row[2 * x] = factor[x] * source[2 * x]
            row[2 * x + 1] = factor[x] * source[2 * x + 1]


@row_kernel
def _combine_pixels(
    start: int, stop: int, out: np.ndarray, alpha: np.ndarray, other: np.ndarray, beta: np.ndarray
) -> None:
    """Update out <- alpha out + beta other, with real per-pixel weights."""
    for y in range(start, stop):
        row, a, change, b = out[y], alpha[y], other[y], beta[y]
        for x in range(len(a)):
            row[2 * x] = a[x] * row[2 * x] + b[x] * change[2 * x]
            row[2 * x + 1] = a[x] * row[2 * x + 1] + b[x] * change[2 * x + 1]


def wiener(shear: ShearMap, spectrum: Spectrum, iterations: int | None = None) -> MassMap:
    """Return the most probable map for a Gaussian convergence with this spectrum.

    Args:
        shear: The observed shear, with its noise and mask.
        spectrum: The prior power spectrum, of the E mode and equally of the B mode.
        iterations: By default the filter is solved by conjugate gradients until it converges.
            A number gives that many steps of g <- F (g + A* W (gamma - A g)) from g = 0, as in
            Starck et al. (2021), where A turns convergence into shear, W weights each pixel by its
            noise and F is the Wiener gain. Those steps stall in the shallow parts of a map.
    """
    if iterations is None:
        solver = WienerSolver(shear.footprint, spectrum)
        return invert_shear_modes(solver.solve_modes(shear.gamma, _TOLERANCE))
    require_iterations(iterations)
    fit = ShearFit(shear.gamma)
    weight = shear.footprint.weight
    gain = compute_gain(shear.footprint, spectrum)
    g = np.zeros_like(shear.gamma)
    for _ in range(iterations):
        add_and_filter(g, fit.compute_residual(weight, g), gain)
    return invert_shear_modes(g)


@cache_per_footprint
def compute_gain(footprint: Footprint, spectrum: Spectrum) -> np.ndarray:
    """Return the gain F = S / (S + eta) of each mode with ky >= 0, for the pixel power S."""
    power = compute_pixel_power(footprint, spectrum)
    return (power / (power + footprint.eta)).astype(np.float32)


METHOD = Method("Wiener", wiener, stopping_rule="converged, by conjugate gradients")
