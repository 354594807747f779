"""Goodness-of-fit and null tests, calibrated on simulations."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from massmap.inference.compression import NOISE_MARGIN, Whitening
from massmap.inference.covariance import KNOWN_COVARIANCE_DOF, CovarianceModel
from massmap.inference.likelihood import Likelihood
from massmap.inference.polynomial_emulator import fit_plain_basis
from massmap.inference.training_set import (
    RealisationGroups,
    SurveyRows,
    TrainingSet,
    fit_least_squares,
    solve_gram,
    sum_by_label,
)
from massmap.utils.record import Record

_FOLD_COUNT = 5  # each fold costs an eigendecomposition; the mocks use 80% of the rows
_MIN_COVARIANCE_DOF = 2  # one for a fold, and one for the covariance without it
_MOCK_COUNT = 2000  # for tiles, or for a covariance matrix; 20 of them have p < 0.01
_MAX_TILES_PER_MOCK = 32  # a sum of so many is nearly Gaussian
# For the training rows to replace a given matrix: they fix a variance to 14%, and their standard
# deviation matches it to 5%.
_MIN_REALISATIONS, _MAX_LOG_VARIANCE_RATIO = 100, 0.1
_MIN_SIGNAL = 1.0  # in sigma over the prior's width; a weaker direction is not a fitted one
_MIN_MISFIT = 0.3  # in sigma; a smaller misfit of the polynomial adds under 0.1 to the chi-squared
_VARIANCE_FLOOR = 0.003  # of a bin's variance, since a sparse count may not vary in some folds
_TAIL_SIZE = 25  # mocks; fixes the slope of the tail to 20%
_DERIVATIVE_STEP = 1e-3  # of the prior's width, over which the polynomial is linear to about 0.1%


@dataclass(frozen=True)
class Goodness(Record):
    """The outcome of a chi-squared test.

    Attributes:
        chi_squared: The chi-squared, corrected for the noise of an estimated covariance.
        dof: The degrees of freedom: the number of data points less the number of fitted parameters.
        p_value: The probability of a worse fit if the model is right.
        max_residual: The largest residual of any bin in standard deviations, where the p-value
            takes account of it too.
    """

    chi_squared: float
    dof: int
    p_value: float
    max_residual: float | None = None

    @staticmethod
    def of(t_squared: float, bins: int, samples: float, fitted: int = 0) -> Goodness:
        """Run Hotelling's test, for a covariance that has `samples` degrees of freedom."""
        dof = max(bins - fitted, 1)
        noise_dof = samples - bins + 1
        p_value = stats.f.sf(t_squared * noise_dof / (samples * dof), dof, noise_dof)
        return Goodness(float(t_squared * (noise_dof - 2) / samples), dof, float(p_value))


def compute_goodness_of_fit(
    likelihood: Likelihood, point: np.ndarray, fitted_count: int
) -> Goodness:
    """Test the likelihood's data against its mean at `point`, the best fit."""
    (chi_squared,) = likelihood.chi_squared(point[None])
    covariance_dof = likelihood.dof or KNOWN_COVARIANCE_DOF
    return Goodness.of(chi_squared, len(likelihood.data), covariance_dof, fitted_count)


def run_null_test(data: np.ndarray, simulated: np.ndarray) -> Goodness:
    """Test a (bins,) vector against (realisations, bins) independent simulations."""
    count = len(simulated)
    residual = data - simulated.mean(axis=0)
    matrix = np.atleast_2d(np.cov(simulated.T)) * (1 + 1 / count)
    return Goodness.of(residual @ np.linalg.solve(matrix, residual), len(data), count - 1)


