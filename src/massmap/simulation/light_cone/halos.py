"""The abundance, profiles and clustering of halos, and their painting on a slice.

The k-th most massive halo keeps its random numbers when the cosmology changes.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import sici

from massmap.simulation.cosmology import Cosmology, MatterPower, compute_growth_factor
from massmap.simulation.realisation import draw_stream_key, generate_random_bits
from massmap.utils.jit import kernel

_MASS_EDGES = np.geomspace(1e13, 1e16, 49)  # M200m, Msun/h
_MASSES = np.sqrt(_MASS_EDGES[:-1] * _MASS_EDGES[1:])
_OVERDENSITY = 200
_COLLAPSE_THRESHOLD = 1.68647
_CRITICAL_DENSITY = 2.77536627e11  # h^2 Msun / Mpc^3
DENSITY_CAP = 2.5  # in standard deviations of the field that places halos
# The grid of concentrations at which the halos' profiles are tabulated.
_MIN_CONCENTRATION = 1.0
_CONCENTRATION_STEP = 0.25
_CONCENTRATION_COUNT = 96
_QUANTILE_COUNT = 512
_CORE_PARTICLES = 32  # these resolve the cusp; a halo much smaller than a pixel needs fewer
_PARTICLES_PER_PIXEL = 6
_SIMD_WIDTH = 8  # particles come in multiples of this, which vectorises
_GOLDEN_ROTATION = np.exp(1j * np.pi * (3 - np.sqrt(5)))
_EXPONENTIAL_QUANTILES = -np.log((np.arange(2**12) + 0.5) / 2**12).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Halos:
    """The halos of a slice, in narrow bins of mass from light to heavy.

    Attributes:
        number: The number of halos per steradian.
        contrast: Each one's mass, as the slice's density contrast times steradians.
        radius: r200m in radians.
        concentration: The concentration of their NFW profiles (Bhattacharya 2013).
        bias: Their linear bias (Tinker 2010).
    """

    number: np.ndarray
    contrast: np.ndarray
    radius: np.ndarray
    concentration: np.ndarray
    bias: np.ndarray

    def transform_profiles(self, ell: np.ndarray) -> np.ndarray:
        """Return the Fourier transform of each truncated profile: (masses, ell)."""
        c = self.concentration[:, None]
        x = ell * self.radius[:, None] / c
        (si_far, ci_far), (si, ci) = sici((1 + c) * x), sici(x)
        u = np.sin(x) * (si_far - si) + np.cos(x) * (ci_far - ci) - np.sin(c * x) / ((1 + c) * x)
        return self.contrast[:, None] * u / (np.log1p(c) - c / (1 + c))


class HaloModel:
    """The halos above 1e13 Msun/h in one cosmology."""

    def __init__(self, cosmology: Cosmology, power: MatterPower):
        self._cosmology = cosmology
        density = cosmology.omega_m * _CRITICAL_DENSITY
        self._volume = _MASSES / density  # that each halo's mass fills at the mean density
        sigma_at_edges = power.sigma(_compute_sphere_radius(_MASS_EDGES / density))
        self._sigma = np.sqrt(sigma_at_edges[:-1] * sigma_at_edges[1:])
        self._log_sigma_step = -np.diff(np.log(sigma_at_edges))

    def build_halos(self, z: float, distance: float, volume: float) -> Halos:
        """Return the halos of a slice at `distance` in Mpc/h, with `volume` per steradian."""
        growth = compute_growth_factor(self._cosmology, np.array(z))
        sigma = self._sigma * growth
        peak_height = _COLLAPSE_THRESHOLD / sigma
        contrast = self._volume / volume
        return Halos(
            number=_compute_multiplicity(sigma, z) * self._log_sigma_step / contrast,
            contrast=contrast,
            radius=_compute_sphere_radius(self._volume / _OVERDENSITY) / distance,
            concentration=9 * growth**1.15 * peak_height**-0.29,
            bias=_compute_bias(peak_height),
        )


def _compute_sphere_radius(volume: np.ndarray) -> np.ndarray:
    return np.cbrt(volume * 3 / (4 * np.pi))


def _compute_multiplicity(sigma: np.ndarray, z: float) -> np.ndarray:
    """Return the mass fraction in halos per unit of ln sigma (Tinker et al. 2008)."""
    alpha = 10 ** -((0.75 / np.log10(_OVERDENSITY / 75)) ** 1.2)
    amplitude = 0.186 * (1 + z) ** -0.14
    a = 1.47 * (1 + z) ** -0.06
    b = 2.57 * (1 + z) ** -alpha
    return amplitude * ((sigma / b) ** -a + 1) * np.exp(-1.19 / sigma**2)


def _compute_bias(peak_height: np.ndarray) -> np.ndarray:
    """Return the linear bias of Tinker et al. 2010, equation 6 and table 2."""
    y = np.log10(_OVERDENSITY)
    cutoff = np.exp(-((4 / y) ** 4))
    a = 0.44 * y - 0.88
    low_peaks = (1 + 0.24 * y * cutoff) / (1 + (_COLLAPSE_THRESHOLD / peak_height) ** a)
    high_peaks = (0.019 + 0.107 * y + 0.19 * cutoff) * peak_height**2.4
    return 1 - low_peaks + 0.183 * peak_height**1.5 + high_peaks


def paint_halos(
    contrast: np.ndarray,
    halos: Halos,
    field: np.ndarray,
    field_std: float,
    pixel_radians: float,
    rng: np.random.Generator,
) -> None:
    """Add NFW halos to a periodic map, with number density exp(b field_std min(field, cap)).

    `field` has unit variance. It covers the map, and may have a coarser grid; the first pixels of
    the two have the same centre.
    """
    key = draw_stream_key(rng)
    cumulative = np.r_[0, np.cumsum(halos.number[::-1])] * contrast.size * pixel_radians**2
    # N(> M) of the k-th most massive halo is the sum of k unit exponentials.
    expected = cumulative[-1]
    draw_count = int(expected + 8 * expected**0.5 + 20)  # eight Poisson errors above the mean count
    arrivals = np.cumsum(rng.standard_exponential(draw_count))
    arrivals = arrivals[: np.searchsorted(arrivals, expected)]
    table = np.array(
        [
            halos.contrast / pixel_radians**2,
            halos.radius / pixel_radians,
            halos.concentration,
            halos.bias * field_std,
        ]
    )
    mass, radius, concentration, strength = _interpolate(
        arrivals, cumulative, table[:, ::-1].copy()
    )
    centres = _draw_centres(field, strength, key, contrast.shape[1] / field.shape[1])
    _deposit_particles(contrast, centres, mass, radius, concentration, _tabulate_radii())


@cache
def _tabulate_radii() -> np.ndarray:
    """Return the projected radii / r200 at equal steps of mass: (concentrations, quantiles)."""
    edges = np.linspace(0, 1, 401) ** 2
    shells = (edges[:-1] + edges[1:]) / 2
    projected_fraction = 1 - np.sqrt((1 - (edges / shells[:, None]) ** 2).clip(0))
    x = np.outer(_MIN_CONCENTRATION + _CONCENTRATION_STEP * np.arange(_CONCENTRATION_COUNT), edges)
    enclosed = np.diff(np.log1p(x) - x / (1 + x)) @ projected_fraction
    steps = np.linspace(0, 1, _QUANTILE_COUNT + 1)
    return np.array([np.interp(steps, row / row[-1], edges) for row in enclosed])


@kernel
def _interpolate(arrivals: np.ndarray, cumulative: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Interpolate each row of a table of mass bins, for halos with these increasing N(> M).

    `cumulative` is N(> M) at the edges of the bins, and the table holds values at their midpoints.
    """
    values = np.empty((len(table), len(arrivals)), np.float32)
    edge, last = 0, table.shape[1] - 1
    for k, arrival in enumerate(arrivals):
        while arrival >= cumulative[edge + 1]:
            edge += 1
        fraction = (arrival - cumulative[edge]) / (cumulative[edge + 1] - cumulative[edge])
        index = max(edge - 0.5 + fraction, 0)
        below = int(index)
        above = min(below + 1, last)
        for i in range(len(table)):
            values[i, k] = table[i, below] + (index - below) * (table[i, above] - table[i, below])
    return values


