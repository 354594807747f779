"""Redshift distributions, from the files that surveys release."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import pairwise, takewhile
from pathlib import Path

import numpy as np

from massmap.io.paths import expand_wildcard, sort_naturally, split_name
from massmap.io.tables import detect_format, open_tables, wrap_read_errors
from massmap.io.tables.cells import read_line_blocks
from massmap.io.tables.fits import open_fits
from massmap.io.tables.table import ColumnRequest, FileTable, format_names
from massmap.utils.errors import InputError

# Each pattern applies to the output of `_normalise_name`.
_AXIS = "(z|redshifts?|bins?|edges?|bound|limit)*"
_REDSHIFT_ROLES = {
    "centre": "(bin|photo|spec|true)?(z|redshifts?)(bins?|phot|spec|true|grid|values?|s|c)?"
    f"|{_AXIS}(mid|middle|midpoint|cent?|centers?|centres?|mean){_AXIS}",
    "lower": f"{_AXIS}(lo|low|lower|min|start|begin|left){_AXIS}",
    "upper": f"{_AXIS}(hi|high|up|upper|max|end|stop|right){_AXIS}",
}
_DENSITY = re.compile(
    "([np](of)?z?|dnd?z|density|pdf|counts?|hist|ngal|weights?|bin|tomo|source|src)+"
)
_UNCERTAINTY = re.compile(
    "(?<![a-z])err|err(or)?s?(?![a-z])|sig(ma|n|(?![a-z]))|std|uncert|varian|covar"
    "|(?<![a-z])(sd|var|cov|unc|rms|noise|scatter)(?![a-z])"
)
_UNCERTAINTY_PREFIXES = "d", "e", "s", "u", "delta", "var"
_ROW_INDEX = re.compile("(bin|row)?(id|i|idx|index)|row|unnamed")
_NON_SOURCE_NAME = re.compile("tot|sum|combined|cdf|cumul|lens(?!ing|fit)|(?<![a-z])all(?![a-z])")

type _Distribution = tuple[np.ndarray, np.ndarray]  # z, and n(z) with shape (bin_count, len(z))

_EDGE_TOLERANCE = 1e-4  # in redshift, for edges that were rounded when they were written
_PREAMBLE_CHARACTERS = 100_000
_EUCLID_STEP_COUNT, _EUCLID_MAX_REDSHIFT = 3000, 6
_MEAN_TOLERANCE = 0.05  # in redshift: above any calibration shift, and below a wrong range's effect
_OVERSAMPLING = 20  # resampling moves the ends of a table by at most 1/40 of the smallest step
_MAX_GRID_SIZE = 100_000
_PLACEHOLDER_NAMES = "", "col", "column", "f", "v"  # as table libraries number unnamed columns
_HEADER_REMEDY = (
    "put one name for each column directly above the rows: z (or z_low or z_high for an edge), "
    "then BIN1, BIN2 and so on, with err in the name of any uncertainty"
)


def _normalise_name(name: str) -> str:
    """Return the letters of a column name, in lower case."""
    return re.sub("[^a-z]", "", name.lower())


def _is_density(name: str) -> bool:
    """Return whether this is a conventional name for n(z), such as nz, density or BIN2."""
    return bool(_DENSITY.fullmatch(_normalise_name(name)))


def _get_redshift_role(name: str) -> str | None:
    """Return "centre", "lower" or "upper" for the name of a redshift column, or else None."""
    # Numbered names, such as z0 and z1, may denote edges or source bins.
    letters = "" if re.fullmatch(r"z_?\d+", name.lower()) else _normalise_name(name)
    return next((role for role, p in _REDSHIFT_ROLES.items() if re.fullmatch(p, letters)), None)


def _find_data_columns(names: Sequence[str]) -> list[int]:
    """Return the indices of the columns that are neither unnamed nor a row index."""
    return [k for k, n in enumerate(names) if n and not _ROW_INDEX.fullmatch(_normalise_name(n))]


def _find_redshift_columns(names: Sequence[str]) -> dict[str, int]:
    """Return the index of the first column with each redshift role.

    Unless the table starts with a redshift, some name must start with z or denote n(z): a title
    may contain the word "redshift" too.
    """
    roles = {k: _get_redshift_role(names[k]) for k in _find_data_columns(names)}
    first_role = next(iter(roles.values()), None)
    if not first_role and not any(_is_density(n) or n.lower().startswith("z") for n in names):
        return {}
    columns: dict[str, int] = {}
    for k, role in roles.items():
        # After a column z, "low" and "high" name source bins, whereas z_low names an edge.
        is_qualified = _normalise_name(names[k]).startswith(("z", "redshift", "bin"))
        if role and (first_role != "centre" or is_qualified or not columns):
            columns.setdefault(role, k)
    return columns


def _find_bin_columns(names: Sequence[str], z_columns: Sequence[int], label: str) -> list[int]:
    """Return the indices of the source bins' columns, sorted by number if they are numbered.

    Uncertainties are excluded. So are totals and lens samples, unless no other column remains.
    If any columns are named BIN1, BIN2 and so on, only those are bins.
    """
    lowered = {k: names[k].lower() for k in _find_data_columns(names) if k not in z_columns}
    compact = {k: re.sub(r"[\W_]", "", name) for k, name in lowered.items()}
    uncertainties = {p + name for p in _UNCERTAINTY_PREFIXES for name in compact.values()}
    bins = [
        k for k in lowered if not (_UNCERTAINTY.search(lowered[k]) or compact[k] in uncertainties)
    ]
    bins = [k for k in bins if not _NON_SOURCE_NAME.search(lowered[k])] or bins
    if not bins:
        raise InputError(
            f"{label} has no n(z) among its columns {format_names(names)}; add a column for "
            "each source bin, named BIN1, BIN2 and so on"
        )
    bins = [k for k in bins if re.fullmatch(r"bin\d+", compact[k])] or bins
    if len({_normalise_name(names[k]) for k in bins}) == 1:
        return sorted(bins, key=lambda k: [int(n) for n in re.findall(r"\d+", names[k])])
    if any(_is_density(names[k]) for k in bins):
        raise InputError(
            f"it is ambiguous which of the columns {format_names([names[k] for k in bins])} of "
            f"{label} are source bins; name those BIN1, BIN2 and so on, and remove the others"
        )
    return bins


def _mentions_unnamed_columns(line: str, roles: set[str], column_count: int) -> bool:
    """Return whether a line above the rows mentions edges or uncertainties that no name denotes.

    `roles` are the redshift roles that the column names give.
    """
    words = re.findall(r"\w+", line.lower())
    phrases = words + [a + b for a, b in pairwise(words)]
    edges = [phrase for phrase in phrases if _get_redshift_role(phrase) in ("lower", "upper")]
    if roles:
        return roles == {"centre"} and any("edge" in phrase for phrase in edges)
    has_edge = re.search("(?i)(?<!l)edge", line) or any(e.startswith(("z", "bin")) for e in edges)
    return bool(has_edge or (column_count > 2 and _UNCERTAINTY.search(line.lower())))


def read_redshifts(
    path: str | Path | Sequence[str | Path], table: str | Sequence[str] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Read increasing redshifts z, and n(z) with one row for each source bin.

    A table has the redshift and a column for each bin or, as Euclid's, a row for each bin. A
    histogram is returned at its centres. The bins of several files or tables are concatenated, and
    are interpolated to one uniform grid if their redshifts differ.

    Args:
        path: A file, a wildcard, or a list of those.
        table: The table to read, if a file has several of n(z): a name, a number, a SACC tracer,
            a wildcard, or a list of those.
    """
    patterns = [path] if isinstance(path, str | Path) else path
    selectors = np.array(table, object).ravel().tolist()
    distributions = [
        _read_table(file, selected, name)
        for pattern, suffix in map(split_name, patterns)
        for file in expand_wildcard(pattern)
        for selector in ([suffix] if suffix else selectors)
        for name, selected in _select_tables(file, selector).items()
    ]
    if not distributions:
        raise InputError(f"no n(z) is selected by path={path} and table={table}; name at least one")
    return _concatenate_bins(distributions)


