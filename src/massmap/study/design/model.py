"""Building the forward model and the priors from a study's settings."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from massmap.inference.training_set import get_min_covariance_count
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.suites.builtin import build_light_cone_suite
from massmap.simulation.suites.context import SuiteContext
from massmap.simulation.suites.suite import Suite
from massmap.simulation.survey import ObservedTiles, Tiles, compute_tile_area_deg2
from massmap.simulation.systematics.measurement import PixelBlur
from massmap.study.config.sections import BinGaussians, Settings
from massmap.study.design.nuisances import build_nuisances, is_requested
from massmap.study.design.priors import Priors, build_priors
from massmap.study.design.user_model import Simulator, build_user_survey, copy_simulator, get_suite
from massmap.utils.errors import InputError

_SPREAD_MAP_COUNT = 1280
_LARGE_SURVEY_TILE_COUNT = 15


def build_forward_model(
    settings: Settings, cache_directory: Path, simulator: Simulator | None = None
) -> tuple[Settings, ForwardModel, Priors]:
    """Return the settings with every count filled in, their forward model, and their priors.

    Args:
        settings: The study's settings.
        cache_directory: Where binned catalogues are stored.
        simulator: A user's suite or forward model, in place of the one that the settings select.
    """
    if simulator is not None:
        if settings.suite_section or settings.arrays:
            raise InputError("the settings select other simulations than simulator; keep one")
        simulator = copy_simulator(simulator)
    elif settings.arrays:
        raise InputError("a study of [arrays] has no forward model; give one that makes maps")
    settings, suite, survey = _build_suite(settings, cache_directory, simulator)
    settings = _add_default_priors(settings, suite)
    if isinstance(simulator, ForwardModel):
        model = simulator
        fixed = {name: float(v) for name, v in model.fixed.items() if name in suite.design.names}
        settings = settings.replace_in_section("inference", prior=fixed | settings.inference.prior)
    else:
        effects = suite.list_systematics(survey)
        if isinstance(survey, ObservedTiles) and survey.healpix_arcmin:
            effects.append(PixelBlur(survey.healpix_arcmin, survey.pixel_arcmin))
        model = ForwardModel(suite, survey, effects, seed=settings.seed)
    available = [*(effect.name for effect in model.systematics), *suite.own_effects]
    nuisances = build_nuisances(settings, survey, available, suite.nuisance_ranges)
    flat_ranges = {p.name: (p.low, p.high) for p in nuisances.parameters if not p.is_calibration}
    suite.require_supported_priors(nuisances.fixed, flat_ranges)
    limits = ranges = None
    if suite.is_live and not settings.simulations.is_at_nodes:
        settings = _add_default_map_count(settings, survey, bool(nuisances.parameters))
        limits = dict(suite.valid_ranges)
        ranges = dict(suite.observation_prior) if settings.observation else None
    priors = build_priors(suite.design, settings.inference, limits, ranges).add_nuisances(nuisances)
    priors = replace(priors, notes=[*priors.notes, *suite.seeds.describe_detection(), *suite.notes])
    model = replace(model, fixed={**model.fixed, **priors.fixed})
    return settings, model, priors


def _build_suite(
    settings: Settings, cache_directory: Path, simulator: Simulator | None
) -> tuple[Settings, Suite, Tiles]:
    """Return the settings with all that the suite determines, the suite, and its survey."""
    context = SuiteContext(
        settings.survey,
        settings.simulations,
        settings.observation,
        settings.seed,
        settings.is_tomographic,
        partial(is_requested, settings),
        get_min_covariance_count,
        cache_directory,
    )
    is_live = not settings.suite_section if simulator is None else get_suite(simulator).is_live
    if settings.simulations.mocks and not is_live:
        raise InputError(
            "simulations.mocks needs the built-in light cones or another live suite; set it to 0"
        )
    if simulator is not None:
        suite, survey = get_suite(simulator), build_user_survey(simulator, context)
        context.set_design_defaults(suite)
    elif settings.suite_section:
        suite, survey = settings.suite_section.build_suite(context)
        if context.simulations.training is None:
            context.set_design_defaults(suite)
    else:
        suite, survey = build_light_cone_suite(context)
    completed = {"survey": context.survey, "simulations": context.simulations}
    return settings.model_copy(update=completed), suite, survey


def _add_default_priors(settings: Settings, suite: Suite) -> Settings:
    """Return the settings with the suite's default for each nuisance that has no prior."""
    for name, prior in suite.default_priors.items():
        if not is_requested(settings, name):
            given = settings.nuisances
            entries = {"preset": given} if isinstance(given, str) else dict(given or {})
            nuisances = {**entries, name: BinGaussians(**prior)}
            settings = settings.model_copy(update={"nuisances": nuisances})
    return settings


def _add_default_map_count(settings: Settings, survey: Tiles, has_nuisances: bool) -> Settings:
    """Default simulations.maps, which nuisances and a survey of many tiles each double."""
    area_deg2 = settings.survey.area_deg2 or 0
    tile_count = max(area_deg2 / compute_tile_area_deg2(survey), survey.count)
    is_large = tile_count > _LARGE_SURVEY_TILE_COUNT
    map_count = _SPREAD_MAP_COUNT * (2 if has_nuisances else 1) * (2 if is_large else 1)
    return settings.replace_in_section("simulations", maps=settings.simulations.maps or map_count)
