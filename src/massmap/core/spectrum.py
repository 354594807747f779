"""The convergence power spectrum."""

import numpy as np
from numpy.typing import ArrayLike

from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

RADIANS_PER_ARCMIN = np.pi / 10800
# From ell = 10 to 1000, the convergence's C_ell falls about as 1 / ell, and ell^2 C_ell rises.
_RISING_SLOPE = 0.3
# There, its variance in a unit of ln(ell) stays below this, even for sources at the CMB's distance.
_MAX_VARIANCE = 3e-3
_REMEDY = "give C_ell in steradians, so divide ell (ell + 1) C_ell / 2 pi by ell (ell + 1) / 2 pi"


class Spectrum:
    """Convergence C_ell in steradians: interpolated log-log, and constant beyond its ends.

    Args:
        ell: Increasing multipoles. A row at ell = 0 is ignored, and so is a row at ell = 1 that
            has no power.
        cl: The power at each multipole, above zero. This is C_ell, not ell (ell + 1) C_ell / 2 pi.
    """

    def __init__(self, ell: ArrayLike, cl: ArrayLike):
        cl_unit = "sr" if str(getattr(cl, "unit", "")) else ""  # a steradian is often omitted
        ell = to_plain_array("ell", ell).astype(float)
        cl = to_plain_array("cl", cl, cl_unit).astype(float)
        if ell.ndim != 1 or ell.shape != cl.shape or np.count_nonzero(ell) < 2:
            raise InputError(
                f"ell has shape {ell.shape} and cl {cl.shape}; give two 1-D arrays of one "
                "length, at least 2"
            )
        if not (np.isfinite(ell).all() and ell[0] >= 0 and (np.diff(ell) > 0).all()):
            raise InputError("ell must be finite, not negative and increasing; sort the table")
        is_used = (ell > 1) | ((ell > 0) & (cl > 0))
        if not (is_used.any() and (np.isfinite(cl[is_used]) & (cl[is_used] > 0)).all()):
            raise InputError("cl must be finite and above zero; drop the rows where it is not")
        # Bytes are immutable, so every method can safely share one spectrum.
        self._ell, self._cl = ell[is_used].tobytes(), cl[is_used].tobytes()
        slope, variance = self._compute_slope_and_variance()
        if slope > _RISING_SLOPE and variance > _MAX_VARIANCE:
            raise InputError(f"the spectrum rises with ell, as no lensing C_ell does; {_REMEDY}")

    @property
    def ell(self) -> np.ndarray:
        """The multipoles of the table, read-only."""
        return np.frombuffer(self._ell)

    @property
    def cl(self) -> np.ndarray:
        """C_ell at each multipole of the table, in steradians and read-only."""
        return np.frombuffer(self._cl)

    def scaled(self, factor: float) -> Spectrum:
        """Return a new spectrum whose power is multiplied by this factor."""
        return Spectrum(self.ell, factor * self.cl)

    def require_weak(self) -> None:
        """Raise InputError if the convergence would have a standard deviation above 1."""
        _, variance = self._compute_slope_and_variance()
        if variance > 1:
            raise InputError(f"the spectrum gives kappa an rms of {variance**0.5:.2g}; {_REMEDY}")

    def _compute_slope_and_variance(self) -> tuple[float, float]:
        """Return the log-log slope up to about ell = 1000, and ell^2 C_ell / 2 pi there."""
        low = max(self.ell[0], 10)
        high = min(max(self.ell[-1], 2 * low), max(1000, 10 * low))
        ell = np.geomspace(low, high, 16)
        cl = self(ell)
        return np.polyfit(np.log(ell), np.log(cl), 1)[0], high**2 * cl[-1] / (2 * np.pi)

    def __call__(self, ell: ArrayLike) -> np.ndarray:
        """Return C_ell at any multipoles."""
        log_ell = np.log(np.maximum(to_plain_array("ell", ell), self.ell[0]))
        return np.exp(np.interp(log_ell, np.log(self.ell), np.log(self.cl)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spectrum) and (self._ell, self._cl) == (other._ell, other._cl)

    def __hash__(self) -> int:
        return hash((self._ell, self._cl))
