"""The Gaussian-mixture proposal of the importance sampler."""

from dataclasses import dataclass

import numpy as np

from massmap.inference.samples import Samples

_MAX_COMPONENTS = 6  # limits the cost of the density, which is linear in their number
_SAMPLES_PER_DIMENSION = 20  # for each component; fixes its widths to 1 / sqrt(20) = 22%
_WIDENING = 0.3  # over the root of the dimensions, which costs about the same in any number
_UNIFORM_FRACTION = 0.2  # of the draws, spread over all modes so that a light one is still measured


class Mixture:
    """Gaussians fitted to slices of some samples along their first axis, with equal weights.

    The last one spans them all with wider tails, so that no region is left without proposals.
    """

    def __init__(self, samples: Samples):
        dimensions = samples.points.shape[1]
        count = int(samples.effective_size / (_SAMPLES_PER_DIMENSION * dimensions))
        parts = samples.slices(min(count, _MAX_COMPONENTS)) if count > 1 else [samples, samples]
        total = samples.covariance + 1e-14 * np.eye(dimensions)
        # A slice has few samples, so its covariance is shrunk toward the pooled one.
        pooled = np.mean([part.covariance for part in parts], axis=0) + 0.002 * total
        weight = 1 / (1 + dimensions**2 * len(parts) / samples.effective_size)
        covariances = [weight * part.covariance + (1 - weight + 1e-3) * pooled for part in parts]
        self._means = np.array([part.mean for part in (*parts, samples)])
        widening = 1 + _WIDENING / np.sqrt(dimensions)
        self._roots = widening * np.linalg.cholesky([*covariances, widening**4 * total])
        self._whiten = np.linalg.inv(self._roots)
        log_volumes = np.linalg.slogdet(np.sqrt(2 * np.pi) * self._roots)[1]
        self._log_norms = -log_volumes[:, None] - np.log(len(self._means))

    def draw_points(self, choices: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return one point for each uniform number in `choices` and each row of `normals`."""
        indices = (choices * len(self._means)).astype(int)
        points = np.empty_like(normals)
        for i, (mean, root) in enumerate(zip(self._means, self._roots, strict=True)):
            points[indices == i] = mean + normals[indices == i] @ root.T
        return points

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the normalised log density at each point."""
        scores = (points - self._means[:, None]) @ self._whiten.mT
        terms = self._log_norms - np.einsum("mnp,mnp->mn", scores, scores) / 2
        peak = terms.max(axis=0)
        return peak + np.log(np.exp(terms - peak).sum(axis=0))


@dataclass(frozen=True, eq=False)
class Proposal:
    """One `Mixture` for each mode of a posterior, and the fraction of the draws that each gets."""

    mixtures: tuple[Mixture, ...]
    fractions: np.ndarray

    @staticmethod
    def combine(*mixtures: Mixture) -> Proposal:
        """Return the proposal in which these mixtures have equal fractions."""
        return Proposal(mixtures, np.full(len(mixtures), 1 / len(mixtures)))

    def draw_points(self, choices: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return one point for each uniform number in `choices` and each row of `normals`."""
        if len(self.mixtures) == 1:
            return self.mixtures[0].draw_points(choices, normals)
        edges = np.r_[0, self.fractions.cumsum()]
        points = np.empty_like(normals)
        for mixture, low, high in zip(self.mixtures, edges[:-1], edges[1:], strict=True):
            rows = (low <= choices) & (choices < high)
            points[rows] = mixture.draw_points((choices[rows] - low) / (high - low), normals[rows])
        return points

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the normalised log density at each point."""
        return np.logaddexp.reduce(self._compute_log_terms(points))

    def refit(self, samples: Samples) -> Proposal:
        """Fit each mixture to the samples for which it is responsible (Cappé et al. 2008)."""
        if len(self.mixtures) == 1:
            return Proposal.combine(Mixture(samples))
        terms = self._compute_log_terms(samples.points)
        weights = samples.weights * np.exp(terms - np.logaddexp.reduce(terms))
        masses = weights.sum(axis=1)
        min_size = _SAMPLES_PER_DIMENSION * samples.points.shape[1] / 4
        mixtures = list(self.mixtures)
        for index in np.flatnonzero(masses):
            part = Samples(samples.points, weights[index] / masses[index])
            if part.effective_size > min_size:
                mixtures[index] = Mixture(part)
        fractions = (1 - _UNIFORM_FRACTION) * masses + _UNIFORM_FRACTION / len(masses)
        return Proposal(tuple(mixtures), fractions)

    def _compute_log_terms(self, points: np.ndarray) -> np.ndarray:
        densities = [mixture.compute_log_density(points) for mixture in self.mixtures]
        return np.log(self.fractions)[:, None] + densities
