"""The sensitivity of the held-out estimator to its tuned constants, on toys with exact answers."""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.linalg import toeplitz
from threadpoolctl import threadpool_limits
from timing import print_header, print_row

from massmap import HeldOut
from massmap.inference.samples import Samples, compute_figure_of_merit

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from toys import CurvedToy, LinearToy, compute_grid_level

ALTERNATIVES = {
    "compression._FOLD_COUNT": (3, 20),
    "compression._NEIGHBOUR_COUNT": (0, 4),
    "compression._INFORMATION_RIDGE": (0.1, 10),
    "compression.NOISE_MARGIN": (0.8, 2),
    "polynomial_emulator._MAX_DEGREE": (2, 5),
    "polynomial_emulator._COMPLEXITY_PENALTY": (0.5, 8),
    "polynomial_emulator._PENALTY_AREA_FACTOR": (0, 100),
    "polynomial_emulator._MAX_UNSHRUNK_NOISE": (0, 10),
    "regression._HYPERPRIOR_STD": (2, 8),
    "covariance._SLOPE_PRIOR_STD": (0.1, 1),
    "training_set._ROWS_PER_CUBIC_TERM": (6, 100),
    "held_out._ERROR_POINT_COUNT": (16, 256),
}
STUDY_COUNT, MOCK_COUNT, BIN_COUNT = 6, 15, 40
# Neighbouring bins have a correlation of 0.7. An invertible mixing leaves the posterior exact.
MIXING = np.linalg.cholesky(toeplitz(0.7 ** np.arange(BIN_COUNT))).T


def _compute_fom(grid, log_likelihood):
    return compute_figure_of_merit(Samples.weighted(grid, log_likelihood).covariance)


def _score_design(rng, node_count, realisation_count, shared_fraction, area_factor):
    """Return the forecast's figure of merit over the exact one, and each mock's credible level."""
    toy = CurvedToy(rng, BIN_COUNT, 2, area_factor**-0.5, node_count)
    table = toy.build_table(
        realisation_count, shared_fraction=shared_fraction, area_factor=area_factor
    )
    estimator = HeldOut.fit(replace(table, statistics=table.statistics @ MIXING), toy.prior)
    grid, levels = toy.prior.grid(11), []
    exact = _compute_fom(grid, -area_factor * (toy.mean(grid) ** 2).sum(axis=1) / 2)
    for truth in rng.uniform(-1, 1, (MOCK_COUNT, 2)):
        data = (toy.mean(truth) + toy.draw_noise() / np.sqrt(area_factor)) @ MIXING
        levels.append(compute_grid_level(estimator.likelihood(data), grid, truth))
    return _compute_fom(grid, estimator.forecast()(grid)) / exact, levels


def _score_pure_noise(rng):
    """Return the figure of merit over the prior's, for a large survey and no signal."""
    toy = LinearToy(rng, BIN_COUNT, 2, 0, 200)
    forecast = HeldOut.fit(toy.build_table(1, area_factor=1000), toy.prior).forecast()
    grid = toy.prior.grid(11)
    return _compute_fom(grid, forecast(grid)) / _compute_fom(grid, 0.0)


def _score_estimator():
    """Return one row of the table. Every row has the same simulations and mocks."""
    rng, ratios, levels = np.random.default_rng(0), [], []
    for design in (25, 10, 0.5, 1), (300, 1, 0, 1), (2000, 1, 0, 10):
        scores = [_score_design(rng, *design) for _ in range(STUDY_COUNT)]
        ratios.append(np.mean([ratio for ratio, _ in scores]))
        levels += [study_levels for _, study_levels in scores]
    ratios.append(np.mean([_score_pure_noise(rng) for _ in range(STUDY_COUNT)]))
    coverage = [f"{np.mean(np.less(levels, level)):.0%}" for level in (0.68, 0.95)]
    return [f"{ratio:.2f}" for ratio in ratios] + coverage


def run_constants():
    """Vary one constant at a time, and report the figure of merit over exact, and coverage."""
    designs = "25 nodes", "300 nodes", "Area x10", "Pure noise"
    print_header("Tuned constants", "Constant", *designs, "Inside 68%", "Inside 95%")
    with threadpool_limits(1):
        print_row("Defaults", *_score_estimator())
        for name, values in ALTERNATIVES.items():
            for value in values:
                with patch(f"massmap.inference.{name}", value):
                    print_row(f"{name.split('.')[1]} = {value}", *_score_estimator())
