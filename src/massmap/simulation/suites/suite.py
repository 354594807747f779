"""The base class of suites, with their labels and fiducial spectra."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from massmap.core.footprint import Footprint
from massmap.core.fourier import compute_band_powers
from massmap.core.maps import SourceBins, merge_convergences
from massmap.core.spectrum import Spectrum
from massmap.simulation.design import Design
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.suites.seeds import Point, SeedPattern
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.registry import select_file_systematics
from massmap.simulation.systematics.systematic import Systematic

# Spectra are measured on only this many fiducial maps, so that adding maps changes no result.
PILOT_MAP_COUNT = 2
MIN_POWER = 1e-30  # keeps a measured spectrum positive
_BAND_COUNT = 15


class Suite(ABC):
    """A source of noise-free lensing fields. A subclass must define `design` and `sky`.

    Attributes:
        design: The parameters, the nodes and the fiducial point. The nodes' bounding box is the
            default prior.
        is_live: Whether it can simulate any point, and not only its nodes.
        seed_count: The number of seeds at each node, if it is not live.
        source_bin_count: The number of source bins in its fields, if that is fixed.
        description: Its name in the report.
        notes: Sentences for the report.
        own_effects: The systematic effects that it supplies from maps of its own.
        default_priors: The Gaussian prior of each effect that its maps force a study to model.
        observation_prior: The ranges that replace the nodes' as the prior of an observation.
        reads_full_skies: Whether one read serves all tiles of a realisation.
        seeds: Which of its stored maps share a random seed.
    """

    design: Design
    is_live = False
    seed_count = 1
    source_bin_count: int | None = None
    description = "a user's suite"
    notes: tuple[str, ...] = ()
    own_effects: tuple[str, ...] = ()
    default_priors: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    observation_prior: Mapping[str, tuple[float, float]] = MappingProxyType({})
    reads_full_skies = False
    seeds = SeedPattern()

    @abstractmethod
    def sky(
        self,
        realisation: Realisation,
        survey: Tiles,
        systematics: Sequence[Systematic],
        rng: np.random.Generator,
    ) -> Sky:
        """Simulate or read one tile. A light cone also applies the systematics to its shells."""

    def sky_label(self, realisation: Realisation) -> tuple[int, ...]:
        """Return integers that are equal for realisations of a group that share random numbers."""
        return realisation.seed, realisation.tile

    def get_file_label(self, realisation: Realisation) -> tuple[int, ...]:
        """Return integers that are equal for realisations of a node that one read serves."""
        return self.sky_label(realisation)

    def get_noise_label(self, realisation: Realisation) -> tuple[int, ...]:
        """Return integers that are equal for realisations of a tile that share their noise."""
        return self.sky_label(realisation)

    def get_survey_count(self, node: tuple[float, ...], requested_count: int) -> int:
        """Return the number of surveys that a node has, up to `requested_count`."""
        return requested_count

    def spectrum(self, bins: SourceBins, survey: Tiles) -> Spectrum:
        """Return the fiducial spectrum of these source bins, merged. By default it is measured."""
        stacks = [sky.kappa for sky in self.simulate_pilots(survey)]
        mask = np.ones(stacks[0].shape[1:], bool)
        return measure_spectrum(stacks, mask, survey.footprints(0), bins)

    def simulate_pilots(self, survey: Tiles) -> Iterator[Sky]:
        """Yield a few fields of the first tile, at the fiducial point or the nearest node."""
        design = self.design
        point = design.fiducial if self.is_live else find_nearest(design.nodes, design.fiducial)
        values = tuple(zip(design.names, map(float, point), strict=True))
        for seed in range(PILOT_MAP_COUNT)[: None if self.is_live else self.seed_count]:
            realisation = Realisation("training", values, seed, 0)
            yield self.sky(realisation, survey, (), np.random.default_rng(seed))

    def identity(self, realisation: Realisation) -> str:
        """Return a cache key for what determines its fields, apart from its code and attributes."""
        return ""

    def list_systematics(self, survey: Tiles) -> list[Systematic]:
        """Return the effects that can act on its fields, in order."""
        return select_file_systematics(None, survey.pixel_arcmin)

    def require_supported_priors(  # noqa: B027
        self, fixed: Collection[str], flat_ranges: Mapping[str, tuple[float, float]]
    ) -> None:
        """Raise InputError if its maps cannot support these fixed or free nuisance parameters."""

    @property
    def valid_ranges(self) -> Mapping[str, tuple[float, float]]:
        """The ranges in which a live suite is valid; by default those of its nodes."""
        columns = zip(self.design.names, self.design.nodes.T.tolist(), strict=True)
        return {name: (min(values), max(values)) for name, values in columns}

    @property
    def has_fiducial_node(self) -> bool:
        """Whether it has realisations at the fiducial point, apart from the training nodes."""
        return self.is_live

    @property
    def nuisance_ranges(self) -> dict[str, tuple[float, float]]:
        """The range of each nuisance parameter that differs from one of its maps to the next."""
        return {}

    def get_nuisance_values(self, realisation: Realisation) -> dict[str, float]:
        """Return the values of its `nuisance_ranges` in one map."""
        return {}

    def prepare(self, realisations: Iterable[Realisation], survey: Tiles) -> None:  # noqa: B027
        """Validate the inputs, and precompute what all workers need, before any job starts."""

    def get_cached_bytes(self) -> int:
        """Return the disk space that each realisation takes in the cache."""
        return 0


def find_nearest(nodes: np.ndarray, point: np.ndarray) -> Point:
    """Return the row of `nodes` nearest to `point`, in units of each column's scatter."""
    distances = (((nodes - point) / nodes.std(axis=0).clip(1e-300)) ** 2).sum(axis=1)
    return tuple(nodes[distances.argmin()].tolist())


def compute_label_ranges(
    labels: Sequence[Mapping[str, float]], ignored: Collection[str]
) -> dict[str, tuple[float, float]]:
    """Return the minimum and maximum of each label that varies between maps and is not ignored."""
    columns = ((name, [row[name] for row in labels]) for name in labels[0] if name not in ignored)
    return {name: (min(values), max(values)) for name, values in columns if len(set(values)) > 1}


def measure_spectrum(
    stacks: Sequence[np.ndarray],
    mask: np.ndarray,
    footprints: Sequence[Footprint],
    bins: SourceBins,
) -> Spectrum:
    """Return the mean band powers of these source bins, merged, within a mask.

    The stacks are noise-free convergence, and the footprints weight their source bins.
    """
    maps = (merge_convergences(stack, footprints, bins) for stack in stacks)
    pixel_arcmin = footprints[0].pixel_arcmin
    bands = [
        compute_band_powers((k - k[mask].mean()) * mask, pixel_arcmin, _BAND_COUNT) for k in maps
    ]
    ell, power, _ = np.mean(bands, axis=0)
    return Spectrum(ell, (power / mask.mean()).clip(MIN_POWER))
