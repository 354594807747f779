"""The filters that give a slice's lognormal field and clustered halos the right total power."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import eval_hermitenorm

from massmap.core.fourier import compute_quadrant_ell, even_fft
from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.simulation.cosmology import HUBBLE_DISTANCE
from massmap.simulation.light_cone.halos import DENSITY_CAP
from massmap.simulation.light_cone.slices import ELL, Slice
from massmap.utils.jit import kernel

_SMOOTHING_MPC = 2.0  # Mpc/h, of the field that places halos
_COARSE_SMOOTHING_PIXELS = 1.5  # a smoother field needs only every second pixel
_MIN_COARSE_SIDE = 32  # pixels; on a smaller grid, coarse cells would leave too few modes
_MIN_DIFFUSE_POWER = 0.02  # the one-halo term can exceed halofit at extreme cosmologies
_HERMITE_TERMS = 6
_NORMAL_GRID = np.linspace(-9, 9, 361)
_HERMITE = eval_hermitenorm(np.arange(1, _HERMITE_TERMS + 1)[:, None], _NORMAL_GRID)


@dataclass(frozen=True, eq=False)
class FieldFilters:
    """Fourier filters for the modes with kx >= 0 and ky >= 0.

    Attributes:
        amplitude: Converts complex unit noise into the modes of the Gaussian field g.
        smoothing: Converts g into g_s / std(g_s), which places halos, with `smoothed_shape`.
        transfer: Converts exp(g) into the diffuse field; it is T exp(-var(g) / 2).
        smoothed_std: The standard deviation of g_s, which is g after smoothing.
        smoothed_shape: The (ny, nx) of the grid of g_s, which may be coarser than the map's.
    """

    amplitude: np.ndarray
    smoothing: np.ndarray
    transfer: np.ndarray
    smoothed_std: float
    smoothed_shape: tuple[int, int]


def solve_filters(slice_: Slice, shape: tuple[int, int], pixel_arcmin: float) -> FieldFilters:
    """Solve T^2 C_LL + 2 T C_Lh + C_hh = C - C_1halo on a grid with even sides.

    L is the lognormal field and h the clustered part of the halos. Powers are in pixel units.
    Single precision is enough, and takes half the time.
    """
    pixel_count = math.prod(shape)
    area = (pixel_arcmin * RADIANS_PER_ARCMIN) ** 2
    ell_index = compute_ell_index(shape, pixel_arcmin)
    ky, kx = (np.fft.rfftfreq(n).astype(np.float32) for n in shape)
    cell = _choose_cell(slice_.redshift, pixel_arcmin) if min(shape) >= _MIN_COARSE_SIDE else 1
    pixel_window = np.outer(np.sinc(ky), np.sinc(kx))
    # One window is for the pixel's average; one is as a halo lies anywhere in its chosen cell.
    halo_window = pixel_window * np.outer(np.sinc(cell * ky), np.sinc(cell * kx))

    def correlate(power: np.ndarray) -> np.ndarray:
        return even_fft(power) / pixel_count

    halos = slice_.halos
    profiles = halos.transform_profiles(ELL)
    diffuse = (slice_.power - halos.number @ profiles**2).clip(_MIN_DIFFUSE_POWER * slice_.power)
    target = interpolate_ell(diffuse / area, ell_index, pixel_window**2)
    target[0, 0] = 0
    gaussian = even_fft(np.log1p(correlate(target).clip(-0.9))).clip(0)
    gaussian[0, 0] = 0
    smoothing = np.outer(*(_build_window(k, slice_.distance, pixel_arcmin, cell) for k in (ky, kx)))
    c_gs, c_ss = gaussian * smoothing, gaussian * smoothing**2
    xi_gg, xi_gs, xi_ss = map(correlate, (gaussian, c_gs, c_ss))
    std = math.sqrt(xi_ss[0, 0])

    c_lh, c_hh = np.zeros_like(ell_index), np.zeros_like(ell_index)
    responses = _compute_hermite_responses(halos.bias * std)
    cross = _iterate_power_transforms(xi_gs / std, c_gs / std)
    auto = _iterate_power_transforms(xi_ss / std**2, c_ss / std**2)
    for m, response in enumerate(responses, 1):
        beta = interpolate_ell((halos.number * response) @ profiles, ell_index, halo_window)
        _add_term(c_lh, c_hh, beta, next(cross), next(auto), np.float32(1 / math.factorial(m)))
    c_ll = even_fft(np.expm1(xi_gg)).clip(1e-15)
    transfer = (np.sqrt((c_lh**2 + c_ll * (target - c_hh)).clip(0)) - c_lh).clip(0) / c_ll

    amplitude = np.sqrt(gaussian * pixel_count / 2)
    amplitude[:, [0, -1]] *= math.sqrt(2)  # a real transform drops half the noise of these columns
    return FieldFilters(
        amplitude=amplitude,
        smoothing=smoothing / (std * cell**2),
        transfer=transfer * math.exp(-xi_gg[0, 0] / 2),
        smoothed_std=std,
        smoothed_shape=(shape[0] // cell, shape[1] // cell),
    )


def compute_ell_index(shape: tuple[int, int], pixel_arcmin: float) -> np.ndarray:
    """Return the fractional index into `ELL` of each mode with kx >= 0 and ky >= 0."""
    ell = compute_quadrant_ell(shape, pixel_arcmin).astype(np.float32)
    first, second, last = ELL[[0, 1, -1]].tolist()
    return np.log(ell.clip(first, last) / first) / math.log(second / first)


def _choose_cell(redshift: float, pixel_arcmin: float) -> int:
    """Return the side, in pixels, of a cell of the field that places halos.

    A change of cell would move halos, so it follows an approximate distance that ignores cosmology.
    """
    distance = 1.1 * HUBBLE_DISTANCE * math.log1p(redshift)
    smoothing_pixels = _SMOOTHING_MPC / distance / (pixel_arcmin * RADIANS_PER_ARCMIN)
    return 2 if smoothing_pixels > _COARSE_SMOOTHING_PIXELS else 1


def _build_window(k: np.ndarray, distance: float, pixel_arcmin: float, cell: int) -> np.ndarray:
    """Return one axis of the Gaussian filter at k cycles/pixel, band-limited to coarse cells."""
    ell = 2 * np.pi * k / (pixel_arcmin * RADIANS_PER_ARCMIN)
    gaussian = np.exp(-0.5 * (ell * float(_SMOOTHING_MPC / distance)).clip(max=4.5) ** 2)
    is_resolved = (cell == 1) | (cell * np.arange(len(k)) < len(k) - 1)
    return gaussian * is_resolved


def _iterate_power_transforms(xi: np.ndarray, spectrum: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the Fourier transforms of xi, xi^2, xi^3 and so on; `spectrum` is the first."""
    yield spectrum
    xi = xi * (abs(xi) > 1e-5)  # powers of smaller values add nothing, and underflow slowly
    power = xi.copy()
    while True:
        power *= xi
        yield even_fft(power)