def _select_tables(path: Path, selector: str | None) -> dict[str, FileTable]:
    """Return, by name, the tables that match `selector`, or else the only one with n(z)."""
    tables = open_tables(path, ())
    if detect_format(path) == "text" and selector is None:
        return {"": _select_header(path, tables)}
    candidates = [t for t in tables if _find_redshift_columns(t.columns) or "N_Z" in t.columns]
    tables = candidates or tables
    names = [table.name.strip("/") for table in tables]
    if detect_format(path) == "fits":
        with open_fits(path) as hdus:
            names = [hdus[int(number)].name or number for number in names]
    if not tables:
        raise InputError(f"{path} holds no table; give one of z, and of n(z) for each source bin")
    if selector is None:
        if len(tables) > 1:
            raise InputError(
                f"{path} has the tables {format_names(names)}; set `table` to the sources' table, "
                "or to a list or wildcard with one for each source bin"
            )
        return {names[0]: tables[0]}
    pattern = str(selector).strip("/").lower()
    matches: dict[str, FileTable] = {}
    for name, table in zip(names, tables, strict=True):
        aliases = name.lower(), name.lower().removeprefix("tracer:nz:")
        if pattern in (table.name, *aliases) or any(fnmatchcase(a, pattern) for a in aliases):
            matches[f"{name} ({table.name})" if name in matches else name] = table
    if not matches:
        raise InputError(
            f"{path} has no table {selector} of n(z); choose among {format_names(names)}"
        )
    return {name: matches[name] for name in sort_naturally(matches)}


