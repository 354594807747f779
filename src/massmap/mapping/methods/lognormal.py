"""The posterior of the convergence under a lognormal prior, by sampling."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from massmap.core.filters import smooth_gaussian
from massmap.core.fourier import compute_rfft_ell, find_fast_size, irfft, rfft, view_pairs
from massmap.core.lensing import ShearFit
from massmap.core.maps import MassMap, ShearMap, choose_border_pixels
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.mapping.methods.langevin import STEPS_PER_MOVE, Chain
from massmap.mapping.methods.method import Method
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError, require_count, require_positive
from massmap.utils.jit import row_kernel
from massmap.utils.threads import map_in_parallel

# The default shift is the prior's rms in a pixel times 1.4 (C_1000 / 2e-10)^0.1: a longer line of
# sight has more power, and is less skewed. The numbers were chosen on the built-in light cones,
# for intervals that cover the truth with pixels from 0.3' to 4', at DES and Stage-IV depth.
_SHIFT_OVER_RMS = 1.4
_DEPTH_EXPONENT = 0.1
_REFERENCE_POWER = 2e-10
_PEAK_FACTOR = 3  # times the data's mean curvature, since that at peaks is far higher
_MAX_STEPS = 1_000_000
_MAX_R_HAT = 1.05
_CHAIN_COUNT = 2
_DEFAULT_STEPS = 1500, 6000
_WARM_UP_MOVES = 30
_SAMPLE_COUNT_RANGE = 20, 200  # the minimum and maximum number of stored maps
_MAX_SAMPLE_BYTES = 1e9  # the memory limit of the stored maps


class _Prior:
    """kappa = shift (exp(g - variance / 2) - 1), where g is Gaussian.

    xi_g = ln(1 + xi_kappa / shift^2) gives kappa the spectrum. Powers are in pixel units.

    Attributes:
        shift: Minus the minimum possible convergence.
        power: The power spectrum of g, in the layout of `rfft`.
        variance: The variance of g in a pixel.
    """

    def __init__(self, shear: ShearMap, spectrum: Spectrum, shift: float | None):
        shape, pixel = shear.footprint.shape, shear.pixel_arcmin
        power = spectrum(compute_rfft_ell(shape, pixel)) / (pixel * RADIANS_PER_ARCMIN) ** 2
        power[0, 0] = 0
        correlation = irfft(power + 0j, shape[1])
        depth = (spectrum(1000) / _REFERENCE_POWER) ** _DEPTH_EXPONENT
        self.shift = float(shift or _SHIFT_OVER_RMS * depth * np.sqrt(correlation[0, 0]))
        self.power = rfft(np.log1p((correlation / self.shift**2).clip(-0.9))).real.clip(0)
        self.variance = float(irfft(self.power + 0j, shape[1])[0, 0])


class _Target:
    """A Langevin `Target` for the modes z = FFT(g) / scale, given masked shear with Gaussian noise.

    scale^2 = 1 / (1 / S_g + lambda) is about each mode's posterior variance, where lambda
    approximates the data's precision. So z is nearly white, and all its modes mix at similar rates.

    Attributes:
        slope: d kappa / d g = kappa + shift, at the last force evaluation.
    """

    def __init__(self, shear: ShearMap, prior: _Prior):
        footprint = shear.footprint
        self._prior = prior
        self.shape = footprint.shape
        self._precision = footprint.precision
        curvature = prior.shift**2 * np.exp(prior.variance) * self._precision[footprint.mask].mean()
        self.prior_fraction = (1 / (1 + _PEAK_FACTOR * curvature * prior.power)).astype(np.float32)
        self._scale = np.sqrt(prior.power * self.prior_fraction).astype(np.float32)
        # Times the slope, this is roughly the frequency that the data alone give each pixel.
        self._frequency = np.sqrt(smooth_gaussian(self._precision, 1.5) * np.mean(self._scale**2))
        self._fit = ShearFit(shear.gamma)
        self._no_data = ShearFit(np.zeros_like(shear.gamma))
        self._offset = np.float32(prior.variance / 2)
        self.slope = np.zeros(self.shape, np.float32)

    @property
    def kappa(self) -> np.ndarray:
        """The map at the last force evaluation."""
        return self.slope - self._prior.shift

    def compute_force(self, z: np.ndarray, data_weight: float) -> np.ndarray:
        """Return -g / S_g + (kappa + shift) Re A* (gamma - A kappa) / sigma^2, as it acts on z."""
        g = irfft(z * self._scale, self.shape[1], self.slope)
        g -= self._offset
        np.exp(g, out=self.slope)
        self.slope *= self._prior.shift
        return self._compute_force(self._fit, self.kappa, z, data_weight)

    def apply_curvature(self, direction: np.ndarray, data_weight: float) -> np.ndarray:
        """Apply the Gauss-Newton curvature: the force's change at fixed slope, without data."""
        change = self.slope * irfft(direction * self._scale, self.shape[1])
        return -self._compute_force(self._no_data, change, direction, data_weight)

    def estimate_frequency(self, data_weight: float) -> float:
        """Return the oscillation frequency of the pixel that the data constrain most tightly."""
        return math.sqrt(1 + data_weight * (self.slope * self._frequency).max() ** 2)

    def _compute_force(
        self, fit: ShearFit, kappa: np.ndarray, z: np.ndarray, data_weight: float
    ) -> np.ndarray:
        """Return the force on z, from the misfit of this map's shear and from the prior."""
        fit.set_map(kappa)
        gradient = fit.compute_e_mode(fit.compute_residual(self._precision))
        gradient *= self.slope
        modes = rfft(gradient)
        _add_prior(view_pairs(modes), view_pairs(z), self._scale, self.prior_fraction, data_weight)
        return modes


