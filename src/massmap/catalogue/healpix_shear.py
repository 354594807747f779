"""Shear that is already in HEALPix maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from ducc0.sht import adjoint_synthesis

from massmap.catalogue.catalogue import Signs
from massmap.catalogue.columns import DEFAULT_NAMES
from massmap.catalogue.gridded import extract_shear_and_noise, find_observed_pixels
from massmap.catalogue.provenance import build_map_cards
from massmap.catalogue.selection import PLACEHOLDER_SHAPE
from massmap.core.healpix import degrade_map, get_healpix_base
from massmap.core.spherical_shear import SphericalShear
from massmap.io.arrays import ArrayFile
from massmap.io.healpix import HealpixFile, Ordering
from massmap.io.healpix_layouts import MapEntry, list_maps, select_maps
from massmap.io.paths import split_name
from massmap.io.tables import open_tables
from massmap.io.tables.table import format_names
from massmap.utils.errors import InputError

_NOISE_ROLES = "sigma", "variance", "counts"  # in order of preference
_COLUMN_NAMES = {
    "e1": f"{DEFAULT_NAMES['e1'][-1]} q q_stokes q_polarisation map1",
    "e2": f"{DEFAULT_NAMES['e2'][-1]} u u_stokes u_polarisation map2",
    "counts": "counts count n ngal n_gal n_obs nobs hits weight weights w lensing_weight",
    "sigma": "sigma",
    "variance": "variance var",
    "mask": "mask",
}
_HEALPY_NAMES = ["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"]  # of any three maps

_MAX_COMPARISON_NSIDE = 256  # keeps the transforms under a second
_MIN_CORRELATION_SIGMA = 6.0  # 5 sigma, with a margin for the modes that a mask couples

_POSITION_ROLES = "ra", "dec", "x", "y"


def _find_roles(table: Sequence[MapEntry], columns: Mapping[str, str]) -> dict[str, MapEntry]:
    """Return the map of each role in one table. `columns` overrides the default names."""
    roles = {}
    for role, defaults in _COLUMN_NAMES.items():
        if role in columns:
            matches = select_maps(tuple(table), columns[role])
        else:
            matches = [entry for entry in table if entry.column.lower() in defaults.split()]
        if matches:
            roles[role] = matches[0]
    return roles


def _is_convergence_last(path: Path, table: Sequence[MapEntry]) -> bool:
    """Return whether three maps are clearly (g1, g2, kappa), and not healpy's (kappa, Q, U)."""
    files = [HealpixFile(path, entry.name) for entry in table]
    nside = min(files[0].read_nside(), _MAX_COMPARISON_NSIDE)
    first, second, third = (degrade_map(np.nan_to_num(file.read()), nside) for file in files)
    as_named = _measure_correlation_sigma(second, third, first, nside)
    reordered = _measure_correlation_sigma(first, second, third, nside)
    return reordered > max(_MIN_CORRELATION_SIGMA, 2 * as_named)


def _measure_correlation_sigma(
    g1: np.ndarray, g2: np.ndarray, kappa: np.ndarray, nside: int
) -> float:
    """Return the significance of the correlation of kappa with the E mode, under the best signs.

    Only the phases of the modes are compared, so that the result is independent of their spectrum.
    """

    def compute_phases(maps: list[np.ndarray], spin: int) -> np.ndarray:
        rings = get_healpix_base(nside).sht_info()
        modes = adjoint_synthesis(map=np.array(maps, float), lmax=2 * nside, spin=spin, **rings)
        return np.sign(modes[0])

    is_observed = (g1 != 0) & (g2 != 0) & (kappa != 0)
    if not is_observed.any():
        return 0.0
    g1, g2, kappa = ((v - v[is_observed].mean()) * is_observed for v in (g1, g2, kappa))
    phases = compute_phases([kappa], 0)
    sums = [np.vdot(phases, compute_phases([g1, sign * g2], 2)).real for sign in (1, -1)]
    return float(np.abs(sums).max() * np.sqrt(2 * is_observed.mean() / len(phases)))


