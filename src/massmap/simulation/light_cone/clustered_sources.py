"""The shear that sources measure when they cluster with the matter."""

import numpy as np

from massmap.core.lensing import compute_shear
from massmap.simulation.cosmology import Cosmology
from massmap.simulation.light_cone.shells import Shell
from massmap.simulation.light_cone.slices import Slice, compute_lensing_strength
from massmap.simulation.realisation import Sky
from massmap.utils.jit import kernel

_MIN_DENSITY = 0.1  # of the mean; a linear bias would give voids a negative galaxy density


class ClusteredSources:
    """Sums over a cone's shells, from near to far, for the galaxies in excess of the mean.

    With n_s the fraction of a bin's sources in shell s, the density is d = sum n_s (1 + b delta_s)
    and they measure (gamma + sum n_s b delta_s gamma_s) / d. The excess galaxies lie within the
    structures of delta_s, so gamma_s has those structures' alignments but not their lensing.

    Args:
        cosmology: The cosmology of the light cone.
        shape: (source bins, ny, nx) of the maps.
        padded: The shape of the periodic grid, whose first rows and columns are the maps.
    """

    def __init__(self, cosmology: Cosmology, shape: tuple[int, int, int], padded: tuple[int, int]):
        self._cosmology = cosmology
        self._density = np.ones(shape, np.float32)
        self._excess_shear = np.zeros(shape, np.complex64)
        # The shells so far give a source at chi the convergence `asymptote - moment / chi`.
        self._asymptote, self._moment, self._kappa = np.zeros((3, *padded), np.float32)

    def add(self, contrast: np.ndarray, slice_: Slice, shell: Shell) -> None:
        """Add the next shell, given its density contrast on the periodic grid."""
        steps = slice_.steps
        fractions = shell.shares.clip(0).astype(np.float32)
        strength = compute_lensing_strength(self._cosmology, steps.z, steps.chi) * steps.dchi
        response = shell.alignment @ fractions / (fractions @ fractions) if fractions.any() else 0
        factors = np.array([1 / slice_.distance, response, strength.sum(), strength @ steps.chi])
        _add_lens(self._kappa, self._asymptote, self._moment, contrast, factors.astype(np.float32))
        if shell.source_bias and fractions.any():
            gamma = compute_shear(self._kappa).view(np.float32)
            sums = self._density, self._excess_shear.view(np.float32)
            _add_excess(*sums, contrast, gamma, fractions, np.float32(shell.source_bias))

    def observe(self, sky: Sky) -> Sky:
        """Return what these sources measure of fields that were computed for uniform sources."""
        density = self._density.clip(_MIN_DENSITY)
        return Sky(sky.kappa, (sky.gamma + self._excess_shear) * (1 / density), density)


@kernel
def _add_lens(
    kappa: np.ndarray,
    asymptote: np.ndarray,
    moment: np.ndarray,
    contrast: np.ndarray,
    factors: np.ndarray,
) -> None:
    """Write the convergence at this shell's sources, and then add the shell as a lens."""
    inverse_distance, response, strength, strength_moment = factors
    for y in range(len(contrast)):
        delta, kappa_row, total, weighted = contrast[y], kappa[y], asymptote[y], moment[y]
        for x in range(len(delta)):
            kappa_row[x] = total[x] - inverse_distance * weighted[x] + response * delta[x]
        for x in range(len(delta)):
            total[x] += strength * delta[x]
            weighted[x] += strength_moment * delta[x]


@kernel
def _add_excess(
    density: np.ndarray,
    excess_shear: np.ndarray,
    contrast: np.ndarray,
    gamma: np.ndarray,
    fractions: np.ndarray,
    bias: np.float32,
) -> None:
    """Add a shell's excess galaxies to each source bin. Shear is given as pairs of floats."""
    bin_count, ny, nx = density.shape
    excess, lensed = np.empty(nx, np.float32), np.empty(2 * nx, np.float32)
    for y in range(ny):
        delta, shear = contrast[y], gamma[y]
        for x in range(nx):
            excess[x] = max(bias * delta[x], np.float32(_MIN_DENSITY - 1))
            lensed[2 * x] = excess[x] * shear[2 * x]
            lensed[2 * x + 1] = excess[x] * shear[2 * x + 1]
        for i in range(bin_count):
            fraction, galaxies, total = fractions[i], density[i, y], excess_shear[i, y]
            for x in range(nx):
                galaxies[x] += fraction * excess[x]
            for x in range(2 * nx):
                total[x] += fraction * lensed[x]
