"""The tables in a file, whatever its format, read a block of rows at a time."""

import lzma
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from massmap.io.tables.table import FileTable, is_compressed, open_bytes
from massmap.utils.errors import InputError

_SIGNATURES = {b"SIMPLE": "fits", b"\x89HDF": "hdf5", b"PAR1": "parquet"}


def detect_format(path: Path) -> str:
    """Return "fits", "hdf5", "parquet" or "text", from the file's signature."""
    with wrap_read_errors(path), open_bytes(path) as file:
        head = file.read(8)
    file_format = next((_SIGNATURES[s] for s in _SIGNATURES if head.startswith(s)), "text")
    if file_format in ("hdf5", "parquet") and is_compressed(path):
        raise InputError(f"{path} is a compressed HDF5 or Parquet file; decompress it first")
    return file_format


def open_tables(path: Path, names: Sequence[str] | None = None) -> list[FileTable]:
    """Return every table that the file may be read as, importing only its format's library.

    For a table that is not a catalogue, give the `names` of the columns that will be read.
    """
    file_format = detect_format(path)
    with wrap_read_errors(path):
        list_tables = import_module(f"{__name__}.{file_format}").list_tables
        return list_tables(path, names) if file_format == "text" else list_tables(path)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert a library's error in reading `path` to an InputError that names the file."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist; check the path") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a directory; name the files in it") from None
    except (OSError, EOFError, ValueError, TypeError, zlib.error, lzma.LZMAError) as error:
        if code := getattr(error, "errno", None):
            raise InputError(f"{path} cannot be opened: {os.strerror(code)}; fix that") from None
        raise InputError(
            f"{path} cannot be read to its end in the format that it declares; compare its size "
            "with the original's, or save it again"
        ) from error
