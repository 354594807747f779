"""The analysis repeated on subsets of a data vector: scales, starlet bands and source bins."""

from collections.abc import Iterator

import numpy as np

from massmap.inference.held_out import HeldOut
from massmap.inference.in_sample import InSample
from massmap.results.constraint import FewerBands, SimulatedData, Subset
from massmap.study.analysis.inputs import AnalysisInputs
from massmap.study.analysis.nuisances import compute_unmodelled_biases

_MAX_SCALE_CUTS = 4
_MIN_BINS = 2
_COARSEST_BAND_COUNT = 3


def analyse_scale_cuts(inputs: AnalysisInputs, used: np.ndarray, full: HeldOut) -> list[Subset]:
    """Analyse the full data vector, and again after each doubling of the smallest scale."""
    scales = inputs.layout.scales_arcmin
    if np.isnan(scales).any():
        return [_analyse_subset(inputs, "all", inputs.in_use, full)]
    smallest = inputs.inference.smallest_scale_arcmin or float(f"{scales[used].min():.3g}")
    subsets = [_analyse_subset(inputs, f"{smallest:g}'", inputs.in_use, full)]
    kept_count = used.sum()
    for cut in smallest * 2.0 ** np.arange(1, _MAX_SCALE_CUTS):
        bins = used & inputs.layout.select_above(cut)
        if _MIN_BINS <= bins.sum() < kept_count:
            subsets.append(_analyse_subset(inputs, f"{cut:g}'", bins))
            kept_count = bins.sum()
    return subsets


def analyse_source_bins(inputs: AnalysisInputs, used: np.ndarray) -> Iterator[Subset]:
    """Analyse separately each source bin that has a map of its own."""
    sources = inputs.layout.sources
    for name in dict.fromkeys(sources[used].tolist()):
        bins = used & (sources == name)
        if name.isdigit() and _MIN_BINS <= bins.sum() < used.sum():
            yield _analyse_subset(inputs, name, bins, with_biases=False)


def _analyse_subset(
    inputs: AnalysisInputs,
    label: str,
    bins: np.ndarray,
    estimator: HeldOut | None = None,
    with_biases: bool = True,
) -> Subset:
    estimator = estimator or HeldOut.fit(inputs.table.select(bins), inputs.prior)
    name, observed = inputs.prior.amplitude, inputs.observed
    forecast = inputs.sample_posterior(estimator.forecast())
    main = forecast
    if observed is not None:
        main = inputs.sample_posterior(estimator.likelihood(observed[bins]))
    has_biases = with_biases and any(inputs.effects.values())
    return Subset(
        label=label,
        bins=int(bins.sum()),
        fom=forecast.fom[",".join(inputs.prior.headline)],
        mean=main.mean[name],
        std=main.std[name],
        biases=compute_unmodelled_biases(inputs, estimator, name) if has_biases else {},
        converged=forecast.converged and main.converged,
    )


def list_bands_in_use(inputs: AnalysisInputs) -> list[str]:
    """List the starlet bands of the data vector, finest first."""
    layout = inputs.layout
    in_bands = inputs.in_use & ~layout.select_bands([])
    return [band for band in layout.bands if (in_bands & layout.select_bands([band])).any()]


def analyse_band_subsets(
    inputs: AnalysisInputs, used: np.ndarray, full: InSample
) -> tuple[list[FewerBands], list[SimulatedData]]:
    """Return the forecasts without the finer bands, and the fiducial surveys' posteriors.

    Args:
        inputs: The pipeline's simulations and data.
        used: True for the bins that are in use and not empty.
        full: The in-sample estimator fitted to all bins in use.
    """
    fewer = []
    tested = [(list_bands_in_use(inputs), inputs.in_use, full)]
    # A measurement or a forecast has scale cuts instead.
    band_sets = _generate_band_sets(inputs, used) if inputs.is_comparison else ()
    for bands in band_sets:
        bins = inputs.in_use & inputs.layout.select_bands(bands)
        table = inputs.table.select(bins)
        held_out = HeldOut.fit(table, inputs.prior)
        in_sample = InSample.fit(table, inputs.prior, held_out)
        estimators: dict[str, InSample | HeldOut] = {"in_sample": in_sample, "held_out": held_out}
        forecasts = {key: inputs.sample_posterior(e.forecast()) for key, e in estimators.items()}
        fewer.append(FewerBands(bands, forecasts))
        if len(fewer) == 1:
            tested.append((bands, bins, in_sample))
    if inputs.at_fiducial is None:
        return fewer, []
    data = inputs.at_fiducial.mean(axis=0)
    return fewer, [
        SimulatedData(bands, inputs.sample_posterior(estimator.likelihood(data[bins])))
        for bands, bins, estimator in tested
    ]


def _generate_band_sets(inputs: AnalysisInputs, used: np.ndarray) -> Iterator[list[str]]:
    """Yield the three coarsest bands, then add each finer one except the finest.

    There are none unless the full data vector is in bands.
    """
    bands = list_bands_in_use(inputs)
    if not inputs.layout.select_bands([]).any():
        for first in range(len(bands) - _COARSEST_BAND_COUNT, 0, -1):
            if (used & inputs.layout.select_bands(bands[first:])).sum() > 1:
                yield bands[first:]
