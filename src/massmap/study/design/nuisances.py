"""The parameters of the systematic effects, as [nuisances] and [systematics] set them."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources

import numpy as np
from pydantic import TypeAdapter

from massmap.inference.prior import Correlation, Parameter
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.survey import ObservedTiles, Tiles
from massmap.simulation.systematics.registry import SYSTEMATICS
from massmap.simulation.systematics.systematic import PerBinSystematic, Systematic
from massmap.study.config.sections import BinGaussians, NuisancePrior, Settings
from massmap.utils.errors import InputError

# A Gaussian nuisance is simulated uniformly over this many sigma each way, so that its effect
# exceeds the noise; but over no more than this half-width, beyond which the effect is nonlinear.
_HALF_WIDTH_SIGMAS = 5
_MAX_LINEAR_HALF_WIDTH = 0.25

_Entries = dict[str, NuisancePrior]
_ENTRIES = TypeAdapter(_Entries)
_PRESETS = tomllib.loads((resources.files("massmap.study.config") / "nuisances.toml").read_text())


@dataclass(frozen=True)
class Nuisances:
    """What a study assumes about its systematic effects.

    Attributes:
        parameters: The nuisance parameters that are marginalised over.
        fixed: The value of each fixed nuisance parameter.
        effects: For each modelled effect, the names of its free parameters.
        left_out: For each other effect, why it is not modelled.
        preset_parameters: The free parameters of the preset, without the user's overrides.
        correlations: The correlations between source bins, for each effect that has any.
    """

    parameters: tuple[Parameter, ...] = ()
    fixed: dict[str, float] = field(default_factory=dict)
    effects: dict[str, list[str]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    preset_parameters: dict[str, Parameter] = field(default_factory=dict)
    correlations: tuple[Correlation, ...] = ()

    @property
    def simulated(self) -> list[Parameter]:
        """The ranges to simulate: the preset's where it contains the prior, so maps are reused."""
        pairs = ((self.preset_parameters.get(p.name, p), p) for p in self.parameters)
        return [wide if wide.low <= p.low and p.high <= wide.high else p for wide, p in pairs]


def build_nuisances(
    settings: Settings,
    survey: Tiles,
    available: Collection[str],
    suite_ranges: Mapping[str, tuple[float, float]],
) -> Nuisances:
    """Build the nuisances that the settings request, as far as the suite can supply them.

    Args:
        settings: The study's settings.
        survey: Its tiles, which may be those of an observation.
        available: The names of the effects that the suite can supply.
        suite_ranges: The range of each nuisance that varies among the suite's own maps.
    """
    preset, priors = _resolve_priors(settings, survey, suite_ranges)
    bin_count = len(survey.footprints(0)) if priors else 0  # counting them may open files
    parameters, correlations = [], []
    fixed, effects, omitted, preset_parameters = {}, {}, {}, {}
    for effect in SYSTEMATICS.values():
        requested = dict(_expand_priors(effect, priors, bin_count))
        if effect.name not in available:
            omitted[effect.name] = "these simulations cannot supply them"
            continue
        if not requested:
            omitted[effect.name] = "the settings do not ask for them"
            continue
        is_per_bin = isinstance(effect, PerBinSystematic)
        for name, prior in requested.items():
            key = effect.name if is_per_bin else name
            if isinstance(prior, float):
                fixed[name] = low = high = prior
            else:
                parameter = _build_parameter(name, prior)
                parameters.append(_classify_per_bin(parameter) if is_per_bin else parameter)
                low, high = parameter.low, parameter.high
            _require_within_limits(effect, "nuisances", key, low, high)
        effects[effect.name] = [name for name in requested if name not in fixed]
        for name, prior in _expand_priors(effect, preset, bin_count):
            if not isinstance(prior, float):
                preset_parameters[name] = _build_parameter(name, prior)
        if is_per_bin and isinstance(gaussians := priors[effect.name], BinGaussians):
            matrix = gaussians.compute_correlation(bin_count)
            if (matrix != np.eye(bin_count)).any():
                correlations.append(Correlation(tuple(requested), tuple(matrix.tolist())))
    for name, simulated in suite_ranges.items():
        parameters.append(_build_suite_parameter(name, priors.get(name, simulated), simulated))
        effects[name] = [name]
        omitted.pop(name, None)
    return Nuisances(
        tuple(parameters), fixed, effects, omitted, preset_parameters, tuple(correlations)
    )


def is_requested(settings: Settings, key: str) -> bool:
    """Return whether the settings give a prior to this key of [nuisances]."""
    preset, overrides = _read_section(settings)
    return (preset | overrides).get(key, False) is not False


