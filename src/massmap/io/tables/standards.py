"""Text formats that describe their own columns, which astropy reads."""

import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from massmap.io.tables.cells import read_line_blocks
from massmap.io.tables.table import ColumnRequest, FileTable, convert_column, open_bytes

# astropy's name for each format, and the pattern that identifies it.
_SIGNATURES = {
    "ascii.ecsv": r"\A# %ECSV",
    "ascii.sextractor": r"\A# +1 +[A-Za-z]\S*( .*)?\n# +\d+ +[A-Za-z]",
    "ascii.ipac": r"^\|.*\|\s*\n\|[ -]*(double|float|real|int|long|char)\b",
    "ascii.cds": r"^Byte-by-byte Description",
    "ascii.latex": r"^\\begin\{tabular\}",
    "votable": r"<VOTABLE",
}
# The rows of these are plain delimited text, so they can be read in blocks.
DELIMITED = "ascii.ecsv", "ascii.sextractor"


def detect_standard(head: Sequence[str]) -> str | None:
    """Return astropy's name for the format that the first lines declare, or None."""
    text = "\n".join(head[:1000])
    return next((name for name, regex in _SIGNATURES.items() if re.search(regex, text, re.M)), None)


def parse_sextractor_header(lines: list[str]) -> tuple[list[str], dict[int, str]]:
    """Return the names and units of the columns, from the header and one row."""
    table = _read_with_astropy([*filter(_is_comment, lines), lines[-1]], "ascii.sextractor")
    return table.colnames, _get_units(table)


def extract_ecsv_header(head: list[str]) -> list[str]:
    """Return the lines of YAML in the comments at the start of an ECSV file."""
    return [line[2:] for line in takewhile(_is_comment, head[1:]) if line[:2] != "##"]


def read_in_memory(path: Path, standard: str) -> FileTable:
    """Read the file's table into memory."""
    with open_bytes(path) as file:
        lines = chain.from_iterable(read_line_blocks(path, -1))
        table = _read_with_astropy(file if standard == "votable" else list(lines), standard)

    def read_column(index: int, as_text: bool) -> np.ndarray:
        stored = table.columns[index]
        values = convert_column(np.asarray(stored), stored.name, as_text)
        return np.where(np.ma.getmaskarray(stored), "" if as_text else np.nan, values)

    def read_blocks(requested: Sequence[ColumnRequest]) -> Iterator[list[np.ndarray]]:
        yield [read_column(*request) for request in requested]

    return FileTable("1", table.colnames, read_blocks, _get_units(table))


def _is_comment(line: str) -> bool:
    return line.startswith("#")


def _read_with_astropy(source: Any, standard: str) -> Any:
    import astropy.table  # It is slow to import, and plain text does not need it.

    with warnings.catch_warnings(action="ignore"):
        return astropy.table.Table.read(source, format=standard)


def _get_units(table: Any) -> dict[int, str]:
    units = (getattr(column, "unit", None) for column in table.itercols())
    return {k: str(unit) for k, unit in enumerate(units) if unit is not None and str(unit)}
