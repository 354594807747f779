"""Products: each is one measurement, such as peak counts, on the maps of one method."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from pydantic.alias_generators import to_snake

from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint
from massmap.core.maps import ALL, MassMap, SourceBins
from massmap.mapping.methods.method import Method
from massmap.mapping.methods.registry import METHODS
from massmap.results.constraint import NO_METHOD
from massmap.statistics.histogram import Quantiles, Rebinned
from massmap.statistics.registry import STATISTICS
from massmap.statistics.signal_modes import Mode
from massmap.statistics.signal_to_noise import compute_starlet_snr
from massmap.statistics.statistic import Block, Pilot, Statistic
from massmap.study.pipelines.user_functions import UserFunction
from massmap.study.pipelines.user_statistic import UserStatistic

_STATISTIC_NAMES = {kind: name for name, kind in STATISTICS.items()}
# The Gaussian kernels that `Accuracy` tries, besides no smoothing at all.
_MIN_KERNEL_PIXELS = 0.4
_KERNEL_COUNT = 23
# The galaxies of one map: some source bins merged, or a weighted sum of them all.
Source = SourceBins | Mode


@dataclass(frozen=True)
class Accuracy:
    """The paper's Table 1: the minimum RMSE over Gaussian kernels, and that kernel in arcminutes.

    Shear cannot measure the mean, so the error's mean within the mask is removed.
    """

    widest_pixels: float = 50

    def __call__(self, kappa: MassMap, truth: np.ndarray, footprint: Footprint) -> np.ndarray:
        kernels = 0, *np.geomspace(_MIN_KERNEL_PIXELS, self.widest_pixels, _KERNEL_COUNT).tolist()
        errors = [(smooth_gaussian(kappa.e, k) - truth)[footprint.counted].std() for k in kernels]
        return np.array([min(errors), kernels[np.argmin(errors)] * footprint.pixel_arcmin])


@dataclass(frozen=True)
class Picture:
    """The map itself, the truth and the mask, for the report's one example."""

    def __call__(self, kappa: MassMap, truth: np.ndarray, footprint: Footprint) -> np.ndarray:
        return np.array([kappa.e, truth, footprint.mask], np.float32)


@dataclass(frozen=True)
class BModes:
    """The sum of the B mode's squared S/N in each of five starlet bands."""

    def __call__(self, kappa: MassMap, truth: np.ndarray, footprint: Footprint) -> np.ndarray:
        bands = compute_starlet_snr(kappa.complex.imag, footprint, 5)[:-1, footprint.counted]
        return (bands.astype(float) ** 2).sum(axis=1)


Diagnostic = Accuracy | Picture | BModes


@dataclass(frozen=True)
class Reconstruction:
    """A method with its options, after smoothing of the shear."""

    method: str | UserFunction
    options: tuple[tuple[str, Any], ...]
    shear_smoothing_arcmin: float

    @property
    def name(self) -> str:
        """The name of the method in the settings and the results."""
        return self.method if isinstance(self.method, str) else self.method.name

    @property
    def implementation(self) -> Method:
        """The `Method` that `method` names or wraps."""
        return METHODS[self.method] if isinstance(self.method, str) else self.method.build_method()

    @property
    def label(self) -> str:
        """The name of the method in tables and figures."""
        return "Shear" if self.method == NO_METHOD else self.implementation.label


# All statistics of the shear have this one, so pipelines of any method share their products.
NO_RECONSTRUCTION = Reconstruction(NO_METHOD, (), 0.0)
KAISER_SQUIRES = Reconstruction("ks", (), 0.0)


@dataclass(frozen=True)
class Product:
    """One measurement of one reconstruction, on a map of each of these sources."""

    reconstruction: Reconstruction
    measure: Statistic | Pilot | Diagnostic
    sources: tuple[Source, ...] = (ALL,)

    @property
    def statistic(self) -> Statistic:
        """The `measure` of a product that enters a data vector."""
        assert isinstance(self.measure, Statistic)
        return self.measure

    def build_blocks(self, pixel_arcmin: float) -> list[Block]:
        """Describe each part of the product's values. Source bins are numbered from 1."""
        return self.statistic.build_blocks(pixel_arcmin, list(map(_format_source, self.sources)))

    def describe(self) -> dict[str, Any]:
        """Return every setting that determines its values, by the names of a study file."""
        reconstruction, method = self.reconstruction, self.reconstruction.method
        return {
            "method": reconstruction.name,
            "method_code": None if isinstance(method, str) else method.fingerprint,
            "method_options": dict(reconstruction.options),
            "shear_smoothing_arcmin": reconstruction.shear_smoothing_arcmin,
            "source_bins": [
                asdict(source) if isinstance(source, Mode) else [b + 1 for b in source]
                for source in self.sources
            ],
        } | _describe_measure(self.measure)


def _format_source(source: Source) -> str:
    if isinstance(source, Mode):
        return f"mode {source.number + 1}"
    return "+".join(str(b + 1) for b in source)


def _describe_measure(measure: Any) -> dict[str, Any]:
    if isinstance(measure, Rebinned):
        return _describe_measure(measure.histogram) | {"edges": measure.cuts}
    if isinstance(measure, Quantiles):
        return _describe_measure(measure.histogram) | {"quantiles": measure.bins}
    if isinstance(measure, UserStatistic):
        takes = {"takes": measure.input_kind} if measure.is_joint else {}
        code = {"statistic": measure.user.name, "statistic_code": measure.user.fingerprint}
        return code | takes | {"options": dict(measure.options)}
    # The class name of a pilot or a diagnostic enters its cache key.
    name = _STATISTIC_NAMES.get(type(measure)) or to_snake(type(measure).__name__)
    return {"statistic": name, "options": asdict(measure)}
