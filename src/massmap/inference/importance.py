"""Posteriors by adaptive importance sampling on Sobol points, in two independent runs.

No random number enters, so a small change of the simulations changes a posterior equally little.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import numpy as np
from scipy.special import ndtri

from massmap.inference.likelihood import PointFunction
from massmap.inference.mcmc import MAX_STEPS, compute_log_posterior, run_chains
from massmap.inference.modes import MAX_MODES, Mode, find_missed_modes
from massmap.inference.prior import Prior, get_sobol_points
from massmap.inference.proposal import Mixture, Proposal
from massmap.inference.samples import Samples

_SEEDS = 0, 1  # of each run's Sobol scrambling
_LOG2_MAX_POINTS = 17  # in each run; limits the cost before emcee takes over
_MAX_GROWTH = 4  # doublings of the points at once, after which the proposal is fitted again
_MIN_FINAL_ESS = 500  # accepted at the limit on points; it fixes a width to 3%
# Each stage of tempering keeps this fraction of the effective sample size, a round value, and at
# least this many samples, which fix the width of the next proposal to 7%.
_KEPT_FRACTION, _MIN_ESS = 0.3, 100
_MAX_STAGES = 100  # only ends a tempering that has stalled; the runs must still agree
_MAX_DOUBLINGS = 4  # of one draw; enough if 1/32 of the proposal is inside the prior
_BLOCK_POINTS = 8192  # for each call of the likelihood; 220 polynomial terms then take 14 MB
_MAX_DISAGREEMENT = 4.5  # standard errors; 50 Gaussian differences exceed it once in 3,000 runs
_MAX_COVERED_WEIGHT = 20  # over the mean; a fitted proposal gives 1 to 5 at a Gaussian's peak
_MODE_ADAPTATIONS = 3  # a round value; `sample` adapts further until the runs agree
_BOUND_TOLERANCE = 1e-9  # of a parameter's range, for round-off
# Markov chains must visit a mode with this fraction of the posterior. Converged ones span 50
# autocorrelation times of 96 walkers or more, so they should have about 100 samples in it.
_MIN_MODE_MASS = 0.02


@dataclass(frozen=True, eq=False)
class _Run:
    """The latest draw of one importance sampler.

    Attributes:
        seed: The seed of its Sobol sequence.
        log2_points: The base-2 logarithm of the number of points requested.
        proposal: The distribution of the points in `Prior.inputs`, or None for the prior.
        points: (n, parameters), the points that the prior allows.
        log_likelihood: (n,), ln L at each point.
        log_base: (n,), ln(prior / proposal) less the logarithm of the number of draws.
    """

    seed: int
    log2_points: int
    proposal: Proposal | None
    points: np.ndarray
    log_likelihood: np.ndarray
    log_base: np.ndarray

    @cached_property
    def samples(self) -> Samples:
        return Samples.weighted(self.points, self.log_base + self.log_likelihood)

    @cached_property
    def log_evidence(self) -> float:
        log_weights = self.log_base + self.log_likelihood
        return float(log_weights.max() - np.log(self.samples.weights.max()))


def sample(
    likelihood: PointFunction,
    prior: Prior,
    *,
    effective_size: int = 8000,
    max_steps: int = MAX_STEPS,
) -> Samples:
    """Draw weighted samples from the posterior.

    In each of two independent runs, a proposal moves from the prior to the posterior in stages. It
    works in `Prior.inputs`, where the curved contours of lensing are straight. A search of the
    prior then adds any mode that the proposals miss. The result is `converged` if the runs agree
    in the evidence and in each parameter's mean and variance. If more points do not achieve that,
    emcee takes over.

    Args:
        likelihood: A function that returns ln L at each of (n, parameters) points.
        prior: The prior.
        effective_size: The requested effective sample size.
        max_steps: The limit on the steps of emcee's walkers.
    """
    if not prior.is_sampled.all():
        reduced = partial(_evaluate_expanded, likelihood, prior)
        samples = sample(reduced, prior.sampled, effective_size=effective_size, max_steps=max_steps)
        return replace(samples, points=prior.expand_points(samples.points))
    # Round values: a mixture in more dimensions needs more points for its fit.
    log2_points = 10 + int(np.searchsorted([6, 12], len(prior.names)))
    grids = [_draw_prior(likelihood, prior, log2_points, seed) for seed in _SEEDS]
    if _has_converged(grids, effective_size):
        return _pool_runs(grids)
    runs = [_temper_run(grid, likelihood, prior) for grid in grids]
    modes = _search_prior(likelihood, prior, grids, runs, effective_size)
    if modes:
        runs = [_add_modes(run, modes, likelihood, prior) for run in runs]
    while not _has_converged(runs, effective_size):
        log2_points = runs[0].log2_points
        if log2_points == _LOG2_MAX_POINTS:
            if _has_converged(runs, min(effective_size, _MIN_FINAL_ESS)):
                break
            return _fall_back_to_chains(likelihood, prior, max_steps, modes, _pool_runs(runs))
        shortfall = 1.1 * effective_size / sum(run.samples.effective_size for run in runs)
        growth = int(np.clip(np.ceil(np.log2(shortfall)), 1, _MAX_GROWTH))
        log2_points = min(log2_points + growth, _LOG2_MAX_POINTS)
        runs = [_adapt_run(run, likelihood, prior, log2_points) for run in runs]
    return replace(_pool_runs(runs), converged=len(modes) < MAX_MODES)


def find_likely_points(likelihood: PointFunction, prior: Prior, count: int) -> np.ndarray:
    """Return (count, parameters) points of the prior in or near the posterior, cheaply."""
    points = prior.grid(10)
    points, values, log_base = _evaluate_points(likelihood, points, np.zeros(len(points)))
    power = _find_next_power(values, log_base, 0.0, count / 4)
    return Samples.weighted(points, power * values).resampled(count)


def _evaluate_expanded(likelihood: PointFunction, prior: Prior, sampled: np.ndarray) -> np.ndarray:
    """Return ln L at points of `prior.sampled`; -inf where a dependent value is out of bounds."""
    points = prior.expand_points(sampled)
    clipped = points.clip(*prior.box)
    is_inside = (abs(points - clipped) <= _BOUND_TOLERANCE * np.ptp(prior.box, axis=0)).all(axis=1)
    return np.where(is_inside, likelihood(clipped), -np.inf)


def _find_next_power(
    values: np.ndarray, log_base: np.ndarray, power: float, min_ess: float | None = None
) -> float:
    """Return the likelihood's highest exponent in [`power`, 1] that keeps `min_ess` samples."""

    def compute_ess(trial: float) -> float:
        log_weights = log_base + trial * values
        weights = np.exp(log_weights - log_weights.max())
        return weights.sum() ** 2 / (weights @ weights)

    min_ess = min_ess or max(_KEPT_FRACTION * compute_ess(power), _MIN_ESS)
    if power == 1 or compute_ess(1.0) >= min_ess:
        return 1.0
    low, high = max(power, 1e-12), 1.0
    for _ in range(12):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if compute_ess(middle) >= min_ess else (low, middle)
    return low


