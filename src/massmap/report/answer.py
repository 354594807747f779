"""The sentences that summarise a study."""

from collections.abc import Iterator

import numpy as np

from massmap.report import labels
from massmap.report.labels import flag_unconverged, format_number, format_pipeline, format_symbols
from massmap.results.constraint import LISTED_FAMILY, Constraint, Gain, get_main_posterior
from massmap.results.study import Results

_Gains = list[tuple[Constraint, Gain]]


def summarise_study(results: Results) -> list[str]:
    """Return sentences on the observed values, or else on the best method and its gain."""
    best = labels.find_best(results)
    if best.observed:
        sentences = [_describe_observation(results, best), *labels.describe_effects(results)]
    else:
        sentences = list(_describe_comparison(results, best))
    if s8_range := results.prior.s8_range:
        sentences.append("The prior is cut to S₈ from {:.3g} to {:.3g}.".format(*s8_range))
    return [*sentences, *(results.notes or [])]


def _describe_comparison(results: Results, best: Constraint) -> Iterator[str]:
    """Yield the forecast, gains and best pipeline of a study without an observation."""
    key = labels.get_headline_key(results)
    if best.edges is not None:  # a study that only compares methods quotes no errors
        std, names = best.posteriors["held_out"].std, labels.get_quoted_names(results)
        errors = [f"{format_number(std[name])} on {format_symbols([name])}" for name in names]
        yield f"With {format_pipeline(best)}, the forecast errors are {', '.join(errors)}."
        yield from labels.describe_effects(results)
    gains = [(c, c.gain) for c in results.constraints if c.gain]
    if best.family == LISTED_FAMILY:
        yield from _describe_listed_gains(results.constraints[0], gains, key)
    else:
        yield from _describe_method_gains(gains, key)
    low, high, prior_fom = map(format_number, (*best.interval[key], results.prior.fom[key]))
    held_out, in_sample = (
        flag_unconverged(format_number(best.fom[estimator][key]), best.posteriors[estimator])
        for estimator in ("held_out", "in_sample")
    )
    yield (
        f"The highest held-out figure of merit on ({format_symbols(key)}) is {held_out}, from "
        f"{format_pipeline(best)} (95% interval {low} to {high}). The paper's "
        f"in-sample recipe gives {in_sample} there, and the prior alone {prior_fom}."
    )
    prior_only = best.posteriors["held_out"].prior_only
    unconstrained = [name for name in prior_only if name not in results.prior.nuisances]
    if unconstrained:
        yield f"For {format_symbols(unconstrained)} it only returns the prior."
    if shifts := best.robustness:
        phrases = (f"{s.sigmas:+.2f} sigma for a {labels.format_shift(s)}" for s in shifts)
        yield f"Its {format_symbols([shifts[0].parameter])} moves by {', and '.join(phrases)}."


def _describe_method_gains(gains: _Gains, key: str) -> Iterator[str]:
    compared = [(c, gain) for c, gain in gains if gain.over.method != c.method]
    winners = [(c, gain) for c, gain in compared if gain.held_out[key].low > 1]
    if winners:
        winner, gain = max(winners, key=lambda pair: pair[0].fom["held_out"][key])
        yield f"{winner.method_label} beats {_format_comparison(winner, gain, key)}"
        if others := [c for c, _ in winners if c is not winner]:
            yield f"There is also a measurable gain for {labels.format_pipelines(others)}."
    elif compared:
        closest, gain = max(compared, key=lambda pair: pair[1].held_out[key].ratio)
        yield f"No method shows a measurable gain over {gain.over.method_label}."
        comparison = _format_comparison(closest, gain, key)
        yield f"The closest is {closest.method_label} against {comparison}"


def _describe_listed_gains(first: Constraint, gains: _Gains, key: str) -> Iterator[str]:
    if not gains:
        return
    best, gain = max(gains, key=lambda pair: pair[0].fom["held_out"][key])
    verdict = labels.classify_gain(gain.held_out[key])
    article = "" if verdict.startswith("no") else "a "
    yield (
        f"Over the first pipeline ({format_pipeline(first)}), the best other "
        f"({format_pipeline(best)}) shows {article}{verdict}: " + _format_gain(gain, key)
    )
    foms = np.r_[best.fom["held_out"][key], best.interval[key]]
    yield (
        "Its held-out figure is {:.2f} ({:.2f} to {:.2f}) times the in-sample figure of the first."
    ).format(*foms / first.fom["in_sample"][key])


def _format_comparison(constraint: Constraint, gain: Gain, key: str) -> str:
    statistic = labels.format_statistic(constraint)
    return f"{gain.over.method_label} with {statistic}: {_format_gain(gain, key)}"


def _describe_observation(results: Results, constraint: Constraint) -> str:
    """Return the sentence that gives the values that `constraint` measures."""
    posterior = get_main_posterior(constraint)
    values = []
    for name in dict.fromkeys(("S_8", *results.headline)):
        if name in posterior.mean:
            estimate = labels.format_estimate(posterior, name)
            if results.is_blind:
                estimate = "(hidden) ±" + estimate.partition("±")[2]
            note = " (only the prior)" if name in posterior.prior_only else ""
            values.append(f"{format_symbols([name])} = {estimate}{note}")
    sentence = f"With {format_pipeline(constraint)}, the observation gives {', '.join(values)}"
    return flag_unconverged(sentence, posterior) + "."


def _format_gain(gain: Gain, key: str) -> str:
    result = gain.held_out[key]
    ratio = flag_unconverged(f"{result.ratio:.2f} times", gain)
    return f"{ratio} the figure of merit (95% interval {result.low:.2f} to {result.high:.2f})."
