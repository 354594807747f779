"""Labels and number formats of the report, and the selection of what it quotes."""

import math
import textwrap
from collections.abc import Iterable

from massmap.inference.bias import Shift
from massmap.results.constraint import LISTED_FAMILY, Constraint, Coverage, Gain, Ratio, Subset
from massmap.results.posterior import Posterior
from massmap.results.study import Results
from massmap.statistics.statistic import Block

SamplerResult = Posterior | Shift | Gain | Subset | Coverage  # each has the field `converged`

ESTIMATOR_LABELS = {"held_out": "held out", "in_sample": "in sample"}
NOT_CONVERGED = "not converged"
_SYMBOLS = {"Omega_m": "Ωₘ", "sigma_8": "σ₈", "w0": "w₀", "S_8": "S₈"}
_EFFECTS = {
    "shear_bias": "shear bias",
    "redshift_shift": "redshift shifts",
    "alignment": "intrinsic alignments",
    "source_clustering": "source clustering",
    "halo_concentration": "halo profiles",
    "reduced_shear": "reduced shear",
}


def format_symbols(names: str | Iterable[str]) -> str:
    """Format parameter names, or a comma-separated key of them, as symbols."""
    if isinstance(names, str):
        names = names.split(",")
    return ", ".join(_SYMBOLS.get(name, name) for name in names)


def format_number(value: float) -> str:
    """Format to three significant figures, with an exponent only below 1e-4 or from 1e7."""
    if not value or not math.isfinite(value) or not 1e-4 <= abs(value) < 1e7:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def format_estimate(posterior: Posterior, name: str) -> str:
    """Format a mean and standard deviation, to the latter's second significant figure."""
    mean, std = posterior.mean[name], posterior.std[name]
    digits = max(0, 1 - math.floor(math.log10(std or 1)))
    return f"{mean:.{digits}f} ± {std:.{digits}f}" if digits < 7 else f"{mean:.3g} ± {std:.2g}"


def get_headline_key(results: Results) -> str:
    """Return the key of the figure of merit that ranks the pipelines."""
    return ",".join(results.headline)


def find_best(results: Results) -> Constraint:
    """Return the pipeline with the best forecast, regardless of any observation."""
    return max(results.constraints, key=lambda c: c.fom["held_out"][get_headline_key(results)])


def get_amplitude_name(results: Results) -> str:
    """Return the parameter that is quoted first: S_8, or else the first headline one."""
    return "S_8" if "S_8" in results.parameters.names else results.headline[0]


def get_quoted_names(results: Results) -> list[str]:
    """Return the parameters whose errors a forecast quotes."""
    names = results.parameters.names
    return [name for name in ("S_8", "Omega_m", "w0") if name in names] or results.headline


def format_effect(name: str) -> str:
    """Return the label of a systematic effect."""
    return _EFFECTS.get(name, name.replace("_", " "))


def describe_effects(results: Results) -> list[str]:
    """Return sentences on which systematic effects are marginalised over, fixed or omitted."""
    effects = results.effects
    if effects is None:
        return ["No systematic effect was modelled, unless the simulations had it."]
    free = [format_effect(name) for name, parameters in effects.modelled.items() if parameters]
    fixed = [format_effect(name) for name, parameters in effects.modelled.items() if not parameters]
    sentences = []
    if free:
        sentences.append(f"Marginalised over: {', '.join(free)}.")
    if fixed:
        sentences.append(f"Modelled at a fixed strength: {', '.join(fixed)}.")
    for reason in dict.fromkeys(effects.left_out.values()):
        names = [format_effect(name) for name, cause in effects.left_out.items() if cause == reason]
        sentences.append(f"Not modelled, since {reason}: {', '.join(names)}.")
    return sentences


def format_statistic(constraint: Constraint) -> str:
    """Return a statistic's label, with its scale if it has only one."""
    scale, *others = dict.fromkeys(block.name for block in constraint.layout.blocks)
    return constraint.statistic_label + (f" ({scale})" if scale and not others else "")


def format_block(block: Block) -> str:
    """Return the title of one block of a data vector."""
    sources = f"bins {block.sources}" if block.sources[:1].isdigit() else block.sources
    return ", ".join(filter(None, (block.name, sources)))


def format_pipeline(constraint: Constraint) -> str:
    """Return a pipeline's label, which names its method and its statistic."""
    return f"{constraint.method_label}, {format_statistic(constraint)}"


def format_pipelines(constraints: list[Constraint]) -> str:
    """Join the labels of several pipelines with semicolons."""
    return "; ".join(map(format_pipeline, constraints))


def flag_unconverged(text: str, *records: SamplerResult) -> str:
    """Append a warning to `text` if any of `records` has not converged."""
    return text if all(r.converged for r in records) else f"{text} ({NOT_CONVERGED})"


def classify_gain(gain: Ratio) -> str:
    """Return whether the interval of a ratio lies above 1, lies below 1 or contains it."""
    if gain.low > 1:
        return "gain"
    return "loss" if gain.high < 1 else "no measurable gain"


def format_titles(constraints: list[Constraint]) -> list[str]:
    """Return a short title that distinguishes each pipeline within its family."""
    if constraints[0].family != LISTED_FAMILY:
        return [constraint.method_label for constraint in constraints]
    return [textwrap.fill(format_pipeline(constraint), 26) for constraint in constraints]


def format_shift(shift: Shift) -> str:
    """Return the name and size of an injected systematic error."""
    return f"{shift.systematic.replace('_', ' ')} {shift.size:+g}"


def describe_priors(results: Results) -> list[str]:
    """Return a phrase for each parameter's prior and bounds, and for any cut in S_8."""
    prior = results.prior
    phrases = []
    for name, (low, high) in prior.box.items():
        shape = "flat"
        if name in prior.gaussian:
            shape = "Gaussian, {:g} ± {:g},".format(*prior.gaussian[name])
        phrases.append(f"{format_symbols([name])} {shape} from {low:.4g} to {high:.4g}")
    correlations = prior.correlations or {}
    for names in dict.fromkeys(tuple(row) for row in correlations.values()):
        values = [correlations[a][b] for a in names for b in names if a != b]
        span = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values))))
        degree = "fully correlated" if span == "1.00" else f"correlated by {span}"
        phrases.append(f"{format_symbols(list(names))} {degree}")
    fixed = results.effects.fixed if results.effects else {}
    phrases += [f"{format_symbols([name])} fixed at {value:g}" for name, value in fixed.items()]
    if prior.s8_range:
        phrases.append("all cut to S₈ from {:.4g} to {:.4g}".format(*prior.s8_range))
    return phrases
