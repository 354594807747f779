"""Fourier and cosine transforms of maps, in the precision of their input."""

import numpy as np
from ducc0 import fft as _ducc

from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.utils.threads import choose_thread_count

_ORTHONORMAL, _INVERSE = 1, 2  # ducc's normalisations


def fft(image: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the 2-D Fourier transform, as in `numpy.fft.fft2`. `out` may be the input."""
    return _ducc.c2c(image, out=out, nthreads=choose_thread_count(image.size))


def ifft(modes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the inverse 2-D Fourier transform, as in `numpy.fft.ifft2`. `out` may be the input."""
    thread_count = choose_thread_count(modes.size)
    return _ducc.c2c(modes, forward=False, inorm=_INVERSE, out=out, nthreads=thread_count)


def rfft(image: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the 2-D Fourier transform of a real image, as in `numpy.fft.rfft2`."""
    return _ducc.r2c(image, out=out, nthreads=choose_thread_count(image.size))


def irfft(modes: np.ndarray, nx: int, out: np.ndarray | None = None) -> np.ndarray:
    """Return the real image, nx pixels wide, whose `rfft` is `modes`. This overwrites `modes`."""
    return _ducc.c2r(
        modes,
        lastsize=nx,
        forward=False,
        inorm=_INVERSE,
        out=out,
        nthreads=choose_thread_count(len(modes) * nx),
        allow_overwriting_input=True,
    )


def dct(image: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the orthonormal DCT-II. `out` may be the input."""
    return _ducc.dct(
        image, 2, inorm=_ORTHONORMAL, out=out, nthreads=choose_thread_count(image.size)
    )


def idct(modes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return the inverse of `dct`. `out` may be the input."""
    return _ducc.dct(
        modes, 3, inorm=_ORTHONORMAL, out=out, nthreads=choose_thread_count(modes.size)
    )


def even_fft(quadrant: np.ndarray) -> np.ndarray:
    """Return one quadrant of the FFT of a real map that is even in x and y, given one quadrant."""
    return _ducc.dct(quadrant, 1)


def view_pairs(array: np.ndarray) -> np.ndarray:
    """View complex numbers as (real, imaginary) pairs of floats, which kernels vectorise better."""
    return array.view(array.real.dtype)


def find_fast_size(pixels: int) -> int:
    """Return the smallest even FFT-efficient size that is at least `pixels`."""
    return 2 * _ducc.good_size((pixels + 1) // 2, True)


def compute_quadrant_ell(shape: tuple[int, int], pixel_arcmin: float) -> np.ndarray:
    """Return |ell| of the modes with kx >= 0 and ky >= 0. `mirror_frequencies` gives the others."""
    ky, kx = (np.fft.rfftfreq(n, pixel_arcmin * RADIANS_PER_ARCMIN) for n in shape)
    return 2 * np.pi * np.sqrt(ky[:, None] ** 2 + kx**2)


def compute_rfft_ell(shape: tuple[int, int], pixel_arcmin: float) -> np.ndarray:
    """Return |ell| of the modes of `rfft`."""
    return mirror_frequencies(compute_quadrant_ell(shape, pixel_arcmin), shape[0])


def mirror_frequencies(half: np.ndarray, n: int, axis: int = 0) -> np.ndarray:
    """Mirror the frequencies >= 0 of an axis to all n of them, in FFT order."""
    index = np.arange(n)
    return half.take(np.minimum(index, n - index), axis)


def compute_band_powers(
    image: np.ndarray, pixel_arcmin: float, band_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean ell, mean C_ell and mode count in up to `band_count` logarithmic bands."""
    amplitudes = abs(rfft(image)).ravel()[1:]  # the first mode is the mean
    power = amplitudes**2 * (pixel_arcmin * RADIANS_PER_ARCMIN) ** 2 / image.size
    ell = compute_rfft_ell((len(image), image.shape[1]), pixel_arcmin).ravel()[1:]
    log_ell = np.log(ell)
    _, band = np.unique(np.rint(band_count * log_ell / np.ptp(log_ell)), return_inverse=True)
    counts = np.bincount(band)
    return np.bincount(band, ell) / counts, np.bincount(band, power) / counts, counts
