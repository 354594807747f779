"""Spherical harmonic transforms of HEALPix maps, and the lensing operator on the sphere.

Shear is complex and in the west frame, as on a flat grid, so HEALPix's (Q, U) is (-e1, e2).
Coefficients are ordered as in healpy, and those of a shear are a pair: its E and B modes.
"""

import math
from functools import cached_property

import numpy as np
from ducc0 import misc, sht

from massmap.core.healpix import get_healpix_base
from massmap.utils.errors import require_count
from massmap.utils.threads import choose_thread_count

_NEGLIGIBLE_KERNEL = 3e-3  # a squared kernel is truncated below this fraction of its monopole


def compute_shear_factor(lmax: int) -> np.ndarray:
    """Return f_l, the ratio of the shear's E mode to the convergence; it is 0 below l = 2."""
    ell = np.arange(2, lmax + 1.0)
    return np.r_[0, 0, np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))]


def compute_inverse_shear_factor(lmax: int) -> np.ndarray:
    """Return 1 / f_l, with 0 for the monopole and the dipole, which produce no shear."""
    return np.r_[0, 0, 1 / compute_shear_factor(lmax)[2:]]


def compute_gaussian_beam(lmax: int, sigma_radians: float) -> np.ndarray:
    """Return the transfer function b_l of a Gaussian with this standard deviation."""
    ell = np.arange(lmax + 1)
    return np.exp(-ell * (ell + 1) * sigma_radians**2 / 2)


