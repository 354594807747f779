"""A cosmological model: distances, growth and the matter power spectrum.

Radiation is neglected, since it changes these by at most a few parts in a thousand.
Lengths are in Mpc/h, and wavenumbers in h/Mpc. Symbols are those of the papers.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Self

import numpy as np
from scipy.special import hyp2f1

from massmap.utils.errors import InputError

HUBBLE_DISTANCE = 2997.92458  # Mpc/h
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)
_CMB_TEMPERATURE = 2.7255  # K
_LOG_K, _LOG_K_STEP = np.linspace(np.log(1e-5), np.log(1e7), 1400, retstep=True)
_K = np.exp(_LOG_K)
_HALOFIT_RADII = np.geomspace(1e-6, 100, 200)


@dataclass(frozen=True)
class Cosmology:
    """A flat wCDM cosmology with massless neutrinos.

    Attributes:
        omega_m: The density of all matter today, over the critical density.
        sigma_8: The linear rms today of the density contrast in spheres of radius 8 Mpc/h.
        h: The Hubble constant, in units of 100 km/s/Mpc.
        w0: The constant equation of state of dark energy.
        omega_b: The density of baryons today, over the critical density.
        n_s: The spectral index of the primordial fluctuations.
    """

    omega_m: float
    sigma_8: float
    h: float
    w0: float
    omega_b: float = 0.0473  # the defaults are those of cosmo-SLICS
    n_s: float = 0.969

    def __post_init__(self) -> None:
        has_valid_densities = 0 < self.omega_b < self.omega_m <= 1
        if not (has_valid_densities and self.sigma_8 > 0 and self.h > 0 and self.w0 < -1 / 3):
            raise InputError(
                f"{self} is unphysical; it needs 0 < omega_b < omega_m <= 1, w0 < -1/3, and "
                "sigma_8 and h above 0"
            )

    @classmethod
    def from_parameters(cls, values: Mapping[str, float]) -> Self:
        """Build a cosmology from a study's parameters, in which `omega_x` is named `Omega_x`."""
        known = {field.name.replace("omega_", "Omega_"): field for field in fields(cls)}
        for name in values:
            if name not in known:
                raise InputError(f"unknown cosmological parameter {name!r}; use {', '.join(known)}")
        for name, field in known.items():
            if field.default is MISSING and name not in values:
                raise InputError(f"the cosmological parameter {name} is missing; give its value")
        return cls(**{known[name].name: value for name, value in values.items()})


def _compute_omega_m(cosmology: Cosmology, z: np.ndarray) -> np.ndarray:
    """Return Omega_m(z), the matter fraction of the density at each redshift."""
    omega_m = cosmology.omega_m
    return omega_m / (omega_m + (1 - omega_m) * (1 + z) ** (3 * cosmology.w0))


def compute_comoving_distance(cosmology: Cosmology, z: np.ndarray) -> np.ndarray:
    """Return the comoving distance in Mpc/h, by Gaussian quadrature in ln(1 + z)."""
    half_range = np.log1p(z) / 2
    nodes = np.expm1(np.multiply.outer(half_range, 1 + _NODES))
    hubble = np.sqrt(cosmology.omega_m * (1 + nodes) ** 3 / _compute_omega_m(cosmology, nodes))
    return HUBBLE_DISTANCE * half_range * (((1 + nodes) / hubble) @ _NODE_WEIGHTS)


def compute_growth_factor(cosmology: Cosmology, z: np.ndarray) -> np.ndarray:
    """Return the linear growth D(z), with D(0) = 1, from its closed form for a constant w."""
    w = cosmology.w0

    def compute_growing_mode(z: np.ndarray) -> np.ndarray:
        dark_energy_over_matter = 1 / _compute_omega_m(cosmology, z) - 1
        orders = -1 / (3 * w), (w - 1) / (2 * w), 1 - 5 / (6 * w)
        return hyp2f1(*orders, -dark_energy_over_matter) / (1 + z)

    return compute_growing_mode(z) / compute_growing_mode(np.zeros(()))


