"""The results of one pipeline, which is one mapping method with one statistic."""

from dataclasses import dataclass

import numpy as np

from massmap.inference.bias import Shift
from massmap.inference.goodness import Goodness
from massmap.inference.table import SimulationTable
from massmap.inference.tension import ErrorModes
from massmap.results.posterior import Posterior
from massmap.statistics.statistic import Block
from massmap.utils.record import Record

# The family of the pipelines that a study lists one by one.
LISTED_FAMILY = "pipelines"
# The method of a pipeline that measures the shear itself.
NO_METHOD = "none"


@dataclass(frozen=True, eq=False)
class Names(Record):
    """The names of a pipeline's mapping method and statistic.

    Attributes:
        method: The mapping method's name in the settings.
        statistic: The statistic's name in the settings.
        method_label: The mapping method's name as the report prints it.
        statistic_label: The statistic's name as the report prints it.
    """

    method: str
    statistic: str
    method_label: str
    statistic_label: str


@dataclass(frozen=True, eq=False)
class Ratio(Record):
    """A ratio of two figures of merit, with its 95% interval.

    Attributes:
        ratio: One pipeline's figure of merit divided by that of its baseline.
        low: The lower bound of the 95% interval.
        high: The upper bound of the 95% interval.
    """

    ratio: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Gain(Record):
    """The held-out figures of merit of one pipeline, divided by those of a baseline.

    Attributes:
        over: The names of the baseline pipeline.
        converged: Whether the held-out posteriors of both pipelines have converged.
        held_out: The `Ratio` for each set of parameters, under a key such as "Omega_m,sigma_8".
    """

    over: Names
    converged: bool
    held_out: dict[str, Ratio]


@dataclass(frozen=True, eq=False)
class VectorLayout(Record):
    """The layout of a data vector.

    Attributes:
        blocks: The consecutive parts of the data vector, each of which is drawn as one curve.
        bands: The names of the starlet bands in the data vector, finest first.
        centres: The bin centres that all blocks share. Only results of format 1 have them.
        x_label: The x-axis label that all blocks share. Only results of format 1 have it.
        y_label: The y-axis label that all blocks share. Only results of format 1 have it.
    """

    blocks: list[Block]
    bands: list[str]
    centres: list[float] | None = None
    x_label: str | None = None
    y_label: str | None = None


@dataclass(frozen=True, eq=False)
class EmulatorErrors(Record):
    """The leave-one-out errors of the in-sample emulator.

    Each node (simulated cosmology) is predicted from the other nodes. If the data vector was
    compressed, the columns are the compressed summaries instead of bins.

    Attributes:
        percent: (nodes, bins), the error as a percentage of the node's mean; NaN where that is
            zero.
        sigma: (nodes, bins), the error in units of the survey's standard deviation.
    """

    percent: np.ndarray
    sigma: np.ndarray


@dataclass(frozen=True, eq=False)
class Coverage(Record):
    """How often the held-out posteriors of mock surveys contain the true parameters.

    Attributes:
        mocks: The number of mock surveys.
        inside_68: The fraction of mocks whose truth lies in the 68% credible region.
        inside_95: The fraction of mocks whose truth lies in the 95% credible region.
        levels: (mocks,), the posterior mass of the smallest region that contains each mock's truth.
        converged: Whether the posteriors of all mocks have converged.
    """

    mocks: int
    inside_68: float
    inside_95: float
    levels: np.ndarray
    converged: bool


@dataclass(frozen=True, eq=False)
class Observed(Record):
    """What one pipeline measures from an observation.

    Attributes:
        data: The observed data vector, with every bin.
        posterior: The held-out posterior of the observation.
        goodness: The test of the full data vector against the best fit.
        best_fit: The predicted data vector at the best-fitting parameters, for the bins in use.
        errors: The standard deviation of each bin in use, at the best-fitting parameters.
        error_modes: For S_8 and Omega_m, or else the headline parameters, the `ErrorModes` from
            which the expected difference from another pipeline follows.
    """

    data: np.ndarray
    posterior: Posterior
    goodness: Goodness
    best_fit: np.ndarray | None = None
    errors: np.ndarray | None = None
    error_modes: dict[str, ErrorModes] | None = None


@dataclass(frozen=True, eq=False)
class Subset(Record):
    """The held-out analysis of a part of a data vector.

    It describes the amplitude, which is S_8, or the first headline parameter in a study without
    S_8. The posterior is that of the observation if there is one, and otherwise the forecast.

    Attributes:
        label: The smallest scale that the part keeps, or the name of its source bin.
        bins: The number of data-vector bins in the part.
        fom: The figure of merit of the part's forecast, for the headline parameters.
        mean: The posterior mean of the amplitude.
        std: The posterior standard deviation of the amplitude.
        biases: How far each systematic effect would move the amplitude, in standard deviations, in
            an analysis that modelled no effect.
        converged: Whether the part's forecast, and any observed posterior, have converged.
    """

    label: str
    bins: int
    fom: float
    mean: float
    std: float
    biases: dict[str, float]
    converged: bool


@dataclass(frozen=True, eq=False)
class FewerBands(Record):
    """The forecasts from a data vector without its finer starlet bands.

    Attributes:
        bands: The names of the bands that are kept, finest first.
        posteriors: The forecast of each estimator, under the keys "held_out" and "in_sample".
    """

    bands: list[str]
    posteriors: dict[str, Posterior]


