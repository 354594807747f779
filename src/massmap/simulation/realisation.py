"""The identity, the random streams and the noise-free fields of a realisation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from massmap.core.fourier import compute_quadrant_ell, dct, find_fast_size, idct
from massmap.core.lensing import compute_shear
from massmap.utils.jit import kernel

# Groups never share random numbers. Training maps sample the parameter dependence of a statistic;
# the covariance set and the fiducial surveys lie at one point; and mocks validate the result.
Group = Literal["training", "covariance", "fiducial", "mock", "observed"]
_STREAMS = {
    "training": 0,
    "covariance": 1,
    "observed": 2,
    "mock": 3,
    "tiles": 4,
    "fiducial": 5,
    "design": 6,
}


@dataclass(frozen=True)
class Realisation:
    """One tile of one random realisation, at one point of parameter space.

    Attributes:
        group: What the map is used for, such as training or the covariance set.
        point: The name and the value of each parameter.
        seed: The index of its random numbers within the group, independent of the point.
        tile: The index of the survey tile that it covers, from 0.
    """

    group: Group
    point: tuple[tuple[str, float], ...]
    seed: int
    tile: int

    @cached_property
    def values(self) -> dict[str, float]:
        """The parameters by name."""
        return dict(self.point)


def create_rng(seed: int, name: str, *index: int) -> np.random.Generator:
    """Return an independent random generator for each seed, purpose `name` and index."""
    key = (_STREAMS[name], *index)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def draw_stream_key(rng: np.random.Generator) -> np.uint64:
    """Draw the key of a counter-based random stream."""
    return rng.integers(2**63, dtype=np.uint64)


@kernel
def generate_random_bits(key: np.uint64, position: int) -> np.int64:
    """Return the 64 bits of the SplitMix64 generator at this position of the stream `key`."""
    z = key + np.uint64(position) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(z ^ (z >> np.uint64(31)))


@dataclass(frozen=True)
class Sky:
    """The lensing of one tile, without noise.

    Attributes:
        kappa: The convergence, (source bins, ny, nx).
        gamma: The complex shear, of the same shape.
        density: The sources' density over its mean, of the same shape, or None if it is uniform.
    """

    kappa: np.ndarray
    gamma: np.ndarray
    density: np.ndarray | None = None

    @staticmethod
    def from_convergence(kappa: np.ndarray, shape: tuple[int, int] | None = None) -> Sky:
        """Compute the shear of `kappa`, (source bins, ny, nx), and crop both to a central `shape`.

        The maps are padded with zeros, so the shear is not periodic.
        """
        kappa = np.array(kappa, ndmin=3, copy=None)
        sides = kappa.shape[1:]
        padded = np.pad(kappa, [(0, 0), *((0, find_fast_size(n + n // 2) - n) for n in sides)])
        ny, nx = shape or sides
        y, x = max(sides[0] - ny, 0) // 2, max(sides[1] - nx, 0) // 2
        centre = np.s_[:, y : y + ny, x : x + nx]
        return Sky(padded[centre], np.array([compute_shear(k) for k in padded])[centre])

    def cropped(self, shape: tuple[int, int]) -> Sky:
        """Return the fields cropped to their first (ny, nx) rows and columns."""
        window = np.s_[:, : shape[0], : shape[1]]
        density = None if self.density is None else self.density[window]
        return Sky(self.kappa[window], self.gamma[window], density)

    def filtered(self, pixel_arcmin: float, gain: Callable[[int, np.ndarray], np.ndarray]) -> Sky:
        """Return the fields after a Fourier filter, given as `gain(source bin index, ell)`."""
        # A cosine transform mirrors the maps at their edges, which are not periodic.
        ny, nx = self.kappa.shape[1:]
        ell = compute_quadrant_ell((2 * ny, 2 * nx), pixel_arcmin)[:ny, :nx]
        result = replace(self, kappa=np.empty_like(self.kappa), gamma=np.empty_like(self.gamma))
        for bin_index, gamma in enumerate(self.gamma):
            factor = gain(bin_index, ell).astype(np.float32)
            components = self.kappa[bin_index], gamma.real, gamma.imag
            kappa, gamma_1, gamma_2 = (idct(factor * dct(component)) for component in components)
            result.kappa[bin_index], result.gamma[bin_index] = kappa, gamma_1 + 1j * gamma_2
        return result
