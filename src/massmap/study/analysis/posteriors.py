"""Summaries of posterior and prior samples, by parameter name."""

from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from massmap.inference.prior import Prior
from massmap.inference.samples import Samples, compute_figure_of_merit
from massmap.inference.validation import MIN_UNCONSTRAINED_WIDTH, credible_level
from massmap.results.posterior import Posterior
from massmap.results.study import PriorSummary

_MIN_WEIGHT = 1e-9  # samples of lower weight are not stored
_QUANTILE_COUNT = 20


def compute_figures_of_merit(samples: Samples, prior: Prior) -> dict[str, float]:
    """Compute the figures of merit, keyed by comma-separated parameter names.

    They are those of each pair, of all parameters, and of (Omega_m, S_8), without nuisances.
    """
    samples, prior = _drop_fixed(samples, prior)
    covariance = Samples(prior.with_derived(samples.points), samples.weights).covariance
    targets = [parameter.name for parameter in prior.parameters if not parameter.is_nuisance]
    subsets = [*combinations(targets, 2), targets]
    if prior.derives_s8:
        subsets.append(("Omega_m", "S_8"))
    columns = {",".join(names): [prior.all_names.index(n) for n in names] for names in subsets}
    return {key: compute_figure_of_merit(covariance[np.ix_(i, i)]) for key, i in columns.items()}


@lru_cache(maxsize=4)
def summarise_prior(prior: Prior) -> PriorSummary:
    """Summarise the prior's bounds, moments and figures of merit."""
    prior = prior.free
    samples = Samples.weighted(prior.grid(15))
    parameters = prior.parameters
    mean, std = _compute_moments(samples, prior)
    correlations = {
        name: dict(zip(block.names, row, strict=True))
        for block in prior.correlations
        for name, row in zip(block.names, block.matrix, strict=True)
    }
    return PriorSummary(
        fom=compute_figures_of_merit(samples, prior),
        mean=mean,
        std=std,
        box={p.name: [p.low, p.high] for p in parameters},
        s8_range=list(prior.s8_range) if prior.s8_range else None,
        gaussian={p.name: [p.mean or 0.0, p.sigma] for p in parameters if p.sigma},
        nuisances=[p.name for p in parameters if p.is_nuisance],
        correlations=correlations or None,
    )


def summarise_posterior(samples: Samples, prior: Prior) -> Posterior:
    """Summarise samples as the `Posterior` that the results store."""
    samples, prior = _drop_fixed(samples, prior)
    baseline = summarise_prior(prior)
    mean, std = _compute_moments(samples, prior)
    kept = samples.weights > _MIN_WEIGHT
    log_likelihood = samples.log_likelihood
    return Posterior(
        fom=compute_figures_of_merit(samples, prior),
        mean=mean,
        std=std,
        ranges=baseline.box | ({"S_8": baseline.s8_range} if baseline.s8_range else {}),
        derived=list(prior.all_names[len(prior.names) :]),
        prior_only=[
            name for name in std if std[name] >= MIN_UNCONSTRAINED_WIDTH * baseline.std[name]
        ],
        converged=samples.converged,
        points=prior.with_derived(samples.points[kept]).astype(np.float32),
        weights=(samples.weights[kept] / samples.weights[kept].mean()).astype(np.float32),
        log_likelihood=None if log_likelihood is None else log_likelihood[kept].astype(np.float32),
        r_hat=samples.r_hat,
        fiducial_level=credible_level(samples, prior.fiducial, prior),
    )


def _drop_fixed(samples: Samples, prior: Prior) -> tuple[Samples, Prior]:
    """Return the samples and the prior without the parameters that the prior fixes."""
    return replace(samples, points=samples.points[:, prior.is_free]), prior.free


def _compute_moments(samples: Samples, prior: Prior) -> tuple[dict[str, float], dict[str, float]]:
    """Return the mean and the standard deviation of each parameter, derived ones included."""
    extended = Samples(prior.with_derived(samples.points), samples.weights)
    mean = dict(zip(prior.all_names, extended.mean.tolist(), strict=True))
    std = dict(zip(prior.all_names, np.sqrt(np.diag(extended.covariance)).tolist(), strict=True))
    return mean, std


def compute_edge_heights(posterior: Posterior, prior: Prior) -> dict[str, list[float]]:
    """Compute each parameter's marginal likelihood at both bounds, as a fraction of its maximum.

    The prior is divided into intervals of equal mass. The posterior's mass in each is then the
    mean likelihood there, whatever shape the other bounds give the prior.
    """
    prior = prior.free
    prior_points = prior.with_derived(prior.grid(14))
    heights = {}
    columns = zip(prior.all_names, prior_points.T, posterior.points.T, strict=True)
    for name, prior_values, posterior_values in columns:
        edges = np.quantile(prior_values, np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT)
        bin_indices = np.searchsorted(edges, posterior_values)
        mass = np.bincount(bin_indices, posterior.weights, _QUANTILE_COUNT)
        heights[name] = (mass[[0, -1]] / mass.max()).tolist()
    return heights
