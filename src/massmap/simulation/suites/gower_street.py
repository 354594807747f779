"""The Gower Street simulations (Jeffrey et al. 2025), whose skies are shells of particle counts."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from massmap.io.healpix import HealpixFile
from massmap.io.small_tables import read_columns
from massmap.io.tables import wrap_read_errors
from massmap.simulation.cosmology import Cosmology, compute_comoving_distance
from massmap.simulation.light_cone.slices import compute_efficiency, compute_lensing_strength
from massmap.simulation.sources import REDSHIFTS, Sources, build_stage4_sources
from massmap.simulation.suites.context import SuiteContext
from massmap.simulation.suites.full_sky import (
    ALIGNMENT,
    LENSING,
    REDSHIFT_SHIFT,
    FullSkySection,
    FullSkySuite,
    read_full_sky,
)
from massmap.simulation.suites.seeds import Point, SeedPattern
from massmap.simulation.survey import Tiles
from massmap.simulation.systematics.alignment import Alignment
from massmap.utils.errors import InputError
from massmap.utils.sections import AbsolutePath

# Each parameter's column in the suite's table, and the value at which forecasts are made.
_PARAMETERS = {
    "Omega_m": ("Omega_m", 0.3),
    "sigma_8": ("sigma_8", 0.8),
    "w0": ("w", -0.9),
    "h": ("little_h", 0.7),
    "n_s": ("n_s", 0.965),
}
_SERIAL_COLUMN = "Serial Number"
_STEPS_IN_SHELL = 8
_MAX_GAP = 0.003  # in redshift, between one shell and the next
_SHIFT_STEP = 0.02  # the step in redshift over which the lensing weights are differentiated
# The farthest shells are omitted, up to this total fraction of a bin's lensing.
_NEGLIGIBLE_FRACTION = 1e-3
# Runs up to this number end their light cone at three box lengths, and their particles carry all of
# Omega_m. In later runs the particles exclude the neutrinos.
_LAST_EARLY_RUN = 192
_EARLY_CONE_RADIUS = 3 * 1250  # Mpc/h
_DISTANCE_TOLERANCE = 0.005  # relative; our distances omit radiation
_NEUTRINO_EV = 93.14  # the sum of the masses at which Omega_nu h^2 = 1
# A cone that ends at z = 1.6, the earliest, costs the last Stage IV bin far less than this.
_MAX_LOST_FRACTION = 0.5


class GowerStreetSection(FullSkySection):
    """[gower_street]: the directory of the runs, and the table of their cosmologies."""

    folder: AbsolutePath
    table: AbsolutePath

    def build_suite(self, context: SuiteContext) -> tuple[FullSkySuite, Tiles]:
        # The sources depend on the survey, which needs only the resolution of the runs.
        provisional = list_runs(self.folder, self.table, build_stage4_sources())
        survey = self.build_survey(context, provisional, None)
        sources = context.build_sources()
        skies = list_runs(self.folder, self.table, sources)
        notes = tuple(describe_runs([sky for node in skies.values() for sky in node]))
        fiducial = {name: value for name, (_, value) in _PARAMETERS.items()}
        kinds = ALIGNMENT, REDSHIFT_SHIFT
        suite = self.assemble_suite(
            context, survey, "Gower Street", fiducial, skies, kinds, sources, SeedPattern()
        )
        return replace(suite, notes=notes), survey


def list_runs(directory: Path, table: Path, sources: Sources) -> dict[Point, list[ShellSky]]:
    """Return the sky of each run that has a directory, by its values of the `_PARAMETERS`."""
    names = [column for column, _ in _PARAMETERS.values()]
    columns = read_columns(table, [_SERIAL_COLUMN, *names])
    skies: dict[Point, list[ShellSky]] = {}
    masses_ev = None
    for row, (number, *point) in enumerate(np.column_stack(list(columns.values())).tolist()):
        run = directory / f"sim{int(number):05}"
        if not run.is_dir():
            continue
        omega_m, sigma_8, w0, h, _ = point
        cosmology = Cosmology(omega_m=omega_m, sigma_8=sigma_8, h=h, w0=w0)
        if number <= _LAST_EARLY_RUN:
            sky = ShellSky(run, cosmology, sources, cone_radius=_EARLY_CONE_RADIUS)
        else:
            if masses_ev is None:
                masses_ev = read_columns(table, ["m_nu"])["m_nu"].tolist()
            fraction = masses_ev[row] / (_NEUTRINO_EV * h**2 * omega_m)
            sky = ShellSky(run, cosmology, sources, neutrino_fraction=fraction)
        skies.setdefault(tuple(point), []).append(sky)
    if not skies:
        raise InputError(f"{directory} holds no run such as sim00001; check gower_street.folder")
    return skies


def describe_runs(skies: Sequence[ShellSky]) -> Iterator[str]:
    """Yield sentences on the light cones that end early, and on the treatment of neutrinos."""
    truncated = [sky for sky in skies if sky.lost_fractions.max() > _NEGLIGIBLE_FRACTION]
    if truncated:
        worst = max(truncated, key=lambda sky: sky.lost_fractions.max())
        losses = np.max([sky.lost_fractions for sky in truncated], axis=0)
        yield (
            f"In {len(truncated):,} of {len(skies):,} Gower Street runs the light cone ends before "
            "the farthest sources. The lost lensing weight is at most "
            f"{', '.join(f'{loss:.1%}' for loss in losses)} by source bin; {worst.directory.name} "
            "loses most."
        )
    if fractions := [sky.neutrino_fraction for sky in skies if sky.neutrino_fraction]:
        yield (
            f"In {len(fractions):,} of {len(skies):,} Gower Street runs the shells exclude "
            f"neutrinos, which are up to {max(fractions):.1%} of Omega_m and were treated as "
            "unclustered."
        )


@dataclass(frozen=True)
class ShellSky:
    """A `StoredSky` that sums the density contrasts of its shells, in the Born approximation.

    Attributes:
        directory: The run's directory.
        cosmology: Its cosmology, whose omega_m includes neutrinos.
        sources: The source galaxies.
        neutrino_fraction: The fraction of omega_m that the particles exclude, taken as unclustered.
        cone_radius: The distance in Mpc/h at which the light cone is known to end.
    """

    directory: Path
    cosmology: Cosmology
    sources: Sources
    neutrino_fraction: float = 0.0
    cone_radius: float = math.inf
    labels: Mapping[str, float] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        return [self._redshift_table, *self._weights]

    @property
    def key(self) -> object:
        return self.sources.shares.round(9).tolist(), round(self.neutrino_fraction, 9)

    @cached_property
    def lost_fractions(self) -> np.ndarray:
        """The fraction of each source bin's lensing weight that lies beyond the light cone."""
        weights = self._step_weights[LENSING]
        return weights[self._cone_step_count :].sum(axis=0) / weights.sum(axis=0)

    def read_nside(self) -> int:
        return HealpixFile(self._get_path(0)).read_nside()

    def require_correct_ordering(self) -> None:
        HealpixFile(self._get_path(0)).require_correct_ordering()

    def read(self, kinds: Sequence[str], nside: int) -> dict[str, np.ndarray]:
        shape = len(self.sources.counts), 12 * nside**2
        stored_nside = self.read_nside()
        maps = {kind: np.zeros(shape, np.float32) for kind in kinds}
        for path, weights in self._weights.items():
            counts = read_full_sky(HealpixFile(path), nside, stored_nside)
            mean = counts.mean(dtype=float)
            if not mean > 0:
                raise InputError(f"{path} holds no particles; download it again")
            contrast = counts / np.float32(mean) - 1
            for kind in kinds:
                for total, weight in zip(maps[kind], weights[kind].tolist(), strict=True):
                    total += weight * contrast
        return maps

    @property
    def _redshift_table(self) -> Path:
        return self.directory / "z_values.txt"

    def _get_path(self, index: int, suffix: str = "lightcone") -> Path:
        """Return the file of the step with this index, counted from the observer."""
        return self.directory / f"run.{int(self._steps[0, index]):05}.{suffix}.npy"

    def _is_incomplete(self, index: int) -> bool:
        return self._get_path(index, "incomplete").exists() and not self._get_path(index).exists()

    @cached_property
    def _cone_step_count(self) -> int:
        """The number of steps inside the light cone, whether or not their files exist.

        The cone ends at an incomplete step with no file beyond it. If that file was not
        downloaded, the cone ends after the last shell, provided the next step reaches its radius.
        """
        far = self._steps[1]
        for index in reversed(range(len(far))):
            if self._is_incomplete(index):
                return index
            if self._get_path(index).exists():
                reach = compute_comoving_distance(self.cosmology, far[min(index + 1, len(far) - 1)])
                if reach > (1 - _DISTANCE_TOLERANCE) * self.cone_radius:
                    return index + 1
                break
        return len(far)

    @cached_property
    def _step_weights(self) -> dict[str, np.ndarray]:
        """For each kind of map, the weight of the particles' contrast: (steps, source bins)."""
        _, far, near = self._steps
        edges = np.linspace(near.clip(0), far, _STEPS_IN_SHELL + 1, axis=1)
        z = (edges[:, :-1] + edges[:, 1:]) / 2
        cosmology, sources = self.cosmology, self.sources
        chi, chi_s = (compute_comoving_distance(cosmology, one) for one in (z, REDSHIFTS))
        strength = compute_lensing_strength(cosmology, z, chi)
        depths = np.diff(compute_comoving_distance(cosmology, edges))

        def integrate_kernel(shift: float) -> np.ndarray:
            efficiencies = compute_efficiency(sources.shifted(shift).shares, chi_s, chi.ravel())
            return (efficiencies.reshape(-1, *z.shape) * strength * depths).sum(axis=2).T

        nearer, lensing, farther = map(integrate_kernel, (-_SHIFT_STEP, 0, _SHIFT_STEP))
        response = Alignment().tidal_response(z, cosmology, {"alignment": 1.0})
        weights = {
            LENSING: lensing,
            ALIGNMENT: (np.diff(sources.shares_within(edges)) * response).sum(axis=2).T,
            REDSHIFT_SHIFT: (farther - nearer) / (2 * _SHIFT_STEP),
        }
        return {kind: (1 - self.neutrino_fraction) * values for kind, values in weights.items()}

    @cached_property
    def _weights(self) -> dict[Path, dict[str, np.ndarray]]:
        """For the file of each non-negligible shell, its weight in each kind of map of each bin."""
        weights, step_count = self._step_weights, self._cone_step_count
        _, far, near = self._steps
        if (lost := self.lost_fractions.max()) > _MAX_LOST_FRACTION:
            raise InputError(
                f"the light cone of {self.directory} ends at z = {near[step_count]:.3g}, which "
                f"loses {lost:.0%} of a source bin's lensing weight; download its farther shells, "
                "or remove the run"
            )
        sizes = abs(np.hstack([weights[LENSING], weights[ALIGNMENT]]))
        tail_weights = sizes[::-1].cumsum(axis=0)[::-1]  # of each shell and all beyond it
        is_needed = (tail_weights > _NEGLIGIBLE_FRACTION * tail_weights[0]).any(axis=1)
        shells = {}
        for i in np.flatnonzero(is_needed[:step_count]).tolist():
            if self._is_incomplete(i):
                raise InputError(
                    f"{self._get_path(i, 'incomplete')} is an incomplete shell inside the light "
                    f"cone, at z = {near[i]:.3g} to {far[i]:.3g}; download "
                    f"{self._get_path(i).name}, or remove the run"
                )
            shells[self._get_path(i)] = {kind: values[i] for kind, values in weights.items()}
        return shells

    @cached_property
    def _steps(self) -> np.ndarray:
        """The number, the far redshift and the near redshift of each step, nearest first."""
        path = self._redshift_table
        with wrap_read_errors(path), warnings.catch_warnings(action="ignore"):  # of an empty file
            table = np.loadtxt(
                path, delimiter=",", usecols=(0, 1, 2), ndmin=2, encoding="utf-8-sig"
            )
        steps, far, near = table[table[:, 2].argsort()].T
        if not len(steps) or not np.allclose(near, np.r_[0, far[:-1]], rtol=0, atol=_MAX_GAP):
            raise InputError(
                f"{path} lacks some steps between z = 0 and its last; download it again"
            )
        return np.array([steps, far, near])
