"""The realisations that a study simulates, in a node design or a spread design."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from massmap.inference.prior import Prior
from massmap.inference.training_set import require_enough_simulations
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.realisation import Group, Realisation, create_rng
from massmap.study.config.sections import Settings
from massmap.study.design.nuisances import compute_perturbations
from massmap.study.design.priors import Priors
from massmap.utils.errors import InputError

MAX_MAPS = 5_000_000
# A spread design takes its cosmologies in blocks, and simulates each in twenty rounds. So a larger
# design starts with a smaller one, and the set-up of a cosmology costs little beside its maps.
_POINTS_PER_BLOCK = 64
_ROUNDS_PER_BLOCK = 20
_FIDUCIAL_MAP_COUNT = 12
_PERTURBED_SURVEY_COUNT = 12
# A forecast's cosmologies are thinned to this fraction far from the fiducial S_8.
_MIN_DENSITY = 0.25
_DENSE_WIDTH = 0.2  # of the unthinned region, as a fraction of the simulated range of S_8
# Above this area a forecast contracts its cosmologies toward the fiducial point, by the fourth root
# of the ratio of areas. Each parameter's offset is multiplied by this power of that factor.
_CONTRACTION_AREA_DEG2 = 200
_CONTRACTION_POWERS = {"Omega_m": 1, "sigma_8": 1, "w0": 0.5}
_UNCONTRACTED_STRIDE = 4  # every fourth cosmology is not contracted, so the full prior is simulated

SurveyRealisation = list[Realisation]  # one for each tile


@dataclass(frozen=True, eq=False)
class Schedule:
    """The realisations of a study, grouped by purpose.

    Attributes:
        training, covariance: The rows of the simulation table.
        noise_draws: The number of noise draws for each realisation of the covariance set.
        fiducial: Surveys at the fiducial point, which are not in the table.
        perturbed: For each entry of [systematics], the first fiducial surveys with that error.
        mocks: Surveys at draws from the prior.
        observed: The tiles of the observation, if there is one.
    """

    training: list[Realisation]
    covariance: list[Realisation]
    noise_draws: int
    fiducial: list[SurveyRealisation]
    perturbed: dict[tuple[str, float], list[SurveyRealisation]]
    mocks: list[SurveyRealisation]
    observed: SurveyRealisation

    def find_near_fiducial(self, prior: Prior) -> list[Realisation]:
        """Return maps at or near the fiducial point, in an order that more maps do not change."""
        at_fiducial = self.covariance or [r for survey in self.fiducial for r in survey]
        if at_fiducial:
            return at_fiducial
        points = np.array([[r.values[name] for name in prior.names] for r in self.training])
        distances = (((points - prior.fiducial) / np.ptp(prior.box, axis=0)) ** 2).sum(axis=1)
        return [self.training[i] for i in distances.argsort(kind="stable")]


def build_schedule(settings: Settings, model: ForwardModel, priors: Priors) -> Schedule:
    """List a study's realisations; raise InputError if there are too many or too few."""
    counts, names, tile_count = settings.simulations, priors.prior.names, model.survey.count
    design = (SpreadDesign if counts.maps else NodeDesign)(settings, model, priors)
    draw_count, covariance_count = counts.noise_draws or 1, counts.covariance or 0
    total = design.map_count + (covariance_count * draw_count + counts.mocks) * tile_count
    if total > MAX_MAPS:
        raise InputError(f"{total:,} maps are past the limit of {MAX_MAPS:,}; request fewer")

    def build_survey(group: Group, point: np.ndarray, seed: int) -> SurveyRealisation:
        return _build_survey(group, names, point, seed, tile_count)

    training, point = list(design.generate_training()), design.fiducial_point
    fiducial = [build_survey(design.fiducial_group, point, i) for i in range(design.fiducial_count)]
    covariance = [r for i in range(covariance_count) for r in build_survey("covariance", point, i)]
    # Each tile has its own mean, so a seed that only one tile uses adds no degree of freedom.
    seeds = {model.suite.sky_label(r) for r in training if r.tile == 0}
    point_count = len({realisation.point for realisation in training})
    require_enough_simulations(len(names), point_count, len(seeds), covariance_count)
    values = dict(model.fixed) | dict(zip(names, point.tolist(), strict=True))
    perturbed = {
        error: [[_update_point(r, update) for r in s] for s in fiducial[:_PERTURBED_SURVEY_COUNT]]
        for error, update in compute_perturbations(settings.systematics, model, values).items()
    }
    if perturbed and not fiducial:
        raise InputError("[systematics] needs a fiducial node with maps of its own; remove it")
    # Rounded, so that round-off on another machine does not give a different point.
    mocks = [
        build_survey("mock", priors.prior.draw(create_rng(settings.seed, "mock", i)).round(6), i)
        for i in range(counts.mocks)
    ]
    observed = []
    if settings.observation:
        nodes = model.suite.design
        observed = _build_survey("observed", nodes.names, nodes.fiducial, 0, tile_count)
    return Schedule(training, covariance, draw_count, fiducial, perturbed, mocks, observed)


