"""The settings that a suite reads and completes when a study builds it."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from massmap.catalogue.catalogue import MAX_SOURCE_BINS, Catalogue
from massmap.catalogue.redshift_check import QUARTILES, require_matching_redshifts
from massmap.io.redshifts import read_redshifts
from massmap.simulation.observation import read_healpix_pixel_arcmin, read_observed_tiles
from massmap.simulation.sources import REDSHIFTS, SOURCES, Sources
from massmap.simulation.suites.suite import Suite
from massmap.simulation.survey import MockTiles, ObservedTiles, Tiles
from massmap.utils.errors import InputError
from massmap.utils.sections import AbsolutePath, AsList, Section

NODE_DESIGN_KEYS = "training", "covariance", "noise_draws"
_NODE_DESIGN_DEFAULTS = {"training": 16, "covariance": 120}
_FULL_SKY_DEG2 = 41_253
_FLAT_PIXEL_RATIO = 1.5  # of a flat pixel's side to a HEALPix one's, so that none is empty

FileColumns = Annotated[list[str], Field(min_length=1, max_length=MAX_SOURCE_BINS)]
_Densities = Annotated[
    list[Annotated[float, Field(gt=0, le=1e4)]], AsList, Field(max_length=MAX_SOURCE_BINS)
]


class SourceTable(Section):
    """A redshift distribution: for each source bin, a row of nz and galaxies per arcmin^2."""

    z: list[float] = Field(min_length=2)
    nz: list[list[float]] | list[float]
    density: _Densities | None = None


class SourceFile(Section):
    """Files of redshift distributions, and the galaxies per arcmin^2 in each source bin."""

    file: AbsolutePath | list[AbsolutePath]
    table: str | list[str] | None = None
    density: _Densities | None = None


class SurveySection(Section):
    """[survey]: the mock survey."""

    tiles: int = Field(default=2, ge=1, le=2000)
    side_pixels: int = Field(default=240, ge=32, le=4096)
    pixel_arcmin: float = Field(default=1.0, ge=0.1, le=30)
    fill: float = Field(default=0.85, ge=0.05, le=1)
    sources: Literal["stage4", "des_y1"] | SourceTable | SourceFile = "stage4"
    area_deg2: float | None = Field(default=None, gt=0, le=_FULL_SKY_DEG2)


class SimulationsSection(Section):
    """[simulations]: the number of simulations.

    A live suite spreads `maps` over the prior. Any of `training`, `covariance` and `noise_draws`
    selects the node design instead, with that many surveys at each node and in the covariance set.
    """

    maps: int | None = Field(default=None, ge=64)
    training: int | None = Field(default=None, ge=1, le=10_000)
    covariance: int | None = Field(default=None, ge=0, le=100_000)
    noise_draws: int | None = Field(default=None, ge=1, le=1000)
    mocks: int = Field(default=0, ge=0, le=100_000)

    @property
    def is_at_nodes(self) -> bool:
        """Whether the node design is selected."""
        return any(getattr(self, name) is not None for name in NODE_DESIGN_KEYS)


@dataclass
class SuiteContext:
    """The study's settings that concern a suite. Its methods fill in what the suite determines.

    Attributes:
        survey, simulations, observation, seed: The settings of those names.
        is_tomographic: Whether any statistic needs separate source bins.
        is_requested: Returns whether [nuisances] gives a prior to the named effect.
        min_covariance_count: Returns the smallest usable covariance set for a parameter count.
        cache_directory: Where preprocessed inputs are stored.
        observed: The tiles of the observation, once `set_pixel_size` has read them.
    """

    survey: SurveySection
    simulations: SimulationsSection
    observation: Catalogue | None
    seed: int
    is_tomographic: bool
    is_requested: Callable[[str], bool]
    min_covariance_count: Callable[[int], int]
    cache_directory: Path
    observed: ObservedTiles | None = None

    def is_set(self, key: str) -> bool:
        """Return whether this key of [survey] has been given a value."""
        return key in self.survey.model_fields_set

    def set_defaults(self, section: Literal["survey", "simulations"], **defaults: Any) -> None:
        """Give these values to the keys of a section that are unset."""
        current = getattr(self, section)
        given = current.model_dump(exclude_unset=True, exclude_none=True)
        unset = {key: value for key, value in defaults.items() if key not in given}
        setattr(self, section, current.model_copy(update=unset))

    def limit_counts(self, section: Literal["survey", "simulations"], **available: int) -> None:
        """Set a section's unset counts to those available, and reject any that is larger."""
        self.set_defaults(section, **available)
        for key, limit in available.items():
            if (count := getattr(getattr(self, section), key)) > limit:
                raise InputError(f"{section}.{key} is {count}, but the suite has {limit}; lower it")

    def set_pixel_size(self, default_arcmin: float, min_arcmin: float = 0.0) -> None:
        """Default survey.pixel_arcmin, and read the observation, if any, at that pixel size.

        For observed HEALPix shear, the default follows its resolution, down to `min_arcmin`.
        """
        healpix_arcmin = read_healpix_pixel_arcmin(self.observation) if self.observation else 0
        if healpix_arcmin:
            default_arcmin = max(round(_FLAT_PIXEL_RATIO * healpix_arcmin, 2), min_arcmin)
        self.set_defaults("survey", pixel_arcmin=default_arcmin)
        pixel_arcmin = self.survey.pixel_arcmin
        if pixel_arcmin < healpix_arcmin:
            raise InputError(
                f"the observed maps have pixels of {healpix_arcmin:.3g}'; raise "
                "survey.pixel_arcmin above that, or leave it out"
            )
        if self.observation:
            self.observed = read_observed_tiles(
                self.observation, pixel_arcmin, self.cache_directory
            )
            self.survey = self.survey.model_copy(update={"tiles": self.observed.count})

    def build_survey(
        self, bin_count: int | None = None, shape: tuple[int, int] | None = None, **options: Any
    ) -> Tiles:
        """Return the observed tiles, or else `MockTiles` with these options.

        Args:
            bin_count: The number of source bins in the suite's maps, if that is fixed.
            shape: The (ny, nx) of a mock tile; by default both are survey.side_pixels.
        """
        if self.observed:
            if bin_count not in (None, actual := len(self.observed.footprints(0))):
                raise InputError(
                    f"the suite has {bin_count} source bins and the observation {actual}; match "
                    "them with observation.z_edges"
                )
            return self.observed
        survey = self.survey
        densities = tuple(self.build_sources(bin_count).densities.round(9).tolist())
        shape = shape or (survey.side_pixels, survey.side_pixels)
        return MockTiles(
            survey.tiles, shape, survey.pixel_arcmin, survey.fill, densities, self.seed, **options
        )

    def build_sources(self, bin_count: int | None = None) -> Sources:
        """Return the sources in the observation's bins, in `bin_count`, or as statistics need."""
        self.require_sources()
        sources = self._read_sources()
        if self.observed:
            bin_count = len(self.observed.footprints(0))
        if bin_count == 1 or not (bin_count or self.is_tomographic):
            sources = sources.merged()
        elif bin_count and bin_count != len(sources.counts):
            raise InputError(
                f"the data have {bin_count} source bins and survey.sources {len(sources.counts)}; "
                "give it a row of nz and a density for each"
            )
        if self.observed and len(bounds := self.observed.read_redshift_bounds()):
            cumulative = np.maximum.accumulate(sources.shares_within(REDSHIFTS), axis=1)
            stated = np.array([np.interp(QUARTILES, row, REDSHIFTS) for row in cumulative])
            require_matching_redshifts(stated, bounds)
        return sources

    def require_sources(self) -> None:
        """Raise InputError if there is an observation, and survey.sources is unset."""
        if self.observation and not self.is_set("sources"):
            raise InputError("an observation needs its galaxies' redshifts; give survey.sources")

    def set_design_defaults(self, suite: Suite) -> None:
        """Default the counts of the node design, for a suite that has not set them."""
        if suite.is_live:
            if self.simulations.is_at_nodes:
                self.set_defaults("simulations", **_NODE_DESIGN_DEFAULTS)
        elif self.simulations.maps:
            raise InputError("simulations.maps needs a live suite; give simulations.training")
        else:
            self.limit_counts("simulations", training=suite.seed_count, covariance=0)

    def _read_sources(self) -> Sources:
        """Read survey.sources. The densities default to the observation's relative depths."""
        given = self.survey.sources
        if isinstance(given, str):
            return SOURCES[given]()
        if isinstance(given, SourceFile):
            z, nz = read_redshifts(given.file, given.table)
        else:
            z, nz = given.z, given.nz  # type: ignore[assignment]
        if given.density:
            return Sources.tabulated(z, nz, given.density)
        row_count = len(nz) if np.ndim(nz[0]) else 1
        if self.observed is None:
            raise InputError(
                "the setting survey.sources.density is missing; give it for each of "
                f"{row_count} bins"
            )
        footprints = self.observed.footprints(0)
        if row_count != len(footprints):
            raise InputError(
                f"n(z) has {row_count} source bins and the catalogue has {len(footprints)}; split "
                "it with observation.z_edges, or merge them by giving each one's "
                "survey.sources.density"
            )
        depths = np.array([footprint.precision.sum(dtype=float) for footprint in footprints])
        return Sources.tabulated(z, nz, (depths / depths.sum()).round(4))


class SuiteSection(Section):
    """The section of a study file that selects a suite of files."""

    @abstractmethod
    def build_suite(self, context: SuiteContext) -> tuple[Suite, Tiles]:
        """Return the suite and the survey that observes it, and complete the context's settings."""
