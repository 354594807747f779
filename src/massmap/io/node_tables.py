"""A user's table of nodes, and the maps that it lists."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched
from math import prod
from pathlib import Path

import numpy as np
from pydantic import Field

from massmap.io.arrays import ArrayFile, ArrayGeometry
from massmap.io.paths import expand_wildcard, split_name
from massmap.io.small_tables import read_columns
from massmap.utils.errors import InputError, MissingFilesError
from massmap.utils.sections import AbsolutePath, ParameterNames, Section

_MAX_MAP_COUNT = 2_000_000
_MAX_ASPECT_RATIO = 50  # above this aspect ratio, an array is a list of pixels and not a map

_Node = tuple[float, ...]


class MapTable(Section):
    """The settings that locate a table of nodes and its flat maps; see docs/settings.md."""

    table: AbsolutePath
    parameters: ParameterNames
    file: AbsolutePath | None = None
    mask: AbsolutePath | None = None
    labels: list[str] = Field(default=[])
    file_columns: list[str]
    bins_in_array: int


@dataclass(frozen=True, slots=True)
class StoredMap:
    """One map on disk.

    Attributes:
        file, index: Its file, and its index along the leading axes of that array.
        geometry: What the file must have, which is checked when it is read.
        labels: Its own values of the parameters and of any nuisances, by name.
    """

    file: ArrayFile
    index: tuple[int, ...]
    geometry: ArrayGeometry
    labels: Mapping[str, float]

    def read(self, mask: np.ndarray | None = None) -> np.ndarray:
        """Read the map minus its mean. With a mask, the file holds only its pixels, in C order."""
        values = self._read_values()
        return _unpack_pixels((values - values.mean()).astype(np.float32), mask)

    def read_raw(self, mask: np.ndarray | None) -> np.ndarray:
        """Read the map without subtracting its mean."""
        return _unpack_pixels(self._read_values(), mask)

    def _read_values(self) -> np.ndarray:
        values = self.file.read_with_geometry(self.geometry, self.index)
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.file} has NaN or infinite pixels in map {self.index}; replace them"
            )
        return values


def _unpack_pixels(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return values
    kappa = np.zeros(mask.shape, values.dtype)
    kappa[mask] = values
    return kappa


# The maps of one realisation, one for each source bin.
Stack = tuple[StoredMap, ...]


@dataclass(frozen=True)
class ListedMaps:
    """The maps of a suite.

    Attributes:
        stacks: The stacks of each node, in the table's order.
        shape: The shape of one map.
        pixel_arcmin: The pixel size, if the files state one.
        mask: The pixels that the files hold, if they do not hold all.
    """

    stacks: dict[_Node, list[Stack]]
    shape: tuple[int, int]
    pixel_arcmin: float | None
    mask: np.ndarray | None


@dataclass(frozen=True)
class _Entry:
    """Files of one geometry that belong to a row of the table, or the row's part of one file."""

    labels: Mapping[str, float]
    files: Sequence[ArrayFile]
    geometry: ArrayGeometry
    prefix: tuple[int, ...] = ()


def read_nodes(path: Path, names: Sequence[str]) -> np.ndarray:
    """Read these columns of a table, shape (rows, parameters)."""
    columns = read_columns(path, names)
    return np.column_stack([columns[name] for name in names])


def require_files(paths: Iterable[Path]) -> None:
    """Raise MissingFilesError with each of these paths that is not a file."""
    if missing := [str(path) for path in dict.fromkeys(paths) if not path.is_file()]:
        raise MissingFilesError(missing)


def require_distinct_files(table: Path, files: Iterable[ArrayFile]) -> None:
    """Raise InputError if a table lists one of these arrays, given by resolved paths, twice."""
    for file, count in Counter(files).items():
        if count > 1:
            raise InputError(
                f"{table} lists a file more than once, {file}; give each to one row, and check "
                "that no wildcard matches another row's files"
            )


def list_maps(section: MapTable) -> ListedMaps:
    """Find the maps that a table lists. Rows with equal parameters are one node."""
    mask = _read_mask(section.mask) if section.mask else None
    rows_shape, labels = _read_labels(section)
    if section.file:
        columns = [_list_array_entries(ArrayFile.from_location(section.file), rows_shape, labels)]
    else:
        columns = _list_file_entries(section, labels)
    entries = [entry for column in columns for entry in column]
    _require_map_shapes(entries, section.bins_in_array, mask)
    columns_by_node = [_group_by_node(column, section, mask) for column in columns]
    if any(
        len(other[point]) != len(own)
        for other in columns_by_node
        for point, own in columns_by_node[0].items()
    ):
        raise InputError(f"the source bins of a row of {section.table} must have equally many maps")
    maps = {}
    for point in columns_by_node[0]:
        by_column = [column[point] for column in columns_by_node]
        maps[point] = [sum(bins, ()) for bins in zip(*by_column, strict=True)]
    ny, nx = entries[0].geometry.shape[-2:] if mask is None else mask.shape
    return ListedMaps(maps, (ny, nx), _get_common_pixel_arcmin(entries), mask)


def _read_mask(path: Path) -> np.ndarray:
    mask = ArrayFile.from_location(path).read() > 0.5
    if mask.ndim != 2:
        raise InputError(f"{path} has shape {mask.shape}; give a mask with a map's two axes")
    return mask


