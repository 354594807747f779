"""Intrinsic alignments, in the nonlinear alignment (NLA) model."""

from types import MappingProxyType

import numpy as np

from massmap.simulation.cosmology import Cosmology, compute_growth_factor
from massmap.simulation.systematics.systematic import ParameterValues, Systematic

_NORMALISATION = 0.0138768  # C_1 times the critical density
_PIVOT_REDSHIFT = 0.62


class Alignment(Systematic):
    """Galaxies align with the local tidal field.

    They add F(z) delta to the convergence that generates the shear, with
    F = -A 0.0138768 Omega_m / D(z) ((1 + z) / 1.62)^eta. A is `alignment`, and eta is
    `alignment_slope`, which is 0 by default.
    """

    name = "alignment"
    needs_light_cone = True
    default_priors = MappingProxyType({"alignment": (-3, 3), "alignment_slope": (-2, 2)})
    fiducial_values = MappingProxyType({"alignment": 1.0, "alignment_slope": 0.0})

    def parameters(self, source_bins: int) -> list[str]:
        return ["alignment", "alignment_slope"]

    def amplitude(self, z: np.ndarray, values: ParameterValues) -> np.ndarray:
        """Return the alignment amplitude A ((1 + z) / 1.62)^eta at each redshift."""
        evolution = ((1 + z) / (1 + _PIVOT_REDSHIFT)) ** values.get("alignment_slope", 0.0)
        return values.get("alignment", 0.0) * evolution

    def tidal_response(
        self, z: np.ndarray, cosmology: Cosmology, values: ParameterValues
    ) -> np.ndarray:
        strength = self.amplitude(z, values) * _NORMALISATION * cosmology.omega_m
        return -strength / compute_growth_factor(cosmology, z)
