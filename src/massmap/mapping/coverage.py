"""The area that a survey covers, and the fraction of it that each observed pixel represents."""

import math
from dataclasses import dataclass

import numpy as np

from massmap.catalogue.binning import CatalogueShear
from massmap.core.filters import smooth_gaussian
from massmap.core.healpix import find_neighbours, find_parent_pixels
from massmap.core.maps import ShearMap
from massmap.core.spherical_shear import SphericalShear
from massmap.utils.errors import InputError

# An empty square is a hole if this many galaxies should have fallen in it. Chance leaves about
# 0.03% of a field in such squares.
_MIN_HOLE_GALAXY_COUNT = 14
_SHALLOW_DEPTH_RATIO = 1 / 3  # a pixel below this fraction of the typical depth is down-weighted
_MIN_SMOOTHING_PER_GAP = 1.2
_BALANCING_ITERATIONS = 4
_BLOCK_SIZE_PER_SMOOTHING = 1.2  # the side of a block of pixels, over the minimum smoothing
_MIN_BLOCK_COUNT = 8  # along the shorter side of a map
_CELL_PIXELS = 16  # the side of the HEALPix cells in which the local depth is measured
_MIN_FILL_FRACTION = 0.05
_MIN_PAIR_COUNT = 200
_PRIOR_TRIPLE_COUNT = 10  # the weight of the full map in the fill fraction of each cell
_CHUNK_PIXELS = 2**19


