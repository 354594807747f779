"""Geometry on the sphere: directions, parallel transport, and HEALPix maps in RING order."""

import math
from functools import cache, lru_cache

import numpy as np
from ducc0.healpix import Healpix_Base
from numpy.typing import ArrayLike

from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.utils.errors import InputError

MAX_NSIDE = 4096
_CHUNK_PIXELS = 2**22  # pixels whose indices are computed at once


@cache
def get_healpix_base(nside: int, ordering: str = "RING") -> Healpix_Base:
    """Return ducc0's HEALPix pixelisation, in "RING" or "NEST" order."""
    return Healpix_Base(nside, ordering)


def infer_nside(pixel_count: int) -> int | None:
    """Return the nside of a map with `pixel_count` pixels, or None if no power of two fits."""
    nside = math.isqrt(pixel_count // 12)
    return nside if 12 * nside**2 == pixel_count and nside.bit_count() == 1 else None


def require_nside(nside: int) -> None:
    """Raise InputError unless nside is a power of two whose maps fit in memory."""
    if nside not in [2**order for order in range(1, MAX_NSIDE.bit_length())]:
        raise InputError(f"nside must be a power of two from 2 to {MAX_NSIDE}, got {nside}")


def compute_pixel_arcmin(nside: int) -> float:
    """Return the side of a square that has the area of a pixel."""
    return math.sqrt(math.pi / 3) / nside / RADIANS_PER_ARCMIN


def convert_to_angles(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Convert degrees to ducc0's (colatitude, longitude) in radians, along the last axis."""
    return np.radians(np.stack([90 - lat, lon % 360], axis=-1))


def find_pixels(nside: int, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return the pixel that holds each position, given in degrees."""
    return get_healpix_base(nside).ang2pix(convert_to_angles(lon, lat))


def find_pixel_centres(nside: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitude and the latitude of each pixel, in degrees."""
    colatitude, lon = np.degrees(get_healpix_base(nside).pix2ang(pixels)).T
    return lon, 90 - colatitude


def find_neighbours(nside: int, pixels: np.ndarray, ordering: str = "RING") -> np.ndarray:
    """Return each pixel's neighbours, shape (pixels, 8). Where there are seven, one repeats."""
    neighbours = get_healpix_base(nside, ordering).neighbors(pixels)
    return np.where(neighbours < 0, neighbours.max(axis=1, keepdims=True), neighbours)


def query_disc(nside: int, lon: float, lat: float, radius_degrees: float) -> np.ndarray:
    """Return the pixels whose centres lie in a disc."""
    centre = convert_to_angles(np.array(lon), np.array(lat))
    ranges = get_healpix_base(nside).query_disc(centre, math.radians(radius_degrees))
    return np.concatenate([np.empty(0, int), *(np.arange(*bounds) for bounds in ranges)])


def find_parent_pixels(nside: int, pixels: np.ndarray, coarse_nside: int) -> np.ndarray:
    """Return the pixel at `coarse_nside` that contains each of `pixels`."""
    child_count = (nside // coarse_nside) ** 2
    return get_healpix_base(coarse_nside).nest2ring(
        get_healpix_base(nside).ring2nest(pixels) // child_count
    )


def dilate_mask(mask: np.ndarray, step_count: int) -> np.ndarray:
    """Dilate a mask, so that it is True within `step_count` pixels of any pixel that was True."""
    nside = infer_nside(len(mask)) or 1
    result = mask.copy()
    for chunk in np.array_split(np.flatnonzero(mask), 1 + mask.sum() // (_CHUNK_PIXELS // 8)):
        frontier = chunk
        for _ in range(step_count):
            neighbours = find_neighbours(nside, frontier).ravel()
            frontier = np.unique(neighbours[~mask[neighbours]])
            result[frontier] = True
    return result


def degrade_map(values: np.ndarray, coarse_nside: int, is_nested: bool = False) -> np.ndarray:
    """Average a map down to `coarse_nside` <= nside, as float32 in RING order.

    The values are read in chunks, so they may be a memory map or an HDF5 dataset.
    """
    nside = infer_nside(len(values)) or 1
    size = 12 * coarse_nside**2
    if nside == coarse_nside and not is_nested:
        return np.array(values, np.float32)
    total = np.zeros(size)
    for start in range(0, len(values), _CHUNK_PIXELS):
        parents = _find_chunk_parents(nside, start, coarse_nside, is_nested)
        np.add.at(total, parents, np.asarray(values[start : start + _CHUNK_PIXELS], float))
    return (total * (size / len(values))).astype(np.float32)


@lru_cache(maxsize=12)  # all of a map at nside 2048, since a suite has many of those
def _find_chunk_parents(nside: int, start: int, coarse_nside: int, is_nested: bool) -> np.ndarray:
    pixels = np.arange(start, min(start + _CHUNK_PIXELS, 12 * nside**2))
    in_ring_order = get_healpix_base(nside).nest2ring(pixels) if is_nested else pixels
    return find_parent_pixels(nside, in_ring_order, coarse_nside).astype(np.int32)


def compute_unit_vectors(lon: ArrayLike, lat: ArrayLike) -> np.ndarray:
    """Return the unit vectors of positions in degrees, with x, y and z along the first axis."""
    ra, dec = np.radians(lon), np.radians(lat)
    return np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])


def compute_lon_lat(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the longitudes (0 to 360) and latitudes, in degrees, of vectors of any length."""
    x, y, z = vectors
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def compute_local_axes(lon: float, lat: float) -> np.ndarray:
    """Return a matrix whose columns point west, north and outward at this position."""
    west, north = compute_unit_vectors(lon - 90, 0), compute_unit_vectors(lon, lat + 90)
    return np.column_stack([west, north, compute_unit_vectors(lon, lat)])


def compute_transport_factor(
    lon: np.ndarray, lat: np.ndarray, to_lon: ArrayLike, to_lat: ArrayLike
) -> np.ndarray:
    """Return the complex factor that parallel-transports a shear along a great circle.

    Positions are in degrees. The shear is in the west frame, whose x axis points west and whose
    y axis points north.
    """
    half_dlon, start, end = (
        np.radians(np.divide(angle, 2)).astype(np.float32) for angle in (lon - to_lon, lat, to_lat)
    )
    phase = np.cos(half_dlon) * np.cos(start - end) - 1j * np.sin(half_dlon) * np.sin(start + end)
    return (phase / phase.conj()) ** 2
