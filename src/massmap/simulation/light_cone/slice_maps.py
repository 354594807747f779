"""Drawing the density contrast of each slice, and summing the slices with weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri

from massmap.core.fourier import irfft, rfft, view_pairs
from massmap.simulation.light_cone.halos import Halos, paint_halos
from massmap.simulation.light_cone.lognormal_field import FieldFilters
from massmap.simulation.realisation import draw_stream_key, generate_random_bits
from massmap.utils.jit import kernel

_QUANTILE_COUNT = 2**12


@dataclass(frozen=True, eq=False)
class Contrast:
    """The density contrast of a slice, which is `halos + irfft(diffuse)` minus its mean.

    The two parts stay apart, so that a sum over slices needs only one inverse transform.
    """

    halos: np.ndarray
    diffuse: np.ndarray

    def apply_filter(self, gain: np.ndarray) -> None:
        """Multiply its modes in place, by a gain that holds only ky >= 0."""
        modes = self.diffuse
        modes += rfft(self.halos)
        _apply_gain(view_pairs(modes), view_pairs(modes), gain)
        self.halos.fill(0)

    def to_image(self) -> np.ndarray:
        """Return the contrast as one map, with a mean of zero. This overwrites its modes."""
        image = irfft(self.diffuse, self.halos.shape[1])
        image += self.halos
        image -= image.mean()
        return image


class WeightedSums:
    """Several maps, each of which sums the slices' contrasts with its own weights."""

    def __init__(self, map_count: int, shape: tuple[int, int]):
        ny, nx = shape
        # Memory from np.zeros is slower here, because it is read before it is first written.
        self._halos = np.full((map_count, ny, nx), 0, np.float32)
        self._diffuse = np.full((map_count, ny, nx // 2 + 1), 0, np.complex64)

    def add(self, contrast: Contrast, weights: np.ndarray) -> None:
        """Add a slice, with one weight for each map."""
        weights = weights.astype(np.float32)
        _add_multiples(self._halos, contrast.halos, weights)
        _add_multiples(view_pairs(self._diffuse), view_pairs(contrast.diffuse), weights)

    def finish(self) -> np.ndarray:
        """Return the zero-mean maps, (map_count, ny, nx). Call this once, at the end."""
        diffuse = np.empty_like(self._halos[0])
        for image, modes in zip(self._halos, self._diffuse, strict=True):
            image += irfft(modes, image.shape[1], diffuse)
            image -= image.mean()
        return self._halos


def draw_contrasts(
    populations: Sequence[Halos],
    filters: Sequence[FieldFilters],
    shape: tuple[int, int],
    pixel_radians: float,
    rng: np.random.Generator,
) -> Iterator[Contrast]:
    """Yield the density contrast of each slice, in arrays that the next one overwrites."""
    ny, nx = shape
    image = np.empty(shape, np.float32)
    modes = np.empty((ny, nx // 2 + 1), np.complex64)
    normals = _compute_normal_quantiles()
    for halos, field, slice_rng in zip(populations, filters, rng.spawn(len(filters)), strict=True):
        _draw_modes(view_pairs(modes), field.amplitude, normals, draw_stream_key(slice_rng))
        smoothed = _smooth_field(modes, field)
        gaussian = irfft(modes, nx, image)
        rfft(np.exp(gaussian, out=gaussian), modes)
        _apply_gain(view_pairs(modes), view_pairs(modes), field.transfer)
        image.fill(0)
        paint_halos(image, halos, smoothed, field.smoothed_std, pixel_radians, slice_rng)
        yield Contrast(image, modes)


@cache
def _compute_normal_quantiles() -> np.ndarray:
    """Return equally probable quantiles of a unit normal variable."""
    quantiles = ndtri((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT)
    return (quantiles / quantiles.std()).astype(np.float32)


def _smooth_field(modes: np.ndarray, field: FieldFilters) -> np.ndarray:
    """Return the field of unit variance that places halos, on its own grid."""
    ny, nx = field.smoothed_shape
    smoothed = np.empty((ny, nx // 2 + 1), np.complex64)
    _apply_gain(view_pairs(smoothed), view_pairs(modes), field.smoothing)
    return irfft(smoothed, nx)


@kernel
def _draw_modes(
    modes: np.ndarray, amplitude: np.ndarray, normals: np.ndarray, key: np.uint64
) -> None:
    """Fill the modes with complex unit noise, times an amplitude that holds only ky >= 0.

    Sampling from a table of normal values is many times as fast as drawing exact ones. Each pixel
    sums all the modes, so the field is just as Gaussian.
    """
    ny, column_count = len(modes), amplitude.shape[1]
    for y in range(ny):
        row, factor = modes[y], amplitude[min(y, ny - y)]
        for x in range(column_count):
            bits = generate_random_bits(key, y * column_count + x)
            row[2 * x] = factor[x] * normals[bits & (_QUANTILE_COUNT - 1)]
            row[2 * x + 1] = factor[x] * normals[(bits >> 32) & (_QUANTILE_COUNT - 1)]


@kernel
def _apply_gain(out: np.ndarray, modes: np.ndarray, gain: np.ndarray) -> None:
    """Multiply modes by a gain that holds only ky >= 0. A smaller `out` takes the lowest modes."""
    product = np.empty(out.shape[1], np.float32)  # `out` may be `modes`, which would not vectorise
    for y in range(len(out)):
        ky = y if 2 * y <= len(out) else y - len(out)
        source, factor, row = modes[ky], gain[abs(ky)], out[y]
        for x in range(len(product) // 2):
            product[2 * x] = factor[x] * source[2 * x]
            product[2 * x + 1] = factor[x] * source[2 * x + 1]
        for x in range(len(product)):
            row[x] = product[x]


@kernel
def _add_multiples(totals: np.ndarray, term: np.ndarray, weights: np.ndarray) -> None:
    """Add a multiple of one map to each total, a row at a time so that it is fetched only once."""
    for y in range(len(term)):
        row = term[y]
        for i in range(len(weights)):
            total, weight = totals[i, y], weights[i]
            if weight != 0:
                for x in range(len(row)):
                    total[x] += weight * row[x]
