"""One HEALPix map from a method that works on flat tiles."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.ndimage import map_coordinates

from massmap.catalogue.spherical_tiles import SphericalTile, cover_with_tiles, get_margin_degrees
from massmap.core.filters import smooth_gaussian
from massmap.core.harmonics import Harmonics, compute_gaussian_beam
from massmap.core.healpix import find_pixel_centres, find_pixels
from massmap.core.maps import ShearMap
from massmap.core.spectrum import Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.finished import FinishedMap
from massmap.mapping.methods.spherical import solve_wiener_modes
from massmap.mapping.noise import Filter, NoisyMap, divide_or_zero

MIN_TILED_NSIDE = 32  # below this, a tile has too few pixels
FLAT_PIXEL_RATIO = 1.2  # of a flat pixel's side to a HEALPix one's, which leaves few of them empty
_BLEND_FRACTION = 0.75  # of the margin: the width of the strip in which two tiles are blended
_LARGE_SCALE_FRACTION = 0.5  # of the margin: the Gaussian width of the scales from the sphere


def stitch_tiles(
    shear: SphericalShear,
    surveyed: np.ndarray,
    map_tile: Callable[[ShearMap], FinishedMap],
    spectrum: Spectrum,
    smoothing_arcmin: float,
    noises: Sequence[SphericalShear] = (),
    build_filter: Callable[[ShearMap], Filter] | None = None,
) -> NoisyMap:
    """Map each tile, replace its largest scales, and blend it with its neighbours.

    A tile excludes the shear around it, so it lacks the modes that are wider than its margin.
    It takes those from a Wiener filter on the sphere. That step, the interpolation and the
    blending all change the noise, by a factor that `noises` measure for each tile.

    Args:
        shear: The observed shear, with its noise and mask.
        surveyed: True for the pixels to map, among which are all observed ones.
        map_tile: Makes the flat map of one tile.
        spectrum: The prior of the largest scales.
        smoothing_arcmin: The standard deviation of the Gaussian that smooths the largest scales.
        noises: Realisations of the noise. Without them, `std` is that of the tiles.
        build_filter: Given a tile's shear, returns the response of `map_tile` to noise.
    """
    margin = get_margin_degrees(shear.nside)
    lmax = min(round(4 / np.radians(_LARGE_SCALE_FRACTION * margin)), 3 * shear.nside - 1)
    harmonics = Harmonics(shear.nside, lmax, surveyed)
    beam = harmonics.expand_to_coefficients(
        compute_gaussian_beam(lmax, np.radians(smoothing_arcmin / 60))
    )
    (large_e, large_b), *large_noises = (
        [
            harmonics.synthesise_scalar(beam * modes)
            for modes in solve_wiener_modes(data, spectrum, harmonics)
        ]
        for data in (shear, *noises)
    )
    e, b, std, std_b, weight_sum = np.zeros((5, len(surveyed)), np.float32)
    tile_variances = np.zeros((2, len(surveyed)), np.float32)
    stitched_noises = np.zeros((len(noises), 2, len(surveyed)), np.float32)
    tile_weights = []
    has_b = True
    r_hats: list[Any] = []
    for tile in cover_with_tiles(surveyed, FLAT_PIXEL_RATIO * shear.pixel_arcmin):
        if not shear.mask[tile.pixels].any():
            continue
        flat_shear = tile.project_shear(shear)
        flat = map_tile(flat_shear)
        blender = _TileBlender(tile, flat.mask)
        tile_weights.append((tile.pixels, blender.weight))
        weight_sum[tile.pixels] += blender.weight
        has_b = flat.b is not None
        if "R_HAT" in flat.origin:
            r_hats.append(flat.origin["R_HAT"][0])
        for total, image, large_scales in (e, flat.e, large_e), (b, flat.b, large_b):
            if image is not None:
                blender.add_map(total, image, large_scales)
        blender.add_image(std, flat.std)
        blender.add_image(std_b, flat.std_b)
        if build_filter is None:
            continue
        apply_filter = build_filter(flat_shear)
        for noise, totals, references in zip(noises, stitched_noises, large_noises, strict=True):
            kappa = apply_filter(tile.project_shear(noise).gamma)
            for mode, image in enumerate((kappa.real, kappa.imag)):
                blender.add_image(tile_variances[mode], image**2)
                blender.add_map(totals[mode], image, references[mode])
    for total in (e, b, std, std_b, tile_variances, stitched_noises):
        np.divide(total, weight_sum, out=total, where=weight_sum > 0)
    if noises:
        variances = (stitched_noises**2).sum(axis=0)
        for total, after, before in zip((std, std_b), variances, tile_variances, strict=True):
            gains = _sum_noise_gains(tile_weights, after, before, divide_or_zero(shear.mask, total))
            total *= divide_or_zero(gains, weight_sum)
    return NoisyMap(e, b if has_b else None, std, std_b, r_hat=max(r_hats, default=None))


def _sum_noise_gains(
    tile_weights: list[tuple[np.ndarray, np.ndarray]],
    stitched_variance: np.ndarray,
    tile_variance: np.ndarray,
    inverse_std: np.ndarray,
) -> np.ndarray:
    """Sum each tile's ratio of rms noise after and before stitching, times its blending weight."""
    total = np.zeros_like(tile_variance)
    for pixels, weight in tile_weights:
        precision = weight * inverse_std[pixels].astype(float) ** 2
        after, before = precision @ stitched_variance[pixels], precision @ tile_variance[pixels]
        total[pixels] += weight * (np.sqrt(after / before) if before > 0 else 1)
    return total


class _TileBlender:
    """Adds one tile's flat images to HEALPix maps, with a blending weight for each pixel."""

    def __init__(self, tile: SphericalTile, mask: np.ndarray):
        margin = get_margin_degrees(tile.nside)
        lon, lat = find_pixel_centres(tile.nside, tile.pixels)
        offset = tile.compute_distance(lon, lat) / (_BLEND_FRACTION * margin)
        self.weight = (1 - np.sin(np.pi * offset.clip(-0.5, 0.5))) / 2  # from 1 inside to 0 outside
        self._pixels, self._mask = tile.pixels, mask
        self._coordinates = tile.grid.to_pixels(lon, lat)[::-1]
        y, x = np.indices(mask.shape)
        self._nearest = find_pixels(tile.nside, *tile.grid.wcs.wcs_pix2world(x, y, 0))
        self._width = 60 * _LARGE_SCALE_FRACTION * margin / tile.grid.pixel_arcmin
        self._coverage = smooth_gaussian(mask, self._width).clip(1e-6)

    def add_image(self, total: np.ndarray, image: np.ndarray, order: int = 1) -> None:
        """Add an image to `total`, interpolated by a spline of this order."""
        values = map_coordinates(image, self._coordinates, order=order, mode="nearest")
        total[self._pixels] += self.weight * values

    def add_map(self, total: np.ndarray, image: np.ndarray, on_sphere: np.ndarray) -> None:
        """Add a convergence map, after replacing its largest scales by those of `on_sphere`."""
        difference = smooth_gaussian((on_sphere[self._nearest] - image) * self._mask, self._width)
        self.add_image(total, image + difference / self._coverage, order=3)
