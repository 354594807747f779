"""Reading an observed catalogue or HEALPix shear as the tiles of a survey."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from massmap.catalogue.binning import Field
from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.healpix_shear import HealpixShear, is_healpix
from massmap.catalogue.redshift_check import measure_quartile_bounds
from massmap.catalogue.spherical_tiles import cover_with_tiles
from massmap.core.footprint import Footprint
from massmap.core.fourier import find_fast_size
from massmap.core.healpix import compute_pixel_arcmin
from massmap.core.maps import ShearMap
from massmap.io.paths import split_name
from massmap.io.tables import wrap_read_errors
from massmap.mapping.inputs import Fields, SphericalFields
from massmap.simulation.survey import ObservedTiles
from massmap.utils.errors import InputError
from massmap.utils.files import ensure_npz
from massmap.utils.hashing import compute_digest, hash_source, read_file_stamp

_HEALPIX_OPTIONS = "columns", "frame", "flip_e1", "flip_e2"
_MIN_CORE_PIXELS = 30  # in the core of a tile

# The notes, the fields, and the bounds on the redshift quartiles of each source bin of a catalogue.
type _Contents = tuple[list[str], Iterable[Field], list[np.ndarray]]


def read_observed_tiles(
    catalogue: Catalogue, pixel_arcmin: float, cache_directory: Path
) -> ObservedTiles:
    """Return the observation's tiles, each padded with masked pixels to a fast FFT size."""
    healpix_arcmin = read_healpix_pixel_arcmin(catalogue)

    def compute_arrays() -> dict[str, Any]:
        reader = _read_healpix_fields if healpix_arcmin else _read_catalogue_fields
        notes, fields, redshift_bounds = reader(catalogue, pixel_arcmin)
        tiles: dict[int, list[ShearMap]] = {}
        terms: dict[int, list[np.ndarray]] = {}
        positions = {}
        for field in fields:
            assert field.noise_terms is not None
            border = [(0, find_fast_size(n) - n) for n in field.shear.mask.shape]
            tiles.setdefault(field.tile, []).append(field.shear.padded(border))
            terms.setdefault(field.tile, []).append(np.pad(field.noise_terms, [(0, 0), *border]))
            positions[field.tile] = _get_tangent_point(field)
        metadata: dict[str, Any] = {
            "notes": notes,
            "redshift_bounds": redshift_bounds,
            "shapes": [shears[0].mask.shape for shears in tiles.values()],
            "places": list(positions.values()),
            "is_reduced": getattr(field.shear, "is_reduced", not catalogue.true_shear),
        }
        parts = (ObservedTiles.pack_arrays(t, tiles.pop(t), terms.pop(t)) for t in list(tiles))
        return metadata | {name: array for part in parts for name, array in part.items()}

    key = compute_digest(hash_source(), catalogue, _get_file_stamps(catalogue), pixel_arcmin)
    path = ensure_npz(cache_directory / f"{key}.npz", compute_arrays)
    with np.load(path) as file:
        shapes, is_reduced = file["shapes"], bool(file["is_reduced"])
    largest_shape = tuple(shapes.max(axis=0).tolist())
    return ObservedTiles(path, len(shapes), largest_shape, pixel_arcmin, is_reduced, healpix_arcmin)


def read_healpix_pixel_arcmin(observation: Catalogue) -> float:
    """Return the side of an observation's HEALPix pixels, or 0 if its files list galaxies."""
    if not is_healpix(observation.files[0], observation.columns, has_join=bool(observation.join)):
        return 0.0
    return compute_pixel_arcmin(_open_healpix_bins(observation)[0].files["e1"].read_nside())


def _read_catalogue_fields(catalogue: Catalogue, pixel_arcmin: float) -> _Contents:
    fields = Fields(catalogue, pixel_arcmin, with_noise_terms=True)
    return fields.notes, fields, [measure_quartile_bounds(one) for one in fields.catalogues]


def _open_healpix_bins(observation: Catalogue) -> list[HealpixShear]:
    """Return the source bins: one for each table of shear in each file."""
    options = {name: getattr(observation, name) for name in _HEALPIX_OPTIONS}
    plain = Catalogue(
        observation.path, observation.survey, true_shear=observation.true_shear, **options
    )
    for name, value in vars(observation).items():
        if value != getattr(plain, name):
            raise InputError(f"observation.{name} does not apply to HEALPix maps; remove it")
    sources = [HealpixShear(path, components="one", **options) for path in observation.files]
    return [one for source in sources for one in source.source_bins()]


def _read_healpix_fields(observation: Catalogue, pixel_arcmin: float) -> _Contents:
    """Read flat tiles with Gaussian noise, omitting any whose core is nearly empty in some bin."""
    sphere = SphericalFields(_open_healpix_bins(observation))
    shears = list(sphere)
    fields: list[Field] = []
    if len({(shear.nside, shear.is_galactic) for shear in shears}) > 1:
        raise InputError(
            "the observation's files differ in nside or COORDSYS; convert them to one of each"
        )
    for tile in cover_with_tiles(np.any([shear.mask for shear in shears], axis=0), pixel_arcmin):
        if not all(shear.mask[tile.pixels].any() for shear in shears):
            continue
        flats = [tile.project_shear(shear) for shear in shears]
        core = tile.compute_core_mask()
        if min(np.count_nonzero(flat.mask & core) for flat in flats) < _MIN_CORE_PIXELS:
            continue
        tile_index = len(fields) // len(shears)
        for source_bin, flat in enumerate(flats):
            footprint = Footprint.from_arrays(flat.sigma, flat.mask, pixel_arcmin, core)
            shear = ShearMap.on(footprint, flat.gamma)
            gaussian = (np.sqrt(np.float32(2)) * flat.sigma)[None]
            fields.append(Field(shear, tile.grid.wcs, tile_index, source_bin, gaussian))
    if not fields:
        raise InputError("the observed maps fill too few pixels; lower survey.pixel_arcmin")
    return sphere.notes, fields, []


def _get_tangent_point(field: Field) -> list[float]:
    """Return the tangent point as (lon, lat, x, y). By default it is on the equator."""
    if field.wcs.has_celestial:
        return [*field.wcs.wcs.crval, *(field.wcs.wcs.crpix - 1)]
    ny, nx = field.shear.mask.shape
    return [0, 0, nx / 2, ny / 2]


def _get_file_stamps(catalogue: Catalogue) -> list[object]:
    stamps: list[object] = []
    for path, _ in map(split_name, [*catalogue.files, *catalogue.other_files]):
        with wrap_read_errors(path):
            stamps.append(read_file_stamp(path))
    return stamps
