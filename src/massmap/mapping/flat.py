"""The flat geometry: reconstruction and noise propagation on a padded grid."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from astropy.wcs import WCS

from massmap.catalogue.binning import CatalogueShear
from massmap.catalogue.tiling import Grid
from massmap.core.aperture import choose_default_radius
from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint
from massmap.core.maps import ShearMap
from massmap.core.peaks import find_distinct_peaks
from massmap.core.spectrum import Spectrum
from massmap.mapping.coverage import PixelCoverage, correct_dilution, measure_coverage
from massmap.mapping.finished import FinishedMap
from massmap.mapping.methods.aperture_mass import aperture_mass, compute_aperture_std
from massmap.mapping.methods.lognormal import LognormalPosterior
from massmap.mapping.methods.method import Method, NoiseResponse
from massmap.mapping.methods.registry import get_method
from massmap.mapping.noise import (
    EXACT_NOISE_DOF,
    NoisyMap,
    choose_draw_count,
    choose_peak_draw_count,
    compute_convolved_std,
    divide_or_zero,
    measure_false_peaks,
    measure_noise_std,
)
from massmap.mapping.pipeline import Geometry, run_pipeline
from massmap.mapping.resolution import (
    choose_ks_smoothing,
    compute_border,
    compute_kernel_width,
    downsample_shear,
    upsample_map,
)
from massmap.mapping.strong_lensing import solve_flat_shear, subtract_circular_lens
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError, require_count

# Chains that have nearly converged, as around a strong lens, are run again with more steps.
_RETRY_MAX_R_HAT = 1.3
_RETRY_STEP_FACTOR = 8
_STRONG_LENS_SNR = 10  # below this, leakage from the edges into the B mode is under the noise


def map_shear(
    shear: ShearMap,
    method: str = "ks",
    *,
    rng: np.random.Generator,
    smoothing_arcmin: float | None = None,
    spectrum: Spectrum | None = None,
    wcs: WCS | None = None,
    aperture_arcmin: float | None = None,
    noise_draws: int | None = None,
) -> FinishedMap:
    """Make a mass map with its noise. A masked border keeps the grid's edges from wrapping around.

    Args:
        shear: The observed shear. If `Fields` binned it from a catalogue, it is corrected for
            reduced shear.
        method: One of ks, iks, wiener, mcalens, lognormal and aperture_mass.
        rng: The random generator for the noise realisations, or for the sampler.
        smoothing_arcmin: Standard deviation of the Gaussian that smooths the map. By default the
            two KS methods get one chosen from the data, and the others none. The KS methods get at
            least enough to bridge the gaps between galaxies; the result states what was used.
        spectrum: The prior of the methods that denoise; by default a smooth fit to the data.
        wcs: The grid's coordinates; by default arcminutes from its corner.
        aperture_arcmin: The radius of the aperture mass; by default that which `Fields` was given,
            or else one chosen from the data.
        noise_draws: The number of noise realisations that measure `std`, for the methods that need
            them. The default is 50 to 400, depending on the method and the map's size.
    """
    if method != "aperture_mass" and aperture_arcmin is not None:
        raise InputError(f"the method {method} has no aperture; omit aperture_arcmin")
    if noise_draws is not None:
        require_count("noise_draws", noise_draws, 10, 100_000)
    geometry = FlatGeometry(shear, spectrum, rng, aperture_arcmin, noise_draws)
    return FinishedMap(
        **run_pipeline(geometry, method, smoothing_arcmin),
        core=geometry.core,
        wcs=wcs or Grid(None, shear.pixel_arcmin, (-0.5, -0.5)).wcs,
    )


@dataclass(eq=False)
class FlatGeometry(Geometry[ShearMap]):
    """A flat grid, with the options of `map_shear`. `core` marks the pixels that this tile owns."""

    aperture_arcmin: float | None
    draw_count: int | None

    def __post_init__(self) -> None:
        shear = self.shear
        self._coverage = measure_coverage(shear)
        self.surveyed = self._coverage.surveyed
        self.core = shear.footprint.counted | ~shear.mask
        if isinstance(shear, CatalogueShear):
            self.core = shear.core
        self.core_fraction = float(self.core[self.surveyed].mean())
        self.max_smoothing_arcmin = max(*shear.mask.shape, 64) / 2 * shear.pixel_arcmin

    def choose_ks_smoothing(self, requested_arcmin: float | None) -> float:
        """Return the requested or default smoothing, raised to the minimum for these data."""
        return choose_ks_smoothing(self.shear, self._coverage, requested_arcmin)

    def reconstruct(self, method: Method, smoothing_arcmin: float) -> NoisyMap:
        """Return the map and its noise. Iterative methods run on pixels that are seldom empty."""
        if method is get_method("aperture_mass"):
            return self._compute_aperture_mass()
        block_size = 1 if method.is_convolution else self._coverage.block_size
        if block_size == 1:
            return self._reconstruct_grid(self.shear, self._coverage, method, smoothing_arcmin)
        coarse = downsample_shear(self.shear, block_size)
        maps = self._reconstruct_grid(coarse, measure_coverage(coarse), method, smoothing_arcmin)
        return upsample_map(maps, block_size, self.surveyed.shape)

    def _reconstruct_grid(
        self, shear: ShearMap, coverage: PixelCoverage, method: Method, smoothing_arcmin: float
    ) -> NoisyMap:
        """Reconstruct on a padded grid, smooth, and propagate the noise through the same steps."""
        spectrum, rng = self.spectrum, self.rng
        kernel_pixels = compute_kernel_width(shear, smoothing_arcmin)
        widths, interior = compute_border(shear, kernel_pixels)
        padded = shear.padded(widths)
        area, surveyed = np.pad(coverage.area, widths), np.pad(coverage.surveyed, widths)
        observed = padded.footprint
        noise_gain = np.ones_like(area)
        if isinstance(shear, CatalogueShear) and shear.is_reduced:
            padded, noise_gain = solve_flat_shear(padded, area, coverage.min_smoothing_pixels)
        if not method.denoises:
            padded, spectrum = correct_dilution(padded, area, surveyed), None
            noise_gain = noise_gain * area
        elif spectrum is None:
            from massmap.mapping.fitted_spectrum import fit_spectrum  # SciPy is slow to import

            spectrum = fit_spectrum(padded)
        footprint = padded.footprint

        def filter_shear(response: NoiseResponse, grid: Footprint, gamma: np.ndarray) -> np.ndarray:
            return smooth_gaussian(response(ShearMap.on(grid, gamma)).complex, kernel_pixels)

        run_method = partial(method, spectrum=spectrum, rng=rng)
        result = run_method(padded)
        if (
            isinstance(result, LognormalPosterior)
            and not result.converged
            and result.r_hat < _RETRY_MAX_R_HAT
        ):
            result = run_method(padded, steps=_RETRY_STEP_FACTOR * result.steps)
        response = method.noise_response(padded, spectrum) if method.noise_response else run_method

        def filter_noise(noise: np.ndarray) -> np.ndarray:
            return filter_shear(response, footprint, noise_gain * noise)

        # The noise is the posterior's width, or is known exactly, or is measured on realisations.
        r_hat, dof = None, EXACT_NOISE_DOF
        if isinstance(result, LognormalPosterior):
            std = std_b = _compute_posterior_std(result, kernel_pixels * shear.pixel_arcmin)
            r_hat = result.r_hat
        elif method.is_convolution:
            unmasked = Footprint.from_arrays(
                1.0, np.ones(footprint.shape, bool), footprint.pixel_arcmin
            )
            convolve = partial(filter_shear, run_method, unmasked)
            std = std_b = compute_convolved_std(convolve, (noise_gain * observed.sigma) ** 2)
        else:
            draw_count = self.draw_count or choose_draw_count(area.size, method.run_count)
            std, std_b = measure_noise_std(filter_noise, observed, rng, draw_count)
            dof = draw_count - 1
        kappa = smooth_gaussian(result.complex, kernel_pixels)
        snr = divide_or_zero(kappa.real, std) * footprint.mask
        if result.b is not None and snr.max() > _STRONG_LENS_SNR:
            residual = subtract_circular_lens(padded, kappa.real, snr)
            kappa.imag = filter_shear(run_method, footprint, residual.gamma).imag
        false_peaks = None
        if not method.std_follows_signal:
            draws = range(choose_peak_draw_count(surveyed))
            noises = (filter_noise(observed.draw_noise(rng)) for _ in draws)
            false_peaks = measure_false_peaks(
                noises, std, std_b, surveyed, find_distinct_peaks, dof
            )
        e, b, std, std_b = (x[interior].copy() for x in (kappa.real, kappa.imag, std, std_b))
        b_mode = None if result.b is None else b
        return NoisyMap(e, b_mode, std, std_b, false_peaks, spectrum, r_hat)

    def _compute_aperture_mass(self) -> NoisyMap:
        """Return the aperture mass with its noise and its radius.

        It is a sum over galaxies if `Fields` made one at this radius, and otherwise over pixels.
        The correction for reduced shear is always summed over pixels, on which kappa is solved.
        """
        shear, coverage = self.shear, self._coverage
        sums, smoothing_arcmin = None, 1.0
        if isinstance(shear, CatalogueShear):
            sums, smoothing_arcmin = shear.aperture_sums, shear.smoothing_arcmin
        default_radius = choose_default_radius(smoothing_arcmin, shear.pixel_arcmin)
        radius = sums.radius_arcmin if sums else default_radius
        if self.aperture_arcmin is not None:
            radius = to_arcmin("aperture_arcmin", self.aperture_arcmin)

        def filter_shear(gamma: np.ndarray) -> np.ndarray:
            return aperture_mass(ShearMap.on(shear.footprint, gamma), radius).complex

        std = compute_aperture_std(shear.footprint, radius)
        draws = range(choose_peak_draw_count(coverage.surveyed))
        noises = (filter_shear(shear.footprint.draw_noise(self.rng)) for _ in draws)
        false_peaks = measure_false_peaks(noises, std, std, coverage.surveyed, find_distinct_peaks)
        correction: np.ndarray | float = 0.0
        std_factor: np.ndarray | float = 1.0
        if isinstance(shear, CatalogueShear) and shear.is_reduced:
            widths, interior = compute_border(shear, 0)
            solved, gain = solve_flat_shear(
                shear.padded(widths), np.pad(coverage.area, widths), coverage.min_smoothing_pixels
            )
            correction, gain = filter_shear(solved.gamma[interior] - shear.gamma), gain[interior]
            std_factor = divide_or_zero(compute_aperture_std(shear.footprint, radius, gain), std)
            std_factor = np.clip(std_factor, gain.min(), gain.max())  # bounds round-off
        if sums and sums.radius_arcmin == radius:
            e, b, std = sums.compute_maps()
            mass = e + 1j * b + correction
        else:
            mass = filter_shear(shear.gamma) + correction
        std = std * std_factor
        e, b = mass.real.copy(), mass.imag.copy()
        return NoisyMap(e, b, std, std, false_peaks, aperture_arcmin=radius)


def _compute_posterior_std(posterior: LognormalPosterior, smoothing_arcmin: float) -> np.ndarray:
    if not posterior.converged:
        raise InputError(
            f"the sampler has not converged (Gelman-Rubin {posterior.r_hat:.2f}), as happens where "
            "pixels have a very high S/N; use smaller pixels, or another method"
        )
    return posterior.smoothed(smoothing_arcmin).std(axis=0) if smoothing_arcmin else posterior.std
