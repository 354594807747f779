"""The paper's recipe: the full data vector, and an emulator trained on all realisations."""

from dataclasses import dataclass, replace

import numpy as np

from massmap.inference.compression import Compression
from massmap.inference.covariance import CovarianceModel, compute_hartlap_precision
from massmap.inference.emulator import Emulator
from massmap.inference.held_out import HeldOut
from massmap.inference.likelihood import Likelihood, PointFunction
from massmap.inference.polynomial_emulator import fit_plain_basis
from massmap.inference.prior import Prior
from massmap.inference.screening import screen_simulations
from massmap.inference.table import SimulationTable, to_data_vector
from massmap.inference.training_set import (
    TrainingSet,
    average_by_label,
    rank_within_label,
    sum_by_label,
)
from massmap.inference.transform import Transform

_MAX_UNCOMPRESSED_BINS = 120  # as in the paper's longest data vector
_MAX_PROCESS_NODES = 70  # a Gaussian process costs the cube of its nodes
_MAX_REFITTED_NODES = 30  # covers the paper's 25; leave-one-out refits cost the fourth power
_MAX_COMPONENTS = 12  # limits the cost of the Gaussian processes
_SAMPLES_PER_COMPONENT = 5  # keeps the Hartlap factor near 0.8 or above


@dataclass(frozen=True, eq=False)
class InSample:
    """The estimator of Tersenov et al. (2025). It mistakes fitted noise for information.

    It emulates every bin that is not empty, with a Gaussian process for each. For over 70 nodes,
    or with nuisances, a polynomial takes its place. A data vector of over 120 bins, or one too long
    for its covariance, is first compressed with all realisations. Make one with `InSample.fit`.

    Attributes:
        weights: (bins, summaries), which selects the filled bins, or else compresses them.
        is_compressed: Whether the weights compress the data vector.
        training: The simulations, multiplied by the weights.
        fair: The simulations as in `training`, except that no map is compressed by weights that
            were fitted to it.
        mean: The emulator's prediction, as a function of (n, parameters) points.
        scatter: The covariance of a survey's summaries.
        emulator: The Gaussian processes, or None where a polynomial is used.
        transform: The transform that precedes the weights.
        failed_rows: The indices of the table's rows that were excluded as failed simulations.
        covariance_matrix: The table's covariance matrix before the transform, or None.
    """

    weights: np.ndarray
    is_compressed: bool
    training: TrainingSet
    fair: TrainingSet
    mean: PointFunction
    scatter: CovarianceModel
    emulator: Emulator | None
    transform: Transform
    failed_rows: np.ndarray
    covariance_matrix: np.ndarray | None

    @classmethod
    def fit(cls, table: SimulationTable, prior: Prior, held_out: HeldOut | None = None) -> InSample:
        """Fit to every realisation. A `held_out` fit of the same table supplies its compression."""
        screened, prior, failed_rows = screen_simulations(table, prior)
        filled = screened.filled_bins()
        transform = held_out.transform if held_out else Transform.fit(screened, prior)
        transformed = transform.apply_to_table(screened, prior).select(filled)
        training = fair = TrainingSet.from_table(transformed, prior)
        weights = np.eye(len(filled))[:, filled]
        coefficients, _, covariance = fit_plain_basis(training)
        # The second condition keeps the Hartlap factor above 1/6.
        is_short = len(filled) <= _MAX_UNCOMPRESSED_BINS and covariance.dof > 1.2 * filled.sum() + 3
        is_compressed = not (is_short and covariance.is_invertible)
        if is_compressed:
            if held_out:
                compression = Compression(held_out.weights[filled], held_out.response.training)
            else:
                compression = Compression.fit(training)
            informative = compression.weights
            projection = np.c_[informative, _compute_residual_modes(covariance, informative)]
            weights = weights @ projection
            training = training.project(projection)
            fair = training.replace_leading(compression.cross_fitted)
            coefficients = coefficients @ projection
            _, _, covariance = fit_plain_basis(fair)
            if not held_out:  # `HeldOut.fit` has checked the summaries otherwise
                covariance.require_invertible()
        emulator = _fit_gaussian_processes(training)

        def predict(points: np.ndarray) -> np.ndarray:
            training.simulated_range.require_contains(points)
            if emulator:
                return emulator.predict(prior.inputs(points), extrapolate=True)
            return training.plain_basis(points) @ coefficients

        model = weights, is_compressed, training, fair, predict, covariance, emulator
        return cls(*model, transform, failed_rows, table.covariance_matrix)

    def compress(self, data: np.ndarray) -> np.ndarray:
        """Return the summaries of (..., bins) data vectors of whole surveys."""
        return self.transform.apply(data) @ self.weights

    def forecast(self) -> Likelihood:
        """Return the likelihood of the emulator's fiducial prediction, with no emulator error."""
        (data,) = self.mean(self.training.prior.fiducial[None])
        return self._build_likelihood(data, self.scatter.matrix)

    def likelihood(self, data: np.ndarray) -> Likelihood:
        """Return the likelihood of a survey's (bins,) data vector.

        The emulator's variance at the fiducial point is added to the diagonal of the covariance, as
        in Appendix B of Tersenov et al. (2025).
        """
        data = to_data_vector("data", data, len(self.weights))
        prior, matrix = self.training.prior, self.scatter.matrix
        if self.covariance_matrix is not None and self.transform.scales.any():
            # The recipe's covariance is constant, so a given one holds at the data.
            transform = replace(self.transform, centre=data)
            given = transform.propagate_covariance(self.covariance_matrix)
            matrix = self.weights.T @ given @ self.weights / self.training.area_factor
        if self.emulator:
            (error,) = self.emulator.error(prior.inputs(prior.fiducial[None]), extrapolate=True)
            matrix = matrix + np.diag(error**2)
        return self._build_likelihood(self.compress(data), matrix)

    def _build_likelihood(self, summaries: np.ndarray, covariance: np.ndarray) -> Likelihood:
        precision = compute_hartlap_precision(covariance, self.scatter.dof)
        limits = self.training.simulated_range
        return Likelihood(self.mean, summaries, precision, simulated_range=limits)

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's mean, and its leave-one-out error: (nodes, summaries) each."""
        rows, nodes = self.training.rows, self.training.nodes
        counts = np.bincount(nodes)[:, None]
        means = self.training.node_means
        if self.emulator:
            predictions, _ = self.emulator.leave_one_out(refit=len(means) <= _MAX_REFITTED_NODES)
            return means, predictions - means
        orthonormal, _ = np.linalg.qr(self.training.plain_basis(rows.points))
        leverage = (sum_by_label(nodes, orthonormal) ** 2).sum(axis=1, keepdims=True) / counts
        errors = average_by_label(nodes, self.mean(rows.points) - rows.values)
        return means, errors / (1 - leverage).clip(0.01)


