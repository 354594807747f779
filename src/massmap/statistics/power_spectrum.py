"""Auto and cross power spectra, corrected for the mask (Hivon et al. 2002)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint, cache_per_footprint
from massmap.core.fourier import compute_rfft_ell, irfft, rfft
from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.statistics.signal_to_noise import validate_map
from massmap.statistics.statistic import Block, Statistic
from massmap.utils.arrays import exclude_from_mask, split_masked
from massmap.utils.errors import InputError, require_count
from massmap.utils.jit import kernel

_OCTAVE_COUNT = 6
_MAX_BIN_COUNT = 100
_EDGE_TOLERANCE = 1e-9  # a mode that lies on an edge joins the upper bin, whatever its round-off
_MIN_SINGULAR_VALUE = 1e-9  # relative to the largest, in the inverse of the mode coupling


def power_spectrum(
    kappa: ArrayLike, mask: ArrayLike, pixel_arcmin: float = 1.0, *, bins: int = 8
) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of logarithmic bins in ell, and C_ell in steradians, noise included.

    The bins span six octaves, up to the pixels' Nyquist frequency. One that holds no mode of a
    small map is 0. The mask's mode coupling is inverted.

    Args:
        kappa: Convergence, [y, x], which gives (bins,); or a stack of maps, which gives the auto
            and cross spectra as (maps, maps, bins).
        mask: True where observed: one for all maps, or one for each.
        pixel_arcmin: The side of a pixel, in arcminutes.
        bins: The number of bins in ell.
    """
    statistic = PowerSpectrum(bins)
    images, gaps = split_masked("kappa", kappa)
    stack, masks = (np.array(a, ndmin=3, copy=None) for a in (images, exclude_from_mask(mask)))
    if len(masks) not in (1, len(stack)):
        raise InputError(f"got {len(masks)} masks for {len(stack)} maps; give one, or one each")
    footprints = [
        Footprint.from_arrays(1.0, exclude_from_mask(masks[n % len(masks)], map_gaps), pixel_arcmin)
        for n, map_gaps in enumerate(np.broadcast_to(gaps, stack.shape))
    ]
    cl = np.empty((len(stack), len(stack), bins))
    i, j = np.triu_indices(len(stack))
    cl[i, j] = cl[j, i] = statistic(stack, footprints)
    return _compute_edges(footprints[0].pixel_arcmin, bins), cl[0, 0] if images.ndim == 2 else cl


@dataclass(frozen=True)
class PowerSpectrum(Statistic):
    """`power_spectrum` as a `Statistic`, with each pair of maps once."""

    bins: int = 8
    label = "power spectrum"
    is_joint = True

    def __post_init__(self) -> None:
        require_count("bins", self.bins, 1, _MAX_BIN_COUNT)

    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        edges = np.log10(_compute_edges(pixel_arcmin, self.bins))
        centres = tuple(((edges[:-1] + edges[1:]) / 2).tolist())
        scales = tuple((2 * np.pi / 10 ** edges[1:] / RADIANS_PER_ARCMIN).tolist())
        pairs = combinations_with_replacement(sources, 2)
        names = (a if a == b else f"{a or 'all'} x {b or 'all'}" for a, b in pairs)
        return [Block("", centres, "log10 ell", "C_ell", name, False, scales) for name in names]

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        maps = [(_transform_masked_map(k, f), f) for k, f in zip(kappa, footprints, strict=True)]
        spectra = []
        for (modes, first), (other_modes, second) in combinations_with_replacement(maps, 2):
            decoupling = _invert_mode_coupling(first, second, self.bins)
            sums = _sum_in_bins(modes, other_modes, _assign_bins(first, self.bins), first.shape[1])
            spectra.append(decoupling @ sums)
        return np.array(spectra)


def _compute_edges(pixel_arcmin: float, bins: int) -> np.ndarray:
    nyquist = np.pi / (pixel_arcmin * RADIANS_PER_ARCMIN)
    return nyquist * np.logspace(-_OCTAVE_COUNT, 0, bins + 1, base=2)


def _transform_masked_map(kappa: np.ndarray, footprint: Footprint) -> np.ndarray:
    image = validate_map(kappa, footprint) * footprint.counted
    image -= image.sum() / (np.count_nonzero(footprint.counted) or 1)
    image *= footprint.counted
    return rfft(image)


@cache_per_footprint
def _assign_bins(footprint: Footprint, bins: int) -> np.ndarray:
    """Return the bin of each mode of `rfft`: 0 below the first edge, bins + 1 beyond the last."""
    ell = compute_rfft_ell(footprint.shape, footprint.pixel_arcmin)
    edges = _compute_edges(footprint.pixel_arcmin, bins)
    return np.digitize(ell * (1 + _EDGE_TOLERANCE), edges).astype(np.uint8)


@cache_per_footprint
def _invert_mode_coupling(first: Footprint, second: Footprint, bins: int) -> np.ndarray:
    """Return the matrix from binned sums of masked maps to a C_ell that is flat in each bin.

    A mask multiplies a field's correlation function by its own.
    """
    index = _assign_bins(first, bins)
    nx = first.shape[1]
    a, b = (rfft(f.counted.astype(np.float32)) for f in (first, second))
    correlation = irfft(a * b.conj(), nx)
    ones = np.ones_like(a)
    coupled_spectra = (rfft(correlation * irfft(ones * (index == k), nx)) for k in range(bins + 2))
    coupling = np.transpose(
        [_sum_in_bins(spectrum, ones, index, nx) for spectrum in coupled_spectra]
    )
    filled = np.unique(index)
    inverse = np.zeros((bins + 2, len(coupling)))
    filled_block = np.ix_(filled, filled)
    inverse[filled_block] = np.linalg.pinv(coupling[filled_block], _MIN_SINGULAR_VALUE)
    return inverse[1:-1] * (first.pixel_arcmin * RADIANS_PER_ARCMIN) ** 2


@kernel
def _sum_in_bins(a: np.ndarray, b: np.ndarray, index: np.ndarray, nx: int) -> np.ndarray:
    """Sum Re(a conj(b)) over all modes of each bin, from the half that `rfft` returns."""
    sums = np.zeros(_MAX_BIN_COUNT + 2)
    for y in range(len(a)):
        # A sum in a register is faster than one in memory.
        partial_sum, current_bin = 0.0, index[y, 0]
        for x in range(a.shape[1]):
            if index[y, x] != current_bin:
                sums[current_bin] += partial_sum
                partial_sum, current_bin = 0.0, index[y, x]
            product = a[y, x].real * b[y, x].real + a[y, x].imag * b[y, x].imag
            partial_sum += product if x == 0 or 2 * x == nx else 2 * product
        sums[current_bin] += partial_sum
    return sums
