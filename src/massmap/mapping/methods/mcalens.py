"""MCALens (Starck et al. 2021): a Gaussian field plus sparse, positive peaks."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from massmap.core.depth import compute_step_weight, is_uneven, mask_noise_outliers
from massmap.core.lensing import ShearFit, add_and_filter, compute_shear, invert_shear_modes
from massmap.core.maps import MassMap, ShearMap
from massmap.core.spectrum import Spectrum
from massmap.mapping.methods.lognormal import lognormal_posterior
from massmap.mapping.methods.method import Method
from massmap.mapping.methods.sparsity import Support, add_nonnegative, detect_support
from massmap.mapping.methods.wiener import WienerSolver, compute_gain, compute_pixel_power, wiener
from massmap.utils.errors import require_iterations

# The Wiener filter is solved accurately once. Each later solve also reduces the earlier residual.
_FIRST_TOLERANCE = 1e-3
_LATER_TOLERANCE = 0.3
_THRESHOLDS = 4.0, 5.0, 6.0
_SAMPLER_STEPS = 400  # enough for a mean, though not for the posterior's width


@dataclass(frozen=True, eq=False)
class MCALensMap(MassMap):
    """A `MassMap` with its two components, whose sum is `e`.

    Attributes:
        sparse: The sparse component, which holds the peaks: [y, x].
        gaussian: The Gaussian component, which is the Wiener-filtered remainder: [y, x].
        support: (scales, ny, nx); True for the starlet coefficients that `sparse` may use.
    """

    sparse: np.ndarray
    gaussian: np.ndarray
    support: np.ndarray


def mcalens(
    shear: ShearMap,
    spectrum: Spectrum,
    iterations: int = 50,
    threshold: float = 5.0,
    scales: int | None = None,
) -> MCALensMap:
    """Fit sparse peaks and a Gaussian field in turn.

    Args:
        shear: The observed shear, with its noise and mask.
        spectrum: The power spectrum of the Gaussian component.
        iterations: The number of times that each component is updated. This is part of the method
            and not a tolerance, since the map still changes after 50.
        threshold: The detection level of starlet coefficients, in standard deviations of their
            noise. The finest band has a threshold one higher.
        scales: The number of starlet bands; by default floor(ln(shorter side)) - 1.
    """
    require_iterations(iterations)
    shear = mask_noise_outliers(shear)
    return fit_components(shear, spectrum, detect_support(shear, threshold, scales), iterations)


def fit_components(
    shear: ShearMap, spectrum: Spectrum, support: Support, iterations: int = 50
) -> MCALensMap:
    """Fit the two components, with the sparse one confined to this support."""
    footprint = shear.footprint
    fit = ShearFit(shear.gamma)
    sqrt_weight = np.sqrt(compute_step_weight(footprint))
    # On an uneven map one Wiener step would stall in the shallow parts, so the filter is solved.
    solver = WienerSolver(footprint, spectrum) if is_uneven(footprint) else None
    gain = compute_gain(footprint, spectrum)
    s, scratch = np.zeros((2, *footprint.shape), np.float32)
    g = np.zeros_like(shear.gamma)
    for n in range(iterations):
        # s <- max(0, s + synthesis(Omega v(Re A* sqrt(W) (gamma - A (s + g)))))
        update = fit.compute_e_mode(fit.compute_residual(sqrt_weight, g))
        add_nonnegative(s, support.project(update, scratch))
        fit.set_map(s)
        if solver is None:
            # g <- F (g + A* W (gamma - A (s + g)))
            add_and_filter(g, fit.compute_residual(footprint.weight, g), gain)
        else:
            tolerance = _LATER_TOLERANCE if n else _FIRST_TOLERANCE
            g = solver.solve_modes(shear.gamma - compute_shear(s), tolerance)
    gaussian = invert_shear_modes(g)
    return MCALensMap(s + gaussian.e, gaussian.b, s, gaussian.e, support.build_planes())


def _average_mcalens(shear: ShearMap, spectrum: Spectrum) -> MassMap:
    """Return the mean of the `mcalens` maps with thresholds of 4, 5 and 6 sigma.

    With one threshold a peak's height jumps on detection, whose probability one observation cannot
    measure. Here the height grows in steps, so its variance depends less on its exact value.
    """
    shear = mask_noise_outliers(shear)
    supports = [detect_support(shear, threshold) for threshold in _THRESHOLDS]
    # Each support lies within the one before, so two of one size are the same and share a fit.
    sizes = [np.count_nonzero(support.build_planes()) for support in supports]
    distinct = dict(zip(sizes, supports, strict=True))
    maps = {size: fit_components(shear, spectrum, distinct[size]).complex for size in distinct}
    mean = np.mean([maps[size] for size in sizes], axis=0)
    return MassMap(mean.real, mean.imag)


def _build_noise_response(shear: ShearMap, spectrum: Spectrum) -> Callable[[ShearMap], MassMap]:
    """Return a function from a noise realisation to the map of that noise plus the signal.

    Most of the variance at a peak comes from its being detected in one observation and missed in
    the next, so each map makes its own detections.
    """
    signal, footprint = _estimate_signal(shear, spectrum), shear.footprint
    return lambda noise: _average_mcalens(ShearMap.on(footprint, signal + noise.gamma), spectrum)


def _estimate_signal(shear: ShearMap, spectrum: Spectrum) -> np.ndarray:
    """Estimate the noise-free shear, with the most probable peak heights.

    The MCALens map is unsuitable: it keeps the noise of each peak that passed the threshold, and
    flattens each that just missed. The mean of the lognormal posterior has no threshold.
    """
    # The sampler is slow where pixels have a high S/N. There the Wiener filter adds what it missed.
    signal_rms = np.sqrt(compute_pixel_power(shear.footprint, spectrum).mean())
    floored = ShearMap(shear.gamma, shear.sigma.clip(signal_rms), shear.mask, shear.pixel_arcmin)
    rng = np.random.default_rng(zlib.crc32(shear.gamma.data))  # the same data give the same result
    posterior = lognormal_posterior(floored, spectrum, rng=rng, steps=_SAMPLER_STEPS)
    model = compute_shear(posterior.e)
    is_deep = shear.mask & (shear.sigma < signal_rms)
    if not is_deep.any():
        return model
    remainder = ShearMap(shear.gamma - model, shear.sigma, is_deep, shear.pixel_arcmin)
    return model + compute_shear(wiener(remainder, spectrum).e)


# A study needs no per-pixel errors, so it keeps the single threshold of Starck et al. (2021).
_SINGLE_THRESHOLD = Method("MCALens", mcalens, stopping_rule="after 50 iterations")
_AVERAGED = replace(
    _SINGLE_THRESHOLD,
    function=_average_mcalens,
    noise_response=_build_noise_response,
    std_follows_signal=True,
    run_count=len(_THRESHOLDS),
)
METHOD = replace(_SINGLE_THRESHOLD, with_errors=_AVERAGED)
