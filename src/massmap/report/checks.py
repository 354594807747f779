"""The validation checks of a study."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from massmap.inference.goodness import Goodness
from massmap.inference.tension import compute_tension
from massmap.inference.validation import MIN_UNCONSTRAINED_WIDTH
from massmap.report import labels
from massmap.report.labels import format_pipeline, format_symbols
from massmap.results.constraint import Constraint, get_main_posterior
from massmap.results.study import Results

# The upper bound of a figure of merit's interval, relative to the figure itself.
_MAX_INTERVAL = 1.3
_TARGET_INTERVAL = 1.2
_MAX_MODEL_ERROR = 0.5  # of the survey's own error
_MIN_MOCKS = 200
_MIN_P_VALUE = 0.01
_MAX_TENSION = 3  # in sigma
# The likelihood at a prior's bound, relative to its peak.
_MAX_AMPLITUDE_EDGE, _MAX_OTHER_EDGE = 0.2, 0.9
_ABSENT_AT_LOWER_BOUND = "baryons", "source_clustering"  # so the likelihood may peak there


@dataclass(frozen=True)
class Check:
    """The outcome of one check on a study.

    Attributes:
        name: The check's title in the report.
        passed: Whether the study passed, or None if the check was not run.
        detail: What was found and, after a failure, what to do about it.
    """

    name: str
    passed: bool | None
    detail: str


def evaluate_checks(results: Results) -> list[Check]:
    """Return every check, whether it passed, failed or was not run."""
    constraints = results.constraints
    return [
        *_check_observation(results),
        *_check_prior_edges(results),
        _check_training_size(results),
        _check_convergence(constraints),
        _check_placebo(constraints),
        _check_emulator(constraints),
        _check_simulated_data(constraints),
        _check_coverage(constraints),
    ]


def _check_observation(results: Results) -> Iterator[Check]:
    if fits := [(c, c.observed.goodness) for c in results.constraints if c.observed]:
        worst, test = min(fits, key=lambda pair: pair[1].p_value)
        subject = f"The worst fit is that of {format_pipeline(worst)}"
        yield _check_fit("Goodness of fit", subject, test, _explain_bad_fit(results), len(fits))
        yield from _check_pipelines(results)
        yield from _check_subsets(results)
    if results.observation:
        subject = "The KS B mode against the simulations'"
        remedy = (
            "Lensing makes no B modes, so the shapes or their noise are at fault. Check the signs, "
            "the additive bias (observation.offset or subtract_mean) and the PSF cuts."
        )
        yield _check_fit("B modes", subject, results.observation.b_modes, remedy)


def _build_check(name: str, passed: bool, detail: str, remedy: str) -> Check:
    return Check(name, passed, detail if passed else f"{detail} {remedy}")


def _explain_bad_fit(results: Results) -> str:
    cause = "No point of the prior makes data like these."
    if results.effects is None:
        return f"{cause} Check that they were measured as the simulations were, or drop bins."
    remedy = "Check survey.sources, or raise inference.smallest_scale_arcmin"
    optional = [name for name, reason in results.effects.left_out.items() if "settings" in reason]
    if optional:
        remedy += f", or add {', '.join(optional)} to [nuisances]"
    return f"{cause} {remedy}."


def _check_pipelines(results: Results) -> Iterator[Check]:
    """Compare the posterior means of every pair of pipelines, with a Bonferroni correction."""
    measured = [
        (format_pipeline(c), c.observed.posterior.mean, c.observed.error_modes)
        for c in results.constraints
        if c.observed and c.observed.error_modes
    ]
    tensions = [
        (*compute_tension(mean_a[name] - mean_b[name], modes_a[name], modes_b[name]), name, a, b)
        for (a, mean_a, modes_a), (b, mean_b, modes_b) in combinations(measured, 2)
        for name in modes_a
        if name in modes_b
    ]
    if not tensions:
        return
    sigma, p_value, name, first, second = min(tensions, key=lambda tension: tension[1])
    min_p_value = _MIN_P_VALUE / len(tensions)
    passed = p_value > min_p_value
    pair = f"{format_symbols([name])} from {first} and from {second}"
    detail = (
        f"The largest difference is between {pair}: {sigma:.1f} sigma of the expected difference, "
        f"so p = {p_value:.2g}; over {min_p_value:.2g} is required."
    )
    if results.is_blind:  # a pipeline that returns the prior has a known mean
        detail = "Every pair of pipelines agrees." if passed else f"The values of {pair} disagree."
    remedy = "The simulations lack an effect to which they respond differently; quote neither yet."
    yield _build_check("Pipelines", passed, detail, remedy)


def _check_subsets(results: Results) -> Iterator[Check]:
    """Check that each subset differs from the full data by no more than its extra error."""
    best = labels.find_best(results)
    if best.observed is None:
        return
    name = labels.get_amplitude_name(results)
    symbol = format_symbols([name])
    full = best.observed.posterior
    groups = {
        "Scales": ((best.by_scale or [])[1:], "from", "Raise inference.smallest_scale_arcmin."),
        "Source bins": (best.by_source_bin, "bin", "Check that bin's n(z) and shear calibration."),
    }
    for title, (subsets, prefix, remedy) in groups.items():
        tensions = {}
        for subset in subsets or []:
            extra_std = math.sqrt(max(subset.std**2 - full.std[name] ** 2, (subset.std / 2) ** 2))
            tensions[f"{prefix} {subset.label}"] = abs(subset.mean - full.mean[name]) / extra_std
        if tensions:
            worst, tension = max(tensions.items(), key=lambda item: item[1])
            passed = tension < _MAX_TENSION
            size = f"at most {tension:.1f} sigma ({worst}); under {_MAX_TENSION} is required"
            if results.is_blind:  # a subset that returns the prior has a known mean
                size = f"{'under' if passed else 'over'} {_MAX_TENSION} sigma"
                size += "" if passed else f" ({worst})"
            detail = f"{symbol} from a part of the data differs from the whole by {size}."
            yield _build_check(title, passed, detail, remedy)


def _check_prior_edges(results: Results) -> Iterator[Check]:
    """Check that the amplitude is far from its bounds, and no other parameter peaks on one."""
    best = labels.find_best(results)
    if best.edges is None:
        return
    posterior = get_main_posterior(best)
    amplitude = labels.get_amplitude_name(results)
    violations = {}
    for name, (lower, upper) in best.edges.items():
        if name == amplitude:
            is_at_edge = max(lower, upper) > _MAX_AMPLITUDE_EDGE
        else:
            is_checked = name not in (*posterior.prior_only, *results.prior.gaussian)
            lower = 0 if name in _ABSENT_AT_LOWER_BOUND else lower
            is_at_edge = is_checked and max(lower, upper) > _MAX_OTHER_EDGE
        if is_at_edge:
            side = "lower" if lower > upper else "upper"
            symbol, height = format_symbols([name]), max(lower, upper)
            violations[name] = f"{symbol} has {height:.0%} of its peak at its {side} bound"
    if results.is_blind:  # the parameter, the bound and the height would each locate the mean
        detail = f"The prior's bounds {'set' if violations else 'do not set'} part of the result."
        remedy = "Widen the priors, with simulations that cover them, or add data."
        yield _build_check("Prior", not violations, detail, remedy)
        return
    if not violations:
        height = max(best.edges[amplitude])
        detail = f"has at most {height:.0%} of its peak likelihood at the prior's bounds."
        yield Check("Prior", True, f"{format_symbols([amplitude])} {detail}")
        return
    remedy = "It needs simulations that reach farther, or more data."
    if results.settings.get("simulations", {}).get("maps"):
        keys = (
            f"nuisances.{name}" if name in results.prior.nuisances else f"inference.prior.{name}"
            for name in violations
        )
        remedy = f"Widen {', '.join(keys)}; if the light cones reach no farther, add data."
    cause = f"The prior sets part of the result: {'; '.join(violations.values())}."
    yield Check("Prior", False, f"{cause} {remedy}")


def _check_fit(name: str, subject: str, test: Goodness, remedy: str, test_count: int = 1) -> Check:
    """Check a chi-squared test, with a Bonferroni correction for `test_count` tests."""
    min_p_value = _MIN_P_VALUE / test_count
    residual = test.max_residual
    clause = f" and the worst bin is {residual:.1f} sigma off" if residual else ""
    detail = (
        f"{subject}: χ² = {test.chi_squared:.1f} for {test.dof} degrees of freedom{clause}, so "
        f"p = {test.p_value:.2g}; over {min_p_value:.2g} is required."
    )
    return _build_check(name, test.p_value > min_p_value, detail, remedy)


def _check_training_size(results: Results) -> Check:
    """Check the number N of simulations, assuming that an interval shrinks as 1 / sqrt(N)."""
    key = labels.get_headline_key(results)
    widest = max(c.interval[key][1] / c.fom["held_out"][key] for c in results.constraints)
    detail = f"Every held-out figure of merit is known to {widest - 1:.0%}."
    if widest > _MAX_INTERVAL:
        factor = math.ceil((math.log(widest) / math.log(_TARGET_INTERVAL)) ** 2)
        detail = (
            f"The training set is too small: a figure of merit is known only to {widest - 1:.0%}. "
            f"About {factor} times as many simulations would give {_TARGET_INTERVAL - 1:.0%}."
        )
    return Check("Training set", widest <= _MAX_INTERVAL, detail)


def _has_converged(constraint: Constraint) -> bool:
    """Return whether every sampler behind a pipeline's figures and checks has converged."""
    sampled: list[labels.SamplerResult] = [*constraint.posteriors.values(), *constraint.robustness]
    sampled += [p for step in constraint.fewer_bands for p in step.posteriors.values()]
    sampled += [step.posterior for step in constraint.simulated_data]
    sampled += [*(constraint.by_scale or []), *(constraint.by_source_bin or [])]
    if constraint.observed:
        sampled.append(constraint.observed.posterior)
    if constraint.coverage:
        sampled.append(constraint.coverage)
    return constraint.checks_converged and all(result.converged for result in sampled)


