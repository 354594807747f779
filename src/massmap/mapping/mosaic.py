"""A coarse HEALPix mosaic of flat tiles, for one picture of a wide field."""

from typing import Any

import numpy as np

from massmap.core.healpix import compute_pixel_arcmin, find_pixels
from massmap.mapping.finished import FinishedMap, FinishedSphere

_MAX_NSIDE = 1024
_MIN_PIXEL_RATIO = 1.5  # of a HEALPix pixel's side to a flat one's, so that none is missed
_MAP_NAMES = "e", "b", "std", "std_b", "snr", "snr_b", "peak_snr"


class Mosaic:
    """The mean of the tiles' cores in HEALPix pixels. `first` sets their resolution."""

    def __init__(self, first: FinishedMap):
        self._first = first
        self._nside = _MAX_NSIDE
        while compute_pixel_arcmin(self._nside) < _MIN_PIXEL_RATIO * first.pixel_arcmin:
            self._nside //= 2
        size = 12 * self._nside**2
        self._counts = np.zeros(size, np.float32)
        self._sums = {
            n: np.zeros(size, np.float32) for n in _MAP_NAMES if getattr(first, n) is not None
        }

    def add_tile(self, tile: FinishedMap) -> None:
        """Accumulate one tile."""
        y, x = np.nonzero(tile.surveyed & tile.core)
        pixels = find_pixels(self._nside, *tile.wcs.wcs_pix2world(x, y, 0))
        np.add.at(self._counts, pixels, np.float32(1))
        for name, total in self._sums.items():
            np.add.at(total, pixels, getattr(tile, name)[y, x].astype(np.float32))

    def build_map(self) -> FinishedSphere:
        """Return the map of the full field. Call this once, after the last tile is added."""
        covered = self._counts > 0
        for total in self._sums.values():
            total[covered] /= self._counts[covered]
        maps: dict[str, Any] = {name: self._sums.get(name) for name in _MAP_NAMES}
        return FinishedSphere(
            **maps,
            mask=covered,
            surveyed=covered,
            false_peaks=self._first.false_peaks,
            aperture_arcmin=self._first.aperture_arcmin,
            spectrum=None,
            origin={},
            method=self._first.method,
            smoothing_arcmin=self._first.smoothing_arcmin,
            pixel_arcmin=compute_pixel_arcmin(self._nside),
        )
