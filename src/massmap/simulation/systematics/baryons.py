"""The effects of baryons on the matter power spectrum and on halo profiles."""

from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType

import numpy as np

from massmap.simulation.cosmology import Cosmology
from massmap.simulation.design import COSMO_SLICS
from massmap.simulation.light_cone.halos import Halos
from massmap.simulation.light_cone.shells import compute_power_ratio
from massmap.simulation.light_cone.slices import ELL, Slice, build_slices
from massmap.simulation.realisation import Sky
from massmap.simulation.sources import Sources
from massmap.simulation.systematics.systematic import ParameterValues, Systematic
from massmap.utils.errors import InputError
from massmap.utils.hashing import compute_digest

_DEFAULT_SCALE = 0.5
_STELLAR_WAVENUMBER = 55  # h/Mpc
_LOG_MASS_RANGE = 10, 17  # log10 M_c; the power is positive and finite well beyond these


class Baryons(Systematic):
    """Feedback expels gas from halos, and stars form at their centres (Schneider and Teyssier).

    `baryons` is log10 M_c, of the mass in Msun/h below which halos have lost most of their gas. It
    sets the depth of the suppression, which vanishes at 12.1. `baryon_scale` is eta_b, which sets
    the ejection radius of the gas, and so the suppressed scales. It is 0.5 by default.
    """

    name = "baryons"
    needs_light_cone = True
    limits = MappingProxyType({"baryons": _LOG_MASS_RANGE, "baryon_scale": (0.01, 2)})
    default_priors = MappingProxyType({"baryons": (12, 15), "baryon_scale": (0.1, 0.5)})

    def parameters(self, source_bins: int) -> list[str]:
        return ["baryons", "baryon_scale"]

    def power_ratio(
        self, k: np.ndarray, z: np.ndarray, values: ParameterValues
    ) -> np.ndarray | float:
        if "baryons" not in values:
            return 1.0
        log_mass = values["baryons"]
        scale = values.get("baryon_scale", _DEFAULT_SCALE)
        min_log_mass, max_log_mass = _LOG_MASS_RANGE
        if not (min_log_mass <= log_mass <= max_log_mass and scale > 0):
            raise InputError(
                f"baryons (log10 M_c) must be from {min_log_mass} to {max_log_mass} and "
                f"baryon_scale above 0, got {log_mass:g} and {scale:g}"
            )
        depth = (0.105 * log_mass - 1.27) / (1 + (z / 2.3) ** 2.5)
        gas_wavenumber = 0.7 * (1 - depth) ** 4 * scale**-1.6
        gas = depth / (1 + (k / gas_wavenumber) ** 3) + 1 - depth
        return gas * (1 + (k / _STELLAR_WAVENUMBER) ** 2)


class HaloConcentration(Systematic):
    """Every halo's concentration is multiplied by 1 + `halo_concentration`, at the same mass.

    Feedback lowers it, and cooling raises it (Mead et al. 2015). It changes the height of peaks far
    more than it changes the matter between them.
    """

    name = "halo_concentration"
    needs_light_cone = True
    limits = MappingProxyType({name: (-0.8, 2)})
    default_priors = MappingProxyType({name: (-0.5, 0.3)})

    def parameters(self, source_bins: int) -> list[str]:
        return [self.name]

    def on_halos(self, halos: Halos, z: float, values: ParameterValues) -> Halos:
        factor = 1 + values.get(self.name, 0.0)
        return replace(halos, concentration=factor * halos.concentration)


@dataclass(frozen=True)
class ProjectedBaryons(Systematic):
    """`Baryons` as one filter of each source bin's maps, which must have no gaps.

    The filter is the square root of the ratio of that bin's Limber spectra. The ratio depends only
    weakly on the cosmology, so it is computed in the built-in fiducial one.

    Attributes:
        sources: The redshifts of the maps' sources.
        pixel_arcmin: The side of their pixels.
    """

    sources: Sources
    pixel_arcmin: float

    name = Baryons.name

    def parameters(self, source_bins: int) -> list[str]:
        return Baryons().parameters(source_bins)

    @cached_property
    def identity(self) -> str:
        """The key of stored results, which includes the sources' redshifts."""
        return compute_digest(self.name, self.sources.shares.round(9).tolist())

    def on_sky(self, sky: Sky, values: ParameterValues) -> Sky:
        if "baryons" not in values:
            return sky
        if len(sky.kappa) != len(self.sources.counts):
            raise InputError(
                f"the maps have {len(sky.kappa)} source bins and n(z) has "
                f"{len(self.sources.counts)}; give one n(z) for each bin of the maps"
            )
        gains = np.sqrt(self._compute_spectrum_ratios(values))
        return sky.filtered(self.pixel_arcmin, lambda b, ell: np.interp(ell, ELL, gains[b]))

    def _compute_spectrum_ratios(self, values: ParameterValues) -> np.ndarray:
        """Return C_ell with baryons over C_ell without: (source bins, `ELL`)."""
        spectra = np.array([np.outer(slice_.weights**2, slice_.power) for slice_ in self._slices])
        ratios = np.array([compute_power_ratio(s, [Baryons()], values) for s in self._slices])
        return (spectra * ratios[:, None]).sum(axis=0) / spectra.sum(axis=0)

    @cached_property
    def _slices(self) -> list[Slice]:
        return build_slices(Cosmology.from_parameters(COSMO_SLICS.fiducial_values), self.sources)
