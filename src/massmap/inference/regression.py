"""Polynomial bases, and Bayesian linear regression with priors chosen by the evidence."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from massmap.inference.prior import Prior
from massmap.utils.jit import kernel

# A calibration multiplies only this many other parameters, the first, which limits the term count.
_LEADING_PARAMETERS = 2
FLAT_VARIANCE = 1e6  # a prior variance, over the noise's, that constrains nothing
_HYPERPRIOR_STD = 4.0  # of each log hyperparameter; at 2 the benchmark's pure noise gains 12%


@dataclass(frozen=True, eq=False)
class Basis:
    """Products of Hermite polynomials in the prior's standardised inputs.

    These are nearly uncorrelated over a design, so the linear terms keep the mean slopes whatever
    else is fitted. The constant comes first, and then one linear term for each parameter.

    Attributes:
        prior: The prior, whose `inputs` are the coordinates of the polynomials.
        centre, scale: The mean and the standard deviation of each input over the design.
        exponents: (terms, parameters), the degree of each term in each parameter.
    """

    prior: Prior
    centre: np.ndarray
    scale: np.ndarray
    exponents: np.ndarray

    @staticmethod
    def from_points(points: np.ndarray, prior: Prior, max_degree: int, max_terms: float) -> Basis:
        """Return the basis of the highest degree within these limits; it is at least linear."""
        inputs, degree = prior.inputs(points), max_degree
        exponents = _list_exponents(prior, degree)
        while len(exponents) > max_terms and degree > 1:
            degree -= 1
            exponents = _list_exponents(prior, degree)
        return Basis(prior, inputs.mean(axis=0), inputs.std(axis=0), exponents)

    def add_lensing_terms(self, degree: int) -> Basis:
        """Add the terms that lensing needs, even if many parameters keep the basis's degree low.

        A statistic changes far more with S_8 and Omega_m than with anything else, so those keep
        this degree, alone and beside any one other parameter. Every effect also scales with S_8.
        A parameter that `is_nonlinear` keeps `degree` in the same way.
        """
        if not self.prior.derives_s8 or self.degrees.max() >= degree:
            return self
        leading = [self.prior.names.index(name) for name in ("Omega_m", "sigma_8")]
        leading += [i for i, p in enumerate(self.prior.parameters) if p.is_nonlinear]
        other_degree = np.delete(self.exponents, leading, axis=1).sum(axis=1)
        is_calibration = [parameter.is_calibration for parameter in self.prior.parameters]
        can_grow = (other_degree <= 1) & ~self.exponents[:, is_calibration].any(axis=1)
        steps = np.eye(len(is_calibration), dtype=int)[leading]
        parts = [self.exponents, self.exponents + steps[1]]
        grown = self.exponents[can_grow]
        for _ in range(degree - self.degrees.max()):
            grown = np.concatenate([grown + step for step in steps])
            parts.append(grown)
        exponents = np.concatenate(parts)
        _, first = np.unique(exponents, axis=0, return_index=True)
        return replace(self, exponents=exponents[np.sort(first)])

    def __len__(self) -> int:
        return len(self.exponents)

    @property
    def degrees(self) -> np.ndarray:
        """The total degree of each term."""
        return self.exponents.sum(axis=1)

    def standardise(self, points: np.ndarray) -> np.ndarray:
        """Return the inputs at these points, with zero mean and unit variance over the design."""
        return (self.prior.inputs(points) - self.centre) / self.scale

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Return the value of each term at each point, shape (points, terms)."""
        inputs = np.ascontiguousarray(self.standardise(points).T)
        return _compute_hermite_products(inputs, self.exponents).T


def _list_exponents(prior: Prior, degree: int) -> np.ndarray:
    """Return the exponents of every term up to `degree`; a calibration enters only linearly."""
    count = len(prior.parameters)
    calibrations = [i for i, parameter in enumerate(prior.parameters) if parameter.is_calibration]
    others = [i for i in range(count) if i not in calibrations]
    terms: list[tuple[int, ...]] = [(), *((i,) for i in range(count))]
    for total in range(2, degree + 1):
        terms += combinations_with_replacement(others, total)
    if degree > 1:
        terms += [(i, j) for i in calibrations for j in others[:_LEADING_PARAMETERS]]
    return np.array([[term.count(i) for i in range(count)] for term in terms])


@kernel
def _compute_hermite_products(inputs: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return each term at (parameters, points) inputs, with unit variance for normal inputs."""
    max_degree = exponents.max()
    hermite = np.ones((max_degree + 1, *inputs.shape))
    hermite[1] = inputs
    for n in range(1, max_degree):
        hermite[n + 1] = (inputs * hermite[n] - math.sqrt(n) * hermite[n - 1]) / math.sqrt(n + 1)
    values = np.ones((len(exponents), inputs.shape[1]))
    for term in range(len(exponents)):
        for parameter in range(len(inputs)):
            if exponents[term, parameter]:
                values[term] *= hermite[exponents[term, parameter], parameter]
    return values


def compute_posterior_covariance(
    gram: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return (gram + 1 / variances)^-1, and ln det(1 + gram variances)."""
    root = np.sqrt(variances)
    scale = np.outer(root, root)
    scaled = gram * scale
    scaled[np.diag_indices(len(gram))] += 1 + 1e-13 * np.diag(scaled)
    factor, _ = lapack.dpotrf(scaled, lower=True)
    inverse_factor, _ = lapack.dtrtri(factor, lower=True)
    return inverse_factor.T @ inverse_factor * scale, 2 * np.log(np.diag(factor)).sum()


def fit_ard_variances(
    terms: np.ndarray,
    gram: np.ndarray,
    values: np.ndarray,
    structure: np.ndarray,
    start: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Return each coefficient's prior variance, over the noise's, at the maximum of the evidence.

    A term that only fits noise gets a tiny variance, which removes it (MacKay 1992).

    Args:
        terms, gram: (rows, terms), and its product with itself.
        values: (rows,), with independent noise of one unknown variance.
        structure: (terms, hyperparameters). The log variances are its product with those.
            A term that has no hyperparameter is never shrunk.
        start: The mean of the hyperprior.
        penalty: A factor on the evidence's complexity penalty. A term survives only if its squared
            significance exceeds this.
    """
    moments = terms.T @ values
    squares = values @ values
    row_count = len(values)
    is_free = ~structure.any(axis=1)

    def compute_variances(hyperparameters: np.ndarray) -> np.ndarray:
        return np.where(is_free, FLAT_VARIANCE, np.exp((structure @ hyperparameters).clip(-40, 25)))

    def compute_cost(hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
        variances = compute_variances(hyperparameters)
        covariance, log_determinant = compute_posterior_covariance(gram, variances)
        coefficients = covariance @ moments
        noise = max(squares - coefficients @ moments, 1e-12 * squares, 1e-300) / row_count
        determined = 1 - np.diag(covariance) / variances
        gradient = penalty * determined - coefficients**2 / noise / variances
        offsets = (hyperparameters - start) / _HYPERPRIOR_STD
        value = (row_count * np.log(noise) + penalty * log_determinant + offsets @ offsets) / 2
        return value, gradient @ structure / 2 + offsets / _HYPERPRIOR_STD

    options = {"gtol": 0.02, "ftol": 0, "maxfun": 80}
    result = minimize(compute_cost, start, jac=True, method="L-BFGS-B", options=options)
    return compute_variances(result.x)