def compute_perturbations(
    offsets: Mapping[str, float], model: ForwardModel, fiducial: Mapping[str, float]
) -> dict[tuple[str, float], dict[str, float]]:
    """Return the perturbed parameter values for each nonzero (key, offset) of [systematics].

    The offset is added to the `fiducial` value, which is 0 for an effect that is not modelled.
    """
    effects = _get_effects_by_key()
    _require_known_keys("systematics", offsets, effects)
    perturbations = {}
    for key, effect in reversed(effects.items()):
        if not (offset := offsets.get(key)):
            continue
        names = effect.parameters(model.source_bins)
        if names[0] not in model.names:
            raise InputError(f"systematics.{key} needs the built-in light cones; set it to 0")
        if key in names[1:] and key not in fiducial:
            raise InputError(f"systematics.{key} has no fiducial value; set nuisances.{key}")
        values = {n: fiducial.get(n, 0.0) + offset for n in ([key] if key in names else names)}
        low, high = min(values.values()), max(values.values())
        _require_within_limits(effect, "systematics", key, low, high)
        perturbations[key, offset] = values
    return perturbations


def _get_effects_by_key() -> dict[str, Systematic]:
    """Return the effect of each key: one for all source bins, or else one for each parameter."""
    return {
        key: effect
        for effect in SYSTEMATICS.values()
        for key in ([effect.name] if isinstance(effect, PerBinSystematic) else effect.parameters(1))
    }


def _require_known_keys(section: str, keys: Collection[str], known: Collection[str]) -> None:
    if unknown := set(keys) - set(known):
        raise InputError(f"{section}.{min(unknown)} is unknown; choose from {', '.join(known)}")


def _require_within_limits(
    effect: Systematic, section: str, key: str, low: float, high: float
) -> None:
    minimum, maximum = effect.limits.get(key, (low, high))
    if low < minimum or high > maximum:
        raise InputError(
            f"{section}.{key} takes its parameter to {low if low < minimum else high:g}; keep it "
            f"from {minimum:g} to {maximum:g}"
        )


def _read_section(settings: Settings) -> tuple[_Entries, dict[str, NuisancePrior | str]]:
    """Return the preset's priors, with the default for each key set to true, and the overrides."""
    section, catalogue = settings.nuisances, settings.observation
    default_name = "none"
    if catalogue:
        default_name = catalogue.survey if catalogue.survey in _PRESETS else "cautious"
    overrides = {} if section is None or isinstance(section, str) else dict(section)
    name = section if isinstance(section, str) else overrides.pop("preset", default_name)
    if name not in ("none", *_PRESETS):
        raise InputError(
            f"there are no nuisances {name!r}; choose from none, {', '.join(_PRESETS)}"
        )
    defaults = _ENTRIES.validate_python(
        {key: prior for e in SYSTEMATICS.values() for key, prior in e.default_priors.items()}
    )
    preset = {} if name == "none" else defaults | _ENTRIES.validate_python(_PRESETS[name])
    for key, prior in defaults.items():
        if overrides.get(key) is True and preset.get(key, False) is False:
            preset[key] = prior
    return preset, overrides


def _resolve_priors(
    settings: Settings, survey: Tiles, suite_keys: Collection[str]
) -> tuple[_Entries, _Entries]:
    """Return the preset's priors for this survey, without and with the user's overrides."""
    preset, overrides = _read_section(settings)
    _require_known_keys("nuisances", overrides, [*_get_effects_by_key(), *suite_keys])
    preset = {key: _adapt_prior(prior, len(survey.footprints(0))) for key, prior in preset.items()}
    if isinstance(survey, ObservedTiles) and not survey.is_reduced:
        preset.pop("reduced_shear", None)
    catalogue, bias = settings.observation, preset.get("shear_bias")
    if catalogue and catalogue.m is not None and isinstance(bias, BinGaussians):
        preset["shear_bias"] = bias.model_copy(update={"mean": 0.0})  # the shapes are corrected
    priors = dict(preset)
    for key, prior in overrides.items():
        if isinstance(prior, str):
            raise InputError(
                f"nuisances.{key} is text; give bounds, a Gaussian, a number, true or false"
            )
        if prior is not True:
            priors[key] = prior
    preset, priors = ({k: p for k, p in e.items() if p is not False} for e in (preset, priors))
    for first, *others in (effect.parameters(1) for effect in SYSTEMATICS.values()):
        requested = [key for key in others if key in priors and key in overrides]
        if requested and first not in priors:
            raise InputError(f"nuisances.{requested[0]} has no effect without {first}; give both")
    return preset, priors


