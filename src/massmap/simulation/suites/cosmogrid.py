"""The projected maps of CosmoGrid V1 and V1.1 (Kacprzak et al. 2023), by their real names."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from massmap.io.arrays import ArrayFile
from massmap.io.healpix import HealpixFile
from massmap.io.redshifts import read_redshifts
from massmap.io.tables import wrap_read_errors
from massmap.simulation.cosmology import Cosmology, compute_comoving_distance, compute_growth_factor
from massmap.simulation.light_cone.slices import compute_efficiency, compute_lensing_strength
from massmap.simulation.sources import REDSHIFTS, Sources
from massmap.simulation.suites.context import FileColumns, SuiteContext
from massmap.simulation.suites.full_sky import (
    ALIGNMENT,
    LENSING,
    REDSHIFT_SHIFT,
    FullSkySection,
    FullSkySuite,
    MapSky,
    StoredSky,
)
from massmap.simulation.suites.seeds import MapIndex, Point, SeedPattern
from massmap.simulation.survey import Tiles, compute_tile_area_deg2
from massmap.simulation.systematics.measurement import RedshiftShift
from massmap.utils.errors import InputError
from massmap.utils.sections import AbsolutePath

# Each parameter's column in the suite's table, and its fiducial value.
_PARAMETERS = {
    "Omega_m": ("Om", 0.26),
    "sigma_8": ("s8", 0.84),
    "w0": ("w0", -1.0),
    "h": ("H0", 0.6736),
    "n_s": ("ns", 0.9649),
    "Omega_b": ("Ob", 0.0493),
}
_FIDUCIAL_BARYONS = {"baryons": 13.82, "baryon_slope": 0.0}
FIDUCIAL_COSMOLOGY = Cosmology(omega_m=0.26, sigma_8=0.84, h=0.6736, w0=-1.0)
_METAINFO = "CosmoGridV1_metainfo.h5"
_FIDUCIAL_NAME = "cosmo_fiducial"
_FIDUCIAL_POINT = tuple(value for _, value in _PARAMETERS.values())
_TABLE_RTOL = 1e-4  # relative; covers 13.82 for log10(6.6e13), and is below any cosmo_delta_* step
_MIN_SHIFT = 1e-5  # mean redshifts that differ by less are equal; DES's shifts are about 0.01
_SHIFT_STEP = 0.02  # in redshift, for the central difference
_POWER_SLOPE = -1.3  # of the nonlinear P(k) near k = 0.5 h/Mpc, which dominates l = 300 to 1000


@dataclass(frozen=True)
class _Version:
    """The names that one release uses, for its files and for the datasets in them."""

    dark_matter: str
    baryonified: str
    group: str
    samples: tuple[str, ...]


_VERSIONS = (
    _Version("nobaryons512", "baryonified512", "", tuple(f"stage3_lensing{n}" for n in "1234")),
    _Version("v11dmo", "v11dmb", "map/", tuple(f"metacal{n}" for n in "1234")),
)


class CosmoGridSection(FullSkySection):
    """[cosmogrid]: the directory of the table, the maps' directory in it, and the source bins."""

    folder: AbsolutePath
    maps: str = "stage3_forecast"
    samples: FileColumns | None = None

    def build_suite(self, context: SuiteContext) -> tuple[FullSkySuite, Tiles]:
        root = self.folder / self.maps
        version, name, paths = _find_map_files(root, context.is_requested("baryons"))
        is_baryonified = name == version.baryonified
        samples = self.samples or version.samples
        rows = _read_cosmologies(self.folder / _METAINFO, paths)
        # Without baryons, a directory that varies only their parameters repeats the fiducial maps.
        has_fiducial = paths[0].parents[1].name == _FIDUCIAL_NAME
        if has_fiducial and not is_baryonified:
            paths = [
                path
                for path in paths
                if not (_is_delta(path) and rows[path.parents[1].name][0] == _FIDUCIAL_POINT)
            ]
        tables = (_read_sample_redshifts(root, paths[0], version, sample) for sample in samples)
        sources = Sources(tuple(Sources.tabulated(z, nz, 1).counts[0] for z, nz in tables))
        is_grid = np.array([not _is_fiducial_run(path) for path in paths])
        shifts = _read_shifts(root, paths, version, samples) if is_grid.any() else None
        shift_names = RedshiftShift().parameters(len(samples))
        skies: dict[Point, list[StoredSky]] = {}
        first_of_permutation: dict[str, MapIndex] = {}
        first_with_seed = {}
        for index, path in enumerate(paths):
            point, baryons = rows[path.parents[1].name]
            files = {
                kind: [HealpixFile(path, f"{version.group}{key}/{sample}") for sample in samples]
                for kind, key in ((LENSING, "kg"), (ALIGNMENT, "ia"))
            }
            labels = baryons if is_baryonified else {}
            if shifts is not None:
                labels = labels | dict(zip(shift_names, shifts[index].tolist(), strict=True))
            map_index = point, len(skies.setdefault(point, []))
            skies[point].append(MapSky(files, labels))
            if not is_grid[index]:
                first = first_of_permutation.setdefault(path.parent.name, map_index)
                if first != map_index:
                    first_with_seed[map_index] = first
        kind = "baryonified" if is_baryonified else "dark-matter"
        directory_count = len(list(root.glob("*/cosmo_*/perm_*")))
        description = (
            f"the {kind} maps of CosmoGrid, found in {len(paths):,} of {directory_count:,} "
            "directories"
        )
        is_des = bool(version.group) and all(s.startswith("metacal") for s in samples)
        has_unrecorded_shifts = shifts is None and is_des and is_grid.any()
        kinds = (ALIGNMENT, REDSHIFT_SHIFT) if has_unrecorded_shifts else (ALIGNMENT,)
        fiducial = dict(zip(_PARAMETERS, _FIDUCIAL_POINT, strict=True))
        seeds = SeedPattern(first_with_seed=first_with_seed)
        survey = self.build_survey(context, skies, len(samples))
        suite = self.assemble_suite(
            context, survey, description, fiducial, skies, kinds, sources, seeds
        )
        if shifts is not None:
            suite = _add_recorded_shifts(suite, sources, shifts, is_grid)
        elif has_unrecorded_shifts:
            suite = _add_unrecorded_shifts(suite, sources, survey, context.survey.area_deg2)
        return replace(suite, shares_runs=True), survey