def _check_convergence(constraints: list[Constraint]) -> Check:
    if failed := labels.format_pipelines([c for c in constraints if not _has_converged(c)]):
        detail = f"Chains are not converged for {failed}; raise inference.max_steps."
    else:
        worst = max(p.r_hat or 1 for c in constraints for p in c.posteriors.values())
        detail = f"Independent runs of the sampler agree: Gelman-Rubin is at most {worst:.4f}."
    return Check("Convergence", not failed, detail)


def _check_placebo(constraints: list[Constraint]) -> Check:
    worst = min(constraints, key=lambda c: c.placebo_width)
    width = worst.placebo_width
    if math.isnan(width):
        return Check("Placebo", None, "There are too few nodes for another parameter.")
    detail = (
        f"A parameter that the simulations ignore keeps at least {width:.0%} of its prior's width "
        f"({format_pipeline(worst)}); {MIN_UNCONSTRAINED_WIDTH:.0%} is required."
    )
    remedy = "The survey is too large for so few simulations; use more."
    return _build_check("Placebo", width >= MIN_UNCONSTRAINED_WIDTH, detail, remedy)


def _check_emulator(constraints: list[Constraint]) -> Check:
    """Check that the error of the predictions is small beside the survey's own.

    Results of earlier formats have only the in-sample emulator's leave-one-out errors.
    """
    worst = max(c.prediction_error or float(np.median(abs(c.emulator.sigma))) for c in constraints)
    detail = (
        f"The error of the predictions is at most {worst:.2f} of the survey's own; under "
        f"{_MAX_MODEL_ERROR} is required."
    )
    if worst >= _MAX_MODEL_ERROR:
        factor = math.ceil((worst / _MAX_MODEL_ERROR) ** 2)
        detail += f" It widens the posteriors; about {factor} times as many simulations would do."
    return Check("Emulator", worst < _MAX_MODEL_ERROR, detail)


