"""Safe file names, atomic writes, and the lock on a study's directory."""

import fcntl
import os
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from massmap.utils.errors import InputError

_MARKER_KEY = "written_as"  # the last array that `ensure_npz` writes
_MAX_NAME_LENGTH = 120  # file systems allow 255 bytes, and suffixes are added
_TEMPORARY_PREFIX = ".massmap-draft-"
# Only names that match are ever deleted, so that a user's files are safe.
_TEMPORARY_PATTERN = _TEMPORARY_PREFIX + "[0-9a-f]" * 32 + "*"


def generate_temporary_name() -> str:
    """Return a unique name for a file or directory that is still being written."""
    return _TEMPORARY_PREFIX + uuid.uuid4().hex


@contextmanager
def write_atomically(*paths: Path) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `paths`, and rename them only if the block succeeds."""
    # Writers infer the format from the suffix. A full name could exceed the length limit.
    temporaries = [path.with_name(generate_temporary_name() + path.name[-12:]) for path in paths]
    try:
        yield temporaries
        for temporary in temporaries:
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
        for temporary, path in zip(temporaries, paths, strict=True):
            temporary.replace(path)
    finally:
        for temporary in temporaries:
            temporary.unlink(missing_ok=True)


def ensure_npz(path: Path, compute_arrays: Callable[[], dict[str, Any]]) -> Path:
    """Write the arrays from `compute_arrays`, unless `path` is intact already; return `path`."""
    if not _is_intact(path):
        arrays: dict[str, Any] = compute_arrays() | {_MARKER_KEY: path.stem}
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as (temporary,):
            np.savez(temporary, **arrays)
    return path


def _is_intact(path: Path) -> bool:
    """Return whether `ensure_npz` wrote this file, and all of its checksums match."""
    try:
        with zipfile.ZipFile(path) as file:
            return f"{_MARKER_KEY}.npy" in file.namelist() and file.testzip() is None
    except OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error:
        return False


def make_unique_names(labels: Iterable[str]) -> list[str]:
    """Return a short name of letters, digits and underscores for each label.

    The names are unique even if case is ignored: a duplicate gets the suffix _v2, _v3 and so on.
    """
    names: dict[str, str] = {}
    for label in labels:
        escaped = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_{ord(match[0]):x}", label)
        name, version = escaped[:_MAX_NAME_LENGTH], 1
        while name.lower() in names:
            version += 1
            name = f"{escaped[:_MAX_NAME_LENGTH]}_v{version}"
        names[name.lower()] = name
    return list(names.values())


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and delete the temporary files that a killed run left.

    The kernel releases the lock when the process exits. On a file system without locks, writes are
    still atomic, but nothing is deleted, since temporary files may belong to another run.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is using {directory}; wait for it, or choose another directory"
            ) from None
        except OSError:
            pass
        else:
            _delete_temporary_files(directory)
        yield


def _delete_temporary_files(directory: Path) -> None:
    for prefix in ("", "statistics/", "binned/", "analyses/"):
        for path in directory.glob(prefix + _TEMPORARY_PATTERN):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
