"""The Gaussian-process emulator, which predicts a data vector between the simulated nodes.

Inputs and outputs are standardised. The covariance of the node means is
a^2 exp(-sum_d (x_d - x'_d)^2 / 2 l_d^2) + 1 + s^2: the constant stands for the unknown mean, and
s is at least the error of a node's mean. It may be more, since simulations also err in ways that
all their realisations share. The hyperparameters are theta = (ln l_1 ... ln l_p, ln a, ln s).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import fmin_l_bfgs_b

from massmap.inference.likelihood import MAX_MARGIN, SimulatedRange
from massmap.utils.arrays import to_finite_array
from massmap.utils.errors import InputError
from massmap.utils.jit import kernel

# Lengths below the nodes' spacing would only fit noise. Long ones, with a large amplitude, make
# the kernel a polynomial; the longest switch a parameter off.
_LENGTH_BOUNDS = np.log([0.7, 1e3])
_AMPLITUDE_BOUNDS = np.log([1e-3, 1e2])
_NOISE_BOUNDS = 1e-4, 2.0  # keeps the covariance invertible; the outputs have a variance of 1
_TOLERANCE = 1e9  # in machine epsilons: the optimiser stops at a relative fall in cost of 2e-7
_MAX_NODES = 2000  # a fit costs the cube of the node count
# Few nodes mark their range only roughly: one of the 25 of cosmo-SLICS lies 29% of the others'
# range beyond them. So the margin is this many mean node spacings, up to this fraction.
_MARGIN_SPACINGS, _MAX_SPARSE_MARGIN = 8, 1 / 3


@dataclass(frozen=True)
class NodeData:
    """Inputs (nodes, p), node means (nodes,), and the standard error of a mean, at most 1."""

    x: np.ndarray
    y: np.ndarray
    error: float


def fit_theta(data: NodeData, start: np.ndarray | None = None) -> tuple[np.ndarray, float]:
    """Return the theta of maximum marginal likelihood, and the negative log likelihood there."""
    p = data.x.shape[1]
    noise_bounds = np.log(np.maximum(_NOISE_BOUNDS, data.error))
    if start is None:
        start = np.log([*[3.0] * p, 1.0, max(data.error, 0.1)])
    theta, cost, _ = fmin_l_bfgs_b(
        _compute_cost,
        start,
        args=(data.x, data.y),
        bounds=[*[_LENGTH_BOUNDS] * p, _AMPLITUDE_BOUNDS, noise_bounds],
        factr=_TOLERANCE,
        pgtol=1e-2,
    )
    return theta, cost


def _compute_kernel(theta: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the noise-free kernel between two sets of inputs, shape (len(a), len(b))."""
    squares = (a[:, None] - b) ** 2 @ np.exp(-2 * theta[:-2])
    return np.exp(2 * theta[-2] - squares / 2) + 1


def _build_covariance(theta: np.ndarray, data: NodeData) -> np.ndarray:
    """Return the covariance of the node means, shape (nodes, nodes)."""
    return _compute_kernel(theta, data.x, data.x) + np.exp(2 * theta[-1]) * np.eye(len(data.x))


def predict_gp(theta: np.ndarray, data: NodeData, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of the noise-free function at (n, p) inputs `x`."""
    cross_covariance = _compute_kernel(theta, data.x, x)
    weights = np.linalg.solve(_build_covariance(theta, data), cross_covariance)
    variance = np.exp(2 * theta[-2]) + 1 - (weights * cross_covariance).sum(axis=0)
    return data.y @ weights, variance.clip(1e-12)


@kernel
def _sum_kernels(
    points: np.ndarray, nodes: np.ndarray, stretch: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return sum_k weights[b, k] exp(sum_d stretch[b, d] (points[n, d] - nodes[k, d])^2): [n, b].

    The inner loops run over a block of points, so that they vectorise for any number of bins.
    """
    (count, p), bin_count = points.shape, len(weights)
    sums = np.empty((count, bin_count))
    for first in range(0, count, 128):
        size = min(128, count - first)
        totals, squares, exponent = np.zeros((bin_count, size)), np.empty((p, size)), np.empty(size)
        for k in range(len(nodes)):
            for d in range(p):
                for i in range(size):
                    squares[d, i] = (points[first + i, d] - nodes[k, d]) ** 2
            for b in range(bin_count):
                for i in range(size):
                    exponent[i] = stretch[b, 0] * squares[0, i]
                for d in range(1, p):
                    factor = stretch[b, d]
                    for i in range(size):
                        exponent[i] += factor * squares[d, i]
                weight = weights[b, k]
                for i in range(size):
                    totals[b, i] += weight * _approximate_exp(exponent[i])
        for i in range(size):
            for b in range(bin_count):
                sums[first + i, b] = totals[b, i]
    return sums


@kernel
def _approximate_exp(x: float) -> float:
    """Return exp(x / 64)^64 for x <= 0 by a series, to 1e-14; libm's exp does not vectorise."""
    t = max(x, -40.0) / 64
    tail = 1 / 120 + t * (1 / 720 + t * (1 / 5040 + t / 40320))
    return (1 + t * (1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * tail))))) ** 64


