"""The inputs of the analysis of one pipeline, and their screening."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from massmap.inference.importance import sample
from massmap.inference.likelihood import PointFunction
from massmap.inference.prior import Prior
from massmap.inference.samples import Samples
from massmap.inference.screening import drop_rows, format_rows, screen_simulations
from massmap.inference.table import SimulationTable
from massmap.inference.training_set import TrainingSet, label_nodes
from massmap.inference.transform import Transform
from massmap.results.constraint import Names
from massmap.results.posterior import Posterior
from massmap.statistics.statistic import Layout
from massmap.study.analysis.posteriors import summarise_posterior
from massmap.study.config.sections import InferenceSection
from massmap.utils.hashing import compute_digest, hash_array, hash_source

# Effective sample sizes that fix a figure of merit to about 0.2% and 1%.
PRECISE_ESS, _DEFAULT_ESS = 8000, 2000


@dataclass(frozen=True, eq=False)
class AnalysisInputs:
    """One pipeline's simulations and data, and the settings of their analysis.

    Attributes:
        names: The names of the pipeline's method and statistic.
        family: The name of the group of pipelines with which it is compared.
        table: The simulated data vectors, with every bin.
        layout: The meaning of each bin.
        in_use: True for the bins that the analysis may use.
        prior: The prior on the parameters.
        inference: The `[inference]` section of the settings.
        seed: The seed of the bootstrap and of the placebo test.
        observed: The data vector of an observation.
        at_fiducial: (surveys, bins), simulated at the fiducial point and absent from the table.
        mocks: (mocks, parameters) draws from the prior, and (mocks, bins) surveys at them.
        differences: For each (key, offset) of [systematics], its effect on (surveys, bins).
        effects: For each systematic effect that is modelled, the names of its free parameters.
    """

    names: Names
    family: str
    table: SimulationTable
    layout: Layout
    in_use: np.ndarray
    prior: Prior
    inference: InferenceSection
    seed: int
    observed: np.ndarray | None = None
    at_fiducial: np.ndarray | None = None
    mocks: tuple[np.ndarray, np.ndarray] | None = None
    differences: dict[tuple[str, float], np.ndarray] = field(default_factory=dict)
    effects: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_comparison(self) -> bool:
        """Whether it only compares methods, and is neither a measurement nor a forecast."""
        is_plain = self.table.area_factor == 1 and not self.inference.smallest_scale_arcmin
        return is_plain and self.observed is None and not self.effects

    def draw_samples(self, likelihood: PointFunction, effective_size: int) -> Samples:
        """Sample a likelihood under the prior."""
        steps = self.inference.max_steps
        return sample(likelihood, self.prior, effective_size=effective_size, max_steps=steps)

    def sample_posterior(
        self, likelihood: PointFunction, effective_size: int = _DEFAULT_ESS
    ) -> Posterior:
        """Sample a likelihood under the prior, and summarise the samples."""
        return summarise_posterior(self.draw_samples(likelihood, effective_size), self.prior)

    def compute_key(self) -> str:
        """Return a digest of all inputs and of the source code."""
        return compute_digest(hash_source(), _digest_arrays(self))


def _digest_arrays(value: Any) -> Any:
    """Replace each array in `value` by its digest, since its repr would be truncated."""
    if isinstance(value, np.ndarray):
        return hash_array(value)
    if is_dataclass(value):
        return [_digest_arrays(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, dict):
        return [_digest_arrays(item) for item in value.items()]
    if isinstance(value, tuple):
        return [_digest_arrays(item) for item in value]
    return value


def screen_inputs(inputs: AnalysisInputs) -> tuple[AnalysisInputs, np.ndarray]:
    """Return the inputs after `screen_simulations`, and the indices of the dropped rows."""
    _, prior, failed_rows = screen_simulations(inputs.table.select(inputs.in_use), inputs.prior)
    return replace(inputs, table=drop_rows(inputs.table, failed_rows), prior=prior), failed_rows


def align_node_means(original: AnalysisInputs, screened: TrainingSet) -> np.ndarray:
    """Return the screened mean at each node of the original table; NaN where no row is left."""
    points = original.table.parameters[~original.table.is_covariance]
    labels = label_nodes(np.r_[points, screened.rows.points], original.prior)
    means = np.full((labels.max() + 1, screened.rows.values.shape[1]), np.nan)
    means[labels[len(points) :]] = screened.node_means[screened.nodes]
    return means


def describe_preprocessing(
    original: AnalysisInputs, prior: Prior, failed_rows: np.ndarray, transform: Transform
) -> Iterator[str]:
    """Yield a sentence for the excluded rows, the transform, and each truncation of the prior."""
    pipeline = f"For {original.names.method} with {original.names.statistic}"
    if len(failed_rows):
        is_covariance = original.table.is_covariance
        in_covariance_set = np.flatnonzero(np.isin(np.flatnonzero(is_covariance), failed_rows))
        detail = ""
        if len(in_covariance_set):
            detail = f", including {format_rows(in_covariance_set)} of the covariance set"
        yield (
            f"{pipeline}, failed simulations were excluded, since they are all zero or far from "
            f"all others: {format_rows(failed_rows)} of the table (counted from 0){detail}."
        )
    if transform.scales.any():
        yield "Bins that span decades over the simulations were modelled as asinh(value / scale)."
    for before, after in zip(original.prior.parameters, prior.parameters, strict=True):
        if before != after:
            yield (
                f"The prior on {after.name} was cut to the simulated range, "
                f"[{after.low:g}, {after.high:g}]."
            )