def _check_simulated_data(constraints: list[Constraint]) -> Check:
    name = "Simulated data"
    if not constraints[0].simulated_data:
        return Check(name, None, "There are no simulations at the fiducial point to try.")
    failed = [c for c in constraints if (c.simulated_data[0].posterior.fiducial_level or 0) >= 0.95]
    location = "inside every 95% region"
    if failed:
        location = f"outside the 95% region for {labels.format_pipelines(failed)}"
    remedy = (
        "This tests the in-sample recipe, which few simulations make overconfident; use more. A "
        "large survey is simulated there only once, so one pipeline in twenty fails by chance."
    )
    detail = f"With fiducial simulations as data, the truth lies {location}."
    return _build_check(name, not failed, detail, remedy)


def _check_coverage(constraints: list[Constraint]) -> Check:
    measured = [constraint.coverage for constraint in constraints if constraint.coverage]
    if not measured:
        detail = f"With the built-in light cones, simulations.mocks = {_MIN_MOCKS} measures it."
        return Check("Coverage", None, detail)
    mock_count = measured[0].mocks
    min_68, max_68 = min(c.inside_68 for c in measured), max(c.inside_68 for c in measured)
    min_95 = min(c.inside_95 for c in measured)
    detail = (
        f"Of {mock_count} mock surveys, {min_68:.0%} to {max_68:.0%} have the truth inside "
        f"the 68% region (60% to 78% is required), and at least {min_95:.0%} inside the 95% "
        "one (90% is required)."
    )
    if mock_count < _MIN_MOCKS:
        return Check("Coverage", None, f"{detail} A verdict needs {_MIN_MOCKS} mocks.")
    passed = min_68 >= 0.6 and max_68 <= 0.78 and min_95 >= 0.9
    return Check("Coverage", passed, detail)