@kernel
def _compute_cost(theta: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the negative log marginal likelihood, and its gradient."""
    n, p = x.shape
    signal, noise = np.exp(2 * theta[p]), np.exp(2 * theta[p + 1])
    stretch = np.exp(-2 * theta[:p])
    rbf, covariance = np.empty((n, n)), np.empty((n, n))
    for i in range(n):
        for j in range(i + 1):
            square = 0.0
            for d in range(p):
                square += stretch[d] * (x[i, d] - x[j, d]) ** 2
            rbf[i, j] = signal * np.exp(-square / 2)
            covariance[i, j] = covariance[j, i] = rbf[i, j] + 1
        covariance[i, i] += noise
    inverse, log_determinant = _invert_in_place(covariance)
    alpha = np.zeros(n)
    for i in range(n):
        for j in range(n):
            alpha[i] += inverse[i, j] * y[j]

    cost = log_determinant / 2
    gradient = np.zeros(p + 2)
    for i in range(n):
        cost += alpha[i] * y[i] / 2
        diagonal = inverse[i, i] - alpha[i] ** 2
        gradient[p] += diagonal * signal
        gradient[p + 1] += diagonal * noise
        for j in range(i):
            term = (inverse[i, j] - alpha[i] * alpha[j]) * rbf[i, j]
            gradient[p] += 2 * term
            for d in range(p):
                gradient[d] += term * stretch[d] * (x[i, d] - x[j, d]) ** 2
    return cost, gradient


@kernel
def _invert_in_place(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverse and ln det by Gauss-Jordan; LAPACK's overhead dominates at 25 rows."""
    n, log_determinant = len(matrix), 0.0
    for k in range(n):
        pivot = max(matrix[k, k], 1e-14)
        log_determinant += np.log(pivot)
        matrix[k, k] = 1
        row = matrix[k] / pivot
        for i in range(n):
            factor, target = matrix[i, k], matrix[i]
            target[k] = 0
            for j in range(n):
                target[j] -= factor * row[j]
        for j in range(n):
            matrix[k, j] = row[j]
    return matrix, log_determinant


@dataclass(frozen=True)
class _BinProcess:
    """The process of one bin, which models (value - centre) / scale, or that of its logarithm."""

    data: NodeData
    theta: np.ndarray
    cost: float
    centre: float
    scale: float
    is_logarithmic: bool

    @staticmethod
    def fit(x: np.ndarray, samples: np.ndarray, is_logarithmic: bool) -> _BinProcess:
        node_count, count = samples.shape
        means = samples.mean(axis=1)
        deviations = samples - means[:, None]
        values, jacobian = means, np.ones(node_count)
        if is_logarithmic:
            deviations = deviations / means[:, None]
            values, jacobian = np.log(means), means
        # A realisation's offset at all nodes, as with shared seeds, is not noise of a node.
        deviations -= deviations.mean(axis=0)
        error = np.sqrt((deviations**2).sum() / (node_count - 1) / max(count - 1, 1) / count)
        scale = max(values.std(), error, 1e-12 * abs(values).max()) or 1.0
        data = NodeData(x, (values - values.mean()) / scale, error / scale)
        theta, cost = fit_theta(data)
        cost += np.log(scale * jacobian).sum()
        return _BinProcess(data, theta, cost, values.mean(), scale, is_logarithmic)

    def rescale(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the value and the standard error for a standardised mean and variance."""
        value = self.centre + self.scale * mean
        error = self.scale * np.sqrt(variance)
        return (np.exp(value), np.exp(value) * error) if self.is_logarithmic else (value, error)


class Emulator:
    """An emulator of a data vector between simulated cosmologies (nodes), from `Emulator.fit`.

    Each bin has its own Gaussian process, whose radial basis function kernel has a separate length
    scale for each parameter.
    """

    def __init__(self, centre: np.ndarray, scale: np.ndarray, bins: Sequence[_BinProcess]):
        self._centre, self._scale, self._bins = centre, scale, bins
        theta = np.array([b.theta for b in bins])
        solutions = [np.linalg.solve(_build_covariance(b.theta, b.data), b.data.y) for b in bins]
        alpha = np.array([b.scale * solution for b, solution in zip(bins, solutions, strict=True)])
        self._x = bins[0].data.x
        names = [f"parameter {index}" for index in range(len(centre))]
        margin = np.clip(_MARGIN_SPACINGS / len(self._x), MAX_MARGIN, _MAX_SPARSE_MARGIN)
        self._range = SimulatedRange.from_nodes(names, centre + scale * self._x, margin)
        self._stretch = -0.5 * np.exp(-2 * theta[:, :-2])
        self._weights = np.exp(2 * theta[:, -2:-1]) * alpha
        self._constant = alpha.sum(axis=1) + [b.centre for b in bins]
        self._is_logarithmic = np.array([b.is_logarithmic for b in bins])

    @staticmethod
    def fit(parameters: ArrayLike, samples: ArrayLike) -> Emulator:
        """Maximise each bin's marginal likelihood over all realisations.

        A bin that is positive throughout is modelled in its logarithm if that is the more likely.

        Args:
            parameters: (nodes, p). Pass them in coordinates where the statistic is smooth.
            samples: (nodes, realisations, bins). Realisations may share seeds across nodes.
        """
        x = to_finite_array("parameters", parameters)
        y = to_finite_array("samples", samples)
        if x.ndim != 2 or y.ndim != 3 or len(x) != len(y) or not y.size:
            raise InputError(
                f"parameters has shape {x.shape} and samples {y.shape}; give (nodes, p) and "
                "(nodes, realisations, bins)"
            )
        if not x.shape[1] + 2 <= len(x) <= _MAX_NODES:  # a slope and its error need p + 2
            raise InputError(
                f"there are {len(x)} nodes for {x.shape[1]} parameters; the emulator needs "
                f"{x.shape[1] + 2} to {_MAX_NODES}"
            )
        if not np.ptp(x, axis=0).all():
            raise InputError("a parameter has the same value at every node; remove its column")
        centre, scale = x.mean(axis=0), x.std(axis=0)
        x = np.ascontiguousarray((x - centre) / scale)
        bins = []
        for column in y.transpose(2, 0, 1):
            forms = (False, True) if (column > 0).all() else (False,)
            fits = (_BinProcess.fit(x, column, form) for form in forms)
            bins.append(min(fits, key=lambda b: b.cost))
        return Emulator(centre, scale, bins)

    def predict(self, points: ArrayLike, *, extrapolate: bool = False) -> np.ndarray:
        """Return the mean data vector at (n, p) points, shape (n, bins).

        A point beyond the nodes by over a tenth of their range (up to a third, for few nodes)
        raises InputError, unless `extrapolate` is set.
        """
        x = self._standardise(points, extrapolate)
        means = _sum_kernels(x, self._x, self._stretch, self._weights)
        means += self._constant
        return np.exp(means, out=means, where=self._is_logarithmic)

    def error(self, points: ArrayLike, *, extrapolate: bool = False) -> np.ndarray:
        """Return the processes' standard deviation of `predict`, shape (n, bins)."""
        x = self._standardise(points, extrapolate)
        return np.transpose([b.rescale(*predict_gp(b.theta, b.data, x))[1] for b in self._bins])

    @property
    def node_noise(self) -> np.ndarray:
        """The standard deviation of the node means about the smooth function: (nodes, bins)."""
        variances = [np.full(len(self._x), np.exp(2 * b.theta[-1])) for b in self._bins]
        pairs = zip(self._bins, variances, strict=True)
        return np.transpose([b.rescale(b.data.y, variance)[1] for b, variance in pairs])

    def leave_one_out(self, *, refit: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's prediction from the others, and its `error`: (nodes, bins) each.

        Without `refit` the hyperparameters stay those of all nodes: quicker, and optimistic.
        """
        results = []
        for b in self._bins:
            left_out = []
            for node, x in enumerate(self._x):
                other_x, other_y = np.delete(self._x, node, 0), np.delete(b.data.y, node)
                others = NodeData(other_x, other_y, b.data.error)
                theta = fit_theta(others, b.theta)[0] if refit else b.theta
                left_out.append(np.ravel(predict_gp(theta, others, x[None])))
            results.append(b.rescale(*np.transpose(left_out)))
        predictions, errors = np.transpose(results, (1, 2, 0))
        return predictions, errors

    def _standardise(self, points: ArrayLike, extrapolate: bool) -> np.ndarray:
        x = np.atleast_2d(to_finite_array("points", points))
        if x.shape[1:] != self._centre.shape:
            raise InputError(f"points has shape {x.shape}; give (n, {len(self._centre)})")
        if not extrapolate:
            self._range.require_contains(x)
        return np.ascontiguousarray((x - self._centre) / self._scale)
