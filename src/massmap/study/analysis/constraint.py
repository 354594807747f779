"""The posteriors and the checks of one pipeline."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from massmap.inference.bias import compute_shift
from massmap.inference.goodness import MisfitTest, compute_goodness_of_fit
from massmap.inference.held_out import HeldOut
from massmap.inference.in_sample import InSample
from massmap.inference.intervals import compute_interval, run_bootstrap
from massmap.inference.polynomial_emulator import fit_plain_basis
from massmap.inference.samples import Samples
from massmap.inference.tension import compute_error_modes
from massmap.inference.training_set import TrainingSet
from massmap.inference.validation import credible_levels, run_placebo_test
from massmap.results.constraint import (
    Constraint,
    Coverage,
    EmulatorErrors,
    Observed,
    VectorLayout,
    get_main_posterior,
)
from massmap.results.posterior import Posterior
from massmap.study.analysis.inputs import (
    PRECISE_ESS,
    AnalysisInputs,
    align_node_means,
    describe_preprocessing,
    screen_inputs,
)
from massmap.study.analysis.nuisances import compute_error_budget
from massmap.study.analysis.posteriors import (
    compute_edge_heights,
    compute_figures_of_merit,
    summarise_posterior,
)
from massmap.study.analysis.subsets import (
    analyse_band_subsets,
    analyse_scale_cuts,
    analyse_source_bins,
    list_bands_in_use,
)

ANALYSIS_STEP_COUNT = 6  # how many times `analyse_pipeline` reports its progress
_MAX_COMPRESSED_P_VALUE = 0.001  # adds at most this to the false-alarm rate of the full test


def analyse_observation(inputs: AnalysisInputs, data: np.ndarray, held_out: HeldOut) -> Observed:
    """Sample the held-out posterior of an observed data vector, and test its best fit.

    The test of the full vector ignores the directions that the parameters can absorb. Data that
    need parameters outside the prior fail in the compressed summaries instead.
    """
    prior, vector = inputs.prior, data[inputs.in_use]
    transform, likelihood = held_out.recentre_transform(vector), held_out.likelihood(vector)
    samples = inputs.draw_samples(likelihood, PRECISE_ESS)
    posterior = summarise_posterior(samples, prior)
    constrained = set(prior.free.names) - set(posterior.prior_only)
    assert samples.log_likelihood is not None
    best = samples.points[samples.log_likelihood.argmax()]
    compressed = compute_goodness_of_fit(likelihood, best, len(constrained))
    table = inputs.table.select(inputs.in_use)
    filled = table.filled_bins()
    transformed = transform.apply_to_table(table, prior).select(filled)
    test = MisfitTest(TrainingSet.from_table(transformed, prior), best)
    goodness = test.evaluate(transform.apply(vector)[filled])
    if not test.is_calibrated:
        goodness = compressed
    elif compressed.p_value < min(goodness.p_value, _MAX_COMPRESSED_P_VALUE):
        goodness = replace(goodness, p_value=compressed.p_value)
    transform = replace(transform, scales=transform.scales[filled])
    best_fit = transform.invert(test.best_fit)
    errors = test.errors / transform.compute_jacobian(best_fit)
    # S_8 and Omega_m, or else the headline parameters.
    names = list(dict.fromkeys((prior.free.amplitude, *prior.free.headline)))[:2]
    modes = {n: compute_error_modes(held_out.response, likelihood, samples, n) for n in names}
    return Observed(data, posterior, goodness, best_fit, errors, modes)


def analyse_pipeline(
    inputs: AnalysisInputs, on_step: Callable[[], None] = lambda: None
) -> Constraint:
    """Fit both estimators, and run every check. `on_step` is called `ANALYSIS_STEP_COUNT` times.

    The gains, which need the other pipelines, are left empty.
    """
    original = inputs
    inputs, failed_rows = screen_inputs(original)
    prior = inputs.prior
    max_steps = inputs.inference.max_steps
    table = inputs.table.select(inputs.in_use)
    used = inputs.in_use.copy()
    used[inputs.in_use] = table.filled_bins()
    held_out = HeldOut.fit(table, prior)
    forecast = inputs.draw_samples(held_out.forecast(), PRECISE_ESS)
    on_step()
    replicates = _bootstrap_figures_of_merit(inputs, held_out, forecast)
    on_step()
    rng = np.random.default_rng(inputs.seed)
    placebo_width, converged = run_placebo_test(table, prior, rng, max_steps)
    on_step()
    observed = None
    if inputs.observed is not None:
        observed = analyse_observation(inputs, inputs.observed, held_out)
    coverage = _measure_coverage(inputs, held_out)
    robustness = [
        compute_shift(held_out, error, differences[:, inputs.in_use], prior.amplitude, max_steps)
        for error, differences in inputs.differences.items()
    ]
    all_bins = TrainingSet.from_table(inputs.table, prior)
    _, _, covariance = fit_plain_basis(TrainingSet.from_table(inputs.table.select(used), prior))
    seed_count = len(all_bins.rows.realisations)
    on_step()
    in_sample_posterior, in_sample_fields = _analyse_in_sample(inputs, used, held_out)
    on_step()
    posteriors = {
        "in_sample": in_sample_posterior,
        "held_out": summarise_posterior(forecast, prior),
    }
    fom = {key: posterior.fom for key, posterior in posteriors.items()}
    constraint = Constraint(
        **inputs.names,
        family=inputs.family,
        fom=fom,
        posteriors=posteriors,
        interval={
            k: compute_interval(v, replicates[k], seed_count) for k, v in fom["held_out"].items()
        },
        bootstrap=replicates,
        gain=None,
        statistic_gain=None,
        layout=VectorLayout(list(inputs.layout.blocks), list(inputs.layout.bands)),
        used=used,
        empty_bins=int(inputs.in_use.sum() - used.sum()),
        node_means=align_node_means(original, all_bins),
        std=covariance.std,
        correlation=covariance.correlation.astype(np.float32),
        placebo_width=placebo_width,
        checks_converged=converged and forecast.converged,
        coverage=coverage,
        observed=observed,
        robustness=robustness,
        bands=list_bands_in_use(inputs),
        prediction_error=held_out.prediction_error(is_forecast=observed is None),
        failed_rows=failed_rows.tolist(),
        notes=list(describe_preprocessing(original, prior, failed_rows, held_out.transform)),
        **in_sample_fields,
    )
    if not inputs.is_comparison:
        constraint = _add_measurement_checks(constraint, inputs, held_out)
    on_step()
    return constraint


def _add_measurement_checks(
    entry: Constraint, inputs: AnalysisInputs, held_out: HeldOut
) -> Constraint:
    """Add the scale cuts, source bins, error budget and likelihood at the prior's bounds."""
    posterior = get_main_posterior(entry)
    budget = None
    if any(inputs.effects.values()):
        budget = compute_error_budget(posterior, inputs.prior.amplitude, inputs.effects)
    return replace(
        entry,
        by_scale=analyse_scale_cuts(inputs, entry.used, held_out),
        by_source_bin=list(analyse_source_bins(inputs, entry.used)) if entry.observed else None,
        error_budget=budget,
        edges=compute_edge_heights(posterior, inputs.prior),
    )


