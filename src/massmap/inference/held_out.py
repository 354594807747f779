"""The default estimator: a cross-fitted compression, and an emulator of its summaries."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from massmap.inference.compression import Compression
from massmap.inference.importance import find_likely_points, sample
from massmap.inference.likelihood import Likelihood
from massmap.inference.polynomial_emulator import PolynomialEmulator
from massmap.inference.prior import Prior
from massmap.inference.screening import screen_simulations
from massmap.inference.table import SimulationTable, to_data_vector
from massmap.inference.training_set import TrainingSet
from massmap.inference.transform import Transform

_ERROR_POINT_COUNT = 64  # to average the emulator's error; 16 or 256 change the benchmark by 1%


@dataclass(frozen=True, eq=False)
class HeldOut:
    """An estimator that cannot mistake the noise of its simulations for information.

    It compresses each map with weights that were fitted to other realisations, and then emulates
    the compressed summaries. It takes any design of simulations. Make one with `HeldOut.fit`.

    Attributes:
        prior: The prior on the parameters, truncated to the simulated range.
        weights: (bins, summaries), which compresses a transformed data vector; 0 for empty bins.
        response: The emulator of the summaries' mean and covariance.
        transform: The transform of the bins whose mean spans decades.
        failed_rows: The indices of the table's rows that were excluded as failed simulations.
        covariance_matrix: The table's covariance matrix before the transform, or None.
    """

    prior: Prior
    weights: np.ndarray
    response: PolynomialEmulator
    transform: Transform
    failed_rows: np.ndarray
    covariance_matrix: np.ndarray | None

    @classmethod
    def fit(cls, table: SimulationTable, prior: Prior) -> HeldOut:
        """Fit the compression and the emulator to a table of simulations."""
        table, prior, failed_rows = screen_simulations(table, prior)
        filled = table.filled_bins()
        transform = Transform.fit(table, prior)
        transformed = transform.apply_to_table(table, prior).select(filled)
        compression = Compression.fit(TrainingSet.from_table(transformed, prior))
        weights = np.zeros((len(filled), compression.weights.shape[1]))
        weights[filled] = compression.weights
        emulator = PolynomialEmulator.fit(compression.cross_fitted)
        emulator.covariance.require_invertible()
        return cls(prior, weights, emulator, transform, failed_rows, table.covariance_matrix)

    def compress(self, data: np.ndarray) -> np.ndarray:
        """Return the compressed summaries of (..., bins) data vectors of whole surveys."""
        return self.transform.apply(data) @ self.weights

    def forecast(self) -> Likelihood:
        """Return the likelihood of the emulator's prediction at the fiducial point.

        An error that is common to all predictions cancels from a forecast, so only the error of
        the change from the fiducial point joins the covariance.
        """
        return build_forecast(self.response, self.forecast_error)

    def likelihood(self, data: np.ndarray) -> Likelihood:
        """Return the likelihood of a survey's (bins,) data vector, with the emulator's error."""
        data = to_data_vector("data", data, len(self.weights))
        emulator, matrix = self.response, self.covariance_matrix
        if matrix is not None and self.transform.scales.any():
            matrix = self.weights.T @ self.recentre_transform(data).propagate_covariance(matrix)
            training = replace(emulator.training, covariance_matrix=matrix @ self.weights)
            emulator = replace(emulator, training=training)
        return _build_likelihood(emulator, self.compress(data))

    def recentre_transform(self, data: np.ndarray) -> Transform:
        """Return the transform, centred where a given covariance matrix holds for these data.

        That is the fiducial point if the training rows show how the noise varies, else the data.
        """
        has_slopes = self.response.covariance.slopes.any(axis=0).mean() > 0.5
        return self.transform if has_slopes else replace(self.transform, centre=data)

    def prediction_error(self, *, is_forecast: bool) -> float:
        """Return the emulator's error over the survey's, as an RMS over the summaries.

        It is that of a forecast if `is_forecast`, else that of the fiducial prediction.
        """
        fiducial = self.prior.fiducial[None]
        error = self.forecast_error if is_forecast else self.response.compute_error(fiducial)
        return float(np.sqrt(np.mean(np.diag(error) / np.diag(self.response.covariance.matrix))))

    @cached_property
    def forecast_error(self) -> np.ndarray:
        """The covariance that the simulations' own noise adds to a forecast."""
        likelihood = build_forecast(self.response, 0.0)
        samples = sample(likelihood, self.prior, effective_size=_ERROR_POINT_COUNT)
        points = samples.resampled(_ERROR_POINT_COUNT)
        return self.response.compute_error(points, self.prior.fiducial)


def build_forecast(emulator: PolynomialEmulator, error: np.ndarray | float) -> Likelihood:
    """Return the likelihood of the fiducial prediction, given the emulator's `error`."""
    fiducial = emulator.basis.prior.fiducial[None]
    likelihood = _add_emulator_error(emulator, emulator.predict(fiducial)[0], fiducial, error)
    return replace(likelihood, is_forecast=True)


def _build_likelihood(emulator: PolynomialEmulator, summaries: np.ndarray) -> Likelihood:
    """Return the likelihood of `summaries`, with the emulator's error averaged over likely points.

    The error is constant, because one that varied with the parameters would itself seem to
    constrain them. It includes the uncertainty of any slope that the fit has removed.
    """
    prior = emulator.basis.prior
    error = emulator.with_free_slopes.compute_error
    fiducial = prior.fiducial[None]
    initial = _add_emulator_error(emulator, summaries, fiducial, error(fiducial))
    points = find_likely_points(initial, prior, _ERROR_POINT_COUNT)
    return _add_emulator_error(emulator, summaries, points, error(points))


def _add_emulator_error(
    emulator: PolynomialEmulator,
    summaries: np.ndarray,
    points: np.ndarray,
    error: np.ndarray | float,
) -> Likelihood:
    """Return a likelihood whose covariance is the mean one at `points`, plus `error`."""
    covariance = emulator.covariance
    rms_scales = np.sqrt((covariance.compute_scales(points) ** 2).mean(axis=0))
    noise = covariance.matrix * np.outer(rms_scales, rms_scales)
    precision = np.linalg.inv(noise + error)
    fraction = np.diag(noise) / np.diag(noise + error)

    def compute_scales(at: np.ndarray) -> np.ndarray:
        return np.sqrt(1 - fraction + fraction * (covariance.compute_scales(at) / rms_scales) ** 2)

    # Both parts of the covariance are estimates, whose degrees of freedom combine (Satterthwaite).
    mean_fraction = fraction.mean()
    count = len(emulator.training.rows.realisations)
    dof = 1 / (mean_fraction**2 / covariance.dof + (1 - mean_fraction) ** 2 / (count - 1))
    dof = max(dof, len(summaries) + 2)
    likelihood = Likelihood(emulator.predict, summaries, precision, dof, compute_scales)
    return replace(likelihood, simulated_range=emulator.training.simulated_range)
