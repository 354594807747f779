"""Exact duplicates in a catalogue: rows with an earlier row's position and shape."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.selection import RowBlock, RowSelection

_HASH_COUNT = 2**64  # two of 1e8 distinct rows share a hash with probability 3e-4
_MAX_STORED_ROWS = 2**22  # 16 bytes each


class UniqueSelection(RowSelection):
    """A `RowSelection` that omits duplicates, within and across files, after `drop_duplicates`.

    The first pass stores the rows' hashes, so a catalogue without duplicates needs no extra pass.
    Above `_MAX_STORED_ROWS` it stores one range of hashes, which is a random sample that keeps
    duplicates together. If that range has any, each other range takes one more pass.

    Attributes:
        duplicate_count: The number of rows that are omitted.
    """

    def __init__(self, catalogue: Catalogue, extra_names: Sequence[str]):
        super().__init__(catalogue, extra_names)
        self.duplicate_count = 0
        self._first_range: _HashRange | None = None
        self._bitmaps: dict[int, np.ndarray] | None = None

    def __iter__(self) -> Iterator[RowBlock]:
        if self._bitmaps is None and self._first_range is None:
            hash_range = _HashRange(0, _HASH_COUNT, {})
            for rows in super().__iter__():
                hash_range.add_block(rows)
                yield rows
            self._first_range = hash_range
            return
        for index, rows in enumerate(super().__iter__()):
            bitmap = (self._bitmaps or {}).get(index)
            yield rows if bitmap is None else _omit_rows(rows, bitmap)

    def drop_duplicates(self) -> None:
        """Find the duplicates, and omit them from later passes."""
        hash_range = self._first_range or self._scan_range(0, _HASH_COUNT, {})
        self._first_range = None
        hash_range.extract_duplicates()
        bitmaps = hash_range.bitmaps
        while bitmaps and hash_range.stop < _HASH_COUNT:
            stop = min(2 * hash_range.stop - hash_range.start, _HASH_COUNT)
            hash_range = self._scan_range(hash_range.stop, stop, bitmaps)
            hash_range.extract_duplicates()
        self._bitmaps = bitmaps
        self.duplicate_count = sum(int(np.bitwise_count(bits).sum()) for bits in bitmaps.values())

    def drop_shapes(self, placeholders: np.ndarray) -> None:
        """Treat these values of e1 + i e2 as missing. This changes the duplicates' row indices."""
        super().drop_shapes(placeholders)
        self._first_range = None
        if self.duplicate_count:
            self.drop_duplicates()

    def _scan_range(self, start: int, stop: int, bitmaps: dict[int, np.ndarray]) -> _HashRange:
        hash_range = _HashRange(start, stop, bitmaps)
        for rows in super().__iter__():
            hash_range.add_block(rows)
        return hash_range


class _HashRange:
    """The rows with start <= hash < stop. `stop` is lowered whenever too many are stored.

    Attributes:
        bitmaps: Packed bits that mark the duplicates, by the index of each block that has any.
    """

    def __init__(self, start: int, stop: int, bitmaps: dict[int, np.ndarray]):
        self.start, self.stop, self.bitmaps = start, stop, bitmaps
        self._hashes: list[np.ndarray] = []
        self._indices: list[np.ndarray] = []
        self._block_sizes: list[int] = []

    def add_block(self, rows: RowBlock) -> None:
        """Store the hash and the index of each of the block's rows that is in the range."""
        hashes = _hash_rows(rows)
        indices = np.flatnonzero((hashes >= self.start) & (hashes < self.stop))
        self._hashes.append(hashes[indices])
        self._indices.append(indices)
        self._block_sizes.append(len(hashes))
        if self._count_stored() > _MAX_STORED_ROWS:
            self.extract_duplicates()  # first, since no range can separate the copies of one row
            while self._count_stored() > 0.75 * _MAX_STORED_ROWS:
                self.stop = (self.start + self.stop) // 2
                self._keep_rows([stored < self.stop for stored in self._hashes])

    def extract_duplicates(self) -> None:
        """Move the duplicates from the stored rows to `bitmaps`."""
        hashes = np.concatenate([np.empty(0, np.uint64), *self._hashes])
        ordered = np.sort(hashes)  # several times faster than the argsort of np.unique
        if (ordered[1:] != ordered[:-1]).all():
            return
        is_first = np.zeros(len(hashes), bool)
        is_first[np.unique(hashes, return_index=True)[1]] = True
        masks = np.split(is_first, np.cumsum([len(stored) for stored in self._hashes])[:-1])
        for block, mask in enumerate(masks):
            if not mask.all():
                bits = np.zeros(self._block_sizes[block], bool)
                bits[self._indices[block][~mask]] = True
                self.bitmaps[block] = self.bitmaps.get(block, 0) | np.packbits(bits)
        self._keep_rows(masks)

    def _count_stored(self) -> int:
        return sum(map(len, self._hashes))

    def _keep_rows(self, masks: list[np.ndarray]) -> None:
        for block, mask in enumerate(masks):
            self._hashes[block] = self._hashes[block][mask]
            self._indices[block] = self._indices[block][mask]


def _hash_rows(rows: RowBlock) -> np.ndarray:
    """Return a 64-bit hash of each row's position, shape and any redshift."""
    hashes = np.zeros(len(rows.roles["e1"]), np.uint64)
    for role in sorted(rows.roles.keys() - {"weight"}):
        hashes ^= np.add(rows.roles[role], 0.0, dtype=float).view(np.uint64)  # -0.0 becomes 0.0
        for multiplier in 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9:
            hashes ^= hashes >> 32
            hashes *= multiplier
    return hashes


def _omit_rows(rows: RowBlock, bitmap: np.ndarray) -> RowBlock:
    is_kept = np.unpackbits(bitmap, count=len(rows.roles["e1"])) == 0
    return replace(
        rows,
        roles={role: values[is_kept] for role, values in rows.roles.items()},
        extras={name: values[is_kept] for name, values in rows.extras.items()},
    )
