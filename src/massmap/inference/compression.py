"""Cross-fitted linear compression of a data vector (MOPED; Heavens, Jimenez & Lahav 2000)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression

from massmap.inference.covariance import estimate_dof
from massmap.inference.training_set import SurveyRows, TrainingSet, fit_least_squares, solve_gram
from massmap.utils.errors import InputError

_FOLD_COUNT = 10  # each fold's weights use 90% of the rows; 20 folds gain 1% in the benchmark
_NEIGHBOUR_COUNT = 2  # the benchmark's figure of merit is up to 11% lower with 0, and 4% with 4
# The largest singular value of (m, n) unit noise is about sqrt(m) + sqrt(n), with a standard
# deviation near 0.5. This factor on it adds at least 3 of those, once that sum exceeds 5.
NOISE_MARGIN = 1.3
_MAX_CURVATURE_MODES = 40  # limits the cost, since the emulator fits each summary separately
_INFORMATION_RIDGE = 1.0  # the Fisher information at which one map equals the design's own width
_JITTER = 1e-4  # of a bin's variance; keeps copies of a bin invertible
_RELATIVE_TOLERANCE = 1e-9  # smaller ratios count as zero; far above float64 round-off


class Whitening:
    """The eigenvectors of a covariance, after each bin is conditioned on its neighbours.

    Adjacent bins carry most of a statistic's correlation, which few coefficients describe. Without
    that part, the noisy eigenvalues are easier to correct.

    Attributes:
        axes: (bins, bins), the matrix that decorrelates data.
        variances: (bins,), the variance along each axis, in ascending order.
    """

    def __init__(self, covariance: np.ndarray):
        innovations = _build_innovation_filter(covariance)
        self.variances, vectors = np.linalg.eigh(innovations @ (innovations @ covariance).T)
        self.axes = (innovations.T @ vectors).astype(np.float32)

    def build_matrix(self, variances: np.ndarray) -> np.ndarray:
        """Return the matrix that whitens data which have `variances` along the axes."""
        return self.axes / np.sqrt(variances.clip(1e-6 * variances.mean()))


def _cross_validate_variances(
    whitenings: Sequence[Whitening], held_out: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the variance along each axis, measured on each whitening's held-out residuals.

    Sample eigenvalues are overdispersed, and some are zero if bins outnumber samples. These are
    not. Isotonic regression on the eigenvalues' order removes their noise.
    """
    pairs = zip(whitenings, held_out, strict=True)
    squares = sum(((residuals @ whitening.axes) ** 2).sum(axis=0) for whitening, residuals in pairs)
    return isotonic_regression(squares / sum(map(len, held_out))).x


def _build_innovation_filter(covariance: np.ndarray) -> sparse.csr_array:
    """Return the map from bins to their unit-variance residuals, given the preceding bins."""
    bin_count = len(covariance)
    width = _NEIGHBOUR_COUNT + 1
    padded = np.eye(bin_count + _NEIGHBOUR_COUNT)
    padded[_NEIGHBOUR_COUNT:, _NEIGHBOUR_COUNT:] = covariance + _JITTER * np.eye(bin_count)
    window = np.arange(bin_count)[:, None] + np.arange(width)
    precisions = np.linalg.inv(padded[window[:, :, None], window[:, None, :]])
    weights = precisions[:, -1] / np.sqrt(precisions[:, -1, -1:])
    entries = weights.ravel(), (np.arange(bin_count).repeat(width), window.ravel())
    return sparse.csr_array(entries)[:, _NEIGHBOUR_COUNT:]


@dataclass(frozen=True, eq=False)
class Compression:
    """The linear compression of a data vector to a few summaries.

    There is one for each parameter's slope, and one for each significant mode of curvature. The
    realisations are split into folds, and each is compressed with weights fitted to the others.

    Attributes:
        weights: (bins, summaries), the mean of the folds' weights, which compresses new data.
        cross_fitted: The compressed training set.
    """

    weights: np.ndarray
    cross_fitted: TrainingSet

    @staticmethod
    def fit(training: TrainingSet) -> Compression:
        """Fit the weights of each fold. Every bin of the training set must vary."""
        if not np.ptp(training.rows.values, axis=0).any():
            raise InputError("the statistic is the same at every node; it can constrain nothing")
        folds = _Folds(training)
        whiteners = folds.fit_whiteners()
        directions = folds.select_directions(whiteners[0])
        slopes = [(directions @ fitted).T for fitted in folds.coefficients]
        weights = [w @ (w.T @ s) for w, s in zip(whiteners, slopes, strict=True)]
        max_count = max(1, int(estimate_dof(training, folds.residuals) / 2))
        by_fold = _align_weights(weights, slopes, max_count) / folds.std[:, None]
        return Compression(by_fold.mean(axis=0), folds.compress(by_fold))


