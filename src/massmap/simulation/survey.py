"""The tiles of a mock or an observed survey, with their masks and noise."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint
from massmap.core.maps import ShearMap
from massmap.simulation.realisation import create_rng, draw_stream_key, generate_random_bits
from massmap.utils.hashing import compute_digest, hash_array
from massmap.utils.jit import kernel

_SHAPE_NOISE = 0.44  # of both components together, so sigma = 0.44 / sqrt(2 N)

_HOLES_PER_DEG2 = 4
_HOLE_RADII_ARCMIN = 1.0, 15.0
_DEPTH_LOG_STD = 0.12
_DEPTH_SCALE_ARCMIN = 25
_ARRAY_NAMES = "gamma", "sigma", "counted"
_ANGLE_COUNT = 2**12
_DIRECTIONS = np.exp(2j * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT).astype(np.complex64)


class Tiles(Protocol):
    """The masks and the noise of a survey's tiles."""

    @property
    def count(self) -> int:
        """The number of tiles."""

    @property
    def largest_shape(self) -> tuple[int, int]:
        """The (ny, nx) of a grid that can hold any of the tiles."""

    @property
    def pixel_arcmin(self) -> float:
        """The side of a pixel, in arcminutes."""

    def footprints(self, tile: int) -> list[Footprint]:
        """Return the mask and noise of each source bin."""

    def identity(self, tile: int) -> str:
        """Return a digest of all that determines a tile, independent of the number of tiles."""

    def draw_noise(
        self, tile: int, rng: np.random.Generator, density: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Draw the complex shape noise of each source bin.

        If the sources cluster, `density` is their density over its mean: (source bins, ny, nx).
        """


def compute_tile_area_deg2(survey: Tiles) -> float:
    """Return the area of the survey's largest grid, masked pixels included."""
    return float(np.prod(survey.largest_shape) * (survey.pixel_arcmin / 60) ** 2)


class GaussianTiles(ABC):
    """The part of `Tiles` that draws Gaussian noise with the footprints' sigma."""

    @abstractmethod
    def footprints(self, tile: int) -> list[Footprint]:
        """Return the mask and noise of each source bin."""

    def draw_noise(
        self, tile: int, rng: np.random.Generator, density: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Draw the complex shape noise of each source bin, divided by sqrt(density)."""
        noises = [footprint.draw_noise(rng) for footprint in self.footprints(tile)]
        return noises if density is None else list(np.array(noises) * (1 / np.sqrt(density)))


@dataclass(frozen=True, eq=False)
class MockTiles(GaussianTiles):
    """A mock survey: tiles of one shape, each with an irregular edge, holes and a depth of its own.

    Attributes:
        count: The number of tiles.
        largest_shape, pixel_arcmin: The (ny, nx) of each, and the side of a pixel.
        fill: The fraction of a tile inside the survey's edge, before holes remove about 2%.
        densities: Galaxies per square arcminute in each source bin.
        seed: The seed of the masks and the galaxies' positions.
        mask: If given, no galaxy lies outside it.
    """

    count: int
    largest_shape: tuple[int, int]
    pixel_arcmin: float
    fill: float
    densities: tuple[float, ...]
    seed: int = 0
    mask: np.ndarray | None = None

    def footprints(self, tile: int) -> list[Footprint]:
        """Return the mask and the noise of each source bin in one tile."""
        return _draw_footprints(self, tile)

    def identity(self, tile: int) -> str:
        """Return a digest of all that determines a tile, independent of the number of tiles."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        mask = None if self.mask is None else hash_array(self.mask)
        return compute_digest(
            self.largest_shape, self.pixel_arcmin, self.fill, self.densities, self.seed, mask
        )


def build_count_footprint(counts: np.ndarray, pixel_arcmin: float) -> Footprint:
    """Return the footprint of these galaxy counts per pixel; empty pixels are masked."""
    sigma = _SHAPE_NOISE / np.sqrt(2 * np.where(counts > 0, counts, 1))
    return Footprint.from_arrays(sigma, counts > 0, pixel_arcmin)


@lru_cache(maxsize=4)
def _draw_footprints(tiles: MockTiles, tile: int) -> list[Footprint]:
    rng = create_rng(tiles.seed, "tiles", tile)
    pixel = tiles.pixel_arcmin
    y, x = np.indices(tiles.largest_shape, np.float32) * pixel
    sides = np.multiply(tiles.largest_shape, pixel)

    def draw_smooth_field() -> np.ndarray:
        field = smooth_gaussian(rng.standard_normal(x.shape), _DEPTH_SCALE_ARCMIN / pixel)
        return (field - field.mean()) / field.std()

    direction = rng.uniform(0, 2 * np.pi)
    roughness = 0.03 * sides.min() * draw_smooth_field()
    outward = x * np.cos(direction) + y * np.sin(direction) + roughness
    inside = outward <= np.quantile(outward, tiles.fill)
    hole_count = rng.poisson(_HOLES_PER_DEG2 * sides.prod() / 60**2)
    smallest, largest = _HOLE_RADII_ARCMIN
    radii = np.minimum(smallest * (1 + rng.pareto(2, hole_count)), largest)
    for (cy, cx), radius in zip(rng.uniform(0, sides, (hole_count, 2)), radii, strict=True):
        box = tuple(
            slice(int(max(c - radius, 0) / pixel), int((c + radius) / pixel) + 2) for c in (cy, cx)
        )
        inside[box] &= np.hypot(y[box] - cy, x[box] - cx) > radius
    if tiles.mask is not None:
        inside &= tiles.mask
    depth = inside * np.exp(_DEPTH_LOG_STD * draw_smooth_field() - _DEPTH_LOG_STD**2 / 2)
    return [
        build_count_footprint(rng.poisson(n * pixel**2 * depth), pixel) for n in tiles.densities
    ]


@dataclass(frozen=True)
class ObservedTiles:
    """`Tiles` whose masks and noise are those of real galaxies, with their shear.

    Attributes:
        path: An .npz file with the `pack_arrays` of each tile, whose name changes with its content.
        is_reduced: Whether the shapes are reduced shear, as real ones are.
        healpix_arcmin: The side of the HEALPix pixels that the shear came in; 0 for a catalogue.
    """

    path: Path
    count: int
    largest_shape: tuple[int, int]
    pixel_arcmin: float
    is_reduced: bool = True
    healpix_arcmin: float = 0.0

    @staticmethod
    def pack_arrays(
        tile: int, shears: Sequence[ShearMap], noise_terms: Sequence[np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Return the stored arrays of one tile's source bins, each with `NoiseTerms.lengths`."""
        parts = zip(*((s.gamma, s.sigma, s.footprint.counted) for s in shears), strict=True)
        named = dict(zip(_ARRAY_NAMES, parts, strict=True)) | {"noise_terms": tuple(noise_terms)}
        return {f"{name}_{tile}": np.array(part) for name, part in named.items()}

    def shears(self, tile: int) -> list[ShearMap]:
        """Return the observed shear of each source bin."""
        return _read_shears(self, tile)

    def read_tangent_points(self) -> list[list[float]]:
        """Read the longitude, latitude, x and y of each tile's tangent point."""
        return _read_array(self, "places").tolist()

    def read_redshift_bounds(self) -> np.ndarray:
        """Read the bounds on each source bin's redshift quartiles; HEALPix maps have none."""
        return _read_array(self, "redshift_bounds")

    def read_notes(self) -> list[str]:
        """Read the notes on how the observation's files were read."""
        return _read_array(self, "notes").tolist()

    def footprints(self, tile: int) -> list[Footprint]:
        return [shear.footprint for shear in self.shears(tile)]

    def identity(self, tile: int) -> str:
        return _hash_tile(self, tile)

    def draw_noise(
        self, tile: int, rng: np.random.Generator, density: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Draw each source bin's mean shape per pixel, with its galaxies rotated at random.

        The real galaxies are clustered already. So a simulated `density` only moves the noise
        toward the simulated voids, and leaves its total variance as it was.
        """
        noises = []
        for bin_index, lengths in enumerate(_read_noise_terms(self, tile)):
            pairs = rng.standard_normal((*lengths.shape[1:], 2), dtype=np.float32)
            noise = pairs.view(np.complex64)[..., 0] * (lengths[-1] * 0.5**0.5)
            _add_rotated_terms(noise, lengths[:-1], _DIRECTIONS, draw_stream_key(rng))
            if density is not None:
                variance = self.footprints(tile)[bin_index].sigma ** 2
                inverse_density = 1 / density[bin_index]
                noise *= np.sqrt(inverse_density / np.average(inverse_density, weights=variance))
            noises.append(noise)
        return noises


@kernel
def _add_rotated_terms(
    noise: np.ndarray, lengths: np.ndarray, directions: np.ndarray, key: np.uint64
) -> None:
    """Add terms of these lengths, (terms, ny, nx), each along a random one of `directions`."""
    term_count, ny, nx = lengths.shape
    for y in range(ny):
        for x in range(nx):
            for k in range(term_count):
                bits = generate_random_bits(key, (y * nx + x) * term_count + k)
                noise[y, x] += lengths[k, y, x] * directions[bits & (_ANGLE_COUNT - 1)]


def _read_array(tiles: ObservedTiles, name: str) -> np.ndarray:
    with np.load(tiles.path) as file:
        return file[name]


@lru_cache(maxsize=2)
def _read_noise_terms(tiles: ObservedTiles, tile: int) -> np.ndarray:
    return _read_array(tiles, f"noise_terms_{tile}")


@lru_cache(maxsize=1024)
def _hash_tile(tiles: ObservedTiles, tile: int) -> str:
    """Hash the binned shear itself, so that an upgrade that preserves it keeps the cached maps."""
    parts = ((shear.gamma, shear.sigma, shear.footprint.counted) for shear in tiles.shears(tile))
    arrays = [*(array for part in parts for array in part), _read_noise_terms(tiles, tile)]
    return compute_digest(tiles.pixel_arcmin, [hash_array(array) for array in arrays])


@lru_cache(maxsize=2)
def _read_shears(tiles: ObservedTiles, tile: int) -> list[ShearMap]:
    arrays = (_read_array(tiles, f"{name}_{tile}") for name in _ARRAY_NAMES)
    return [
        ShearMap.on(Footprint.from_arrays(sigma, sigma > 0, tiles.pixel_arcmin, counted), gamma)
        for gamma, sigma, counted in zip(*arrays, strict=True)
    ]