@dataclass(frozen=True)
class HealpixShear(Signs):
    """HEALPix maps of shear, with any of their counts, noise or mask. It also takes `Signs`.

    They may be columns of a FITS table, TXPipe's HDF5 groups or healsparse maps. Or each may be a
    file of its own, given as FILE or FILE:NAME. If neither you nor the table states the frame,
    `SphericalFields` infers it from the data, or else asks for it.

    Attributes:
        path: The file, or FILE:NAME for one of its source bins; or, with `g2`, the map of the
            first component.
        g2: The map of the second component.
        variance, sigma: A map of the noise, as a variance or as a standard deviation.
        components: Whether that noise is of "one" component or of "both" together.
        counts: The galaxies in each pixel, or their summed weights. The level of the noise is then
            measured from the shear. With no counts and no noise, it is assumed uniform.
        mask: A map that is positive where the sky was observed. It may hold weights.
        columns: Names for the table's roles e1, e2, counts, sigma, variance and mask.
        ordering: "ring" or "nested", for files that do not state theirs.
    """

    path: Path
    g2: Path | None = None
    variance: Path | None = None
    sigma: Path | None = None
    components: Literal["one", "both"] | None = None
    counts: Path | None = None
    mask: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)
    ordering: Ordering | None = None

    default_frame = "healpix"

    def source_bins(self) -> list[HealpixShear]:
        """Return one `HealpixShear` for each table of shear that `path` selects."""
        tables = self._select_tables()
        if self.g2 or len(tables) < 2:
            return [self]
        if noise_roles := self._get_explicit_files().keys() & set(_NOISE_ROLES):
            raise InputError(
                f"{self.path} has {len(tables)} source bins, and a map of {min(noise_roles)} can "
                "serve only one; select a bin with FILE:NAME"
            )
        path, _ = split_name(self.path)
        names = [_find_roles(table, self.columns)["e1"].name for table in tables]
        return [replace(self, path=Path(f"{path}:{name}")) for name in names]

    @cached_property
    def files(self) -> dict[str, HealpixFile]:
        """The map to read for each role, such as "e1" or "counts"."""
        if unknown := self.columns.keys() - _COLUMN_NAMES.keys():
            raise InputError(f"a map has no role {min(unknown)}; use {', '.join(_COLUMN_NAMES)}")
        first = HealpixFile.from_location(self.path, self.ordering)
        explicit = self._get_explicit_files()
        detected = self._find_names()
        user_roles = explicit.keys() | self.columns.keys()
        if user_roles & set(_NOISE_ROLES):
            unused = set(_NOISE_ROLES) - self.columns.keys()
        else:
            unused = set([role for role in _NOISE_ROLES if role in detected][1:])
        names = self.columns | {role: name for role, name in detected.items() if role not in unused}
        files = {role: HealpixFile(first.path, name, self.ordering) for role, name in names.items()}
        files |= explicit
        if self.g2:
            files["e1"] = first
        if not {"e1", "e2"} <= files.keys():
            available = format_names([entry.name for entry in list_maps(first.path)])
            raise InputError(
                f"it is not clear which maps of {self.path} are the shear, among {available}; "
                "give --column e1=NAME --column e2=NAME, or the second one's file with --g2"
            )
        return {role: files[role] for role in _COLUMN_NAMES if role in files}

    @property
    def states_convention(self) -> bool:
        """Whether the table has a POLCCONV card, or calls its columns Stokes Q and U.

        healpy names any two maps Q_POLARISATION and U_POLARISATION, so those names state nothing.
        """
        entries = [self.files[role].find_entry() for role in ("e1", "e2")]
        names = [entry.column.lower().removesuffix("_stokes") for entry in entries if entry]
        return names == ["q", "u"] or self._convention in ("COSMO", "IAU")

    @property
    def _convention(self) -> str:
        entry = self.files["e2"].find_entry()
        return entry.convention if entry else ""

    @property
    def has_noise_map(self) -> bool:
        """Whether the files state the level of the noise."""
        return bool(self.files.keys() & {"sigma", "variance"})

    def read(self) -> SphericalShear:
        """Read the maps, masking pixels that lack a possible shear or a finite, positive noise."""
        files = self.files
        system = _require_same_pixelisation(list(files.values()))
        for file in files.values():
            file.require_correct_ordering()
        maps = {role: file.read() for role, file in files.items()}
        if not maps.keys() & set(_NOISE_ROLES):
            maps["counts"] = _estimate_weights(maps["e1"], maps["e2"], maps.get("mask"))
        g1, g2, sigma, mask = extract_shear_and_noise(maps, self.components, files)
        if self._convention == "IAU" and self.frame in (None, "healpix"):
            g2 = -g2
        gamma = self.to_west(g1, g2)
        shear = SphericalShear(gamma, sigma, mask, frame="west", galactic=system == "G")
        shear.origin = build_map_cards(files, self, self.components)
        return shear

    def _get_explicit_files(self) -> dict[str, HealpixFile]:
        paths = {"e2": self.g2} | {role: getattr(self, role) for role in (*_NOISE_ROLES, "mask")}
        return {
            role: HealpixFile.from_location(path, self.ordering)
            for role, path in paths.items()
            if path
        }

    def _has_shear(self, table: list[MapEntry]) -> bool:
        return {"e1", "e2"} <= _find_roles(table, self.columns).keys()

    def _select_tables(self) -> list[list[MapEntry]]:
        """Return the tables that `path` selects. Of several, return those that hold shear."""
        path, name = split_name(self.path)
        entries = list_maps(path)
        keys = {entry.table for entry in select_maps(entries, name)}
        tables = {key: table for key, table in _group_by_table(entries).items() if key in keys}
        if len(tables) > 1:
            tables = {key: table for key, table in tables.items() if self._has_shear(table)}
        # TXPipe's 2D maps repeat the galaxies of its source bins.
        bins = [table for key, table in tables.items() if not key.endswith("/2D")]
        return bins or list(tables.values())

    def _find_names(self) -> dict[str, str]:
        """Return the name of each role's map within the file of `path`."""
        path, _ = split_name(self.path)
        selected = self._select_tables()
        if len(selected) > 1 and not self.g2:
            names = format_names([_find_roles(t, self.columns)["e1"].name for t in selected])
            raise InputError(
                f"{self.path} has {len(selected)} source bins; iterate over `SphericalFields`, or "
                f"write FILE:NAME with one of {names}"
            )
        if len(selected) != 1:
            return {}
        (table,) = selected
        roles = _find_roles(table, self.columns)
        is_named = self.g2 or self.columns.keys() & {"e1", "e2"}
        has_default_names = [entry.column for entry in table] == _HEALPY_NAMES
        if has_default_names and not is_named and _is_convergence_last(path, table):
            roles |= {"e1": table[0], "e2": table[1]}
        # A mask in a table of its own serves every source bin.
        tables = _group_by_table(list_maps(path)).values()
        shared = tuple(entry for group in tables if not self._has_shear(group) for entry in group)
        if "mask" not in self.columns and len(masks := select_maps(shared, "mask")) == 1:
            roles.setdefault("mask", masks[0])
        return {role: entry.name for role, entry in roles.items()}