@dataclass(frozen=True, eq=False)
class _TestStatistics:
    """The test statistics of a residual, without the directions that a fit can absorb.

    Attributes:
        whitener: (bins, bins), the inverse root of the regularised covariance.
        fitted: (bins, directions), the directions that are removed.
        amplitudes: (bins, directions), which gives a residual's amplitude along each.
        std: (bins,), the standard deviation of each bin.
    """

    whitener: np.ndarray
    fitted: np.ndarray
    amplitudes: np.ndarray
    std: np.ndarray

    def compute(self, residuals: np.ndarray) -> np.ndarray:
        """Return (n, 2): each residual's chi-squared, and its largest bin in sigma."""
        remainder = residuals - residuals @ self.amplitudes @ self.fitted.T
        chi_squared = ((remainder @ self.whitener) ** 2).sum(axis=1)
        return np.c_[chi_squared, abs(remainder / self.std).max(axis=1)]


class MisfitTest:
    """A test of a survey's residual against those of simulations, near a best-fitting point.

    The chi-squared finds a diffuse misfit, and the largest residual finds a few outlying bins. The
    simulations are split into folds, and each is measured with a mean and a covariance from the
    others, as a survey is. So the p-value needs no Gaussian noise or invertible covariance.

    Attributes:
        best_fit: (bins,), the predicted data vector at the point.
        errors: (bins,), the standard deviation of each bin at the point.
        is_calibrated: Whether enough simulations remain to measure a covariance without a fold.
    """

    def __init__(self, training: TrainingSet, point: np.ndarray):
        rng = np.random.default_rng(0)
        basis, prior = training.plain_basis, training.prior
        coefficients, residuals, covariance = fit_plain_basis(training)
        (self.best_fit,) = basis(point[None]) @ coefficients
        self.is_calibrated = covariance.dof >= _MIN_COVARIANCE_DOF
        row_scales, exponent = _cross_fit_scales(training, residuals)
        self.errors = covariance.std * covariance.compute_scales(point[None])[0] ** exponent
        steps = _DERIVATIVE_STEP * prior.grid(8).std(axis=0) * prior.correlation_factor.T
        changes = (basis(point + steps) - basis(point[None])) @ coefficients
        slopes = changes / _DERIVATIVE_STEP / self.errors
        units = covariance.std * np.sqrt(training.area_factor)
        residuals = residuals / row_scales / units
        _, _, from_rows = fit_plain_basis(
            replace(training, covariance_rows=None, covariance_matrix=None)
        )
        noise_ratio = np.median(from_rows.std / covariance.std) ** 2
        rows = _select_noise(training, covariance, noise_ratio, rng)
        terms = np.ones((len(rows), 1))
        if rows is training.rows:
            terms, units = basis(rows.points), units * row_scales
        # A prediction's error is an average of the simulations' noise, so it only rescales that.
        correlation = training.rows.realisations.estimate_correlation(residuals)
        (error,) = _compute_leverage(
            training.rows, basis(training.rows.points), basis(point[None]), correlation
        )
        self._inflation = np.sqrt(1 + training.area_factor * noise_ratio * error)
        tile_count = training.area_factor / np.mean(rows.to_survey**2)
        folds = rows.realisations.labels % min(_FOLD_COUNT, len(rows.realisations))
        mocks, held_out = [], np.empty(rows.values.shape)
        fitted = None
        for fold in range(folds.max() + 1):
            is_test = folds == fold
            noise = _compute_noise(rows, terms, is_test, units)
            std, whitener = _fit_whitener(noise[~is_test], rows.realisations.labels[~is_test])
            if fitted is None:
                fitted = _select_directions(training, slopes, residuals, noise[is_test], whitener)
            amplitudes = whitener @ np.linalg.pinv(whitener.T @ fitted).T
            self._statistics = _TestStatistics(whitener, fitted, amplitudes, std)
            surveys = _sum_tiles(noise[is_test], rows.realisations.labels[is_test], tile_count, rng)
            mocks.append(self._statistics.compute(surveys))
            held_out[is_test] = noise[is_test]
        self._mocks = np.concatenate(mocks)
        self._sample_size = rows.realisations.count_variance_rows(held_out)

    def evaluate(self, data: np.ndarray) -> Goodness:
        """Return the goodness of fit of a (bins,) data vector."""
        residual = (data - self.best_fit) / self.errors / self._inflation
        observed = self._statistics.compute(residual[None])
        median, upper = np.quantile(self._mocks, [0.5, 0.9], axis=0)
        scores = ((np.r_[observed, self._mocks] - median) / (upper - median)).max(axis=1)
        p_value = _compute_p_value(scores[0], scores[1:], self._sample_size)
        dof = len(data) - self._statistics.fitted.shape[1]
        chi_squared = observed[0, 0] * dof / self._mocks[:, 0].mean()
        return Goodness(float(chi_squared), dof, p_value, float(observed[0, 1]))