@row_kernel
def _add_prior(
    start: int,
    stop: int,
    gradient: np.ndarray,
    z: np.ndarray,
    scale: np.ndarray,
    prior_fraction: np.ndarray,
    data_weight: float,
) -> None:
    """Update gradient <- data_weight scale gradient - prior_fraction z, on float pairs."""
    for y in range(start, stop):
        row, position = gradient[y], z[y]
        for x in range(scale.shape[1]):
            weight = np.float32(data_weight) * scale[y, x]
            row[2 * x] = weight * row[2 * x] - prior_fraction[y, x] * position[2 * x]
            row[2 * x + 1] = weight * row[2 * x + 1] - prior_fraction[y, x] * position[2 * x + 1]


@dataclass(frozen=True, eq=False)
class LognormalPosterior(MassMap):
    """A `MassMap` whose `e` is the posterior mean. The prior has no B mode, so `b` is None.

    Attributes:
        std: The posterior standard deviation of each pixel.
        samples: (n, ny, nx) maps from the posterior: 200, or fewer for short chains, or to
            stay within 1 GB.
        pixel_arcmin: The side of a pixel, in arcminutes.
        shift: The shift of the lognormal prior, which is minus the minimum possible convergence.
        steps: The number of steps that each chain took after its warm-up.
        r_hat: The Gelman-Rubin statistic between halves of the chains, which is near 1 if they
            agree. This is its 99th percentile over the observed pixels.
        variance_bias: The relative error that the finite step leaves in the variance of the modes
            that the data constrain, measured on the chains by the virial theorem.
    """

    std: np.ndarray
    samples: np.ndarray
    pixel_arcmin: float
    shift: float
    steps: int
    r_hat: float
    variance_bias: float

    @property
    def converged(self) -> bool:
        """Whether the chains agree."""
        return self.r_hat < _MAX_R_HAT

    def smoothed(self, smoothing_arcmin: float) -> np.ndarray:
        """Return the samples, smoothed by a Gaussian of this standard deviation: (n, ny, nx)."""
        smoothing_arcmin = to_arcmin("smoothing_arcmin", smoothing_arcmin)
        width = max(self.e.shape) * self.pixel_arcmin
        if not 0 <= smoothing_arcmin <= width:
            raise InputError(f"smoothing_arcmin must be 0 to {width:g}, got {smoothing_arcmin:g}")
        pixels = smoothing_arcmin / self.pixel_arcmin
        return np.array([smooth_gaussian(sample, pixels) for sample in self.samples])

    def interval(self, level: float = 0.68, smoothing_arcmin: float = 0.0) -> np.ndarray:
        """Return the lower and upper map of a credible interval with equal tails: (2, ny, nx)."""
        if not 0 < level < 1:
            raise InputError(f"level must be a probability, such as 0.95, got {level:g}")
        tails = (1 - level) / 2, (1 + level) / 2
        return np.quantile(self.smoothed(smoothing_arcmin), tails, axis=0, method="weibull")


