"""Galaxies to shear maps, in memory that does not grow with the catalogue."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from astropy.wcs import WCS

from massmap.catalogue.aperture_sums import ApertureSums
from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.counted import CountedCatalogue, compute_default_pixel, round_up
from massmap.catalogue.galaxies import Galaxies
from massmap.catalogue.provenance import build_catalogue_cards
from massmap.catalogue.scan import CELL_COUNT, find_cells
from massmap.catalogue.shape_noise import NoiseTerms
from massmap.catalogue.tiling import Tile, build_tiles, require_populated_tiles
from massmap.core.footprint import MIN_SIDE, Footprint
from massmap.core.maps import ShearMap
from massmap.utils.errors import InputError, require_positive

_PIXELS_PER_PASS = 10_000_000  # 40 bytes each, or 80 with noise terms
_MAX_FINE_GRID_SIDE = 1024  # in pixels, for a default pixel below 1 arcminute


class CatalogueShear(ShearMap):
    """A `ShearMap` binned from galaxies, with the metadata that `map_shear` needs.

    Attributes:
        counts: The galaxies in each pixel.
        core: True for the pixels, observed or not, that count in this tile and in no other.
        is_reduced: Whether the pixels hold reduced shear, gamma / (1 - kappa), as real shapes do.
        smoothing_arcmin: The smoothing that suits the catalogue's size and density.
        aperture_sums: The direct sums of the aperture mass, if requested.
    """

    aperture_sums: ApertureSums | None = None

    def __init__(
        self,
        gamma: np.ndarray,
        sigma: np.ndarray,
        mask: np.ndarray,
        pixel_arcmin: float,
        *,
        counts: np.ndarray,
        core: np.ndarray,
        is_reduced: bool,
        smoothing_arcmin: float,
    ):
        self._set_shear(gamma, Footprint.from_arrays(sigma, mask, pixel_arcmin, core))
        self.counts = counts.astype(np.int32)
        self.core = core
        self.is_reduced = is_reduced
        self.smoothing_arcmin = smoothing_arcmin


@dataclass(frozen=True)
class Field:
    """Gridded shear and its coordinates, with the indices of its tile and source bin, from 0.

    If requested, `noise_terms` holds the `NoiseTerms.lengths` of its galaxies.
    """

    shear: ShearMap
    wcs: WCS
    tile: int = 0
    source_bin: int = 0
    noise_terms: np.ndarray | None = None


class BinnedCatalogue(CountedCatalogue):
    """A catalogue's tiles, by decreasing galaxy count. Iterating yields a binned `Field` for each.

    A pixel holds the weighted mean shape, with noise sigma_e sqrt(sum w^2) / sum w.

    Args:
        catalogue, pixel_arcmin: The galaxies and the pixel side; None selects the default.
        within: A wider selection of the same galaxies, whose tiles to use.
        with_noise_terms: Whether each field also gets its `noise_terms`.

    Attributes:
        pixel_arcmin: The side of a pixel, whether it was given or chosen.
        aperture_arcmin: Set this to a radius before iterating, to get `aperture_sums` too.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        pixel_arcmin: float | None = None,
        within: BinnedCatalogue | None = None,
        with_noise_terms: bool = False,
    ):
        if pixel_arcmin is not None:
            require_positive("the pixel size", pixel_arcmin)
        self._with_noise_terms = with_noise_terms
        self.aperture_arcmin: float | None = None
        # The extent only grows, so the first block can already exceed a size limit.
        validate_early = partial(build_tiles, pixel_arcmin=pixel_arcmin) if pixel_arcmin else None
        super().__init__(catalogue, validate_early)
        scan = self.scan
        self.pixel_arcmin = pixel_arcmin or self._compute_default_pixel()
        self._tiles: list[Tile] = within._tiles if within else build_tiles(scan, self.pixel_arcmin)
        if within is None:
            self._require_valid_tiles()
            self._tiles.sort(key=lambda tile: -tile.count_galaxies(scan))
        self.isolated_count = scan.used_count - sum(t.count_galaxies(scan) for t in self._tiles)

    def __len__(self) -> int:
        return len(self._tiles)

    def __iter__(self) -> Iterator[Field]:
        max_pixel_count = max(tile.grid.shape[0] * tile.grid.shape[1] for tile in self._tiles)
        tiles_per_pass = max(1, _PIXELS_PER_PASS // max_pixel_count)
        for first in range(0, len(self), tiles_per_pass):
            yield from self._bin_tiles(self._tiles[first : first + tiles_per_pass])

    def _compute_default_pixel(self) -> float:
        """Return the default pixel, coarsened if small, distant patches need a wide grid."""
        pixel = compute_default_pixel(self.scan.used_count, self.scan.area_arcmin2)
        if pixel >= 1:
            return pixel
        widest_arcmin = max(max(tile.grid.shape) for tile in build_tiles(self.scan, 1.0))
        return max(pixel, round_up(min(1, widest_arcmin / _MAX_FINE_GRID_SIDE)))

    def _bin_tiles(self, tiles: Sequence[Tile]) -> Iterator[Field]:
        """Bin several tiles in one pass over the catalogue."""
        pending = [_TileSums(tile, self._with_noise_terms, self.aperture_arcmin) for tile in tiles]
        is_subset = tiles[0].nearby_cells is not None
        for galaxies, variance in self.read_galaxies():
            cells = find_cells(galaxies.lon, galaxies.lat) if is_subset else None
            for sums in pending:
                sums.add_block(galaxies, variance, cells)
        while pending:  # each tile's sums are freed once its field is built
            yield self._build_field(pending.pop(0))

    def _build_field(self, sums: _TileSums) -> Field:
        """Turn the sums of one tile into the mean shear and the noise of each pixel."""
        e1, e2, weight, variance, counts = sums.totals
        mask = weight > 0
        if not mask.any():
            raise InputError("a source bin has no galaxy in one of the tiles; widen the bins")
        lengths = None if sums.noise is None else sums.noise.lengths(e1 + 1j * e2, weight)
        weight[~mask] = 1
        sigma = np.sqrt(variance) / weight
        shear = CatalogueShear(
            (e1 + 1j * e2) / weight,
            sigma,
            mask,
            sums.tile.grid.pixel_arcmin,
            counts=counts,
            core=sums.tile.compute_core_mask(),
            is_reduced=self.is_reduced,
            smoothing_arcmin=self.smoothing_arcmin,
        )
        shear.aperture_sums = sums.aperture
        shear.origin = build_catalogue_cards(self)
        return Field(shear, sums.tile.grid.wcs, noise_terms=lengths)

    def _require_valid_tiles(self) -> None:
        scan, grid = self.scan, self._tiles[0].grid
        require_populated_tiles(self._tiles, scan)
        if min(grid.shape) < MIN_SIDE:
            raise InputError(
                f"the field spans only {grid.shape[1]} x {grid.shape[0]} pixels of "
                f"{grid.pixel_arcmin:g}'; lower --pixel, or check --position-unit"
            )
        self.require_valid_data(np.prod(grid.shape) * grid.pixel_arcmin**2 * len(self))


class _TileSums:
    """Running sums over the galaxies in each pixel of one tile.

    Attributes:
        totals: The sums of w e1, w e2, w and w^2 sigma_e^2, and the count of galaxies: (5, ny, nx).
        noise, aperture: The sums for the noise terms and the aperture mass, if requested.
    """

    def __init__(self, tile: Tile, with_noise_terms: bool, aperture_arcmin: float | None):
        self.tile = tile
        self.totals = np.zeros((5, *tile.grid.shape))
        self.noise = NoiseTerms(tile.grid.shape) if with_noise_terms else None
        self.aperture = ApertureSums(tile.grid, aperture_arcmin) if aperture_arcmin else None

    def add_block(self, galaxies: Galaxies, variance: np.ndarray, cells: np.ndarray | None) -> None:
        """Add a block of galaxies, given the variance of each one's shape and its sky cell.

        `cells` is None if every galaxy of the catalogue lies on this tile.
        """
        grid = self.tile.grid
        lon, lat, shape, weight = galaxies.lon, galaxies.lat, galaxies.shape, galaxies.weight
        if cells is not None:
            is_nearby = np.zeros(CELL_COUNT, bool)
            is_nearby[self.tile.nearby_cells] = True
            rows = np.flatnonzero(is_nearby[cells])
            lon, lat, shape, weight = lon[rows], lat[rows], shape[rows], weight[rows]
            variance = variance[rows]
        ny, nx = grid.shape
        coordinates = grid.to_pixels(lon, lat)
        x, y = np.rint(coordinates).astype(int)
        if cells is not None:
            is_on_grid = (x >= 0) & (x < nx) & (y >= 0) & (y < ny)
            weight = weight * is_on_grid
        pixel = np.ravel_multi_index((y, x), (ny, nx), mode="clip")
        weighted = weight * shape * grid.compute_rotation(lon, lat)
        terms = weighted.real, weighted.imag, weight, weight**2 * variance, np.sign(weight)
        for total, values in zip(self.totals, terms, strict=True):
            np.add.at(total.ravel(), pixel, values)
        if self.noise is not None:
            self.noise.add_galaxies(np.asarray(pixel), weighted, weight)
        if self.aperture is not None:
            self.aperture.add_galaxies(*coordinates, weighted, weight, variance)
