"""The flat-sky lensing operator, A kappa = IFFT(P FFT kappa), on a periodic grid.

P = (kx + i ky)^2 / |k|^2, with P(0) = 0. The adjoint, A*, is the Kaiser-Squires inversion.
Kernels compute P on the fly, which is faster than reading a table.
"""

from functools import lru_cache

import numpy as np

from massmap.core.fourier import fft, ifft, irfft, rfft, view_pairs
from massmap.core.maps import MassMap
from massmap.utils.jit import kernel, row_kernel


def compute_shear(kappa: np.ndarray) -> np.ndarray:
    """Return the shear A kappa of a real convergence map, as complex64."""
    gamma = np.empty(kappa.shape, np.complex64)
    half = rfft(np.ascontiguousarray(kappa, np.float32))
    _compute_shear_modes(view_pairs(gamma), view_pairs(half), None, *_get_frequencies(kappa.shape))
    return ifft(gamma, gamma)


def invert_shear_modes(modes: np.ndarray) -> MassMap:
    """Return the convergence A* gamma from the shear's Fourier transform, overwriting `modes`."""
    _multiply_conjugate_phase(view_pairs(modes), *_get_frequencies(modes.shape))
    ifft(modes, modes)
    return MassMap(modes.real, modes.imag)


class ShearFit:
    """The operations that iterative methods repeat while they fit a model to one shear map.

    The model is the sum of a real map (see `set_map`) and a complex map g, given as FFT(A g).
    Since |P| = 1, a Fourier filter acts on those modes as it would on g, which saves transforms.
    Each method returns a buffer that its next call overwrites.
    """

    def __init__(self, gamma: np.ndarray):
        self._gamma = gamma
        self._k = _get_frequencies(gamma.shape)
        self._map_modes: np.ndarray | None = None
        self._work = np.empty_like(gamma)
        self._half = np.empty((len(gamma), gamma.shape[1] // 2 + 1), np.complex64)
        self._image = np.empty(gamma.shape, np.float32)

    def set_map(self, kappa: np.ndarray) -> None:
        """Make this float32 map the real part of the model, until the next call."""
        self._map_modes = rfft(kappa, self._map_modes)

    def compute_residual(self, weight: np.ndarray, g: np.ndarray | None = None) -> np.ndarray:
        """Return the Fourier transform of the weighted residual, FFT(weight (gamma - A model))."""
        work = self._work
        if self._map_modes is not None:
            addend = None if g is None else view_pairs(g)
            _compute_shear_modes(view_pairs(work), view_pairs(self._map_modes), addend, *self._k)
            g = work
        assert g is not None
        _weight_residual(view_pairs(ifft(g, work)), view_pairs(self._gamma), weight)
        return fft(work, work)

    def compute_e_mode(self, modes: np.ndarray) -> np.ndarray:
        """Return the E-mode map, Re A* gamma, of the shear whose Fourier transform is `modes`."""
        _compute_e_modes(view_pairs(self._half), view_pairs(modes), *self._k)
        return irfft(self._half, modes.shape[1], self._image)


def add_and_filter(g: np.ndarray, step: np.ndarray, gain: np.ndarray) -> None:
    """Update g <- gain (g + step) in place, for a real gain with only the rows ky >= 0."""
    _add_and_filter(view_pairs(g), view_pairs(step), gain)


@lru_cache(maxsize=8)
def _get_frequencies(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    return tuple(np.fft.fftfreq(n).astype(np.float32) for n in shape)


@kernel
def _multiply_phase(re: float, im: float, kx: float, ky: float) -> tuple[np.floating, np.floating]:
    """Return P (re + i im). Negating ky gives the conjugate of P."""
    scale = np.float32(1) / (kx * kx + ky * ky + np.float32(1e-30))
    cos, sin = (kx * kx - ky * ky) * scale, kx * (ky + ky) * scale
    return cos * re - sin * im, cos * im + sin * re


@row_kernel
def _weight_residual(
    start: int, stop: int, model: np.ndarray, gamma: np.ndarray, weight: np.ndarray
) -> None:
    for y in range(start, stop):
        row, data, w = model[y], gamma[y], weight[y]
        for x in range(len(w)):
            row[2 * x] = w[x] * (data[2 * x] - row[2 * x])
            row[2 * x + 1] = w[x] * (data[2 * x + 1] - row[2 * x + 1])


@row_kernel
def _add_and_filter(
    start: int, stop: int, g: np.ndarray, step: np.ndarray, gain: np.ndarray
) -> None:
    for y in range(start, stop):
        row, change, f = g[y], step[y], gain[min(y, len(g) - y)]
        for x in range(len(f)):
            row[2 * x] = f[x] * (row[2 * x] + change[2 * x])
            row[2 * x + 1] = f[x] * (row[2 * x + 1] + change[2 * x + 1])


@row_kernel
def _multiply_conjugate_phase(
    start: int, stop: int, modes: np.ndarray, ky: np.ndarray, kx: np.ndarray
) -> None:
    for y in range(start, stop):
        row, k = modes[y], -ky[y]
        for x in range(len(kx)):
            row[2 * x], row[2 * x + 1] = _multiply_phase(row[2 * x], row[2 * x + 1], kx[x], k)


@row_kernel
def _compute_shear_modes(
    start: int,
    stop: int,
    out: np.ndarray,
    half: np.ndarray,
    addend: np.ndarray | None,
    ky: np.ndarray,
    kx: np.ndarray,
) -> None:
    """Multiply the spectrum of a real map by P, filling its missing half by Hermitian symmetry."""
    stored_count = half.shape[1] // 2
    missing_count, negative_kx = len(kx) - stored_count, kx[stored_count:]
    mirrored = np.empty(missing_count, np.uint64)  # one complex64 per element
    pairs = mirrored.view(np.float32)
    for y in range(start, stop):
        row, modes, k = out[y], half[y], ky[y]
        for x in range(stored_count):
            row[2 * x], row[2 * x + 1] = _multiply_phase(modes[2 * x], modes[2 * x + 1], kx[x], k)
        _reverse(mirrored, half[-y % len(ky)].view(np.uint64), missing_count)
        rest = row[2 * stored_count :]
        for x in range(missing_count):
            re, im = pairs[2 * x], -pairs[2 * x + 1]
            rest[2 * x], rest[2 * x + 1] = _multiply_phase(re, im, negative_kx[x], k)
        if addend is not None:
            other = addend[y]
            for x in range(len(row)):
                row[x] += other[x]


@row_kernel
def _compute_e_modes(
    start: int, stop: int, half: np.ndarray, modes: np.ndarray, ky: np.ndarray, kx: np.ndarray
) -> None:
    """Return the Hermitian part of conj(P) modes, which is the spectrum of the real part."""
    nx, stored_count = len(kx), half.shape[1] // 2
    mirrored_kx = kx[-np.arange(stored_count) % nx]  # not -kx at the Nyquist frequency
    mirrored = np.empty(stored_count, np.uint64)
    pairs, one_half = mirrored.view(np.float32), np.float32(0.5)
    for y in range(start, stop):
        row, direct, other = half[y], modes[y], modes[-y % len(ky)].view(np.uint64)
        k, mirrored_k = -ky[y], -ky[-y % len(ky)]
        mirrored[0] = other[0]
        _reverse(mirrored[1:], other, nx - 1)
        for x in range(stored_count):
            a, b = _multiply_phase(direct[2 * x], direct[2 * x + 1], kx[x], k)
            c, d = _multiply_phase(pairs[2 * x], pairs[2 * x + 1], mirrored_kx[x], mirrored_k)
            row[2 * x], row[2 * x + 1] = one_half * (a + c), one_half * (b - d)


@kernel
def _reverse(out: np.ndarray, row: np.ndarray, last: int) -> None:
    for x in range(len(out)):
        out[x] = row[np.uint64(last - x)]
