"""The interface between the forward model and a systematic effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from massmap.simulation.cosmology import Cosmology
from massmap.simulation.light_cone.halos import Halos
from massmap.simulation.realisation import Sky
from massmap.simulation.sources import Sources

ParameterValues = Mapping[str, float]


@dataclass(frozen=True)
class Systematic:
    """An effect that modifies what a survey measures. It overrides the steps at which it acts.

    Each step is given the values of all parameters by name. A forward model skips an effect
    when none of its parameters has a value. Only light cones take the steps before `on_sky`.

    Attributes:
        name: Its name in a study file.
        limits: The range in which each of its parameters is valid, if it is bounded. An
            effect with a parameter for each source bin has one range, under its own name.
        default_priors: The entries of [nuisances] that the `cautious` set gives it. Every other set
            starts from them.
        fiducial_values: The values that a forecast uses instead of the midpoints of flat priors.
        needs_light_cone: Whether it acts before the convergence is computed, so not on files.
    """

    name: ClassVar[str]
    needs_light_cone: ClassVar[bool] = False
    limits: ClassVar[Mapping[str, tuple[float, float]]] = {}
    default_priors: ClassVar[Mapping[str, object]] = {}
    fiducial_values: ClassVar[Mapping[str, float]] = {}

    def parameters(self, source_bins: int) -> list[str]:
        """Return the names of its parameters, in a survey with this many source bins."""
        return []

    def acts(self, values: ParameterValues, source_bins: int) -> bool:
        """Return whether the effect applies: it has no parameters, or one is in `values`."""
        names = self.parameters(source_bins)
        return not names or any(name in values for name in names)

    @property
    def identity(self) -> str:
        """The cache key of its action, apart from its parameter values."""
        return self.name

    def on_sources(self, sources: Sources, values: ParameterValues) -> Sources:
        """Return the galaxies' true redshifts, given those that the analysis assumes."""
        return sources

    def on_halos(self, halos: Halos, z: float, values: ParameterValues) -> Halos:
        """Return a shell's halos with other radii or concentrations, at fixed diffuse matter."""
        return halos

    def power_ratio(
        self, k: np.ndarray, z: np.ndarray, values: ParameterValues
    ) -> np.ndarray | float:
        """Return its factor on the matter P(k), with k in h/Mpc and z broadcast to it."""
        return 1.0

    def tidal_response(
        self, z: np.ndarray, cosmology: Cosmology, values: ParameterValues
    ) -> np.ndarray | float:
        """Return F(z), such that galaxies at z are aligned as if by a convergence of F delta."""
        return 0.0

    def source_bias(self, z: float, values: ParameterValues) -> float:
        """Return its contribution to the bias b, where sources at z have density 1 + b delta."""
        return 0.0

    def on_sky(self, sky: Sky, values: ParameterValues) -> Sky:
        """Return the fields that the galaxies' shapes measure, before noise is added."""
        return sky


class PerBinSystematic(Systematic):
    """A `Systematic` with one parameter for each source bin, named NAME_1, NAME_2 and so on."""

    def parameters(self, source_bins: int) -> list[str]:
        return [f"{self.name}_{bin_number}" for bin_number in range(1, source_bins + 1)]

    def get_bin_values(self, values: ParameterValues, source_bins: int) -> np.ndarray:
        """Return the value of its parameter in each source bin."""
        return np.array([values.get(name, 0.0) for name in self.parameters(source_bins)])
