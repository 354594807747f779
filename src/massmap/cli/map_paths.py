"""The paths of the files that ``massmap map`` writes."""

import errno
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from massmap.io.paths import split_name
from massmap.utils.errors import InputError

_FITS_EXTENSIONS = ".fits.gz", ".fits", ".fit", ".fts"


@dataclass(frozen=True)
class OutputPaths:
    """The paths of the maps, the pictures and the tables. All indices count from 0."""

    output: Path
    picture_format: str = "png"
    profile_count: int = 0
    bin_count: int = 1
    tile_count: int = 1

    def __post_init__(self) -> None:
        if not self.output.name.lower().endswith(_FITS_EXTENSIONS):
            raise InputError(f"the output {self.output} must end in .fits")
        if not self.output.parent.is_dir():
            raise InputError(f"the directory {self.output.parent} does not exist; create it first")

    def get_map_path(self, source_bin: int, tile: int) -> Path:
        """Return the FITS file of one tile."""
        return self._build_path(self._format_indices(source_bin, tile) + self._fits_extension)

    def get_picture_path(self, source_bin: int, tile: int | None = None) -> Path:
        """Return the picture of one tile, or by default that of the full field."""
        return self._build_path(self._format_indices(source_bin, tile) + f".{self.picture_format}")

    @property
    def peak_path(self) -> Path:
        """The one list of the peaks of every tile and source bin."""
        return self._build_path("_peaks.csv")

    @property
    def profile_paths(self) -> list[Path]:
        """The table of each requested shear profile."""
        labels = [""] if self.profile_count == 1 else range(1, self.profile_count + 1)
        return [self._build_path(f"_profile{label}.csv") for label in labels]

    @property
    def paths(self) -> list[Path]:
        """Every file that the command will write, each listed once."""
        paths: list[Path] = []
        for source_bin, tile in product(range(self.bin_count), range(self.tile_count)):
            paths += [self.get_map_path(source_bin, tile), self.get_picture_path(source_bin, tile)]
        paths += [self.get_picture_path(source_bin) for source_bin in range(self.bin_count)]
        return list(dict.fromkeys([*paths, *self.profile_paths, self.peak_path]))

    def require_writable(self, inputs: list[Path], overwrite: bool) -> None:
        """Raise InputError if an output is one of `inputs`, or exists without `overwrite`."""
        files = [file for file, _ in map(split_name, inputs) if file.exists()]
        for path in filter(_path_exists, self.paths):
            if any(map(path.samefile, files)):
                raise InputError(f"{path} is an input; choose another name for the output")
            if not overwrite:
                raise InputError(f"{path} exists; choose another name, or pass --overwrite")

    def find_stale_files(self) -> list[Path]:
        """List the files that a run with this output name could write, but this run does not."""
        extensions = "|".join(map(re.escape, (*_FITS_EXTENSIONS, ".png", ".pdf")))
        suffix = rf"(_bin\d+)?(_\d{{3,}})?(?i:{extensions})|_profile\d*\.csv"
        pattern = re.compile(f"{re.escape(self._stem)}({suffix})")
        existing = {path for path in self.output.parent.glob("*") if pattern.fullmatch(path.name)}
        return sorted(existing - set(self.paths))

    @property
    def _fits_extension(self) -> str:
        name = self.output.name
        return next(name[-len(end) :] for end in _FITS_EXTENSIONS if name.lower().endswith(end))

    @property
    def _stem(self) -> str:
        return self.output.name.removesuffix(self._fits_extension)

    def _build_path(self, suffix: str) -> Path:
        return self.output.parent / (self._stem + suffix)

    def _format_indices(self, source_bin: int, tile: int | None) -> str:
        bin_suffix = f"_bin{source_bin + 1}" if self.bin_count > 1 else ""
        tile_suffix = f"_{tile + 1:03}" if self.tile_count > 1 and tile is not None else ""
        return bin_suffix + tile_suffix


def _path_exists(path: Path) -> bool:
    try:
        path.stat()
    except FileNotFoundError:
        return False
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(
                f"the name {path.name} is too long for this file system; shorten the output's name"
            ) from None
        raise
    return True
