"""Shear that is already on a grid, and the validation of its values."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from massmap.catalogue.binning import Field
from massmap.catalogue.catalogue import Signs
from massmap.catalogue.provenance import build_map_cards
from massmap.catalogue.selection import PLACEHOLDER_SHAPE
from massmap.catalogue.tiling import MAX_GRID_PIXELS, Grid
from massmap.core.maps import ShearMap
from massmap.io.arrays import ArrayFile
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError

_MASKING_SIGMA = 100  # files mark masked pixels with a huge noise
_MIN_RELATIVE_WEIGHT = 1e-6  # smaller values are the float32 round-off of a smoothed mask

_MAX_SAMPLE_SIZE = 1_000_000
_MAX_FILL_VALUES = 3
# Rounded or upsampled shear repeats values too, but its most frequent ones have similar counts.
_MIN_FILL_COUNT_RATIO = 8
_MIN_SIGN_SAMPLES = 50  # noise is positive in all of these with probability 2^-50
_ROUNDING_RTOL = 1e-5


@dataclass(frozen=True)
class GriddedShear(Signs):
    """Maps of the two shear components, in the grid's own x and y, and one map of their noise.

    Each is a FITS, HDF5 or .npy file, or FILE:NAME. It also takes the options of `Signs`.

    Attributes:
        g1, g2: The maps of the two components of the shear.
        variance, sigma: A map of the noise, as a variance or as a standard deviation.
        components: Whether that noise is of "one" component or of "both" together.
        counts: A map of the number of galaxies, if the noise is to be estimated from the shear.
        mask: A map that is positive where the sky was observed. It may hold weights.
        pixel_arcmin: The side of a pixel. By default it comes from the WCS or ANGLE card of g1.
    """

    g1: Path
    g2: Path
    variance: Path | None = None
    sigma: Path | None = None
    components: Literal["one", "both"] | None = None
    counts: Path | None = None
    mask: Path | None = None
    pixel_arcmin: float | None = None

    def read(self) -> Field:
        """Read the maps, masking pixels that lack a possible shear or a finite, positive noise."""
        g1_file = ArrayFile.from_location(self.g1)
        shape = g1_file.shape
        pixel_arcmin, wcs = g1_file.read_coordinates()
        if len(shape) != 2 or np.prod(shape) > MAX_GRID_PIXELS:
            raise InputError(
                f"{g1_file} has shape {shape}; give a map, within {MAX_GRID_PIXELS:,} pixels"
            )
        if self.pixel_arcmin is not None:
            requested = to_arcmin("pixel_arcmin", self.pixel_arcmin)
            if wcs and pixel_arcmin and not np.isclose(pixel_arcmin, requested, rtol=0.01):
                raise InputError(
                    f"the WCS of {g1_file} has pixels of {pixel_arcmin:g}'; omit --pixel"
                )
            pixel_arcmin = requested
        if pixel_arcmin is None:
            raise InputError(f"{g1_file} has no pixel scale; give it in arcminutes with --pixel")

        def read_image(path: Path) -> np.ndarray:
            file = ArrayFile.from_location(path)
            if file.shape != shape:
                raise InputError(f"{file} has shape {file.shape}, but {g1_file} has {shape}")
            return file.read()

        paths = {"e1": self.g1, "e2": self.g2, "variance": self.variance, "sigma": self.sigma}
        paths |= {"counts": self.counts, "mask": self.mask}
        maps = {role: read_image(path) for role, path in paths.items() if path}
        g1, g2, sigma, mask = extract_shear_and_noise(maps, self.components, paths)
        shear = ShearMap(self.to_west(g1, g2), sigma, mask, pixel_arcmin)
        shear.origin = build_map_cards({role: paths[role] for role in maps}, self, self.components)
        return Field(shear, wcs or Grid(None, pixel_arcmin, (-0.5, -0.5)).wcs)


def find_observed_pixels(mask: np.ndarray) -> np.ndarray:
    """Return True where a binary mask, or a mask of weights at any scale, is positive."""
    return mask > _MIN_RELATIVE_WEIGHT * mask.max(initial=0, where=np.isfinite(mask))


def extract_shear_and_noise(
    maps: Mapping[str, np.ndarray], components: str | None, names: Mapping[str, object]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return g1, g2, the standard deviation of one component, and the mask.

    Args:
        maps: The maps in the roles e1 and e2; one of variance, sigma and counts; and any mask.
        components: Whether a noise map is of "one" component or of "both" together.
        names: The file of each role, for error messages.
    """
    kinds = maps.keys() & {"variance", "sigma", "counts"}
    if len(kinds) != 1:
        raise InputError("gridded shear needs exactly one of --variance, --sigma and --counts")
    (kind,) = kinds
    if kind != "counts" and components not in ("one", "both"):
        raise InputError(
            "state whether the noise map is for one shear component or for both summed, with "
            "--components one or --components both"
        )
    g1, g2, noise = maps["e1"], maps["e2"], maps[kind]
    _require_shear_values(g1, g2, names)
    mask = (np.maximum(abs(g1), abs(g2)) < PLACEHOLDER_SHAPE) & np.isfinite(noise) & (noise > 0)
    if "mask" in maps:
        mask &= find_observed_pixels(maps["mask"])
    mask &= ~_find_fill_pixels(g1, g2, mask)
    g1, g2, noise = np.where(mask, g1, 0), np.where(mask, g2, 0), np.where(mask, noise, 1)
    if kind == "counts":
        shape_variance = (noise * (g1**2 + g2**2)).sum(dtype=float) / max(2 * mask.sum(), 1)
        sigma = np.sqrt(float(shape_variance) / noise)
    else:
        sigma = np.sqrt(noise) if kind == "variance" else noise
        sigma = sigma / 2**0.5 if components == "both" else sigma
    return g1, g2, sigma, mask & (sigma < _MASKING_SIGMA)