def lognormal_posterior(
    shear: ShearMap,
    spectrum: Spectrum,
    *,
    rng: np.random.Generator,
    steps: int | None = None,
    shift: float | None = None,
) -> LognormalPosterior:
    """Sample maps of kappa = shift (exp(g - var / 2) - 1) that fit the shear, for a Gaussian g.

    The grid gets a masked border where it has too little, so its edges do not wrap around.

    Args:
        shear: The observed shear, with its noise and mask.
        spectrum: The power spectrum of the convergence in the prior.
        rng: The source of the sampler's random numbers.
        steps: The length of each of two chains. By default it is 1,500, and the chains take 6,000
            more steps if they have not converged by then.
        shift: Minus the minimum convergence. By default it follows from the spectrum; a very large
            one makes the prior Gaussian.
    """
    if steps is not None:
        require_count("steps", steps, 20, _MAX_STEPS)
    if shift is not None:
        require_positive("shift", shift)
    padded = _add_border(shear)
    mask = shear.mask
    prior = _Prior(padded, spectrum, shift)
    total_samples = int(np.clip(_MAX_SAMPLE_BYTES / (4 * mask.size), *_SAMPLE_COUNT_RANGE))
    sample_count = total_samples // (2 * _CHAIN_COUNT)
    chains = [Chain(_Target(padded, prior), child) for child in rng.spawn(_CHAIN_COUNT)]

    def run_halves(chain: Chain[_Target], length: int) -> list[_Segment]:
        chain.warm_up(_WARM_UP_MOVES)
        move_count = length // (2 * STEPS_PER_MOVE)
        return [_Segment(chain, move_count, sample_count, mask.shape) for _ in range(2)]

    for length in (steps,) if steps else _DEFAULT_STEPS:
        pairs = map_in_parallel(partial(run_halves, length=length), chains, padded.mask.size)
        segments = [segment for pair in pairs for segment in pair]
        between = np.var([segment.mean for segment in segments], axis=0)
        within = np.mean([segment.variance for segment in segments], axis=0)
        r_hat = _compute_r_hat(between[mask], within[mask])
        if r_hat < _MAX_R_HAT:
            break
    return LognormalPosterior(
        e=np.mean([segment.mean for segment in segments], axis=0).astype(np.float32),
        b=None,
        std=np.sqrt(within + between).astype(np.float32),
        samples=np.array([sample for segment in segments for sample in segment.samples]),
        pixel_arcmin=shear.pixel_arcmin,
        shift=prior.shift,
        steps=length,
        r_hat=r_hat,
        variance_bias=float(np.mean([segment.virial for segment in segments])) - 1,
    )


def _compute_r_hat(between: np.ndarray, within: np.ndarray) -> float:
    """Return the 99th percentile of R-hat, from the variances between and within half-chains."""
    worst_ratio = np.quantile(between / within.clip(1e-30), 0.99)
    return math.sqrt(1 + worst_ratio * 4 / 3)  # 4 / 3 unbiases the variance of four means


class _Segment:
    """The moments of the next moves of a chain, and some of their maps, cropped to `shape`.

    For any density the mean of -z . force is that of |z|^2 under unit white noise. `virial` is the
    ratio of the two, with each mode weighted by the data's fraction of its precision.
    """

    def __init__(
        self, chain: Chain[_Target], move_count: int, sample_count: int, shape: tuple[int, ...]
    ):
        target = chain.target
        total, squares = np.zeros((2, *shape))
        weight = 1 - target.prior_fraction
        weight[:, [0, -1]] = 0  # half of the values in these columns are redundant
        self.samples = []
        self.virial = 0.0
        for n in range(1, move_count + 1):
            chain.move()
            kappa = target.kappa[: shape[0], : shape[1]]
            total += kappa
            squares += kappa**2
            self.virial -= (weight * (chain.z * chain.force.conj()).real).sum()
            if n * sample_count % move_count < sample_count:  # at evenly spaced moves
                self.samples.append(kappa.copy())
        self.mean = total / move_count
        self.variance = (squares / move_count - self.mean**2).clip(0)
        self.virial /= move_count * math.prod(target.shape) * weight.sum()


def _add_border(shear: ShearMap) -> ShearMap:
    """Add masked rows and columns at the ends, until the data's opposite edges are well apart."""
    widths = []
    for axis, n in enumerate(shear.mask.shape):
        extent = int(np.ptp(np.flatnonzero(shear.mask.any(axis=1 - axis)))) + 1
        widths.append((0, find_fast_size(max(n, extent + choose_border_pixels(extent))) - n))
    return shear.padded(widths)


METHOD = Method(
    "Lognormal",
    lognormal_posterior,
    std_follows_signal=True,
    stopping_rule="converged, by Gelman-Rubin",
)
