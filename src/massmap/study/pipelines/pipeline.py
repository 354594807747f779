"""The pipelines that the settings name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from massmap.core.footprint import Footprint
from massmap.core.maps import ALL
from massmap.mapping.methods.registry import METHODS
from massmap.results.constraint import LISTED_FAMILY, NO_METHOD
from massmap.statistics.histogram import Histogram, Rebinned
from massmap.statistics.registry import STATISTICS
from massmap.statistics.signal_modes import Mode
from massmap.statistics.signal_to_noise import SCALE_PER_SIGMA
from massmap.statistics.statistic import Layout, Statistic
from massmap.study.config.sections import (
    InferenceSection,
    NamedFunction,
    PipelineEntry,
    Settings,
    drop_duplicates,
    get_function_name,
)
from massmap.study.pipelines.products import NO_RECONSTRUCTION, Product, Reconstruction, Source
from massmap.study.pipelines.user_functions import UserFunction, get_parameters
from massmap.study.pipelines.user_statistic import UserStatistic
from massmap.utils.errors import InputError, require_iterations

# The paper's single-scale kernels, for maps that are already denoised and for those that are not.
_DENOISED_KERNEL_ARCMIN = 1.0
_NOISY_KERNEL_ARCMIN = 2.0
# The arguments that massmap passes to a method or a statistic, which are therefore not options.
_NOT_OPTIONS = "shear", "spectrum", "rng", "kappa", "sigma", "mask", "pixel_arcmin", "levels"


@dataclass(frozen=True)
class Pipeline:
    """One entry of the comparison. Its data vector is its products, concatenated.

    Attributes:
        products: The measurements that make up the data vector, in order.
        name: The name of its statistic in files. No two pipelines of one method share it.
        label: The name of its statistic in tables and figures.
        family: Pipelines of one family are compared with each other.
    """

    products: tuple[Product, ...]
    name: str
    label: str
    family: str

    @property
    def reconstruction(self) -> Reconstruction:
        """The mass-mapping method and its options, which all products of the convergence share."""
        used = (p.reconstruction for p in self.products if not p.statistic.takes_shear)
        return next(used, NO_RECONSTRUCTION)

    def build_layout(self, pixel_arcmin: float) -> Layout:
        """Return the layout of its data vector."""
        return Layout(tuple(block for p in self.products for block in p.build_blocks(pixel_arcmin)))


def build_pipelines(
    settings: Settings, footprints: Sequence[Footprint], get_modes: Callable[[], Sequence[Mode]]
) -> list[Pipeline]:
    """Build the pipelines for a survey whose source bins have these footprints.

    A statistic that has a pilot gets provisional settings.
    """
    builder = _PipelineBuilder(settings, footprints, cache(get_modes))
    pipelines = [p for entry in settings.entries for p in builder.build_pipelines(entry)]
    if not settings.pipelines:  # every method gives the same pipeline for a statistic of the shear
        pipelines = drop_duplicates(pipelines)
    names = [(p.reconstruction.name, p.name) for p in pipelines]
    if duplicates := [pair for pair in names if names.count(pair) > 1]:
        raise InputError(f"{' with '.join(duplicates[0])} is listed twice; give each a name")
    return pipelines


class _PipelineBuilder:
    """A builder that loads each user's function once, and validates every name."""

    def __init__(
        self,
        settings: Settings,
        footprints: Sequence[Footprint],
        get_modes: Callable[[], Sequence[Mode]],
    ):
        self._settings, self._footprints, self._get_modes = settings, footprints, get_modes
        named = (e.method for e in settings.entries)
        self._methods = _load_functions("method", named, [*METHODS, NO_METHOD])
        named = (statistic for e in settings.entries for statistic in e.statistic)
        self._statistics = _load_functions("statistic", named, STATISTICS)
        methods, statistics = [*METHODS, *self._methods], [*STATISTICS, *self._statistics]
        _require_known("method or statistic for [options]", settings.options, methods + statistics)
        _require_known("method for [kernels_arcmin]", settings.kernels_arcmin, methods)
        scopes = [(entry.source_bins, [entry]) for entry in settings.entries]
        for choice, entries in (*scopes, (settings.source_bins, settings.entries)):
            if isinstance(choice, dict):
                used = (get_function_name(s) for entry in entries for s in entry.statistic)
                _require_known("statistic for source_bins", choice, dict.fromkeys(used))

    def build_pipelines(self, entry: PipelineEntry) -> Iterator[Pipeline]:
        """Yield an entry's pipeline, or one for each of the method's smoothing kernels."""
        settings = self._settings
        reconstruction = self._build_reconstruction(get_function_name(entry.method))
        parts = list(dict.fromkeys(map(get_function_name, entry.statistic)))
        name = entry.name or "+".join(parts)
        has_kernels = "gaussian_peaks" in parts and reconstruction != NO_RECONSTRUCTION
        kernels = self._select_kernels(reconstruction) if has_kernels else [0.0]
        for i, kernel in enumerate(kernels):
            statistics = {part: self._build_statistic(part, kernel) for part in parts}
            products = tuple(
                product
                for part, statistic in statistics.items()
                for product in self._build_products(reconstruction, statistic, entry, part)
            )
            label = entry.name or self._build_label(entry, statistics.values(), products)
            if len(kernels) > 1 and len(parts) > 1:
                label += f" ({kernel:g}')"
            family = LISTED_FAMILY if settings.pipelines else name
            yield Pipeline(products, f"{name}_{kernel:g}" if i else name, label, family)

    def _build_reconstruction(self, name: str) -> Reconstruction:
        if name == NO_METHOD:
            return NO_RECONSTRUCTION
        smoothing_arcmin = self._settings.shear_smoothing_arcmin
        default = Reconstruction(self._methods.get(name, name), (), smoothing_arcmin)
        options = self._validate_options(name, default.implementation.function)
        return replace(default, options=tuple(options.items()))

    def _build_label(
        self, entry: PipelineEntry, statistics: Iterable[Statistic], products: Sequence[Product]
    ) -> str:
        """Return the label of a pipeline that the user has not named."""
        label = " + ".join(statistic.label for statistic in statistics)
        if any(product.sources != (ALL,) for product in products):
            label += " by redshift"
        if self._settings.edges == "quantiles" and entry.edges != "quantiles":
            label += " in the paper's bins"
        return label

    def _widen_kernel(self, default_arcmin: float) -> float:
        """Widen a default smoothing kernel until it passes the study's cut in scale."""
        smallest_scale = self._settings.inference.smallest_scale_arcmin or 0
        return max(default_arcmin, smallest_scale / SCALE_PER_SIGMA)

    def _select_kernels(self, reconstruction: Reconstruction) -> list[float]:
        """Return the kernels, in arcminutes, at which a method's Gaussian peaks are counted."""
        if reconstruction.implementation.is_filtered:
            base_arcmin = 0.0
        elif reconstruction.implementation.denoises:
            base_arcmin = _DENOISED_KERNEL_ARCMIN
        else:
            base_arcmin = _NOISY_KERNEL_ARCMIN
        given = self._settings.options.get("gaussian_peaks", {})
        default = given.get("smoothing_arcmin", self._widen_kernel(base_arcmin))
        return drop_duplicates(self._settings.kernels_arcmin.get(reconstruction.name, [default]))

    def _build_statistic(self, name: str, kernel_arcmin: float) -> Statistic:
        if user := self._statistics.get(name):
            return UserStatistic(user, tuple(self._validate_options(name, user.function).items()))
        kernel = {"smoothing_arcmin": kernel_arcmin} if name == "gaussian_peaks" else {}
        options = self._validate_options(name, STATISTICS[name]) | kernel
        if default := getattr(STATISTICS[name], "smoothing_arcmin", None):
            options.setdefault("smoothing_arcmin", self._widen_kernel(default))
        return STATISTICS[name](**options)

    def _build_products(
        self, reconstruction: Reconstruction, statistic: Statistic, entry: PipelineEntry, name: str
    ) -> list[Product]:
        sources = self._select_sources(self._settings.get_source_bins(entry, name))
        if statistic.takes_shear:
            reconstruction = NO_RECONSTRUCTION
        elif reconstruction == NO_RECONSTRUCTION:
            raise InputError(f"{name} takes convergence maps; give its pipeline a method")
        if isinstance(statistic, UserStatistic):
            map_count = len(sources) if statistic.is_joint else 1
            statistic = statistic.probe_output(self._footprints[0], map_count)
        if entry.edges == "quantiles" and isinstance(statistic, Histogram):
            statistic = Rebinned(statistic)
        if statistic.is_joint:
            return [Product(reconstruction, statistic, sources)]
        return [Product(reconstruction, statistic, (bins,)) for bins in sources]

    def _select_sources(self, choice: str | list[list[int]]) -> tuple[Source, ...]:
        """Return the source of each map that a value of `source_bins` selects."""
        bin_count = len(self._footprints)
        is_unbinned_observation = bin_count == 1 and self._settings.observation
        if choice == "merged" or (is_unbinned_observation and isinstance(choice, str)):
            return (ALL,)
        if bin_count == 1:
            raise InputError("the survey has one source bin; remove source_bins, or give it more")
        if choice == "modes":
            return tuple(self._get_modes())
        bin_lists = [[b + 1] for b in range(bin_count)] if isinstance(choice, str) else choice
        if max(map(max, bin_lists)) > bin_count:
            raise InputError(f"source_bins = {choice} must name bins 1 to {bin_count}")
        bin_sets = (tuple(sorted({b - 1 for b in bins})) for bins in bin_lists)
        return tuple(dict.fromkeys(ALL if len(bins) == bin_count else bins for bins in bin_sets))

    def _validate_options(self, name: str, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the settings' options for a function, validated against its signature."""
        known = {k: p for k, p in get_parameters(function).items() if k not in _NOT_OPTIONS}
        given = self._settings.options.get(name, {})
        _require_known(f"option of {name}", given, known)
        if name in self._methods | self._statistics:
            return {key: _cast_option(given[key], known[key].default) for key in sorted(given)}
        try:
            options = {
                key: TypeAdapter(known[key].annotation).validate_python(given[key])
                for key in sorted(given)
            }
        except ValidationError as error:
            raise InputError(f"[options.{name}] is invalid: {error.errors()[0]['msg']}") from None
        if "iterations" in options:
            require_iterations(options["iterations"])
        return options


def _cast_option(value: float, default: Any) -> float:
    """Cast an integral value to int, unless the option's default is a float."""
    return int(value) if value.is_integer() and not isinstance(default, float) else value


def _load_functions(
    kind: str, named: Iterable[NamedFunction], builtin_names: Iterable[str]
) -> dict[str, UserFunction]:
    """Load the user's functions, by name, and check that every other name is built in."""
    functions: dict[str, UserFunction] = {}
    for reference in drop_duplicates(list(named)):
        if isinstance(reference, str) and ":" not in reference:
            _require_known(kind, [reference], builtin_names)
            continue
        name = get_function_name(reference)
        if name in (*builtin_names, *functions):
            raise InputError(f"there is already a {kind} named {name}; rename your function")
        functions[name] = UserFunction.load(reference)
    return functions


def _require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise InputError(f"{name!r} is not a known {kind}; choose from {choices}")


def select_bins(pipeline: Pipeline, pixel_arcmin: float, inference: InferenceSection) -> np.ndarray:
    """Return True for the bins that pass the cut in scale and the choice of starlet bands."""
    layout = pipeline.build_layout(pixel_arcmin)
    cut_arcmin = inference.smallest_scale_arcmin
    in_use = layout.select_bands(layout.bands)
    if inference.bands:
        bands = [band if band == "coarse" else band.rstrip("'") + "'" for band in inference.bands]
        if layout.bands and not set(bands) <= set(layout.bands):
            raise InputError(f"inference.bands must be among {', '.join(layout.bands)}")
        # A spectrum spans many scales too, so it loses those below the finest band.
        finest = min((_parse_band(band) for band in bands if band != "coarse"), default=np.inf)
        in_use = layout.select_bands(bands) & (layout.select_above(finest) | ~layout.is_multiscale)
    if cut_arcmin:
        if np.isnan(layout.scales_arcmin).any():
            raise InputError(
                f"the scales of {pipeline.name} are not known, so smallest_scale_arcmin cannot "
                "cut it; give them with massmap.declare_statistic, or remove the cut"
            )
        in_use &= layout.select_above(cut_arcmin)
    if not in_use.any():
        raise InputError(
            f"the cut in scale leaves nothing of {pipeline.name}, whose largest scale is "
            f"{np.nanmax(layout.scales_arcmin):g}'; lower the cut, or give it a wider filter"
        )
    return in_use


def _parse_band(band: str) -> float:
    try:
        return float(band.rstrip("'"))
    except ValueError:
        raise InputError(
            f'inference.bands has {band!r}; give sizes such as "8\'", or coarse'
        ) from None