@kernel
def _draw_candidate(key: np.uint64, halo: int, iteration: int) -> tuple[float, float, float]:
    """Return a halo's waiting time to its next candidate, and that one's x and y in [0, 1)."""
    bits = generate_random_bits(key, (halo << 32) + iteration)
    wait, x, y = (bits >> 52) & (2**12 - 1), (bits >> 26) & (2**26 - 1), bits & (2**26 - 1)
    return _EXPONENTIAL_QUANTILES[wait], x / 2**26, y / 2**26


@kernel
def _draw_centres(
    field: np.ndarray, strength: np.ndarray, key: np.uint64, cell: float
) -> np.ndarray:
    """Draw each halo's (x, y) by a Poisson race, which is stable under small density changes.

    Uniform candidates arrive at unit rate; the least arrival time over density wins. The result is
    in the map's pixels, of which `cell` span one of the field's. All halos advance together,
    which avoids mispredicting the end of each race.
    """
    (ny, nx), count = field.shape, len(strength)
    time, best = np.zeros(count, np.float32), np.full(count, 1e30, np.float32)
    winner, active = np.zeros(count, np.uint32), np.arange(count, dtype=np.uint32)
    deficit = np.empty(count, np.float32)
    iteration = 0
    while len(active):
        active_count = 0
        for k in active:
            wait, x, y = _draw_candidate(key, k, iteration)
            time[k] += wait
            active[active_count] = k
            deficit[active_count] = DENSITY_CAP - field[int(ny * y), int(nx * x)]
            active_count += time[k] < best[k]  # the density is at most 1, so a later one cannot win
        active = active[:active_count]
        for i, k in enumerate(active):
            score = time[k] * np.exp(strength[k] * max(deficit[i], np.float32(0)))
            winner[k] = max(winner[k], iteration * (score < best[k]))
            best[k] = min(best[k], score)
        iteration += 1

    centres = np.empty((count, 2), np.float32)
    for halo in range(count):
        _, x, y = _draw_candidate(key, halo, winner[halo])
        centres[halo] = (nx * x - 0.5) * cell + 0.5, (ny * y - 0.5) * cell + 0.5
    return centres