def _add_recorded_shifts(
    suite: FullSkySuite, sources: Sources, shifts: np.ndarray, is_grid: np.ndarray
) -> FullSkySuite:
    """Return the suite with its files' redshift shifts, (files, source bins), as nuisances."""
    note = (
        f"{is_grid.sum():,} CosmoGrid maps hold redshift shifts. Those were read from each "
        "file's n(z) and are marginalised over; no further shift was applied."
    )
    if is_grid.all():
        note += " No fiducial file was found, so their mean was taken as 0."
    rms = np.sqrt((shifts[is_grid] ** 2).mean(axis=0)).clip(_MIN_SHIFT).round(6).tolist()
    return replace(
        suite,
        sources=sources.shifted(-shifts[0]),
        own_effects=(*suite.own_effects, REDSHIFT_SHIFT),
        recorded_shifts=tuple(RedshiftShift().parameters(len(rms))),
        default_priors={REDSHIFT_SHIFT: {"mean": 0, "sigma": rms}},
        notes=(note,),
    )


def _add_unrecorded_shifts(
    suite: FullSkySuite, sources: Sources, survey: Tiles, area_deg2: float | None
) -> FullSkySuite:
    """Return the suite with a response that supplies the shifts' variance missing from its maps.

    The covariance adds tiles as if they were independent, though they share their sky's shift. So
    it includes only one tile's fraction of that variance.
    """
    tile_deg2 = compute_tile_area_deg2(survey)
    fraction = min(tile_deg2 / area_deg2, 1.0) if area_deg2 else 1 / survey.count
    response, remainder = None, "needs nuisances.redshift_shift"
    if REDSHIFT_SHIFT in suite.kinds:
        response = np.sqrt(1 - fraction) * compute_shift_response(sources, FIDUCIAL_COSMOLOGY)
        remainder = "is carried by redshift_shift"
    note = (
        "CosmoGrid's grid maps hold redshift shifts that their files do not record. The scatter "
        f"between maps includes {fraction:.0%} of their variance; the rest {remainder}."
    )
    return replace(suite, shift_response=response, notes=(note,))


def _is_delta(path: Path) -> bool:
    return path.parents[1].name.startswith("cosmo_delta_")


def _is_fiducial_run(path: Path) -> bool:
    """Return whether a map has the fiducial initial conditions, and so no redshift shift."""
    return path.parents[1].name == _FIDUCIAL_NAME or _is_delta(path)


def _read_shifts(
    root: Path, paths: Sequence[Path], version: _Version, samples: Sequence[str]
) -> np.ndarray | None:
    """Return the shift of each file's mean redshifts, (files, source bins), or None if all agree.

    The origin is the first file if that is a fiducial run, and otherwise the mean of all files,
    since the shifts were drawn from a prior with mean 0.
    """
    if not version.group:
        return None
    tables = (
        _read_sample_redshifts(root, path, version, sample) for path in paths for sample in samples
    )
    means = np.reshape(
        [np.trapezoid(z * nz, z) / np.trapezoid(nz, z) for z, nz in tables], (len(paths), -1)
    )
    if np.ptp(means, axis=0).max() < _MIN_SHIFT:
        return None
    return (means - (means[0] if _is_fiducial_run(paths[0]) else means.mean(axis=0))).round(6)


