"""Slow reference implementations of the equations, which share no code with the package."""

import numpy as np
from scipy import ndimage


def compute_phase(shape):
    k = np.fft.fftfreq(shape[1]) + 1j * np.fft.fftfreq(shape[0])[:, None]
    k[0, 0] = 1
    p = k**2 / abs(k) ** 2
    p[0, 0] = 0
    return p


def compute_shear(kappa):
    return np.fft.ifft2(compute_phase(kappa.shape) * np.fft.fft2(kappa))


def invert_shear(gamma):
    return np.fft.ifft2(compute_phase(gamma.shape).conj() * np.fft.fft2(gamma))


def smooth_b3(image, j):
    taps = np.zeros(4 * 2**j + 1)
    taps[:: 2**j] = np.array([1, 4, 6, 4, 1]) / 16
    for axis in (0, 1):
        image = ndimage.correlate1d(image, taps, axis, mode="nearest")
    return image


def compute_starlet(image, scales):
    planes = []
    for j in range(scales):
        planes.append(image - smooth_b3(image, j))
        image = smooth_b3(image, j)
    return np.array([*planes, image])


def find_peaks(image, mask):
    """Return (y, x) of each peak, highest first."""
    ring = np.ones((3, 3), bool)
    ring[1, 1] = False
    highest = ndimage.maximum_filter(image, footprint=ring, mode="constant", cval=np.inf)
    positions = np.argwhere((image > highest) & mask)
    return positions[np.argsort(-image[tuple(positions.T)])]


def draw_gaussian_field(rng, shape, cl, pixel_arcmin=1.0):
    pixel = np.radians(pixel_arcmin / 60)
    ell = 2 * np.pi * np.hypot(*np.meshgrid(*(np.fft.fftfreq(n, pixel) for n in shape[::-1])))
    gain = np.sqrt(cl(np.maximum(ell, 1))) / pixel * (ell > 0)
    return np.fft.ifft2(gain * np.fft.fft2(rng.standard_normal(shape))).real


def draw_noise(rng, sigma):
    return sigma * (rng.standard_normal(sigma.shape) + 1j * rng.standard_normal(sigma.shape))


def compute_rms(values):
    return np.sqrt(np.mean(np.abs(values) ** 2))