def _bootstrap_figures_of_merit(
    inputs: AnalysisInputs, held_out: HeldOut, forecast: Samples
) -> dict[str, np.ndarray]:
    """Return bootstrap replicates of each held-out figure of merit."""

    def compute_values(samples: Samples) -> np.ndarray:
        return np.array(list(compute_figures_of_merit(samples, inputs.prior).values()))

    logs = run_bootstrap(
        held_out, forecast, compute_values, inputs.inference.bootstrap, inputs.seed
    )
    pairs = zip(compute_figures_of_merit(forecast, inputs.prior).items(), logs.T, strict=True)
    return {key: value * np.exp(log_ratios) for (key, value), log_ratios in pairs}


def _analyse_in_sample(
    inputs: AnalysisInputs, used: np.ndarray, held_out: HeldOut
) -> tuple[Posterior, dict[str, Any]]:
    """Return the in-sample forecast, and the `Constraint` fields that need that estimator."""
    estimator = InSample.fit(inputs.table.select(inputs.in_use), inputs.prior, held_out)
    fewer_bands, simulated_data = analyse_band_subsets(inputs, used, estimator)
    means, errors = estimator.leave_one_out()
    percent = 100 * errors / np.where(means == 0, np.nan, abs(means))
    return inputs.sample_posterior(estimator.forecast(), PRECISE_ESS), {
        "compressed": estimator.is_compressed,
        "covariance_dof": float(estimator.scatter.dof),
        "emulator": EmulatorErrors(percent, errors / estimator.scatter.std),
        "fewer_bands": fewer_bands,
        "simulated_data": simulated_data,
    }


def _measure_coverage(inputs: AnalysisInputs, estimator: HeldOut) -> Coverage | None:
    if inputs.mocks is None:
        return None
    truths, data = inputs.mocks
    levels, converged = credible_levels(
        estimator, inputs.prior, truths, data[:, inputs.in_use], inputs.inference.max_steps
    )
    inside_68, inside_95 = (float(np.mean(levels < level)) for level in (0.68, 0.95))
    return Coverage(len(levels), inside_68, inside_95, levels, converged)
