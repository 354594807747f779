"""Disjoint copies of a survey's tiles on the sphere."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from massmap.core.healpix import (
    compute_local_axes,
    compute_lon_lat,
    compute_transport_factor,
    convert_to_angles,
    get_healpix_base,
)
from massmap.core.maps import merge_counted_masks
from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.simulation.survey import ObservedTiles, Tiles
from massmap.utils.errors import InputError

_MAX_TILE_DEGREES = 25
_CELL_NSIDE = 64  # of the cells in which overlaps are tested
_MAX_OVERLAP_FRACTION = 0.02  # of a footprint's cells
_RANDOM_TRIAL_COUNT = 1500
_SUFFICIENT_COPY_COUNT = 12  # above this, evenly spaced rotations are not tried


@dataclass(frozen=True, eq=False)
class Patch:
    """A flat grid at some position on the sphere.

    Attributes:
        axes: A matrix whose columns are the grid's x and y axes, and its tangent point.
        origin: The (x, y) of the tangent point, in pixels.
        shape, pixel_arcmin: The (ny, nx) of the grid, and the side of its pixels.
    """

    axes: np.ndarray
    origin: tuple[float, float]
    shape: tuple[int, int]
    pixel_arcmin: float

    def compute_directions(self) -> np.ndarray:
        """Return a vector toward each pixel, shape (3, pixels)."""
        y, x = np.indices(self.shape).reshape(2, -1)
        step = self.pixel_arcmin * RADIANS_PER_ARCMIN
        dx, dy = step * (x - self.origin[0]), step * (y - self.origin[1])
        return self.axes @ [dx, dy, np.ones_like(x)]

    def compute_sampling(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's angles, and the factor that rotates its shear to the grid's axes."""
        lon, lat = compute_lon_lat(self.compute_directions())
        centre = compute_lon_lat(self.axes[:, 2])
        west, north, _ = self.axes[:, 0] @ compute_local_axes(*map(float, centre))
        to_grid = np.complex64((west - 1j * north) ** 2)
        return convert_to_angles(lon, lat), compute_transport_factor(lon, lat, *centre) * to_grid


def compute_placements(survey: Tiles) -> list[list[Patch]]:
    """Return the patch of each tile, for every copy of the survey that fits on one sky."""
    if isinstance(survey, ObservedTiles):
        return _build_rotated_copies(survey)
    grids = _lay_out_grids(survey.largest_shape, survey.pixel_arcmin)
    if len(grids) < survey.count:
        raise InputError(f"only {len(grids)} such tiles fit on the sky; lower survey.tiles")
    return [
        grids[i : i + survey.count] for i in range(0, len(grids) - survey.count + 1, survey.count)
    ]


def _lay_out_grids(shape: tuple[int, int], pixel_arcmin: float) -> list[Patch]:
    """Return adjacent grids, in bands of latitude."""
    height, width = (n * pixel_arcmin / 60 for n in shape)
    if max(height, width) > _MAX_TILE_DEGREES:
        raise InputError(
            f"a tile of {max(height, width):.0f} degrees is too wide for a flat grid; lower "
            f"survey.side_pixels to make it at most {_MAX_TILE_DEGREES}"
        )
    origin = (shape[1] - 1) / 2, (shape[0] - 1) / 2
    band_count = int(180 / height)
    grids = []
    for lat in (np.arange(band_count) - (band_count - 1) / 2) * height:
        count = max(int(360 * math.cos(math.radians(abs(lat) + height / 2)) / width), 1)
        for lon in 360 * np.arange(count) / count:
            grids.append(Patch(compute_local_axes(lon, lat), origin, shape, pixel_arcmin))
    return grids


def _build_rotated_copies(survey: ObservedTiles) -> list[list[Patch]]:
    """Return copies of an observed survey's tiles, each rotated rigidly to a free area."""
    base = get_healpix_base(2 * _CELL_NSIDE)
    patches, covered = [], []
    for tile, (lon, lat, x, y) in enumerate(survey.read_tangent_points()):
        counted = merge_counted_masks(survey.footprints(tile))
        patch = Patch(compute_local_axes(lon, lat), (x, y), counted.shape, survey.pixel_arcmin)
        patches.append(patch)
        covered.append(base.vec2pix(patch.compute_directions().T[counted.ravel()]))
    points = base.pix2vec(np.unique(np.concatenate(covered)))
    return [
        [Patch(rotation @ p.axes, p.origin, p.shape, p.pixel_arcmin) for p in patches]
        for rotation in _pack_rotations(points)
    ]


def _pack_rotations(points: np.ndarray) -> list[np.ndarray]:
    """Return rotations that make disjoint copies of a footprint, given as unit vectors.

    The candidates are random rotations, and evenly spaced ones with or without a flip.
    """
    lon, lat = compute_lon_lat(points.mean(axis=0))
    to_equator = compute_local_axes(0, 0) @ compute_local_axes(float(lon), float(lat)).T
    best = _select_disjoint(points, Rotation.random(_RANDOM_TRIAL_COUNT, rng=0).as_matrix())
    if len(best) > _SUFFICIENT_COPY_COUNT:
        return best
    coarse = points[:: 1 + len(points) // 20_000]
    for tilt, spin in np.ndindex(3, 6):
        tilted = Rotation.from_euler("xy", [30 * spin, -22 * tilt], degrees=True)
        for turns in (2, 3, 4):
            angles = [[360 * turn / turns, flip] for flip in (0, 180) for turn in range(turns)]
            even = Rotation.from_euler("zx", angles, degrees=True) * tilted
            best = max(best, _select_disjoint(coarse, even.as_matrix() @ to_equator), key=len)
    return best


def _select_disjoint(points: np.ndarray, rotations: np.ndarray) -> list[np.ndarray]:
    """Select greedily the rotations whose copies of the footprint do not overlap."""
    base = get_healpix_base(_CELL_NSIDE)
    is_occupied = np.zeros(12 * _CELL_NSIDE**2, bool)
    kept = []
    sample = points[:: 1 + len(points) // 1000]
    for rotation in rotations:
        if is_occupied[base.vec2pix(sample @ rotation.T)].mean() <= _MAX_OVERLAP_FRACTION:
            is_occupied[base.vec2pix(points @ rotation.T)] = True
            kept.append(rotation)
    return kept