@dataclass(frozen=True, eq=False)
class PixelCoverage:
    """The sampling of a flat field by its observed pixels.

    Attributes:
        surveyed: True for observed pixels, and for those that are empty only by chance.
        area: The area that each observed pixel represents, in pixels.
        min_smoothing_pixels: The narrowest Gaussian that bridges the gaps between galaxies.
    """

    surveyed: np.ndarray
    area: np.ndarray
    min_smoothing_pixels: float

    @property
    def block_size(self) -> int:
        """The side of the blocks of pixels that are seldom empty; 1 if the pixels already are."""
        side = round(_BLOCK_SIZE_PER_SMOOTHING * self.min_smoothing_pixels + 0.3)
        return max(1, min(side, min(self.area.shape) // _MIN_BLOCK_COUNT))


def measure_coverage(shear: ShearMap) -> PixelCoverage:
    """Measure the coverage of a map. No pixel represents holes, or area beyond the edges."""
    mask = shear.mask
    counts = shear.counts if isinstance(shear, CatalogueShear) else _estimate_counts(mask)
    surveyed = ~_find_holes(counts)
    weight = _compute_depth_weights(shear)
    is_near_hole = _sum_boxes(~surveyed, 3)[1:-1, 1:-1] > 0
    target = np.where(mask & is_near_hole, weight, surveyed).astype(np.float32)
    area = _redistribute_area(target - weight, weight)
    # Within its pixel a galaxy may lie anywhere, whereas a grid's value is at the centre.
    gaps = area / counts.clip(1) if isinstance(shear, CatalogueShear) else (area - 1).clip(0)
    gap_pixels = math.sqrt(np.average(gaps, weights=area))
    if not np.array_equal(target, weight):
        area = _balance_area(area, target, 0.7 * max(gap_pixels, 1))
    return PixelCoverage(surveyed, area, _MIN_SMOOTHING_PER_GAP * gap_pixels)


def correct_dilution(shear: ShearMap, area: np.ndarray, surveyed: np.ndarray) -> ShearMap:
    """Return each pixel's shear times the area that it represents, with only the holes masked."""
    sigma = np.where(shear.mask, shear.sigma, np.median(shear.sigma[shear.mask]))
    return ShearMap(area * shear.gamma, sigma, surveyed, shear.pixel_arcmin)


def _estimate_counts(mask: np.ndarray) -> np.ndarray:
    """Estimate the galaxy count of each pixel of a grid from the fraction of empty neighbours."""
    neighbours = _sum_boxes(mask, 7)[3:-3, 3:-3][mask] - 1  # of the 48 others in a 7 x 7 square
    fill_fraction = max(float(np.median(neighbours)), 1) / 48
    if fill_fraction == 1:
        return mask * 100.0 * _MIN_HOLE_GALAXY_COUNT
    return mask * -math.log(1 - fill_fraction) / fill_fraction


def _find_holes(counts: np.ndarray) -> np.ndarray:
    """Return True in the empty squares, of any size, that the local density cannot explain."""
    holes = np.zeros(counts.shape, bool)
    side = 1
    undecided = counts == 0
    while undecided.any() and side <= max(counts.shape):
        is_empty = _sum_boxes(counts > 0, side) == 0
        expected = _sum_boxes(counts, 3 * side)[side:-side, side:-side] / 8
        holes |= _cover_squares(is_empty & (expected > _MIN_HOLE_GALAXY_COUNT), side)
        undecided &= _cover_squares(is_empty, side) & ~holes
        side = math.ceil(1.3 * side)
    return holes


def _sum_boxes(image: np.ndarray, side: int) -> np.ndarray:
    """Sum each square that overlaps the image; each axis grows by `side` - 1."""
    for _ in range(2):
        cumulative = np.pad(image.cumsum(axis=1), ((0, 0), (side, side - 1)), "edge")
        cumulative[:, :side] = 0
        image = (cumulative[:, side:] - cumulative[:, :-side]).T
    return image


def _cover_squares(is_selected: np.ndarray, side: int) -> np.ndarray:
    """Return True for the pixels in any selected square, indexed as by `_sum_boxes`."""
    inner = slice(side - 1, 1 - side or None)
    return _sum_boxes(is_selected, side)[inner, inner] > 0


def _compute_depth_weights(shear: ShearMap) -> np.ndarray:
    """Return 1 where observed, but less for pixels that are far shallower than their neighbours.

    The KS methods weight all pixels equally, so one galaxy in a pixel that the survey's edge cuts
    would make a false peak. A shallow region keeps its weight, and the mean is geometric so that a
    far deeper region does not make its neighbours seem shallow.
    """
    mask = shear.mask
    log_depth = -2 * np.log(np.where(mask, shear.sigma, 1))
    local_mean = smooth_gaussian(log_depth, 2) / smooth_gaussian(mask, 2).clip(1e-20)
    return mask * _weight_shallow_pixels(log_depth, local_mean, np.median(log_depth[mask]))


def _weight_shallow_pixels(
    log_depth: np.ndarray, local_mean: np.ndarray, median: float
) -> np.ndarray:
    """Return weights of at most 1, given ln(1 / sigma^2), its local mean and its median."""
    # Shallow pixels lower a geometric mean, by about half at an edge.
    typical = np.minimum(local_mean + math.log(2), median)
    return np.minimum(1, np.exp((log_depth - typical).clip(max=0)) / _SHALLOW_DEPTH_RATIO)


def _redistribute_area(missing: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Add each pixel's missing area to the nearest pixels that have weight."""
    area = weight.copy()
    width = 0.7
    while missing.any() and width < max(weight.shape):
        local_mean = smooth_gaussian(weight, width)
        is_reached = 2 * math.pi * width**2 * local_mean > 0.3  # as by one pixel 1.5 widths away
        area += weight * smooth_gaussian(missing * is_reached / local_mean.clip(1e-20), width)
        missing = missing * ~is_reached
        width *= 1.5
    return area


def _balance_area(area: np.ndarray, target: np.ndarray, width: float) -> np.ndarray:
    """Rescale the areas so that, once smoothed, they match `target` (Richardson-Lucy iteration)."""
    target = smooth_gaussian(target, width)
    for _ in range(_BALANCING_ITERATIONS):
        shortfall = target / smooth_gaussian(area, width).clip(1e-20)
        area = area * smooth_gaussian(shortfall, width)
    return area


def compute_pixel_areas(shear: SphericalShear) -> np.ndarray:
    """Return the factor on each HEALPix pixel's shear that makes a Kaiser-Squires map unbiased.

    It is above 1 where single pixels are empty, as by chance, which would dilute the map. It is
    below 1 for a pixel that is far shallower than those around it, as at an edge.
    """
    pixels = np.flatnonzero(shear.mask)
    chunks = np.array_split(pixels, 1 + len(pixels) // _CHUNK_PIXELS)
    pairs, triples = np.hstack([_count_pairs_and_triples(shear, chunk) for chunk in chunks])
    fill_fraction = (triples.sum() + 1) / (pairs.sum() + 1)
    if fill_fraction < _MIN_FILL_FRACTION and pairs.sum() > _MIN_PAIR_COUNT:
        raise InputError(
            f"only {fill_fraction:.0%} of the survey's pixels hold any shear at nside "
            f"{shear.nside}; give a lower --nside"
        )
    side = _CELL_PIXELS * 2 ** int(-np.log2(fill_fraction))  # sparse cells must be wider
    cells = find_parent_pixels(shear.nside, pixels, max(shear.nside // side, 1))

    def sum_in_cell(values: np.ndarray) -> np.ndarray:
        return np.bincount(cells, values)[cells]

    log_depth = -2 * np.log(shear.sigma[pixels])
    local_mean = sum_in_cell(log_depth) / sum_in_cell(np.ones(len(pixels)))
    # A cell with few pairs tends to the fill fraction of the full map.
    local_pairs = sum_in_cell(pairs) + _PRIOR_TRIPLE_COUNT / fill_fraction
    local_fill = (sum_in_cell(triples) + _PRIOR_TRIPLE_COUNT) / local_pairs
    area = np.zeros(len(shear.mask), np.float32)
    area[pixels] = _weight_shallow_pixels(log_depth, local_mean, np.median(log_depth)) / local_fill
    return area


def _count_pairs_and_triples(shear: SphericalShear, pixels: np.ndarray) -> np.ndarray:
    """Count the directions with an observed second neighbour, and with both first and second.

    The shape is (2, pixels). Their ratio is the fill fraction, unbiased by edges and wide holes.
    """
    counts = np.zeros((2, len(pixels)), int)
    neighbours = find_neighbours(shear.nside, pixels)
    for direction in (0, 2):
        between = neighbours[:, direction]
        is_pair = shear.mask[find_neighbours(shear.nside, between)[:, direction]]
        counts += [is_pair, is_pair & shear.mask[between]]
    return counts
