"""Detection of maps that were simulated with the same random seed.

Such maps show the same structures, whatever their parameters. Each map is reduced to a fingerprint,
the signs of its coarse Haar coefficients, and maps whose fingerprints correlate share a seed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from massmap.core.healpix import get_healpix_base, infer_nside
from massmap.utils.errors import InputError
from massmap.utils.files import ensure_npz
from massmap.utils.hashing import compute_digest, hash_source

Point = tuple[float, ...]
SeedSharing = Literal["shared", "independent"]  # between the k-th maps of all nodes
MapIndex = tuple[Point, int]  # a node, and the index of a map among those of that node

# Both give about 2,000 signs, which detect a correlation of 0.25 between two maps. Their power
# spectra then correlate at only 0.06. Coarse scales change least with the parameters.
FINGERPRINT_NSIDE = 16
_FINGERPRINT_SIDE = 48
_MIN_SIGNIFICANCE = 6.5  # 1e-3 false matches are expected among the pairs of 5,000 maps
_MAX_THRESHOLD = 0.9  # for maps with too few independent signs to reach that significance
_SAMPLE_SIZE = 2000  # maps that are read to test the assumed pattern; seconds of work
_BLOCK_ROWS = 256  # bounds the memory of the correlation matrix
_HAAR_DETAILS = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]).T


@dataclass(frozen=True)
class SeedPattern:
    """Which maps of a suite share a seed.

    Attributes:
        is_shared_by_index: Whether the k-th maps of all nodes share one.
        first_with_seed: For any other sharing, the first map with the seed of each later map.
    """

    is_shared_by_index: bool = False
    first_with_seed: Mapping[MapIndex, MapIndex] = field(default_factory=dict)

    def get_seed(self, node: Point, index: int) -> tuple[Point | None, int]:
        """Return a key that is equal for maps of one seed. Its node is None if all nodes use it."""
        node, index = self.first_with_seed.get((node, index), (node, index))
        return None if self.is_shared_by_index else node, index

    def describe_detection(self) -> list[str]:
        """Return a sentence on any sharing that was detected and not assumed."""
        if not self.first_with_seed:
            return []
        seed_count = len(set(self.first_with_seed.values()))
        return [
            f"{len(self.first_with_seed) + seed_count:,} maps of the suite correlate with others, "
            f"and were treated as sharing {seed_count:,} random seed{'s' * (seed_count > 1)}."
        ]


def detect_seed_pattern[Stored](
    maps: Mapping[Point, Sequence[Stored]],
    read_fingerprint: Callable[[Stored], np.ndarray],
    get_stamp: Callable[[Stored], object],
    cache_directory: Path,
    *,
    assume_shared: bool,
) -> SeedPattern:
    """Test an assumed pattern on the first maps of each node; if it fails, compare all maps.

    Args:
        maps: The maps of each node.
        read_fingerprint: Reads a map and returns its fingerprint.
        get_stamp: Returns a value that changes whenever a map does, without reading it.
        cache_directory: Where the comparisons are cached, if the study's directory exists.
        assume_shared: Whether the k-th maps of all nodes are assumed to share a seed. Otherwise
            all maps are assumed independent. The assumption stands unless maps that it takes for
            independent correlate, since a shared seed may be too faint to detect.
    """

    def match_maps(depth: int | None) -> dict[MapIndex, MapIndex]:
        indices = [(node, k) for node, own in maps.items() for k in range(len(own))[:depth]]
        stored = [maps[node][k] for node, k in indices]

        def compare_maps() -> dict[str, np.ndarray]:
            return {"first": group_fingerprints(_read_all(read_fingerprint, stored))}

        if cache_directory.parent.exists():
            key = compute_digest(hash_source(), list(map(get_stamp, stored)))
            with np.load(ensure_npz(cache_directory / f"{key}.npz", compare_maps)) as file:
                first = file["first"]
        else:
            first = compare_maps()["first"]
        return {indices[i]: indices[j] for i, j in enumerate(first) if i != j}

    assumed = SeedPattern(assume_shared)
    is_small = sum(map(len, maps.values())) <= _SAMPLE_SIZE
    matches = match_maps(None if is_small else max(_SAMPLE_SIZE // len(maps), 2))
    if all(assumed.get_seed(*one) == assumed.get_seed(*other) for one, other in matches.items()):
        return assumed
    return SeedPattern(first_with_seed=match_maps(None))


def compute_flat_fingerprint(kappa: np.ndarray) -> np.ndarray:
    """Return the fingerprint of a (ny, nx) map, in which unobserved pixels are exactly 0."""
    sums, pixel_counts = kappa, kappa != 0
    for axis, side in enumerate(kappa.shape):
        count = min(side + side % 2, _FINGERPRINT_SIDE)
        starts = np.arange(count) * side // count
        sums, pixel_counts = (np.add.reduceat(a, starts, axis, float) for a in (sums, pixel_counts))
    # Cells at the mask's edge are NaN and count for nothing; they are alike in every map.
    means = sums / np.where(pixel_counts > 0, pixel_counts, np.nan)
    cells = means.reshape(len(means) // 2, 2, -1, 2).swapaxes(1, 2)
    return _compute_haar_signs(cells.reshape(-1, 4))


def compute_healpix_fingerprint(kappa: np.ndarray) -> np.ndarray:
    """Return the fingerprint of a coarse HEALPix map in RING order."""
    nested = kappa[get_healpix_base(infer_nside(len(kappa)) or 1).nest2ring(np.arange(len(kappa)))]
    return _compute_haar_signs(nested.reshape(-1, 4))


def group_fingerprints(fingerprints: np.ndarray) -> np.ndarray:
    """Return, for each row of (maps, signs), the index of the first row with the same seed.

    A negative correlation counts too: paired simulations have one seed with opposite phases.
    """
    first = np.arange(len(fingerprints))
    if not fingerprints.any():
        return first
    signs = fingerprints.astype(np.float32)
    signs /= np.linalg.norm(signs, axis=1, keepdims=True).clip(1)
    threshold = min(_MIN_SIGNIFICANCE * _estimate_null_std(signs[:_BLOCK_ROWS]), _MAX_THRESHOLD)
    for start in range(0, len(signs), _BLOCK_ROWS):
        stop = start + _BLOCK_ROWS
        for is_match in abs(signs[start:stop] @ signs[:stop].T) > threshold:
            if len(groups := np.unique(first[:stop][is_match])) > 1:
                first[np.isin(first, groups)] = groups[0]
    return first


def _estimate_null_std(signs: np.ndarray) -> float:
    """Return the scatter of the correlation of unrelated maps, from (maps, signs) of unit norm.

    It grows with the maps' smoothness, and is measured between each map and shifted copies of it.
    """
    by_detail = signs.reshape(len(signs), _HAAR_DETAILS.shape[1], -1)
    shifts = (np.linspace(0.1, 0.5, 17) * by_detail.shape[2]).astype(int)
    products = (by_detail * np.roll(by_detail, shift, axis=2) for shift in shifts)
    sums, overlaps = zip(
        *((p.sum(axis=(1, 2)), abs(p).sum(axis=(1, 2))) for p in products), strict=True
    )
    measured = np.linalg.norm(sums) / max(np.linalg.norm(overlaps), 1e-30)
    return float(max(measured, np.count_nonzero(signs, axis=1).max(initial=1) ** -0.5))


def _compute_haar_signs(cells: np.ndarray) -> np.ndarray:
    """Return the signs of the three differences within each cell of 2 x 2 pixels, (cells, 4)."""
    return np.sign(np.nan_to_num(cells @ _HAAR_DETAILS)).T.ravel().astype(np.int8)


def _read_all[Stored](read: Callable[[Stored], np.ndarray], maps: Iterable[Stored]) -> np.ndarray:
    """Return (maps, signs). An unreadable map matches none, and is reported when it is measured."""
    rows = []
    for stored in maps:
        try:
            rows.append(read(stored))
        except InputError:
            rows.append(np.empty(0, np.int8))
    size = max(map(len, rows))
    return np.array([row if len(row) == size else np.zeros(size, np.int8) for row in rows])
