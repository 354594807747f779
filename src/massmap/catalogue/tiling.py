"""Pixel grids, and the overlapping tiles of a field too wide for one projection.

Each tile has a core, which is the part of the sky that counts in it and in no other tile. A margin
around the core keeps the edge effects of a reconstruction out of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from astropy.wcs import WCS

from massmap.catalogue.scan import CELL_DEGREES, RowScan, compute_cell_centres, find_cells
from massmap.core.healpix import compute_lon_lat, compute_transport_factor, compute_unit_vectors
from massmap.utils.errors import InputError

Position = tuple[float, float]  # RA and Dec in degrees, or flat x and y in arcminutes

MAX_GRID_PIXELS = 6144**2

_MAX_RADIUS_DEGREES = 8.0  # of a single tile: the projection stretches its corners by 2%
_CORE_DEGREES, _MARGIN_DEGREES = 8.0, 1.0
_MAX_TILES = 600
_MAX_TOTAL_PIXELS = 1_000_000_000
_MIN_CORE_GALAXIES = 10  # fewer are isolated rows, such as a position of (0, 0)
_MIN_TILED_FRACTION = 0.99  # isolated rows are omitted only if this fraction remains
_MIN_GALAXIES_PER_TILE = 1000  # on average; a tile of a real survey has a million


@dataclass(frozen=True)
class Grid:
    """A tangent-plane grid with north up and east to the left, so x grows to the west.

    Attributes:
        centre: RA and Dec of the tangent point in degrees; None for flat positions in arcminutes.
        pixel_arcmin: The side of a pixel.
        origin: The (x, y) of the tangent point, or of the flat (0, 0), in pixels counted from 0.
        shape: The numbers of rows and of columns, (ny, nx).
    """

    centre: Position | None
    pixel_arcmin: float
    origin: tuple[float, float] = (0, 0)
    shape: tuple[int, int] = (0, 0)

    def fit_to_points(self, x: np.ndarray, y: np.ndarray) -> Grid:
        """Return the smallest grid in the same plane that holds these pixel coordinates."""
        nx, ny = (int(np.ptp(v) + 1e-6) + 1 for v in (x, y))
        if nx * ny > MAX_GRID_PIXELS:
            raise InputError(
                f"pixels of {self.pixel_arcmin:g}' make a grid of {nx:,} x {ny:,}, past the limit "
                f"of {MAX_GRID_PIXELS:,} pixels; raise --pixel, or check --position-unit"
            )
        shift = (nx - 1 - x.min() - x.max()) / 2, (ny - 1 - y.min() - y.max()) / 2
        return replace(self, origin=tuple(np.add(self.origin, shift).tolist()), shape=(ny, nx))

    @cached_property
    def wcs(self) -> WCS:
        """The grid as a FITS world coordinate system."""
        wcs = WCS(naxis=2)
        wcs.wcs.crpix = np.add(self.origin, 1)
        if self.centre is None:
            wcs.wcs.ctype, wcs.wcs.cunit = ["X", "Y"], ["arcmin", "arcmin"]
            wcs.wcs.cdelt = self.pixel_arcmin, self.pixel_arcmin
        else:
            wcs.wcs.ctype, wcs.wcs.cunit = ["RA---TAN", "DEC--TAN"], ["deg", "deg"]
            wcs.wcs.cdelt = -self.pixel_arcmin / 60, self.pixel_arcmin / 60
            wcs.wcs.crval = self.centre
            wcs.wcs.lonpole = 180  # the default rotates the map by 180 degrees at the north pole
        return wcs

    def to_pixels(self, lon: np.ndarray, lat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixel coordinates (x, y) of these positions. Pixel centres are integers."""
        return self.wcs.wcs_world2pix(lon, lat, 0)

    def compute_rotation(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray | int:
        """Return the phase factor that rotates a shear from its local north to the grid's.

        It is that of parallel transport along the great circle to the tangent point.
        """
        if self.centre is None:
            return 1
        return compute_transport_factor(lon, lat, *self.centre)


@dataclass(frozen=True, eq=False)
class Tile:
    """One flat part of a field.

    Attributes:
        grid: The tile's pixels.
        nearby_cells: The sky cells whose galaxies may fall on the grid, or None for all cells.
        core_cells: The sky cells of the tile's core, or None if it is the only tile.
    """

    grid: Grid
    nearby_cells: np.ndarray | None = None
    core_cells: np.ndarray | None = None

    def count_galaxies(self, scan: RowScan) -> int:
        """Count the galaxies of the core, or all those on the grid if this is the only tile."""
        cells = self.nearby_cells if self.core_cells is None else self.core_cells
        return scan.used_count if cells is None else int(scan.counts[cells].sum())

    def compute_core_mask(self) -> np.ndarray:
        """Return True for the pixels of this tile's core. The cores partition the sky."""
        if self.core_cells is None:
            return np.ones(self.grid.shape, bool)
        y, x = np.indices(self.grid.shape)
        return np.isin(find_cells(*self.grid.wcs.wcs_pix2world(x, y, 0)), self.core_cells)


def build_tiles(scan: RowScan, pixel_arcmin: float, cells: np.ndarray | None = None) -> list[Tile]:
    """Return the tiles that cover these sky cells of a catalogue; by default, all occupied cells.

    A small field is one tile. A wider one has cores of about 8 degrees, with margins of 1 degree.
    """
    cells = scan.cells if cells is None else cells
    corners = scan.get_corners(cells)
    centre, radius = (None, 0.0) if scan.is_flat else find_bounding_circle(*corners)
    if radius <= _MAX_RADIUS_DEGREES:
        plane = Grid(centre, pixel_arcmin)
        near = cells if len(cells) < len(scan.cells) else None
        return [Tile(plane.fit_to_points(*plane.to_pixels(*corners)), near)]
    cores = list(_partition_cells(cells, _CORE_DEGREES))
    populated = [core for core in cores if scan.counts[core].sum() >= _MIN_CORE_GALAXIES]
    tiled_count = sum(scan.counts[core].sum() for core in populated)
    if len(populated) < len(cores) and tiled_count > _MIN_TILED_FRACTION * scan.used_count:
        return build_tiles(scan, pixel_arcmin, np.concatenate(populated))
    pixel_count = len(cells) * (60 * CELL_DEGREES / pixel_arcmin) ** 2
    if len(cores) > _MAX_TILES or pixel_count > _MAX_TOTAL_PIXELS:
        raise InputError(
            f"the field needs {len(cores)} tiles and {pixel_count:.1e} pixels of "
            f"{pixel_arcmin:g}', past the limit of {_MAX_TILES} and {_MAX_TOTAL_PIXELS:.0e}; raise "
            "--pixel, or check --position-unit"
        )
    vectors = compute_unit_vectors(*compute_cell_centres(scan.cells))
    return [_build_tile(scan, vectors, core, pixel_arcmin) for core in cores]


def require_populated_tiles(tiles: list[Tile], scan: RowScan) -> None:
    """Raise InputError for many nearly empty tiles, which indicate a wrong position unit."""
    if len(tiles) > 20 and scan.used_count < _MIN_GALAXIES_PER_TILE * len(tiles):
        raise InputError(
            f"{scan.used_count:,} galaxies are spread over {len(tiles)} tiles, past the limit of "
            f"one tile for {_MIN_GALAXIES_PER_TILE:,} galaxies; check --position-unit"
        )


def find_bounding_circle(lon: np.ndarray, lat: np.ndarray) -> tuple[Position, float]:
    """Return the centre of the positions and their maximum distance from it, in degrees."""
    vectors = compute_unit_vectors(lon, lat)
    centre = compute_lon_lat(vectors.min(axis=1) + vectors.max(axis=1))
    cosine = (compute_unit_vectors(*centre) @ vectors).min().clip(-1, 1)
    return (float(centre[0]), float(centre[1])), float(np.degrees(np.arccos(cosine)))


def compute_core_centres(lon: np.ndarray, lat: np.ndarray, width_degrees: float) -> list[Position]:
    """Return the centres of cores, at most `width_degrees` wide, that cover these positions."""
    centre, radius = find_bounding_circle(lon, lat)
    if radius <= _MAX_RADIUS_DEGREES:
        return [centre]
    cores = _partition_cells(np.unique(find_cells(lon, lat)), width_degrees)
    return [find_bounding_circle(*compute_cell_centres(cells))[0] for cells in cores]


def _partition_cells(cells: np.ndarray, width_degrees: float) -> Iterator[np.ndarray]:
    """Yield the cells of each core: equal bands of Dec, each split equally in occupied RA."""
    lon, lat = compute_cell_centres(cells)
    for band in _split_evenly(lat - lat.min(), width_degrees):
        occupied_ra = np.unique(lon[band])
        start = occupied_ra[np.diff(occupied_ra, prepend=occupied_ra[-1] - 360).argmax()]
        ra_offsets = (lon[band] - start) % 360 * np.cos(np.radians(abs(lat[band]).min()))
        yield from (cells[band][part] for part in _split_evenly(ra_offsets, width_degrees))


def _split_evenly(offsets: np.ndarray, width_degrees: float) -> Iterator[np.ndarray]:
    """Split offsets into equal intervals of at most `width_degrees`; yield a mask for each."""
    span = offsets.max() + CELL_DEGREES
    part = (offsets / span * np.ceil(span / width_degrees)).astype(int)
    return (part == index for index in np.unique(part))


def _build_tile(
    scan: RowScan, vectors: np.ndarray, core_cells: np.ndarray, pixel_arcmin: float
) -> Tile:
    """Return the tile with these core cells. `vectors` point at all occupied cells."""
    centre, radius = find_bounding_circle(*scan.get_corners(core_cells))
    search_radius = np.radians(np.sqrt(2) * (radius + _MARGIN_DEGREES) + 2 * CELL_DEGREES)
    nearby_cells = scan.cells[compute_unit_vectors(*centre) @ vectors > np.cos(search_radius)]
    plane = Grid(centre, pixel_arcmin)
    margin = 60 * _MARGIN_DEGREES / pixel_arcmin
    core_x, core_y = plane.to_pixels(*scan.get_corners(core_cells))
    near_x, near_y = plane.to_pixels(*scan.get_corners(nearby_cells))
    x, y = _compute_extent(core_x, near_x, margin), _compute_extent(core_y, near_y, margin)
    return Tile(plane.fit_to_points(x, y), nearby_cells, core_cells)


def _compute_extent(core: np.ndarray, nearby: np.ndarray, margin: float) -> np.ndarray:
    """Return the two ends of a tile along one axis, from the pixel coordinates of its galaxies.

    The tile covers its core, and its margin as far as there are galaxies. One more pixel at each
    end makes it at least three pixels wide.
    """
    ends = np.array([nearby.min(), nearby.max()])
    return ends.clip(core.min() - margin, core.max() + margin) + np.array([-1, 1])
