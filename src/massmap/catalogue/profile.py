"""The mean shear of a catalogue's galaxies in rings around a centre."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.galaxies import Galaxies
from massmap.catalogue.tiling import Grid, Position
from massmap.core.healpix import compute_local_axes, compute_transport_factor, compute_unit_vectors
from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.utils.arrays import to_plain_array
from massmap.utils.errors import InputError

if TYPE_CHECKING:
    from astropy.table import Table

_PIXELS_PER_SMOOTHING = 5  # the grid then adds an error of 0.06 smoothing lengths on each axis
_KERNEL_RADIUS_SMOOTHINGS = 10  # this holds 97% of the kernel's squared norm
_MAX_SEARCH_PIXELS = 600  # bounds the memory of the grid

# By default there are ten rings, whose edges are these multiples of the default smoothing.
_DEFAULT_EDGES = np.geomspace(0.5, 20, 11)
_MAX_RING_COUNT = 1000
_MAX_RADIUS_ARCMIN = 3600


class _PeakSearch:
    """Sums of the weighted shapes and their variances, on a fine grid around one position."""

    def __init__(self, centre: Position, radius_arcmin: float, smoothing_arcmin: float):
        pixel = max(smoothing_arcmin / _PIXELS_PER_SMOOTHING, radius_arcmin / _MAX_SEARCH_PIXELS)
        self._search_pixels = radius_arcmin / pixel
        self._smoothing_pixels = max(smoothing_arcmin / pixel, 1)
        self._kernel_pixels = round(_KERNEL_RADIUS_SMOOTHINGS * self._smoothing_pixels)
        self._half_side = half = int(self._search_pixels) + self._kernel_pixels + 1
        self._grid = Grid(centre, pixel, (half, half))
        self._shear = np.zeros((2 * half + 1, 2 * half + 1), complex)
        self._variance = np.zeros(self._shear.shape)
        self._direction = compute_unit_vectors(*centre)
        self._min_cosine = np.cos(np.arctan(np.radians(half * pixel / 60)))

    def add_galaxies(self, block: Galaxies, variance: np.ndarray, directions: np.ndarray) -> None:
        """Add the galaxies that lie on the grid, given their unit vectors, shape (3, count)."""
        rows = self._direction @ directions > self._min_cosine
        if not rows.any():
            return
        lon, lat, weight = block.lon[rows], block.lat[rows], block.weight[rows]
        x, y = np.rint(self._grid.to_pixels(lon, lat)).astype(int)
        weighted = weight * block.shape[rows]
        np.add.at(self._shear, (y, x), weighted * self._grid.compute_rotation(lon, lat))
        np.add.at(self._variance, (y, x), weight**2 * variance[rows])

    def find_maximum(self) -> Position:
        """Return the position of the highest S/N, or the centre if no galaxy is near."""
        from scipy.signal import fftconvolve  # SciPy is slow to import

        offset = _compute_offsets(self._kernel_pixels)
        u = 0.5 * (abs(offset) / self._smoothing_pixels) ** 2
        # The Kaiser-Squires kernel, convolved with a Gaussian.
        kernel = ((1 + u) * np.exp(-u) - 1) / np.where(u > 0, offset, 1) ** 2
        kernel *= abs(offset) <= self._kernel_pixels
        signal = fftconvolve(self._shear, kernel, "same").real
        variance = fftconvolve(self._variance, abs(kernel) ** 2, "same")
        is_candidate = abs(_compute_offsets(self._half_side)) <= self._search_pixels
        is_candidate &= variance > 1e-9 * variance.max()  # above the FFT's round-off
        x = y = self._half_side
        if is_candidate.any():
            snr = signal[is_candidate] / np.sqrt(variance[is_candidate])
            y, x = np.argwhere(is_candidate)[snr.argmax()]
        lon, lat = self._grid.wcs.wcs_pix2world(x, y, 0)
        return float(lon), float(lat)


def _compute_offsets(half_side: int) -> np.ndarray:
    """Return x + iy from the centre of a square of 2 half_side + 1 pixels."""
    steps = np.arange(-half_side, half_side + 1)
    return steps + 1j * steps[:, None]


def shear_profile(
    catalogue: Catalogue, centre: Any, edges_arcmin: ArrayLike | None = None
) -> Table:
    """Return the tangential and the cross shear in rings around a centre, as an astropy table.

    Its columns are named as in CLMM. They are `radius_min`, `radius` and `radius_max` in arcmin,
    `gt` and `gx` with their errors `gt_err` and `gx_err`, and the number of galaxies `n_src`. The
    values are weighted means of the calibrated shapes, so they measure the reduced shear. The
    errors are those of shape noise. Empty rings are omitted.

    Args:
        catalogue: The galaxies, in one source bin.
        centre: A `Peak`, a SkyCoord, or RA and Dec in degrees; for a flat catalogue, x and y.
        edges_arcmin: The radii between the rings. By default they suit the galaxies' density.
    """
    first, *others = catalogue.source_bins()
    if others:
        raise InputError("a profile has one source bin; give z_range in place of z_edges")
    if hasattr(centre, "icrs"):
        centre = centre.icrs.ra.deg, centre.icrs.dec.deg
    counted = CountedCatalogue(first)
    counted.require_valid_data(counted.scan.area_arcmin2)
    return compute_profiles(counted, resolve_centres(counted, [centre]), edges_arcmin)[0]


def resolve_centres(catalogue: CountedCatalogue, centres: Sequence[Any]) -> list[Position]:
    """Return the position of each centre, which is a position or a `Peak`.

    A peak of a HEALPix map is only a pixel's centre. It is moved to the highest S/N within its
    search radius, in a Kaiser-Squires map of the galaxies at the catalogue's default smoothing.
    """
    positions = [getattr(centre, "position", centre) for centre in centres]
    searches = {
        index: _PeakSearch(positions[index], radius, catalogue.smoothing_arcmin)
        for index, centre in enumerate(centres)
        if (radius := getattr(centre, "search_radius_arcmin", 0)) and not catalogue.columns.is_flat
    }
    if not searches:
        return positions
    for galaxies, variance in catalogue.read_galaxies():
        directions = compute_unit_vectors(galaxies.lon, galaxies.lat)
        for search in searches.values():
            search.add_galaxies(galaxies, variance, directions)
    for index, search in searches.items():
        positions[index] = search.find_maximum()
    return positions


def compute_profiles(
    catalogue: CountedCatalogue, centres: Sequence[Position], edges_arcmin: ArrayLike | None
) -> list[Table]:
    """Return the `shear_profile` around each centre, from one pass over the galaxies."""
    default_edges = catalogue.smoothing_arcmin * _DEFAULT_EDGES
    edges = parse_edges(default_edges if edges_arcmin is None else edges_arcmin)
    is_flat = catalogue.columns.is_flat
    centres = [_parse_centre(centre, is_flat) for centre in centres]
    sums = np.zeros((len(centres), 6, len(edges) - 1))
    for galaxies, variance in catalogue.read_galaxies():
        for total, centre in zip(sums, centres, strict=True):
            rows, radius, rotated = _select_ring_galaxies(galaxies, centre, edges, is_flat)
            w = galaxies.weight[rows]
            ring = np.searchsorted(edges, radius, "right") - 1
            quantities = radius, rotated.real, rotated.imag
            terms = np.sign(w), w, *(w * values for values in quantities), w**2 * variance[rows]
            total += [np.bincount(ring, values, len(edges) - 1) for values in terms]
    return [_build_table(total, edges, centre) for total, centre in zip(sums, centres, strict=True)]


def parse_edges(edges_arcmin: Any) -> np.ndarray:
    """Return the ring edges as an array in arcminutes; require them increasing and in range."""
    edges = to_plain_array("the radii", edges_arcmin, "arcmin").astype(float)
    is_list = edges.ndim == 1 and 2 <= len(edges) <= _MAX_RING_COUNT + 1
    is_increasing = is_list and (np.diff(edges) > 0).all()
    if not (is_increasing and edges[0] >= 0 and edges[-1] <= _MAX_RADIUS_ARCMIN):
        raise InputError(
            f"the radii are {edges.tolist()!s:.60}; give two or more that rise, from 0 to "
            f"{_MAX_RADIUS_ARCMIN} arcminutes"
        )
    return edges


def _parse_centre(centre: Any, is_flat: bool) -> Position:
    values = to_plain_array("the centre", centre, "arcmin" if is_flat else "deg").astype(float)
    is_pair = values.shape == (2,) and np.isfinite(values).all()
    if not is_pair or (abs(values[1]) > 90 and not is_flat):
        raise InputError(f"the centre is {centre}; give its RA and Dec in degrees, or its x and y")
    return float(values[0]), float(values[1])


def _select_ring_galaxies(
    galaxies: Galaxies, centre: Position, edges: np.ndarray, is_flat: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows within the rings, their radii, and their shapes as tangential + i cross."""
    max_offset = edges[-1] / (1 if is_flat else 60)  # in the unit of the positions
    rows = np.flatnonzero(abs(galaxies.lat - centre[1]) <= max_offset)
    lon, lat, shape = galaxies.lon[rows], galaxies.lat[rows], galaxies.shape[rows]
    if is_flat:
        offset = lon - centre[0] + 1j * (lat - centre[1])
        radius = abs(offset)
    else:
        west, north, outward = compute_local_axes(*centre).T @ compute_unit_vectors(lon, lat)
        offset = west + 1j * north
        shape = shape * compute_transport_factor(lon, lat, *centre)
        radius = np.arctan2(abs(offset), outward) / RADIANS_PER_ARCMIN
    is_inside = (edges[0] <= radius) & (radius < edges[-1]) & (radius > 0)
    rows, radius, shape, offset = (values[is_inside] for values in (rows, radius, shape, offset))
    return rows, radius, -shape * (offset.conj() / abs(offset)) ** 2


def _build_table(sums: np.ndarray, edges: np.ndarray, centre: Position) -> Table:
    """Return the profile from the weighted sums of each ring, shape (6, ring_count)."""
    from astropy.table import Table  # slow to import

    is_filled = sums[0] > 0
    if not is_filled.any():
        raise InputError(f"no galaxy lies in the rings around {centre}; check that position")
    count, weight, radius, tangential, cross, variance = sums[:, is_filled]
    inner, outer = edges[:-1][is_filled], edges[1:][is_filled]
    radii = {"radius_min": inner, "radius": radius / weight, "radius_max": outer}
    error = np.sqrt(variance) / weight
    shears = {"gt": tangential / weight, "gt_err": error, "gx": cross / weight, "gx_err": error}
    columns = radii | shears | {"n_src": count.astype(int)}
    return Table(columns, units=dict.fromkeys(radii, "arcmin"), meta={"centre": centre})
