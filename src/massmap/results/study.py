"""The results of a study."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from massmap.inference.goodness import Goodness
from massmap.results.constraint import Constraint
from massmap.utils.display import RENDERERS
from massmap.utils.record import Record, restrict_repr

FORMAT = 4
BUILT_IN_DESCRIPTION = "built-in halo light cones"  # `SurveySummary.suite` of that suite


@dataclass(frozen=True, eq=False)
class Parameters(Record):
    """The parameters of a study, with S_8 last where it is derived.

    Attributes:
        names: The name of each parameter.
        fiducial: The value of each parameter at which the forecast is made.
        nodes: (nodes, parameters), the values at each simulated cosmology. A nuisance parameter has
            its mean over that cosmology's simulations.
    """

    names: list[str]
    fiducial: list[float]
    nodes: list[list[float]]


@dataclass(frozen=True, eq=False)
class PriorSummary(Record):
    """The prior of a study, and the constraints that it gives without any data.

    Attributes:
        fom: The prior's figure of merit for each set of parameters, such as "Omega_m,sigma_8".
        mean: The prior mean of each parameter.
        std: The prior standard deviation of each parameter.
        box: The lower and the upper bound of each parameter.
        s8_range: The lower and the upper bound on S_8, or None if the prior is not cut in S_8.
        gaussian: The mean and the sigma of each parameter whose prior is Gaussian.
        nuisances: The names of the parameters that are only marginalised over.
        correlations: For each parameter whose Gaussian prior is correlated with others, its
            correlation coefficient with each of them. None if all priors are independent.
    """

    fom: dict[str, float]
    mean: dict[str, float]
    std: dict[str, float]
    box: dict[str, list[float]]
    s8_range: list[float] | None
    gaussian: dict[str, list[float]]
    nuisances: list[str]
    correlations: dict[str, dict[str, float]] | None = None


@dataclass(frozen=True, eq=False)
class Counts(Record):
    """The numbers of simulations in a study.

    Attributes:
        training: The average number of simulated surveys at each simulated cosmology.
        cones: The number of independent light cones for each tile in a separate covariance set. It
            is 0 if there is no such set.
        draws: The number of noise realisations of each light cone in the covariance set.
        maps: The total number of training maps.
        skies: The number of independent realisations among the training maps.
    """

    training: int
    cones: int
    draws: int
    maps: int | None = None
    skies: int | None = None


@dataclass(frozen=True, eq=False)
class SurveySummary(Record):
    """The origin of the simulations and the size of the survey.

    Attributes:
        suite: A description of the suite of simulations.
        tiles: The number of simulated tiles, or None if the study made no maps.
        area_deg2: The survey's area in square degrees, or None if the study made no maps.
        pixel_arcmin: The side of a map's pixel in arcminutes, or None if the study made no maps.
    """

    suite: str
    tiles: int | None = None
    area_deg2: float | None = None
    pixel_arcmin: float | None = None


@dataclass(frozen=True, eq=False)
class MapAccuracy(Record):
    """How closely one method's maps follow the true convergence.

    Attributes:
        method_label: The mapping method's name as the report prints it.
        shear_smoothing_arcmin: The smoothing of the shear before the reconstruction, in arcminutes.
        rmse: The root-mean-square error of the convergence, after the best Gaussian smoothing.
        kernel_arcmin: The width in arcminutes of the best Gaussian kernel, averaged over the maps.
    """

    method_label: str
    shear_smoothing_arcmin: float
    rmse: float
    kernel_arcmin: float


@dataclass(frozen=True, eq=False)
class ExampleMap(Record):
    """One method's reconstruction of the example tile.

    Attributes:
        method_label: The mapping method's name as the report prints it.
        denoised: Whether the method suppresses noise. If not, the report smooths its map for
            display.
        kappa: (ny, nx), the reconstructed convergence.
    """

    method_label: str
    denoised: bool
    kappa: np.ndarray


@dataclass(frozen=True, eq=False)
class Example(Record):
    """One tile that was simulated at the fiducial point, and its reconstructions.

    Attributes:
        truth: (ny, nx), the true convergence.
        mask: (ny, nx), True for each observed pixel.
        maps: The reconstruction by each mapping method.
    """

    truth: np.ndarray
    mask: np.ndarray
    maps: list[ExampleMap]


@dataclass(frozen=True, eq=False)
class Observation(Record):
    """The checks on an observed catalogue.

    Attributes:
        notes: Remarks on what was read from the catalogue.
        b_modes: The chi-squared test of the observed Kaiser-Squires B mode against simulated ones.
    """

    notes: list[str]
    b_modes: Goodness


@dataclass(frozen=True, eq=False)
class Effects(Record):
    """The systematic effects of a study's forward model.

    Attributes:
        modelled: For each modelled effect, the names of its parameters that are marginalised over.
        fixed: The value of each parameter that is not free, cosmological ones included.
        left_out: For each effect that is not modelled, the reason why.
    """

    modelled: dict[str, list[str]]
    fixed: dict[str, float]
    left_out: dict[str, str]


@dataclass(frozen=True, eq=False)
class Results(Record):
    """The results of a study. A notebook shows them as the top of their report.

    Every field here and below is read-only, and is both an attribute and a key:
    `results.constraints[0].fom` is `results["constraints"][0]["fom"]`.

    Attributes:
        constraints: A `Constraint` for each pipeline, which is one mapping method with one
            statistic.
        headline: The names of the parameters whose figure of merit ranks the pipelines.
        parameters: The parameters' names, fiducial values and simulated values.
        prior: The prior, and the constraints that it gives without data.
        counts: The numbers of simulations.
        survey: The origin of the simulations and the size of the survey.
        settings: The settings with which the study ran.
        versions: The versions of massmap, Python and the main libraries that made the results.
        format: The version number of the layout of the results.
        accuracy: The error of each method's maps, or None if it was not measured.
        example: The true and the reconstructed maps of one tile, or None if there are none.
        observation: The checks on the observed catalogue, or None if the study has no catalogue.
        effects: The systematic effects that were modelled and left out, or None if none are
            recorded.
        is_blind: Whether the report, the stored files and `repr` hide an observation's central
            values. Attributes such as `observed.posterior.mean` hold the true values even so.
        notes: Sentences that say where the study departed from its settings.
    """

    constraints: list[Constraint]
    headline: list[str]
    parameters: Parameters
    prior: PriorSummary
    counts: Counts
    survey: SurveySummary
    settings: dict[str, Any]
    versions: dict[str, str]
    format: int = FORMAT
    accuracy: list[MapAccuracy] | None = None
    example: Example | None = None
    observation: Observation | None = None
    effects: Effects | None = None
    is_blind: bool = False
    notes: list[str] | None = None

    def __post_init__(self) -> None:
        if not self.is_blind:
            return
        # These are allowlists, so a new field is hidden by default.
        restrict_repr(self, "is_blind", "headline", "constraints", "counts", "survey")
        for constraint in self.constraints:
            restrict_repr(constraint, "method", "statistic", "fom", "interval", "observed")
            for subset in (*(constraint.by_scale or []), *(constraint.by_source_bin or [])):
                restrict_repr(subset, "label", "bins", "fom", "std", "biases", "converged")
            if constraint.observed:
                restrict_repr(constraint.observed, "posterior", "goodness")
                restrict_repr(
                    constraint.observed.posterior, "fom", "std", "prior_only", "converged"
                )

    def _repr_html_(self) -> str:
        return RENDERERS["html"](self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"massmap results, with the fields {', '.join(self)}")
