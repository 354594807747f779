"""The aperture mass as a direct sum over galaxies, at the centre of each pixel of a grid."""

import math
from functools import partial

import numpy as np

from massmap.catalogue.tiling import Grid
from massmap.core.aperture import compute_aperture_filter, convert_radius_to_pixels
from massmap.utils.jit import kernel
from massmap.utils.threads import choose_thread_count, run_row_blocks

_TABLE_SIZE = 2**14  # equal steps in the squared distance
_STRIP_ROWS = 16  # galaxies are sorted along strips of this many rows of pixels
_STRIP_STRIDE = 2**20  # wider than any grid, so that the strips' sort keys do not overlap


class ApertureSums:
    """Sums over the galaxies within an aperture of each pixel. Binning would blur its core."""

    def __init__(self, grid: Grid, radius_arcmin: float):
        self.radius_arcmin = radius_arcmin
        self._radius = convert_radius_to_pixels(radius_arcmin, grid.pixel_arcmin)
        self._table = compute_aperture_filter(
            np.sqrt((np.arange(_TABLE_SIZE + 1) + 0.5) / _TABLE_SIZE)
        )
        self._sums = np.zeros((*grid.shape, 4))

    def add_galaxies(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weighted: np.ndarray,
        weight: np.ndarray,
        variance: np.ndarray,
    ) -> None:
        """Add galaxies, given their pixel coordinates, w e, w and the variance of their shapes."""
        # Spatial order keeps the updated pixels in the CPU cache.
        order = np.argsort(np.floor(y / _STRIP_ROWS) * _STRIP_STRIDE + x)
        columns = [values[order] for values in (x, y, weighted, weight, variance)]
        add_to_rows = partial(_add_galaxies, self._sums, self._table, self._radius, *columns)
        update_count = round(len(x) * math.pi * self._radius**2)
        run_row_blocks(add_to_rows, len(self._sums), choose_thread_count(update_count))

    def compute_maps(self) -> np.ndarray:
        """Return the aperture mass, its cross mode and their standard error, shape (3, ny, nx)."""
        tangential, cross, variance, weight = np.moveaxis(self._sums, 2, 0)
        scale = np.divide(np.pi, weight, out=np.zeros_like(weight), where=weight > 0)
        return (scale * [tangential, cross, np.sqrt(variance)]).astype(np.float32)


@kernel
def _add_galaxies(
    sums: np.ndarray,
    table: np.ndarray,
    radius: float,
    x: np.ndarray,
    y: np.ndarray,
    weighted: np.ndarray,
    weight: np.ndarray,
    variance: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Add each galaxy to the sums within `radius` pixels of it, in the rows `start` to `stop`.

    The last axis of `sums` holds the filtered tangential shear, the filtered cross shear, their
    variance and the weight. `table` holds the filter at equal steps in the squared distance.
    """
    nx = sums.shape[1]
    index_scale = _TABLE_SIZE / radius**2
    for g in range(len(x)):
        e1, e2, w = weighted[g].real, weighted[g].imag, weight[g]
        noise = weight[g] ** 2 * variance[g]
        first_row, last_row = math.ceil(y[g] - radius), math.floor(y[g] + radius)
        for row in range(max(first_row, start), min(last_row + 1, stop)):
            dy = y[g] - row
            half_chord = math.sqrt(max(radius**2 - dy**2, 0))
            first = max(math.ceil(x[g] - half_chord), 0)
            last = min(math.floor(x[g] + half_chord), nx - 1)
            for column in range(first, last + 1):
                dx, totals = x[g] - column, sums[row, column]
                distance_squared = dx * dx + dy * dy
                q = table[int(distance_squared * index_scale)]
                scale = q / (distance_squared + 1e-12)
                cos, sin = scale * (dx * dx - dy * dy), scale * 2 * dx * dy
                totals[0] -= e1 * cos + e2 * sin
                totals[1] -= e2 * cos - e1 * sin
                totals[2] += noise * q * q
                totals[3] += w