def _find_fill_pixels(g1: np.ndarray, g2: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return True where (g1, g2) is a fill value: a pair far more frequent in `mask` than others.

    The fill value is arbitrary: subtracting the mean shear from a whole map turns 0 into -mean.
    """
    first, second = g1[mask], g2[mask]
    stride = 1 + len(first) // _MAX_SAMPLE_SIZE
    pairs, counts = np.unique(first[::stride] + 1j * second[::stride], return_counts=True)
    order = np.argsort(-counts)[: _MAX_FILL_VALUES + 1]
    gaps = np.flatnonzero(counts[order[:-1]] > _MIN_FILL_COUNT_RATIO * counts[order[1:]])
    is_fill = np.zeros(mask.shape, bool)
    for pair in pairs[order[: gaps.max(initial=-1) + 1]]:
        is_fill |= (g1 == pair.real) & (g2 == pair.imag)
    return is_fill


def _require_shear_values(g1: np.ndarray, g2: np.ndarray, names: Mapping[str, object]) -> None:
    """Raise InputError if a component is a mask, weights, counts or noise, or equals the other."""
    if np.array_equal(g1, g2, equal_nan=True):
        raise InputError(
            f"{names['e1']} is the same map as the second component; give both components"
        )
    for role, component, other in ("e1", g1, g2), ("e2", g2, g1):
        values = component[np.isfinite(component) & (component > -PLACEHOLDER_SHAPE)]
        # One negative value may be the fill value of a weight map.
        has_negatives = ((values < 0) & (values > values.min(initial=0))).any()
        if has_negatives or np.count_nonzero(values > 0) < _MIN_SIGN_SAMPLES:
            continue
        # The noise-free shear of a lens at a pole has one sign, and no second component.
        if values.max() < 1 and not (abs(other) > _ROUNDING_RTOL * values.max()).any():
            continue
        raise InputError(
            f"{names[role]} is read as {role}, but has one sign (0 to "
            f"{values.max():.3g}), like a mask, weights or counts; name the shear's maps with "
            "--column e1=NAME --column e2=NAME or --g2, and this one as the mask or the counts"
        )
