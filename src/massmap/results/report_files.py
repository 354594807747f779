"""The manifest of a report's files, and their safe replacement and archiving.

The manifest records the SHA-256 digest of each file that a report wrote. Only a file that still has
its recorded digest is ever deleted or overwritten. Names are relative to the study's directory.
"""

import hashlib
import json
import logging
import re
import zipfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from massmap.utils.files import make_unique_names, write_atomically

MANIFEST_NAME = ".report-manifest.json"
PAGE_NAME = "report.html"
SUBDIRECTORIES = "figures", "tables", "chains"
_LOGGER = logging.getLogger("massmap")

# The file names of the releases that wrote no manifest (results formats 1 to 3).
_UNRECORDED_TABLES = (
    "summary|merits|errors|observed|budget|scales|gains|robustness|accuracy|bands|simulated_data"
    "|emulator|convergence|coverage"
)
_UNRECORDED_FIGURES = (
    "merits|measurement|data_vector|agreement|scales|maps|emulator|robustness|coverage"
    "|(histograms|correlations|observed|contours|bands|simulated_data)({families})"
    "(_held_out|_in_sample|_coarse)?"
)
_UNRECORDED_CHAINS = (
    "({stems})_(held_out|in_sample|observed)"
    r"((_[123])?\.txt|\.paramnames|\.ranges|\.properties\.ini)"
)


def install_report(staging_directory: Path, directory: Path, is_blind: bool = False) -> None:
    """Move a finished report from `staging_directory` to `directory`, replacing the previous one.

    A file that has one of either report's names, but not its contents, moves to `earlier/`.
    With `is_blind`, any such file of the previous report is compressed there.
    """
    previous = find_report_files(directory)
    current = {
        name: _hash_file(staging_directory / name) for name in _list_files(staging_directory)
    }
    existing = {
        name: _hash_file(directory / name)
        for name in sorted(previous | current)
        if (directory / name).exists()
    }
    unverified = [
        n for n, digest in existing.items() if digest not in (previous.get(n), current.get(n))
    ]
    if unverified:
        archive = archive_files(directory, unverified, "replaced")
        _LOGGER.warning(
            "Moved files that were edited, or not recorded as this report's, to %s: %s",
            archive,
            ", ".join(unverified),
        )
        if is_blind:
            compress_report(archive, [name for name in unverified if name in previous])
    for name in existing.keys() - current.keys():
        (directory / name).unlink(missing_ok=True)
    (staging_directory / MANIFEST_NAME).write_text(json.dumps(current, indent=1), "utf-8")
    _move_files([*current, MANIFEST_NAME], staging_directory, directory)


def find_report_files(directory: Path) -> dict[str, str | None]:
    """Return the recorded digest of each report file that exists; None if it has no record."""
    names = _list_files(directory)
    with suppress(OSError, ValueError, TypeError):
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        return {name: manifest[name] for name in names if name in manifest}
    return dict.fromkeys(_match_unrecorded_files(directory, names))


def archive_files(directory: Path, names: Iterable[str], label: str) -> Path:
    """Move files to a new directory `earlier/LABEL`, with a suffix if that exists; return it."""
    candidates = (directory / "earlier" / (f"{label}-{n}" if n > 1 else label) for n in count(1))
    archive = next(path for path in candidates if not path.exists())
    _move_files(names, directory, archive)
    return archive


def compress_report(directory: Path, names: Collection[str]) -> None:
    """Replace the named report files with report.zip, so that none is opened by accident."""
    path = directory / "report.zip"
    if not names or path.exists():
        return
    with (
        write_atomically(path) as (temporary,),
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in names:
            archive.write(directory / name, name)
    for name in names:
        (directory / name).unlink()
    _LOGGER.warning("The study is blind, so an earlier report was compressed to %s", path)


def _list_files(directory: Path) -> list[str]:
    paths = [path for name in SUBDIRECTORIES for path in sorted(directory.glob(f"{name}/*"))]
    paths.append(directory / PAGE_NAME)
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def _match_unrecorded_files(directory: Path, names: list[str]) -> list[str]:
    """Select the names that a release without manifests would write for the stored results."""
    try:
        entries = json.loads((directory / "results.json").read_bytes())["constraints"]
        stems = make_unique_names(f"{entry['method']}_{entry['statistic']}" for entry in entries)
        families = make_unique_names({f"_{entry['family']}" for entry in entries})
    except OSError, ValueError, LookupError, TypeError:
        return []
    patterns = ["chains/" + _UNRECORDED_CHAINS.format(stems="|".join(stems))]
    if PAGE_NAME in names:
        figures = _UNRECORDED_FIGURES.format(families="|".join(families))
        patterns += [
            PAGE_NAME,
            rf"tables/({_UNRECORDED_TABLES})\.csv",
            rf"figures/({figures})\.pdf",
        ]
    return [name for name in names if re.fullmatch("|".join(patterns), name)]


def _hash_file(path: Path) -> str:
    """Return the SHA-256 digest of a file, or "" for a directory."""
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""


def _move_files(names: Iterable[str], source_directory: Path, target_directory: Path) -> None:
    for name in names:
        (target_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (source_directory / name).move(target_directory / name)
