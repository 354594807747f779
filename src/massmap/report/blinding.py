"""Removal of an observation's central values; every error and check stays visible."""

from dataclasses import replace

import numpy as np

from massmap.results.constraint import Constraint, Observed
from massmap.results.study import Results


def apply_blinding(results: Results) -> Results:
    """Return the results for tables and figures: for a blind study, without any central value.

    Differences between posteriors are removed too. One that depends on the prior has a known mean,
    so its difference from any other would reveal that other's mean. The checks compare them,
    and so need the original results.
    """
    if not results.is_blind:
        return results
    return replace(results, constraints=list(map(_blind_constraint, results.constraints)))


def _blind_constraint(constraint: Constraint) -> Constraint:
    observed = constraint.observed
    return replace(
        constraint,
        observed=_blind_observation(observed, constraint.used) if observed else None,
        by_scale=[replace(subset, mean=0.0) for subset in constraint.by_scale or []],
        by_source_bin=[replace(subset, mean=0.0) for subset in constraint.by_source_bin or []],
    )


def _blind_observation(observed: Observed, used: np.ndarray) -> Observed:
    """Replace the posterior by a zero-mean Gaussian, and the data by its residuals in sigma.

    The true samples end at the prior's bounds, and the true data can be located among the
    simulated data vectors. Either would reveal the mean.
    """
    posterior = observed.posterior
    covariance = np.atleast_2d(np.cov(posterior.points.T, aweights=posterior.weights))
    rng = np.random.default_rng(0)
    points = rng.multivariate_normal(np.zeros(len(covariance)), covariance, len(posterior.points))
    posterior = replace(
        posterior,
        mean=dict.fromkeys(posterior.mean, 0.0),
        points=points,
        weights=np.ones(len(points)),
        log_likelihood=None,
        fiducial_level=None,
        ranges={},
    )
    residuals = np.zeros(len(used))
    if observed.best_fit is not None and observed.errors is not None:
        residuals[used] = (observed.data[used] - observed.best_fit) / observed.errors
        observed = replace(observed, best_fit=np.zeros(used.sum()), errors=np.ones(used.sum()))
    return replace(observed, data=residuals, posterior=posterior)