@dataclass(frozen=True, eq=False)
class NodeDesign:
    """Training maps at the suite's nodes, with several full surveys at each."""

    settings: Settings
    model: ForwardModel
    priors: Priors
    fiducial_group: Group = "training"  # the fiducial surveys use the training set's seeds

    @cached_property
    def _survey_counts(self) -> list[int]:
        suite, requested = self.model.suite, self.settings.simulations.training or 0
        return [
            suite.get_survey_count(tuple(node), requested) for node in suite.design.nodes.tolist()
        ]

    @property
    def map_count(self) -> int:
        """An upper bound on the number of training and fiducial maps."""
        return (sum(self._survey_counts) + max(self._survey_counts)) * self.model.survey.count

    @property
    def fiducial_point(self) -> np.ndarray:
        """The suite's fiducial node, even if the forecast has moved, with fiducial nuisances."""
        node = self.model.suite.design.fiducial
        return np.r_[node, self.priors.simulated.fiducial[len(node) :]]

    @property
    def fiducial_count(self) -> int:
        """The number of fiducial surveys."""
        count = self.settings.simulations.training or 0
        return count if self.model.suite.has_fiducial_node else 0

    def generate_training(self) -> Iterator[Realisation]:
        """Yield the maps of each node, each with its own draw of the nuisances."""
        nodes, tile_count = self.model.suite.design, self.model.survey.count
        for index, node in enumerate(nodes.nodes):
            for seed in range(self._survey_counts[index]):
                for realisation in _build_survey("training", nodes.names, node, seed, tile_count):
                    yield self._draw_nuisances(realisation, index)

    def _draw_nuisances(self, realisation: Realisation, node_index: int) -> Realisation:
        """Add the suite's own nuisances, and random values of the others."""
        nuisances = self.priors.nuisances.simulated
        if not nuisances:
            return realisation
        stream = node_index, realisation.seed, realisation.tile
        rng = create_rng(self.settings.seed, "design", *stream)
        draws = {
            p.name: round(p.concentrate_design(rng.uniform(p.low, p.high)), 6) for p in nuisances
        }
        return _update_point(realisation, draws | self.model.suite.get_nuisance_values(realisation))


