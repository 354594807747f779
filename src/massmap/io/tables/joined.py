"""Two tables that list the same galaxies in the same order, read as one."""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from massmap.io.tables.table import ColumnRequest, FileTable
from massmap.utils.errors import InputError

_IDENTIFIER = re.compile(r"(.*_)?(obj(ect)?|source|gal(axy)?)?id|id_.*|number|seqnr", re.IGNORECASE)
_MAX_OTHER_COLUMNS = 8  # each is read from both tables on every pass
_POSITION_TOLERANCE_DEGREES = 0.01  # allows for rounding to two decimals
_UNIT_RATIOS = np.array([1, 15, 1 / 15, 180 / np.pi, np.pi / 180])  # degrees, hours and radians
_POSITION_PLACEHOLDERS = (-99, -999, -9999)
# Unrelated columns give four sums of order 1, and a rounded permutation gives about the ratio of
# the rounding error to the column's standard deviation.
_PERMUTATION_TOLERANCE = 0.02

_ROUNDING_TOLERANCE = 0.005  # of a column's median magnitude; passes ellipticities to 3 decimals


class _RowOrderCheck:
    """One pass of comparisons between the columns that two tables share.

    Positions must agree in every row. Without positions, identifiers must. Any other shared column
    may hold new values, but not the first table's values in another order.

    `shared` holds the column indices (first, second) of each name that both tables have. The other
    arguments are those of `join_tables`.

    Attributes:
        columns: The columns to read for `compare_block`, as (first, second) pairs.
    """

    def __init__(
        self,
        first: FileTable,
        second: FileTable,
        shared: Sequence[tuple[int, int]],
        positions: Mapping[str, tuple[int, int]],
        source: str,
    ):
        self._names, self._source, self._positions = first.columns, source, positions
        others = [pair for pair in shared if pair not in positions.values()]
        identifiers = [pair for pair in others if _IDENTIFIER.fullmatch(first.columns[pair[0]])]
        self._exact = [] if positions else identifiers
        compared = identifiers or others[:_MAX_OTHER_COLUMNS]
        self._permutations = {pair: _PermutationTest() for pair in compared}
        self.columns: list[tuple[ColumnRequest, ColumnRequest]] = []
        for pair in [*positions.values(), *compared]:
            left, right = _choose_type(first, pair[0]), _choose_type(second, pair[1])
            # Sexagesimal positions are text, which cannot be compared within a tolerance.
            if left and right and (pair in compared or not (left.as_text or right.as_text)):
                self.columns.append((left, right))

    def compare_block(self, first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> None:
        """Compare one block of `columns` from each table."""
        values = {
            (left.column_index, right.column_index): (_hash_text(a), _hash_text(b))
            for (left, right), a, b in zip(self.columns, first, second, strict=True)
        }
        positions = {role: values[pair] for role, pair in self._positions.items() if pair in values}
        for role, (a, b) in positions.items():
            is_scaled = role == "ra" and "dec" in positions
            scale = np.cos(np.radians(positions["dec"][0])) if is_scaled else 1.0
            if not _match_angles(a, b, scale):
                raise self.build_error(f"{self._names[self._positions[role][0]]} differs")
        for pair, (a, b) in values.items():
            if pair in self._exact and not np.array_equal(a, b, equal_nan=True):
                raise self.build_error(f"{self._names[pair[0]]} differs")
            if pair in self._permutations:
                self._permutations[pair].add_block(a, b)

    def require_no_permutation(self) -> None:
        """Raise InputError if, over all blocks, a column is a permutation of the first table's."""
        for (index, _), test in self._permutations.items():
            if test.is_permutation:
                raise self.build_error(f"{self._names[index]} is permuted")

    def build_error(self, evidence: str) -> InputError:
        """Return the error for tables whose rows do not correspond."""
        return InputError(
            f"{self._source} does not list the catalogue's galaxies in the catalogue's order "
            f"({evidence}); match the two tables row by row first"
        )


class _PermutationTest:
    """Detect, in constant memory, two columns that hold the same values in different rows.

    For any function f, the differences f(a) - f(b) then sum to zero, whereas otherwise their sum is
    at least comparable to their root sum of squares. Columns of two values are exempt, because
    unrelated flags often have equal counts by chance.
    """

    def __init__(self) -> None:
        self._scale = 0.0
        self._distinct_values: set[float] = set()  # at most three of each block
        self._sums, self._squares = np.zeros((2, 4))

    def add_block(self, a: np.ndarray, b: np.ndarray) -> None:
        differs = a != b
        values = np.array([a[differs], b[differs]])
        values[~np.isfinite(values)] = 0
        if not values.any():
            return
        self._distinct_values.update(np.unique(values)[:3])
        self._scale = self._scale or values.std() or 1.0
        phase = values / self._scale
        terms = np.array([f(k * phase) for k in (1, 2) for f in (np.sin, np.cos)])
        differences = terms[:, 0] - terms[:, 1]
        self._sums += differences.sum(axis=1)
        self._squares += (differences**2).sum(axis=1)

    @property
    def is_permutation(self) -> bool:
        limit = _PERMUTATION_TOLERANCE**2 * self._squares.sum()
        return len(self._distinct_values) > 2 and bool(self._sums @ self._sums < limit)


def _choose_type(table: FileTable, index: int) -> ColumnRequest | None:
    """Return how to read a column: as numbers, else as text; None for a column of arrays."""
    for column in ColumnRequest(index), ColumnRequest(index, as_text=True):
        try:
            next(table.read_blocks([column]), None)
        except InputError:
            continue
        return column
    return None


def _hash_text(values: np.ndarray) -> np.ndarray:
    """Replace each string by its checksum. Numbers are returned unchanged."""
    if values.dtype.kind == "f":
        return values
    return np.array([zlib.crc32(text.encode()) for text in values], float)


def _match_angles(a: np.ndarray, b: np.ndarray, scale: np.ndarray | float) -> bool:
    """Return whether the angles agree wherever both are known, for some ratio of their units."""
    is_missing = ~np.isfinite(a + b + scale) | np.isin([a, b], _POSITION_PLACEHOLDERS).any(axis=0)
    for ratio in _UNIT_RATIOS:
        with np.errstate(invalid="ignore"):
            difference = (max(1 / ratio, 1) * a - max(ratio, 1) * b + 180) % 360 - 180
        if (is_missing | (abs(difference * scale) <= _POSITION_TOLERANCE_DEGREES)).all():
            return True
    return False


def join_tables(
    first: FileTable,
    second: FileTable,
    source: str,
    positions: Mapping[str, tuple[int, int]],
    prefix: str = "",
) -> FileTable:
    """Append the second table's columns to the first table's.

    A name that both tables have can be read only while its values agree. The two versions are
    also named main/NAME and joined/NAME. Positions always come from the first table.

    Args:
        first, second: The tables.
        source: The second table's location, for messages.
        positions: The column indices (first, second) of "ra" and "dec", where both have them.
        prefix: Text to prepend to the second table's column names, so that none is ambiguous.
    """
    indices = {name.lower(): index for index, name in enumerate(first.columns)}
    indices |= {name: index for index, name in enumerate(first.columns)}
    shared = {
        right: left
        for right, name in enumerate(second.columns)
        if (left := indices.get(name, indices.get(name.lower()))) is not None
    }
    # Each column has a name, and an index in the first table, in the second, or in both.
    columns: list[tuple[str, int | None, int | None]]
    columns = [(name, index, None) for index, name in enumerate(first.columns)]
    for right, name in enumerate(second.columns):
        if not prefix and any(right == pair[1] for pair in positions.values()):
            continue
        if prefix or right not in shared:
            columns.append((prefix + name, None, right))
        else:
            left = shared[right]
            columns[left] = first.columns[left], left, right
            columns += [(f"main/{name}", left, None), (f"joined/{name}", None, right)]

    shared_pairs = [(left, right) for right, left in shared.items()]

    def read_blocks(requested: Sequence[ColumnRequest]) -> Iterator[list[np.ndarray]]:
        sources = [(*columns[index], as_text) for index, as_text in requested]
        left = [ColumnRequest(i, as_text) for _, i, _, as_text in sources if i is not None]
        right = [ColumnRequest(j, as_text) for _, _, j, as_text in sources if j is not None]
        if not right:
            yield from first.read_blocks(left)
            return
        check = _RowOrderCheck(first, second, shared_pairs, positions, source)
        left_keys, right_keys = ([pair[side] for pair in check.columns] for side in (0, 1))
        left = sorted({*left, *left_keys} or {ColumnRequest(0)})
        right = sorted({*right, *right_keys})
        for left_block, right_block in _align_blocks(
            first.read_blocks(left),
            second.read_blocks(right),
            check.build_error("the row counts differ"),
        ):
            a = dict(zip(left, left_block, strict=True))
            b = dict(zip(right, right_block, strict=True))
            check.compare_block([a[key] for key in left_keys], [b[key] for key in right_keys])
            yield [
                _merge_versions(
                    name,
                    [v[ColumnRequest(k, as_text)] for v, k in ((a, i), (b, j)) if k is not None],
                    source,
                )
                for name, i, j, as_text in sources
            ]
        check.require_no_permutation()

    units = {
        index: unit
        for index, (_, left, right) in enumerate(columns)
        if (unit := first.units.get(left) if left is not None else second.units.get(right or 0))
    }
    return FileTable(first.name, [name for name, _, _ in columns], read_blocks, units)


def _align_blocks(
    first: Iterator[list[np.ndarray]], second: Iterator[list[np.ndarray]], length_error: InputError
) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Yield each block of `first` with the same rows of `second`, whose blocks may differ."""
    buffer = next(second, [np.empty(0)])
    for block in first:
        row_count = len(block[0])
        while len(buffer[0]) < row_count:
            if (extra := next(second, None)) is None:
                raise length_error
            buffer = [np.concatenate(pair) for pair in zip(buffer, extra, strict=True)]
        yield block, [column[:row_count] for column in buffer]
        buffer = [column[row_count:] for column in buffer]
    if len(buffer[0]) or next(second, None):
        raise length_error


def _merge_versions(name: str, versions: list[np.ndarray], source: str) -> np.ndarray:
    """Return the first version of a column. A second version must agree with it to rounding."""
    values, other = versions[0], versions[-1]
    if other is values or np.array_equal(values, other):
        return values
    if values.dtype.kind == "f":
        finite = abs(values[np.isfinite(values)])
        tolerance = _ROUNDING_TOLERANCE * min(float(np.median(finite)), 1) if len(finite) else 0
        if np.allclose(values, other, atol=tolerance, equal_nan=True):
            return values
    raise InputError(
        f"the catalogue and {source} have different values of {name}; write main/{name} or "
        f"joined/{name} in --column, --cut or the calibration to choose one"
    )
