"""Any set of convergence maps with a table of parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pydantic import Field

from massmap.catalogue.catalogue import MAX_SOURCE_BINS
from massmap.core.maps import SourceBins, merge_masks
from massmap.core.spectrum import Spectrum
from massmap.io.node_tables import MapTable, Stack, list_maps
from massmap.simulation.design import Design
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.sources import Sources
from massmap.simulation.suites.context import FileColumns, SuiteContext, SuiteSection
from massmap.simulation.suites.seeds import (
    Point,
    SeedPattern,
    SeedSharing,
    compute_flat_fingerprint,
    detect_seed_pattern,
)
from massmap.simulation.suites.suite import (
    PILOT_MAP_COUNT,
    Suite,
    compute_label_ranges,
    find_nearest,
    measure_spectrum,
)
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.registry import select_file_systematics
from massmap.simulation.systematics.systematic import Systematic
from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest, read_file_stamp


class MapStackSection(MapTable, SuiteSection):
    """[maps]: a table of nodes, and their flat convergence maps."""

    fiducial: list[float] | None = None
    skies: SeedSharing | None = None
    file_columns: FileColumns = Field(default=["file"])
    bins_in_array: int = Field(default=1, ge=1, le=MAX_SOURCE_BINS)

    def build_suite(self, context: SuiteContext) -> tuple[MapStackSuite, Tiles]:
        if self.mask and context.observation:
            raise InputError(
                "maps with a mask lack the pixels under another catalogue's galaxies; use the "
                "observation with unmasked maps or the built-in light cones"
            )
        listing = list_maps(self)
        maps, mask = listing.stacks, listing.mask
        reference, is_fiducial = self._choose_reference({p: len(s) for p, s in maps.items()})
        bin_count = len(maps[reference][0])
        context.set_defaults("survey", tiles=1, **({"fill": 1.0} if self.mask else {}))
        _set_pixel_size(context, listing.pixel_arcmin)
        survey = context.build_survey(bin_count, listing.shape, mask=mask)
        if context.observed:
            _require_tiles_within(survey, listing.shape)
        survey_counts = {point: len(stacks) // survey.count for point, stacks in maps.items()}
        has_nuisances = bool(_compute_nuisance_ranges(maps, self.parameters))
        # A fiducial node with enough maps is held out of training, to give the covariance set.
        has_enough = survey_counts[reference] >= 2 * context.min_covariance_count(len(reference))
        is_held_out = is_fiducial and not has_nuisances and has_enough
        nodes = [point for point in maps if not (is_held_out and point == reference)]
        node_count = min(survey_counts[node] for node in nodes)
        if is_held_out:
            _split_fiducial_node(context, node_count, survey_counts[reference])
        else:
            context.limit_counts("simulations", training=node_count, covariance=0)
        fiducial = np.array(reference if is_fiducial else self.fiducial or reference)
        design = Design(tuple(self.parameters), np.reshape(nodes, (-1, len(reference))), fiducial)
        seeds = detect_seed_pattern(
            maps,
            lambda stack: compute_flat_fingerprint(stack[0].read_raw(mask)),
            _get_stamps,
            context.cache_directory,
            assume_shared=self.skies == "shared" or (self.skies is None and node_count > 1),
        )
        accepts_baryons = mask is None and not has_nuisances and context.is_set("sources")
        sources = context.build_sources(bin_count) if accepts_baryons else None
        return MapStackSuite(design, maps, reference, survey.count, seeds, mask, sources), survey

    def _choose_reference(self, map_counts: Mapping[Point, int]) -> tuple[Point, bool]:
        """Return the node that gives the prior spectrum, and whether it is the fiducial point.

        That is the node at `fiducial`, or by default the one with most maps. If there is no such
        node, it is the one nearest to `fiducial`, or to the mean of the nodes.
        """
        nodes = np.array(list(map_counts))
        max_count = max(map_counts.values())
        largest = [point for point, count in map_counts.items() if count == max_count]
        if self.fiducial is None and len(largest) == 1:
            return largest[0], True
        target = nodes.mean(axis=0) if self.fiducial is None else np.array(self.fiducial)
        if target.shape != nodes.shape[1:]:
            raise InputError(f"maps.fiducial is {self.fiducial}; give a value for each parameter")
        node = find_nearest(nodes, target)
        return node, self.fiducial is not None and np.allclose(node, target, rtol=1e-4, atol=0)


@dataclass(frozen=True, eq=False)
class MapStackSuite(Suite):
    """A `Suite` in which each tile of each realisation takes the next map of its node.

    Attributes:
        design: The parameters, and the training nodes.
        maps: The stacks of each node.
        reference: The node that gives the fiducial spectrum, and any covariance set. Training
            takes a node's maps from the first on, and the covariance set from the last back.
        tile_count: The number of maps in one survey.
        seeds: Which maps share a random seed.
        mask: The pixels that the files hold, if they do not hold all.
        sources: The redshifts of the source bins, if baryons can be added to the maps.
    """

    design: Design
    maps: Mapping[Point, Sequence[Stack]]
    reference: Point
    tile_count: int
    seeds: SeedPattern = field()
    mask: np.ndarray | None = None
    sources: Sources | None = None
    _spectra: dict[SourceBins, Spectrum] = field(default_factory=dict, init=False)

    description = "a stack of convergence maps"

    def sky(
        self,
        realisation: Realisation,
        survey: Tiles,
        systematics: Sequence[Systematic],
        rng: np.random.Generator,
    ) -> Sky:
        shape = survey.footprints(realisation.tile)[0].shape
        return Sky.from_convergence(self._read(self._get_stack(realisation)), shape)

    def list_systematics(self, survey: Tiles) -> list[Systematic]:
        return select_file_systematics(self.sources, survey.pixel_arcmin)

    @property
    def has_fiducial_node(self) -> bool:
        return not (self.design.nodes == self.reference).all(axis=1).any()

    @cached_property
    def nuisance_ranges(self) -> dict[str, tuple[float, float]]:
        return _compute_nuisance_ranges(self.maps, self.design.names)

    def get_nuisance_values(self, realisation: Realisation) -> dict[str, float]:
        labels = self._get_stack(realisation)[0].labels
        return {name: labels[name] for name in self.nuisance_ranges}

    def sky_label(self, realisation: Realisation) -> tuple[int, ...]:
        index = realisation.seed * self.tile_count + realisation.tile
        if self.seeds.first_with_seed:
            index = self._get_index(realisation)
        node, index = self.seeds.get_seed(self._get_node(realisation), index)
        return 0 if node is None else self._node_indices[node], *divmod(index, self.tile_count)

    def spectrum(self, bins: SourceBins, survey: Tiles) -> Spectrum:
        if bins not in self._spectra:
            stacks = [self._read(stack) for stack in self._pilots]
            mask = np.ones(stacks[0].shape[1:], bool) if self.mask is None else self.mask
            self._spectra[bins] = measure_spectrum(stacks, mask, survey.footprints(0), bins)
        return self._spectra[bins]

    def identity(self, realisation: Realisation) -> str:
        if realisation.group == "observed":
            return self._pilots_key
        own = _get_stamps(self._get_stack(realisation)), self.sky_label(realisation)
        return compute_digest(self._pilots_key, own)

    @property
    def _pilots(self) -> Sequence[Stack]:
        return self.maps[self.reference][:PILOT_MAP_COUNT]

    @cached_property
    def _pilots_key(self) -> str:
        return compute_digest([_get_stamps(stack) for stack in self._pilots])

    @cached_property
    def _node_indices(self) -> dict[Point, int]:
        return {node: index for index, node in enumerate(self.maps)}

    def _read(self, stack: Stack) -> np.ndarray:
        return np.array([stored.read(self.mask) for stored in stack])

    def _get_node(self, realisation: Realisation) -> Point:
        node = tuple(realisation.values[name] for name in self.design.names)
        if node not in self.maps:
            raise InputError(f"the suite has no maps at {node}; choose one of its nodes")
        return node

    def _get_index(self, realisation: Realisation) -> int:
        """Return the index of a realisation's map among those of its node."""
        count = len(self.maps[self._get_node(realisation)])
        index = realisation.seed * self.tile_count + realisation.tile
        if index >= count:
            raise InputError(f"that node has only {count} maps; choose a lower seed")
        return count - 1 - index if realisation.group == "covariance" else index

    def _get_stack(self, realisation: Realisation) -> Stack:
        return self.maps[self._get_node(realisation)][self._get_index(realisation)]


