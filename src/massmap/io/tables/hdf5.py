"""HDF5 tables: a compound dataset, or a group with one dataset for each column."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from massmap.io.tables import table
from massmap.io.tables.table import ColumnRequest, FileTable, convert_column, parse_yaml_units
from massmap.utils.errors import InputError


def open_hdf5(path: Path) -> h5py.File:
    """Open a file for reading without a lock, which many clusters' file systems do not support."""
    # HDF5 refuses to open a file without a lock if this process already holds it with one.
    open_ids = h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
    for file in map(h5py.File, open_ids):
        if Path(file.filename).exists() and path.samefile(file.filename):
            return h5py.File(file.id.reopen())
    return h5py.File(path, locking=False)


def list_tables(path: Path) -> list[FileTable]:
    """Return a table for each compound dataset or group, named by its path; follow links."""
    tables = []
    with open_hdf5(path) as file:
        for name, columns in _find_tables(file, "", ()):
            if columns:
                reader = partial(_read_blocks, path, name, columns)
                tables.append(FileTable(name, columns, reader, _read_units(file, name, columns)))
    return tables


def _read_units(file: h5py.File, name: str, columns: list[str]) -> dict[int, str]:
    """Read the columns' units from astropy's YAML header, or from the datasets' attributes."""
    if (header := file.get(f"{name}.__table_column_meta__")) is not None:
        return parse_yaml_units([line.decode() for line in header[:]], columns)
    item = file[name]
    if isinstance(item, h5py.Group):
        units = ["".join(_get_unit_attribute(item[column])) for column in columns]
    else:
        units = _get_unit_attribute(item)
    return {k: unit for k, unit in enumerate(units) if unit} if len(units) == len(columns) else {}


def _get_unit_attribute(dataset: h5py.Dataset) -> list[str]:
    keys = [key for key in dataset.attrs if key.lower() in ("unit", "units")]
    values = np.ravel(dataset.attrs[keys[0]] if keys else [])
    return [v.decode() if isinstance(v, bytes) else str(v) for v in values]


def _find_tables(group: h5py.Group, name: str, ancestors: tuple) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the columns of each table within a group.

    `ancestors` are the enclosing groups; a link to one of them is not followed.
    """
    columns = []
    for key, item in group.items():
        item_path = f"{name}/{key}".lstrip("/")
        if isinstance(item, h5py.Group) and item not in (*ancestors, group):
            yield from _find_tables(item, item_path, (*ancestors, group))
        elif isinstance(item, h5py.Dataset) and item.ndim == 1:
            if item.dtype.names:
                yield item_path, list(item.dtype.names)
            else:
                columns.append(key)
    yield name or "/", columns


def _read_blocks(
    path: Path, name: str, columns: list[str], requested: Sequence[ColumnRequest]
) -> Iterator[list[np.ndarray]]:
    with open_hdf5(path) as file:
        item, names = file[name], [columns[k] for k, _ in requested]
        sources = [item[n] if isinstance(item, h5py.Group) else item.fields(n) for n in names]
        if len({len(source) for source in sources}) > 1:
            raise InputError(f"the columns {', '.join(names)} of {path} differ in length")
        for start in range(0, len(sources[0]), table.BLOCK_ROWS):
            rows = slice(start, start + table.BLOCK_ROWS)
            yield [
                convert_column(source[rows], columns[k], as_text)
                for source, (k, as_text) in zip(sources, requested, strict=True)
            ]
