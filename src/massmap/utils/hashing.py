"""Hashes and file stamps that detect changes to the inputs of a stored result."""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np


def compute_digest(*parts: object) -> str:
    """Return a hash of the `repr` of `parts`, as 24 hexadecimal digits."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def hash_array(array: np.ndarray) -> str:
    """Hash an array's shape, dtype and all values, most of which its `repr` would omit."""
    return compute_digest(array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest())


@cache
def hash_source(package: Path = Path(__file__).parents[1]) -> str:
    """Hash the Python code in a file or directory, by default the massmap package."""
    files = sorted(package.rglob("*.py")) if package.is_dir() else [package]
    return compute_digest([hashlib.sha256(path.read_bytes()).digest() for path in files])


def read_file_stamp(path: Path) -> tuple[str, int, int, int]:
    """Return the resolved path, size, mtime and ctime, which detect a change without a read.

    The ctime changes even if the size and mtime are restored.
    """
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
