"""The noise of a reconstruction, and the number of false peaks that it causes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.fourier import irfft, rfft
from massmap.core.maps import MassMap
from massmap.core.spectrum import Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.utils.threads import map_in_parallel

# The degrees of freedom of a noise threshold that is known exactly: Student's t is then a Gaussian.
EXACT_NOISE_DOF = 1e9
# Noise peaks are counted above the highest S/N in this range that _MIN_PEAK_COUNT of them exceed.
_MIN_PEAK_SNR = 2.0
_MAX_PEAK_SNR = 3.0
_MIN_PEAK_COUNT = 300
_MAX_PEAK_DRAWS = 50
# The pixels in all noise realisations together, for counting peaks and for measuring `std`.
_PEAK_SAMPLE_PIXELS = 250_000
_STD_SAMPLE_PIXELS = 4e6

Filter = Callable[[np.ndarray], np.ndarray]  # from complex shear to E + iB


@dataclass(frozen=True)
class FalsePeaks:
    """A function from an S/N above about 2 to the expected number of noise peaks above it.

    That is the number of pixels above the S/N, times the probability that such a pixel is a peak.
    The probability is erf(roughness S/N)^2, which holds both for independent pixels and for a
    smooth field. Its one parameter is measured on noise realisations.

    Attributes:
        pixels: The number of pixels that can be peaks.
        roughness: Large if neighbouring pixels are independent, and small if they are correlated.
        dof: The degrees of freedom of the map's noise threshold, if measured on realisations.
    """

    pixels: float
    roughness: float
    dof: float = EXACT_NOISE_DOF

    @staticmethod
    def measured(
        noises: Iterable[np.ndarray],
        find: Callable[[np.ndarray, float], np.ndarray],
        pixels: int,
        dof: float = EXACT_NOISE_DOF,
    ) -> FalsePeaks:
        """Fit to complex S/N maps of noise. `find(snr, threshold)` returns the peak heights."""
        from scipy.special import erfinv  # SciPy is slow to import

        peak_lists = []
        for noise in noises:
            for mode in (noise.real, noise.imag):
                peak_lists += [find(sign * mode, _MIN_PEAK_SNR) for sign in (1, -1)]
        heights = np.sort(np.concatenate(peak_lists))
        threshold = _MIN_PEAK_SNR
        if len(heights) > _MIN_PEAK_COUNT:
            threshold = min(float(heights[-_MIN_PEAK_COUNT]), _MAX_PEAK_SNR)
        peaks_per_map = max(int(np.sum(heights >= threshold)), 1) / len(peak_lists)
        probability = min(peaks_per_map / float(FalsePeaks(pixels, 10, dof)(threshold)), 0.9999)
        return FalsePeaks(pixels, float(erfinv(math.sqrt(probability))) / threshold, dof)

    def __call__(self, snr: ArrayLike) -> np.ndarray:
        from scipy.special import erf, stdtr  # SciPy is slow to import

        height = np.asarray(snr, float)
        return self.pixels * stdtr(self.dof, -height) * erf(self.roughness * height) ** 2

    def within(self, share: float) -> FalsePeaks:
        """Return the false peaks expected in this fraction of the map's area."""
        return replace(self, pixels=share * self.pixels)


@dataclass(frozen=True, eq=False)
class NoisyMap(MassMap):
    """A reconstruction with its noise, before it is given coordinates.

    Attributes:
        std, std_b: The standard deviation of the noise in each mode.
        false_peaks: The expected noise peaks, if e / std is the detection significance.
        spectrum: The prior, for a method that has one.
        r_hat: The Gelman-Rubin statistic, for a method that samples.
        aperture_arcmin: The radius, for the aperture mass.
    """

    std: np.ndarray
    std_b: np.ndarray
    false_peaks: FalsePeaks | None = None
    spectrum: Spectrum | None = None
    r_hat: float | None = None
    aperture_arcmin: float | None = None

    def apply_mask(self, mask: np.ndarray) -> NoisyMap:
        """Return a copy whose maps are zero outside `mask`."""
        b = None if self.b is None else self.b * mask
        return replace(self, e=self.e * mask, b=b, std=self.std * mask, std_b=self.std_b * mask)


def divide_or_zero(values: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """Return values / divisor as float32, with 0 where the divisor is not positive."""
    return np.divide(values, divisor, out=np.zeros(values.shape, np.float32), where=divisor > 0)


def choose_peak_draw_count(mask: np.ndarray) -> int:
    """Return the number of noise realisations that put enough peaks within `mask`."""
    return min(math.ceil(_PEAK_SAMPLE_PIXELS / np.count_nonzero(mask)), _MAX_PEAK_DRAWS)


def measure_false_peaks(
    noises: Iterable[np.ndarray],
    std: np.ndarray,
    std_b: np.ndarray,
    mask: np.ndarray,
    find_peaks: Callable[[np.ndarray, np.ndarray, float], np.ndarray],
    dof: float = EXACT_NOISE_DOF,
) -> FalsePeaks:
    """Fit `FalsePeaks` to maps of pure noise, E + iB, with the peak finder of their geometry."""
    snrs = (divide_or_zero(n.real, std) + 1j * divide_or_zero(n.imag, std_b) for n in noises)

    def find_heights(snr: np.ndarray, threshold: float) -> np.ndarray:
        return snr.take(find_peaks(snr, mask, threshold))

    return FalsePeaks.measured(snrs, find_heights, int(np.count_nonzero(mask)), dof)


def compute_convolved_std(convolution: Filter, variance: np.ndarray) -> np.ndarray:
    """Return the exact noise of E, and equally of B, under a translation-invariant filter."""
    centre = np.array(variance.shape) // 2
    impulse = np.zeros(variance.shape, np.complex64)
    impulse[tuple(centre)] = 1
    response = np.roll(abs(convolution(impulse)).astype(float) ** 2, -centre, (0, 1))
    result = irfft(rfft(response) * rfft(variance.astype(float)), variance.shape[1])
    return np.sqrt(result.clip(0)).astype(np.float32)


def choose_draw_count(pixel_count: float, run_count: int) -> int:
    """Return the number of realisations that measure `std`: 400 for a small map, 100 for a large.

    A map that averages `run_count` runs of a method gets that many times fewer, but at least 50.
    """
    return max(int(np.clip(_STD_SAMPLE_PIXELS / pixel_count, 100, 400)) // run_count, 50)


def measure_noise_std(
    response: Filter,
    footprint: Footprint | SphericalShear,
    rng: np.random.Generator,
    draw_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard deviations of E and of B over `draw_count` noise realisations."""

    def draw_moments(stream: np.random.Generator) -> np.ndarray:
        kappa = response(footprint.draw_noise(stream))
        modes = np.array([kappa.real, kappa.imag], float)  # the std may be far below the mean
        return np.array([modes, modes**2])

    totals = reduce(
        np.add, map_in_parallel(draw_moments, rng.spawn(draw_count), footprint.mask.size)
    )
    mean, mean_square = totals / draw_count
    variance = (mean_square - mean**2).clip(0) * draw_count / (draw_count - 1)
    e, b = np.sqrt(variance).astype(np.float32)
    return e, b
