"""Tests of an estimator: the placebo, and coverage."""

from dataclasses import replace

import numpy as np
from scipy.spatial.distance import cdist

from massmap.inference.held_out import HeldOut
from massmap.inference.importance import sample
from massmap.inference.likelihood import Estimator
from massmap.inference.mcmc import MAX_STEPS
from massmap.inference.prior import Parameter, Prior
from massmap.inference.samples import Samples
from massmap.inference.table import SimulationTable
from massmap.utils.arrays import to_finite_array
from massmap.utils.errors import InputError

# A parameter that keeps this fraction of its prior's width counts as unconstrained: the data then
# add under a quarter of the prior's precision.
MIN_UNCONSTRAINED_WIDTH = 0.9
_MAX_PLACEBO_COUNT = 3  # their mean is less noisy than one, but each adds terms to the fit
_PLACEBO_ESS = 3000  # fixes a width to about 1%
_MOCK_ESS = _DENSITY_POINT_COUNT = 500  # each fixes a credible level to 0.02


def run_placebo_test(
    table: SimulationTable, prior: Prior, rng: np.random.Generator, max_steps: int = MAX_STEPS
) -> tuple[float, bool]:
    """Return the posterior-to-prior width of parameters that the simulations ignore; 1 is right.

    Up to three such parameters get random values at the simulated points, and the held-out forecast
    is repeated. Returns their mean width ratio, and whether its sampler converged.
    """
    training = table.parameters[~table.is_covariance]
    points, point_index = np.unique(training, axis=0, return_inverse=True)
    count = int(np.clip(len(points) // 8 - 2, 1, _MAX_PLACEBO_COUNT))
    if len(points) < len(prior.names) + count + 2:
        return float("nan"), True
    drawn = np.transpose([rng.permutation(np.linspace(-1, 1, len(points))) for _ in range(count)])
    values = np.zeros((len(table.parameters), count))
    values[~table.is_covariance] = drawn[point_index]
    # Such wide Gaussians are flat between the bounds. As calibrations they enter only linearly.
    template = Parameter("", -1, 1, 0, mean=0, sigma=100, is_nuisance=True, is_calibration=True)
    placebos = [replace(template, name=f"placebo {index}") for index in range(count)]
    prior = replace(prior, parameters=(*prior.parameters, *placebos))
    table = replace(table, names=list(prior.names), parameters=np.c_[table.parameters, values])
    forecast = HeldOut.fit(table, prior).forecast()
    samples = sample(forecast, prior, effective_size=_PLACEBO_ESS, max_steps=max_steps)
    # A flat prior from -1 to 1 has a variance of 1/3.
    widths = np.sqrt(3 * np.diag(samples.covariance)[-count:])
    return float(widths.mean()), samples.converged


def credible_level(samples: Samples, point: np.ndarray, prior: Prior) -> float:
    """Return the mass of the smallest credible region of the headline parameters with `point`.

    The density is a kernel estimate in the prior's inputs, where contours are nearly ellipses.
    """
    axes = [prior.names.index(name) for name in prior.headline]
    x = prior.inputs(np.r_[samples.resampled(_DENSITY_POINT_COUNT), [point]])[:, axes]
    x = x @ np.linalg.cholesky(np.linalg.inv(np.atleast_2d(np.cov(x[:-1].T))))
    bandwidth = 2 * _DENSITY_POINT_COUNT ** (-1 / (4 + len(axes)))  # only the ranking matters
    kernel = np.exp(-cdist(x, x[:-1], "sqeuclidean") / (2 * bandwidth**2))
    np.fill_diagonal(kernel, 0)
    density = kernel.sum(axis=1)
    return float(np.mean(density[:-1] > density[-1]))


def credible_levels(
    estimator: Estimator,
    prior: Prior,
    truths: np.ndarray,
    data: np.ndarray,
    max_steps: int = MAX_STEPS,
) -> tuple[np.ndarray, bool]:
    """Return the `credible_level` of each mock's truth, and whether all samplers converged.

    The levels are uniform if the estimator is right.
    """
    truths, data = to_finite_array("truths", truths), to_finite_array("data", data)
    if data.ndim != 2 or truths.shape != (len(data), len(prior.names)):
        raise InputError(
            f"truths has shape {truths.shape} and data {data.shape}; give "
            f"(mocks, {len(prior.names)}) and (mocks, bins)"
        )
    levels = []
    converged = True
    for truth, survey in zip(truths, data, strict=True):
        likelihood = estimator.likelihood(survey)
        samples = sample(likelihood, prior, effective_size=_MOCK_ESS, max_steps=max_steps)
        levels.append(credible_level(samples, truth, prior))
        converged &= samples.converged
    return np.array(levels), converged