def _fit_gaussian_processes(training: TrainingSet) -> Emulator | None:
    """Return the paper's emulator, or None for a design with many nodes or with nuisances."""
    rows, nodes, prior = training.rows, training.nodes, training.prior
    if nodes.max() >= _MAX_PROCESS_NODES or any(p.is_nuisance for p in prior.parameters):
        return None
    # The rows of each node are split into equally many groups, which stand for its realisations.
    group_count = np.bincount(nodes).min()
    labels = nodes * group_count + rank_within_label(nodes, np.arange(len(nodes))) % group_count
    samples = average_by_label(labels, rows.values).reshape(nodes.max() + 1, group_count, -1)
    samples += training.node_means[:, None] - samples.mean(axis=1, keepdims=True)
    points = rows.points[np.unique(nodes, return_index=True)[1]]
    return Emulator.fit(prior.inputs(points), samples)


def _compute_residual_modes(covariance: CovarianceModel, informative: np.ndarray) -> np.ndarray:
    """Return weights for the noise's principal components outside the `informative` summaries.

    These components say little about the parameters, but can reveal a poor fit.
    """
    count = int(covariance.dof / _SAMPLES_PER_COMPONENT) - informative.shape[1]
    scaled = informative * covariance.std[:, None]
    correlation = covariance.correlation
    shared = correlation @ scaled
    regression = np.linalg.lstsq(scaled.T @ shared, shared.T)[0]
    variances, modes = np.linalg.eigh(correlation - shared @ regression)
    modes = modes[:, variances > 1e-6][:, ::-1][:, : np.clip(count, 0, _MAX_COMPONENTS)]
    return (modes - scaled @ regression @ modes) / covariance.std[:, None]