@dataclass(frozen=True, eq=False)
class SpreadDesign:
    """Training maps at Sobol points of the simulated region, each seed at two of them.

    The structures and the noise cancel from the difference of such a pair, which therefore
    measures the slopes far better than two independent maps would.
    """

    settings: Settings
    model: ForwardModel
    priors: Priors
    fiducial_group: Group = "fiducial"

    @property
    def map_count(self) -> int:
        """The number of training maps."""
        return self.settings.simulations.maps or 0

    @property
    def fiducial_point(self) -> np.ndarray:
        """The fiducial point of the simulated region."""
        return self.priors.simulated.fiducial

    @property
    def fiducial_count(self) -> int:
        """The number of fiducial surveys."""
        if any(self.settings.systematics.values()):
            return _PERTURBED_SURVEY_COUNT
        return math.ceil(_FIDUCIAL_MAP_COUNT / self.model.survey.count)

    def generate_training(self) -> Iterator[Realisation]:
        """Yield the maps in rounds, each of which visits one block of cosmologies."""
        settings, region = self.settings, self.priors.simulated
        map_count, tile_count = self.map_count, self.model.survey.count
        if map_count < 4 * tile_count:
            raise InputError(
                f"{map_count} maps are too few for {tile_count} tiles; use at least "
                f"{4 * tile_count}"
            )
        # Two seeds that share a draw of the nuisances measure the emulator's misfit, which does not
        # average down over a survey's tiles.
        fits_data = bool(settings.observation or settings.simulations.mocks)
        repeat_count = 2 if fits_data and tile_count > 1 and self.priors.nuisances.parameters else 1
        round_count = math.ceil(map_count / _POINTS_PER_BLOCK)
        block_count = math.ceil(round_count / _ROUNDS_PER_BLOCK)
        cosmologies = self._sample_cosmologies(block_count * _POINTS_PER_BLOCK)
        cosmologies, is_contracted = self._contract_cosmologies(cosmologies)
        is_nuisance = [parameter.is_nuisance for parameter in region.parameters]
        low, high = region.box
        for index in range(round_count):
            rng = create_rng(settings.seed, "design", index // repeat_count)
            first_row = index * _POINTS_PER_BLOCK
            block_start = index // _ROUNDS_PER_BLOCK * _POINTS_PER_BLOCK
            order = block_start + rng.permutation(_POINTS_PER_BLOCK)
            # Contracted points are paired with each other.
            points = cosmologies[order[np.argsort(is_contracted[order], kind="stable")]]
            points[:, is_nuisance] = rng.uniform(low, high, points.shape)[:, is_nuisance]
            for column, parameter in zip(points.T, region.parameters, strict=True):
                column[:] = parameter.concentrate_design(column)
            for row, values in enumerate(points.round(6).tolist(), first_row):
                if row < map_count:
                    point = tuple(zip(region.names, values, strict=True))
                    yield Realisation("training", point, *divmod(row // 2, tile_count))

    def _sample_cosmologies(self, count: int) -> np.ndarray:
        """Return `count` Sobol points; for a forecast they are densest near the fiducial S_8."""
        region, log2_points = self.priors.simulated, 10
        while True:
            points = region.grid(log2_points, self.settings.seed)
            if region.s8_range and not self.settings.observation:
                fiducial_s8 = region.with_derived(region.fiducial[None])[0, -1]
                offsets = region.with_derived(points)[:, -1] - fiducial_s8
                weights = np.exp(-0.5 * (offsets / (_DENSE_WIDTH * np.ptp(region.s8_range))) ** 2)
                kept_counts = np.floor(np.cumsum(_MIN_DENSITY + (1 - _MIN_DENSITY) * weights))
                points = points[np.diff(kept_counts, prepend=0) > 0]
            if len(points) >= count:
                return points[:count]
            log2_points += 1

    def _contract_cosmologies(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points, most of them moved toward the fiducial one, and a mask of those.

        A large survey's posterior is narrow, and needs precise slopes only there. The offsets
        shrink along the contours of S_8.
        """
        region, area_deg2 = self.priors.simulated, self.settings.survey.area_deg2 or 1
        factor = min((_CONTRACTION_AREA_DEG2 / area_deg2) ** 0.25, 1)
        is_contracted = (np.arange(len(points)) % _UNCONTRACTED_STRIDE > 0) & (factor < 1)
        points = points.copy()
        if not self.settings.observation:
            factors = np.array([factor ** _CONTRACTION_POWERS.get(n, 0) for n in region.names])
            centre = region.inputs(region.fiducial[None])
            offsets = region.inputs(points[is_contracted]) - centre
            points[is_contracted] = region.from_inputs(centre + factors * offsets)[0]
        return points, is_contracted


def _build_survey(
    group: Group, names: Sequence[str], values: np.ndarray, seed: int, tile_count: int
) -> SurveyRealisation:
    point = tuple(zip(names, values.tolist(), strict=True))
    return [Realisation(group, point, seed, tile) for tile in range(tile_count)]


def _update_point(realisation: Realisation, values: dict[str, float]) -> Realisation:
    return replace(realisation, point=tuple((realisation.values | values).items()))
