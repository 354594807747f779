"""A study as a list of pure, seeded jobs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from massmap.core.maps import merge_counted_masks
from massmap.inference.table import MAX_BINS
from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.realisation import Realisation
from massmap.study.config.sections import Settings
from massmap.study.design.model import build_forward_model
from massmap.study.design.priors import Priors
from massmap.study.design.schedule import Schedule, build_schedule
from massmap.study.design.user_model import Simulator, wrap_user_model
from massmap.study.pipelines.measuring import Job, compute_modes
from massmap.study.pipelines.pipeline import Pipeline, build_pipelines, select_bins
from massmap.study.pipelines.products import (
    KAISER_SQUIRES,
    NO_RECONSTRUCTION,
    Accuracy,
    BModes,
    Picture,
    Product,
    Reconstruction,
)
from massmap.utils.errors import InputError

_PAPER_SHEAR_SMOOTHING_ARCMIN = 0.4
# Pilot maps fix the edges of the histograms. They hold about this many pixels together.
_PILOT_PIXELS = 500_000
_MIN_PILOT_MAPS, _MAX_PILOT_MAPS = 2, 10
_ACCURACY_MAP_COUNT = 25

# Returns the value of a product on one noise draw of one realisation.
ValueLookup = Callable[[Realisation, int, Product], np.ndarray]


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that a study will simulate and measure.

    Attributes:
        settings: The study's settings, with every count filled in.
        model: The forward model, which makes the noisy shear of each realisation.
        priors: The prior of the analysis, and the region that is simulated.
        schedule: The realisations to simulate.
        pipelines: The pairs of a method and a data vector that are compared.
    """

    settings: Settings
    model: ForwardModel
    priors: Priors
    schedule: Schedule
    pipelines: list[Pipeline]

    @staticmethod
    def from_settings(
        settings: Settings, directory: Path, simulator: Simulator | None = None
    ) -> Plan:
        """Build the plan; raise InputError if the settings alone show that it cannot work."""
        settings, model, priors = build_forward_model(settings, directory / "binned", simulator)
        model = wrap_user_model(model, directory)
        plan = Plan(settings, model, priors, build_schedule(settings, model, priors), [])
        model.suite.prepare((job.realisation for job in plan.generate_jobs()), model.survey)
        get_modes = partial(compute_modes, model, plan.near_fiducial[0])
        pipelines = build_pipelines(settings, model.survey.footprints(0), get_modes)
        plan = replace(plan, pipelines=pipelines)
        has_bands = (p.build_layout(plan.pixel_arcmin).bands for p in plan.pipelines)
        if settings.inference.bands and not any(has_bands):
            raise InputError("no statistic has starlet bands; remove inference.bands")
        for pipeline in plan.pipelines:
            bin_count = len(plan.select_bins(pipeline))
            if bin_count > MAX_BINS:
                raise InputError(
                    f"{pipeline.name} has {bin_count:,} bins, past the limit of {MAX_BINS:,}; "
                    "use fewer source bins or statistics"
                )
        return plan

    def fit_edges(self, lookup: ValueLookup) -> Plan:
        """Return a copy with the histogram edges and levels that the pilot jobs have measured."""

        def fit_product(product: Product) -> Product:
            with suppress(KeyError):
                pilot, jobs = self.pilots[product], self.list_pilot_jobs()
                measured = [lookup(job.realisation, 0, pilot) for job in jobs]
                return replace(product, measure=product.statistic.fit(measured))
            return product

        pipelines = [
            replace(p, products=tuple(map(fit_product, p.products))) for p in self.pipelines
        ]
        return replace(self, pipelines=pipelines)

    @property
    def pixel_arcmin(self) -> float:
        """The side of a pixel, in arcminutes."""
        return self.model.survey.pixel_arcmin

    @property
    def pixel_count(self) -> int:
        """The number of pixels in a typical map."""
        return self.model.survey.footprints(0)[0].mask.size

    @cached_property
    def areas_deg2(self) -> np.ndarray:
        """The area of each tile in which any source bin was observed."""
        tiles = map(self.model.survey.footprints, range(self.model.survey.count))
        counts = np.array([merge_counted_masks(bins).sum() for bins in tiles])
        return counts * (self.pixel_arcmin / 60) ** 2

    def select_bins(self, pipeline: Pipeline) -> np.ndarray:
        """Return a mask of the bins of a pipeline's data vector that the settings allow."""
        return select_bins(pipeline, self.pixel_arcmin, self.settings.inference)

    @property
    def area_factor(self) -> float:
        """The survey's area over that of its simulated tiles."""
        simulated = float(self.areas_deg2.sum())
        return (self.settings.survey.area_deg2 or simulated) / simulated

    @cached_property
    def products(self) -> tuple[Product, ...]:
        """The products of the data vectors, each once."""
        return tuple(dict.fromkeys(product for p in self.pipelines for product in p.products))

    @cached_property
    def pilots(self) -> dict[Product, Product]:
        """For each product that learns its edges or levels, the product that measures them."""
        return {p: replace(p, measure=m) for p in self.products if (m := p.statistic.pilot)}

    @cached_property
    def b_modes(self) -> list[Product]:
        """The product for an observation's B-mode test, which uses the Kaiser-Squires map."""
        return [Product(KAISER_SQUIRES, BModes())] if self.schedule.observed else []

    @cached_property
    def accuracies(self) -> list[Product]:
        """The error of each method's map, without and with smoothing of the shear."""
        smoothing = self.settings.shear_smoothing_arcmin or _PAPER_SHEAR_SMOOTHING_ARCMIN
        return [
            Product(replace(reconstruction, shear_smoothing_arcmin=arcmin), Accuracy())
            for reconstruction in self._reconstructions
            for arcmin in (0.0, smoothing)
        ]

    @cached_property
    def pictures(self) -> list[Product]:
        """The products that keep each method's map itself, for the report's example."""
        return [Product(reconstruction, Picture()) for reconstruction in self._reconstructions]

    @property
    def all_products(self) -> list[Product]:
        """Everything that any job measures."""
        diagnostics = *self.accuracies, *self.pictures, *self.b_modes
        return [*self.products, *self.pilots.values(), *diagnostics]

    @cached_property
    def accuracy_maps(self) -> list[Realisation]:
        """The maps on which the `accuracies` are measured: one at each of the first nodes."""
        by_cosmology: dict[tuple[float, ...], Realisation] = {}
        for realisation in self.schedule.training:
            by_cosmology.setdefault(self.get_cosmology(realisation), realisation)
        return list(by_cosmology.values())[:_ACCURACY_MAP_COUNT]

    @cached_property
    def near_fiducial(self) -> list[Realisation]:
        """Maps at or near the fiducial point. The first one is the report's example."""
        return self.schedule.find_near_fiducial(self.priors.prior)

    def get_cosmology(self, realisation: Realisation) -> tuple[float, ...]:
        """Return the values of the suite's own parameters."""
        return tuple(v for name, v in realisation.point if name in self.model.suite.design.names)

    def get_setup_key(self, realisation: Realisation) -> tuple[float, ...]:
        """Return a key that is equal for realisations that share their expensive set-up."""
        suite, cosmology = self.model.suite, self.get_cosmology(realisation)
        if suite.reads_full_skies and realisation.group != "observed":
            return *cosmology, *suite.get_file_label(realisation)
        return cosmology

    def list_pilot_jobs(self) -> list[Job]:
        """List the few jobs near the fiducial point that fix the edges of the histograms."""
        if not self.pilots:
            return []
        count = min(max(_PILOT_PIXELS // self.pixel_count, _MIN_PILOT_MAPS), _MAX_PILOT_MAPS)
        draws = {0: tuple(dict.fromkeys(self.pilots.values()))}
        return [Job(realisation, draws) for realisation in self.near_fiducial[:count]]

    def generate_jobs(self) -> Iterator[Job]:
        """Yield all jobs, ordered by cosmology and then by tile, so that set-up is shared."""
        schedule = self.schedule
        common = (*self.products, *self.b_modes)
        extras = {realisation: tuple(self.accuracies) for realisation in self.accuracy_maps}
        example = self.near_fiducial[0]
        extras[example] = (*extras.get(example, ()), *self.pictures)
        perturbed = [survey for surveys in schedule.perturbed.values() for survey in surveys]
        surveys = *schedule.fiducial, *perturbed, schedule.observed, *schedule.mocks
        later_draws = dict.fromkeys(range(1, schedule.noise_draws), self.products)
        for group in (schedule.training, [r for s in surveys for r in s], schedule.covariance):
            for r in sorted(group, key=lambda r: (self.get_setup_key(r), r.tile)):
                draws = {0: (*common, *extras.get(r, ()))}
                yield Job(r, draws | later_draws if r.group == "covariance" else draws)

    @cached_property
    def _reconstructions(self) -> list[Reconstruction]:
        """The methods of the pipelines. A study of the shear alone is illustrated with KS."""
        used = dict.fromkeys(pipeline.reconstruction for pipeline in self.pipelines)
        return [one for one in used if one != NO_RECONSTRUCTION] or [KAISER_SQUIRES]