class MatterPower:
    """The linear and nonlinear fluctuations of matter in one cosmology."""

    def __init__(self, cosmology: Cosmology):
        self._cosmology = cosmology
        # This is k^3 P / (2 pi^2) in linear theory today: the variance in each step of ln k.
        self._linear = _K ** (3 + cosmology.n_s) * _compute_eisenstein_hu(cosmology, _K) ** 2
        self._linear *= (cosmology.sigma_8 / self.sigma(np.array([8.0]))) ** 2
        self._gaussian_variance, self._scales = _compute_halofit_scales(self._linear)

    def sigma(self, radius: np.ndarray) -> np.ndarray:
        """Return the linear rms today of the density contrast in spheres of each radius."""
        x = np.outer(radius, _K).clip(1e-3, 1e4)  # the window is 1 and 0 beyond these
        window = 3 * (np.sin(x) - x * np.cos(x)) / (x * x * x)
        return np.sqrt(window**2 @ self._linear * _LOG_K_STEP)

    def halofit(self, k: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the nonlinear P(k) of Takahashi et al. 2012. `k` has one row for each redshift."""
        growth = compute_growth_factor(self._cosmology, z)[:, None]
        omega_m = _compute_omega_m(self._cosmology, z)[:, None]
        dark_energy = (1 - omega_m) * (1 + self._cosmology.w0)
        log_radius, n, curvature = (  # at the radius where the linear variance has grown to 1
            np.interp(2 * np.log(growth), -np.log(self._gaussian_variance), column)
            for column in self._scales
        )

        def polyval(*coefficients: float) -> np.ndarray:
            return np.polynomial.polynomial.polyval(n, coefficients)

        log_a = polyval(1.5222, 2.8553, 2.3706, 0.9903, 0.2250) - 0.6038 * curvature
        a = 10 ** (log_a + 0.1749 * dark_energy)
        b = 10 ** (polyval(-0.5642, 0.5864, 0.5716) - 1.5474 * curvature + 0.2279 * dark_energy)
        c = 10 ** (polyval(0.3698, 2.0404, 0.8161) + 0.5869 * curvature)
        gamma = polyval(0.1971, -0.0843) + 0.8460 * curvature
        alpha = abs(polyval(6.0835, 1.3373, -0.1959) - 5.5274 * curvature)
        beta = polyval(2.0379, -0.7354, 0.3157, 1.2490, 0.3980) - 0.1682 * curvature
        nu = 10 ** polyval(5.2105, 3.6902)
        f1, f2, f3 = omega_m**-0.0307, omega_m**-0.0585, omega_m**0.0743

        y = k * np.exp(log_radius)
        linear = growth**2 * np.exp(np.interp(np.log(k), _LOG_K, np.log(self._linear)))
        two_halo = linear * (1 + linear) ** beta / (1 + alpha * linear) * np.exp(-y / 4 - y**2 / 8)
        one_halo = a * y ** (3 * f1) / (1 + b * y**f2 + (c * f3 * y) ** (3 - gamma))
        return 2 * np.pi**2 / k**3 * (two_halo + one_halo / (1 + nu / y**2))


def _compute_halofit_scales(linear: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the variance in Gaussian windows, and their ln R, spectral index and curvature."""
    y_squared = np.outer(_HALOFIT_RADII, _K).clip(max=10) ** 2
    window = np.exp(-y_squared) * _LOG_K_STEP
    variance, first, second = ((window * y_squared**order) @ linear for order in range(3))
    slope = 2 * first / variance
    curvature = slope**2 + 4 * (first - second) / variance
    return variance, [np.log(_HALOFIT_RADII), slope - 3, curvature]


def _compute_eisenstein_hu(cosmology: Cosmology, k: np.ndarray) -> np.ndarray:
    """Return the transfer function of Eisenstein and Hu 1998 (equations 2 to 24), with BAO."""
    k = k * cosmology.h  # the paper's lengths are in Mpc
    matter = cosmology.omega_m * cosmology.h**2
    baryons = cosmology.omega_b * cosmology.h**2
    theta = _CMB_TEMPERATURE / 2.7
    f_baryon = baryons / matter
    f_cold = 1 - f_baryon

    z_equality = 2.5e4 * matter / theta**4
    k_equality = 0.0746 * matter / theta**2
    b1, b2 = 0.313 * matter**-0.419 * (1 + 0.607 * matter**0.674), 0.238 * matter**0.223
    z_drag = 1291 * matter**0.251 / (1 + 0.659 * matter**0.828) * (1 + b1 * baryons**b2)
    r_drag, r_equality = (31.5e3 * baryons / theta**4 / z for z in (1 + z_drag, z_equality))
    log_argument = (np.sqrt(1 + r_drag) + np.sqrt(r_drag + r_equality)) / (1 + np.sqrt(r_equality))
    sound_horizon = 2 / (3 * k_equality) * np.sqrt(6 / r_equality) * np.log(log_argument)
    q = k / (13.41 * k_equality)
    ks = k * sound_horizon

    def compute_pressureless(alpha: float, beta: float) -> np.ndarray:
        logarithm = np.log(np.e + 1.8 * beta * q)
        return logarithm / (logarithm + (14.2 / alpha + 386 / (1 + 69.9 * q**1.08)) * q**2)

    a1 = (46.9 * matter) ** 0.670 * (1 + (32.1 * matter) ** -0.532)
    a2 = (12.0 * matter) ** 0.424 * (1 + (45.0 * matter) ** -0.582)
    alpha_c = a1**-f_baryon * a2 ** -(f_baryon**3)
    b1, b2 = 0.944 / (1 + (458 * matter) ** -0.708), (0.395 * matter) ** -0.0266
    beta_c = 1 / (1 + b1 * (f_cold**b2 - 1))
    f = 1 / (1 + (ks / 5.4) ** 4)
    cold = f * compute_pressureless(1, beta_c) + (1 - f) * compute_pressureless(alpha_c, beta_c)

    y = z_equality / (1 + z_drag)
    root = np.sqrt(1 + y)
    suppression = y * (-6 * root + (2 + 3 * y) * np.log((root + 1) / (root - 1)))
    alpha_b = 2.07 * k_equality * sound_horizon * (1 + r_drag) ** -0.75 * suppression
    beta_b = 0.5 + f_baryon + (3 - 2 * f_baryon) * np.hypot(17.2 * matter, 1)
    k_silk = 1.6 * baryons**0.52 * matter**0.73 * (1 + (10.4 * matter) ** -0.95)
    damped = alpha_b / (1 + (beta_b / ks) ** 3) * np.exp(-((k / k_silk) ** 1.4))
    phase = ks / np.cbrt(1 + (8.41 * matter**0.435 / ks) ** 3)
    baryonic = (compute_pressureless(1, 1) / (1 + (ks / 5.2) ** 2) + damped) * np.sin(phase) / phase
    return f_baryon * baryonic + f_cold * cold
