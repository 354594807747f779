"""The table type that every format's reader returns, and the conversion of its columns."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from massmap.utils.errors import InputError

BLOCK_ROWS = 500_000
_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}


class ColumnRequest(NamedTuple):
    """The index of a column to read, and whether to read it as text instead of as numbers."""

    column_index: int
    as_text: bool = False


@dataclass(frozen=True)
class FileTable:
    """Named columns on disk.

    Attributes:
        name: The table's location in its file: an extension, an HDF5 path, or its header's line.
        columns: The names of the columns.
        read_blocks: Yields the requested columns in blocks of rows. A missing number is NaN.
        units: The units of the columns that state one, by column index.
    """

    name: str
    columns: Sequence[str]
    read_blocks: Callable[[Sequence[ColumnRequest]], Iterator[list[np.ndarray]]]
    units: dict[int, str]

    def find_indices(self, name: str) -> list[int]:
        """Return the indices of the columns with this name, or else with it in another case."""
        exact = [k for k, column in enumerate(self.columns) if column == name]
        lowered = name.lower().lstrip("/")
        return exact or [k for k, c in enumerate(self.columns) if c.strip().lower() == lowered]

    def count_matches(self, names: Sequence[str]) -> int:
        """Count the `names` that match a column."""
        return sum(bool(self.find_indices(name)) for name in names)

    def read(self, requested: Sequence[ColumnRequest]) -> list[np.ndarray]:
        """Read all rows of the requested columns."""
        blocks = list(self.read_blocks(requested)) or [[np.empty(0)] * len(requested)]
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]


def open_bytes(path: Path) -> BinaryIO:
    """Open the file for binary reading, and decompress it if its suffix requires."""
    return _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")


def is_compressed(path: Path) -> bool:
    """Return whether the name ends in .gz, .xz or .bz2."""
    return path.suffix.lower() in _DECOMPRESSORS


def convert_column(values: np.ndarray, column: str, as_text: bool) -> np.ndarray:
    """Copy a column as trimmed text, or else as native float64."""
    if values.ndim != 1 or values.dtype.kind not in "biufOSU":
        raise InputError(f"the column {column} does not hold one number a row; name another")
    if values.dtype.kind in "biuf" and not as_text:
        return values.astype(float)
    if values.dtype.kind in "iuf":
        raise InputError(f"the column {column} holds numbers; compare it with a number")
    if values.dtype.kind == "S" or (len(values) and isinstance(values[0], bytes)):
        values = np.char.decode(values.astype(bytes), "utf-8", "replace")
    text = np.char.strip(values.astype(str))
    if as_text:
        return text
    from massmap.io.tables.cells import parse_numbers  # pyarrow is slow to import

    return parse_numbers({column: text})[column]


def parse_yaml_units(lines: Iterable[str], columns: Sequence[str]) -> dict[int, str]:
    """Return the units by column index, from the YAML header that astropy writes."""
    from astropy.table.meta import get_header_from_yaml

    units = {c["name"]: c.get("unit") for c in get_header_from_yaml(lines)["datatype"]}
    return {k: units[name] for k, name in enumerate(columns) if units.get(name)}


def format_names(names: Sequence[str]) -> str:
    """Join the first 20 names, for an error message."""
    return ", ".join(name[:60] for name in names[:20]) + (", ..." if len(names) > 20 else "")
