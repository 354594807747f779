"""The built-in light cone: NFW halos on a lognormal field, slice by slice."""

from collections.abc import Sequence

import numpy as np

from massmap.core.fourier import find_fast_size
from massmap.core.lensing import compute_shear
from massmap.core.spectrum import RADIANS_PER_ARCMIN, Spectrum
from massmap.simulation.cosmology import Cosmology
from massmap.simulation.light_cone.clustered_sources import ClusteredSources
from massmap.simulation.light_cone.lognormal_field import (
    compute_ell_index,
    interpolate_ell,
    solve_filters,
)
from massmap.simulation.light_cone.shells import Shell, build_shells
from massmap.simulation.light_cone.slice_maps import WeightedSums, draw_contrasts
from massmap.simulation.light_cone.slices import ELL, build_slices
from massmap.simulation.realisation import Sky
from massmap.simulation.sources import Sources
from massmap.simulation.systematics.systematic import ParameterValues, Systematic
from massmap.utils.arrays import to_arcmin
from massmap.utils.errors import InputError, require_positive

_MAX_SIDE_PIXELS = 4096
_MAX_SIDE_DEGREES = 70
_PADDING = 1.2  # periodic shear would hide the errors that reconstructions make at edges


class LightCone:
    """Realisations of one cosmology on one grid. Construction costs as much as a few realisations.

    Args:
        cosmology: Any flat wCDM model.
        sources: One convergence map is made for each bin, from the same structures.
        shape: (ny, nx) of the maps.
        pixel_arcmin: Side of a pixel, in arcminutes or as an astropy Quantity.
    """

    def __init__(
        self, cosmology: Cosmology, sources: Sources, shape: tuple[int, int], pixel_arcmin: float
    ):
        pixel_arcmin = to_arcmin("pixel_arcmin", pixel_arcmin)
        require_supported_size(shape, pixel_arcmin)
        self._cosmology, self._sources = cosmology, sources
        self._shape, self._pixel_rad = shape, pixel_arcmin * RADIANS_PER_ARCMIN
        # Realisations are drawn on this padded, periodic grid, and then cropped to `shape`.
        ny, nx = (find_fast_size(round(_PADDING * side)) for side in shape)
        self._grid = ny, nx
        self._slices = build_slices(cosmology, sources)
        self._filters = [solve_filters(s, self._grid, pixel_arcmin) for s in self._slices]
        self._ell_index = compute_ell_index(self._grid, pixel_arcmin)

    def sky(
        self,
        rng: np.random.Generator,
        systematics: Sequence[Systematic] = (),
        values: ParameterValues | None = None,
    ) -> Sky:
        """Draw one realisation. For fixed random numbers it varies slowly with the cosmology.

        Args:
            rng: The random numbers of the structures, which no systematic effect changes.
            systematics: The effects to apply. Their `on_sky` step is left to `ForwardModel`.
            values: The values of the effects' parameters, by name.
        """
        values = values or {}
        shells = build_shells(self._slices, self._cosmology, self._sources, systematics, values)
        bin_count = len(self._sources.counts)
        ny, nx = self._shape
        clustered = None
        if any(shell.source_bias for shell in shells):
            clustered = ClusteredSources(self._cosmology, (bin_count, ny, nx), self._grid)
        padded = self._draw_convergence(shells, clustered, rng)
        gamma = np.empty((bin_count, ny, nx), np.complex64)
        for shear, kappa in zip(gamma, padded[-bin_count:], strict=True):
            shear[:] = compute_shear(kappa)[:ny, :nx]
        sky = Sky(padded[:bin_count, :ny, :nx].copy(), gamma)
        return sky if clustered is None else clustered.observe(sky)

    def _draw_convergence(
        self, shells: Sequence[Shell], clustered: ClusteredSources | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw the convergence of each source bin on the padded grid.

        With alignments, a second set of maps follows, which includes them and generates the shear.
        """
        weights = np.array([shell.lensing for shell in shells])
        alignment = np.array([shell.alignment for shell in shells])
        if alignment.any():
            weights = np.hstack([weights, weights + alignment])
        sums = WeightedSums(weights.shape[1], self._grid)
        halos = [shell.halos for shell in shells]
        contrasts = draw_contrasts(halos, self._filters, self._grid, self._pixel_rad, rng)
        for index, (shell, contrast) in enumerate(zip(shells, contrasts, strict=True)):
            if (shell.power_ratio != 1).any():
                gain, window = np.sqrt(shell.power_ratio), np.ones_like(self._ell_index)
                contrast.apply_filter(interpolate_ell(gain, self._ell_index, window))
            sums.add(contrast, weights[index])
            if clustered is not None:
                clustered.add(contrast.to_image(), self._slices[index], shell)
        return sums.finish()


def limber_spectrum(cosmology: Cosmology, sources: Sources) -> Spectrum:
    """Return the convergence spectrum of all these sources together."""
    slices = build_slices(cosmology, sources.merged())
    return Spectrum(ELL, np.sum([s.weights[0] ** 2 * s.power for s in slices], axis=0))


def require_supported_size(shape: tuple[int, int], pixel_arcmin: float) -> None:
    """Raise InputError for a grid whose filters or halos would not fit in memory."""
    require_positive("pixel_arcmin", pixel_arcmin)
    if max(shape) > _MAX_SIDE_PIXELS or max(shape) * pixel_arcmin > 60 * _MAX_SIDE_DEGREES:
        raise InputError(
            f"a light cone of {shape} pixels of {pixel_arcmin:g}' exceeds the limit of "
            f"{_MAX_SIDE_PIXELS} pixels and {_MAX_SIDE_DEGREES} degrees a side; use more tiles"
        )
