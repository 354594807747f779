"""Local maxima of a map."""

import math

import numpy as np

from massmap.core.healpix import find_neighbours, infer_nside
from massmap.utils.jit import kernel

_SHOULDER_PIXELS = 4  # a peak this close to a higher one is always its shoulder
_MIN_DIP_SIGMA = 2  # the dip in S/N that separates two peaks
_TOP_PEAK_COUNT = 20  # every peak is compared with this many of the highest
_NEAR_PIXELS = 24  # and with any higher one within this distance


@kernel
def find_peaks(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the flat indices of the pixels strictly above their eight neighbours.

    Masked pixels and the outer ring are never peaks. Both arrays are contiguous.
    """
    ny, nx = image.shape
    peaks = np.empty((ny // 2 + 1) * (nx // 2 + 1), np.int32)
    is_peak = np.zeros(-(-nx // 8) * 8, np.uint8)
    words = is_peak.view(np.uint64)
    count = np.uint64(0)
    for y in range(1, ny - 1):
        below, row, above, observed = image[y - 1], image[y], image[y + 1], mask[y]
        for x in range(nx - 2):
            highest = max(below[x], below[x + 1], below[x + 2], row[x])
            highest = max(highest, row[x + 2], above[x], above[x + 1], above[x + 2])
            is_peak[x] = (row[x + 1] > highest) & observed[x + 1]
        for word in range(len(words)):
            if words[word]:  # rare on smooth maps; on noisy ones, per-pixel branches mispredict
                for x in range(8 * word, 8 * word + 8):
                    peaks[count] = y * nx + x + 1
                    count += np.uint64(is_peak[np.uint64(x)])
    return peaks[:count]


def find_distinct_peaks(
    snr: np.ndarray, mask: np.ndarray, min_snr: float, count: int | None = None
) -> np.ndarray:
    """Return the flat indices of the peaks above `min_snr`, highest first, without shoulders.

    A peak is a shoulder if it is close to a higher one, or if S/N hardly dips between the two.
    """
    peaks = find_peaks(snr, mask & (snr > min_snr))
    peaks = peaks[np.argsort(-snr.take(peaks), kind="stable")]
    return _remove_shoulders(snr, peaks, len(peaks) if count is None else count)


def find_spherical_peaks(snr: np.ndarray, mask: np.ndarray, min_snr: float) -> np.ndarray:
    """Return the HEALPix pixels above `min_snr` and above their neighbours, highest first."""
    peaks = np.flatnonzero(mask & (snr > min_snr))
    neighbour_snr = snr[find_neighbours(infer_nside(len(snr)) or 1, peaks)]
    peaks = peaks[snr[peaks] > neighbour_snr.max(axis=1)]
    return peaks[np.argsort(-snr[peaks], kind="stable")]


@kernel
def _remove_shoulders(snr: np.ndarray, peaks: np.ndarray, max_count: int) -> np.ndarray:
    """Compare each peak with the highest few, and with any higher peak near it."""
    kept, count, is_kept = np.empty_like(peaks), 0, np.zeros(snr.shape, np.bool_)
    for peak in peaks:
        if count == max_count:
            break
        y, x = divmod(peak, snr.shape[1])
        top, left = max(y - _NEAR_PIXELS, 0), max(x - _NEAR_PIXELS, 0)
        rows, columns = np.nonzero(is_kept[top : y + _NEAR_PIXELS, left : x + _NEAR_PIXELS])
        near = (rows + top) * snr.shape[1] + columns + left
        for higher in np.concatenate((kept[: min(count, _TOP_PEAK_COUNT)].astype(np.int64), near)):
            if _is_shoulder(snr, peak, higher):
                break
        else:
            kept[count], is_kept[y, x] = peak, True
            count += 1
    return kept[:count]


@kernel
def _is_shoulder(snr: np.ndarray, peak: int, higher: int) -> bool:
    y, x = divmod(peak, snr.shape[1])
    dy, dx = higher // snr.shape[1] - y, higher % snr.shape[1] - x
    distance, height = math.hypot(dy, dx), snr[y, x]
    if distance <= _SHOULDER_PIXELS:
        return True
    # At high S/N fluctuations of the noise map alone make dips of a few percent.
    dip_level = height - max(min(_MIN_DIP_SIGMA, height / 2), height / 5)
    step_count = math.ceil(distance)
    for step in range(1, step_count):
        if snr[round(y + dy * step / step_count), round(x + dx * step / step_count)] <= dip_level:
            return False
    return True
