"""Overlapping flat tiles over a HEALPix map, for the methods that work on a plane.

A tile's core is the part of the sky that is nearer to its centre than to any other tile's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from massmap.catalogue.tiling import Grid, Position, compute_core_centres
from massmap.core.healpix import (
    compute_pixel_arcmin,
    compute_unit_vectors,
    find_pixel_centres,
    infer_nside,
    query_disc,
)
from massmap.core.maps import ShearMap
from massmap.core.spherical_shear import SphericalShear

_CORE_DEGREES = 12.0
_MARGIN_DEGREES, _MARGIN_PIXELS = 2.0, 6
_MAX_SAMPLE_SIZE = 500_000  # enough to sample the footprint
_BORDER_PIXELS = 2


@dataclass(frozen=True, eq=False)
class SphericalTile:
    """A flat grid, and the HEALPix pixels that lie on it.

    Attributes:
        grid: The plane, which is tangent to the sphere at the tile's centre.
        nside, pixels: The HEALPix pixels.
        other_centres: The directions of the nearby tiles' centres: (3, tiles).
    """

    grid: Grid
    nside: int
    pixels: np.ndarray
    other_centres: np.ndarray

    @staticmethod
    def from_pixels(
        centre: Position,
        nside: int,
        pixels: np.ndarray,
        pixel_arcmin: float,
        other_centres: np.ndarray | None = None,
    ) -> SphericalTile:
        """Return the tile at `centre` whose grid contains these pixels and a narrow border."""
        plane = Grid(centre, pixel_arcmin)
        x, y = (
            np.array([values.min() - _BORDER_PIXELS, values.max() + _BORDER_PIXELS])
            for values in plane.to_pixels(*find_pixel_centres(nside, pixels))
        )
        others = np.empty((3, 0)) if other_centres is None else other_centres
        return SphericalTile(plane.fit_to_points(x, y), nside, pixels, others)

    def compute_distance(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Return the distance of positions beyond the core, in degrees; negative inside it."""
        assert self.grid.centre is not None
        return _compute_core_distance(self.grid.centre, self.other_centres, lon, lat)

    def compute_core_mask(self) -> np.ndarray:
        """Return True for the flat pixels that are nearest to this tile's centre."""
        y, x = np.indices(self.grid.shape).reshape(2, -1)
        distance = self.compute_distance(*self.grid.wcs.wcs_pix2world(x, y, 0))
        return (distance < 0).reshape(self.grid.shape)

    def project_shear(self, shear: SphericalShear) -> ShearMap:
        """Return the inverse-variance mean of the HEALPix pixels centred in each flat pixel.

        No HEALPix pixel is split, so the noise of the flat pixels stays independent.
        """
        pixels = self.pixels[shear.mask[self.pixels]]
        lon, lat = find_pixel_centres(self.nside, pixels)
        x, y = np.rint(self.grid.to_pixels(lon, lat)).astype(int)
        weight = shear.sigma[pixels].astype(float) ** -2
        total, total_weight = np.zeros(self.grid.shape, complex), np.zeros(self.grid.shape)
        rotation = self.grid.compute_rotation(lon, lat)
        np.add.at(total, (y, x), weight * shear.gamma[pixels] * rotation)
        np.add.at(total_weight, (y, x), weight)
        mask = total_weight > 0
        total_weight[~mask] = 1
        return ShearMap(total / total_weight, total_weight**-0.5, mask, self.grid.pixel_arcmin)


def get_margin_degrees(nside: int) -> float:
    """Return the width in degrees of the margin around a tile's core."""
    return max(_MARGIN_DEGREES, _MARGIN_PIXELS * compute_pixel_arcmin(nside) / 60)


def cover_with_tiles(mask: np.ndarray, pixel_arcmin: float) -> Iterator[SphericalTile]:
    """Yield tiles whose cores partition the True pixels of the HEALPix map `mask`."""
    nside = infer_nside(len(mask)) or 1
    observed = np.flatnonzero(mask)
    sample = find_pixel_centres(nside, observed[:: 1 + len(observed) // _MAX_SAMPLE_SIZE])
    centres = compute_core_centres(*sample, _CORE_DEGREES)
    margin = get_margin_degrees(nside)
    directions = compute_unit_vectors(*np.transpose(centres))
    radius_degrees = 1.1 * _CORE_DEGREES + 2 * margin
    for index, centre in enumerate(centres):
        is_near = directions[:, index] @ directions > np.cos(np.radians(2 * radius_degrees))
        others = directions[:, is_near & (np.arange(len(centres)) != index)]
        pixels = query_disc(nside, *centre, radius_degrees)
        pixels = pixels[mask[pixels]]
        distance = _compute_core_distance(centre, others, *find_pixel_centres(nside, pixels))
        if (distance <= 0).any():
            pixels = pixels[distance < margin]
            yield SphericalTile.from_pixels(centre, nside, pixels, pixel_arcmin, others)


def _compute_core_distance(
    centre: Position, other_centres: np.ndarray, lon: np.ndarray, lat: np.ndarray
) -> np.ndarray:
    """Return the distance beyond the core around `centre`, in degrees; negative inside it.

    This is half the difference between their distances to that centre and to the nearest other.
    """
    directions = compute_unit_vectors(lon, lat).T
    cosines = (
        directions @ compute_unit_vectors(*centre),
        (directions @ other_centres).max(1, initial=-1),
    )
    own, nearest_other = np.degrees(np.arccos(np.clip(cosines, -1, 1)))
    return (own - nearest_other) / 2
