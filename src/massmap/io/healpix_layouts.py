"""The HEALPix maps in a file: FITS tables, TXPipe's HDF5 groups, and healsparse."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from massmap.core.healpix import MAX_NSIDE, infer_nside
from massmap.core.spherical_shear import UNSEEN
from massmap.io.paths import sort_naturally
from massmap.io.tables import detect_format, wrap_read_errors
from massmap.io.tables.fits import open_fits
from massmap.utils.errors import InputError
from massmap.utils.hashing import read_file_stamp

MAX_STORED_NSIDE = 16_384  # such a map is only ever read in parts, and averaged down
_TXPIPE_NAME = re.compile(r"(.+)_(\d+|2D)")  # such as g1_0; 2D combines the source bins


@dataclass(frozen=True)
class MapEntry:
    """The metadata of one HEALPix map in a file.

    Attributes:
        name: A name that selects only this map in FILE:NAME.
        aliases: Other names that select it, such as those of its column and its table.
        table: A key that the maps of one source bin share.
        column: The name that indicates its role, such as "g1" or "mask".
        location: The index of its FITS extension, or the path of its HDF5 group.
        field: Its column or record field at that location; empty if there are none.
        is_declared: Whether the file states that the pixels are HEALPix.
        has_nside: Whether the file states their nside.
        system: The letter of its coordinates, such as C or G; empty if it states none.
        convention: Its POLCCONV card: "COSMO" for HEALPix's sign of U, "IAU" for the opposite.
    """

    name: str
    aliases: tuple[str, ...]
    table: str
    column: str
    location: str
    field: str
    is_declared: bool = True
    has_nside: bool = True
    system: str = ""
    convention: str = ""


@dataclass(frozen=True)
class HealpixData:
    """A full-sky map in its file's ordering, which is "ring", "nested", or empty if unstated.

    The values may be a memory map or an HDF5 dataset.
    """

    values: Any
    nside: int
    ordering: str


def list_maps(path: Path) -> tuple[MapEntry, ...]:
    """List the maps of a file, in its order. Plain arrays are not listed."""
    with wrap_read_errors(path):
        return _list_maps(path, read_file_stamp(path))


def select_maps(entries: tuple[MapEntry, ...], name: str | None) -> list[MapEntry]:
    """Return the entries with this name, or else with it in another letter case; all for None."""
    if not name:
        return list(entries)
    key = name.strip("/")
    named = [(entry, (entry.name, *entry.aliases)) for entry in entries]
    exact = [entry for entry, names in named if key in names]
    return exact or [entry for entry, names in named if key.lower() in map(str.lower, names)]


@contextmanager
def open_map(path: Path, entry: MapEntry) -> Iterator[HealpixData]:
    """Open one of the maps that `list_maps` lists."""
    label = f"{path}:{entry.name}"
    with wrap_read_errors(path):
        if detect_format(path) == "fits":
            with open_fits(path) as hdus:
                yield _read_extension(hdus, entry, label)
        else:
            from massmap.io.tables.hdf5 import open_hdf5

            with open_hdf5(path) as file:
                yield _read_group(file[entry.location], entry.field, label)


def build_healpix_data(values: Any, header: Mapping, label: str, pixels: Any = None) -> HealpixData:
    """Validate values against the cards NSIDE, ORDERING and BAD_DATA, and fill in a partial map.

    Args:
        values: The value of every pixel, or of each of `pixels`.
        header: The cards, any of which may be absent.
        label: The map's FILE:NAME, for error messages.
        pixels: The pixel indices of a partial map.
    """
    nside = _parse_nside(header.get("NSIDE") or infer_nside(len(values)), label, pixels is not None)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{label} does not hold real numbers; name another column")
    ordering = str(header.get("ORDERING", "")).strip().lower()
    ordering = {"nest": "nested", "undef": ""}.get(ordering, ordering)
    if ordering not in ("", "ring", "nested"):
        raise InputError(f"{label} has ORDERING = {ordering}; set it to RING or NESTED")
    bad_value = float(header.get("BAD_DATA", UNSEEN))
    if not np.isclose(bad_value, UNSEEN):  # UNSEEN is masked later, without a copy of the map
        # A card may have fewer digits than a floating-point value.
        rtol = 1e-6 if values.dtype.kind == "f" else 0
        values = np.where(np.isclose(values, bad_value, rtol, 0), np.float32(np.nan), values)
    pixel_count = 12 * nside**2
    if pixels is not None:
        is_inside = (pixels >= 0) & (pixels < pixel_count)
        if not is_inside.all() or not len(np.unique(pixels)) == len(pixels) == len(values):
            raise InputError(
                f"the PIXEL column of {label} repeats a pixel, or does not fit NSIDE = {nside}; "
                "correct the column or the card"
            )
        partial, values = values, np.full(pixel_count, np.nan, np.float32)
        values[pixels.astype(int)] = partial
    if len(values) != pixel_count:
        raise InputError(
            f"{label} has NSIDE = {nside} and {len(values):,} pixels, where that needs "
            f"{pixel_count:,}; correct the card, or add a PIXEL column for a partial map"
        )
    return HealpixData(values, nside, ordering)


def _parse_nside(card: Any, label: str, is_partial: bool) -> int:
    nside = float(card or 0)
    if not nside.is_integer() or int(nside).bit_count() != 1 or not 0 < nside <= MAX_STORED_NSIDE:
        raise InputError(f"{label} has NSIDE = {card}; give a map at a power of two")
    if is_partial and nside > MAX_NSIDE:
        raise InputError(f"{label} is a partial map above nside {MAX_NSIDE}; degrade it")
    return int(nside)


@lru_cache(maxsize=64)
def _list_maps(path: Path, stamp: object) -> tuple[MapEntry, ...]:
    """Read the metadata. `stamp` makes the cache miss once the file changes."""
    file_format = detect_format(path)
    if file_format == "fits":
        with open_fits(path) as hdus:
            return tuple(_list_extensions(hdus))
    return tuple(_list_groups(path)) if file_format == "hdf5" else ()


def _list_extensions(hdus: fits.HDUList) -> Iterator[MapEntry]:
    has_image = any(hdu.is_image and hdu.shape for hdu in hdus)
    extensions = {
        str(index): (hdu, fields)
        for index, hdu in enumerate(hdus)
        if (fields := _list_fields(hdu))
        and (not has_image or "NSIDE" in hdu.header or _is_declared(hdu))
    }
    for index, (hdu, fields) in extensions.items():
        system = _get_card(hdu, "COORDSYS")
        system = "C" if system.startswith(("C", "EQ", "Q", "ICRS")) else system[:1]
        convention = _get_card(hdu, "POLCCONV") or _get_card(hdu, "POL_CONV")
        metadata = _is_declared(hdu), "NSIDE" in hdu.header, system, convention
        for field in fields:
            column = field or hdu.name
            name = f"{index}/{column}" if len(extensions) > 1 else column
            aliases = column, index, hdu.name, f"{index}/{column}", f"{hdu.name}/{column}"
            yield MapEntry(name, aliases, index, column, index, field, *metadata)


def _get_card(hdu: Any, keyword: str) -> str:
    return str(hdu.header.get(keyword, "")).strip().upper()


def _is_declared(hdu: Any) -> bool:
    return _get_card(hdu, "PIXTYPE") in ("HEALPIX", "HEALSPARSE")


def _list_fields(hdu: Any) -> list[str]:
    """List the columns that hold maps. As in healpy, a table needs no PIXTYPE card."""
    if hdu.is_image:
        return [""] if _get_card(hdu, "PIXTYPE") == "HEALSPARSE" and hdu.name == "SPARSE" else []
    if not isinstance(hdu, fits.BinTableHDU | fits.TableHDU) or not hdu.columns:
        return []
    pixel_column = _find_pixel_column(hdu)
    value_count = hdu.header["NAXIS2"] * int(np.prod(hdu.columns.dtype[0].shape))
    if _is_declared(hdu) or infer_nside(value_count) or (pixel_column and "NSIDE" in hdu.header):
        return [name for name in hdu.columns.names if name != pixel_column]
    return []


def _find_pixel_column(hdu: Any) -> str | None:
    names = hdu.columns.names
    is_explicit = _get_card(hdu, "INDXSCHM") == "EXPLICIT" or _get_card(hdu, "OBJECT") == "PARTIAL"
    default = names[0] if is_explicit else None
    return next((name for name in names if name.upper() == "PIXEL"), default)


def _read_extension(hdus: fits.HDUList, entry: MapEntry, label: str) -> HealpixData:
    hdu = hdus[int(entry.location)]
    header = hdu.header
    values = hdu.data.field(entry.field) if entry.field else hdu.data
    if _get_card(hdu, "PIXTYPE") == "HEALSPARSE":
        return _expand_healsparse(hdus[0].data, values, header, label)
    if isinstance(null := hdu.columns[entry.field].null, int):
        values = np.where(values == null, np.nan, values)
    pixel_column = _find_pixel_column(hdu)
    pixels = np.ravel(hdu.data.field(pixel_column)) if pixel_column else None
    return build_healpix_data(np.asarray(values).ravel(), header, label, pixels)


def _list_groups(path: Path) -> Iterator[MapEntry]:
    import h5py

    from massmap.io.tables.hdf5 import open_hdf5

    with open_hdf5(path) as file:
        locations: list[str] = []
        file.visit(locations.append)
        for location in ("/", *sort_naturally(locations)):
            group = file[location]
            if not isinstance(group, h5py.Group):
                continue
            if "cov_index_map" in group and "sparse_map" not in group:  # healsparse records
                for field in (key for key in group if key != "cov_index_map"):
                    name = f"{location}/{field}".lstrip("/")
                    yield MapEntry(name, (field, location), location, field, location, field)
            elif "cov_index_map" in group or _is_pixel_value_group(group):
                parent, _, base = location.rpartition("/")
                match = _TXPIPE_NAME.fullmatch(base)
                column, suffix = match.groups() if match else (base, "")
                aliases = base, column, parent, suffix, f"{location}/value"
                yield MapEntry(location, aliases, f"{parent}/{suffix}", column, location, "")


def _get_attributes(group: Any) -> dict[str, Any]:
    """Return the attributes of a group and its parent, with upper-case keys and decoded text."""
    items = {**group.parent.attrs, **group.attrs}.items()
    return {k.upper(): v.decode() if isinstance(v, bytes) else v for k, v in items}


def _is_pixel_value_group(group: Any) -> bool:
    if "pixel" not in group or "value" not in group:
        return False
    attributes = _get_attributes(group)
    return "NSIDE" in attributes and attributes.get("PIXELIZATION", "healpix").lower() == "healpix"


def _read_group(group: Any, field: str, label: str) -> HealpixData:
    cards = _get_attributes(group)
    if "cov_index_map" in group:
        names = {"NSIDE": "NSIDE_SPARSE", "BITPACK": "IS_BIT_PACKED", "WIDEMASK": "IS_WIDE_MASK"}
        cards |= {card: cards.get(attribute) for card, attribute in names.items()}
        sparse = group[f"{field}/sparse_map" if field else "sparse_map"]
        return _expand_healsparse(group["cov_index_map"][:], sparse, cards, label)
    if "NEST" in cards:
        cards["ORDERING"] = "nested" if str(cards["NEST"]).lower() in ("true", "1") else "ring"
    return build_healpix_data(group["value"][:].ravel(), cards, label, group["pixel"][:].ravel())


def _expand_healsparse(
    coverage: np.ndarray, sparse: Any, cards: Mapping, label: str
) -> HealpixData:
    """Expand a healsparse map, whose NESTED pixel p is at p + coverage[p // block_size].

    The first block of `sparse` serves every uncovered pixel, and holds each field's sentinel.
    """
    nside = _parse_nside(cards.get("NSIDE"), label, is_partial=True)
    if cards.get("WIDEMASK"):
        raise InputError(f"{label} is a wide mask of bit flags; convert it to a Boolean map")
    values = np.ravel(sparse)
    if cards.get("BITPACK"):
        values = np.unpackbits(values, bitorder="little")
    block_size = 12 * nside**2 // max(len(coverage), 1)
    blocks = coverage // block_size + np.arange(len(coverage))
    if not 0 <= blocks.min() <= blocks.max() < len(values) // block_size:
        raise InputError(f"the coverage map of {label} does not fit its values; save it again")
    header = {"NSIDE": nside, "ORDERING": "nested", "BAD_DATA": values[0]}
    return build_healpix_data(values.reshape(-1, block_size)[blocks].ravel(), header, label)
