"""Effects of measuring shear from galaxies: calibration, reduced shear, clustering and pixels."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from massmap.core.spectrum import RADIANS_PER_ARCMIN
from massmap.simulation.realisation import Sky
from massmap.simulation.sources import Sources
from massmap.simulation.systematics.systematic import ParameterValues, PerBinSystematic, Systematic
from massmap.utils.errors import InputError


class ShearBias(PerBinSystematic):
    """The measured shear is 1 + m times the true one, with m = `shear_bias_1` and so on."""

    name = "shear_bias"
    limits = MappingProxyType({name: (-0.9, 0.9)})
    default_priors = MappingProxyType({name: {"mean": 0, "sigma": 0.02}})

    def on_sky(self, sky: Sky, values: ParameterValues) -> Sky:
        factors = 1 + self.get_bin_values(values, len(sky.gamma)).astype(np.float32)
        return replace(sky, gamma=sky.gamma * factors[:, None, None])


class RedshiftShift(PerBinSystematic):
    """The true distribution is n(z - dz), with dz = `redshift_shift_1` and so on."""

    name = "redshift_shift"
    limits = MappingProxyType({name: (-1.0, 1.0)})
    default_priors = MappingProxyType({name: {"mean": 0, "sigma": 0.03}})
    needs_light_cone = True

    @property
    def identity(self) -> str:
        return f"{self.name}, renormalised at z > 0"

    def on_sources(self, sources: Sources, values: ParameterValues) -> Sources:
        return sources.shifted(self.get_bin_values(values, len(sources.counts)))


class ReducedShear(Systematic):
    """With `reduced_shear` = 1, shapes measure g = gamma / (1 - kappa), or 1 / g* where |g| > 1."""

    name = "reduced_shear"
    default_priors = MappingProxyType({name: 1})

    def parameters(self, source_bins: int) -> list[str]:
        return [self.name]

    def on_sky(self, sky: Sky, values: ParameterValues) -> Sky:
        switch = values.get(self.name, 0)
        if switch not in (0, 1):
            raise InputError(f"reduced_shear is a switch and must be 0 or 1, got {switch:g}")
        if not switch:
            return sky
        # Both cases are gamma (1 - kappa) over the larger of (1 - kappa)^2 and |gamma|^2.
        one_minus_kappa = 1 - sky.kappa
        denominator = np.maximum(one_minus_kappa**2, sky.gamma.real**2 + sky.gamma.imag**2)
        return replace(sky, gamma=sky.gamma * (one_minus_kappa / denominator.clip(1e-30)))


class SourceClustering(Systematic):
    """The density of sources in each shell is 1 + b delta, with b = `source_clustering`.

    A pixel's shear is weighted toward its overdense shells, and an overdense pixel has less noise.
    """

    name = "source_clustering"
    needs_light_cone = True
    default_priors = MappingProxyType({name: (0, 1.5)})

    def parameters(self, source_bins: int) -> list[str]:
        return [self.name]

    def source_bias(self, z: float, values: ParameterValues) -> float:
        return values.get(self.name, 0.0)


@dataclass(frozen=True)
class PixelBlur(Systematic):
    """A Gaussian as wide as a HEALPix pixel, which the data had before they were put on a grid.

    Attributes:
        healpix_arcmin: The side of the HEALPix pixels.
        pixel_arcmin: The side of the flat grid's pixels.
    """

    healpix_arcmin: float
    pixel_arcmin: float

    name = "pixel_blur"

    @property
    def identity(self) -> str:
        """The key of stored results, which includes the width of the blur."""
        return f"{self.name} {self.healpix_arcmin:.4f}"

    def on_sky(self, sky: Sky, values: ParameterValues) -> Sky:
        side = self.healpix_arcmin * RADIANS_PER_ARCMIN
        # Averaging over a square gives a variance of side^2 / 12 along each axis.
        return sky.filtered(self.pixel_arcmin, lambda _, ell: np.exp(-((side * ell) ** 2) / 24))
