"""Path syntax: wildcards, and FILE:NAME for an extension or a dataset within a file."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

_CONTAINER_FILE = re.compile(r".*\.(fits?|fts|h5|hdf5?|npz)(\.(gz|xz|bz2|fz))?", re.IGNORECASE)


def split_name(location: str | Path, directory: Path = Path()) -> tuple[Path, str | None]:
    """Split FILE:NAME into the file and the name, which is None if there is none.

    A relative path is resolved against `directory`. Any other colon belongs to the file's path.
    """
    file, colon, name = str(location).rpartition(":")
    is_file = colon and ((directory / file).is_file() or _CONTAINER_FILE.fullmatch(file))
    if is_file and not (directory / location).exists():
        return Path(file), name
    return Path(location), None


def expand_wildcard(pattern: Path, directory: Path = Path()) -> list[Path]:
    """List the files that match a wildcard, in natural order; or else the path itself."""
    path = directory / pattern
    start = next(parent for parent in (path, *path.parents) if parent.exists())
    if start == path:
        return [path]
    names = glob.glob(str(path.relative_to(start)), root_dir=start)  # noqa: PTH207
    return [start / name for name in sort_naturally(names)] or [path]


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort names by the values of the numbers in them, so that bin10 follows bin9."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