def _compute_nuisance_ranges(
    maps: Mapping[Point, Sequence[Stack]], parameters: Sequence[str]
) -> dict[str, tuple[float, float]]:
    """Return the range of each label that varies between maps and is not a parameter."""
    labels = [stack[0].labels for stacks in maps.values() for stack in stacks]
    return compute_label_ranges(labels, ignored=parameters)


def _get_stamps(stack: Stack) -> list[object]:
    """Return values that change whenever these maps do."""
    return [(read_file_stamp(stored.file.path), stored.file.name, stored.index) for stored in stack]


def _set_pixel_size(context: SuiteContext, header_arcmin: float | None) -> None:
    """Take the pixel size from the settings or the files' headers, which must agree."""
    pixel_arcmin = context.survey.pixel_arcmin if context.is_set("pixel_arcmin") else header_arcmin
    if not pixel_arcmin or not np.isclose(pixel_arcmin, header_arcmin or pixel_arcmin, rtol=0.01):
        actual = f"pixels of {header_arcmin:g}'" if header_arcmin else "no pixel scale"
        raise InputError(f"the maps' header gives {actual}; set survey.pixel_arcmin to their own")
    context.set_defaults("survey", pixel_arcmin=pixel_arcmin)
    context.set_pixel_size(pixel_arcmin)


def _require_tiles_within(survey: Tiles, shape: tuple[int, int]) -> None:
    """Raise InputError if an observed tile exceeds the shape of the simulated maps."""
    for tile in range(survey.count):
        mask = merge_masks(survey.footprints(tile))
        extent = tuple(int(index.max()) + 1 for index in np.nonzero(mask))
        if extent[0] > shape[0] or extent[1] > shape[1]:
            raise InputError(
                f"an observed tile has {extent} pixels, and the maps only {shape}; cut the "
                "catalogue to fit"
            )


def _split_fiducial_node(context: SuiteContext, node_count: int, fiducial_count: int) -> None:
    """Divide the fiducial node's surveys between training and the covariance set.

    By default training takes the `node_count` that every node has, up to half of `fiducial_count`.
    """
    reserved_count = context.simulations.covariance
    if reserved_count is None:
        reserved_count = 0 if context.simulations.training else (fiducial_count + 1) // 2
    training_count = min(node_count, max(fiducial_count - reserved_count, 0))
    context.limit_counts("simulations", training=training_count)
    remaining_count = fiducial_count - (context.simulations.training or 0)
    context.limit_counts("simulations", covariance=remaining_count)
