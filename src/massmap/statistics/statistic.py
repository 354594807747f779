"""The base class of statistics, and the layout of their data vectors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from massmap.core.footprint import Footprint
from massmap.utils.arrays import exclude_from_mask, split_masked
from massmap.utils.record import Record

_SCALE_TOLERANCE = 0.01  # relative, so that a scale given to three significant figures passes


@dataclass(frozen=True)
class Block(Record):
    """Consecutive entries of a data vector that make one curve.

    Attributes:
        name: The title of the curve, such as the size of its filter.
        centres: Where each entry lies on the horizontal axis.
        x_label, y_label: What the axes show.
        sources: The source bins of its map or maps; empty for all galaxies together.
        is_band: Whether the block is a starlet band, which a study can choose by its name.
        scales_arcmin: The shortest wavelength that each entry sees, where that is known.
    """

    name: str
    centres: tuple[float, ...]
    x_label: str
    y_label: str
    sources: str = ""
    is_band: bool = False
    scales_arcmin: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Layout:
    """The blocks of a full data vector, in order."""

    blocks: tuple[Block, ...]

    @property
    def bands(self) -> tuple[str, ...]:
        """The names of the starlet bands in the data vector, finest first."""
        names = dict.fromkeys(block.name for block in self.blocks if block.is_band)
        return tuple(sorted(names, key=lambda name: name == "coarse"))

    @property
    def scales_arcmin(self) -> np.ndarray:
        """The scale of each entry; NaN where it is not known."""
        by_block = [block.scales_arcmin or [np.nan] * len(block.centres) for block in self.blocks]
        return np.concatenate(by_block)

    @property
    def sources(self) -> np.ndarray:
        """The source bins of each entry."""
        return self._repeat_per_entry([block.sources for block in self.blocks])

    @property
    def is_multiscale(self) -> np.ndarray:
        """True for the entries of blocks that span several scales."""
        return self._repeat_per_entry([len(set(b.scales_arcmin or ())) > 1 for b in self.blocks])

    def select_above(self, scale_arcmin: float) -> np.ndarray:
        """Return True for the entries that see no scale below `scale_arcmin`."""
        return self.scales_arcmin >= scale_arcmin * (1 - _SCALE_TOLERANCE)

    def select_bands(self, bands: Sequence[str]) -> np.ndarray:
        """Return True for each entry that is in one of `bands`, or in no band."""
        is_selected = [block.name in bands or not block.is_band for block in self.blocks]
        return self._repeat_per_entry(is_selected)

    def _repeat_per_entry(self, by_block: list[Any]) -> np.ndarray:
        return np.repeat(by_block, [len(block.centres) for block in self.blocks])


class Pilot(ABC):
    """A measurement on a few fiducial maps, to which a statistic fits its settings."""

    @abstractmethod
    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        """Measure a stack of maps, (maps, ny, nx), like those that the statistic is given."""


class Statistic(ABC):
    """A summary statistic of the maps of one tile: a frozen dataclass of its options.

    The fields are the `[options.NAME]` of a study file, and enter the cache key.

    Attributes:
        label: The name of the statistic in tables and figures.
        is_additive: Whether a survey's value is the sum over tiles, or else their mean by area.
        is_joint: Whether it takes all maps of a tomographic study at once. If not, it is given
            each in turn, as a stack of one.
        takes_shear: Whether its maps are the complex shear, which needs no reconstruction.
    """

    label: str
    is_additive = False
    is_joint = False
    takes_shear = False

    @property
    def pilot(self) -> Pilot | None:
        """The measurement that `fit` needs, if any."""
        return None

    def fit(self, measured: Sequence[np.ndarray]) -> Statistic:
        """Return a copy with the settings fitted to the values of its `Pilot` on several maps."""
        return self

    @abstractmethod
    def build_blocks(self, pixel_arcmin: float, sources: Sequence[str]) -> list[Block]:
        """Describe the entries of the data vector, for maps of the source bins `sources`."""

    @abstractmethod
    def __call__(self, kappa: np.ndarray, footprints: Sequence[Footprint]) -> np.ndarray:
        """Measure a stack of maps, (maps, ny, nx), each with its footprint, in block order."""


def prepare_map(
    kappa: ArrayLike, sigma: ArrayLike, mask: ArrayLike, pixel_arcmin: float = 1.0
) -> tuple[np.ndarray, list[Footprint]]:
    """Convert a user's arrays to the arguments of a `Statistic`.

    Masked entries of a masked array count as unobserved, with a convergence of 0.
    """
    image, gaps = split_masked("kappa", kappa)
    return image[None], [Footprint.from_arrays(sigma, exclude_from_mask(mask, gaps), pixel_arcmin)]
