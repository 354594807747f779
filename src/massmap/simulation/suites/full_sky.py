"""The base of suites whose realisations are full-sky maps on disk."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from massmap.core.harmonics import Harmonics, compute_shear_factor
from massmap.core.healpix import MAX_NSIDE, compute_pixel_arcmin, get_healpix_base
from massmap.core.maps import SourceBins, merge_convergences
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.io.healpix import HealpixFile
from massmap.io.node_tables import require_files
from massmap.simulation.design import Design
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.sources import REDSHIFTS, Sources
from massmap.simulation.suites.context import SuiteContext, SuiteSection
from massmap.simulation.suites.placements import Patch, compute_placements
from massmap.simulation.suites.seeds import Point, SeedPattern
from massmap.simulation.suites.suite import MIN_POWER, Suite, compute_label_ranges, find_nearest
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.alignment import Alignment
from massmap.simulation.systematics.measurement import RedshiftShift
from massmap.simulation.systematics.registry import SYSTEMATICS, select_file_systematics
from massmap.simulation.systematics.systematic import ParameterValues, Systematic
from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest, read_file_stamp

# The kinds of map that a sky may give for each source bin. The last two are the change of the
# convergence with alignments of amplitude 1, and with a unit shift of the sources' redshifts.
LENSING, ALIGNMENT, REDSHIFT_SHIFT = "lensing", "alignment", "redshift_shift"
_BAND_COUNT = 20
_DEFAULT_NSIDE = 512
_DEFAULT_TILE_ARCMIN = 600
_DEFAULT_MAX_MAPS = 200_000  # limits the default number of footprints on each sky
# A flat prior on recorded redshift shifts may reach this multiple of the largest one in the maps.
# For DES that is about 0.1, within which a shift acts almost linearly.
_MAX_SHIFT_EXTRAPOLATION = 2


class StoredSky(Protocol):
    """The files of one sky."""

    @property
    def files(self) -> Sequence[Path]:
        """Every file that it reads."""

    @property
    def labels(self) -> Mapping[str, float]:
        """Its values of the suite's own nuisances."""

    @property
    def key(self) -> object:
        """What determines its maps, apart from the content of its files."""

    def read_nside(self) -> int:
        """Return the resolution of its files."""

    def require_correct_ordering(self) -> None:
        """Raise InputError if its files' pixel ordering is not the declared one."""

    def read(self, kinds: Sequence[str], nside: int) -> dict[str, np.ndarray]:
        """Read the maps of each kind, degraded to `nside`, shape (source bins, pixels)."""


@dataclass(frozen=True)
class MapSky:
    """A `StoredSky` whose files hold its convergence, and perhaps its alignments.

    Attributes:
        maps: For each kind of map, the file of each source bin.
        labels: Its values of the suite's own nuisances.
        checks_ordering: Whether each file's ordering is checked as it is read, as a user's own are.
    """

    maps: Mapping[str, Sequence[HealpixFile]]
    labels: Mapping[str, float]
    checks_ordering: bool = False

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys(file.path for files in self.maps.values() for file in files))

    @property
    def key(self) -> object:
        return [(file.name, file.ordering) for files in self.maps.values() for file in files]

    def read_nside(self) -> int:
        return self.maps[LENSING][0].read_nside()

    def require_correct_ordering(self) -> None:
        self.maps[LENSING][0].require_correct_ordering()

    def read(self, kinds: Sequence[str], nside: int) -> dict[str, np.ndarray]:
        if self.checks_ordering:
            for kind in kinds:
                for file in self.maps[kind]:
                    file.require_correct_ordering()
        stored = self.read_nside()
        return {k: np.array([read_full_sky(f, nside, stored) for f in self.maps[k]]) for k in kinds}


def get_stamp(sky: StoredSky) -> tuple[object, object]:
    """Return values that change whenever the maps of this sky do."""
    return list(map(read_file_stamp, sky.files)), sky.key


def read_full_sky(file: HealpixFile, nside: int, stored_nside: int) -> np.ndarray:
    """Read a map at `nside`. It must be finite everywhere, and be stored at `stored_nside`."""
    if (actual_nside := file.read_nside()) != stored_nside:
        raise InputError(
            f"{file} has nside {actual_nside}, and others {stored_nside}; give maps of one nside"
        )
    values = file.read(nside)
    if not np.isfinite(values).all():
        raise InputError(f"{file} has unseen or NaN pixels; give maps of the whole sky")
    return values


