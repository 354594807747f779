"""Models with Gaussian noise, whose posteriors are known without any emulator."""

import numpy as np
from scipy.stats import qmc

from massmap import Parameter, Prior, SimulationTable


def build_flat_prior(count):
    return Prior(tuple(Parameter(f"p{i}", -1, 1, 0) for i in range(count)))


def compute_std(samples):
    return np.sqrt(np.diag(samples.covariance))


def compute_grid_level(likelihood, grid, truth):
    """Return the mass of a flat prior's `grid` at which the likelihood exceeds that at `truth`."""
    values = likelihood(np.r_[grid, [truth]])
    return np.average(values[:-1] > values[-1], weights=np.exp(values[:-1] - values.max()))


class LinearToy:
    """Data = slopes @ parameters + unit noise, on nodes in [-1, 1]^p."""

    def __init__(self, rng, bins=12, parameters=3, strength=3.5, nodes=25):
        self.rng, self.prior = rng, build_flat_prior(parameters)
        self.names, self.fiducial = list(self.prior.names), np.zeros(parameters)
        self.nodes = 2 * qmc.LatinHypercube(parameters, rng=rng).random(nodes) - 1
        self.slopes = strength * rng.standard_normal((bins, parameters))

    @property
    def posterior_covariance(self):
        return np.linalg.inv(self.slopes.T @ self.slopes)

    def mean(self, points):
        return np.asarray(points) @ self.slopes.T

    def draw_noise(self, *shape):
        return self.rng.standard_normal((*shape, len(self.slopes)))

    def observe(self, points):
        return self.mean(points) + self.draw_noise(*np.shape(points)[:-1])

    def build_table(self, realisation_count, covariance_count=0, shared_fraction=0.0, **options):
        """All nodes have `shared_fraction` of a realisation's variance in common."""
        points = self.nodes.repeat(realisation_count, axis=0)
        labels = np.arange(len(points)) % realisation_count
        noise = shared_fraction**0.5 * self.draw_noise(realisation_count)[labels]
        noise += (1 - shared_fraction) ** 0.5 * self.draw_noise(len(points))
        labels = labels if shared_fraction else np.arange(len(points))
        return SimulationTable.of(
            self.names,
            np.r_[points, np.zeros((covariance_count, len(self.names)))],
            np.r_[self.mean(points) + noise, self.draw_noise(covariance_count)],
            sky=np.r_[labels, -1 - np.arange(covariance_count)],
            is_covariance=np.arange(len(points) + covariance_count) >= len(points),
            **options,
        )

    def build_tiled_table(self, tile_count, cone_count, covariance_count):
        """A survey's tiles are independent, but all tiles of a simulated cone share a realisation.

        That makes half of a tile's variance, and shape noise the rest. All nodes share both.
        """

        def draw_tiles(count):
            return (self.draw_noise(count, 1) + self.draw_noise(count, tile_count)) / np.sqrt(
                2 * tile_count
            )

        training = self.mean(self.nodes)[:, None, None] / tile_count + draw_tiles(cone_count)
        node, cone, tile = np.indices(training.shape[:3]).reshape(3, -1)
        extra_cone, extra_tile = np.indices((covariance_count, tile_count)).reshape(2, -1)
        extra = draw_tiles(covariance_count).reshape(len(extra_cone), -1)
        return SimulationTable.of(
            self.names,
            np.r_[self.nodes[node], np.zeros((len(extra), len(self.names)))],
            np.r_[training.reshape(len(node), -1), extra],
            sky=np.r_[cone, cone_count + extra_cone],
            tile=np.r_[tile, extra_tile],
            is_covariance=np.arange(len(node) + len(extra)) >= len(node),
        )


class CurvedToy(LinearToy):
    """The same with a quadratic term for every pair of parameters."""

    def __init__(self, rng, bins, parameters, strength, nodes):
        super().__init__(rng, bins, parameters, strength, nodes)
        self.curvature = 0.15 * strength * rng.standard_normal((parameters**2, bins))

    def mean(self, points):
        points = np.asarray(points)
        products = (points[..., None] * points[..., None, :]).reshape(*points.shape[:-1], -1)
        return super().mean(points) + products @ self.curvature
