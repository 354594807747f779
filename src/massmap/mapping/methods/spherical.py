"""The two linear reconstructions, on the sphere itself."""

import numpy as np

from massmap.core.harmonics import Harmonics, compute_inverse_shear_factor, compute_shear_factor
from massmap.core.maps import MassMap
from massmap.core.spectrum import Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.methods.method import build_convergence_error

_TOLERANCE = 3e-4  # of the residual, which leaves an error of about 0.1% of the map's rms
_MAX_ITERATIONS = 2000


def spherical_kaiser_squires(shear: SphericalShear, lmax: int | None = None) -> MassMap:
    """Invert a HEALPix shear by Kaiser-Squires, with zeros in masked pixels and no smoothing.

    The shear is analysed in one pass, as by healpy with `iter=0`. The E and B modes are HEALPix
    maps in RING order.

    Args:
        shear: The observed shear, with its noise and mask.
        lmax: The highest multipole; by default 3 nside - 1.
    """
    harmonics = Harmonics(shear.nside, lmax)
    modes = harmonics.analyse_shear(shear.gamma)
    modes *= harmonics.expand_to_coefficients(compute_inverse_shear_factor(harmonics.lmax))
    return MassMap(*map(harmonics.synthesise_scalar, modes))


def spherical_wiener(shear: SphericalShear, spectrum: Spectrum, lmax: int | None = None) -> MassMap:
    """Return the most probable HEALPix map for a Gaussian convergence, with any mask and noise.

    Args:
        shear: The observed shear, with its noise and mask.
        spectrum: The prior power spectrum, of the E mode and equally of the B mode.
        lmax: The highest multipole; by default 3 nside - 1.
    """
    modes = solve_wiener_modes(shear, spectrum, Harmonics(shear.nside, lmax, shear.mask))
    return MassMap(*map(Harmonics(shear.nside, lmax).synthesise_scalar, modes))


def solve_wiener_modes(
    shear: SphericalShear, spectrum: Spectrum, harmonics: Harmonics
) -> np.ndarray:
    """Solve (1 / C + A* N^-1 A) kappa = A* N^-1 gamma for the E and B coefficients of kappa.

    Conjugate gradients work on coefficients that are scaled to make the matrix's diagonal about 1.
    """
    from scipy.sparse.linalg import LinearOperator, cg  # SciPy is slow to import

    power = spectrum(np.arange(harmonics.lmax + 1))
    lensing, precision = compute_shear_factor(harmonics.lmax), shear.precision
    median, maximum = np.quantile(precision[shear.mask], [0.5, 1])
    # Half the median precision suits the modes across the mask's edge, which converge slowest.
    variance = power / (1 + power * lensing**2 * median / 2 / harmonics.pixel_area)
    expand = harmonics.expand_to_coefficients
    prior_term = expand(variance / power)
    # A coefficient with m > 0 also represents -m, and so counts twice.
    sqrt_multiplicity = np.full(len(prior_term), np.sqrt(2), np.float32)
    sqrt_multiplicity[: harmonics.lmax + 1] = 1
    to_shear_modes = expand(np.sqrt(variance) * lensing) / sqrt_multiplicity
    from_shear_modes = to_shear_modes * sqrt_multiplicity**2 / np.float32(harmonics.pixel_area)

    def view_as_modes(vector: np.ndarray) -> np.ndarray:
        return vector.view(np.complex64).reshape(2, -1)

    def compute_weighted_modes(gamma: np.ndarray) -> np.ndarray:
        return from_shear_modes * harmonics.analyse_shear(precision * gamma)

    def apply_matrix(vector: np.ndarray) -> np.ndarray:
        modes = view_as_modes(vector)
        gamma = harmonics.synthesise_shear(to_shear_modes * modes)
        return (prior_term * modes + compute_weighted_modes(gamma)).view(np.float32).ravel()

    data = compute_weighted_modes(shear.gamma).view(np.float32).ravel()
    matrix = LinearOperator((len(data), len(data)), apply_matrix, dtype=np.float32)
    # A deep sub-field dominates the residual, so the tolerance must then be lower.
    tolerance = _TOLERANCE * np.clip(10 * median / maximum, 0.01, 1)
    solution, failure = cg(matrix, data, rtol=tolerance, maxiter=_MAX_ITERATIONS)
    if failure:
        raise build_convergence_error(_MAX_ITERATIONS)
    return view_as_modes(solution) * expand(np.sqrt(variance)) / sqrt_multiplicity