class _PatchSampler:
    """Samples HEALPix skies of one nside at the pixels of some patches."""

    def __init__(self, patches: Sequence[Patch], nside: int):
        angles, rotations = zip(*(patch.compute_sampling() for patch in patches), strict=True)
        self._angles, self._rotations = np.concatenate(angles), np.concatenate(rotations)
        self._shapes = [patch.shape for patch in patches]
        self._starts = np.cumsum([0, *map(len, rotations)])
        self._nearest = get_healpix_base(nside).ang2pix(self._angles)
        self._harmonics = harmonics = Harmonics(nside)
        # A flat pixel holds the mean over its area, which smooths more than a finer HEALPix pixel.
        extra_area = max(patches[0].pixel_arcmin ** 2 - compute_pixel_arcmin(nside) ** 2, 0)
        ell = np.arange(harmonics.lmax + 1)
        window = np.exp(-extra_area * (ell * RADIANS_PER_ARCMIN) ** 2 / 24)
        self._gain = harmonics.expand_to_coefficients(window * compute_shear_factor(harmonics.lmax))

    def cut(self, maps: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the convergence, and the shear of each kind of map, as (source bins, all pixels).

        The shear is computed on the sphere, and rotated to each patch's axes. The convergence is
        that of the nearest HEALPix pixel.
        """
        lensing = maps[LENSING]
        kappa = lensing[:, self._nearest] - lensing.mean(axis=1, keepdims=True)
        shears = {
            kind: np.array([self._compute_shear(one) for one in bins])
            for kind, bins in maps.items()
        }
        return kappa, shears

    def get_patch(self, values: np.ndarray, index: int) -> np.ndarray:
        """Return one patch of an array from `cut`, shape (source bins, ny, nx)."""
        own = values[:, self._starts[index] : self._starts[index + 1]]
        return own.reshape(-1, *self._shapes[index])

    def _compute_shear(self, kappa: np.ndarray) -> np.ndarray:
        modes = self._harmonics.analyse_scalar(kappa - kappa.mean()) * self._gain
        return self._harmonics.evaluate_shear(modes, self._angles) * self._rotations


@dataclass(frozen=True, eq=False)
class FullSkySuite(Suite):
    """A `Suite` in which each realisation is one copy of the survey's footprint on one sky.

    A node's seeds go through its skies for the first copy, then for the second, and so on.

    Attributes:
        skies: The skies of each node.
        placements: For each copy of the footprint, the patch of each tile.
        nside: The resolution at which the skies are transformed.
        kinds: The kinds of map that are read. Every kind but the first adds a systematic effect.
        sources: The redshifts of the source bins, where those are known.
        shares_runs: Whether all skies of a node were built from the same N-body runs.
        recorded_shifts: The labels that give the redshift shifts which the maps already hold. They
            take their prior from the settings, so they are not among the `nuisance_ranges`.
        shift_response: The matrix that gives the `REDSHIFT_SHIFT` maps from the convergence of all
            source bins, if the skies have no such maps.
    """

    description: str = field()
    design: Design = field()
    skies: Mapping[Point, Sequence[StoredSky]]
    placements: Sequence[Sequence[Patch]]
    nside: int
    kinds: tuple[str, ...] = (LENSING,)
    own_effects: tuple[str, ...] = ()
    sources: Sources | None = None
    seeds: SeedPattern = field(default_factory=SeedPattern)
    shares_runs: bool = False
    recorded_shifts: tuple[str, ...] = ()
    shift_response: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    default_priors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    _spectra: dict[SourceBins, Spectrum] = field(default_factory=dict, init=False)
    _keys: dict[tuple[Point, int], str] = field(default_factory=dict, init=False)

    reads_full_skies = True

    def sky(
        self,
        realisation: Realisation,
        survey: Tiles,
        systematics: Sequence[Systematic],
        rng: np.random.Generator,
    ) -> Sky:
        """Cut one tile, and add to its shear a multiple of each systematic effect's own map."""
        node, index, copy = self._locate(realisation)
        kappa, shears = _cut_sky(self, node, index)
        sampler = _get_sampler(self)
        patch = copy * survey.count + realisation.tile
        gamma = sampler.get_patch(shears[LENSING], patch).copy()
        for kind in self.kinds[1:]:
            amplitudes = self._compute_amplitudes(kind, realisation.values)
            factors = amplitudes[:, None, None].astype(np.float32)
            gamma += factors * sampler.get_patch(shears[kind], patch)
        return Sky(sampler.get_patch(kappa, patch), gamma)

    def get_survey_count(self, node: Point, requested_count: int) -> int:
        return min(requested_count, len(self.skies[node]) * len(self.placements))

    @cached_property
    def nuisance_ranges(self) -> dict[str, tuple[float, float]]:
        labels = [sky.labels for skies in self.skies.values() for sky in skies]
        return compute_label_ranges(labels, self.recorded_shifts)

    def list_systematics(self, survey: Tiles) -> list[Systematic]:
        has_baryons = self.nuisance_ranges or "baryons" in self.skies[self.reference][0].labels
        others = select_file_systematics(None if has_baryons else self.sources, survey.pixel_arcmin)
        return [*(SYSTEMATICS[kind] for kind in self.kinds[1:]), *others]

    def require_supported_priors(
        self, fixed: Collection[str], flat_ranges: Mapping[str, tuple[float, float]]
    ) -> None:
        for name in self.recorded_shifts:
            if name in fixed:
                raise InputError(
                    "the suite's maps differ in redshift_shift, so it cannot be fixed; give "
                    "nuisances.redshift_shift a narrow Gaussian"
                )
            shifts = (abs(sky.labels[name]) for skies in self.skies.values() for sky in skies)
            limit = _MAX_SHIFT_EXTRAPOLATION * max(shifts)
            low, high = flat_ranges.get(name, (0, 0))
            if max(-low, high) > limit:
                raise InputError(
                    f"the prior on {name} is [{low:g}, {high:g}], far beyond the suite's shifts; "
                    f"keep it within {limit:.2g} of 0, or give a Gaussian"
                )

    def get_nuisance_values(self, realisation: Realisation) -> dict[str, float]:
        node, index, _ = self._locate(realisation)
        labels = self.skies[node][index].labels
        return {name: labels[name] for name in (*self.nuisance_ranges, *self.recorded_shifts)}

    def sky_label(self, realisation: Realisation) -> tuple[int, ...]:
        """Return one label for all copies on the skies of one seed, or of one set of runs.

        If the whole suite has one seed, its disjoint copies are the only independent samples.
        """
        label = self.get_noise_label(realisation)
        if self.shares_runs:
            return label[:1]
        return label if self._has_one_seed else label[:2]

    def get_file_label(self, realisation: Realisation) -> tuple[int, ...]:
        return (self._locate(realisation)[1],)

    def get_noise_label(self, realisation: Realisation) -> tuple[int, ...]:
        node, index, copy = self._locate(realisation)
        first_node, index = self.seeds.get_seed(node, index)
        return 0 if first_node is None else self._node_hashes[first_node], index, copy

    def spectrum(self, bins: SourceBins, survey: Tiles) -> Spectrum:
        """Measure the spectrum of these source bins on the sky nearest to the fiducial point."""
        if bins not in self._spectra:
            harmonics = Harmonics(self.nside)
            kappa = merge_convergences(_read_reference_maps(self), survey.footprints(0), bins)
            ell, power, _ = harmonics.compute_band_powers(
                harmonics.analyse_scalar(kappa - kappa.mean()), _BAND_COUNT
            )
            self._spectra[bins] = Spectrum(ell, power.clip(MIN_POWER))
        return self._spectra[bins]

    def identity(self, realisation: Realisation) -> str:
        common = self._get_key(self.reference, 0), self._layout_key
        if realisation.group == "observed":
            return compute_digest(common)
        node, index, _ = self._locate(realisation)
        return compute_digest(common, self._get_key(node, index), self.get_noise_label(realisation))

    def prepare(self, realisations: Iterable[Realisation], survey: Tiles) -> None:
        require_files(path for skies in self.skies.values() for sky in skies for path in sky.files)
        self.skies[self.reference][0].require_correct_ordering()

    @cached_property
    def reference(self) -> Point:
        """The node that is nearest to the fiducial point."""
        return find_nearest(self.design.nodes, self.design.fiducial)

    @cached_property
    def _node_hashes(self) -> dict[Point, int]:
        """A hash of each node's values, so that adding nodes changes no other's noise."""
        return {node: int(compute_digest(node), 16) for node in self.skies}

    @cached_property
    def _has_one_seed(self) -> bool:
        indices = ((node, k) for node, skies in self.skies.items() for k in range(len(skies)))
        return len({self.seeds.get_seed(*index) for index in indices}) == 1

    @cached_property
    def _layout_key(self) -> str:
        redshifts = None if self.sources is None else self.sources.shares.round(9).tolist()
        response = [] if self.shift_response is None else self.shift_response.round(6).tolist()
        return compute_digest(self.nside, len(self.placements[0]), redshifts, *response)

    def _get_key(self, node: Point, index: int) -> str:
        if (node, index) not in self._keys:
            self._keys[node, index] = compute_digest(*get_stamp(self.skies[node][index]))
        return self._keys[node, index]

    def _locate(self, realisation: Realisation) -> tuple[Point, int, int]:
        """Return a realisation's node, the index of its sky, and the index of its footprint."""
        node = tuple(realisation.values[name] for name in self.design.names)
        if node not in self.skies:
            raise InputError(f"the suite has no sky at {node}; choose one of its nodes")
        copy, index = divmod(realisation.seed, len(self.skies[node]))
        if copy >= len(self.placements):
            raise InputError("that node has too few skies for this seed; choose a lower one")
        return node, index, copy

    def _compute_amplitudes(self, kind: str, values: ParameterValues) -> np.ndarray:
        """Return the coefficient of an effect's map in each source bin."""
        if kind == REDSHIFT_SHIFT:
            return RedshiftShift().get_bin_values(values, len(self._source_fractions))
        return self._source_fractions @ Alignment().amplitude(REDSHIFTS, values)

    @cached_property
    def _source_fractions(self) -> np.ndarray:
        assert self.sources is not None
        return self.sources.shares


@lru_cache(maxsize=1)
def _get_sampler(suite: FullSkySuite) -> _PatchSampler:
    return _PatchSampler([patch for patches in suite.placements for patch in patches], suite.nside)


@lru_cache(maxsize=1)
def _cut_sky(
    suite: FullSkySuite, node: Point, index: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    sky, response = suite.skies[node][index], suite.shift_response
    stored_kinds = [kind for kind in suite.kinds if response is None or kind != REDSHIFT_SHIFT]
    maps = sky.read(stored_kinds, suite.nside)
    if response is not None:
        maps[REDSHIFT_SHIFT] = response.astype(maps[LENSING].dtype) @ maps[LENSING]
    return _get_sampler(suite).cut(maps)


@lru_cache(maxsize=1)
def _read_reference_maps(suite: FullSkySuite) -> np.ndarray:
    return suite.skies[suite.reference][0].read([LENSING], suite.nside)[LENSING]


class FullSkySection(SuiteSection):
    """The section of a full-sky suite. Each sky gives up to `footprints` copies of the survey."""

    footprints: int | None = Field(default=None, ge=1)

    def build_survey(
        self,
        context: SuiteContext,
        skies: Mapping[Point, Sequence[StoredSky]],
        bin_count: int | None,
    ) -> Tiles:
        """Return the survey, whose pixel size defaults to the resolution of the skies."""
        nside = next(iter(skies.values()))[0].read_nside()
        min_arcmin = compute_pixel_arcmin(min(nside, MAX_NSIDE))
        default_arcmin = round(compute_pixel_arcmin(min(nside, _DEFAULT_NSIDE)), 4)
        context.set_pixel_size(default_arcmin, min_arcmin)
        pixel_arcmin = context.survey.pixel_arcmin
        if pixel_arcmin < 0.99 * min_arcmin:
            raise InputError(
                f"the suite's pixels are {min_arcmin:.3g}'; raise survey.pixel_arcmin to that"
            )
        if not context.observed:
            context.set_defaults("survey", side_pixels=round(_DEFAULT_TILE_ARCMIN / pixel_arcmin))
        return context.build_survey(bin_count)

    def assemble_suite(
        self,
        context: SuiteContext,
        survey: Tiles,
        description: str,
        fiducial: Mapping[str, float],
        skies: Mapping[Point, Sequence[StoredSky]],
        own_effects: tuple[str, ...],
        sources: Sources | None,
        seeds: SeedPattern,
    ) -> FullSkySuite:
        """Return the suite, without the parameters of `fiducial` that are equal at all nodes."""
        nodes = np.array(list(skies))
        is_varied = np.ptp(nodes, axis=0) > 0
        if not is_varied.any():
            raise InputError("the suite's files show only one cosmology; add those of more")
        names = tuple(np.array(list(fiducial))[is_varied].tolist())
        design = Design(names, nodes[:, is_varied], np.array(list(fiducial.values()))[is_varied])
        reduced = dict(zip(skies, map(tuple, design.nodes.tolist()), strict=True))
        first_with_seed = {
            (reduced[point], index): (reduced[first_point], first_index)
            for (point, index), (first_point, first_index) in seeds.first_with_seed.items()
        }
        sky_counts = list(map(len, skies.values()))
        default_count = max(_DEFAULT_MAX_MAPS // (survey.count * sum(sky_counts)), 1)
        placements = compute_placements(survey)[: self.footprints or default_count]
        survey_count = max(sky_counts) * len(placements)
        context.limit_counts("simulations", training=survey_count, covariance=0)
        # The coarsest HEALPix grid whose pixels are no larger than the flat ones, within rounding.
        max_arcmin = 1.02 * survey.pixel_arcmin
        return FullSkySuite(
            description=description,
            design=design,
            skies={reduced[point]: own for point, own in skies.items()},
            placements=placements,
            nside=next(2**n for n in range(1, 14) if compute_pixel_arcmin(2**n) < max_arcmin),
            kinds=(LENSING, *filter(context.is_requested, own_effects)),
            own_effects=own_effects,
            sources=sources,
            seeds=replace(seeds, first_with_seed=first_with_seed),
        )
