"""The covariance of a survey's bins or compressed summaries, as a function of the parameters."""

from dataclasses import dataclass, replace

import numpy as np

from massmap.inference.regression import Basis
from massmap.inference.training_set import SurveyRows, TrainingSet
from massmap.utils.errors import InputError

KNOWN_COVARIANCE_DOF = 1e9  # stands for the infinite degrees of freedom of an exact covariance
_MIN_EIGENVALUE = 1e-10  # of a correlation matrix whose inverse keeps about six digits
# The prior on d ln(std) per standard deviation of the design: a factor of 3 over a uniform range.
_SLOPE_PRIOR_STD = 0.3
_SCORING_STEPS = 4  # of Fisher scoring from zero slopes; a round value that limits the cost
_MAX_VARIANCE_RATIO = 4  # for residuals to count as survey noise: a factor of 2 in std


@dataclass(frozen=True, eq=False)
class CovarianceModel:
    """A covariance whose standard deviations are log-linear in the parameters.

    Attributes:
        matrix: (summaries, summaries), the covariance of one survey at the fiducial point.
        dof: Its degrees of freedom, which are N - 1 for N independent samples.
        basis: The polynomial basis, which is used here only to standardise the parameters.
        slopes: (parameters, summaries), the derivative of each log standard deviation.
    """

    matrix: np.ndarray
    dof: float
    basis: Basis
    slopes: np.ndarray

    @staticmethod
    def fit(
        training: TrainingSet,
        residuals: np.ndarray,
        absorbed: np.ndarray | float,
        row_weights: tuple[np.ndarray | float, np.ndarray | float] = (1.0, 1.0),
    ) -> CovarianceModel:
        """Estimate the covariance from any covariance set or matrix, or else from the residuals.

        Args:
            training: The simulations.
            residuals: (rows, summaries), the training rows less their fitted mean.
            absorbed: The fraction of each summary's variance that the fit of the mean absorbed.
            row_weights: The bootstrap weights of the training rows and of the covariance set.
        """
        rows = training.rows
        basis, (weights, set_weights) = training.plain_basis, row_weights
        offsets = _compute_offsets(basis, rows.points)
        slopes = _fit_log_std_slopes(offsets, residuals * rows.weight[:, None], weights, basis)
        at_fiducial = residuals * np.exp(-offsets @ slopes) / np.sqrt(1 - absorbed)
        matrix = residual_matrix = _sum_covariances(rows, at_fiducial, weights)
        if training.covariance_matrix is not None:
            matrix = training.covariance_matrix
        elif covariance_set := training.covariance_rows:
            count = len(covariance_set.realisations)
            matrix = _sum_covariances(covariance_set, covariance_set.values, set_weights)
            matrix = matrix * count / (count - 1)
        # Residuals whose variance is far from a survey's do not measure its parameter dependence.
        ratio = np.diag(residual_matrix).clip(1e-300) / np.diag(matrix).clip(1e-300)
        slopes = slopes * (abs(np.log(ratio)) < np.log(_MAX_VARIANCE_RATIO))
        dof = estimate_dof(training, residuals)
        return CovarianceModel(matrix / training.area_factor, dof, basis, slopes)

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of each summary at the fiducial point."""
        return np.sqrt(np.diag(self.matrix))

    @property
    def correlation(self) -> np.ndarray:
        """The matrix, scaled to a unit diagonal."""
        return self.matrix / np.outer(self.std, self.std)

    def compute_scales(self, points: np.ndarray) -> np.ndarray:
        """Return each standard deviation over its fiducial value, shape (points, summaries)."""
        return np.exp(_compute_offsets(self.basis, points) @ self.slopes)

    def shrink_correlations(self) -> CovarianceModel:
        """Return a copy whose correlations are shrunk by the fraction that is sampling noise."""
        count = len(self.matrix)
        if count < 2 or not self.std.all():
            return self
        mean_square = ((self.correlation**2).sum() - count) / (count * (count - 1))
        kept = max(1 - 1 / (self.dof * max(mean_square, 1e-300)), 0)
        return replace(self, matrix=kept * self.matrix + (1 - kept) * np.diag(self.std**2))

    @property
    def is_invertible(self) -> bool:
        """Whether the matrix is positive definite."""
        return bool(self.std.all() and np.linalg.eigvalsh(self.correlation)[0] > _MIN_EIGENVALUE)

    def require_invertible(self) -> None:
        """Raise InputError if the matrix is singular."""
        if not self.is_invertible:
            raise InputError(
                "the covariance is singular: some bins are constant, or are copies or sums of "
                "others; leave those out"
            )


def estimate_dof(training: TrainingSet, residuals: np.ndarray) -> float:
    """Return the degrees of freedom of the covariance that `CovarianceModel.fit` estimates."""
    if training.covariance_matrix is not None:
        return KNOWN_COVARIANCE_DOF
    if rows := training.covariance_rows:
        return rows.realisations.count_variance_rows(rows.values) - 1
    groups = training.rows.realisations
    correlation = groups.estimate_correlation(residuals)
    fitted_count = 1 + (1 - correlation) * len(training.prior.names)
    return max(groups.count_independent_rows(correlation**2) - fitted_count, 1)


def compute_hartlap_precision(matrix: np.ndarray, dof: float) -> np.ndarray:
    """Return the unbiased inverse of a sample covariance (Hartlap, Simon & Schneider 2007)."""
    std = np.sqrt(np.diag(matrix))
    inverse = np.linalg.inv(matrix / np.outer(std, std)) / np.outer(std, std)
    return (dof - len(matrix) - 1) / dof * inverse


def _compute_offsets(basis: Basis, points: np.ndarray) -> np.ndarray:
    """Return each point's displacement from the fiducial point, in standardised coordinates."""
    return basis.standardise(points) - basis.standardise(basis.prior.fiducial[None])


def _sum_covariances(
    rows: SurveyRows, residuals: np.ndarray, row_weights: np.ndarray | float
) -> np.ndarray:
    """Return the sum of the tiles' covariances: real tiles are independent, unlike simulated."""
    row_weights = np.broadcast_to(row_weights, len(rows))
    scaled = residuals * (rows.to_survey * np.sqrt(row_weights / row_weights.sum()))[:, None]
    return scaled.T @ scaled


def _fit_log_std_slopes(
    offsets: np.ndarray, residuals: np.ndarray, row_weights: np.ndarray | float, basis: Basis
) -> np.ndarray:
    """Return the most probable slopes for Gaussian residuals, shrunk where noise dominates."""
    is_varied = [not parameter.is_calibration for parameter in basis.prior.parameters]
    terms = np.c_[np.ones(len(offsets)), (offsets - offsets.mean(axis=0))[:, is_varied]]
    weighted = terms.T * row_weights
    information = 2 * weighted @ terms
    ridge = np.diag([0, *[_SLOPE_PRIOR_STD**-2] * sum(is_varied)])
    squares = residuals**2 / (residuals**2).mean(axis=0).clip(1e-300)
    fitted = np.zeros((len(ridge), residuals.shape[1]))
    for _ in range(_SCORING_STEPS):
        excess = (squares * np.exp(-2 * terms @ fitted) - 1).clip(max=15)  # a 4-sigma residual
        fitted += np.linalg.solve(information + ridge, weighted @ excess - ridge @ fitted)
    noise = np.diag(np.linalg.inv(information + ridge))[1:, None] * (excess**2).mean(axis=0) / 2
    slopes = np.zeros((offsets.shape[1], residuals.shape[1]))
    slopes[is_varied] = fitted[1:] ** 3 / (fitted[1:] ** 2 + noise + 1e-300)
    return slopes
