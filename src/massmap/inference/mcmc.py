"""Sampling with emcee, until independent ensembles agree."""

from dataclasses import replace
from functools import partial

import emcee
import numpy as np

from massmap.inference.likelihood import PointFunction
from massmap.inference.prior import Prior
from massmap.inference.samples import Samples

MAX_STEPS = 20_000  # limits the cost; enough for an autocorrelation time of 400 steps
_MAX_R_HAT = 1.01  # the ensembles' means then differ by under 0.15 sigma
_MIN_AUTOCORRELATION_TIMES = 50  # emcee's own default, for an estimate of that time
_ENSEMBLE_COUNT = 3  # two ensembles alone would more often agree by chance
# These are 20 and 50 autocorrelation times of 20 steps. A slower chain then doubles its length.
_BURN_IN_STEPS, _FIRST_STEPS = 400, 1000


def compute_log_posterior(
    likelihood: PointFunction, prior: Prior, points: np.ndarray
) -> np.ndarray:
    """Return ln(prior * likelihood) at each point; `likelihood` sees none outside the prior."""
    values = prior.log_density(points)
    allowed = np.isfinite(values)
    if allowed.any():
        values[allowed] += likelihood(points[allowed])
    return values


def run_chains(
    likelihood: PointFunction, prior: Prior, rng: np.random.Generator, max_steps: int = MAX_STEPS
) -> Samples:
    """Run three ensembles of walkers until they have converged, or for `max_steps`.

    They have converged once they agree with each other, and are long enough to know their own
    autocorrelation. The walkers of one ensemble are not independent, so they are not compared.
    """
    log_posterior = partial(compute_log_posterior, likelihood, prior)
    grid = prior.grid(13)
    dimensions = len(prior.names)
    walker_count = min(max(32, 4 * dimensions), len(grid) // _ENSEMBLE_COUNT)
    # The likeliest grid points are spread more widely than a narrow posterior, as the test needs.
    likeliest = rng.permutation(np.argsort(-likelihood(grid))[: _ENSEMBLE_COUNT * walker_count])
    moves = [(emcee.moves.DEMove(), 0.8), (emcee.moves.DEMove(gamma0=1.0), 0.2)]
    samplers = []
    for start in grid[likeliest].reshape(_ENSEMBLE_COUNT, walker_count, dimensions):
        sampler = emcee.EnsembleSampler(
            walker_count, dimensions, log_posterior, moves=moves, vectorize=True
        )
        random_state = np.random.RandomState(rng.integers(2**32)).get_state()
        state = emcee.State(start, random_state=random_state)
        burn_in = min(_BURN_IN_STEPS, max_steps)
        sampler.run_mcmc(state, burn_in, store=False, skip_initial_state_check=True)
        samplers.append(sampler)
    step_count, target = 0, min(_FIRST_STEPS, max_steps)
    while True:
        for sampler in samplers:  # each resumes from its last state
            sampler.run_mcmc(None, target - step_count, skip_initial_state_check=True)
        samples = _diagnose_chains(np.array([sampler.get_chain() for sampler in samplers]))
        if samples.converged or target == max_steps:
            return replace(samples, log_likelihood=likelihood(samples.points))
        step_count, target = target, min(2 * target, max_steps)


def _diagnose_chains(chains: np.ndarray) -> Samples:
    """Thin (ensembles, steps, walkers, parameters) chains by half an autocorrelation time."""
    _, steps, _, dimensions = chains.shape
    with np.errstate(invalid="ignore", divide="ignore"):  # a walker that never moved
        times = emcee.autocorr.integrated_time(np.hstack(list(chains)), tol=0)
    time = np.nan_to_num(times, nan=steps).clip(1).max()
    within = chains.var(axis=(1, 2)).mean(0)
    between = chains.mean(axis=(1, 2)).var(0, ddof=1)
    r_hat = float(np.sqrt(1 + between / within).max())
    converged = bool(steps >= _MIN_AUTOCORRELATION_TIMES * time and r_hat < _MAX_R_HAT)
    points = chains[:, :: max(1, int(time / 2))].reshape(-1, dimensions)
    return replace(Samples.weighted(points), r_hat=r_hat, converged=converged)