class Harmonics:
    """Transforms between maps of one nside and their coefficients, each in a single pass.

    Args:
        nside: The HEALPix resolution of the maps.
        lmax: The highest multipole; by default 3 nside - 1.
        within: If given, only the rings that hold one of these pixels are read or written.
    """

    def __init__(self, nside: int, lmax: int | None = None, within: np.ndarray | None = None):
        self.lmax = 3 * nside - 1 if lmax is None else lmax
        require_count("lmax", self.lmax, 2, 6 * nside)
        self._pixel_count = 12 * nside**2
        rings = get_healpix_base(nside).sht_info()
        if within is not None:
            is_used = np.logical_or.reduceat(within, rings["ringstart"].astype(int))
            rings = {name: values[is_used] for name, values in rings.items()}
        self._thread_count = choose_thread_count(self._pixel_count)
        self._options = rings | {"lmax": self.lmax, "nthreads": self._thread_count}

    @property
    def pixel_area(self) -> float:
        """The area of a pixel, in steradians."""
        return 4 * math.pi / self._pixel_count

    @cached_property
    def ell(self) -> np.ndarray:
        """The multipole of each coefficient."""
        multipoles = np.arange(self.lmax + 1, dtype=np.uint16)
        return np.concatenate([multipoles[m:] for m in range(self.lmax + 1)])

    def expand_to_coefficients(self, by_multipole: np.ndarray) -> np.ndarray:
        """Expand a function of l to one float32 factor for each coefficient."""
        return by_multipole.astype(np.float32)[self.ell]

    def analyse_shear(self, gamma: np.ndarray) -> np.ndarray:
        """Return the E and B coefficients of a shear: (2, coefficients)."""
        q_and_u = np.array([gamma.real, gamma.imag], np.float32)
        q_and_u *= np.array([[-self.pixel_area], [self.pixel_area]], np.float32)
        return sht.adjoint_synthesis(map=q_and_u, spin=2, **self._options)

    def analyse_scalar(self, image: np.ndarray) -> np.ndarray:
        """Return the coefficients of a real map."""
        weighted = np.multiply(image, self.pixel_area, dtype=np.float32)
        return sht.adjoint_synthesis(map=weighted[None], spin=0, **self._options)[0]

    def synthesise_shear(self, modes: np.ndarray) -> np.ndarray:
        """Return the shear that has these E and B coefficients."""
        pairs = np.zeros((self._pixel_count, 2), np.float32)
        sht.synthesis(alm=modes, map=pairs.T, spin=2, **self._options)
        pairs[:, 0] *= -1
        return pairs.view(np.complex64)[:, 0]

    def synthesise_scalar(self, modes: np.ndarray) -> np.ndarray:
        """Return the real map that has these coefficients."""
        image = np.zeros((1, self._pixel_count), np.float32)
        return sht.synthesis(alm=modes[None], map=image, spin=0, **self._options)[0]

    def synthesise_convergence(self, modes: np.ndarray) -> np.ndarray:
        """Return the map E + iB that has these E and B coefficients."""
        e, b = map(self.synthesise_scalar, modes)
        return e + 1j * b

    def evaluate_shear(self, e_modes: np.ndarray, angles: np.ndarray) -> np.ndarray:
        """Evaluate the shear of a pure E mode at (colatitude, longitude), accurate to 1e-3."""
        q, u = sht.synthesis_general(
            alm=e_modes[None],
            spin=2,
            lmax=self.lmax,
            loc=angles,
            epsilon=1e-3,
            mode="GRAD_ONLY",
            nthreads=self._thread_count,
        )
        return 1j * u - q

    def compute_band_powers(
        self, modes: np.ndarray, band_count: int, min_ell: int = 2
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the mean l, the mean C_l and the mode count in logarithmic bands."""
        squares = modes.real**2 + modes.imag**2
        sums = 2 * np.bincount(self.ell, squares) - squares[: self.lmax + 1]  # m < 0 mirrors m > 0
        ell = np.arange(min_ell, self.lmax + 1)
        rounded_log_ell = np.rint((band_count - 1) * np.log(ell) / np.log(self.lmax))
        band = np.unique(rounded_log_ell, return_inverse=True)[1]
        mode_count = np.bincount(band, 2 * ell + 1)
        mean_ell = np.bincount(band, ell * (2 * ell + 1)) / mode_count
        return mean_ell, np.bincount(band, sums[ell]) / mode_count, mode_count


def compute_filtered_std(variance: np.ndarray, gain: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the exact noise standard deviation of E, and of B, in a filtered shear map.

    It is the square root of the variance convolved with the squared filter kernel. That square
    reaches twice the filter's highest multipole.

    Args:
        variance: The noise variance of one shear component in each pixel.
        gain: The factor that takes each multipole of the shear to that of the map.
        within: True for the pixels that are observed, and for any others that are requested.
    """
    nside = math.isqrt(len(variance) // 12)
    lmax = len(gain) - 1
    squared = _compute_squared_kernel(gain)
    significant = np.flatnonzero(abs(squared) > _NEGLIGIBLE_KERNEL * squared[0])
    support_lmax = max(int(significant[-1]), 2)
    harmonics = Harmonics(nside, min(support_lmax, 2 * lmax), within)
    modes = harmonics.analyse_scalar(variance) * harmonics.expand_to_coefficients(squared)
    return np.sqrt((harmonics.synthesise_scalar(modes) * harmonics.pixel_area).clip(0))


def _compute_squared_kernel(gain: np.ndarray) -> np.ndarray:
    """Return the multipoles of K^2, where K(theta) is the response to one pixel of unit shear."""
    lmax = len(gain) - 1
    rings = 2 * lmax + 1
    normalisation = np.sqrt((2 * np.arange(2 * lmax + 1) + 1) / (4 * np.pi))
    zero = np.zeros(1, np.uint64)
    axisymmetric = {"theta": misc.GL_thetas(rings), "mval": zero, "mstart": zero}
    modes = np.array([gain * normalisation[: lmax + 1], 0 * gain], complex)
    kernel = sht.alm2leg(alm=modes, lmax=lmax, spin=2, **axisymmetric)[:1]
    weighted = kernel**2 * misc.GL_weights(rings, 1)[:, None]
    return sht.leg2alm(leg=weighted, lmax=2 * lmax, spin=0, **axisymmetric)[0].real / normalisation
