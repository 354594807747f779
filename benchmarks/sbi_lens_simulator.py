"""The lognormal maps of the sbi_lens benchmark (Lanzieri et al., arXiv:2407.10877).

A map is periodic, with 256 x 256 pixels over 10 degrees, in five source bins. This file uses
nothing of massmap's: it stands for a simulator that a user already has.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import pyccl
from scipy import fft
from scipy.ndimage import map_coordinates
from scipy.special import ndtr
from timing import DATA

SIDE, PIXEL_ARCMIN, BINS, NOISE = 256, 600 / 256, 5, 0.04774
_PIXEL = np.radians(PIXEL_ARCMIN / 60)
_Z = np.linspace(0.001, 4, 400)
_ELL = np.geomspace(30, 7000, 40)
_PAIRS = np.triu_indices(BINS)
# The ranges of Omega_m, sigma_8 and w0 in the table of shifts.
_SHIFT_LOW, _SHIFT_HIGH = np.array([0.1, 0.3, -2]), np.array([0.9, 1.3, -0.3])


@cache
def _compute_redshift_bins():
    """Five equal parts of the survey's n(z), each blurred by photometric errors."""
    nz = _Z**2 * np.exp(-((_Z / 0.11) ** 0.68))
    edges = np.interp(np.linspace(0, 1, BINS + 1), np.cumsum(nz) / nz.sum(), _Z)
    width = 0.05 * (1 + _Z)
    return [nz * (ndtr((b - _Z) / width) - ndtr((a - _Z) / width)) for a, b in pairwise(edges)]


def _compute_spectra(omega_m, sigma_8, w0, h, n_s, omega_b):
    """Limber's C_ell for each pair of bins, at `_ELL`."""
    pyccl.spline_params.A_SPLINE_MINLOG_PK, pyccl.spline_params.A_SPLINE_MIN_PK = 0.24, 0.26
    pyccl.spline_params.A_SPLINE_NA_PK, pyccl.spline_params.A_SPLINE_NLOG_PK = 16, 3
    cosmology = pyccl.Cosmology(
        Omega_c=omega_m - omega_b,
        Omega_b=omega_b,
        h=h,
        sigma8=sigma_8,
        n_s=n_s,
        w0=w0,
        transfer_function="eisenstein_hu",
    )
    is_lens = (_Z[0] < _Z) & (
        _Z < 3
    )  # halofit can fail at earlier times, which add next to nothing
    a, distances = 1 / (1 + _Z[is_lens]), cosmology.comoving_radial_distance(1 / (1 + _Z))
    chi, fractions = (
        distances[is_lens],
        np.array([nz / nz.sum() for nz in _compute_redshift_bins()]),
    )
    kernels = fractions @ (1 - chi / distances[:, None]).clip(0) * chi / a
    kernels *= 1.5 * omega_m * (h / 2997.92458) ** 2
    power = cosmology.get_nonlin_power()
    at_each_z = np.array([power((_ELL + 0.5) / r, one) for r, one in zip(chi, a, strict=True)])
    return (kernels[_PAIRS[0]] * kernels[_PAIRS[1]] * np.gradient(chi) / chi**2) @ at_each_z


class Simulator:
    """Noisy maps of one cosmology: Omega_m, sigma_8, w0, h, n_s and Omega_b."""

    def __init__(self, point):
        table = np.load(DATA / "sbi_lens/shifts.npy")[..., -1]
        index = 8 * (np.array(point[:3]) - _SHIFT_LOW) / (_SHIFT_HIGH - _SHIFT_LOW) - 0.5
        coordinates = [*(np.full(BINS, i) for i in index), np.arange(BINS)]
        self._shifts = map_coordinates(table, coordinates, order=1, mode="nearest")
        # Everything is even in kx and ky, so one quadrant and a cosine transform are enough.
        k = 2 * np.pi * fft.rfftfreq(SIDE, _PIXEL)
        log_ell = np.log(np.hypot(k[:, None], k).clip(1))
        gaussian = np.empty((len(k), len(k), BINS, BINS))
        for i, j, cl in zip(*_PAIRS, _compute_spectra(*point), strict=True):
            power = np.exp(np.interp(log_ell, np.log(_ELL), np.log(cl))) / _PIXEL**2
            power[0, 0] = 0
            correlation = fft.idctn(power, 1) / (self._shifts[i] * self._shifts[j])
            gaussian[..., i, j] = gaussian[..., j, i] = abs(fft.dctn(np.log1p(correlation), 1))
        gaussian[0, 0] = 0
        y, x = np.triu_indices(len(k))
        variances, axes = np.linalg.eigh(gaussian[y, x])
        gaussian[y, x] = gaussian[x, y] = axes * np.sqrt(variances.clip(0))[:, None] @ axes.mT
        rows = np.minimum(np.arange(SIDE), SIDE - np.arange(SIDE))
        self._root = np.ascontiguousarray(gaussian[rows].transpose(2, 3, 0, 1), np.float32)

    def __call__(self, seed):
        """One map of each bin: (bins, y, x)."""
        rng = np.random.default_rng(seed)
        white, noise = rng.standard_normal((2, BINS, SIDE, SIDE), np.float32)
        modes = fft.rfft2(white)
        g = fft.irfft2(sum(self._root[:, j] * modes[j] for j in range(BINS)))
        g -= g.var(axis=(1, 2), keepdims=True) / 2
        return self._shifts.astype(np.float32)[:, None, None] * (np.exp(g) - 1) + NOISE * noise