@kernel
def _count_particles(radius: float) -> int:
    """Return the particle count of a halo with this radius in pixels."""
    core = _CORE_PARTICLES * min(0.25 + 0.75 * radius, 1)
    return _SIMD_WIDTH * int((core + _PARTICLES_PER_PIXEL * np.pi * radius**2) / _SIMD_WIDTH + 0.5)


@kernel
def _build_spiral(radii: np.ndarray, count: int) -> np.ndarray:
    """Return (x, y) of equal masses on a Fermat spiral, for a halo of unit radius: (2, count)."""
    points = np.empty((2, count), np.float32)
    phase, stride = 1 + 0j, _QUANTILE_COUNT / count
    for i in range(count):
        quantile = (i + 0.5) * stride
        row = int(quantile)
        r = radii[row] + (quantile - row) * (radii[row + 1] - radii[row])
        points[0, i], points[1, i] = r * phase.real, r * phase.imag
        phase *= _GOLDEN_ROTATION
    return points


@kernel
def _wrap_position(position: np.float32, size: int) -> np.int32:
    """Return the pixel that holds a position on a periodic axis."""
    pixel, period = np.floor(position), np.float32(size)
    period_count = np.floor((pixel + np.float32(0.5)) / period)
    return np.int32(pixel - period_count * period)


@kernel
def _deposit_particles(
    image: np.ndarray,
    centres: np.ndarray,
    mass: np.ndarray,
    radius: np.ndarray,
    concentration: np.ndarray,
    radii: np.ndarray,
) -> None:
    """Paint each halo as particles, which gives pixel averages that keep its mass.

    The halos come in order of mass, so most can scale and rotate the spiral of the one before.
    """
    (ny, nx), flat = image.shape, image.reshape(-1)
    points, pixels = np.empty((2, 0), np.float32), np.empty(0, np.uint32)
    spiral_profile, direction = -1, 1 + 0j
    for k in range(len(mass)):
        step = (concentration[k] - _MIN_CONCENTRATION) / _CONCENTRATION_STEP
        profile, count = min(max(int(step + 0.5), 0), len(radii) - 1), _count_particles(radius[k])
        if profile != spiral_profile or not count <= len(pixels) <= 1.1 * count:
            spiral_profile = profile
            points, pixels = _build_spiral(radii[profile], count), np.empty(count, np.uint32)
        direction *= _GOLDEN_ROTATION
        cos, sin = np.float32(radius[k] * direction.real), np.float32(radius[k] * direction.imag)
        x, y = centres[k, 0], centres[k, 1]
        for i in range(len(pixels)):
            column = _wrap_position(x + cos * points[0, i] - sin * points[1, i], nx)
            row = _wrap_position(y + sin * points[0, i] + cos * points[1, i], ny)
            pixels[i] = row * np.int32(nx) + column
        particle_mass = mass[k] / np.float32(len(pixels))
        for i in range(len(pixels)):
            flat[pixels[i]] += particle_mass
