"""Galaxies, or finer pixels, to one HEALPix map of shear."""

from collections.abc import Iterable

import numpy as np

from massmap.catalogue.counted import CountedCatalogue
from massmap.catalogue.provenance import build_catalogue_cards
from massmap.core.healpix import (
    compute_transport_factor,
    find_pixel_centres,
    find_pixels,
    require_nside,
)
from massmap.core.spherical_shear import SphericalShear
from massmap.utils.errors import InputError

_BLOCK_SIZE = 2**16  # positions at a time, which fit in the CPU cache


class SphericalCatalogueShear(SphericalShear):
    """A `SphericalShear` binned from galaxies, with the metadata that `map_sphere` needs.

    Attributes:
        is_reduced: Whether the pixels hold reduced shear, gamma / (1 - kappa), as real shapes do.
        smoothing_arcmin: The smoothing that suits the catalogue's density.
    """

    is_reduced: bool
    smoothing_arcmin: float


def _average_shears(
    nside: int, blocks: Iterable[tuple[np.ndarray, ...]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel's weighted mean shear, transported to its centre; its noise; and the mask.

    A block holds longitudes, latitudes, shears, weights, and the variances of the shears' noise.
    """
    require_nside(nside)
    # Pages that are never written take no memory.
    shear_sum = np.zeros(12 * nside**2, complex)
    weight_sum, variance_sum = np.zeros((2, 12 * nside**2))
    for columns in blocks:
        for start in range(0, len(columns[0]), _BLOCK_SIZE):
            lon, lat, shear, weight, variance = (c[start : start + _BLOCK_SIZE] for c in columns)
            pixel = find_pixels(nside, lon, lat)
            rotated = shear * compute_transport_factor(lon, lat, *find_pixel_centres(nside, pixel))
            np.add.at(shear_sum, pixel, weight * rotated)
            np.add.at(weight_sum, pixel, weight)
            np.add.at(variance_sum, pixel, weight**2 * variance)
    mask = weight_sum > 0
    gamma, sigma = np.zeros(len(mask), np.complex64), np.zeros(len(mask), np.float32)
    gamma[mask] = shear_sum[mask] / weight_sum[mask]
    sigma[mask] = np.sqrt(variance_sum[mask]) / weight_sum[mask]
    return gamma, sigma, mask


def bin_on_sphere(catalogue: CountedCatalogue, nside: int) -> SphericalCatalogueShear:
    """Bin a catalogue's galaxies into a HEALPix map of shear.

    Each pixel holds the weighted mean shape, with noise sigma_e sqrt(sum w^2) / sum w.
    """
    if catalogue.columns.is_flat:
        raise InputError("the catalogue has x and y, and no RA and Dec; omit --nside")
    blocks = ((g.lon, g.lat, g.shape, g.weight, var) for g, var in catalogue.read_galaxies())
    shear = SphericalCatalogueShear(*_average_shears(nside, blocks), frame="west")
    shear.is_reduced = catalogue.is_reduced
    shear.smoothing_arcmin = catalogue.smoothing_arcmin
    shear.origin = build_catalogue_cards(catalogue)
    return shear


def degrade_shear(shear: SphericalShear, nside: int) -> SphericalShear:
    """Return the inverse-variance mean of the shear in each pixel of a lower nside."""
    if nside > shear.nside:
        raise InputError(f"--nside is {nside}, but the maps have {shear.nside}; give at most that")
    if nside == shear.nside:
        return shear
    pixels = np.flatnonzero(shear.mask)
    variance = shear.sigma[pixels].astype(float) ** 2
    block = *find_pixel_centres(shear.nside, pixels), shear.gamma[pixels], 1 / variance, variance
    means = _average_shears(nside, [block])
    coarse = SphericalShear(*means, frame="west", galactic=shear.is_galactic)
    coarse.origin = shear.origin
    return coarse
