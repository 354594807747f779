"""The base class and inputs of statistics that combine several maps and starlet planes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.core.maps import merge_counted_masks
from massmap.core.starlet import require_scales
from massmap.statistics.signal_to_noise import compute_band_scales, compute_starlet_snr
from massmap.statistics.statistic import Block, Pilot, Statistic
from massmap.utils.arrays import exclude_from_mask, split_masked, to_plain_array
from massmap.utils.errors import InputError

Levels = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class JointStatistic(Statistic):
    """A `Statistic` of the starlet planes of a stack of maps, each in units of its typical rms.

    Attributes:
        scales: The number of bands, which the coarse plane follows.
        levels: For each map, the typical rms of each plane's S/N. By default it is 1.
    """

    scales: int = 4
    levels: Levels | None = field(default=None, kw_only=True)

    is_joint = True

    def __post_init__(self) -> None:
        require_scales(self.scales)

    @property
    def pilot(self) -> Pilot:
        return PlaneLevels(self.scales)

    def fit(self, measured: Sequence[np.ndarray]) -> Self:
        """Return a copy with the mean `PlaneLevels`, rounded to agree across machines."""
        rows = np.mean(measured, axis=0).reshape(-1, self.scales + 1)
        return replace(self, levels=tuple(tuple(map(_round_level, row)) for row in rows))

    def compute_planes(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        """Return S/N divided by `levels`, shape (planes, maps, ny, nx)."""
        pairs = zip(kappa, footprints, strict=True)
        planes = np.stack([compute_starlet_snr(k, f, self.scales) for k, f in pairs], axis=1)
        if self.levels is not None:
            expected = planes.shape[1], planes.shape[0]
            if np.shape(self.levels) != expected or not np.min(self.levels) > 0:
                raise InputError(f"levels must be above zero, with shape {expected}")
            planes *= 1 / np.array(self.levels, np.float32).T[..., None, None]
        return planes

    def build_band_blocks(
        self, pixel_arcmin: float, sources: Sequence[str], sizes: Sequence[int]
    ) -> list[Block]:
        """Return a block for each plane, with `sizes` entries that see no finer scale."""
        bands = compute_band_scales(self.scales, pixel_arcmin).items()
        names = ", ".join(sources)
        return [
            Block(band, tuple(range(size)), "entry", self.label, names, True, (scale,) * size)
            for (band, scale), size in zip(bands, sizes, strict=True)
        ]


@dataclass(frozen=True)
class PlaneLevels(Pilot):
    """The rms of each plane's S/N in each map, shape (maps, planes)."""

    scales: int

    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        counted = merge_counted_masks(footprints)
        pairs = zip(kappa, footprints, strict=True)
        squares = np.array(
            [compute_starlet_snr(k, f, self.scales)[:, counted] ** 2 for k, f in pairs]
        )
        return np.sqrt(squares.sum(axis=2) / max(counted.sum(), 1))


def _round_level(level: float) -> float:
    """Round to two significant figures. A flat plane gets 1, to avoid a division by zero."""
    return float(f"{level:.2g}") or 1


def prepare_stack(
    kappa: ArrayLike, sigma: ArrayLike, mask: ArrayLike
) -> tuple[np.ndarray, list[Footprint]]:
    """Convert a user's stack of maps to the arguments of a `JointStatistic`."""
    maps, kappa_gaps = split_masked("kappa", kappa)
    noise, sigma_gaps = split_masked("sigma", sigma)
    if noise.ndim == 1:  # one number for each map
        noise = noise[:, None, None]
    try:
        inputs = noise, exclude_from_mask(mask), kappa_gaps | sigma_gaps
        arrays = [np.broadcast_to(array, maps.shape) for array in inputs]
    except ValueError:
        arrays = []
    if maps.ndim != 3 or not arrays:
        raise InputError(
            f"kappa has shape {maps.shape}, sigma {np.shape(sigma)} and the mask {np.shape(mask)}; "
            "give (maps, y, x), and a sigma and a mask for all maps or for each"
        )
    return maps, [
        Footprint.from_arrays(s, exclude_from_mask(m, g), 1.0)
        for s, m, g in zip(*arrays, strict=True)
    ]


def convert_levels(levels: ArrayLike | None) -> Levels | None:
    """Convert a user's `levels` to the hashable form that a `JointStatistic` stores."""
    if levels is None:
        return None
    return tuple(map(tuple, np.atleast_2d(to_plain_array("levels", levels)).tolist()))