def _select_noise(
    training: TrainingSet, covariance: CovarianceModel, noise_ratio: float, rng: np.random.Generator
) -> SurveyRows:
    """Return the rows that show a survey's noise.

    Training rows replace a given matrix if their variance, `noise_ratio`, matches it, since
    they also show the tails. Otherwise the noise is Gaussian.
    """
    if training.covariance_matrix is None:
        return training.covariance_rows or training.rows
    is_matched = abs(np.log(max(noise_ratio, 1e-300))) < _MAX_LOG_VARIANCE_RATIO
    if is_matched and len(training.rows.realisations) >= _MIN_REALISATIONS:
        return training.rows
    variances, axes = np.linalg.eigh(covariance.correlation)
    draws = rng.standard_normal((_MOCK_COUNT, len(axes))) * np.sqrt(variances.clip(0))
    values = draws @ axes.T * np.sqrt(np.diag(training.covariance_matrix))
    ones = np.ones(_MOCK_COUNT)
    return SurveyRows(np.empty(0), values, RealisationGroups(np.arange(_MOCK_COUNT)), ones, ones)


def _cross_fit_scales(training: TrainingSet, residuals: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each row's scale of the noise from the other folds, and the exponent applied to them.

    The exponent maximises the held-out likelihood, so it is 0 where the scales only fit noise.
    """
    rows = training.rows
    folds = rows.realisations.labels % _FOLD_COUNT
    logs = np.empty(residuals.shape)
    for fold in np.unique(folds):
        covariance = CovarianceModel.fit(training, residuals, 0.0, (1.0 * (folds != fold), 1.0))
        logs[folds == fold] = np.log(covariance.compute_scales(rows.points[folds == fold]))

    def compute_cost(exponent: float) -> float:
        variances = ((residuals * np.exp(-exponent * logs)) ** 2).mean(axis=0)
        return (np.log(variances.clip(1e-300)) + 2 * exponent * logs.mean(axis=0)).sum()

    exponent = min((0.0, 0.5, 1.0), key=compute_cost)
    return np.exp(exponent * logs), exponent


def _compute_leverage(
    rows: SurveyRows, terms: np.ndarray, targets: np.ndarray, correlation: float
) -> np.ndarray:
    """Return the variance of a least-squares prediction at each row of `targets`.

    Its unit is the variance of all tiles together. `terms` is zero for a row that is left out.
    """
    weighted = terms * rows.weight[:, None] ** 2
    influence = solve_gram(weighted.T @ terms, weighted.T).T / rows.to_survey[:, None]
    by_group = sum_by_label(rows.realisations.labels, influence)
    covariance = (1 - correlation) * influence.T @ influence + correlation * by_group.T @ by_group
    return (targets @ covariance * targets).sum(axis=1)


def _compute_noise(
    rows: SurveyRows, terms: np.ndarray, is_test: np.ndarray, units: np.ndarray
) -> np.ndarray:
    """Return each row's residual about a fit without the test rows, at the size of its noise."""
    weight = (rows.weight * ~is_test)[:, None]
    residuals = rows.values - terms @ fit_least_squares(terms, rows.values, weight)
    noise = residuals * rows.to_survey[:, None] / units
    correlation = rows.realisations.estimate_correlation(noise)
    leverage = _compute_leverage(rows, terms * ~is_test[:, None], terms[is_test], correlation)
    noise[is_test] /= np.sqrt(1 + leverage * rows.to_survey[is_test] ** 2)[:, None]
    return noise


def _fit_whitener(noise: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's standard deviation, and a whitening matrix with a ridge of bins / rows."""
    sample_size = RealisationGroups(labels).count_variance_rows(noise)
    std = np.sqrt((noise**2).mean(axis=0) + _VARIANCE_FLOOR)
    whitening = Whitening((noise / std).T @ (noise / std) / len(noise))
    return std, whitening.build_matrix(whitening.variances + len(std) / sample_size) / std[:, None]


def _select_directions(
    training: TrainingSet,
    slopes: np.ndarray,
    residuals: np.ndarray,
    noise: np.ndarray,
    whitener: np.ndarray,
) -> np.ndarray:
    """Return (bins, directions): the constrained slopes, and the polynomial's own misfit.

    The misfit is the part of the residuals at a point that two disjoint sets of realisations share.
    Their difference is pure noise, and sets the threshold.
    """
    unit = np.sqrt(np.mean((noise @ whitener) ** 2))
    modes, singular_values, _ = np.linalg.svd(slopes @ whitener / unit, full_matrices=False)
    directions = [modes[:, singular_values > _MIN_SIGNAL].T @ slopes]
    labels = np.unique(training.rows.points, axis=0, return_inverse=True)[1]
    is_odd = training.rows.realisations.labels % 2 == 1
    counts = sum_by_label(labels, np.c_[is_odd, ~is_odd].astype(float))
    is_paired = counts.all(axis=1)
    if is_paired.sum() > len(training.plain_basis) + 1:
        odd, even = (
            sum_by_label(labels, residuals * half[:, None])[is_paired] / count[is_paired, None]
            for half, count in zip((is_odd, ~is_odd), counts.T, strict=True)
        )
        odd, even = odd - odd.mean(axis=0), even - even.mean(axis=0)
        total = odd + even
        modes, signal, _ = np.linalg.svd(total @ whitener, full_matrices=False)
        threshold = NOISE_MARGIN * np.linalg.norm((odd - even) @ whitener, 2)
        floor = _MIN_MISFIT * 2 * unit * np.sqrt(len(total) / training.area_factor)
        directions.append(modes[:, signal > max(threshold, floor)].T @ total)
    return np.concatenate(directions)[: len(whitener) - 1].T


def _sum_tiles(
    noise: np.ndarray, labels: np.ndarray, tile_count: float, rng: np.random.Generator
) -> np.ndarray:
    """Return mock surveys: normalised, randomly signed sums of rows of different realisations."""
    groups = RealisationGroups(labels)
    count = min(round(tile_count), len(groups) // 2, _MAX_TILES_PER_MOCK)
    if count < 2:
        return noise
    shape = _MOCK_COUNT // _FOLD_COUNT, count
    selected = rng.random((shape[0], len(groups))).argsort(axis=1)[:, :count]
    first = groups.sizes.cumsum() - groups.sizes
    indices = groups.labels.argsort()[first[selected] + rng.integers(groups.sizes[selected])]
    weights = np.zeros((shape[0], len(noise)))
    np.put_along_axis(weights, indices, rng.choice([-1, 1], shape) / np.sqrt(count), axis=1)
    return weights @ noise


def _compute_p_value(score: float, mocks: np.ndarray, sample_size: float) -> float:
    """Return the fraction of `mocks` above `score`, with an exponential tail for the highest.

    The mocks are worth `sample_size` independent ones. The tail's scale is marginalised over,
    which gives the Lomax distribution.
    """
    sample_size = min(sample_size, len(mocks))
    tail_size = min(_TAIL_SIZE, sample_size / 2)
    tail_fraction = tail_size / sample_size
    threshold = np.quantile(mocks, 1 - tail_fraction)
    if score <= threshold:
        return float(((mocks >= score).sum() + 0.5) / (len(mocks) + 1))
    scale = (mocks[mocks >= threshold] - threshold).mean()
    return float(tail_fraction * (1 + (score - threshold) / (tail_size * scale)) ** -tail_size)
