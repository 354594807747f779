"""FITS tables."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from massmap.io.tables import table
from massmap.io.tables.table import (
    ColumnRequest,
    FileTable,
    convert_column,
    is_compressed,
    open_bytes,
)


@contextmanager
def open_fits(path: Path) -> Iterator[fits.HDUList]:
    """Open a file without astropy's warnings about its header."""
    source: Path | io.BytesIO = path
    if path.suffix.lower() == ".xz":  # each backward seek would decompress it again
        with open_bytes(path) as file:
            source = io.BytesIO(file.read())
    with (
        warnings.catch_warnings(action="ignore", category=AstropyWarning),
        fits.open(source) as hdus,
    ):
        yield hdus


def list_tables(path: Path) -> list[FileTable]:
    """Return a `FileTable` for each table extension of the file, named by its number."""
    with open_fits(path) as hdus:
        return [
            FileTable(
                str(i),
                hdu.columns.names,
                partial(_read_blocks, path, i, hdu.header["NAXIS2"]),
                {k: unit for k, unit in enumerate(hdu.columns.units) if unit},
            )
            for i, hdu in enumerate(hdus)
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU)
        ]


def _read_blocks(
    path: Path, hdu_index: int, row_count: int, requested: Sequence[ColumnRequest]
) -> Iterator[list[np.ndarray]]:
    """Yield the requested columns of one extension, a block of rows at a time.

    The file is opened for each block, as closing frees the pages of its memory map.
    A compressed file has no such map, so it is read in one call.
    """
    rows_per_open = max(row_count, 1) if is_compressed(path) else table.BLOCK_ROWS
    for first in range(0, row_count, rows_per_open):
        with open_fits(path) as hdus:
            data = hdus[hdu_index].data[first : first + rows_per_open]
        for start in range(0, len(data), table.BLOCK_ROWS):
            block = data[start : start + table.BLOCK_ROWS]
            yield [_read_column(block, *request) for request in requested]


def _read_column(rows: fits.FITS_rec, index: int, as_text: bool) -> np.ndarray:
    column = rows.columns[index]
    values = convert_column(np.asarray(rows.field(index)), column.name, as_text)
    if isinstance(column.null, int):
        values[values == column.null * (column.bscale or 1) + (column.bzero or 0)] = np.nan
    return values
