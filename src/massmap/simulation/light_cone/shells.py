"""Shells: the slices of a light cone, as systematic effects modify them in one realisation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from massmap.simulation.cosmology import Cosmology, compute_comoving_distance
from massmap.simulation.light_cone.halos import Halos
from massmap.simulation.light_cone.slices import Slice, compute_efficiency, compute_lensing_strength
from massmap.simulation.sources import REDSHIFTS, Sources
from massmap.simulation.systematics.systematic import ParameterValues, Systematic
from massmap.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Shell:
    """A slice in one realisation. The first three attributes have a value for each source bin.

    Attributes:
        lensing: The weight of its density contrast in the convergence.
        alignment: Its weight in the convergence that represents intrinsic alignments.
        shares: The fraction of the sources that lie within it.
        source_bias: The linear bias of those sources, which is 0 if they do not cluster.
        power_ratio: The factor by which its spectrum changes, at `ELL`.
        halos: The halos to paint.
    """

    lensing: np.ndarray
    alignment: np.ndarray
    shares: np.ndarray
    source_bias: float
    power_ratio: np.ndarray
    halos: Halos


def build_shells(
    slices: Sequence[Slice],
    cosmology: Cosmology,
    sources: Sources,
    effects: Sequence[Systematic],
    values: ParameterValues,
) -> list[Shell]:
    """Apply the effects to slices that were built for these sources.

    Weights are summed over each slice's thin steps, so a source is lensed only by the part of its
    own slice that lies in front of it.
    """
    true_sources = sources
    for effect in effects:
        true_sources = effect.on_sources(true_sources, values)
    if true_sources is sources:
        lensing = [slice_.weights for slice_ in slices]
    else:
        lensing = _compute_lensing_weights(slices, cosmology, true_sources)
    cumulative = true_sources.shares_within(np.array([slice_.steps.edges[-1] for slice_ in slices]))
    fractions = np.diff(cumulative, prepend=0).T
    shells = []
    for slice_, weights, shares in zip(slices, lensing, fractions, strict=True):
        halos, steps = slice_.halos, slice_.steps
        response = np.zeros_like(steps.z)
        for effect in effects:
            halos = effect.on_halos(halos, slice_.redshift, values)
            response += effect.tidal_response(steps.z, cosmology, values)
        alignment = np.diff(true_sources.shares_within(steps.edges)) @ response
        bias = sum(effect.source_bias(slice_.redshift, values) for effect in effects)
        ratio = compute_power_ratio(slice_, effects, values)
        shells.append(Shell(weights, alignment, shares, bias, ratio, halos))
    return shells


def compute_power_ratio(
    slice_: Slice, effects: Sequence[Systematic], values: ParameterValues
) -> np.ndarray:
    """Return the factor by which the effects change a slice's Limber spectrum, at `ELL`."""
    steps = slice_.steps
    dark_matter_power = steps.profile[:, None] ** 2 * steps.power
    power = dark_matter_power
    for effect in effects:
        power = power * effect.power_ratio(steps.k, steps.z[:, None], values)
        if not (np.isfinite(power) & (power >= 0)).all():
            raise InputError(
                f"the power_ratio of {effect.name} is negative or not finite; make it 0 or more "
                "at every k"
            )
    return power.sum(axis=0) / dark_matter_power.sum(axis=0)


def _compute_lensing_weights(
    slices: Sequence[Slice], cosmology: Cosmology, sources: Sources
) -> list[np.ndarray]:
    nz, chi_s = sources.shares, compute_comoving_distance(cosmology, REDSHIFTS)
    return [
        (compute_lensing_strength(cosmology, s.z, s.chi) * compute_efficiency(nz, chi_s, s.chi))
        @ s.dchi
        for s in (slice_.steps for slice_ in slices)
    ]