def _find_map_files(root: Path, prefer_baryons: bool) -> tuple[_Version, str, list[Path]]:
    """Return the release on disk, the name of the kind of map to use, and its files.

    The files of the fiducial cosmology come first, then those of cosmo_delta_*, then the grid.
    """
    for version in _VERSIONS:
        names = version.baryonified, version.dark_matter
        for name in names if prefer_baryons else reversed(names):
            if paths := sorted(root.glob(f"*/cosmo_*/perm_*/projected_probes_maps_{name}.h5")):
                paths.sort(key=lambda path: (not _is_fiducial_run(path), _is_delta(path)))
                return version, name, paths
    raise InputError(
        f"{root} holds no grid/cosmo_*/perm_*/projected_probes_maps_*.h5; check cosmogrid.folder "
        "and cosmogrid.maps"
    )


def _read_cosmologies(
    metainfo: Path, paths: Sequence[Path]
) -> dict[str, tuple[Point, dict[str, float]]]:
    """Return the parameters and the baryon parameters, by the name of a cosmology's directory."""
    fiducial = [*_FIDUCIAL_POINT, *_FIDUCIAL_BARYONS.values()]
    rows = _read_table(metainfo, "parameters/grid")
    if any(map(_is_delta, paths)):
        for name, row in _read_table(metainfo, "parameters/fiducial").items():
            is_unchanged = np.isclose(row, fiducial, rtol=_TABLE_RTOL)
            rows[name] = np.where(is_unchanged, fiducial, row).tolist()
    rows[_FIDUCIAL_NAME] = fiducial
    for path in paths:
        if path.parents[1].name not in rows:
            raise InputError(f"{path.parents[1]} is not in {_METAINFO}; move that directory away")
    count = len(_PARAMETERS)
    return {
        name: (tuple(row[:count]), dict(zip(_FIDUCIAL_BARYONS, row[count:], strict=True)))
        for name, row in rows.items()
    }


def _read_table(metainfo: Path, key: str) -> dict[str, list[float]]:
    """Return the `_PARAMETERS`, log10 M_c and nu of each row, by the name of its directory."""
    with ArrayFile(metainfo, key).open() as (dataset, _):
        table = dataset[...]
    columns = [column for column, _ in _PARAMETERS.values()]
    if missing := {*columns, "bary_Mc", "bary_nu", "path_par"} - set(table.dtype.names or ()):
        raise InputError(f"{key} of {metainfo} lacks {min(missing)}; download it again")
    rows = {}
    for row in table:
        point = [float(row[name]) / (100 if name == "H0" else 1) for name in columns]
        mass = float(row["bary_Mc"])  # either the mass or its logarithm
        baryons = math.log10(mass) if mass > 100 else mass, float(row["bary_nu"])
        rows[PurePosixPath(row["path_par"].decode()).name] = [*point, *baryons]
    return rows


def _read_sample_redshifts(
    root: Path, path: Path, version: _Version, sample: str
) -> tuple[np.ndarray, np.ndarray]:
    """Read z and n(z) of one source bin, from a text file in V1 or the map file in V1.1."""
    if not version.group:
        z, (nz, *_) = read_redshifts(root / "nz" / f"nz_{sample.replace('lensing', '')}.txt")
        return z, nz
    with wrap_read_errors(path):
        table = ArrayFile(path, f"nz/{sample}").read()
        z, nz = table if len(table) == 2 else table.T
    if not np.trapezoid(nz, z) > 0:
        raise InputError(f"nz/{sample} of {path} is empty or not finite; download it again")
    return z, nz


def compute_shift_response(sources: Sources, cosmology: Cosmology) -> np.ndarray:
    """Return R, (source bins, source bins), such that d kappa_i / d z_i = sum_j R_ij kappa_j.

    Each kernel's derivative is projected onto the kernels of all bins, with the Limber integral of
    a power law as the inner product. The residual is then uncorrelated with every map, so R gives
    the first-order change of every auto and cross spectrum.
    """
    chi = compute_comoving_distance(cosmology, REDSHIFTS)
    power = compute_growth_factor(cosmology, REDSHIFTS) ** 2 * chi**-_POWER_SLOPE
    strength = compute_lensing_strength(cosmology, REDSHIFTS, chi)
    weight = strength * np.sqrt(power * np.gradient(chi)) / chi
    nearer, kernels, farther = (
        weight * compute_efficiency(sources.shifted(shift).shares, chi, chi)
        for shift in (-_SHIFT_STEP, 0, _SHIFT_STEP)
    )
    return np.linalg.lstsq(kernels.T, (farther - nearer).T / (2 * _SHIFT_STEP))[0].T
