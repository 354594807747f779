"""A spatial sample of a catalogue, and its checks for near-duplicates and placeholder shapes."""

import math

import numpy as np

from massmap.utils.errors import InputError

_PATCH_ARCMIN = 0.5
_MAX_GALAXIES = 100_000
_MIN_PAIR_COUNT = 200
_MIN_NOISE_RATIO = 0.2  # median |difference|^2 over var(e); pure noise gives 1.4
_MATCH_ARCSEC = 1.0  # closer rows may be one galaxy

_RADII_ARCSEC = 0.02, 0.2, _MATCH_ARCSEC
_SIMILARITY_RATIO = 0.15  # of the median squared difference between the shapes of neighbours
_MAX_DUPLICATE_FRACTION = 0.05  # locally; it raises the S/N by the same fraction
_MAX_PLACEHOLDERS = 10
_MIN_PLACEHOLDER_RATIO = 30  # its count over that of any measured shape


class PatchSample:
    """All the galaxies of some small patches, spread over the field.

    A hash of its position decides whether a patch is kept, so the rows of one galaxy are kept
    together wherever they lie in the file. A full sample drops half of its patches.

    Attributes:
        shapes: The measured e1 + i e2 of the sampled galaxies.
    """

    def __init__(self, is_flat: bool):
        self._is_flat = is_flat
        self._limit = 2**32  # patches whose hash is below this are kept
        self._hashes = np.empty(0, np.uint64)
        self._positions, self.shapes = np.empty((2, 0), complex)

    def add_galaxies(self, lon: np.ndarray, lat: np.ndarray, shape: np.ndarray) -> None:
        """Add a block of galaxies. Positions are in degrees, or in arcminutes if flat."""
        x, y = (lon, lat) if self._is_flat else (60 * lon, 60 * lat)
        hashes = _hash_patches(x, y)
        rows = np.flatnonzero(hashes < self._limit)
        self._hashes = np.r_[self._hashes, hashes[rows]]
        self._positions = np.r_[self._positions, x[rows] + 1j * y[rows]]
        self.shapes = np.r_[self.shapes, shape[rows]]
        while len(self._hashes) > _MAX_GALAXIES:
            self._limit //= 2
            is_kept = self._hashes < self._limit
            self._hashes = self._hashes[is_kept]
            self._positions, self.shapes = self._positions[is_kept], self.shapes[is_kept]

    def _compare_neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Compare each galaxy with the next, along strips of the field that are one patch high.

        Returns their separations in arcseconds, and the squared differences of their shapes.
        """
        x, y = self._positions.real, self._positions.imag
        order = np.lexsort((y, x, np.floor(y / _PATCH_ARCMIN)))
        step = np.diff(self._positions[order])
        cos_dec = 1 if self._is_flat else np.cos(np.radians(y[order][1:] / 60))
        return 60 * np.hypot(cos_dec * step.real, step.imag), abs(np.diff(self.shapes[order])) ** 2

    def estimate_density(self) -> float:
        """Return the pair-weighted galaxies per square arcminute; 0 if pairs are too few."""
        counts = np.unique(self._hashes, return_counts=True)[1]
        pair_count = int(counts @ (counts - 1))
        return pair_count / counts.sum() / _PATCH_ARCMIN**2 if pair_count > _MIN_PAIR_COUNT else 0.0

    def has_shape_noise(self) -> bool:
        """Return whether neighbours' shapes differ by more than a smooth shear would."""
        gap_arcsec, difference = self._compare_neighbours()
        distant = difference[(gap_arcsec > _MATCH_ARCSEC) & (difference > 0)]
        return len(distant) > 0 and bool(np.median(distant) > _MIN_NOISE_RATIO * self.shapes.var())

    def find_placeholder_shapes(self) -> np.ndarray:
        """Return the exact shapes, such as (0, 1), that are much more frequent than all others."""
        shapes, counts = np.unique(self.shapes, return_counts=True)
        if len(shapes) <= _MAX_PLACEHOLDERS:
            return shapes[:0]
        baseline_count = np.sort(counts)[-_MAX_PLACEHOLDERS - 1]
        return shapes[counts > _MIN_PLACEHOLDER_RATIO * baseline_count]

    def require_no_near_duplicates(self) -> None:
        """Raise InputError if near-duplicates would inflate the S/N in any part of the field.

        A near-duplicate has almost the position and the shape of another row. Chance matches are
        allowed for. A noise-free catalogue is exempt, since all its close pairs match.
        """
        if not self.has_shape_noise():
            return
        gap_arcsec, difference = self._compare_neighbours()
        is_apart = gap_arcsec > _MATCH_ARCSEC
        is_similar = difference < _SIMILARITY_RATIO * np.median(difference[is_apart])
        for radius in _RADII_ARCSEC:
            is_close = gap_arcsec <= radius
            is_duplicate = is_close & is_similar
            expected = is_similar[is_apart].mean() * is_close.sum()
            is_significant = is_duplicate.sum() > 3 * expected + 5 * math.sqrt(expected) + 5
            if is_significant and _estimate_local_fraction(is_duplicate) > _MAX_DUPLICATE_FRACTION:
                percent = 100 * np.mean(is_similar & ~is_apart)
                raise InputError(
                    f"galaxies are listed more than once, which would inflate S/N: about "
                    f"{percent:.2g}% of the rows repeat another's position and shape; remove the "
                    "duplicates, or keep one version of each galaxy with --cut"
                )


def _hash_patches(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return a 32-bit hash of the patch that contains each position."""
    column, row = (np.floor(v / _PATCH_ARCMIN).astype(np.int64).view(np.uint64) for v in (x, y))
    mixed = column * np.uint64(0x9E3779B97F4A7C15) + row * np.uint64(0xC2B2AE3D27D4EB4F)
    mixed ^= mixed >> np.uint64(29)
    return mixed * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)


def _estimate_local_fraction(is_duplicate: np.ndarray) -> float:
    """Return the probability that the galaxy after a duplicated one is duplicated too."""
    (last_rows,) = np.nonzero(is_duplicate[:-2] & ~is_duplicate[1:-1])
    return float(is_duplicate[last_rows + 2].mean()) if len(last_rows) else 1.0
