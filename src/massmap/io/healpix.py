"""One HEALPix map on disk, in any of the layouts of `healpix_layouts` or as a plain array."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from massmap.core.healpix import degrade_map, find_neighbours, infer_nside, require_nside
from massmap.core.spherical_shear import UNSEEN
from massmap.io.arrays import ArrayFile
from massmap.io.healpix_layouts import (
    MAX_STORED_NSIDE,
    HealpixData,
    MapEntry,
    build_healpix_data,
    list_maps,
    open_map,
    select_maps,
)
from massmap.io.paths import split_name
from massmap.io.tables.table import format_names
from massmap.utils.errors import InputError

Ordering = Literal["ring", "nested"]

_SAMPLE_PIXEL_COUNT = 2**21  # consecutive pixels on which the ordering is checked
_MIN_INDEX_GAP = 16  # pixels whose indices are this close are neighbours in both orderings


@dataclass(frozen=True)
class HealpixFile:
    """One HEALPix map on disk.

    Attributes:
        path: The file.
        name: The column, extension, EXTENSION/COLUMN, group or dataset, if there are several.
        ordering: The ordering of the pixels, if the file does not state it; by default "ring".
    """

    path: Path
    name: str | None = None
    ordering: Ordering | None = None

    @staticmethod
    def from_location(location: str | Path, ordering: Ordering | None = None) -> HealpixFile:
        """Parse FILE or FILE:NAME."""
        return HealpixFile(*split_name(location), ordering)

    def __str__(self) -> str:
        return str(ArrayFile(self.path, self.name))

    def read_nside(self) -> int:
        """Read the HEALPix resolution at which the map is stored."""
        with self._open() as stored:
            return stored.nside

    def read(self, nside: int | None = None) -> np.ndarray:
        """Read the map as float32 in RING order, degraded to any lower nside; NaN if unseen."""
        with self._open() as stored:
            require_nside(nside or stored.nside)
            with np.errstate(over="ignore", invalid="ignore"):
                values = degrade_map(stored.values, nside or stored.nside, self._is_nested(stored))
        values[values < UNSEEN * 1e-10] = np.nan  # even one unseen pixel among many
        return values

    def require_correct_ordering(self) -> None:
        """Raise InputError if neighbouring pixels are correlated only in the other ordering."""
        with self._open() as stored:
            is_nested = self._is_nested(stored)
            if _matches_other_ordering(stored, is_nested):
                stated, other = ("NESTED", "RING") if is_nested else ("RING", "NESTED")
                raise InputError(
                    f"{self} is read as {stated}, but its pixels lie in {other} order; correct its "
                    f"ORDERING card or, if it has none, give the ordering as {other.lower()}"
                )

    def find_entry(self) -> MapEntry | None:
        """Return the metadata of the map, or None for a plain array."""
        entries = list_maps(self.path)
        matches = select_maps(entries, self.name)
        if len(matches) == 1:
            return matches[0]
        if matches or (entries and not self._is_array()):
            names = format_names([entry.name for entry in matches or entries])
            raise InputError(f"{self} is not one map; write FILE:NAME with one of {names}")
        return None

    def _is_array(self) -> bool:
        try:
            return bool(ArrayFile(self.path, self.name).shape)
        except InputError:
            return False

    @contextmanager
    def _open(self) -> Iterator[HealpixData]:
        if entry := self.find_entry():
            with open_map(self.path, entry) as stored:
                yield stored
            return
        with ArrayFile(self.path, self.name).open() as (array, header):
            nside = infer_nside(array.size) if len(array.shape) == 1 else None
            if not nside or nside > MAX_STORED_NSIDE or array.dtype.kind not in "biuf":
                raise InputError(
                    f"{self} holds {array.dtype} with shape {array.shape}, which is not a "
                    "HEALPix map; give 12 nside^2 real numbers, where nside is a power of two"
                )
            yield build_healpix_data(array, header, str(self))

    def _is_nested(self, stored: HealpixData) -> bool:
        return (stored.ordering or self.ordering) == "nested"


def _matches_other_ordering(stored: HealpixData, is_nested: bool) -> bool:
    """Return whether neighbours are much more correlated in the other ordering."""
    starts = np.linspace(0, max(len(stored.values) - _SAMPLE_PIXEL_COUNT, 0), 8).astype(int)

    def read_segment(start: int) -> np.ndarray:
        values = np.asarray(stored.values[start : start + _SAMPLE_PIXEL_COUNT], float)
        return np.where(values > UNSEEN / 2, values, 0)

    start = max(set(starts.tolist()), key=lambda start: np.count_nonzero(read_segment(start)))
    values = read_segment(start)
    observed = np.flatnonzero(values)
    if len(observed) < 100:
        return False
    signs = np.sign(values - np.median(values[observed])) * (values != 0)
    sample = observed[:: 1 + len(observed) // 200_000]

    def compare_neighbours(ordering: str) -> tuple[float, float]:
        """Return the observed fraction of the neighbours, and the correlation of their signs."""
        neighbours = find_neighbours(stored.nside, start + sample, ordering)[:, ::2] - start
        centres = np.broadcast_to(sample[:, None], neighbours.shape)
        is_informative = (neighbours >= 0) & (neighbours < len(values))
        is_informative &= abs(neighbours - centres) > _MIN_INDEX_GAP
        centres, neighbours = centres[is_informative], neighbours[is_informative]
        pair_count = max(len(centres), 1)
        correlation = signs[centres] @ signs[neighbours] / pair_count
        return np.count_nonzero(values[neighbours]) / pair_count, correlation

    fraction, correlation = compare_neighbours("NEST" if is_nested else "RING")
    other_fraction, other_correlation = compare_neighbours("RING" if is_nested else "NEST")
    threshold = 10 / np.sqrt(len(sample))
    # One unbroken run of pixels is a compact region in either ordering.
    is_contiguous = observed[-1] - observed[0] < len(observed)
    is_fragmented = 1 - fraction > 4 * (1 - other_fraction) + 0.05 and not is_contiguous
    is_correlated = other_correlation > max(2 * correlation, 0) + threshold
    return is_correlated or (is_fragmented and len(sample) > 1000)
