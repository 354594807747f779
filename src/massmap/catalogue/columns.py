"""Selection of a file's catalogue table, and of the column for each role.

A role is what a column is used for, such as "ra" or "e1", whatever the file calls it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from massmap.catalogue.catalogue import Catalogue
from massmap.io.paths import split_name
from massmap.io.tables import open_tables
from massmap.io.tables.joined import join_tables
from massmap.io.tables.table import FileTable, format_names
from massmap.utils.errors import InputError

# For each role, lists of names in the order of preference. An asterisk is a wildcard.
DEFAULT_NAMES = {
    "ra": [
        "she_ra she_*_ra",
        "ra alpha_j2000 raj2000 ra_j2000 i_ra ra_deg ra_gal right_ascension",
        "alphawin_j2000 ra_icrs radeg *.ra",
        "alpha_sky x_world",
        "alphawin_sky xwin_world",
    ],
    "dec": [
        "she_dec she_*_dec",
        "dec delta_j2000 decj2000 dej2000 dec_j2000 i_dec dec_deg dec_gal declination",
        "deltawin_j2000 de_icrs dedeg *.dec",
        "delta_sky y_world",
        "deltawin_sky ywin_world",
    ],
    "x": ["x x_arcmin"],
    "y": ["y y_arcmin"],
    "e1": ["e1_leak_corrected she_*e1_corrected", "e1 e_1 g1 g_1 gamma1 gamma_1 shear1 shear_1"],
    "e2": ["e2_leak_corrected she_*e2_corrected", "e2 e_2 g2 g_2 gamma2 gamma_2 shear2 shear_2"],
    "weight": ["she_*weight_corrected", "she_weight", "weight weights w wt wgt w_des w_iv"],
    "z": ["z z_b redshift zphot z_phot photoz photo_z z_mean"],
}
_MIN_ROLE_COUNT = 4  # two coordinates and two shape components
_SHEARED_TABLE = re.compile(r"(.*/)?sheared_[12][pm]")  # metacalibration's sheared copies


@dataclass(frozen=True)
class ColumnRoles:
    """A table, and the index of the column in each role."""

    table: FileTable
    roles: dict[str, int]

    @property
    def is_flat(self) -> bool:
        """Whether positions are x and y, not RA and Dec."""
        return "x" in self.roles

    def __str__(self) -> str:
        names = {role: self.get_name(role) for role in self.roles}
        names.setdefault("weight", "none")
        return ", ".join(f"{role}={name}" for role, name in names.items())

    def get_name(self, role: str) -> str:
        """Return the name of the column in this role."""
        return self.table.columns[self.roles[role]]

    def has_column(self, name: str) -> bool:
        """Return whether a column has this name."""
        return bool(self.table.find_indices(name))

    def find_index(self, name: str) -> int:
        """Return the index of the only column with this name."""
        return _select_match(self.table, name, name, self.table.find_indices(name))


def find_columns(path: Path, catalogue: Catalogue, extra_names: Sequence[str]) -> ColumnRoles:
    """Find the one table of a file that has positions and shapes, and the columns of its roles.

    Other tables are joined to it if they hold a role's column, or one of `extra_names`.
    """
    overrides = catalogue.columns
    if unknown := overrides.keys() - DEFAULT_NAMES.keys():
        raise InputError(f"{min(unknown)!r} is not a column role; use {', '.join(DEFAULT_NAMES)}")
    tables = open_tables(path)
    if not tables:
        raise InputError(f"{path} holds no table; for gridded shear, give the second map with --g2")
    survey_table = next((t.name for t in tables if t.name in catalogue.survey_tables), None)
    candidates = _select_tables(path, tables, catalogue.table or survey_table)

    def count_roles(t: FileTable) -> int:
        """Count the roles, apart from the redshift, for which the table has a column."""
        return sum(bool(_match_role(t, role, overrides)) for role in DEFAULT_NAMES if role != "z")

    # Where no table has any of the names, the message lists a header's columns, not col1, col2.
    best = max(candidates, key=lambda t: (count_roles(t), t.name != "0"))
    table = _apply_joins(best, tables, path, catalogue, [*overrides.values(), *extra_names])
    try:
        roles = _assign_roles(table, overrides, with_z=bool(catalogue.z_range))
    except InputError as error:
        raise InputError(f"in {path}, {error}") from None
    others = [t.name for t in candidates if count_roles(t) >= _MIN_ROLE_COUNT and t is not best]
    if others:
        names = format_names([best.name, *others])
        raise InputError(f"{path} has several catalogues ({names}); choose one with --table")
    return ColumnRoles(table, roles)


def _select_tables(path: Path, tables: list[FileTable], name: str | None) -> list[FileTable]:
    """Return the tables that have this name, or all but the sheared copies if the name is None."""
    if name is None:
        candidates = [t for t in tables if not _SHEARED_TABLE.fullmatch(t.name)]
    else:
        candidates = [t for t in tables if t.name.strip("/") == name.strip("/")]
    if not candidates:
        names = format_names([t.name for t in tables]) or "none"
        raise InputError(f"{path} has no table {name or ''}; it has {names}")
    return candidates


def _apply_joins(
    table: FileTable, tables: list[FileTable], path: Path, catalogue: Catalogue, names: list[str]
) -> FileTable:
    """Join the file's tables that `names` refer to as TABLE/COLUMN, and then any second table."""

    def join(first: FileTable, second: FileTable, source: str, prefix: str = "") -> FileTable:
        positions = {}
        for role in ("ra", "dec"):
            left = _match_role(first, role, catalogue.columns)
            right = _match_role(second, role, catalogue.columns) or _match_role(second, role, {})
            if len(left) == len(right) == 1:
                positions[role] = left[0], right[0]
        return join_tables(first, second, source, positions, prefix)

    for other in tables:
        qualified_names = [f"{other.name}/{name}" for name in other.columns]
        if any(name.lstrip("/") in qualified_names for name in names):
            table = join(table, other, f"{path}:{other.name}", prefix=f"{other.name}/")
    if not catalogue.join:
        return table
    names = [name.removeprefix("joined/") for name in names]
    second = _find_second_table(catalogue.join, [*names, *DEFAULT_NAMES["z"][0].split()])
    return join(table, second, str(catalogue.join))


