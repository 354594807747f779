"""The spherical geometry: KS and Wiener on the HEALPix sphere, and other methods on flat tiles."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from massmap.catalogue.spherical_binning import SphericalCatalogueShear
from massmap.core.filters import smooth_gaussian
from massmap.core.fourier import find_fast_size
from massmap.core.harmonics import (
    Harmonics,
    compute_filtered_std,
    compute_gaussian_beam,
    compute_inverse_shear_factor,
)
from massmap.core.healpix import dilate_mask
from massmap.core.maps import ShearMap, choose_border_pixels
from massmap.core.peaks import find_spherical_peaks
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.coverage import compute_pixel_areas, correct_dilution, measure_coverage
from massmap.mapping.finished import FinishedSphere
from massmap.mapping.fitted_spectrum import fit_spherical_spectrum
from massmap.mapping.flat import map_shear
from massmap.mapping.methods.method import Method
from massmap.mapping.methods.registry import get_method
from massmap.mapping.methods.spherical import solve_wiener_modes
from massmap.mapping.noise import (
    Filter,
    NoisyMap,
    choose_draw_count,
    choose_peak_draw_count,
    divide_or_zero,
    measure_false_peaks,
    measure_noise_std,
)
from massmap.mapping.pipeline import Geometry, run_pipeline
from massmap.mapping.resolution import BINNING_VARIANCE
from massmap.mapping.stitching import FLAT_PIXEL_RATIO, MIN_TILED_NSIDE, stitch_tiles
from massmap.mapping.strong_lensing import solve_subcritical_shear
from massmap.utils.errors import InputError

_MIN_BEAM = 1e-6  # multipoles that the smoothing damps below this are omitted
_MAX_SMOOTHING_ARCMIN = 1200
_RIM_PIXELS = 4  # the map extends this far into holes, and past edges
_LARGE_SCALE_PRIOR_FACTOR = 4  # widens the prior of the largest scales, if a method has no prior
_MAX_DRAWN_PIXELS = 3_000_000  # over all noise realisations on the full sphere
_MAX_STITCHING_DRAWS = 8  # they measure a ratio of correlated variances, which converges quickly


def map_sphere(
    shear: SphericalShear,
    method: str = "ks",
    *,
    rng: np.random.Generator,
    smoothing_arcmin: float | None = None,
    spectrum: Spectrum | None = None,
) -> FinishedSphere:
    """Make one HEALPix mass map with its noise.

    KS and Wiener work on the sphere itself. The other methods work on flat tiles, which are joined
    without seams and take their largest scales from the sphere.

    Args:
        shear: The observed shear. If `SphericalFields` binned it from a catalogue, it is
            corrected for reduced shear.
        method: The name of any method of `map_shear`.
        rng: The random generator for the noise realisations, or for the sampler.
        smoothing_arcmin: The standard deviation of the Gaussian that smooths the map. By default
            the two KS methods get about one pixel, and the others get none.
        spectrum: The prior of the methods that denoise; by default a smooth fit to the data.
    """
    if method == "aperture_mass":
        raise InputError("the aperture mass is made on flat grids; omit --nside, or use ks")
    if shear.nside < MIN_TILED_NSIDE and method not in ("ks", "wiener"):
        raise InputError(
            f"{method} needs an nside of {MIN_TILED_NSIDE} or more, got {shear.nside}; use ks or "
            "wiener"
        )
    fields = run_pipeline(SphericalGeometry(shear, spectrum, rng, method), method, smoothing_arcmin)
    return FinishedSphere(**fields, is_galactic=shear.is_galactic)


@dataclass(eq=False)
class SphericalGeometry(Geometry[SphericalShear]):
    """The HEALPix sphere. Its flat tiles, if any, are mapped by `method_name`."""

    method_name: str

    def __post_init__(self) -> None:
        shear = self.shear
        self.max_smoothing_arcmin = _MAX_SMOOTHING_ARCMIN
        self._area = compute_pixel_areas(shear)
        self.surveyed = dilate_mask(shear.mask, _RIM_PIXELS)
        self._get_true_shear = cache(partial(_solve_true_shear, shear, self._area))
        max_draw_count = math.ceil(_MAX_DRAWN_PIXELS / len(shear.mask))
        self._draw_count = min(choose_peak_draw_count(shear.mask), max_draw_count)

    def choose_ks_smoothing(self, requested_arcmin: float | None) -> float:
        """Return the requested smoothing; by default one pixel, or enough to bridge the gaps."""
        if requested_arcmin is not None:
            return requested_arcmin
        shear = self.shear
        gap_pixels = math.sqrt(max(np.median(self._area[shear.mask]) - 1, 0))
        min_arcmin = shear.smoothing_arcmin if isinstance(shear, SphericalCatalogueShear) else 0.0
        return max(float(f"{shear.pixel_arcmin * max(2 * gap_pixels, 1):.2g}"), min_arcmin)

    def reconstruct(self, method: Method, smoothing_arcmin: float) -> NoisyMap:
        """Return the map and its noise, which are 0 outside `surveyed`."""
        shear = self.shear
        if isinstance(shear, SphericalCatalogueShear) and shear.is_reduced:
            shear = self._get_true_shear(max(smoothing_arcmin, self.choose_ks_smoothing(None)))
        if method is get_method("ks"):
            return self._reconstruct_ks(shear, smoothing_arcmin).apply_mask(self.surveyed)
        prior = self.spectrum or fit_spherical_spectrum(shear)
        run = self._reconstruct_wiener if self.method_name == "wiener" else self._reconstruct_tiles
        maps = run(shear, smoothing_arcmin, prior)
        if maps.false_peaks is None and not method.std_follows_signal:
            # Noise peaks are as dense as in a KS map of this smoothing.
            ks_peaks = self._reconstruct_ks(shear, smoothing_arcmin).false_peaks
            assert ks_peaks is not None
            dof = choose_draw_count(len(shear.mask), 1) - 1
            maps = replace(maps, false_peaks=replace(ks_peaks, dof=dof))
        return replace(maps, spectrum=prior if method.denoises else None).apply_mask(self.surveyed)

    def _reconstruct_ks(self, shear: SphericalShear, smoothing_arcmin: float) -> NoisyMap:
        gain = _compute_ks_gain(shear, smoothing_arcmin)
        harmonics = Harmonics(shear.nside, len(gain) - 1, self.surveyed)
        factors = harmonics.expand_to_coefficients(gain)

        def filter_shear(gamma: np.ndarray) -> np.ndarray:
            modes = harmonics.analyse_shear(self._area * gamma)
            return harmonics.synthesise_convergence(modes * factors)

        kappa = filter_shear(shear.gamma)
        std = compute_filtered_std((self._area * shear.sigma) ** 2, gain, self.surveyed)
        noises = (filter_shear(shear.draw_noise(self.rng)) for _ in range(self._draw_count))
        false_peaks = measure_false_peaks(noises, std, std, shear.mask, find_spherical_peaks)
        return NoisyMap(kappa.real, kappa.imag, std, std, false_peaks)

    def _reconstruct_wiener(
        self, shear: SphericalShear, smoothing_arcmin: float, spectrum: Spectrum
    ) -> NoisyMap:
        """Return the Wiener map. Its noise is measured on flat tiles where possible, for speed."""
        harmonics = Harmonics(shear.nside, None, self.surveyed)
        beam = _compute_beam(shear, smoothing_arcmin, harmonics.lmax)
        beam = harmonics.expand_to_coefficients(beam)

        def filter_shear(gamma: np.ndarray) -> np.ndarray:
            data = SphericalShear(gamma, shear.sigma, shear.mask, frame="west")
            modes = solve_wiener_modes(data, spectrum, harmonics)
            return harmonics.synthesise_convergence(beam * modes)

        kappa = filter_shear(shear.gamma)
        noises = [filter_shear(shear.draw_noise(self.rng)) for _ in range(self._draw_count)]
        is_tiled = shear.nside > MIN_TILED_NSIDE
        draw_count = choose_draw_count(len(shear.mask), 1 if is_tiled else 4)
        if is_tiled:
            tiled = self._reconstruct_tiles(shear, smoothing_arcmin, spectrum)
            # Tiles lack the noise of the largest scales, so draws on the sphere normalise it.
            snrs = (divide_or_zero(abs(noise), tiled.std)[shear.mask] for noise in noises)
            scale = math.sqrt(np.mean([np.mean(snr**2) for snr in snrs]) / 2)
            std, std_b = scale * tiled.std, scale * tiled.std_b
        else:
            std, std_b = measure_noise_std(filter_shear, shear, self.rng, draw_count)
        dof = draw_count - 1
        false_peaks = measure_false_peaks(noises, std, std, shear.mask, find_spherical_peaks, dof)
        return NoisyMap(kappa.real, kappa.imag, std, std_b, false_peaks)

    def _reconstruct_tiles(
        self, shear: SphericalShear, smoothing_arcmin: float, spectrum: Spectrum
    ) -> NoisyMap:
        """Map flat tiles, and stitch them into one HEALPix map."""
        method = get_method(self.method_name)
        flat_pixel_arcmin = FLAT_PIXEL_RATIO * shear.pixel_arcmin
        tile_smoothing = _subtract_pixel_blur(shear, smoothing_arcmin, flat_pixel_arcmin)
        map_tile = partial(
            map_shear,
            method=self.method_name,
            rng=self.rng,
            smoothing_arcmin=tile_smoothing,
            spectrum=spectrum,
            noise_draws=choose_draw_count(len(shear.mask), method.run_count),
        )
        prior = spectrum if method.denoises else spectrum.scaled(_LARGE_SCALE_PRIOR_FACTOR)
        kernel_arcmin = _subtract_pixel_blur(shear, smoothing_arcmin)
        stitch = partial(stitch_tiles, shear, self.surveyed, map_tile, prior, kernel_arcmin)
        # The Wiener map normalises its own noise, and the lognormal `std` is a posterior's width.
        if self.method_name in ("wiener", "lognormal"):
            return stitch()
        noises = [
            SphericalShear(shear.draw_noise(self.rng), shear.sigma, shear.mask, frame="west")
            for _ in range(min(self._draw_count, _MAX_STITCHING_DRAWS))
        ]
        # MCALens passes noise through its Wiener filter, apart from rare detections.
        response = get_method("wiener") if method.denoises else method

        def build_filter(tile: ShearMap) -> Filter:
            ny, nx = tile.mask.shape
            kernel_pixels = tile_smoothing / tile.pixel_arcmin
            margin = int(8 * kernel_pixels)
            widths = [
                (0, find_fast_size(n + max(choose_border_pixels(n), margin)) - n) for n in (ny, nx)
            ]
            area: np.ndarray | int = 1
            if not response.denoises:
                coverage = measure_coverage(tile)
                area, tile = coverage.area, correct_dilution(tile, coverage.area, coverage.surveyed)
            footprint = tile.padded(widths).footprint

            def filter_shear(gamma: np.ndarray) -> np.ndarray:
                padded = ShearMap.on(footprint, np.pad(area * gamma, widths))
                kappa = response(padded, spectrum, self.rng).complex
                return smooth_gaussian(kappa, kernel_pixels)[:ny, :nx]

            return filter_shear

        return stitch(noises, build_filter)


def _subtract_pixel_blur(
    shear: SphericalShear, smoothing_arcmin: float, flat_pixel_arcmin: float = 0
) -> float:
    """Return the Gaussian width that gives `smoothing_arcmin` in total with the binning's blur."""
    binned_pixel_arcmin = shear.pixel_arcmin if isinstance(shear, SphericalCatalogueShear) else 0
    blur_variance = BINNING_VARIANCE * (binned_pixel_arcmin**2 + flat_pixel_arcmin**2)
    return math.sqrt(max(smoothing_arcmin**2 - blur_variance, 0))


