"""Assembly of the stored values of single maps into analysis inputs and results."""

from dataclasses import replace

import numpy as np

from massmap.inference.goodness import run_null_test
from massmap.inference.table import SimulationTable
from massmap.results.constraint import Names
from massmap.results.study import (
    Effects,
    Example,
    ExampleMap,
    MapAccuracy,
    Observation,
    Results,
    SurveySummary,
)
from massmap.simulation.realisation import Realisation
from massmap.simulation.survey import ObservedTiles
from massmap.study.analysis.inputs import AnalysisInputs
from massmap.study.design.schedule import SurveyRealisation
from massmap.study.pipelines.pipeline import Pipeline
from massmap.study.plan import Plan, ValueLookup


def build_analysis_inputs(plan: Plan, pipeline: Pipeline, lookup: ValueLookup) -> AnalysisInputs:
    """Build one pipeline's simulation table and data vectors."""
    schedule, prior = plan.schedule, plan.priors.prior
    area_fractions = plan.areas_deg2 / plan.areas_deg2.sum()

    def build_row(realisation: Realisation, draw: int = 0) -> np.ndarray:
        """Return one map's term in its survey's data vector; means are weighted by area."""
        weight = np.float32(area_fractions[realisation.tile])
        parts = ((lookup(realisation, draw, p), p.statistic.is_additive) for p in pipeline.products)
        return np.hstack([part if is_additive else part * weight for part, is_additive in parts])

    def sum_tiles(surveys: list[SurveyRealisation]) -> np.ndarray:
        return np.array([np.sum(list(map(build_row, s)), axis=0, dtype=float) for s in surveys])

    def stack_points(realisations: list[Realisation]) -> np.ndarray:
        fiducial = list(zip(prior.names, prior.fiducial, strict=True))
        return np.array([[r.values.get(*default) for default in fiducial] for r in realisations])

    maps = [(r, 0) for r in schedule.training]
    maps += [(r, draw) for r in schedule.covariance for draw in range(schedule.noise_draws)]
    realisations = [r for r, _ in maps]
    table = SimulationTable.of(
        prior.names,
        stack_points(realisations),
        [build_row(r, draw) for r, draw in maps],
        sky=_assign_realisation_ids(plan, realisations),
        tile=[r.tile for r in realisations],
        is_covariance=[r.group == "covariance" for r in realisations],
        tile_areas=area_fractions,
        area_factor=plan.area_factor,
    )
    at_fiducial = sum_tiles(schedule.fiducial) if schedule.fiducial else None
    # Fiducial surveys stand for data only at the prior's fiducial point, and at the survey's area.
    is_at_fiducial = (prior.fiducial == plan.priors.simulated.fiducial).all()
    is_mock_data = is_at_fiducial and plan.area_factor <= 1
    mocks = schedule.mocks
    reconstruction = pipeline.reconstruction
    return AnalysisInputs(
        names=Names(reconstruction.name, pipeline.name, reconstruction.label, pipeline.label),
        family=pipeline.family,
        table=table,
        layout=pipeline.build_layout(plan.pixel_arcmin),
        in_use=plan.select_bins(pipeline),
        prior=prior,
        inference=plan.settings.inference,
        seed=plan.settings.seed,
        observed=sum_tiles([schedule.observed])[0] if schedule.observed else None,
        at_fiducial=at_fiducial if is_mock_data else None,
        effects=plan.priors.nuisances.effects,
        mocks=(stack_points([survey[0] for survey in mocks]), sum_tiles(mocks)) if mocks else None,
        differences={
            error: sum_tiles(surveys) - sum_tiles(schedule.fiducial[: len(surveys)])
            for error, surveys in schedule.perturbed.items()
        },
    )


def _assign_realisation_ids(plan: Plan, realisations: list[Realisation]) -> list[int]:
    """Return an integer for each realisation, equal for those that share a random seed."""
    labels = [(r.group, plan.model.suite.sky_label(r)) for r in realisations]
    ids = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    return [ids[label] for label in labels]


def summarise_survey(plan: Plan) -> SurveySummary:
    """Summarise the suite and the size of the survey."""
    model = plan.model
    area_deg2 = plan.area_factor * float(plan.areas_deg2.sum())
    return SurveySummary(model.suite.description, model.survey.count, area_deg2, plan.pixel_arcmin)


def add_map_results(results: Results, plan: Plan, lookup: ValueLookup) -> Results:
    """Return the results with map accuracies, example maps, the B-mode test and the effects."""
    accuracy, maps = [], []
    for product in plan.accuracies:
        rmse, kernel = np.mean([lookup(r, 0, product) for r in plan.accuracy_maps], axis=0).tolist()
        reconstruction = product.reconstruction
        accuracy.append(
            MapAccuracy(reconstruction.label, reconstruction.shear_smoothing_arcmin, rmse, kernel)
        )
    for product in plan.pictures:
        kappa, truth, mask = lookup(plan.near_fiducial[0], 0, product)
        method = product.reconstruction.implementation
        maps.append(ExampleMap(method.label, method.denoises, kappa))
    example = Example(truth, mask > 0, maps)
    observation = _test_observation(plan, lookup)
    nuisances = plan.priors.nuisances
    effects = Effects(nuisances.effects, plan.priors.fixed, nuisances.left_out)
    return replace(
        results, accuracy=accuracy, example=example, observation=observation, effects=effects
    )


def _test_observation(plan: Plan, lookup: ValueLookup) -> Observation | None:
    """Test the observed B modes by power ratios between bands, which do not depend on sigma_e.

    Each simulated survey of the null distribution combines independent maps of the tiles.
    """
    survey = plan.model.survey
    if not isinstance(survey, ObservedTiles):
        return None
    (product,) = plan.b_modes
    schedule = plan.schedule
    by_tile: list[dict[object, Realisation]] = [{} for _ in range(survey.count)]
    for r in schedule.covariance or schedule.training:
        by_tile[r.tile].setdefault(plan.model.suite.sky_label(r), r)
    surveys = [schedule.observed, *zip(*(tile.values() for tile in by_tile), strict=False)]
    power = np.array([sum(lookup(r, 0, product) for r in tiles) for tiles in surveys])
    ratios = np.log(power[:, 1:] / power[:, :1])
    return Observation(survey.read_notes(), run_null_test(ratios[0], ratios[1:]))
