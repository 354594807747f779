"""The decoder, the parser and the number conversion that every text table goes through."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv

from massmap.io.tables.table import open_bytes
from massmap.utils.errors import InputError

_MAX_LINE_LENGTH = 100_000
_NUMBER = re.compile(r"[+\-\u2212]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eEdD][+\-\u2212]?\d+)?")
# A comma that cannot be a thousands separator.
_DECIMAL_COMMA = r",(\d{0,2}\s*$|\d{4}|\d*[eEdD])|(^|\D)0?,|\d{4},"
_MISSING = ["", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--"]
KEYWORDS = dict.fromkeys(_MISSING, "nan") | {"true": "1", "false": "0"}
_SPELLINGS = {",": ".", "d": "e", "\u2212": "-"}  # decimal comma, Fortran exponent, minus sign


def read_line_blocks(path: Path, block_size: int) -> Iterator[list[str]]:
    """Yield the lines of a UTF-8 file, about `block_size` characters at a time."""
    with io.TextIOWrapper(open_bytes(path), "utf-8-sig", "replace") as file:
        while text := file.read(block_size) + file.readline(_MAX_LINE_LENGTH + 1):
            lines = text.removesuffix("\n").split("\n")
            if "\0" in text:
                raise InputError(f"{path} is not UTF-8 text, FITS, HDF5 or Parquet; convert it")
            if max(map(len, lines)) > _MAX_LINE_LENGTH:
                raise InputError(f"{path} has a line of over {_MAX_LINE_LENGTH:,} characters")
            yield lines


def parse_rows(rows: list[str], delimiter: str, width: int, indices: Iterable[int]) -> pa.Table:
    """Parse the columns at `indices` as strings, named f0, f1 and so on.

    Every row must have `width` cells, or as many as the first row if `width` is 0.
    """
    if delimiter == " ":
        rows = [" ".join(_split_whitespace(row)) for row in rows]
    text = "\n".join([*rows, ""])
    if '"' in text and f"{delimiter} " in text:  # pyarrow needs a quote right after a delimiter
        text = re.sub(f'(?<=[{delimiter}]) +"', '"', text)
    types = {f"f{k}": pa.string() for k in indices}
    names = [f"f{k}" for k in range(width)]
    return csv.read_csv(
        pa.py_buffer(text.encode()),
        csv.ReadOptions(column_names=names, autogenerate_column_names=not width),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        csv.ConvertOptions(column_types=types, include_columns=list(types) if width else []),
    )


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the trimmed cells of `line`, whose last cell may continue on the next line."""
    if '"' not in line:  # a pyarrow call takes 0.3 ms, and a suite has thousands of files
        row = _split_whitespace(line) if delimiter == " " else line.split(delimiter)
        return [cell.strip() for cell in row]
    indices = range(line.count(delimiter) + len(line.split()) + 1)
    try:
        parsed = parse_rows([line + '"' * (line.count('"') % 2)], delimiter, 0, indices)
    except pa.ArrowInvalid:  # an unclosed quote
        return []
    return [column[0].as_py().strip() for column in parsed.columns]


def _split_whitespace(line: str) -> list[str]:
    return line.strip().partition(" #")[0].split()


def count_numbers(cells: Iterable[str]) -> int:
    """Count the cells that hold a finite number, with a decimal point or comma."""
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def parse_numbers(columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Convert named string columns to float64, with NaN for a missing value."""
    try:
        return {name: compute.cast(c, pa.float64()).to_numpy() for name, c in columns.items()}
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        pass  # Some cell is not a plain number, so all columns take the slow path.

    def find_matches(pattern: str) -> list[str]:
        matches = {name: compute.match_substring_regex(c, pattern) for name, c in columns.items()}
        return [name for name, match in matches.items() if compute.any(match).as_py()]

    comma_columns = find_matches(",")
    if comma_columns and ((has_points := find_matches(r"\.")) or not find_matches(_DECIMAL_COMMA)):
        cause = "they could mark decimals or thousands"
        if has_points:
            cause = "the table mixes them with points"
        raise InputError(
            f"the column {comma_columns[0]} has commas, and {cause}; write every number with a "
            "decimal point and no thousands separator"
        )
    return {name: _normalise_numbers(name, cells) for name, cells in columns.items()}


def _normalise_numbers(name: str, cells: Any) -> np.ndarray:
    """Convert a column that has `KEYWORDS` or `_SPELLINGS`."""
    text = compute.ascii_lower(compute.utf8_trim_whitespace(cells))
    keyword = compute.index_in(text, pa.array(list(KEYWORDS)))
    text = compute.coalesce(compute.take(pa.array(list(KEYWORDS.values())), keyword), text)
    for spelling, standard in _SPELLINGS.items():
        text = compute.replace_substring(text, spelling, standard)
    try:
        return text.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        valid_pattern = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
        index = compute.index(compute.match_substring_regex(text, valid_pattern), False).as_py()
        raise InputError(
            f"the column {name} has a cell that starts with {str(cells[index]).strip():.40} and "
            "is not a number; correct that row, and write nan for a missing value"
        ) from None
