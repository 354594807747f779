"""The uncertainty of a held-out figure of merit due to the finite number of simulations."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import stats

from massmap.inference.held_out import HeldOut, build_forecast
from massmap.inference.samples import Samples
from massmap.inference.training_set import SurveyRows

_POINT_COUNT = 3000  # all replicates share them, so their 2% sampling error nearly cancels
# Each realisation's weight is 1 +/- this, and changes are rescaled to the standard bootstrap's 1.
# That one drops a third of the realisations, which would bias every replicate low.
_BOOTSTRAP_WEIGHT_STD = 0.5


def run_bootstrap(
    estimator: HeldOut,
    forecast: Samples,
    compute_foms: Callable[[Samples], np.ndarray],
    replicate_count: int,
    seed: int,
) -> np.ndarray:
    """Return the changes of log figures of merit under random weights: (replicates, figures).

    They are scaled to the standard deviation of repeated studies. One `seed` weights the
    realisations alike for every statistic of a study, which pairs their replicates. The slopes are
    not shrunk here, so one that the fit has removed still adds its uncertainty.
    """
    emulator, error = estimator.response.with_free_slopes, estimator.forecast_error
    rows, covariance_rows = emulator.training.rows, emulator.training.covariance_rows
    points = forecast.resampled(_POINT_COUNT)
    base = estimator.forecast()(points)

    def compute_log_foms(rng: np.random.Generator) -> np.ndarray:
        row_weights = _draw_row_weights(rows, rng), _draw_row_weights(covariance_rows, rng)
        likelihood = build_forecast(replace(emulator, row_weights=row_weights), error)
        return np.log(compute_foms(Samples.weighted(points, likelihood(points) - base)))

    streams = np.random.default_rng(seed).spawn(replicate_count)
    logs = np.array([compute_log_foms(rng) for rng in streams])
    count = len(rows.realisations)
    return (logs - logs.mean(axis=0)) / _BOOTSTRAP_WEIGHT_STD * np.sqrt(count / (count - 1))


def _draw_row_weights(rows: SurveyRows | None, rng: np.random.Generator) -> np.ndarray | float:
    """Draw a weight for each row, which all rows of one realisation share."""
    if rows is None:
        return 1.0
    signs = rng.choice([-1, 1], len(rows.realisations))
    return 1 + _BOOTSTRAP_WEIGHT_STD * signs[rows.realisations.labels]


def compute_interval(value: float, replicates: np.ndarray, realisation_count: int) -> list[float]:
    """Return 95% bounds on a positive `value`, from the log standard deviation of `replicates`."""
    dof = min(len(replicates), realisation_count) - 1
    half_width = stats.t.ppf(0.975, dof) * np.log(replicates).std(ddof=1)
    return [value * float(np.exp(-half_width)), value * float(np.exp(half_width))]