def _temper_run(run: _Run, likelihood: PointFunction, prior: Prior) -> _Run:
    """Move a run from the prior to the posterior, by raising the likelihood's exponent to 1."""
    power = 0.0
    for _ in range(_MAX_STAGES):
        power = _find_next_power(run.log_likelihood, run.log_base, power)
        log_weights = run.log_base + power * run.log_likelihood
        mixture = Mixture(Samples.weighted(prior.inputs(run.points), log_weights))
        proposal = Proposal.combine(mixture)
        run = _draw_proposal(proposal, likelihood, prior, run.log2_points, run.seed)
        if power == 1:
            break
    return run


def _adapt_run(run: _Run, likelihood: PointFunction, prior: Prior, log2_points: int) -> _Run:
    """Fit the proposal to the run's samples, and draw again."""
    assert run.proposal
    proposal = run.proposal.refit(Samples(prior.inputs(run.points), run.samples.weights))
    return _draw_proposal(proposal, likelihood, prior, log2_points, run.seed)


def _search_prior(
    likelihood: PointFunction,
    prior: Prior,
    grids: list[_Run],
    runs: list[_Run],
    effective_size: int,
) -> list[Mode]:
    """Return the modes that any run misses. The search's cost grows with `effective_size`."""
    log_posterior = partial(compute_log_posterior, likelihood, prior)
    log2_points = min(int(np.log2(effective_size)), 12)
    if log2_points > grids[0].log2_points + 1:
        grids = [*grids, _draw_prior(likelihood, prior, log2_points, len(_SEEDS))]
    points = np.concatenate([grid.points for grid in grids])
    values = np.concatenate([grid.log_likelihood for grid in grids]) + prior.log_density(points)
    best = [r.points[(r.log_likelihood + prior.log_density(r.points)).argmax()] for r in runs]
    log_evidence = max(run.log_evidence for run in runs)

    def is_covered(point: np.ndarray) -> bool:
        inputs = prior.inputs(point[None])
        log_target = likelihood(point[None]) + prior.from_inputs(inputs)[1] - log_evidence
        if not np.isfinite(log_target):  # round-off took a point on a bound outside the prior
            log_target = log_posterior(point[None]) - log_evidence
        log_proposal = min(r.proposal.compute_log_density(inputs)[0] for r in runs if r.proposal)
        return bool(log_target[0] - log_proposal < np.log(_MAX_COVERED_WEIGHT))

    max_failures = int(np.clip(effective_size // 1000, 2, 6))
    return find_missed_modes(
        log_posterior, prior, points, values, np.array(best), log_evidence, is_covered, max_failures
    )


def _add_modes(run: _Run, modes: list[Mode], likelihood: PointFunction, prior: Prior) -> _Run:
    """Add each mode's Laplace approximation to the run's proposal, and adapt the whole."""
    assert run.proposal
    _, normals = _get_sobol_draws(len(prior.names), run.log2_points, run.seed)
    mixtures = list(run.proposal.mixtures)
    for mode in modes:
        points = (mode.point + normals @ np.linalg.cholesky(mode.covariance).T).clip(*prior.box)
        mixtures.append(Mixture(Samples.weighted(prior.inputs(points))))
    log2_points = run.log2_points + int(np.log2(len(mixtures)))
    run = _draw_proposal(Proposal.combine(*mixtures), likelihood, prior, log2_points, run.seed)
    for _ in range(_MODE_ADAPTATIONS):
        run = _adapt_run(run, likelihood, prior, log2_points)
    return run


def _has_converged(runs: list[_Run], effective_size: int) -> bool:
    """Whether the runs reach `effective_size` and agree in evidence, means and variances."""
    sizes = [run.samples.effective_size for run in runs]
    if sum(sizes) < effective_size or min(sizes) < effective_size / 8:
        return False
    centre = runs[0].samples.mean
    estimates, variances = [], []
    for run, size in zip(runs, sizes, strict=True):
        weights, offsets = run.samples.weights, run.points - centre
        moments = np.c_[offsets, offsets**2]
        means = weights @ moments
        estimates.append(np.r_[run.log_evidence, means])
        variances.append(np.r_[1 / size, weights**2 @ (moments - means) ** 2])
    tolerance = _MAX_DISAGREEMENT * np.sqrt(np.sum(variances, axis=0))
    return bool((np.ptp(estimates, axis=0) <= tolerance).all())


def _pool_runs(runs: list[_Run]) -> Samples:
    """Join the runs' samples, weighted by effective size, with the R-hat between the runs."""
    weights = np.concatenate([run.samples.weights * run.samples.effective_size for run in runs])
    between = np.var([run.samples.mean for run in runs], axis=0, ddof=1)
    within = np.mean([np.diag(run.samples.covariance) for run in runs], axis=0).clip(1e-300)
    return Samples(
        np.concatenate([run.points for run in runs]),
        weights / weights.sum(),
        np.concatenate([run.log_likelihood for run in runs]),
        r_hat=float(np.sqrt(1 + (between / within).max())),
    )


def _fall_back_to_chains(
    likelihood: PointFunction, prior: Prior, max_steps: int, modes: list[Mode], weighted: Samples
) -> Samples:
    """Run emcee. Its chains have not converged if they lose a mode that `weighted` holds."""
    chains = run_chains(likelihood, prior, np.random.default_rng(0), max_steps)
    for mode in modes:
        radius = 3 * (len(prior.names) + 2)  # holds over 99% of a Gaussian
        expected, actual = (
            samples.weights @ (mode.compute_chi_squared(samples.points) < radius)
            for samples in (weighted, chains)
        )
        if expected > _MIN_MODE_MASS and not actual:
            return replace(chains, converged=False)
    return chains


def _draw_prior(likelihood: PointFunction, prior: Prior, log2_points: int, seed: int) -> _Run:
    points = prior.grid(log2_points, seed)
    log_base = np.full(len(points), -np.log(len(points)))
    return _Run(seed, log2_points, None, *_evaluate_points(likelihood, points, log_base))


def _draw_proposal(
    proposal: Proposal, likelihood: PointFunction, prior: Prior, log2_points: int, seed: int
) -> _Run:
    for doublings in range(_MAX_DOUBLINGS + 1):  # points outside the prior cost little, so add more
        draws = _get_sobol_draws(len(prior.names), log2_points + doublings, seed)
        inputs = proposal.draw_points(*draws)
        points, log_prior = prior.from_inputs(inputs)
        allowed = np.isfinite(log_prior)
        if allowed.sum() >= 2**log2_points / 2 or log2_points + doublings >= _LOG2_MAX_POINTS:
            break
    points = points[allowed]
    log_proposal = proposal.compute_log_density(inputs[allowed])
    log_base = log_prior[allowed] - log_proposal - np.log(len(inputs))
    return _Run(seed, log2_points, proposal, *_evaluate_points(likelihood, points, log_base))


def _evaluate_points(
    likelihood: PointFunction, points: np.ndarray, log_base: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points at which the likelihood is not zero, their ln L and their `log_base`."""
    blocks = np.array_split(points, 1 + len(points) // _BLOCK_POINTS)
    values = np.concatenate([likelihood(block) for block in blocks])
    is_possible = values != -np.inf
    return points[is_possible], values[is_possible], log_base[is_possible]


@lru_cache(maxsize=16)
def _get_sobol_draws(dimensions: int, log2_points: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    uniform = get_sobol_points(dimensions + 1, log2_points, seed)
    return uniform[:, 0], ndtri(uniform[:, 1:])
