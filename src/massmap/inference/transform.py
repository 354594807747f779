"""A variance-stabilising transform for bins whose mean spans decades over the simulations."""

from dataclasses import dataclass, replace

import numpy as np

from massmap.inference.prior import Prior
from massmap.inference.table import SimulationTable
from massmap.inference.training_set import average_by_label, build_plain_basis, fit_least_squares

# Of a bin's fitted mean, between its 1st and 99th percentiles. One decade is a round value.
_MIN_DYNAMIC_RANGE = 10.0
# Poisson counts with a lower gain than this give errors within about 20% of the exact ones as
# they are. The tail bins of a lensing statistic pass it, but hold little of the signal.
_MIN_GAIN = 1.25
_MIN_SIGNAL_FRACTION = 0.25  # a round value, so that those tail bins alone cause no transform
_MIN_SCALE_SIGMAS = 2.0  # keeps the transform nearly linear over the errors of a given matrix
_SCALE_FACTORS = 4.0 ** np.arange(-3, 2)  # the candidate scales, over a bin's median magnitude
_MEAN_ITERATIONS = 8  # each may move the fitted mean by a factor of e
_MAX_SELECTION_ROWS = 2000  # fixes an RMS residual to 2%, far below the minimum gain


@dataclass(frozen=True, eq=False)
class Transform:
    """The transform asinh(value / scale) of some bins of a survey's data vector.

    That is linear below the scale and logarithmic above it, so a polynomial can follow the mean.

    Attributes:
        scales: (bins,), the scale of each bin, or 0 for a bin that is not transformed.
        centre: (bins,), the data vector at which a covariance matrix is propagated. `fit` sets it
            to the fiducial mean in the transformed bins, and to 0 in the others.
    """

    scales: np.ndarray
    centre: np.ndarray

    @staticmethod
    def fit(table: SimulationTable, prior: Prior) -> Transform:
        """Choose the scales from the training rows, by the criterion of Box & Cox (1964).

        The gain of a scale is the RMS residual of a polynomial fit to the raw bin, over that of the
        transformed bin times the geometric mean of the inverse Jacobian. No bin is transformed
        unless those that gain hold a large fraction of the summed squared signal-to-noise ratio.
        """
        scales = np.zeros(table.statistics.shape[1])
        indices = np.flatnonzero(~table.is_covariance)
        sample = np.random.default_rng(0).permutation(len(indices))[:_MAX_SELECTION_ROWS]
        terms, indices = _build_terms(table, prior)[0][sample], indices[sample]
        values = table.statistics[indices] / table.tile_shares[table.tile[indices], None]
        low, median, high = np.quantile(abs(values), [0.01, 0.5, 0.99], axis=0)
        is_positive = (values < 0).mean(axis=0) < 0.25
        is_one_signed = is_positive | ((values > 0).mean(axis=0) < 0.25)
        bins = np.flatnonzero(is_one_signed & (median > 0) & (high > _MIN_DYNAMIC_RANGE * low))
        fitted = terms @ fit_least_squares(terms, values)
        signal = _compute_signal(values, fitted) * table.filled_bins()
        best_std = (values - fitted)[:, bins].std(axis=0) / _MIN_GAIN
        values = values[:, bins]
        # Below the resolution of a count, a logarithm would only isolate the zeros.
        resolution = np.where(values != 0, abs(values), np.inf).min(axis=0, initial=np.inf)
        min_scale = np.where((values == 0).any(axis=0), resolution, 0)
        if table.covariance_matrix is not None:
            given_std = np.sqrt(np.diag(table.covariance_matrix))[bins]
            min_scale = np.maximum(min_scale, _MIN_SCALE_SIGMAS * given_std)
        for factor in _SCALE_FACTORS:
            scale = np.maximum(factor * median[bins], min_scale)
            transformed = np.arcsinh(values / scale)
            fitted = terms @ fit_least_squares(terms, transformed)
            log_slopes = np.log(scale * np.cosh(fitted))
            std = (transformed - fitted).std(axis=0) * np.exp(log_slopes.mean(axis=0))
            low, high = np.quantile(log_slopes, [0.01, 0.99], axis=0)
            is_better = (std < best_std) & (high - low > np.log(_MIN_DYNAMIC_RANGE))
            scales[bins[is_better]] = scale[is_better]
            best_std[is_better] = std[is_better]
            signal[bins[is_better]] = _compute_signal(transformed, fitted)[is_better]
        scales *= table.filled_bins()
        if signal[scales > 0].sum() <= _MIN_SIGNAL_FRACTION * signal.sum():
            return Transform(np.zeros_like(scales), np.zeros_like(scales))
        bins, fiducial_mean = np.flatnonzero(scales), np.zeros_like(scales)
        values = table.statistics[:, bins] / table.tile_shares[table.tile, None] / scales[bins]
        fiducial_mean[bins] = scales[bins] * _fit_means(table, prior, values)[2]
        return Transform(scales, fiducial_mean)

    def apply(self, data: np.ndarray) -> np.ndarray:
        """Return the transformed (..., bins) data vectors of whole surveys."""
        result, bins = np.array(data, float), self.scales > 0
        if bins.any():
            result[..., bins] = np.arcsinh(result[..., bins] / self.scales[bins])
        return result

    def invert(self, transformed: np.ndarray) -> np.ndarray:
        """Return the (..., bins) data vectors that `apply` maps to these."""
        result, bins = np.array(transformed, float), self.scales > 0
        result[..., bins] = np.sinh(result[..., bins]) * self.scales[bins]
        return result

    def compute_jacobian(self, data: np.ndarray) -> np.ndarray:
        """Return the derivative of each transformed bin at (..., bins) data vectors."""
        return 1 / np.where(self.scales > 0, np.hypot(data, self.scales), 1)

    def propagate_covariance(self, matrix: np.ndarray) -> np.ndarray:
        """Return the transformed (bins, bins) covariance matrix, linearised at `centre`."""
        jacobian = self.compute_jacobian(self.centre)
        return matrix * np.outer(jacobian, jacobian)

    def apply_to_table(self, table: SimulationTable, prior: Prior) -> SimulationTable:
        """Return a table whose rows add up to transformed surveys.

        A tile scatters more than its survey, so transforming it directly would bias the mean. Each
        row is instead expanded about the survey's fitted mean: its residual enters linearly, and
        the nonlinear remainder is that of a residual of the survey's size. For a row that is a
        whole survey this is `apply`. A covariance matrix is propagated at `centre`.
        """
        bins = self.scales > 0
        if not bins.any():
            return table
        scales, fractions = self.scales[bins], table.tile_shares[table.tile, None]
        values = table.statistics[:, bins] / fractions / scales
        tile_mean, survey_mean, _ = _fit_means(table, prior, values)
        residuals, slopes = values - tile_mean, 1 / np.hypot(survey_mean, 1)
        survey_residuals = residuals * np.sqrt(fractions / table.area_factor)
        transformed = np.arcsinh(survey_mean + survey_residuals)
        statistics = table.statistics.astype(float)
        statistics[:, bins] = fractions * (transformed + slopes * (residuals - survey_residuals))
        matrix = table.covariance_matrix
        if matrix is not None:
            matrix = self.propagate_covariance(matrix)
        return replace(table, statistics=statistics, covariance_matrix=matrix)