def _matches_bin_count(prior: NuisancePrior, bin_count: int) -> bool:
    """Return whether `prior` has one entry for all source bins, or one for each."""
    if isinstance(prior, BinGaussians):
        return {np.size(prior.mean), np.size(prior.marginal_sigma)} <= {1, bin_count}
    return not isinstance(prior, list) or len(prior) == bin_count


def _adapt_prior(prior: NuisancePrior, bin_count: int) -> NuisancePrior:
    """Adapt a preset's prior to another number of source bins, whose weights are unknown.

    Gaussians take their average mean and correlation, and their largest sigma, which no weighted
    mean of the bins exceeds. A list takes its full range, or that of its mean for a single bin.
    """
    if _matches_bin_count(prior, bin_count):
        return prior
    if isinstance(prior, list):
        parameters = [_build_parameter("", entry) for entry in prior]
        lows, highs = np.transpose([(p.low, p.high) for p in parameters])
        low, high = (lows.mean(), highs.mean()) if bin_count == 1 else (lows.min(), highs.max())
        return float(low), float(high)
    assert isinstance(prior, BinGaussians)
    size = max(np.size(prior.mean), np.size(prior.marginal_sigma))
    correlations = prior.compute_correlation(size)[np.triu_indices(size, 1)]
    return BinGaussians(
        mean=float(np.mean(prior.mean)),
        sigma=float(np.max(prior.marginal_sigma)),
        correlation=float(correlations.mean().clip(0, 1)),
    )


def _expand_priors(
    effect: Systematic, priors: _Entries, bin_count: int
) -> Iterator[tuple[str, NuisancePrior]]:
    """Yield (name, prior) for an effect's parameters; nothing if the first has no prior."""
    names = effect.parameters(bin_count)
    if not isinstance(effect, PerBinSystematic):
        if names and names[0] in priors:
            yield from ((name, priors[name]) for name in names if name in priors)
        return
    prior = priors.get(effect.name)
    if prior is not None and not _matches_bin_count(prior, bin_count):
        raise InputError(
            f"nuisances.{effect.name} needs one value, or one for each of the {bin_count} "
            "source bins; the bins are merged into one unless a statistic uses source_bins"
        )
    if isinstance(prior, list):
        yield from zip(names, prior, strict=True)
    elif isinstance(prior, BinGaussians):
        means, sigmas = (np.broadcast_to(v, bin_count) for v in (prior.mean, prior.marginal_sigma))
        for name, mean, sigma in zip(names, means.tolist(), sigmas.tolist(), strict=True):
            yield name, BinGaussians(mean=mean, sigma=sigma)
    elif prior is not None:
        yield from ((name, prior) for name in names)


def _build_parameter(name: str, prior: NuisancePrior) -> Parameter:
    """Build a free nuisance parameter from two bounds or a Gaussian."""
    if isinstance(prior, tuple):
        low, high = prior
        fiducial = _get_effects_by_key().get(name, Systematic).fiducial_values.get(name, low)
        fiducial = fiducial if low < fiducial < high else (low + high) / 2
        return Parameter(name, low, high, fiducial, is_nuisance=True)
    if not (isinstance(prior, BinGaussians) and _matches_bin_count(prior, 1)):
        raise InputError(f"nuisances.{name} is one parameter; give it one mean and one sigma")
    mean, sigma = np.ravel(prior.mean).item(), np.ravel(prior.marginal_sigma).item()
    half_width = max(min(_HALF_WIDTH_SIGMAS * sigma, _MAX_LINEAR_HALF_WIDTH), 3 * sigma)
    low, high = mean - half_width, mean + half_width
    return Parameter(name, low, high, mean, mean, sigma, is_nuisance=True)


def _classify_per_bin(parameter: Parameter) -> Parameter:
    """Mark a per-bin nuisance as linear if it is a narrow Gaussian, and as nonlinear if wide."""
    is_wide = (parameter.high - parameter.low) / 2 > _MAX_LINEAR_HALF_WIDTH * 1.001
    return replace(
        parameter, is_calibration=bool(parameter.sigma) and not is_wide, is_nonlinear=is_wide
    )


def _build_suite_parameter(
    name: str, prior: NuisancePrior, simulated: tuple[float, float]
) -> Parameter:
    """Build a suite's own nuisance, with its prior truncated to the `simulated` range."""
    if isinstance(prior, float):
        raise InputError(
            f"the suite's maps differ in {name}, so it cannot be fixed; give it a range"
        )
    requested = _build_parameter(name, prior)
    low, high = max(requested.low, simulated[0]), min(requested.high, simulated[1])
    fiducial = requested.fiducial if low < requested.fiducial < high else (low + high) / 2
    return replace(requested, low=low, high=high, fiducial=fiducial)