class _Folds:
    """The least-squares fit of every bin without each fold, in the bin's standard deviations."""

    def __init__(self, training: TrainingSet):
        self._training = training
        rows = training.rows
        self._fold_count = min(_FOLD_COUNT, len(rows.realisations))
        self._terms = training.plain_basis(rows.points)
        weight = rows.weight[:, None]
        fitted = self._terms @ fit_least_squares(self._terms, rows.values, weight)
        self.residuals = rows.values - fitted
        self.std = self._compute_bin_std()
        self._values = (rows.values - rows.values.mean(axis=0)) / self.std
        correlation = rows.realisations.estimate_correlation(self.residuals)
        self._gls_terms = rows.realisations.decorrelate(self._terms * weight, correlation)
        self._gls_values = rows.realisations.decorrelate(self._values * weight, correlation)
        self.coefficients = [
            fit_least_squares(self._gls_terms[others], self._gls_values[others])
            for others in (self._get_folds(rows) != fold for fold in range(self._fold_count))
        ]

    def _get_folds(self, rows: SurveyRows) -> np.ndarray:
        return rows.realisations.labels % self._fold_count

    def _compute_bin_std(self) -> np.ndarray:
        training = self._training
        if training.covariance_matrix is not None:
            return np.sqrt(np.diag(training.covariance_matrix))
        noise = [training.covariance_rows.values] if training.covariance_rows else []
        std = np.sqrt(np.mean(np.concatenate([self.residuals, *noise]) ** 2, axis=0))
        min_std = _RELATIVE_TOLERANCE * training.rows.values.std(axis=0)
        if (std <= min_std).all():
            raise InputError("the statistics have no noise; give a covariance set or matrix")
        return std.clip(min_std)

    def fit_whiteners(self) -> list[np.ndarray]:
        """Return a (bins, bins) whitening matrix for each fold, fitted without that fold."""
        training = self._training
        if training.covariance_matrix is not None:
            given = Whitening(training.covariance_matrix / np.outer(self.std, self.std))
            return [given.build_matrix(given.variances)] * self._fold_count
        whitenings, held_out = [], []
        for fold in range(self._fold_count):
            residuals, folds = self._compute_residuals(fold)
            kept = residuals[folds != fold]
            whitenings.append(Whitening((kept.T @ kept / len(kept)).astype(float)))
            held_out.append(residuals[folds == fold])
        variances = _cross_validate_variances(whitenings, held_out)
        return [whitening.build_matrix(variances) for whitening in whitenings]

    def _compute_residuals(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's residual about the fit without `fold`, and each row's fold."""
        rows, covariance_set = self._training.rows, self._training.covariance_rows
        residuals = (self._values - self._terms @ self.coefficients[fold]) * rows.weight[:, None]
        folds = self._get_folds(rows)
        if covariance_set is None:
            return residuals, folds
        noise = covariance_set.values / self.std * covariance_set.weight[:, None]
        return np.r_[residuals, noise], np.r_[folds, self._get_folds(covariance_set)]

    def select_directions(self, whitener: np.ndarray) -> np.ndarray:
        """Return the combinations of polynomial terms to keep, shape (summaries, terms).

        These are the slopes, and the significant modes of curvature that the slopes do not span.
        """
        basis = self._training.plain_basis
        terms = self._gls_terms
        bin_count = len(whitener)
        linear_count = 1 + len(basis.prior.names)
        slopes = np.eye(len(basis))[1:linear_count]
        if len(basis) == linear_count or bin_count < linear_count:
            return slopes
        gram = terms.T @ terms
        whitened = self._gls_values @ whitener
        fitted = solve_gram(gram, terms.T @ whitened)
        noise = ((whitened - terms @ fitted) ** 2).sum() / bin_count / (len(terms) - len(gram))
        to_orthonormal = np.linalg.qr(terms, mode="r")
        curvature = to_orthonormal @ fitted
        spanned, _ = np.linalg.qr((slopes @ fitted).T)
        remainder = curvature[linear_count:] - curvature[linear_count:] @ spanned @ spanned.T
        modes, singular_values, _ = np.linalg.svd(remainder, full_matrices=False)
        threshold = NOISE_MARGIN * np.sqrt(noise) * np.sqrt(remainder.shape).sum()
        modes = modes[:, singular_values > threshold][:, :_MAX_CURVATURE_MODES]
        curved = modes.T @ to_orthonormal[linear_count:]
        return np.r_[slopes, curved / np.sqrt(gram[1, 1])]

    def compress(self, by_fold: np.ndarray) -> TrainingSet:
        """Return the training set with each row compressed by the weights of its own fold."""
        training = self._training
        mean = by_fold.mean(axis=0)

        def compress_rows(rows: SurveyRows, centre: np.ndarray) -> SurveyRows:
            values, folds = rows.values - centre, self._get_folds(rows)
            summaries = np.empty((len(rows), by_fold.shape[2]))
            for fold, weights in enumerate(by_fold):
                summaries[folds == fold] = values[folds == fold] @ weights
            return replace(rows, values=summaries + centre @ mean)

        rows = compress_rows(training.rows, training.rows.values.mean(axis=0))
        if covariance_set := training.covariance_rows:  # its mean is zero already
            covariance_set = compress_rows(covariance_set, np.zeros(len(mean)))
        return replace(training.project(mean), rows=rows, covariance_rows=covariance_set)


def _align_weights(
    weights: list[np.ndarray], slopes: list[np.ndarray], max_count: int
) -> np.ndarray:
    """Mix each fold's weights so that all folds have the same parameter derivatives.

    The summaries then have about unit variance, and the most informative comes first.
    """
    fisher_matrices = [s.T @ w for s, w in zip(slopes, weights, strict=True)]
    eigenvalues, axes = np.linalg.eigh(np.mean(fisher_matrices, axis=0))
    rank = int((eigenvalues > _RELATIVE_TOLERANCE * eigenvalues.max()).sum())
    count = min(max_count, len(weights[0]), rank)
    eigenvalues, axes = eigenvalues[::-1][:count], axes[:, ::-1][:, :count]
    # Weak directions are mostly noise, and forcing those to agree would add it to the strong ones.
    ridge = _INFORMATION_RIDGE * np.eye(count)
    target = (np.diag(eigenvalues) + ridge) / np.sqrt(eigenvalues)
    mixings = [np.linalg.solve(axes.T @ f @ axes + ridge, target) for f in fisher_matrices]
    return np.array([w @ axes @ mixing for w, mixing in zip(weights, mixings, strict=True)])