def _find_second_table(location: Path, referenced: Sequence[str]) -> FileTable:
    """Return the table at FILE or FILE:NAME that has the most referenced columns."""
    path, name = split_name(location)
    matches = _select_tables(path, open_tables(path, referenced), name)
    counts = [table.count_matches(referenced) for table in matches]
    if counts.count(max(counts)) > 1:
        names = format_names([table.name for table in matches])
        raise InputError(f"{path} has several tables ({names}); write {path}:NAME")
    return matches[counts.index(max(counts))]


def _assign_roles(table: FileTable, overrides: Mapping[str, str], with_z: bool) -> dict[str, int]:
    """Return the column index of each role that the catalogue needs."""
    is_celestial = any(_match_role(table, role, overrides) for role in ("ra", "dec"))
    has_only_x = not is_celestial and _match_role(table, "x", overrides)
    is_flat = "x" in overrides or "y" in overrides or has_only_x
    required = [*(("x", "y") if is_flat else ("ra", "dec")), "e1", "e2"]
    if with_z:
        required.append("z")
    if overrides.get("weight", "").lower() != "none":
        if "weight" in overrides or _match_role(table, "weight", overrides):
            required.append("weight")
        elif weight_names := [name for name in table.columns if "weight" in name.lower()]:
            raise InputError(
                f"the weight could be {format_names(weight_names)}; set it with --column "
                "weight=NAME, or weight=none"
            )
    overrides = _complete_components(table, overrides)
    matches = {role: _match_role(table, role, overrides) for role in required}
    # Where each method of measuring shapes has its own columns, the others follow e1's.
    e1 = table.columns[_select_match(table, "e1", overrides.get("e1"), matches["e1"])].lower()
    method = e1.rpartition("e1")[0]
    roles = {}
    for role, indices in matches.items():
        same_method = [k for k in indices if table.columns[k].lower().startswith(method)]
        roles[role] = _select_match(table, role, overrides.get(role), same_method or indices)
    if len(set(roles.values())) < len(roles):
        raise InputError("one column has two roles; check --column")
    return roles


def _complete_components(table: FileTable, overrides: Mapping[str, str]) -> Mapping[str, str]:
    """Return `overrides`, with any missing shape component named by swapping 1 and 2."""
    for given, other in ("e1", "e2"), ("e2", "e1"):
        partner = overrides.get(given, "").replace(given[1], other[1])
        is_valid = partner != overrides.get(given, "") and partner in table.columns
        if is_valid and other not in overrides:
            overrides = {**overrides, other: partner}
    return overrides


def _match_role(table: FileTable, role: str, overrides: Mapping[str, str]) -> list[int]:
    """Return the indices of the columns for a role: by `overrides`, or else by default name."""
    if role in overrides:
        return table.find_indices(overrides[role])
    columns = [column.strip().lower() for column in table.columns]
    for names in map(str.split, DEFAULT_NAMES[role]):
        if matches := [k for k, c in enumerate(columns) if any(fnmatchcase(c, n) for n in names)]:
            return matches
    return []


def _select_match(table: FileTable, role: str, name: str | None, matches: Sequence[int]) -> int:
    """Return the only index in `matches`; raise InputError if there are none or several."""
    remedy = f"name one with --column {role}=NAME" if role in DEFAULT_NAMES else "check the name"
    if len(matches) > 1:
        names = format_names([table.columns[k] for k in matches])
        raise InputError(f"{role} could be {names}; {remedy}")
    if not matches:
        subject = f"column {name}" if name else f"column for {role}"
        hint = ", as no line above the rows has a name for each" if table.name == "0" else ""
        names = format_names(table.columns)
        raise InputError(f"there is no {subject} among {names}{hint}; {remedy}")
    return matches[0]