def _read_labels(section: MapTable) -> tuple[tuple[int, ...], list[dict[str, float]]]:
    """Return the shape in which the table's rows are arranged, and the named values of each."""
    if section.table.suffix.lower() != ".npy":
        names = list(dict.fromkeys([*section.parameters, *section.labels]))
        values = read_nodes(section.table, names)
    else:
        values = ArrayFile(section.table).read()
        names = section.labels or section.parameters
        if not section.file:
            raise InputError(
                f"{section.table} cannot name files; give the maps' array as maps.file"
            )
        if values.ndim < 2 or values.shape[-1] < len(names) or not np.isfinite(values).all():
            raise InputError(
                f"{section.table} has shape {values.shape}; give finite values of "
                f"{', '.join(names)} along its last axis"
            )
        if missing := set(section.parameters) - set(names):
            raise InputError(f"maps.labels lacks {min(missing)}; name the table's columns in order")
        names = [*names, *(f"col{k + 1}" for k in range(len(names), values.shape[-1]))]
    rows = values.reshape(-1, len(names)).tolist()
    return values.shape[:-1], [dict(zip(names, row, strict=True)) for row in rows]


def _list_array_entries(
    file: ArrayFile, rows_shape: tuple[int, ...], labels: list[dict[str, float]]
) -> list[_Entry]:
    require_files([file.path])
    geometry = file.read_geometry()
    if geometry.shape[: len(rows_shape)] != rows_shape:
        rows = " x ".join(map(str, rows_shape))
        raise InputError(f"{file} has {geometry}; give an entry for each of the {rows} rows")
    indices = zip(labels, np.ndindex(rows_shape), strict=True)
    return [_Entry(row, [file], geometry, index) for row, index in indices]


def _list_file_entries(section: MapTable, labels: list[dict[str, float]]) -> list[list[_Entry]]:
    """Return the entries of each column of files.

    A wildcard may match a million files of one map each. Only the first of those is opened here,
    and the others are checked against it when they are used.
    """
    table = read_columns(section.table, section.parameters, section.file_columns)
    columns = [
        [_find_files(section.table.parent, c) for c in table[name]] for name in section.file_columns
    ]
    cells = [files for column in columns for files in column]
    require_files(files[0].path for files in cells)
    require_distinct_files(section.table, [file for files in cells for file in files])
    stack_ndim = (1 if section.mask else 2) + (section.bins_in_array > 1)

    def list_entries(row: dict[str, float], files: list[ArrayFile]) -> list[_Entry]:
        first = files[0].read_geometry()
        if len(first.shape) <= stack_ndim:
            return [_Entry(row, files, first)]
        others = (_Entry(row, [file], file.read_geometry()) for file in files[1:])
        return [_Entry(row, files[:1], first), *others]

    return [
        [
            entry
            for row, files in zip(labels, column, strict=True)
            for entry in list_entries(row, files)
        ]
        for column in columns
    ]


def _find_files(directory: Path, cell: str) -> list[ArrayFile]:
    pattern, name = split_name(cell, directory)
    resolve = cache(Path.resolve)
    paths = expand_wildcard(pattern, directory)
    if len(paths) == 1:
        return [ArrayFile(paths[0].resolve(), name)]
    return [ArrayFile(resolve(path.parent) / path.name, name) for path in paths]


def _get_leading_shape(entry: _Entry, mask: np.ndarray | None) -> tuple[int, ...]:
    """Return the axes of an entry's array that index its maps."""
    return entry.geometry.shape[len(entry.prefix) : -2 if mask is None else -1]


def _require_map_shapes(entries: list[_Entry], bin_count: int, mask: np.ndarray | None) -> None:
    """Raise InputError unless the arrays hold maps of one shape, and at most `_MAX_MAP_COUNT`."""
    first = entries[0]
    count = 0
    pixel_count = None if mask is None else int(mask.sum())
    for entry in entries:
        prefix = f"{entry.files[0]} has shape {entry.geometry.shape}"
        sides = entry.geometry.shape[len(entry.prefix) :][-2:]
        if mask is not None:
            if sides[-1:] != (pixel_count,):
                raise InputError(
                    f"{prefix}; its last axis must be the mask's {pixel_count:,} pixels"
                )
        elif len(sides) < 2 or max(sides) > _MAX_ASPECT_RATIO * min(sides):
            raise InputError(
                f"{prefix}, which does not end in a map's two axes; if it holds only observed "
                "pixels, give their mask as maps.mask"
            )
        elif sides != first.geometry.shape[-2:]:
            raise InputError(
                f"{prefix}, and {first.files[0]} {first.geometry.shape}; give maps of one shape"
            )
        leading = _get_leading_shape(entry, mask)
        if bin_count > 1 and leading[-1:] != (bin_count,):
            raise InputError(f"{prefix}; its axes must end in ({bin_count} bins, y, x)")
        count += prod(leading) * len(entry.files)
        if count > _MAX_MAP_COUNT:
            raise InputError(
                f"{prefix}, which exceeds the limit of {_MAX_MAP_COUNT:,} maps; put the map's axes "
                "last, or list fewer files"
            )


def _group_by_node(
    entries: Sequence[_Entry], section: MapTable, mask: np.ndarray | None
) -> dict[_Node, list[Stack]]:
    stacks: dict[_Node, list[Stack]] = {}
    for entry in entries:
        indices = [entry.prefix + index for index in np.ndindex(_get_leading_shape(entry, mask))]
        maps = [StoredMap(f, i, entry.geometry, entry.labels) for f in entry.files for i in indices]
        point = tuple(entry.labels[name] for name in section.parameters)
        stacks.setdefault(point, []).extend(batched(maps, section.bins_in_array, strict=True))
    return stacks


def _get_common_pixel_arcmin(entries: Sequence[_Entry]) -> float | None:
    stated = {e.geometry.pixel_arcmin: e.files[0] for e in entries if e.geometry.pixel_arcmin}
    if stated and max(stated) > 1.01 * min(stated):
        raise InputError(
            f"{stated[min(stated)]} has pixels of {min(stated):g}', and {stated[max(stated)]} of "
            f"{max(stated):g}'; give maps of one scale"
        )
    return next(iter(stated), None)
