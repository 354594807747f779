"""Shear on the HEALPix sphere."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import require_valid_sigma, validate_mask
from massmap.core.healpix import compute_pixel_arcmin, infer_nside, require_nside
from massmap.core.maps import Cards
from massmap.utils.arrays import exclude_from_mask, split_masked
from massmap.utils.errors import InputError

Frame = Literal["west", "east", "healpix"]
# The signs that convert the two components of each convention to those of the west frame.
TO_WEST = {"west": (1, 1), "east": (1, -1), "healpix": (-1, 1)}
UNSEEN = -1.6375e30  # HEALPix's sentinel for a pixel without a value


class SphericalShear:
    """HEALPix maps of shear, noise and mask, in RING order. The inputs are copied, never modified.

    A pixel that is UNSEEN, or that a masked array hides, counts as not observed.

    Args:
        gamma: The first component plus 1j times the second, with 12 nside^2 values.
        sigma: The standard deviation of the noise of ONE component: a map, or a scalar.
        mask: True where observed. By default every pixel is.
        frame: The convention of the components. "healpix" is healpy's (Q, U), "west" is (-Q, U),
            and "east", which GLASS uses, is (-Q, -U).
        galactic: Whether the map is in Galactic coordinates, and not in RA and Dec.

    Attributes:
        gamma: The shear in the west frame, which is 0 where masked.
        sigma: The noise of one shear component in each pixel, which is 0 where masked.
        mask: True for each pixel that is observed.
        nside: The HEALPix resolution.
        is_galactic: Whether the map is in Galactic coordinates.
    """

    origin: Cards | None = None  # FITS cards that say which files it was read from, and how

    def __init__(
        self,
        gamma: ArrayLike,
        sigma: ArrayLike,
        mask: ArrayLike = True,
        *,
        frame: Frame,
        galactic: bool = False,
    ) -> None:
        gamma, gamma_masked = split_masked("gamma", gamma)
        sigma, sigma_masked = split_masked("sigma", sigma)
        nside = infer_nside(len(gamma)) if gamma.ndim == 1 else None
        if not nside or not np.iscomplexobj(gamma):
            raise InputError(
                f"gamma is {gamma.dtype} with shape {gamma.shape}; give g1 + 1j * g2 with "
                "12 nside^2 values, where nside is a power of two"
            )
        require_nside(nside)
        if frame not in TO_WEST:
            raise InputError(f"frame must be one of {', '.join(TO_WEST)}, got {frame!r}")
        for name, array in {"sigma": sigma, "mask": np.asarray(mask)}.items():
            if array.shape not in ((), gamma.shape):
                raise InputError(f"{name} must have gamma's shape {gamma.shape}, got {array.shape}")
        is_unseen = np.minimum(np.minimum(gamma.real, gamma.imag), sigma) < UNSEEN / 2
        self.mask = validate_mask(
            exclude_from_mask(mask) * ~(is_unseen | gamma_masked | sigma_masked)
        )
        self.nside = nside
        self.is_galactic = galactic
        self.sigma = np.where(self.mask, sigma, 0).astype(np.float32, copy=False)
        self.gamma = np.where(self.mask, gamma, 0).astype(np.complex64, copy=False)
        require_valid_sigma(self.sigma, self.mask)
        if not np.isfinite(self.gamma).all():
            raise InputError("gamma is NaN or infinite in observed pixels; mask those pixels")
        self.gamma.real *= TO_WEST[frame][0]
        self.gamma.imag *= TO_WEST[frame][1]

    @property
    def pixel_arcmin(self) -> float:
        """The side of a square that has the area of a pixel."""
        return compute_pixel_arcmin(self.nside)

    @property
    def precision(self) -> np.ndarray:
        """1 / sigma^2 where observed, and 0 where masked."""
        return np.divide(1, self.sigma**2, out=np.zeros_like(self.sigma), where=self.mask)

    def draw_noise(self, rng: np.random.Generator) -> np.ndarray:
        """Return one realisation of complex Gaussian shear noise."""
        noise = np.zeros_like(self.gamma)
        pairs = rng.standard_normal((np.count_nonzero(self.mask), 2), dtype=np.float32)
        noise[self.mask] = pairs.view(np.complex64)[:, 0] * self.sigma[self.mask]
        return noise
