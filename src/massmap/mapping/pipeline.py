"""The steps from observed shear to a finished map, which flat and spherical maps share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from massmap.core.maps import Cards, ShearMap
from massmap.core.spectrum import Spectrum
from massmap.core.spherical_shear import SphericalShear
from massmap.mapping.methods.method import Method
from massmap.mapping.methods.registry import get_method
from massmap.mapping.noise import NoisyMap, divide_or_zero
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError


@dataclass(eq=False)
class Geometry[Shear: (ShearMap, SphericalShear)](ABC):
    """Observed shear, with the operations that differ between a flat grid and the sphere.

    Attributes:
        spectrum: The prior that the caller gave, if any.
        surveyed: True for the observed pixels, and for the gaps that a map bridges.
        core_fraction: The fraction of `surveyed` in which peaks are counted.
        max_smoothing_arcmin: The widest smoothing that is accepted.
    """

    shear: Shear
    spectrum: Spectrum | None
    rng: np.random.Generator
    surveyed: np.ndarray = field(init=False)
    core_fraction: float = field(init=False, default=1.0)
    max_smoothing_arcmin: float = field(init=False)

    @abstractmethod
    def choose_ks_smoothing(self, requested_arcmin: float | None) -> float:
        """Return the smoothing, in arcminutes, for a method that does not denoise."""

    @abstractmethod
    def reconstruct(self, method: Method, smoothing_arcmin: float) -> NoisyMap:
        """Return the map and its noise, with `false_peaks` unless `method.std_follows_signal`."""


def run_pipeline(
    geometry: Geometry, method_name: str, smoothing_arcmin: float | None
) -> dict[str, Any]:
    """Reconstruct a map, and return the geometry-independent fields of `Finished`."""
    method = get_method(method_name)
    smoothing_arcmin = _choose_smoothing(geometry, method, smoothing_arcmin)
    maps = detection = geometry.reconstruct(method, smoothing_arcmin)
    if method.std_follows_signal:  # e / std is then no detection significance, so KS ranks peaks
        ks_arcmin = geometry.choose_ks_smoothing(smoothing_arcmin or None)
        detection = geometry.reconstruct(get_method("ks"), ks_arcmin)
    with_b = detection if maps.b is None else maps
    assert with_b.b is not None and detection.false_peaks is not None
    return {
        "e": maps.e,
        "b": maps.b,
        "std": maps.std,
        "std_b": maps.std_b,
        "snr": divide_or_zero(maps.e, maps.std),
        "snr_b": divide_or_zero(with_b.b, with_b.std_b),
        "peak_snr": divide_or_zero(detection.e, detection.std),
        "false_peaks": detection.false_peaks.within(geometry.core_fraction),
        "mask": geometry.shear.mask,
        "surveyed": geometry.surveyed,
        "method": method_name,
        "smoothing_arcmin": smoothing_arcmin,
        "aperture_arcmin": maps.aperture_arcmin,
        "pixel_arcmin": geometry.shear.pixel_arcmin,
        "spectrum": maps.spectrum,
        "origin": _build_origin(geometry, method, maps),
    }


def _choose_smoothing(geometry: Geometry, method: Method, requested: float | None) -> float:
    """Validate the requested smoothing, and return the one that the map will have, in arcmin."""
    if requested is not None:
        requested = to_arcmin("smoothing_arcmin", requested)
        if not 0 <= requested <= geometry.max_smoothing_arcmin:
            raise InputError(
                f"the smoothing must be 0' to {geometry.max_smoothing_arcmin:g}' for this map, "
                f"got {requested:g}'"
            )
    if method.is_filtered and requested:
        raise InputError(f"{method.label} is not smoothed; omit the smoothing, or give a radius")
    if method.is_filtered or method.denoises:
        return requested or 0.0
    return geometry.choose_ks_smoothing(requested)


def _build_origin(geometry: Geometry, method: Method, maps: NoisyMap) -> Cards:
    """Return the input's FITS cards, with those of the seed, the prior and the stopping rule."""
    seed = getattr(geometry.rng.bit_generator.seed_seq, "entropy", None)
    is_int64 = isinstance(seed, int) and seed < 2**63
    prior = "given" if geometry.spectrum else "fitted to the data"
    cards: Cards = {
        "SEED": (seed if is_int64 else str(seed), "of the noise draws"),
        "PRIOR": (prior if maps.spectrum else "none", "spectrum, in the table PRIOR"),
        "CONVERGE": (method.stopping_rule, ""),
    }
    if maps.r_hat:
        cards["R_HAT"] = round(maps.r_hat, 4), "Gelman-Rubin"
    return (geometry.shear.origin or {}) | cards
