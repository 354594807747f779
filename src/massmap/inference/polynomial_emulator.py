"""The polynomial emulator of compressed summaries: their mean, its error, and their covariance."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from massmap.inference.covariance import CovarianceModel
from massmap.inference.regression import (
    FLAT_VARIANCE,
    Basis,
    compute_posterior_covariance,
    fit_ard_variances,
)
from massmap.inference.training_set import TrainingSet, fit_least_squares, sum_by_label

_MAX_DEGREE, _MAX_TERMS = 4, 220  # limit the cost; a quartic in 6 parameters has 210 terms
_MAX_NODE_TERMS = 50  # with more nodes, the polynomial's misfit averages out like noise
_MAX_GROUPS = 200  # of realisations; so many measure the emulator's variance to 10%
# A term survives if its squared significance exceeds the penalty. The evidence's own, 1, keeps 32%
# of pure-noise terms, and 2 keeps 16%. Their spurious information grows with `relative_area`, so
# the penalty does too. Without that growth, the benchmark's pure noise doubles the figure of merit.
_COMPLEXITY_PENALTY, _PENALTY_AREA_FACTOR = 2.0, 20.0
# The quadratic is not shrunk if its noise totals less than this fraction of a survey's variance,
# which changes errors by under 5%. A large survey needs its small terms.
_MAX_UNSHRUNK_NOISE = 0.1
_MAX_ABSORBED_FRACTION = 0.9  # limits the correction of the residuals' variance to a factor of 10


@dataclass(frozen=True, eq=False)
class PolynomialEmulator:
    """A polynomial mean and a `CovarianceModel` about it, fitted to every row of a training set.

    The polynomial has more terms than the simulations may support, and the evidence shrinks each.
    With few nodes, each also has an offset, which absorbs the polynomial's misfit. The fit is by
    generalised least squares, so noise that rows share cancels from the slopes.

    Attributes:
        training: The simulations that were fitted.
        basis: The terms of the polynomial.
        terms: (rows, terms), the basis at each row, followed by any terms for the nodes.
        weight, correlation: Each row's root weight, and the correlation within a realisation.
        variances: (summaries, terms), the prior variance of each coefficient over the noise's.
        row_weights: The bootstrap weights of the training rows and of any covariance set.
    """

    training: TrainingSet
    basis: Basis
    terms: np.ndarray
    weight: np.ndarray
    correlation: float
    variances: np.ndarray
    row_weights: tuple[np.ndarray | float, np.ndarray | float] = (1.0, 1.0)

    @classmethod
    def fit(cls, training: TrainingSet) -> PolynomialEmulator:
        """Weight the rows by a least-squares fit, and then fit each summary's prior variances."""
        rows, nodes = training.rows, training.nodes
        _, residuals, covariance = fit_plain_basis(training)
        scales = covariance.compute_scales(rows.points)[:, : len(training.prior.headline)]
        weight = rows.weight / np.exp(np.log(scales).mean(axis=1))
        correlation = rows.realisations.estimate_correlation(residuals * weight[:, None])
        basis = Basis.from_points(rows.points, training.prior, _MAX_DEGREE, _MAX_TERMS)
        basis = basis.add_lensing_terms(_MAX_DEGREE)
        terms = basis(rows.points)
        if nodes.max() < min(_MAX_NODE_TERMS, len(rows) // 2):
            terms = np.c_[terms, np.eye(nodes.max() + 1)[nodes]]
        unfitted = cls(training, basis, terms, weight, correlation, np.empty(0))
        terms, values = unfitted._decorrelated
        structure, start = _build_prior_structure(basis, terms.shape[1])
        area = training.relative_area
        penalty = _COMPLEXITY_PENALTY * (1 + np.log1p(_PENALTY_AREA_FACTOR * area))
        fit_summary = partial(fit_ard_variances, terms, terms.T @ terms)
        variances = np.array([fit_summary(y, structure, start, penalty) for y in values.T])
        quadratic = np.flatnonzero(basis.degrees <= 2)
        term_noise = area * (1 - correlation)
        if training.area_factor > 1 and len(quadratic) * term_noise < _MAX_UNSHRUNK_NOISE:
            variances[:, quadratic] = FLAT_VARIANCE
        return replace(unfitted, variances=variances)

    @cached_property
    def with_free_slopes(self) -> PolynomialEmulator:
        """A copy of the fit in which no linear term is shrunk."""
        variances = self.variances.copy()
        variances[:, np.flatnonzero(self.basis.degrees == 1)] = FLAT_VARIANCE
        return replace(self, variances=variances)

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Return the mean summaries at (n, parameters) points in the simulated range."""
        self.training.simulated_range.require_contains(points)
        return self.basis(points) @ self._coefficients[: len(self.basis)] + self._centre

    @cached_property
    def covariance(self) -> CovarianceModel:
        """The covariance of a survey's summaries about their fitted mean."""
        residuals = self.training.rows.values - self._centre - self.terms @ self._coefficients
        covariance = CovarianceModel.fit(self.training, residuals, self._absorbed, self.row_weights)
        return covariance.shrink_correlations()  # the compression makes them nearly zero

    def compute_error(
        self, points: np.ndarray, relative_to: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the covariance of the error of `predict`, averaged over (n, parameters) points.

        It is measured from each realisation's influence on the fit, so it holds for any correlation
        within one. Shrunk terms add their own uncertainty. With a point `relative_to`, the error is
        that of the difference from the prediction there.
        """
        terms = self.basis(points)
        size = len(self.basis)
        if relative_to is not None:
            terms = terms - self.basis(relative_to[None])
        influence = self._group_influence[..., :size]
        influence = np.einsum("gck,nk->ngc", influence, terms, optimize=True)
        influence = influence.reshape(-1, influence.shape[-1]) / np.sqrt(1 - self._absorbed)
        shrunk = ((self._posteriors[:, :, :size] @ terms.T) ** 2).mean(axis=2) / self.variances
        error = influence.T @ influence / len(points)
        error += np.diag(self._noise_variance * shrunk.sum(axis=1))
        if relative_to is not None:
            return error
        if self.terms.shape[1] > size:
            error += np.diag(self._noise_variance * self.variances[:, -1])
        elif any(parameter.is_nuisance for parameter in self.basis.prior.parameters):
            scales = self.covariance.compute_scales(points)
            error += np.diag(self._misfit * (scales**2).mean(axis=0))
        # A few realisations can agree by chance, so their common offset gets a floor.
        count = len(self.training.rows.realisations)
        per_realisation = self.training.area_factor * self.covariance.matrix
        return error + 3 / (count + 2) * self.correlation / count * per_realisation

    @cached_property
    def _misfit(self) -> np.ndarray:
        """The variance of the polynomial's misfit, from different realisations at one point.

        In single maps it resembles noise, but it does not average out over a survey's tiles.
        """
        rows = self.training.rows
        point = np.unique(rows.points, axis=0, return_inverse=True)[1]
        order = np.argsort(point, kind="stable")
        first, second = order[:-1], order[1:]
        is_pair = point[first] == point[second]
        is_pair &= rows.realisations.labels[first] != rows.realisations.labels[second]
        if not is_pair.any():
            return np.zeros(rows.values.shape[1])
        scales = self.covariance.compute_scales(rows.points)
        residuals = (rows.values - self.predict(rows.points)) / scales
        shared = (residuals[first[is_pair]] * residuals[second[is_pair]]).mean(axis=0)
        return (shared + self._absorbed * (residuals**2).mean(axis=0)).clip(0)

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.training.rows.values.mean(axis=0)

    @cached_property
    def _decorrelated(self) -> tuple[np.ndarray, np.ndarray]:
        """The terms and the values, in rows whose noise is equal and independent."""
        rows = self.training.rows
        weight = (self.weight * np.sqrt(self.row_weights[0]))[:, None]
        decorrelate = partial(rows.realisations.decorrelate, correlation=self.correlation)
        return decorrelate(self.terms * weight), decorrelate((rows.values - self._centre) * weight)

    @cached_property
    def _posteriors(self) -> np.ndarray:
        """The coefficients' posterior covariance over the noise: (summaries, terms, terms)."""
        terms, _ = self._decorrelated
        gram = terms.T @ terms
        return np.array([compute_posterior_covariance(gram, v)[0] for v in self.variances])

    @cached_property
    def _coefficients(self) -> np.ndarray:
        terms, values = self._decorrelated
        return np.einsum("ckl,lc->kc", self._posteriors, terms.T @ values)

    @cached_property
    def _effective_term_count(self) -> np.ndarray:
        """For each summary, the number of coefficients that the data determine, not the prior."""
        return (1 - np.einsum("ckk->ck", self._posteriors) / self.variances).sum(axis=1)

    @cached_property
    def _absorbed(self) -> np.ndarray:
        """For each summary, the fraction of the rows' variance that the fit has absorbed."""
        return _compute_absorbed(self.training, self.correlation, self._effective_term_count)

    @cached_property
    def _decorrelated_residuals(self) -> np.ndarray:
        terms, values = self._decorrelated
        return values - terms @ self._coefficients

    @cached_property
    def _noise_variance(self) -> np.ndarray:
        """The residual variance of each summary in the decorrelated rows: (summaries,)."""
        dof = (len(self.terms) - self._effective_term_count).clip(1)
        return (self._decorrelated_residuals**2).sum(axis=0) / dof

    @cached_property
    def _group_influence(self) -> np.ndarray:
        """The change of each coefficient due to each group of rows: (groups, summaries, terms)."""
        terms, _ = self._decorrelated
        groups = self.training.rows.realisations.labels % _MAX_GROUPS
        pairs = zip(self._decorrelated_residuals.T, self._posteriors, strict=True)
        influence = [
            sum_by_label(groups, terms * r[:, None]) @ covariance for r, covariance in pairs
        ]
        return np.stack(influence, axis=1)


def fit_plain_basis(training: TrainingSet) -> tuple[np.ndarray, np.ndarray, CovarianceModel]:
    """Fit the plain basis by least squares; return the coefficients, residuals and covariance."""
    rows = training.rows
    terms = training.plain_basis(rows.points)
    coefficients = fit_least_squares(terms, rows.values, rows.weight[:, None])
    residuals = rows.values - terms @ coefficients
    correlation = rows.realisations.estimate_correlation(residuals)
    absorbed = _compute_absorbed(training, correlation, terms.shape[1])
    return coefficients, residuals, CovarianceModel.fit(training, residuals, absorbed)


def _compute_absorbed(
    training: TrainingSet, correlation: float, term_count: np.ndarray | int
) -> np.ndarray:
    """Return the fraction of the rows' variance that a fit of `term_count` terms absorbs."""
    shared = correlation / len(training.rows.realisations)
    independent = (1 - correlation) * term_count / len(training.rows)
    return np.clip(shared + independent, 0, _MAX_ABSORBED_FRACTION)


def _build_prior_structure(basis: Basis, terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `structure` and the `start` of `fit_ard_variances`.

    The constant is free. Each slope, and the nodes' offsets, have a variance of their own. That of
    a higher term is a factor for its degree, times a factor for each power of each parameter. So a
    summary that is linear in a parameter loses all of that parameter's higher terms together.
    """
    degrees = basis.degrees
    count = basis.exponents.shape[1]
    higher = np.arange(2, degrees.max() + 1)
    linear = np.eye(len(basis), count, k=-1)
    by_power = basis.exponents * (degrees > 1)[:, None]
    structure = np.zeros((terms, 2 * count + len(higher) + 1))
    structure[: len(basis), :-1] = np.c_[linear, by_power, degrees[:, None] == higher]
    structure[len(basis) :, -1] = 1
    return structure, np.r_[np.full(count, -3.0), np.zeros(count), -2.5 * higher, -5]
