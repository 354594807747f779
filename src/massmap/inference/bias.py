"""The bias of a posterior mean from an unmodelled error in the data."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from massmap.inference.held_out import HeldOut
from massmap.inference.importance import sample
from massmap.inference.likelihood import PointFunction
from massmap.inference.mcmc import MAX_STEPS
from massmap.inference.prior import Prior
from massmap.utils.record import Record

_EFFECTIVE_SIZE = 2000  # fixes a mean to 0.02 sigma, or better with quasi-random points


@dataclass(frozen=True)
class Shift(Record):
    """How far a systematic error moves a posterior mean.

    Attributes:
        systematic: The name of the systematic error that was put into the data.
        size: The size of the systematic error, as the settings give it.
        parameter: The name of the parameter whose mean shifts.
        shift: The change of the posterior mean, in the parameter's own unit.
        sigmas: The change of the posterior mean, in standard deviations of the unchanged posterior.
        sigmas_error: The standard error of `sigmas`, from the scatter between simulated surveys.
        converged: Whether every posterior that was sampled for this shift has converged.
    """

    systematic: str
    size: float
    parameter: str
    shift: float
    sigmas: float
    sigmas_error: float
    converged: bool


def compute_biases(
    reference: PointFunction,
    perturbed: Iterable[PointFunction],
    prior: Prior,
    name: str,
    effective_size: int,
    max_steps: int,
) -> tuple[np.ndarray, float, bool]:
    """Compute how far each `perturbed` likelihood moves the posterior mean of parameter `name`.

    Returns:
        The differences from the `reference` posterior's mean, that posterior's standard
        deviation, and whether every posterior has converged.
    """
    moments, converged = [], True
    for likelihood in (reference, *perturbed):
        samples = sample(likelihood, prior, effective_size=effective_size, max_steps=max_steps)
        values = prior.with_derived(samples.points)[:, prior.all_names.index(name)]
        mean = samples.weights @ values
        moments.append((mean, np.sqrt(samples.weights @ (values - mean) ** 2)))
        converged &= bool(samples.converged)
    means, stds = np.transpose(moments)
    return means[1:] - means[0], float(stds[0]), converged


def compute_shift(
    estimator: HeldOut,
    error: tuple[str, float],
    differences: np.ndarray,
    name: str,
    max_steps: int = MAX_STEPS,
) -> Shift:
    """Compute the shift of parameter `name` when the mean of `differences` is added to a forecast.

    `differences` has shape (survey_count, bin_count): the same surveys with the `error`, a
    (name, size), minus those without it.
    """
    forecast, centre = estimator.forecast(), estimator.transform.centre
    offsets = estimator.compress(centre + differences) - estimator.compress(centre)
    perturbed = (replace(forecast, data=forecast.data + o) for o in (offsets.mean(0), *offsets))
    (bias, *by_survey), std, converged = compute_biases(
        forecast, perturbed, estimator.prior, name, _EFFECTIVE_SIZE, max_steps
    )
    bias_error = float(np.std(by_survey) / np.sqrt(max(len(by_survey) - 1, 1)))
    return Shift(*error, name, float(bias), float(bias / std), bias_error / std, converged)
