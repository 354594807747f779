"""The rows of a catalogue that pass its cuts and have usable values."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.columns import ColumnRoles, find_columns
from massmap.io.tables import wrap_read_errors
from massmap.io.tables.table import ColumnRequest
from massmap.utils.errors import InputError

_COMPARISONS: dict[str, Callable[[np.ndarray, Any], np.ndarray]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_CUT = re.compile(
    rf"\s*(?P<column>[^<>=!]+?)\s*(?P<comparison>{'|'.join(_COMPARISONS)})\s*"
    r"""(?:(?P<number>[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)|(?P<truth>true|false)"""
    r"""|(?P<text>'[^']*'|"[^"]*"|[^\s<>=!'"&|,]+))\s*""",
    re.IGNORECASE,
)

# No ellipticity is this large, so such a value (-99, for example) marks a missing one.
PLACEHOLDER_SHAPE = 8
_PLACEHOLDER_CALIBRATION = 90  # the response of a single galaxy can reach tens

_Block = dict[ColumnRequest, np.ndarray]


@dataclass(frozen=True)
class Cut:
    """A comparison of a named column with a number or with text."""

    column: str
    comparison: str
    value: float | str

    @staticmethod
    def parse(cut: str) -> Cut:
        """Parse a comparison such as "flags == 0" or "step == noshear". Text may be in quotes."""
        match = _CUT.fullmatch(cut)
        if not match or (match["text"] and match["comparison"] not in ("==", "!=")):
            raise InputError(
                f"the cut {cut!r} is not like 'flags == 0'; make one test of a number with one of "
                f"{' '.join(_COMPARISONS)}, or of text with == or !="
            )
        if match["text"]:
            text = normalize("NFKC", match["text"].strip("'\""))
            return Cut(match["column"], match["comparison"], text)
        number = match["number"] or match["truth"].lower() == "true"
        return Cut(match["column"], match["comparison"], float(number))

    def evaluate_column(self, values: np.ndarray) -> np.ndarray:
        """Return True for each value that satisfies the comparison."""
        if isinstance(self.value, str):  # Unicode has several encodings of one accented letter
            values = np.array([normalize("NFKC", text) for text in values.tolist()], str)
        elif self.value % 1:
            # 0.3 in a single-precision file equals a limit of 0.3.
            values = np.where(values == float(np.float32(self.value)), self.value, values)
        return _COMPARISONS[self.comparison](values, self.value)


def list_optional_cuts(catalogue: Catalogue, columns: ColumnRoles) -> list[str]:
    """Return the survey's `cuts_where_present` whose columns this table has."""
    return [c for c in catalogue.cuts_where_present if columns.has_column(Cut.parse(c).column)]


@dataclass(frozen=True)
class RowBlock:
    """A block of usable rows.

    Attributes:
        roles: The values of each role; the weight is 1 where the file has none.
        extras: The values of the extra columns, by name.
        cut_count, dropped_count: The numbers of rows that failed a cut, and of other rows that had
            a missing value or no weight.
        columns: The table that the block comes from.
    """

    roles: dict[str, np.ndarray]
    extras: dict[str, np.ndarray]
    cut_count: int
    dropped_count: int
    columns: ColumnRoles

    @cached_property
    def shape(self) -> np.ndarray:
        """The shapes e1 + i e2, as the file has them."""
        return self.roles["e1"] + 1j * self.roles["e2"]


class RowSelection:
    """An iterable of a catalogue's usable `RowBlock`, which reads the files again on each pass.

    `extra_names` are the columns to read besides the positions, shapes, weights and redshifts.

    Attributes:
        columns: The table and roles of the first file. Every file has the same roles.
    """

    def __init__(self, catalogue: Catalogue, extra_names: Sequence[str]):
        self._files = [_FileSelection(path, catalogue, extra_names) for path in catalogue.files]
        self._z_range = catalogue.z_range
        first = self._files[0]
        self.columns = first.columns
        for file in self._files:
            if file.columns.roles.keys() != first.columns.roles.keys():
                raise InputError(
                    f"{first.path} has {first.columns}, but {file.path} has {file.columns}; give "
                    "files with the same columns, or name them with --column"
                )

    def __iter__(self) -> Iterator[RowBlock]:
        for file in self._files:
            with wrap_read_errors(file.path):
                yield from file

    def drop_shapes(self, placeholders: np.ndarray) -> None:
        """Treat these values of e1 + i e2 as missing in later passes."""
        for file in self._files:
            file.placeholders = placeholders

    def build_empty_error(self) -> InputError:
        """Return the error for a catalogue without one usable row."""
        z_clause = " and {:g} < z <= {:g},".format(*self._z_range) if self._z_range else ""
        source = f"the {len(self._files)} files" if len(self._files) > 1 else self._files[0].path
        return InputError(
            f"every pixel is masked: no row of {source} passes the cuts{z_clause} with finite "
            "values and a weight above zero; check the cuts and the weight column"
        )


class _FileSelection:
    """The part of a `RowSelection` that lies in one file."""

    def __init__(self, path: Path, catalogue: Catalogue, extra_names: Sequence[str]):
        cuts = [Cut.parse(cut) for cut in catalogue.cuts]
        self.path = path
        self.placeholders = np.empty(0, complex)
        names = [*extra_names, *(cut.column for cut in cuts)]
        self.columns = columns = find_columns(path, catalogue, names)
        cuts += map(Cut.parse, list_optional_cuts(catalogue, columns))
        self._cuts = [
            (ColumnRequest(columns.find_index(cut.column), isinstance(cut.value, str)), cut)
            for cut in cuts
        ]
        if catalogue.z_range:
            z = ColumnRequest(columns.roles["z"])
            low, high = map(float, catalogue.z_range)
            self._cuts += [(z, Cut("z", ">", low)), (z, Cut("z", "<=", high))]
        self._roles = {role: ColumnRequest(index) for role, index in columns.roles.items()}
        self._extras = {name: ColumnRequest(columns.find_index(name)) for name in extra_names}
        self._required = {*self._roles.values(), *self._extras.values()}
        # In HDF5 and Parquet, astropy marks missing values in a column of their own.
        masks = (f"{columns.table.columns[index]}.mask" for index, _ in self._required)
        self._masks = [ColumnRequest(columns.find_index(n)) for n in masks if columns.has_column(n)]
        self._row_lists = []
        if catalogue.row_lists:
            from massmap.io.row_lists import read_row_list  # h5py is slow to import

            self._row_lists = [read_row_list(path, source) for source in catalogue.row_lists]

    def __iter__(self) -> Iterator[RowBlock]:
        requests = sorted({*self._required, *self._masks, *(key for key, _ in self._cuts)})
        start = 0
        for values in self.columns.table.read_blocks(requests):
            block = dict(zip(requests, values, strict=True))
            row_count = len(values[0])
            roles = {role: block[key] for role, key in self._roles.items()}
            roles.setdefault("weight", np.ones(row_count))
            is_selected = self._passes_cuts(block, start, row_count)
            is_kept = is_selected & self._is_usable(block, roles)
            rows = slice(None) if is_kept.all() else is_kept
            yield RowBlock(
                {role: column[rows] for role, column in roles.items()},
                {name: block[key][rows] for name, key in self._extras.items()},
                int((~is_selected).sum()),
                int((is_selected & ~is_kept).sum()),
                self.columns,
            )
            start += row_count
        for row_list in self._row_lists:
            row_list.require_row_count(start, self.path)

    def _is_usable(self, block: _Block, roles: dict[str, np.ndarray]) -> np.ndarray:
        """Return True for the rows that have no missing value, and a weight above zero."""
        is_usable = np.all([np.isfinite(block[key]) for key in self._required], axis=0)
        is_usable &= np.maximum(abs(roles["e1"]), abs(roles["e2"])) < PLACEHOLDER_SHAPE
        for shape in self.placeholders:
            is_usable &= (roles["e1"] != shape.real) | (roles["e2"] != shape.imag)
        for key in self._extras.values():
            is_usable &= abs(block[key]) < _PLACEHOLDER_CALIBRATION
        for key in self._masks:
            is_usable &= block[key] == 0
        return is_usable & (roles["weight"] > 0)

    def _passes_cuts(self, block: _Block, start: int, row_count: int) -> np.ndarray:
        """Return True for the listed rows that pass every cut, in the block at row `start`."""
        is_selected = np.full(row_count, not self._row_lists)
        for row_list in self._row_lists:
            is_selected |= row_list.select_block(start, row_count)
        for key, cut in self._cuts:
            is_selected &= cut.evaluate_column(block[key])
        return is_selected
