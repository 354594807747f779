"""The slices of a light cone in one cosmology: lensing weights, power spectra and halos."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from massmap.simulation.cosmology import (
    HUBBLE_DISTANCE,
    Cosmology,
    MatterPower,
    compute_comoving_distance,
)
from massmap.simulation.light_cone.halos import HaloModel, Halos
from massmap.simulation.sources import REDSHIFTS, Sources

ELL = np.geomspace(3, 3e5, 160)
_SLICE_DEPTH = 0.08  # dz / (1 + z)
_MIN_SOURCE_FRACTION = 0.975  # the cone ends behind this fraction of the farthest bin's sources
_MIN_POWER_FRACTION = 0.998  # and behind this fraction of its lensing power
_STEPS_IN_SLICE = 8
_STEPS_IN_FIRST_SLICE = 32


@dataclass(frozen=True, eq=False)
class Steps:
    """The thin steps in redshift over which a slice's integrals are summed.

    Attributes:
        edges, z: The redshifts of their edges, and of their midpoints.
        chi, dchi: The comoving distance and the depth of each, in Mpc/h.
        profile: The weight of each in the slice's contrast, which follows the lensing kernel.
        power: The Limber spectrum of each one's own contrast: (steps, `ELL`).
    """

    edges: np.ndarray
    z: np.ndarray
    chi: np.ndarray
    dchi: np.ndarray
    profile: np.ndarray
    power: np.ndarray

    @property
    def k(self) -> np.ndarray:
        """The wavenumber in h/Mpc of each step at each of `ELL`."""
        return _compute_wavenumbers(self.chi)


@dataclass(frozen=True, eq=False)
class Slice:
    """A shell of the cone, whose mean density contrast times `weights` is convergence.

    Attributes:
        weights: W = int q dchi, for each source bin.
        power: The Limber spectrum of that contrast, at `ELL`.
        redshift: The redshift of its midpoint, which is the same in every cosmology.
        distance: Its comoving distance, in Mpc/h.
        halos: Its halos above 1e13 Msun/h (Tinker 2008).
        steps: Its integration steps, from which the weights of other sources follow.
    """

    weights: np.ndarray
    power: np.ndarray
    redshift: float
    distance: float
    halos: Halos
    steps: Steps


@lru_cache(maxsize=4)
def build_slices(cosmology: Cosmology, sources: Sources) -> list[Slice]:
    """Build the slices from z = 0 to the sources, with the Eisenstein-Hu spectrum and halofit."""
    matter = MatterPower(cosmology)
    halo_model = HaloModel(cosmology, matter)
    densities = sources.densities
    nz = sources.shares
    chi_s = compute_comoving_distance(cosmology, REDSHIFTS)
    slice_count = int(np.ceil(np.log1p(_find_max_redshift(nz, chi_s)) / np.log1p(_SLICE_DEPTH)))
    slices = []
    for near, far in pairwise((1 + _SLICE_DEPTH) ** np.arange(slice_count + 1) - 1):
        edges = np.linspace(near, far, (_STEPS_IN_SLICE if near else _STEPS_IN_FIRST_SLICE) + 1)
        z = (edges[:-1] + edges[1:]) / 2
        chi = compute_comoving_distance(cosmology, z)
        dchi = np.diff(compute_comoving_distance(cosmology, edges))
        q = compute_lensing_strength(cosmology, z, chi) * compute_efficiency(nz, chi_s, chi)
        merged = densities @ q
        if not merged.any():
            break
        power = matter.halofit(_compute_wavenumbers(chi), z)
        limber = (merged**2 / chi**2 * dchi) @ power / (merged @ dchi) ** 2
        volume = chi**2 @ dchi
        redshift = (near + far) / 2
        distance = np.sqrt(volume / dchi.sum())
        halos = halo_model.build_halos(redshift, distance, volume)
        profile = merged * dchi / (merged @ dchi)
        steps = Steps(edges, z, chi, dchi, profile, power / (chi**2 * dchi)[:, None])
        slices.append(Slice(q @ dchi, limber, redshift, distance, halos, steps))
    return slices


def compute_lensing_strength(cosmology: Cosmology, z: np.ndarray, chi: np.ndarray) -> np.ndarray:
    """Return the lensing kernel q, in h/Mpc, for sources that are infinitely far away."""
    return 1.5 * cosmology.omega_m / HUBBLE_DISTANCE**2 * chi * (1 + z)


def compute_efficiency(nz: np.ndarray, chi_s: np.ndarray, chi: np.ndarray) -> np.ndarray:
    """Return the mean of 1 - chi / chi_s over the sources behind each chi: (bins, distances)."""
    return (nz @ (1 - chi / chi_s[:, None]).clip(0)).clip(0)


def _compute_wavenumbers(chi: np.ndarray) -> np.ndarray:
    return (ELL + 0.5) / chi[:, None]


def _find_max_redshift(nz: np.ndarray, chi_s: np.ndarray) -> float:
    """Return the redshift that encloses nearly all of each bin's sources and lensing power.

    A few distant sources can contribute much of the power. For that fraction, a matter spectrum
    proportional to k^-1.5 is accurate enough.
    """
    power = compute_efficiency(nz, chi_s, chi_s) ** 2 * chi_s**1.5 * np.gradient(chi_s)
    power_fraction = power.cumsum(axis=1) / power.sum(axis=1, keepdims=True)
    is_behind = (nz.cumsum(axis=1) > _MIN_SOURCE_FRACTION) & (power_fraction > _MIN_POWER_FRACTION)
    return float(REDSHIFTS[is_behind.argmax(axis=1).max()])
