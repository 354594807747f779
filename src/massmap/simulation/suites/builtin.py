"""The built-in light cones as a suite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from massmap.core.maps import SourceBins
from massmap.core.spectrum import Spectrum
from massmap.simulation.cosmology import Cosmology
from massmap.simulation.design import COSMO_SLICS
from massmap.simulation.light_cone.cone import LightCone, limber_spectrum, require_supported_size
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.sources import Sources
from massmap.simulation.suites.context import SuiteContext
from massmap.simulation.suites.suite import Suite
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.registry import SYSTEMATICS
from massmap.simulation.systematics.systematic import Systematic
from massmap.utils.hashing import compute_digest

# The light cones give finite fields throughout these ranges.
VALID_RANGES = {
    "Omega_m": (0.08, 0.7),
    "sigma_8": (0.25, 1.6),
    "h": (0.4, 1.0),
    "w0": (-2.0, -0.34),
}
# The nodes' range of S_8 would truncate the posterior of a small real survey.
_OBSERVATION_PRIOR = {"Omega_m": (0.1, 0.6), "sigma_8": (0.25, 1.6), "S_8": (0.3, 1.25)}

_get_light_cone = lru_cache(maxsize=1)(LightCone)
_get_spectrum = lru_cache(maxsize=16)(limber_spectrum)


@dataclass(frozen=True)
class LightConeSuite(Suite):
    """The built-in light cones, at any Omega_m, sigma_8, h and w0. Tiles are independent.

    Attributes:
        sources: The redshifts of each source bin.
    """

    sources: Sources

    description = "built-in halo light cones"
    design = COSMO_SLICS
    is_live = True
    valid_ranges = VALID_RANGES
    observation_prior = _OBSERVATION_PRIOR

    def sky(
        self,
        realisation: Realisation,
        survey: Tiles,
        systematics: Sequence[Systematic],
        rng: np.random.Generator,
    ) -> Sky:
        values = realisation.values
        cosmology = Cosmology.from_parameters({name: values[name] for name in self.design.names})
        cone = _get_light_cone(cosmology, self.sources, survey.largest_shape, survey.pixel_arcmin)
        sky = cone.sky(rng, systematics, values)
        return sky.cropped(survey.footprints(realisation.tile)[0].shape)

    def list_systematics(self, survey: Tiles) -> list[Systematic]:
        return list(SYSTEMATICS.values())

    def spectrum(self, bins: SourceBins, survey: Tiles) -> Spectrum:
        cosmology = Cosmology.from_parameters(self.design.fiducial_values)
        return _get_spectrum(cosmology, self.sources.merged(bins))

    def identity(self, realisation: Realisation) -> str:
        return self._sources_key

    def prepare(self, realisations: Iterable[Realisation], survey: Tiles) -> None:
        require_supported_size(survey.largest_shape, survey.pixel_arcmin)

    @property
    def source_bin_count(self) -> int:  # type: ignore[override]
        """The number of source bins."""
        return len(self.sources.counts)

    @cached_property
    def _sources_key(self) -> str:
        # Rounded, so that round-off differences between machines do not change the key.
        return compute_digest(
            "light cone", [[round(n, 9) for n in row] for row in self.sources.counts]
        )


def build_light_cone_suite(context: SuiteContext) -> tuple[LightConeSuite, Tiles]:
    """Return the default suite, and the survey that observes it."""
    context.require_sources()
    context.set_pixel_size(context.survey.pixel_arcmin)
    suite = LightConeSuite(context.build_sources())
    context.set_design_defaults(suite)
    return suite, context.build_survey()
