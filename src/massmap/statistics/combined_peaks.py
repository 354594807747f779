"""The peaks and troughs of source bins combined, and each bin's S/N at them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.maps import merge_counted_masks
from massmap.core.peaks import find_peaks
from massmap.statistics.joint import JointStatistic, convert_levels, prepare_stack
from massmap.statistics.statistic import Block

_INNER_EDGES = np.array([1.5, 2.5, 4.0])


def combined_peaks(
    kappa: ArrayLike,
    sigma: ArrayLike,
    mask: ArrayLike,
    scales: int = 4,
    *,
    levels: ArrayLike | None = None,
) -> np.ndarray:
    """Count the peaks and troughs of several maps combined, and sum each map's S/N at them.

    In each starlet plane, the maps' S/N values are added and divided by the root of their number.
    The peaks of that sum, and then its troughs, are binned by height, with inner edges
    at 1.5, 2.5 and 4. How the signal at a peak rises from one source bin to the next encodes its
    distance. The result is (scales + 1, 2, maps + 1, 4), with the counts before the maps' sums.

    Args:
        kappa: Convergence maps, such as one for each source bin: (maps, y, x).
        sigma: The noise of one shear component: a number or a map, for all maps or for each.
        mask: True where observed, for all maps or for each.
        scales: The number of starlet bands. The coarse plane follows them.
        levels: The typical rms of each plane's S/N, by which it is divided: (maps, scales + 1).
    """
    return CombinedPeaks(scales, levels=convert_levels(levels))(*prepare_stack(kappa, sigma, mask))


class CombinedPeaks(JointStatistic):
    """`combined_peaks` as a `Statistic`."""

    label = "combined peaks"
    is_additive = True

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        size = 2 * (len(sources) + 1) * (len(_INNER_EDGES) + 1)
        return self.build_band_blocks(pixel_arcmin, sources, [size] * (self.scales + 1))

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        counted = merge_counted_masks(footprints)
        histograms = []
        for band in self.compute_planes(kappa, footprints):
            combined = band.sum(axis=0) / np.float32(np.sqrt(len(band)))
            histograms.append([_sum_at_peaks(im, band, counted) for im in (combined, -combined)])
        return np.array(histograms)


def _sum_at_peaks(image: np.ndarray, maps: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Return the peak count in each bin of height, followed by each map's sum over those peaks."""
    peaks = find_peaks(image, counted)
    bin_count = len(_INNER_EDGES) + 1
    bin_index = np.searchsorted(_INNER_EDGES, image.take(peaks), side="right")
    counts = np.bincount(bin_index, minlength=bin_count)
    sums = [np.bincount(bin_index, snr.take(peaks), bin_count) for snr in maps]
    return np.array([counts, *sums])