def _compute_signal(values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return each bin's squared signal-to-noise ratio over the design."""
    variance = values.var(axis=0)
    return fitted.var(axis=0) / ((values - fitted).var(axis=0) + 1e-12 * variance + 1e-200)


def _build_terms(table: SimulationTable, prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows' polynomial terms and tile indicators, and the fiducial terms."""
    points, tile = table.parameters[~table.is_covariance], table.tile[~table.is_covariance]
    basis = build_plain_basis(points, prior)
    indicators = np.eye(len(table.tile_shares))[tile]
    return np.c_[basis(points)[:, 1:], indicators], basis(prior.fiducial[None])[0, 1:]


def _fit_means(
    table: SimulationTable, prior: Prior, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the mean of (maps, bins) values as sinh(polynomial + tile offset), by quasi-likelihood.

    Returns the mean of each row's own tile, the mean of the survey at each row's parameters, and
    the mean of the survey at the fiducial point.
    """
    is_training, fractions = ~table.is_covariance, table.tile_shares
    terms, fiducial_terms = _build_terms(table, prior)
    training = values[is_training]
    coefficients = fit_least_squares(terms, np.arcsinh(training))
    for _ in range(_MEAN_ITERATIONS):
        fitted = terms @ coefficients
        step = fit_least_squares(terms, (training - np.sinh(fitted)) / np.cosh(fitted))
        coefficients += step / abs(terms @ step).max(axis=0).clip(1)
    polynomial, offsets = np.split(coefficients, [len(fiducial_terms)])
    trend = terms[:, : len(polynomial)] @ polynomial
    tile_mean, survey_mean = np.empty((2, *values.shape))
    tile_mean[is_training] = np.sinh(terms @ coefficients)
    pairs = zip(fractions, offsets, strict=True)
    survey_mean[is_training] = sum(fraction * np.sinh(trend + offset) for fraction, offset in pairs)
    if table.is_covariance.any():
        tile = table.tile[table.is_covariance]
        means = average_by_label(tile, values[table.is_covariance])
        tile_mean[table.is_covariance] = means[tile]
        survey_mean[table.is_covariance] = fractions @ means
    return tile_mean, survey_mean, fractions @ np.sinh(fiducial_terms @ polynomial + offsets)
