"""The tension between two posteriors of one survey, which share its noise."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from massmap.inference.likelihood import Likelihood
from massmap.inference.polynomial_emulator import PolynomialEmulator
from massmap.inference.samples import Samples
from massmap.utils.record import Record

# Of the larger posterior's standard deviation. It allows for each pipeline's own emulator error,
# which a linear response leaves out; a difference of three such floors is still under one sigma.
_MIN_DIFFERENCE_STD = 0.3
_POINT_COUNT = 4096  # fixes a covariance to 2%
_MAX_LOG_VARIANCE_RATIO = 0.5  # residuals within 30% in std show the noise of a given matrix


@dataclass(frozen=True, eq=False)
class ErrorModes(Record):
    """The error of a posterior mean, resolved into modes that pipelines have in common.

    The dot product of two pipelines' modes is the covariance of their errors.

    Attributes:
        noise: (simulations,), the mean's response to the noise of each simulation. It has one
            element if the simulations do not show the survey's noise.
        prior: (parameters,), the part of the error that the prior causes.
        dof: The degrees of freedom of the covariance that `noise` measures.
    """

    noise: np.ndarray
    prior: np.ndarray
    dof: float


def compute_error_modes(
    emulator: PolynomialEmulator, likelihood: Likelihood, samples: Samples, name: str
) -> ErrorModes:
    """Resolve the error of the posterior mean of the parameter `name`.

    The derivative of a posterior mean with respect to the data is the posterior covariance of the
    parameter with the score. It is applied to the cross-fitted residuals of the simulations.
    """
    samples = Samples.weighted(samples.resampled(_POINT_COUNT))
    training = emulator.training
    prior, rows = training.prior, training.covariance_rows or training.rows
    values = prior.with_derived(samples.points)[:, prior.all_names.index(name)]
    offsets = values - samples.weights @ values
    weighted, variance = samples.weights * offsets, samples.weights @ offsets**2
    cross_covariance = weighted @ likelihood.mean(samples.points)
    gain = likelihood.precision @ cross_covariance
    noise_variance = min(gain @ cross_covariance, variance)
    residuals = rows.values
    if rows is training.rows:
        scales = emulator.covariance.compute_scales(rows.points)
        residuals = (residuals - emulator.predict(rows.points)) / scales
    noise = residuals @ gain * rows.to_survey
    if training.covariance_matrix is not None:
        ratio = np.mean(noise**2) / (gain @ training.covariance_matrix @ gain + 1e-300)
        if abs(np.log(ratio + 1e-300)) > _MAX_LOG_VARIANCE_RATIO:
            noise = np.ones(1)
    prior_std = prior.grid(10).std(axis=0)[prior.is_sampled]
    prior_factor = prior_std[:, None] * prior.correlation_factor[prior.is_sampled]
    from_prior = np.linalg.solve(prior_factor, (weighted @ samples.points)[prior.is_sampled])
    return ErrorModes(
        _rescale_vector(noise, noise_variance),
        _rescale_vector(from_prior, variance - noise_variance),
        max(rows.realisations.count_variance_rows(residuals) - 1, 1),
    )


def compute_tension(
    difference: float, first: ErrorModes, second: ErrorModes
) -> tuple[float, float]:
    """Return a difference of two posterior means in standard deviations, and its p-value.

    Noise that was not measured on the same simulations counts as independent.
    """
    variances = [m.noise @ m.noise + m.prior @ m.prior for m in (first, second)]
    covariance, dof = first.prior @ second.prior, np.inf
    if len(first.noise) == len(second.noise) > 1:
        covariance += first.noise @ second.noise
        dof = min(first.dof, second.dof)
    variance = max(sum(variances) - 2 * covariance, _MIN_DIFFERENCE_STD**2 * max(variances))
    sigma = float(abs(difference) / np.sqrt(variance))
    return sigma, float(2 * stats.t.sf(sigma, dof))


def _rescale_vector(vector: np.ndarray, squared_norm: float) -> np.ndarray:
    return vector * np.sqrt(squared_norm / max(vector @ vector, 1e-300))
