"""Named parameters, their joint prior, and the coordinates that emulators use."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy.linalg import qr
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from massmap.utils.errors import InputError

# Rounding moves each entry of a published correlation matrix by up to this much (two decimals).
_MAX_ROUNDING_ERROR = 0.005
_MIN_EIGENVALUE = 1e-6  # a mode with under 0.1% of the marginal sigma counts as having none
# This puts 64% of a design in the central quarter of its range, and 15% in the outer half.
_CENTRAL_SLOPE = 0.35
_MIN_PROBABILITY = 1e-12  # keeps probabilities off 0 and 1, where a normal quantile is infinite


@dataclass(frozen=True)
class Correlation:
    """Correlations between parameters whose priors are Gaussian, before those are cut.

    Attributes:
        names: The parameters. Each keeps the mean and the sigma of its `Parameter`.
        matrix: Their correlation matrix. It may be singular, as for fully correlated parameters.
    """

    names: tuple[str, ...]
    matrix: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        size, subject = len(self.names), f"the correlation matrix of {', '.join(self.names)}"
        if [np.size(row) for row in self.matrix] != [size] * size:
            raise InputError(f"{subject} must have shape ({size}, {size})")
        matrix = np.array(self.matrix, float)
        errors = np.r_[(matrix - matrix.T).ravel(), matrix.diagonal() - 1]
        if not (abs(errors) <= _MAX_ROUNDING_ERROR).all():
            raise InputError(f"{subject} must be finite and symmetric, with a diagonal of 1")
        if (lowest := np.linalg.eigvalsh(matrix)[0]) < -size * _MAX_ROUNDING_ERROR:
            raise InputError(
                f"{subject} has the eigenvalue {lowest:.3g}; it must be positive semi-definite"
            )
        object.__setattr__(self, "names", tuple(self.names))
        object.__setattr__(self, "matrix", tuple(map(tuple, ((matrix + matrix.T) / 2).tolist())))

    def select_names(self, names: Collection[str]) -> Correlation:
        """Return the marginal block of the parameters that are in `names`."""
        indices = [index for index, name in enumerate(self.names) if name in names]
        rows = tuple(tuple(self.matrix[i][j] for j in indices) for i in indices)
        return Correlation(tuple(self.names[index] for index in indices), rows)

    def compute_factor(self) -> np.ndarray:
        """Return a square F with F F^T = `matrix`, whose rank is its number of nonzero columns.

        Those columns belong to linearly independent parameters, which determine the others.
        """
        values, vectors = np.linalg.eigh(self.matrix)
        # A negative eigenvalue measures the rounding error, which also makes small positive ones.
        is_kept = values > max(_MIN_EIGENVALUE, -2 * values[0])
        modes = vectors[:, is_kept] * np.sqrt(values[is_kept])
        modes /= np.linalg.norm(modes, axis=1, keepdims=True)
        # The weights break ties between pivots by index, so that round-off does not choose.
        *_, order = qr(modes.T * np.linspace(1, 0.9, len(modes)), pivoting=True)
        pivots = np.sort(order[: is_kept.sum()])
        rows = modes[pivots] @ modes.T
        factor = np.zeros_like(vectors)
        factor[:, pivots] = np.linalg.solve(np.linalg.cholesky(rows[:, pivots]), rows).T
        return factor


@dataclass(frozen=True)
class Parameter:
    """A parameter whose prior is flat between two bounds, or a Gaussian that is cut at them.

    Attributes:
        name: The parameter's name in settings, tables and chains.
        low, high: The bounds of the prior, which are inclusive. Equal bounds fix the parameter.
        fiducial: The value at which a forecast is made.
        mean: The mean of a Gaussian prior before it is cut, or None for a flat prior.
        sigma: The standard deviation of a Gaussian prior before it is cut, or None for a flat one.
        is_nuisance: Whether it is only marginalised over, and gets no figure of merit.
        is_calibration: Whether it is a nuisance that is known so well that its effect is linear.
        is_nonlinear: Whether it is a nuisance so wide that emulators give it their highest degree.
    """

    name: str
    low: float
    high: float
    fiducial: float
    mean: float | None = None
    sigma: float | None = None
    is_nuisance: bool = False
    is_calibration: bool = False
    is_nonlinear: bool = False

    def __post_init__(self) -> None:
        if not -np.inf < self.low <= self.high < np.inf:
            raise InputError(
                f"the prior on {self.name} runs from {self.low:g} to {self.high:g}; give a finite "
                "lower bound and then a higher one"
            )
        is_incomplete = (self.mean is None) != (self.sigma is None)
        if is_incomplete or (self.sigma is not None and self.sigma <= 0):
            raise InputError(f"a Gaussian prior on {self.name} needs a mean, and a sigma above 0")

    @property
    def is_fixed(self) -> bool:
        """Whether the prior holds the parameter at one value, although simulations may vary it."""
        return self.low == self.high

    def quantile(self, probability: np.ndarray) -> np.ndarray:
        """Return the values below which the prior has these probabilities."""
        if self.mean is None or self.sigma is None:
            return self.low + (self.high - self.low) * probability
        below, above = ndtr((np.array([self.low, self.high]) - self.mean) / self.sigma)
        values = self.mean + self.sigma * ndtri(below + (above - below) * probability)
        return values.clip(self.low, self.high)

    def concentrate_design[T: (float, np.ndarray)](self, uniform_values: T) -> T:
        """Map uniform draws to training values, which are denser mid-range if `is_nonlinear`.

        A polynomial is most accurate where its design is dense, and data put a wide shift near 0.
        """
        if not self.is_nonlinear:
            return uniform_values
        middle, half_width = (self.low + self.high) / 2, (self.high - self.low) / 2
        x = (uniform_values - middle) / half_width
        return middle + half_width * (_CENTRAL_SLOPE * x + (1 - _CENTRAL_SLOPE) * x**7)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """Return the log density within the bounds, up to a constant."""
        if self.mean is None or self.sigma is None:
            return np.zeros_like(values)
        return -0.5 * ((values - self.mean) / self.sigma) ** 2


@lru_cache(maxsize=16)
def get_sobol_points(dimensions: int, log2_points: int, seed: int = 0) -> np.ndarray:
    """Return 2^`log2_points` Sobol points. A longer sequence starts with the shorter one."""
    points = qmc.Sobol(dimensions, rng=seed).random_base2(log2_points)
    points = points.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    points.flags.writeable = False
    return points


@dataclass(frozen=True)
class Prior:
    """Priors on named parameters, which may be correlated, and cut to a range of S_8.

    Arrays of points have the shape (points, parameters), with the columns in the order of `names`.

    Attributes:
        parameters: The parameters, each with its own prior.
        s8_range: The minimum and the maximum S_8 that the prior allows, or None for no such cut.
        correlations: Disjoint blocks of correlated Gaussian priors. All others are independent.
    """

    parameters: tuple[Parameter, ...]
    s8_range: tuple[float, float] | None = None
    correlations: tuple[Correlation, ...] = ()

    def __post_init__(self) -> None:
        if len(set(self.names)) < len(self.names) or any("," in name for name in self.names):
            raise InputError(f"the parameters are {self.names}; give distinct names without commas")
        if self.s8_range and not self.derives_s8:
            raise InputError("a cut in S_8 needs the parameters Omega_m and sigma_8; remove it")
        gaussian = [p.name for p in self.parameters if p.sigma and not p.is_fixed]
        correlated = [name for block in self.correlations for name in block.names]
        for name in correlated:
            if name not in gaussian or correlated.count(name) > 1:
                raise InputError(
                    f"{name} is correlated, so it needs a Gaussian prior and must be in one block"
                )

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each parameter."""
        return tuple(parameter.name for parameter in self.parameters)

    @property
    def fiducial(self) -> np.ndarray:
        """The values of the parameters at which a forecast is made."""
        return np.array([parameter.fiducial for parameter in self.parameters])

    @cached_property
    def box(self) -> np.ndarray:
        """The lower and the upper bound of each parameter: (2, parameters)."""
        return np.array([(parameter.low, parameter.high) for parameter in self.parameters]).T

    @cached_property
    def derives_s8(self) -> bool:
        """Whether S_8 follows from the parameters, without being one of them."""
        positive = {parameter.name for parameter in self.parameters if parameter.low > 0}
        return {"Omega_m", "sigma_8"} <= positive and "S_8" not in self.names

    @property
    def all_names(self) -> tuple[str, ...]:
        """The parameters' names, followed by S_8 where it is derived."""
        return (*self.names, "S_8") if self.derives_s8 else self.names

    @cached_property
    def is_free(self) -> np.ndarray:
        """True for each parameter that is not fixed."""
        return np.array([not parameter.is_fixed for parameter in self.parameters])

    @cached_property
    def free(self) -> Prior:
        """The prior of the parameters that are not fixed, which alone are reported."""
        return self.select_names([p.name for p in self.parameters if not p.is_fixed])

    @cached_property
    def correlation_factor(self) -> np.ndarray:
        """F, of shape (parameters, sampled parameters), where F F^T is the correlation matrix."""
        return self._square_factor[:, self.is_sampled]

    @cached_property
    def is_sampled(self) -> np.ndarray:
        """True for each parameter that is neither fixed nor determined by correlated ones."""
        return np.asarray(self._square_factor.any(axis=0))

    @cached_property
    def sampled(self) -> Prior:
        """The prior of the parameters that samplers vary, which is never singular."""
        return self.select_names(np.array(self.names)[self.is_sampled].tolist())

    def select_names(self, names: Collection[str]) -> Prior:
        """Return the prior without the parameters that are not in `names`."""
        blocks = [b.select_names(names) for b in self.correlations if set(b.names) & set(names)]
        parameters = tuple(parameter for parameter in self.parameters if parameter.name in names)
        return replace(self, parameters=parameters, correlations=tuple(blocks))

    def expand_points(self, sampled_points: np.ndarray) -> np.ndarray:
        """Return points of the `sampled` prior with a column for every parameter."""
        points = np.tile(self.box[0], (len(sampled_points), 1)).astype(float)
        points[:, self.is_sampled] = sampled_points
        if (is_dependent := self.is_free & ~self.is_sampled).any():
            points[:, is_dependent] = self._correlate(self._whiten(points))[:, is_dependent]
        return points

    @property
    def headline(self) -> tuple[str, ...]:
        """The parameters that rank pipelines: (Omega_m, sigma_8), or else the first two."""
        pair = tuple(name for name in self.free.names if name in ("Omega_m", "sigma_8"))
        primary = tuple(p.name for p in self.free.parameters if not p.is_nuisance)
        return pair if len(pair) == 2 else primary[:2]

    @property
    def amplitude(self) -> str:
        """The parameter whose error is quoted first: S_8, or else the first headline one."""
        return "S_8" if "S_8" in self.free.all_names else self.headline[0]

    def with_derived(self, points: np.ndarray) -> np.ndarray:
        """Return the points with a column for each of `all_names`."""
        return np.column_stack([points, self._compute_s8(points)]) if self.derives_s8 else points

    def inputs(self, points: np.ndarray) -> np.ndarray:
        """Return the points in the emulators' input coordinates.

        Where S_8 is derived, ln Omega_m and ln S_8 replace Omega_m and sigma_8, since lensing
        statistics are nearly power laws in Omega_m and S_8.
        """
        inputs = np.array(points, float)
        if self.derives_s8:
            columns = self._s8_columns
            inputs.T[columns] = np.log(points[:, columns[0]]), np.log(self._compute_s8(points))
        return inputs

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return True for each point that the prior allows."""
        is_inside = ((self.box[0] <= points) & (points <= self.box[1])).all(axis=1)
        if self.s8_range:
            amplitude = self._compute_s8(points.clip(*self.box))
            is_inside &= (self.s8_range[0] <= amplitude) & (amplitude <= self.s8_range[1])
        return is_inside

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log prior at each point, up to a constant; -inf outside the prior."""
        terms = [p.log_density(column) for p, column in zip(self.parameters, points.T, strict=True)]
        total = np.sum(terms, axis=0)
        if self.correlations:
            total = np.sum(terms, axis=0, where=~self._is_correlated[:, None])
            normals = self._whiten(points)[:, self._is_correlated[self.is_sampled]]
            total -= 0.5 * (normals**2).sum(axis=1)
        return np.where(self.contains(points), total, -np.inf)

    def grid(self, log2_points: int, seed: int = 0) -> np.ndarray:
        """Return up to 2^`log2_points` quasi-random points that follow the prior."""
        points = self._compute_quantiles(get_sobol_points(len(self.names), log2_points, seed))
        return points[self.contains(points)]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one random point from the prior."""
        while True:
            points = self._compute_quantiles(rng.random((1, len(self.names))))
            if self.contains(points)[0]:
                return points[0]

    def from_inputs(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inverse of `inputs`, and the prior's log density in those coordinates."""
        points, log_jacobian = inputs.copy(), 0.0
        if self.derives_s8:
            omega_m, s_8 = np.exp(inputs.T[self._s8_columns])
            sigma_8 = s_8 / np.sqrt(omega_m / 0.3)
            points.T[self._s8_columns] = omega_m, sigma_8
            log_jacobian = np.log(omega_m * sigma_8)
        return points, self.log_density(points) + log_jacobian

    @cached_property
    def _s8_columns(self) -> list[int]:
        return [self.names.index("Omega_m"), self.names.index("sigma_8")]

    def _compute_s8(self, points: np.ndarray) -> np.ndarray:
        """Return S_8 = sigma_8 sqrt(Omega_m / 0.3), the amplitude that lensing measures best."""
        omega_m, sigma_8 = points.T[self._s8_columns]
        return sigma_8 * np.sqrt(omega_m / 0.3)

    def _compute_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        pairs = zip(self.parameters, probabilities.T, strict=True)
        points = np.column_stack([parameter.quantile(column) for parameter, column in pairs])
        if self.correlations:  # these are not cut here, so callers reject those out of bounds
            normals = ndtri(probabilities[:, self.is_sampled].clip(_MIN_PROBABILITY))
            points = np.where(self._is_correlated, self._correlate(normals), points)
        return points

    @cached_property
    def _square_factor(self) -> np.ndarray:
        factor = np.diag(self.is_free.astype(float))
        for block in self.correlations:
            indices = [self.names.index(name) for name in block.names]
            factor[np.ix_(indices, indices)] = block.compute_factor()
        return factor

    @cached_property
    def _is_correlated(self) -> np.ndarray:
        return np.isin(self.names, [name for block in self.correlations for name in block.names])

    @cached_property
    def _mean_and_sigma(self) -> np.ndarray:
        return np.array([(p.mean or 0.0, p.sigma or 1.0) for p in self.parameters]).T

    def _correlate(self, normals: np.ndarray) -> np.ndarray:
        """Map standard normal coordinates to points. Only correlated columns are meaningful."""
        mean, sigma = self._mean_and_sigma
        return mean + sigma * (normals @ self.correlation_factor.T)

    def _whiten(self, points: np.ndarray) -> np.ndarray:
        """Return the inverse of `_correlate`, from the sampled columns of `points`."""
        mean, sigma = self._mean_and_sigma
        offsets = ((points - mean) / sigma)[:, self.is_sampled]
        return offsets @ np.linalg.inv(self.correlation_factor[self.is_sampled]).T
