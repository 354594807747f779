"""Shear maps, convergence maps, and the merging of source bins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.utils.arrays import exclude_from_mask, split_masked
from massmap.utils.display import RENDERERS
from massmap.utils.errors import InputError

Cards = dict[str, tuple[object, str]]  # the value and the comment of each FITS keyword


class ShearMap:
    """Gridded shear with its noise and mask. The inputs are copied, never modified.

    A pixel that a masked array hides, in any of the inputs, counts as not observed.

    Args:
        gamma: gamma_1 + i gamma_2, [y, x]. +gamma_1 stretches along x and +gamma_2 along x = y.
            Values in masked pixels are ignored, and may be NaN.
        sigma: Noise standard deviation of ONE component: an array, or a scalar.
        mask: True where observed.
        pixel_arcmin: Side of a pixel, in arcminutes or as an astropy Quantity.
    """

    gamma: np.ndarray
    footprint: Footprint
    origin: Cards | None = None  # FITS cards that say which files it was read from, and how

    def __init__(self, gamma: ArrayLike, sigma: ArrayLike, mask: ArrayLike, pixel_arcmin: float):
        self._set_shear(gamma, Footprint.from_arrays(sigma, mask, pixel_arcmin))

    @classmethod
    def on(cls, footprint: Footprint, gamma: ArrayLike) -> ShearMap:
        """Build a map on an existing footprint, whose cached results it then shares."""
        shear = cls.__new__(cls)
        shear._set_shear(gamma, footprint)
        return shear

    def _set_shear(self, gamma: ArrayLike, footprint: Footprint) -> None:
        gamma, is_masked = split_masked("gamma", gamma)
        if np.shape(gamma) != footprint.shape:
            raise InputError(
                f"gamma has shape {np.shape(gamma)} and the mask {footprint.shape}; "
                "give gamma_1 + 1j * gamma_2 on the mask's grid"
            )
        if not np.iscomplexobj(gamma):
            raise InputError("gamma is real; give both components, as gamma_1 + 1j * gamma_2")
        if is_masked.any():
            mask = exclude_from_mask(footprint.mask, is_masked)
            footprint = Footprint.from_arrays(
                footprint.sigma, mask, footprint.pixel_arcmin, footprint.counted
            )
        self.gamma = np.where(footprint.mask, gamma, 0).astype(np.complex64, order="C", copy=False)
        self.footprint = footprint
        if not np.isfinite(self.gamma.view(np.float32)).all():
            raise InputError("gamma is NaN or infinite in observed pixels; mask those pixels")

    def padded(self, widths: Sequence[tuple[int, int]]) -> ShearMap:
        """Return a copy inside a masked border, with (before, after) widths along y and x."""
        arrays = self.gamma, self.sigma, self.mask, self.footprint.counted
        gamma, sigma, mask, counted = (np.pad(array, widths) for array in arrays)
        return ShearMap.on(Footprint.from_arrays(sigma, mask, self.pixel_arcmin, counted), gamma)

    @property
    def sigma(self) -> np.ndarray:
        """Noise standard deviation of one component; 0 where masked."""
        return self.footprint.sigma

    @property
    def mask(self) -> np.ndarray:
        """True where observed."""
        return self.footprint.mask

    @property
    def pixel_arcmin(self) -> float:
        """The side of a pixel, in arcminutes."""
        return self.footprint.pixel_arcmin


def choose_border_pixels(side: int) -> int:
    """Return the masked border, in pixels, that separates opposite edges of data this wide."""
    return min(side // 4, 128)


@dataclass(frozen=True, eq=False)
class MassMap:
    """A convergence map. Shear cannot measure its mean.

    Attributes:
        e: The E mode, [y, x]: the mass.
        b: The B mode, which lensing does not make: noise, leakage and systematics. None where the
            method gives none.
    """

    e: np.ndarray
    b: np.ndarray | None

    @property
    def complex(self) -> np.ndarray:
        """Both modes as one complex map, E + iB. A missing B mode counts as 0."""
        return self.e + 1j * (0 if self.b is None else self.b)

    def _repr_png_(self) -> bytes:
        return RENDERERS["png"](self)


# A selection of source bins, indexed from 0. The empty tuple selects all of them.
SourceBins = tuple[int, ...]
ALL: SourceBins = ()


def merge_shears(shears: Sequence[ShearMap], bins: SourceBins) -> ShearMap:
    """Return the inverse-variance weighted mean of the shears in `bins`, pixel by pixel."""
    selected = [shears[b] for b in bins] or shears
    if len(selected) == 1:
        return selected[0]
    footprint, weights = _merge_footprints(*(shear.footprint for shear in selected))
    return ShearMap.on(footprint, sum(w * s.gamma for w, s in zip(weights, selected, strict=True)))


def merge_convergences(
    kappa: np.ndarray, footprints: Sequence[Footprint], bins: SourceBins
) -> np.ndarray:
    """Return the convergence that `merge_shears` measures on average, from that of each bin."""
    selected = list(bins or range(len(kappa)))
    if len(selected) == 1:
        return kappa[selected[0]]
    precisions = np.array([footprints[b].precision.mean() for b in selected])
    return np.average(kappa[selected], 0, precisions)


def merge_masks(footprints: Sequence[Footprint]) -> np.ndarray:
    """Return True for the pixels that any of the footprints observes."""
    return np.any([footprint.mask for footprint in footprints], axis=0)


def merge_counted_masks(footprints: Sequence[Footprint]) -> np.ndarray:
    """Return True for the pixels that count in any of the footprints."""
    return np.any([footprint.counted for footprint in footprints], axis=0)


@cache_per_footprint
def _merge_footprints(first: Footprint, *others: Footprint) -> tuple[Footprint, np.ndarray]:
    """Return the merged footprint, and each source bin's fraction of each pixel's weight."""
    footprints = first, *others
    precisions = np.array([footprint.precision for footprint in footprints])
    total = precisions.sum(axis=0)
    counted = merge_counted_masks(footprints)
    mask = total > 0
    total[~mask] = 1
    return Footprint.from_arrays(total**-0.5, mask, first.pixel_arcmin, counted), precisions / total