def _compute_beam(shear: SphericalShear, smoothing_arcmin: float, lmax: int) -> np.ndarray:
    kernel_arcmin = _subtract_pixel_blur(shear, smoothing_arcmin)
    return compute_gaussian_beam(lmax, kernel_arcmin * RADIANS_PER_ARCMIN)


def _compute_ks_gain(shear: SphericalShear, smoothing_arcmin: float) -> np.ndarray:
    """Return smoothed kappa_lm / gamma_lm for each multipole at which the beam is significant."""
    lmax = 3 * shear.nside - 1
    beam = _compute_beam(shear, smoothing_arcmin, lmax)
    return (beam * compute_inverse_shear_factor(lmax))[: max(np.count_nonzero(beam > _MIN_BEAM), 3)]


def _solve_true_shear(
    reduced: SphericalShear, area: np.ndarray, smoothing_arcmin: float
) -> SphericalShear:
    """Correct for reduced shear, with the kappa of a smoothed KS map."""
    gain = _compute_ks_gain(reduced, smoothing_arcmin)
    harmonics = Harmonics(reduced.nside, len(gain) - 1, reduced.mask)
    factors = harmonics.expand_to_coefficients(gain)
    shear = copy.copy(reduced)
    shear.gamma, kappa = solve_subcritical_shear(
        reduced.gamma,
        lambda g: harmonics.synthesise_scalar(harmonics.analyse_shear(area * g)[0] * factors),
    )
    shear.sigma = (1 - kappa) * reduced.sigma
    return shear
