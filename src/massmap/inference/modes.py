"""The search for modes of a posterior that the sampler's proposal misses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from massmap.inference.likelihood import PointFunction
from massmap.inference.prior import Prior

MAX_MODES = 32  # limits the cost; a posterior that reaches it counts as not converged
_MAX_CANDIDATES = 512  # limits the cost; the most probable grid points are kept
_MAX_ITERATIONS = 60  # limits the cost; a peak only starts a proposal, which is then refitted
_MIN_MASS = 1e-4  # of the evidence; leaves a margin for the error of the Laplace approximation
# In prior standard deviations. They are near the square root and the fourth root of the machine
# epsilon, so that round-off stays small in a first and in a second difference.
_GRADIENT_STEP, _HESSIAN_STEP = 1e-7, 1e-4
_PATH_FRACTIONS = 0.1, 0.3, 0.5, 0.7, 0.9  # one is in any valley wider than a fifth
_MIN_VALLEY_DEPTH = 1e-6  # a smaller decrease of the log posterior is round-off


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum of a posterior, with the covariance of its Laplace approximation."""

    point: np.ndarray
    covariance: np.ndarray

    def compute_chi_squared(self, points: np.ndarray) -> np.ndarray:
        """Return the squared Mahalanobis distance of each of (n, parameters) points."""
        offsets = points - self.point
        return (offsets.T * np.linalg.solve(self.covariance, offsets.T)).sum(axis=0)


def find_missed_modes(
    log_posterior: PointFunction,
    prior: Prior,
    points: np.ndarray,
    values: np.ndarray,
    best_points: np.ndarray,
    log_evidence: float,
    is_covered: Callable[[np.ndarray], bool],
    max_failures: int,
) -> list[Mode]:
    """Return up to `MAX_MODES` modes that have significant mass and are not yet covered.

    A grid point is in another basin if the posterior decreases from it towards the best point
    (the hill-valley test of Ursem 1999). Only such points start a local optimisation, so a
    log-concave posterior costs one evaluation per grid point.

    Args:
        log_posterior: The unnormalised log posterior, which is -inf outside the prior.
        prior: The prior.
        points, values: (n, parameters) points that follow the prior, and `log_posterior` at each.
        best_points: (runs, parameters), the most probable point of each sampler run.
        log_evidence: The log integral of the posterior that those runs found.
        is_covered: Whether every run's proposal is dense enough at a point.
        max_failures: The number of optimisations that may end without a new mode.
    """
    scale = points.std(axis=0)
    is_candidate = _has_valley(log_posterior, points, values, best_points[0], _PATH_FRACTIONS[:1])
    order = np.argsort(-values[is_candidate])[:_MAX_CANDIDATES]
    uncovered = best_points[[not is_covered(p) for p in best_points]]
    starts = np.r_[uncovered, points[is_candidate][order]]
    modes: list[Mode] = []
    while len(starts) and max_failures and len(modes) < MAX_MODES:
        start, starts = starts[0], starts[1:]
        peak, height = _maximise_locally(log_posterior, prior, start, scale)
        anchor = start
        max_failures -= 1
        if not (is_covered(peak) or any(m.compute_chi_squared(peak[None])[0] < 1 for m in modes)):
            covariance = _compute_laplace_covariance(log_posterior, prior, peak, scale)
            log_mass = height + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
            anchor = peak
            if log_mass > log_evidence + np.log(_MIN_MASS):
                modes.append(Mode(peak, covariance))
                max_failures += 1
        if len(starts):
            heights = log_posterior(starts)
            starts = starts[_has_valley(log_posterior, starts, heights, anchor, _PATH_FRACTIONS)]
    return modes


def _has_valley(
    log_posterior: PointFunction,
    points: np.ndarray,
    values: np.ndarray,
    anchor: np.ndarray,
    fractions: tuple[float, ...],
) -> np.ndarray:
    """Return True for each point from which the posterior decreases on the segment to `anchor`."""
    path = np.array([values, *(log_posterior(points + f * (anchor - points)) for f in fractions)])
    (anchor_value,) = log_posterior(anchor[None])
    is_lower = path[1:] < np.minimum(path[:-1], anchor_value) - _MIN_VALLEY_DEPTH
    return is_lower.any(axis=0) & np.isfinite(values)


def _maximise_locally(
    log_posterior: PointFunction, prior: Prior, start: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the local maximum that L-BFGS-B reaches from `start`, and the log posterior there."""
    penalty = 1 - log_posterior(start[None])[0]  # finite, so that the line search backtracks

    def compute_cost(offset: np.ndarray) -> tuple[float, np.ndarray]:
        point = (start + offset * scale).clip(*prior.box)
        steps = np.where(point < prior.box.mean(axis=0), _GRADIENT_STEP, -_GRADIENT_STEP)
        costs = -log_posterior(np.r_[[point], point + np.diag(steps * scale)])
        if not np.isfinite(costs).all():
            return penalty, np.zeros(len(point))
        return costs[0], (costs[1:] - costs[0]) / steps

    bounds = ((prior.box - start) / scale).T
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-6}
    result = minimize(compute_cost, 0 * start, jac=True, bounds=bounds, options=options)
    return (start + result.x * scale).clip(*prior.box), -result.fun


def _compute_laplace_covariance(
    log_posterior: PointFunction, prior: Prior, peak: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return the inverse curvature at `peak`, which is at most the prior's variance.

    On a bound the posterior decays exponentially, so the squared gradient adds to the curvature.
    """
    signs = np.where(peak < prior.box.mean(axis=0), 1, -1)
    steps = np.r_[[0 * peak], np.diag(_HESSIAN_STEP * signs * scale)]
    stencil = (peak + steps[:, None] + steps).reshape(-1, len(peak))
    values = log_posterior(stencil).reshape(len(steps), -1)
    with np.errstate(invalid="ignore"):  # the stencil may cross a cut of the prior
        slopes = (values[0, 1:] - values[0, 0]) / _HESSIAN_STEP
        differences = values[1:, 1:] - values[1:, :1] - values[:1, 1:] + values[0, 0]
        precision = np.diag(slopes**2) - differences / _HESSIAN_STEP**2 * np.outer(signs, signs)
    curvatures, axes = np.linalg.eigh(np.where(np.isfinite(precision), precision, 0))
    return (axes / curvatures.clip(1)) @ axes.T * np.outer(scale, scale)
