"""Weighted points from a distribution, and the figure of merit."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Samples:
    """Weighted points from a distribution.

    Attributes:
        points: (n, parameters), the position of each sample.
        weights: (n,), the weight of each sample. The weights sum to one.
        log_likelihood: (n,), ln L at each point of a posterior.
        r_hat: The largest Gelman-Rubin statistic between independent runs of the sampler.
        converged: Whether the sampler that made the points has converged.
    """

    points: np.ndarray
    weights: np.ndarray
    log_likelihood: np.ndarray | None = None
    r_hat: float = 1.0
    converged: bool = True

    @staticmethod
    def weighted(points: np.ndarray, log_weights: np.ndarray | float = 0.0) -> Samples:
        """Make samples from log weights in any normalisation; by default the weights are equal."""
        weights = np.exp(log_weights - np.max(log_weights)) * np.ones(len(points))
        return Samples(points, weights / weights.sum())

    @property
    def effective_size(self) -> float:
        """The effective sample size, 1 / sum(weights^2)."""
        return float(1 / (self.weights**2).sum())

    @property
    def mean(self) -> np.ndarray:
        """The mean of each parameter."""
        return self.weights @ self.points

    @property
    def covariance(self) -> np.ndarray:
        """The covariance matrix of the parameters."""
        deviations = self.points - self.mean
        return (deviations.T * self.weights) @ deviations

    def resampled(self, count: int) -> np.ndarray:
        """Return (count, parameters) points of equal weight, by systematic resampling."""
        return self.points[self.resampled_rows(count)]

    def resampled_rows(self, count: int) -> np.ndarray:
        """Return the row index of each of the `resampled` points."""
        return np.searchsorted(self.weights.cumsum(), (np.arange(count) + 0.5) / count)

    def slices(self, count: int) -> list[Samples]:
        """Split the samples along the first parameter into `count` parts of about equal weight."""
        order = self.points[:, 0].argsort()
        cuts = np.searchsorted(self.weights[order].cumsum(), np.arange(1, count) / count)
        parts = (rows for rows in np.split(order, cuts) if self.weights[rows].any())
        return [Samples(self.points[r], self.weights[r] / self.weights[r].sum()) for r in parts]


def compute_figure_of_merit(covariance: np.ndarray) -> float:
    """Return det(F)^(1/n), with F the inverse covariance of n parameters (the paper's Eq. 11)."""
    return float(np.exp(-np.linalg.slogdet(covariance)[1] / len(covariance)))
