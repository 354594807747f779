"""Small tables that are read into memory, such as a suite's cosmologies or a power spectrum."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from massmap.core.spectrum import Spectrum
from massmap.io.tables import detect_format, open_tables, wrap_read_errors
from massmap.io.tables.table import ColumnRequest, FileTable, format_names
from massmap.utils.errors import InputError

_ELL_NAMES = "ell", "l", "multipole"
_CL_NAMES = "cl", "c_l", "c_ell", "cell"


def read_columns(
    path: Path, numbers: Sequence[str], texts: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Read the named columns of numbers and of text. No cell may be empty or non-finite."""
    names = [*numbers, *texts]
    tables = open_tables(path, names)
    if not tables:
        raise InputError(f"{path} holds no table; give one with the columns {format_names(names)}")
    table = max(tables, key=lambda table: table.count_matches(names))
    requested = []
    for name in names:
        matches = table.find_indices(name)
        if len(matches) != 1:
            raise InputError(
                f"{path} has {len(matches) or 'no'} columns called {name} among "
                f"{format_names(table.columns)}; check the name, and use UTF-8 text with a header"
            )
        requested.append(ColumnRequest(matches[0], name in texts))
    with wrap_read_errors(path):
        columns = dict(zip(names, table.read(requested), strict=True))
    for name, values in columns.items():
        if not len(values):
            raise InputError(f"{path} is empty below its header; add at least one row")
        is_present = values != "" if name in texts else np.isfinite(values)
        if not is_present.all():
            raise InputError(
                f"the column {name} of {path} has empty or non-finite cells; fill or drop them"
            )
    return columns


def read_spectrum(path: Path) -> Spectrum:
    """Read a table of ell and C_ell in steradians, or a FITS image of C_ell from ell = 0."""
    tables = open_tables(path, ())
    with wrap_read_errors(path):
        *ell, cl = _read_spectrum_columns(path, tables) if tables else [_read_spectrum_image(path)]
    try:
        spectrum = Spectrum(ell[0] if ell else np.arange(len(cl)), cl)
        spectrum.require_weak()
    except InputError as error:
        raise InputError(f"in {path}, {error}") from None
    return spectrum


def _read_spectrum_columns(path: Path, tables: list[FileTable]) -> list[np.ndarray]:
    table = max(tables, key=lambda table: table.count_matches(_ELL_NAMES + _CL_NAMES))
    ell = [k for name in _ELL_NAMES for k in table.find_indices(name)]
    cl = [k for name in _CL_NAMES for k in table.find_indices(name)]
    is_named = len(ell) == len(cl) == 1
    indices = ell + cl if is_named else [k for k, name in enumerate(table.columns) if name]
    is_healpy = len(indices) == 1 and detect_format(path) == "fits"  # C_ell alone, from ell = 0
    if len(indices) != 2 and not is_healpy:
        raise InputError(
            f"{path} has {len(indices)} columns, so the spectrum is ambiguous; keep only "
            "ell and C_ell, or name those two ell and C_ell in a header"
        )
    return table.read([ColumnRequest(k) for k in indices])


def _read_spectrum_image(path: Path) -> np.ndarray:
    from massmap.io.arrays import ArrayFile

    cl = np.squeeze(ArrayFile(path).read())
    if cl.ndim != 1:
        raise InputError(f"{path} has shape {cl.shape}; give one C_ell for each ell from 0")
    return cl