def _select_header(path: Path, tables: list[FileTable]) -> FileTable:
    """Return a text file's table under the last header that names a redshift, or else its last."""
    named = [t for t in tables if _find_redshift_columns(t.columns)]
    complete = [t for t in tables if all(t.columns[1:])]  # a spreadsheet's title has empty cells
    table = (named or complete or tables[:1])[-1]
    roles = set(_find_redshift_columns(table.columns))
    head = next(read_line_blocks(path, _PREAMBLE_CHARACTERS))
    for line in takewhile(lambda line: not re.match(r'[\s"|+.,-]*\d', line), head):
        if _mentions_unnamed_columns(line, roles, len(table.columns)):
            raise InputError(f"the header {line[:80]!r} of {path} is ambiguous; {_HEADER_REMEDY}")
    return table


def _read_table(path: Path, table: FileTable, name: str) -> _Distribution:
    """Read the source bins of one table."""
    label = f"the table {name} of {path}" if name else str(path)
    with wrap_read_errors(path):
        if detect_format(path) == "fits" and (vectors := _read_vector_columns(path, table)):
            return _parse_vector_rows(vectors, label)
        names = [column.strip() for column in table.columns]
        if name.lower().startswith("tracer:nz:"):  # SACC allows further columns of any meaning
            names = [column if column.lower() in ("z", "nz") else "" for column in names]
        roles = _find_redshift_columns(names)
        indices = list(roles.values()) or _find_data_columns(names)
        indices += _find_bin_columns(names, indices, label) if roles else []
        values = np.array(table.read([ColumnRequest(k) for k in indices]), ndmin=2)
    if min(values.shape) < 2 or not np.isfinite(values).all():
        raise InputError(
            f"{label} is an incomplete table of n(z); give at least two rows, each with a "
            "redshift and a finite number for each source bin"
        )
    if indices[0] != _find_data_columns(names)[0] and len(set(np.sign(np.diff(values[0])))) > 1:
        raise InputError(f"the column {names[indices[0]]} of {label} is unsorted; {_HEADER_REMEDY}")
    values = values[:, values[0].argsort()]
    if not (np.diff(values[0]) > 0).all():
        raise InputError(f"{label} repeats a redshift; give one row for each, with z first")
    columns = dict(zip(indices, values, strict=True))
    roles = roles or _infer_redshift_columns(columns, names, label)
    bins = _find_bin_columns(names, list(roles.values()), label)
    z, widths = _compute_centres({role: columns[k] for role, k in roles.items()})
    if not ((np.diff(z) > 0).all() and (widths > 0).all()):
        raise InputError(f"the redshift columns of {label} contradict each other; {_HEADER_REMEDY}")
    nz = np.array([columns[k] for k in bins])
    if "count" in names[bins[0]].lower() and np.ptp(widths) > 2 * _EDGE_TOLERANCE:
        nz /= widths
    return z, nz