def _compute_hermite_responses(strength: np.ndarray) -> np.ndarray:
    """Return E[f He_m] / E[f] for f = exp(strength min(x, cap)), x ~ N(0, 1): (m, masses)."""
    x = _NORMAL_GRID[:, None]
    density = np.exp((x.clip(max=DENSITY_CAP) - DENSITY_CAP) * strength - x**2 / 2)
    return _HERMITE @ density / density.sum(axis=0)


@kernel
def interpolate_ell(table: np.ndarray, ell_index: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Interpolate a table at `ELL` to each mode's fractional index, and multiply by `window`."""
    values = np.empty_like(ell_index)
    for y in range(len(ell_index)):
        for x in range(ell_index.shape[1]):
            below = min(int(ell_index[y, x]), len(table) - 2)
            slope = table[below + 1] - table[below]
            values[y, x] = (table[below] + (ell_index[y, x] - below) * slope) * window[y, x]
    return values


@kernel
def _add_term(
    c_lh: np.ndarray,
    c_hh: np.ndarray,
    beta: np.ndarray,
    cross: np.ndarray,
    auto: np.ndarray,
    coefficient: np.float32,
) -> None:
    """Add one term of the Hermite series to the halos' cross spectrum and auto spectrum."""
    for y in range(len(beta)):
        for x in range(beta.shape[1]):
            c_lh[y, x] += coefficient * beta[y, x] * cross[y, x]
            c_hh[y, x] += coefficient * beta[y, x] ** 2 * auto[y, x]