@dataclass(frozen=True, eq=False)
class SimulatedData(Record):
    """A test of the in-sample estimator, with fiducial simulations as the data.

    Attributes:
        bands: The names of the starlet bands that the test uses, finest first.
        posterior: The in-sample posterior of the mean of those simulations.
    """

    bands: list[str]
    posterior: Posterior


@dataclass(frozen=True, eq=False)
class Constraint(Names):
    """Everything that is inferred from one pipeline: one mapping method with one statistic.

    There are two estimators. "held_out" compresses each simulated map with weights learnt on other
    realisations, and ranks the pipelines. "in_sample" follows Tersenov et al. (2025). A set of
    parameters has a key such as "Omega_m,sigma_8". A node is a simulated cosmology.

    Attributes:
        method: The mapping method's name in the settings.
        statistic: The statistic's name in the settings.
        method_label: The mapping method's name as the report prints it.
        statistic_label: The statistic's name as the report prints it.
        family: The name of the group of pipelines with which this one is compared.
        fom: The forecast's figures of merit, by estimator and then by set of parameters.
        posteriors: The forecast posterior of each estimator.
        interval: The 95% bounds on the held-out figure of merit of each set of parameters.
        bootstrap: The bootstrap replicates of the held-out figure of merit of each set of
            parameters.
        gain: The gain over Kaiser-Squires (or else the first method) with the same statistic. If
            the settings list the pipelines, it is the gain over the first. The baseline has None.
        statistic_gain: The gain over the same method's first statistic. If the settings list the
            pipelines, it is the gain over the previous one. It is None where there is no such
            baseline, or where a listed pipeline's `gain` already gives it.
        layout: The meaning of each bin of the data vector.
        used: (bins,), True for each bin that the analysis uses.
        empty_bins: The number of bins that were dropped as empty.
        node_means: (nodes, bins), the mean data vector at each node; NaN if all its rows failed.
        std: The standard deviation of each bin in use. It is None in results of format 1.
        correlation: The correlation matrix of the bins in use.
        compressed: Whether the in-sample estimator compressed the bins.
        covariance_dof: The degrees of freedom of the in-sample covariance.
        emulator: The leave-one-out errors of the in-sample emulator.
        placebo_width: The fraction of its prior's width that a parameter keeps when the simulations
            do not depend on it. It should be 1, and is NaN if there are too few nodes to test it.
        checks_converged: Whether the posteriors behind the placebo and the intervals have
            converged.
        coverage: The coverage test on mock surveys, or None if the study has no mocks.
        observed: The measurement from an observation, or None if the study has no observation.
        robustness: The `Shift` that each error in `[systematics]` causes.
        bands: The names of the starlet bands in use, finest first.
        fewer_bands: The forecasts from the coarsest starlet bands, as finer ones are added.
        simulated_data: The in-sample posteriors with fiducial simulations as the data.
        prediction_error: The error that the simulations' noise leaves in the held-out model, in
            units of the survey's error. It is None in results of formats 1 and 2.
        by_scale: A `Subset` for each cut on the smallest scale. It is None in a study that only
            compares methods.
        by_source_bin: A `Subset` for each source redshift bin. It is None without an observation.
        error_budget: The part of the error of S_8 (or else of the first headline parameter) that is
            "statistical", and the part that each systematic effect causes. It describes the
            observation, or else the forecast, and is None if no effect has a free parameter.
        edges: For each parameter, the marginal likelihood at the lower and the upper bound of its
            prior, as fractions of the peak. It describes the observation, or else the forecast, and
            is None in a study that only compares methods.
        table: The simulations that were analysed. It is None in results of formats 1 and 2.
        failed_rows: The indices of the table's rows that were excluded as failed simulations.
        notes: Sentences on excluded simulations, transformed bins and any cut of the prior.
    """

    family: str
    fom: dict[str, dict[str, float]]
    posteriors: dict[str, Posterior]
    interval: dict[str, list[float]]
    bootstrap: dict[str, np.ndarray]
    gain: Gain | None
    statistic_gain: Gain | None
    layout: VectorLayout
    used: np.ndarray
    empty_bins: int
    node_means: np.ndarray
    std: np.ndarray | None
    correlation: np.ndarray
    compressed: bool
    covariance_dof: float
    emulator: EmulatorErrors
    placebo_width: float
    checks_converged: bool
    coverage: Coverage | None
    observed: Observed | None
    robustness: list[Shift]
    bands: list[str]
    fewer_bands: list[FewerBands]
    simulated_data: list[SimulatedData]
    prediction_error: float | None = None
    by_scale: list[Subset] | None = None
    by_source_bin: list[Subset] | None = None
    error_budget: dict[str, float] | None = None
    edges: dict[str, list[float]] | None = None
    table: SimulationTable | None = None
    failed_rows: list[int] | None = None
    notes: list[str] | None = None


def get_main_posterior(constraint: Constraint) -> Posterior:
    """Return the observation's held-out posterior, or the forecast if there is no observation."""
    observed = constraint.observed
    return observed.posterior if observed else constraint.posteriors["held_out"]