def _infer_redshift_columns(
    columns: dict[int, np.ndarray], names: list[str], label: str
) -> dict[str, int]:
    """Return the redshift roles where no name gives one: a pair of edges, or the first column."""
    first, *others = columns
    z = columns[first]
    for count, k in enumerate(others[:-1][:2]):
        if np.allclose(columns[k][:-1], z[1:], rtol=0, atol=_EDGE_TOLERANCE):
            return {"lower": first, "upper": k} | ({"centre": others[0]} if count else {})
    # An unknown name could denote an edge, unless the grid is that of centres of steps from z = 0.
    is_centred = abs(z[0] / (z[1] - z[0]) % 1 - 0.5) < 0.01
    is_malformed_row = any(re.fullmatch(r"-?\d*[.,]\d+([eE].\d+)?", name) for name in names)
    if is_malformed_row or not (is_centred or _normalise_name(names[first]) in _PLACEHOLDER_NAMES):
        raise InputError(
            f"no redshift is recognised in the header {format_names(names)} of {label}; "
            f"{_HEADER_REMEDY}"
        )
    return {"centre": first}


def _compute_centres(redshifts: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the width of each step, from the redshift columns by role."""
    lower, upper = redshifts.get("lower"), redshifts.get("upper")
    if lower is not None and upper is not None:
        return redshifts.get("centre", (lower + upper) / 2), upper - lower
    if "centre" in redshifts:
        return redshifts["centre"], np.gradient(redshifts["centre"])
    (edges,) = redshifts.values()
    widths = np.pad(np.diff(edges), (1, 0) if lower is None else (0, 1), "edge")
    return edges + (-widths if lower is None else widths) / 2, widths


def _read_vector_columns(path: Path, table: FileTable) -> dict[str, np.ndarray]:
    """Return the columns of a FITS table if its n(z) is a vector in each row, or else none."""
    with open_fits(path) as hdus:
        data = hdus[int(table.name)].data
        columns = {name.upper(): np.array(data[name].tolist()) for name in table.columns}
    return columns if any(_is_density(n) and c.ndim == 2 for n, c in columns.items()) else {}


def _parse_vector_rows(columns: dict[str, np.ndarray], label: str) -> _Distribution:
    """Return the n(z) of a table with a row for each bin, on its own grid or else on Euclid's."""
    order = np.argsort(columns["BIN_ID"]) if "BIN_ID" in columns else slice(None)
    vectors = {name: c[order].astype(float) for name, c in columns.items() if c.ndim == 2}
    names = list(vectors)
    roles = {role: names[k] for role, k in _find_redshift_columns(names).items()}
    index, *others = _find_bin_columns(names, [names.index(n) for n in roles.values()], label)
    nz = vectors[names[index]]
    is_valid = all(v.shape == nz.shape and np.isfinite(v).all() for v in vectors.values())
    if others or not is_valid or not (nz.sum(axis=1) > 0).all():
        raise InputError(
            f"{label} has the vectors {format_names(names)}; give each source bin one finite, "
            "non-zero N_Z, and optionally a Z of the same length"
        )
    if roles:
        grids = [{role: vectors[name][k] for role, name in roles.items()} for k in range(len(nz))]
        return _concatenate_bins([(_compute_centres(g)[0], nz[[k]]) for k, g in enumerate(grids)])
    step_count = nz.shape[1]
    z = (np.arange(step_count) + 0.5) * _EUCLID_MAX_REDSHIFT / step_count
    means = columns.get("MEAN_REDSHIFT", np.zeros(len(nz)))[order]
    offsets = abs(nz @ z / nz.sum(axis=1) - means)[means > 0]
    if (offsets > _MEAN_TOLERANCE).any() or (step_count != _EUCLID_STEP_COUNT and not offsets.size):
        raise InputError(
            f"MEAN_REDSHIFT does not confirm that the {step_count} steps of n(z) in {label} span "
            f"z = 0 to {_EUCLID_MAX_REDSHIFT}; add a vector column Z with their centres"
        )
    return z, nz


def _concatenate_bins(distributions: list[_Distribution]) -> _Distribution:
    """Return all source bins on one grid. Each is linear between its rows, and 0 beyond them."""
    grids = [z for z, _ in distributions]
    if all(z.shape == grids[0].shape and np.allclose(z, grids[0], rtol=1e-6) for z in grids):
        return grids[0], np.concatenate([nz for _, nz in distributions])
    start, stop = min(z[0] for z in grids), max(z[-1] for z in grids)
    step = min(np.diff(z).min() for z in grids) / _OVERSAMPLING
    grid = np.linspace(start, stop, min(round((stop - start) / step), _MAX_GRID_SIZE) + 1)
    return grid, np.array([np.interp(grid, z, row, 0, 0) for z, nz in distributions for row in nz])
