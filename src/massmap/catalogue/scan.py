"""The first pass over a catalogue: its extent, its shape noise, and a spatial sample."""

import numpy as np

from massmap.catalogue.galaxies import Galaxies
from massmap.catalogue.patch_sample import PatchSample
from massmap.catalogue.shape_noise import WeightClasses
from massmap.utils.errors import InputError

# The sky is indexed by cells of half a degree in RA and in Dec.
CELL_DEGREES = 0.5
_COLUMN_COUNT = 720
CELL_COUNT = 361 * _COLUMN_COUNT


def find_cells(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    """Return the index of the sky cell that contains each position (RA and Dec in degrees)."""
    row = ((lat + 90) / CELL_DEGREES).astype(int)
    column = np.floor(lon / CELL_DEGREES).astype(int)
    return row * _COLUMN_COUNT + column % _COLUMN_COUNT


def compute_cell_centres(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the RA and Dec, in degrees, of the centres of these sky cells."""
    row, column = np.divmod(cells, _COLUMN_COUNT)
    return (column + 0.5) * CELL_DEGREES, ((row + 0.5) * CELL_DEGREES - 90).clip(max=90)


class RowScan:
    """Totals over all galaxies, and their bounding box in each cell. A flat field is one cell.

    Attributes:
        used_count, cut_count, dropped_count: The numbers of rows that were used, that failed a cut,
            and that had a missing value or no weight.
        counts: The number of galaxies in each cell.
        weights: The shape noise of each class of weight.
        sample: The galaxies of a random subset of small patches.
    """

    def __init__(self, is_flat: bool):
        self.is_flat = is_flat
        self.used_count = self.cut_count = self.dropped_count = 0
        self.counts = np.zeros(CELL_COUNT, int)
        self.weights = WeightClasses()
        self.sample = PatchSample(is_flat)
        # The minimum and the maximum of each coordinate in each cell.
        self._low = np.full((2, CELL_COUNT), np.inf)
        self._high = np.full((2, CELL_COUNT), -np.inf)

    def add_galaxies(self, galaxies: Galaxies) -> None:
        """Add a block of galaxies to the totals."""
        lon, lat, e = galaxies.lon, galaxies.lat, galaxies.shape
        if self.is_flat:
            cell = np.zeros(len(lon), int)
        elif (abs(lat) > 90).any() or (abs(lon) > 720).any():
            raise InputError(
                f"RA reaches {abs(lon).max():g} and Dec {abs(lat).max():g}, which are not degrees; "
                "give --position-unit, or cut those rows"
            )
        else:
            cell = find_cells(lon, lat)
            lon = lon - 360 * np.floor(lon / 360)
        self.used_count += len(lon)
        self.cut_count += galaxies.cut_count
        self.dropped_count += galaxies.dropped_count
        self.counts += np.bincount(cell, minlength=CELL_COUNT)
        self.weights.add_galaxies(galaxies.weight, e)
        self.sample.add_galaxies(lon, lat, galaxies.measured)
        for axis, values in enumerate((lon, lat)):
            np.minimum.at(self._low[axis], cell, values)
            np.maximum.at(self._high[axis], cell, values)

    @property
    def sigma_e(self) -> float:
        """The shape noise of one component, over the whole field."""
        return self.weights.sigma_e

    @property
    def area_arcmin2(self) -> float:
        """The area of the bounding boxes, capped by the local density where they are sparse."""
        low, high = self._low[:, self.cells], self._high[:, self.cells]
        boxes = np.prod(high - low, axis=0)
        if not self.is_flat:
            boxes *= 3600 * np.cos(np.radians(low[1] + high[1]) / 2)
        # A few points span less than the region that they were drawn from.
        counts = self.counts[self.cells]
        area = float(np.sum(boxes * ((counts + 1) / (counts - 1).clip(1)) ** 2))
        density = self.sample.estimate_density()
        return min(area, 2 * self.used_count / density) if density else area

    @property
    def cells(self) -> np.ndarray:
        """The indices of the sky cells that contain a galaxy."""
        return np.flatnonzero(self.counts)

    def get_corners(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (lon, lat) of the corners of the bounding boxes of these cells."""
        (left, bottom), (right, top) = self._low[:, cells], self._high[:, cells]
        return np.r_[left, left, right, right], np.r_[bottom, top, bottom, top]
