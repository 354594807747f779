"""Text tables, delimited by commas, semicolons, tabs, bars or spaces, and read in blocks.

The last rows of a file's head determine the delimiter. Each line of names above the rows is a
candidate header, and the caller chooses the one with the names that it needs.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
from pyarrow import compute

from massmap.io.tables import cells, standards, table
from massmap.io.tables.cells import count_numbers, split_line
from massmap.io.tables.table import ColumnRequest, FileTable
from massmap.utils.errors import InputError

_HEAD_SIZE = 500_000  # characters from which the layout is detected
_SAMPLE_ROWS = 50
_MAX_SAMPLED_LINES = 500
_CHARACTERS_PER_ROW = 40
_MIN_CATALOGUE_NUMBERS = 4  # a position and a shape
_UNSPLIT_NUMBERS = re.compile(r"[-+\d.eE]+[,\s][-+\d.eE,\s]*")
_TOTAL_ROW = re.compile(r'[\s,;"]*(total|sum)s?:?"?[,;\t ]', re.IGNORECASE)
_SPREADSHEET_ERRORS = "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"
_UNIT_IN_NAME = re.compile(r"[\[(]([^\[(]*)[\])]$")
_ANGLE_UNITS = "deg", "rad", "arcmin", "arcsec", "hour"


def list_tables(path: Path, names: Sequence[str] | None = None) -> list[FileTable]:
    """Return a table without a header, and one for each candidate header.

    Those are named 0, with columns col1, col2 and so on, and by their line numbers. `names` are
    the columns that will be read, or None for a catalogue.
    """
    head = next(cells.read_line_blocks(path, _HEAD_SIZE), [])
    standard = standards.detect_standard(head)
    if standard and standard not in standards.DELIMITED:
        return [standards.read_in_memory(path, standard)]
    delimiter, sample = _sample_rows(path, head, _MIN_CATALOGUE_NUMBERS if names is None else 1)
    width = mode(map(len, sample))
    min_numbers = min(mode(map(count_numbers, sample)), _MIN_CATALOGUE_NUMBERS)
    is_filled = [any("".join(row[k : k + 1]) for row in sample) for k in range(width)]

    @cache
    def split(line: str) -> list[str]:
        """Return the cells of a line or comment, if their count fits the rows."""
        row = split_line(line.lstrip(" #"), delimiter)
        if delimiter != " ":
            return [] if any(is_filled[len(row) :]) else row
        comma_cells = [] if count_numbers(row) else split_line(line.lstrip(" #"), ",")  # as in KiDS
        return next((option for option in (comma_cells, row) if len(option) == width), [])

    def is_data(line: str) -> bool:
        row = split(line) if _is_row(line) else []
        return count_numbers(row) >= (min_numbers if _has_name(row) else max(min_numbers // 2, 1))

    def is_header(line: str) -> bool:
        return _has_name(row := split(line)) and count_numbers(row) < min_numbers

    first_row = next((n for n, line in enumerate(head) if is_data(line)), len(head))
    columns = [f"col{k + 1}" if is_filled[k] or names is None else "" for k in range(width)]
    if _has_default_pandas_header(map(split, filter(_is_row, head[first_row:][:_SAMPLE_ROWS]))):
        labels = split(head[first_row])
        columns = [c if label else "" for c, label in zip(columns, labels, strict=False)]
        first_row += 1
    reader = _RowReader(path, delimiter, width, columns, first_row, "", names)
    tables = [FileTable("0", columns, reader.read_blocks, {})]
    if standard == "ascii.sextractor" and delimiter in " \t":
        columns, units = standards.parse_sextractor_header(head[: first_row + 1])
        tables.append(FileTable("1", columns, replace(reader, columns=columns).read_blocks, units))
    # A title that holds a number can pass for the first row, and the header then lies below it.
    lines = (n for n, line in enumerate(head[: first_row + _SAMPLE_ROWS]) if is_header(line))
    candidates = [n for n in range(first_row) if is_header(head[n])] or islice(lines, 1)
    for header, n in {tuple(split(head[n])): n for n in candidates}.items():
        units = _parse_units(header, split(head[n + 1]) if n + 1 < first_row else [])
        columns = [c if c in (names or ()) else _UNIT_IN_NAME.sub("", c).strip() for c in header]
        if standard == "ascii.ecsv":
            units = table.parse_yaml_units(standards.extract_ecsv_header(head), columns)
        rows = _RowReader(path, delimiter, max(width, len(header)), columns, n + 1, head[n], names)
        tables.append(FileTable(str(n + 1), columns, rows.read_blocks, units))
    return tables


def _is_row(line: str) -> bool:
    """Return whether `line` is not a comment, and holds more than delimiters and rules."""
    text = line.lstrip()
    if text[:1] == "#":
        return text.startswith(_SPREADSHEET_ERRORS)
    return bool(text.strip(' \t,;|"-=+:`'))


def _has_name(row: list[str]) -> bool:
    """Return whether a cell has a letter, and is neither a number nor a missing value."""
    words = [cell for cell in row if cell.lower() not in cells.KEYWORDS]
    return any(any(map(str.isalpha, word)) and not count_numbers([word]) for word in words)


def _has_default_pandas_header(rows: Iterator[list[str]]) -> bool:
    """Return whether the first row is 0, 1, ... above columns of all floats or all integers."""
    labels = list(filter(None, next(rows, [])))
    if len(labels) < 2 or labels != [str(k) for k in range(len(labels))]:
        return False
    patterns = {tuple(map(str.isdigit, row)) for row in rows}
    return len(patterns) == 1 and not all(*patterns)


def _sample_rows(path: Path, head: list[str], min_numbers: int) -> tuple[str, list[list[str]]]:
    """Return the delimiter, and the cells of the last rows of `head` that hold `min_numbers`."""
    for lines in list(filter(_is_row, head)), head:  # every row label may start with #
        rows = map(_detect_delimiter, lines[:: -1 - len(lines) // _MAX_SAMPLED_LINES])
        numeric = (pair for pair in rows if count_numbers(pair[1]) >= min_numbers)
        if sample := list(islice(numeric, _SAMPLE_ROWS)):
            delimiter = mode(row_delimiter for row_delimiter, _ in sample)
            return delimiter, [row for row_delimiter, row in sample if row_delimiter == delimiter]
    expected = "four numbers, with positions in decimal degrees," if min_numbers > 1 else "numbers"
    raise InputError(
        f"{path} is empty, or has no row of {expected} near its start; give a FITS, HDF5 or "
        "Parquet table, or text saved as UTF-8"
    )


def _detect_delimiter(line: str) -> tuple[str, list[str]]:
    """Return the first delimiter that separates the numbers of `line`, and the cells."""
    for delimiter in filter(line.__contains__, ";\t|,"):
        count = count_numbers(row := split_line(line, delimiter))
        is_unsplit = any(_UNSPLIT_NUMBERS.fullmatch(c) and not count_numbers([c]) for c in row)
        if count >= _MIN_CATALOGUE_NUMBERS or (count and len(row) > 1 and not is_unsplit):
            return delimiter, row
    return " ", split_line(line, " ")


def _parse_units(header: Sequence[str], next_row: list[str]) -> dict[int, str]:
    """Return the units by column index, from brackets in `header` or else from `next_row`."""
    stripped = enumerate(cell.strip("[]()") for cell in next_row)
    units = {k: unit for k, unit in stripped if unit.startswith(_ANGLE_UNITS)}
    return units | {k: unit[1] for k, c in enumerate(header) if (unit := _UNIT_IN_NAME.search(c))}


@dataclass(frozen=True)
class _RowReader:
    """The rows of a file from the index `first_line` on. `names` is None for a catalogue."""

    path: Path
    delimiter: str
    width: int
    columns: list[str]
    first_line: int
    header: str
    names: Sequence[str] | None

    def read_blocks(self, requested: Sequence[ColumnRequest]) -> Iterator[list[np.ndarray]]:
        labels = {k: f"{self.columns[k]} (number {k + 1}) of {self.path}" for k, _ in requested}
        skip = self.first_line
        for lines in cells.read_line_blocks(self.path, _CHARACTERS_PER_ROW * table.BLOCK_ROWS):
            rows = self._select_rows(lines[skip:])
            if skip and self.names is None:  # units and notes may follow a catalogue's header
                rows = list(dropwhile(self._has_no_number, rows))
            skip = max(skip - len(lines), 0)
            if not rows:
                continue
            try:
                text = cells.parse_rows(rows, self.delimiter, self.width, labels)
            except pa.ArrowInvalid:
                rows = [self._pad_row(row) for row in rows]
                text = cells.parse_rows(rows, self.delimiter, self.width, labels)
            numeric = {labels[k]: text[f"f{k}"] for k, as_text in requested if not as_text}
            numbers = cells.parse_numbers(numeric)
            yield [
                np.array(compute.utf8_trim(text[f"f{k}"], ' \t"'), str)
                if as_text
                else numbers[labels[k]]
                for k, as_text in requested
            ]

    def _has_no_number(self, line: str) -> bool:
        return not count_numbers(split_line(line, self.delimiter))

    def _select_rows(self, lines: list[str]) -> list[str]:
        """Drop comments, repeated headers and a final total. An unread first column has labels."""
        lines = [line for line in lines if line != self.header]
        rows = list(filter(_is_row, lines))
        if self.names and self.columns[0].lower() not in map(str.lower, self.names):
            patterns = {_mask_digits(row.split(self.delimiter)[0]) for row in rows}
            rows = [line for line in lines if _is_row(line) or self._has_label(line, patterns)]
        return rows[:-1] if rows and _TOTAL_ROW.match(rows[-1]) else rows

    def _has_label(self, line: str, label_patterns: set[str]) -> bool:
        """Return whether `line` is a row with a label such as #1, and not a "# " comment."""
        row = split_line(line, self.delimiter) if re.match(r" *#+[^#\s]", line) else []
        if len(row) < 2 or (self.delimiter == " " and len(row) != self.width):
            return False
        if (is_row := count_numbers(row) > 0) and _mask_digits(row[0]) in label_patterns:
            raise InputError(
                f"the row {row[0]!r} of {self.path} could be a comment or have that label; "
                "remove the row, or put quotes around its label"
            )
        return is_row

    def _pad_row(self, line: str) -> str:
        """Drop a row's extra empty cells or, outside a catalogue, add its missing last cells."""
        if self.delimiter != " " and line.count(self.delimiter) + 1 == self.width:
            return line
        row = split_line(line, self.delimiter)
        missing = self.width - len(row)
        can_pad = self.names is not None and self.delimiter != " "
        if any(row[self.width :]) or (missing > 0 and not can_pad):
            raise InputError(
                f"the row {line[:60]!r} of {self.path} does not have {self.width} cells; write "
                "nan for a missing value, and put quotes around a cell that holds the delimiter"
            )
        return line.rsplit(self.delimiter, max(-missing, 0))[0] + self.delimiter * missing


def _mask_digits(label: str) -> str:
    """Return the pattern that labels such as run1 and run22 share."""
    return re.sub(r"\d+", "0", label.strip('# "'))