def is_healpix(
    location: Path, columns: dict[str, str], *, is_gridded: bool = False, has_join: bool = False
) -> bool:
    """Return whether FILE or FILE:NAME holds HEALPix maps, and not a catalogue or a flat map.

    Args:
        location: FILE or FILE:NAME.
        columns: The user's column name for each role.
        is_gridded: Whether it is known to be a map, so that an array with one axis is HEALPix.
        has_join: Whether a second table may hold galaxies' positions.
    """
    file = ArrayFile.from_location(location)
    if is_gridded:
        return bool(HealpixFile(file.path, file.name).find_entry()) or len(file.shape) == 1
    entries = list_maps(file.path)
    declared = {entry.location for entry in entries if entry.is_declared}
    if not entries or (file.name and declared):
        return bool(entries)
    tables = [table for table in open_tables(file.path) if table.name not in declared]
    names = [name.lower() for table in tables for name in table.columns]
    if not names:
        return True
    # A catalogue may have 12 nside^2 rows by chance, or a HEALPix mask in another table.
    patterns = " ".join(line for role in _POSITION_ROLES for line in DEFAULT_NAMES[role]).split()
    has_positions = any(fnmatch(name, pattern) for name in names for pattern in patterns)
    if has_positions or has_join or columns.keys() & set(_POSITION_ROLES):
        return False
    # Without an NSIDE card, any two columns that have no role may be positions.
    return any(
        table[0].has_nside or len(table) - len(_find_roles(table, columns)) < 2
        for table in _group_by_table(entries).values()
    )


def _group_by_table(entries: tuple[MapEntry, ...]) -> dict[str, list[MapEntry]]:
    tables: dict[str, list[MapEntry]] = {}
    for entry in entries:
        tables.setdefault(entry.table, []).append(entry)
    return tables


def _estimate_weights(g1: np.ndarray, g2: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return the relative inverse variance of each pixel: uniform, or the values of the mask.

    A mask may hold weights or only an apodisation. The one of higher Gaussian likelihood is used.
    """
    uniform = ((g1 != 0) | (g2 != 0)).astype(np.float32)
    if mask is None:
        return uniform
    is_used = find_observed_pixels(mask) & (uniform > 0) & (np.hypot(g1, g2) < PLACEHOLDER_SHAPE)
    weights, power = mask[is_used].astype(float), np.hypot(g1[is_used], g2[is_used]) ** 2
    is_weighted = is_used.any() and (
        np.mean(weights * power) < power.mean(dtype=float) * np.exp(np.log(weights).mean())
    )
    return uniform * mask if is_weighted else uniform


def _require_same_pixelisation(files: list[HealpixFile]) -> str:
    """Require one nside and one coordinate system of all maps; return the system's letter."""
    nsides = {file.read_nside(): file for file in files}
    if len(nsides) > 1:
        details = " and ".join(f"{file} has nside {nside}" for nside, file in nsides.items())
        raise InputError(f"{details}; give maps of one nside")
    entries = {file: file.find_entry() for file in files}
    systems = {entry.system: file for file, entry in entries.items() if entry and entry.system}
    if len(systems) > 1 or systems.keys() - {"C", "G"}:
        details = " and ".join(f"{file} has COORDSYS = {code}" for code, file in systems.items())
        raise InputError(f"{details}; give all maps in equatorial, or all in Galactic, coordinates")
    return next(iter(systems), "C")
