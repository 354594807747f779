"""The likelihood of a data vector within the simulated range, and the estimator protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from massmap.inference.prior import Prior
from massmap.inference.table import SimulationTable
from massmap.utils.arrays import to_finite_array
from massmap.utils.errors import InputError

# Nodes stop short of the edges of the range that they were drawn from, by about its width over
# their number. This fraction of the width covers that for ten nodes or more.
MAX_MARGIN = 0.1

# Maps (n, parameters) points to an array with one entry, or one row, for each.
PointFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class SimulatedRange:
    """A box in parameter space, with the inclusive (parameters,) bounds `low` and `high`."""

    names: Sequence[str]
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def from_nodes(
        names: Sequence[str], nodes: np.ndarray, fraction: float = MAX_MARGIN
    ) -> SimulatedRange:
        """Return the bounding box of (n, parameters) nodes, extended by a fraction of its width."""
        margin = fraction * np.ptp(nodes, axis=0)
        return SimulatedRange(names, nodes.min(axis=0) - margin, nodes.max(axis=0) + margin)

    @staticmethod
    def from_prior(prior: Prior, nodes: np.ndarray) -> SimulatedRange:
        """Return the bounding box of the nodes, with as much of the margin as the prior needs."""
        widest = SimulatedRange.from_nodes(prior.names, nodes)
        points = np.r_[nodes, prior.box, [prior.fiducial]].clip(widest.low, widest.high)
        return SimulatedRange(prior.names, points.min(axis=0), points.max(axis=0))

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return True for each of (n, parameters) points that is in the range."""
        return self._is_inside(points).all(axis=1)

    def require_contains(self, points: np.ndarray, label: str = "a point") -> None:
        """Raise InputError if any of (n, parameters) points is outside the range."""
        for row, index in np.argwhere(~self._is_inside(points)):
            raise InputError(
                f"{label} has {self.names[index]} = {points[row, index]:g}, outside the simulated "
                f"range [{self.low[index]:g}, {self.high[index]:g}]; stay within that range"
            )

    def truncate_prior(self, prior: Prior) -> Prior:
        """Return the prior cut to the range, which must overlap it and contain its fiducial."""
        self.require_contains(prior.fiducial[None], "the fiducial point")
        self.require_contains(self.low.clip(*prior.box)[None], "the prior's nearest bound")
        bounds = zip(prior.parameters, *prior.box.clip(self.low, self.high).tolist(), strict=True)
        parameters = tuple(replace(p, low=low, high=high) for p, low, high in bounds)
        return replace(prior, parameters=parameters)

    def _is_inside(self, points: np.ndarray) -> np.ndarray:
        tolerance = 1e-6 * np.maximum(abs(self.low), abs(self.high))  # for float32 samples
        return (self.low - tolerance <= points) & (points <= self.high + tolerance)


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A likelihood function. Call it on (n, parameters) points for ln L, up to a constant.

    It is Gaussian, or has the form of Sellentin & Heavens (2016) where `dof` is given.

    Attributes:
        mean: A function from (n, parameters) points to the (n, summaries) expected data.
        data: (summaries,), the observed data vector, after any compression.
        precision: (summaries, summaries), the inverse covariance of the data.
        dof: The degrees of freedom of the covariance, which are used to marginalise over its noise.
        scales: A function from points to the factor on each standard deviation, or None if the
            covariance is constant.
        is_forecast: Whether the data are a mean without noise. ln L is then averaged over the
            noise, since data without any would favour the points of lowest variance.
        simulated_range: The range outside which ln L is -inf, or None for no limit.
    """

    mean: PointFunction
    data: np.ndarray
    precision: np.ndarray
    dof: float | None = None
    scales: PointFunction | None = None
    is_forecast: bool = False
    simulated_range: SimulatedRange | None = None

    def chi_squared(self, points: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance of the data from the mean at each point."""
        points, is_inside = self._clip_points(points)
        chi_squared = self._compute_chi_squared(points, self.scales(points) if self.scales else 1.0)
        return np.where(is_inside, chi_squared, np.inf)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return ln L at each point, which is -inf outside the simulated range."""
        points, is_inside = self._clip_points(points)
        scales = self.scales(points) if self.scales else np.ones((1, 1))
        chi_squared = np.where(is_inside, self._compute_chi_squared(points, scales), np.inf)
        log_volume = np.log(scales).sum(axis=1)
        if self.is_forecast:
            log_volume += (scales**-2).sum(axis=1) / 2
        if self.dof is None:
            return -chi_squared / 2 - log_volume
        return -(self.dof + 1) / 2 * np.log1p(chi_squared / self.dof) - log_volume

    def _clip_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | bool]:
        """Return the points clipped to the simulated range, and which of them were inside it."""
        limits = self.simulated_range
        if limits is None:
            return points, True
        points = to_finite_array("points", points)
        if points.shape[1:] != limits.low.shape:
            raise InputError(f"points has shape {points.shape}; give (n, {len(limits.low)})")
        return np.clip(points, limits.low, limits.high), limits.contains(points)

    def _compute_chi_squared(self, points: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
        residuals = (self.mean(points) - self.data) / scales
        return np.einsum("nb,nb->n", residuals @ self.precision, residuals)


class Estimator(Protocol):
    """A map from simulations to likelihoods. `HeldOut` and `InSample` are the two built in."""

    @classmethod
    def fit(cls, table: SimulationTable, prior: Prior) -> Self:
        """Fit the estimator to a table of simulations."""

    def forecast(self) -> Likelihood:
        """Return the likelihood of the estimator's own prediction at the fiducial point."""

    def likelihood(self, data: np.ndarray) -> Likelihood:
        """Return the likelihood of a survey's (bins,) data vector."""
