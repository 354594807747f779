"""The galaxies of a catalogue, selected, calibrated and in standard units, a block at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from astropy import units

from massmap.catalogue.calibration import Calibration, list_term_columns, require_ellipticity_name
from massmap.catalogue.catalogue import Catalogue
from massmap.catalogue.columns import ColumnRoles
from massmap.catalogue.duplicates import UniqueSelection
from massmap.utils.errors import InputError

_UNIT_SPELLINGS = {
    "degrees": "deg",
    "°": "deg",
    "j2000": "deg",
    "radians": "rad",
    "arcminutes": "arcmin",
    "arcseconds": "arcsec",
    "hour": "hourangle",
    "hours": "hourangle",
    "h": "hourangle",
}


@dataclass(frozen=True)
class Galaxies:
    """A block of usable galaxies.

    Attributes:
        lon, lat: RA and Dec in degrees, or x and y in arcminutes.
        shape: e1 + i e2, with x to the west and y to the north.
        measured: e1 + i e2 as the file has them, before any calibration.
        weight: The weight of each galaxy, which is positive.
        cut_count, dropped_count: As in `RowBlock`.
    """

    lon: np.ndarray
    lat: np.ndarray
    shape: np.ndarray
    measured: np.ndarray
    weight: np.ndarray
    cut_count: int
    dropped_count: int


class GalaxyReader:
    """An iterable of a catalogue's `Galaxies`, which reads the files again on each pass.

    Attributes:
        catalogue: The catalogue that is read, with any survey's preset filled in.
    """

    def __init__(self, catalogue: Catalogue):
        self.catalogue = catalogue = catalogue.with_preset()
        self.selection = UniqueSelection(catalogue, list_term_columns(catalogue))
        self.has_stated_unit = all(self._get_stated_units(self.selection.columns).values())
        self.calibration = Calibration.from_selection(catalogue, self.selection)

    def drop_duplicates(self) -> int:
        """Omit exact duplicates from later passes and from the calibration; return their count."""
        self.selection.drop_duplicates()
        if self.selection.duplicate_count:
            self.calibration = Calibration.from_selection(self.catalogue, self.selection)
        return self.selection.duplicate_count

    def drop_shapes(self, placeholders: np.ndarray) -> None:
        """Omit the rows with these measured shapes from later passes and from the calibration."""
        self.selection.drop_shapes(placeholders)
        self.calibration = Calibration.from_selection(self.catalogue, self.selection)

    def __iter__(self) -> Iterator[Galaxies]:
        for rows in self.selection:
            if self.catalogue.shapes_in_doubt:
                require_ellipticity_name(rows.columns)
            factors = self._get_unit_factors(rows.columns)
            lon, lat = (rows.roles[role] * factor for role, factor in factors)
            shape = self.catalogue.to_west(*self.calibration(rows))
            weight = rows.roles["weight"]
            yield Galaxies(lon, lat, shape, rows.shape, weight, rows.cut_count, rows.dropped_count)

    def _get_stated_units(self, columns: ColumnRoles) -> dict[str, str | None]:
        return {
            role: self.catalogue.position_unit or columns.table.units.get(columns.roles[role])
            for role in (("x", "y") if columns.is_flat else ("ra", "dec"))
        }

    def _get_unit_factors(self, columns: ColumnRoles) -> Iterator[tuple[str, float]]:
        """Yield each coordinate's role, and its conversion factor to standard units."""
        target = "arcmin" if columns.is_flat else "deg"
        stated = self._get_stated_units(columns)
        first, second = (_convert_unit(unit or target, target) for unit in stated.values())
        if second == _convert_unit("hourangle", target):
            second = 1  # hours are for RA alone
        return zip(stated, (first, second), strict=True)


def _convert_unit(unit: str, target: str) -> float:
    try:
        return units.Unit(_UNIT_SPELLINGS.get(unit.lower(), unit.lower())).to(target)
    except ValueError:
        raise InputError(
            f"the positions' unit {unit!r} is not an angle; give one with --position-unit"
        ) from None
