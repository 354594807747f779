"""Measuring products on a tile's shear. Observed and simulated tiles take the same steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched

import numpy as np

from massmap.core.filters import smooth_gaussian
from massmap.core.maps import ALL, MassMap, ShearMap, merge_convergences, merge_masks, merge_shears
from massmap.core.spectrum import Spectrum
from massmap.simulation.forward_model import ForwardModel, Simulation
from massmap.simulation.realisation import Realisation
from massmap.simulation.survey import ObservedTiles
from massmap.statistics.signal_modes import (
    DEFAULT_MODE_COUNT,
    Mode,
    compute_mean_noise,
    signal_modes,
)
from massmap.study.pipelines.products import (
    NO_RECONSTRUCTION,
    Diagnostic,
    Product,
    Reconstruction,
    Source,
)

# The value of each product on each map, which is a realisation and a draw of its noise.
ProductValues = dict[tuple[Realisation, int, Product], np.ndarray]


@dataclass(frozen=True)
class Job:
    """One realisation, and for each draw of its noise the products to measure."""

    realisation: Realisation
    draws: dict[int, tuple[Product, ...]]

    def split(self, max_draw_count: int) -> list[Job]:
        """Divide the job into jobs of at most `max_draw_count` noise draws each."""
        batches = batched(self.draws.items(), max_draw_count, strict=False)
        return [Job(self.realisation, dict(batch)) for batch in batches]


def run_job(model: ForwardModel, job: Job) -> ProductValues:
    """Simulate and measure. No value depends on what else the job, or its worker, does."""
    values: ProductValues = {}
    for (draw, products), tile in zip(job.draws.items(), generate_tiles(model, job), strict=True):
        measured = measure_products(model, job.realisation, draw, tile, products)
        values |= {(job.realisation, draw, product): value for product, value in measured.items()}
    return values


def generate_tiles(model: ForwardModel, job: Job) -> Iterator[Simulation]:
    """Yield the shear for each of a job's draws. An observation's true convergence is NaN."""
    if job.realisation.group != "observed":
        return model.simulate(job.realisation, job.draws)
    assert isinstance(model.survey, ObservedTiles)
    shears = model.survey.shears(job.realisation.tile)
    return iter([Simulation(shears, np.full((len(shears), 1), np.nan))])


def measure_products(
    model: ForwardModel,
    realisation: Realisation,
    draw: int,
    tile: Simulation,
    products: Sequence[Product],
) -> dict[Product, np.ndarray]:
    """Measure each product on one tile. Each map is reconstructed once, for all its products."""

    @cache
    def get_shear(source: Source) -> ShearMap:
        if isinstance(source, Mode):
            return source.combine_shears(tile.shears)
        return merge_shears(tile.shears, source)

    def reconstruct(reconstruction: Reconstruction, source: Source) -> MassMap:
        """Reconstruct the masked shear after smoothing, which leaves mask and sigma unchanged."""
        shear, method = get_shear(source), reconstruction.implementation
        if sigma_pixels := reconstruction.shear_smoothing_arcmin / shear.pixel_arcmin:
            shear = ShearMap.on(shear.footprint, smooth_gaussian(shear.gamma, sigma_pixels))
        spectrum = _get_spectrum(model, source) if method.denoises else None
        # Modes are numbered after the source bins, so that each map has its own random numbers.
        index = (len(tile.shears) + source.number,) if isinstance(source, Mode) else source
        rng = model.method_rng(realisation, draw, *index)
        return method(shear, spectrum, rng, **dict(reconstruction.options))

    values = {}
    for reconstruction in dict.fromkeys(product.reconstruction for product in products):
        group = [product for product in products if product.reconstruction == reconstruction]
        sources = dict.fromkeys(source for product in group for source in product.sources)
        is_shear = reconstruction == NO_RECONSTRUCTION
        maps = {s: reconstruct(reconstruction, s) for s in sources if not is_shear}
        for product in group:
            footprints = [get_shear(source).footprint for source in product.sources]
            if isinstance(product.measure, Diagnostic):
                truth = merge_convergences(tile.kappa, [s.footprint for s in tile.shears], ALL)
                values[product] = product.measure(maps[ALL], truth, footprints[0])
            else:
                stack = [get_shear(s).gamma if is_shear else maps[s].e for s in product.sources]
                values[product] = product.measure(np.array(stack), footprints).astype("f4").ravel()
    return values


def _get_spectrum(model: ForwardModel, source: Source) -> Spectrum:
    """Return a map's fiducial spectrum. A mode's has the shape of all source bins merged."""
    if isinstance(source, Mode):
        return model.spectrum(ALL).scaled(source.power)
    return model.spectrum(source)


def compute_modes(model: ForwardModel, realisation: Realisation) -> tuple[Mode, ...]:
    """Return the leading signal modes of one simulation, rounded to agree across machines."""
    (tile,) = model.simulate(realisation, [0])
    footprints = [shear.footprint for shear in tile.shears]
    observed = merge_masks(footprints)
    mode_count = min(DEFAULT_MODE_COUNT, len(footprints))
    noise = compute_mean_noise(footprints)
    weights = signal_modes(tile.kappa, noise, observed, mode_count).round(2)
    merged = merge_convergences(tile.kappa, footprints, ALL)[observed]
    powers = ((weights @ tile.kappa[:, observed]).var(axis=1) / merged.var()).clip(1e-4)
    # Adding 0 turns a weight of -0.0 into 0.0, which would otherwise have another key.
    return tuple(
        Mode(number, tuple((row + 0).tolist()), float(f"{power:.2g}"))
        for number, (row, power) in enumerate(zip(weights, powers, strict=True))
    )
