"""HDF5 datasets that select a catalogue's rows, by index or with a mask."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from massmap.io.paths import split_name
from massmap.io.tables import detect_format, wrap_read_errors
from massmap.io.tables.hdf5 import open_hdf5
from massmap.utils.errors import InputError


@dataclass(frozen=True)
class RowList:
    """The rows that one dataset selects.

    Attributes:
        source: The dataset, as NAME or FILE:NAME.
        indices: The sorted zero-based row indices.
        mask_length: The length of the dataset if it is a mask, or else None.
    """

    source: str
    indices: np.ndarray
    mask_length: int | None = None

    def select_block(self, start: int, row_count: int) -> np.ndarray:
        """Return the mask of the selected rows in the block that begins at row `start`."""
        first, last = np.searchsorted(self.indices, [start, start + row_count])
        mask = np.zeros(row_count, bool)
        mask[self.indices[first:last] - start] = True
        return mask

    def require_row_count(self, row_count: int, path: Path) -> None:
        """Raise InputError if the dataset cannot belong to a table of `row_count` rows."""
        if self.mask_length not in (None, row_count):
            problem = f"the mask {self.source} has {self.mask_length:,} entries"
        elif len(self.indices) and self.indices[-1] >= row_count:
            problem = f"the list of rows {self.source} reaches index {self.indices[-1]:,}"
        else:
            return
        raise InputError(
            f"{problem}, but the table in {path} has {row_count:,} rows; give the list that "
            "belongs to it, with indices from 0"
        )


def has_row_list(catalogue_path: Path, source: str) -> bool:
    """Return whether `source` names a 1-D numeric HDF5 dataset."""
    path, name = _locate_dataset(catalogue_path, source)
    if detect_format(path) != "hdf5":
        return False
    with wrap_read_errors(path), open_hdf5(path) as file:
        item = file.get(name)
        return isinstance(item, h5py.Dataset) and item.ndim == 1 and item.dtype.kind in "biuf"


def read_row_list(catalogue_path: Path, source: str) -> RowList:
    """Read the dataset `source`, which is NAME in the catalogue's file, or FILE:NAME."""
    path, name = _locate_dataset(catalogue_path, source)
    if not has_row_list(catalogue_path, source):
        raise InputError(
            f"{path} has no list of rows at {name}; name an HDF5 dataset of row indices with "
            "--rows NAME or --rows FILE:NAME"
        )
    with wrap_read_errors(path), open_hdf5(path) as file:
        values = file[name][:]
    if _is_mask(values):
        return RowList(source, np.flatnonzero(values), len(values))
    values.sort()
    # A column of flags or bin labels has few distinct values, whereas indices are mostly distinct.
    repeat_count = np.count_nonzero(values[1:] == values[:-1])
    is_index = (values >= 0) & (values < np.iinfo(int).max) & (values == np.floor(values))
    if 2 * repeat_count > len(values) or not is_index.all():
        raise InputError(
            f"{source} has values from {values[0]:g} to {values[-1]:g}, with {repeat_count:,} "
            "repeats; --rows needs distinct integer indices from 0, or a mask of 0 and 1; use "
            "--cut for a column of flags or labels"
        )
    return RowList(source, values.astype(int, copy=False))


def _locate_dataset(catalogue_path: Path, source: str) -> tuple[Path, str]:
    path, name = split_name(source)
    return (catalogue_path, source) if name is None else (path, name)


def _is_mask(values: np.ndarray) -> bool:
    """Return whether the values are booleans, 0 and 1, or the 0 and 255 of an 8-bit image."""
    if values.dtype == bool:
        return True
    true_value = 255 if values.dtype == np.uint8 and 255 in values else 1
    return len(values) > 2 and bool(((values == 0) | (values == true_value)).all())
