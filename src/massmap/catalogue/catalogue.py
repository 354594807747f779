"""A table of galaxy shapes, and the options for reading it."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal

from massmap.core.spherical_shear import TO_WEST, Frame
from massmap.io.paths import expand_wildcard, split_name
from massmap.utils.errors import InputError

MAX_SOURCE_BINS = 20


@dataclass(frozen=True)
class Signs:
    """The convention of the shears in a file. If none is given, the data are checked for it.

    Attributes:
        frame: "west" or "east", which is where the x axis of the shapes points; or "healpix",
            for the Q and U of that convention. The default is west, except for HEALPix maps.
        flip_e1, flip_e2: Negate that component.
    """

    frame: Frame | None = field(default=None, kw_only=True)
    flip_e1: bool = field(default=False, kw_only=True)
    flip_e2: bool = field(default=False, kw_only=True)

    default_frame: ClassVar[Frame] = "west"

    @property
    def signs_given(self) -> bool:
        """Whether the user stated a frame or flipped a component."""
        return self.frame is not None or self.flip_e1 or self.flip_e2

    def to_west(self, e1: Any, e2: Any) -> Any:
        """Convert a file's two components to e1 + i e2, with x to the west and y to the north."""
        frame = self.frame or self.default_frame
        if frame not in TO_WEST:
            raise InputError(f"frame must be west, east or healpix, got {self.frame!r}")
        sign1, sign2 = TO_WEST[frame]
        sign1 *= -1 if self.flip_e1 else 1
        sign2 *= -1 if self.flip_e2 else 1
        return sign1 * e1 + 1j * sign2 * e2


@dataclass(frozen=True)
class Catalogue(Signs):
    """A FITS, HDF5, Parquet or text table of galaxies. It also takes the options of `Signs`.

    Shear is (e / 2R - offset) / (1 + m) / response. A column given for m, the response or R is
    averaged over the selected galaxies, with their weights.

    Attributes:
        path: The file. A survey in several files is a list of them, or a wildcard.
        survey: A preset, which supplies what is not given here.
        table: The table to read if the file has several: a FITS extension's number, or a path
            within an HDF5 file.
        columns: The name of the column for each role: ra, dec, x, y, e1, e2, weight and z. Common
            names are the default. A weight of "none" weighs all galaxies equally.
        position_unit: The unit of the positions. By default it is the one that the file states,
            or else degrees for RA and Dec, and arcminutes for x and y.
        cuts: Tests that a row must all pass to be kept, each like "flags == 0".
        z_range: Keep low < z <= high.
        z_edges: Split the galaxies into source bins, each with low < z <= high, on the same grids.
        rows: An HDF5 dataset that lists the rows to keep, as NAME or FILE:NAME. Several are
            source bins.
        m: Multiplicative bias: a number, a column, or a number for each source bin.
        response: The shear response: a number, a number for each source bin, a column, or several
            columns to average. The DES presets add the selection response to R11 and R22.
        offset: Additive bias of e1 and e2, as the file has them: numbers or columns.
        subtract_mean: Remove the weighted mean shape.
        distortion_rms: Where the shapes are distortions, the intrinsic scatter of one component,
            for R = 1 - <rms^2>: a number or a column. By default it is the measured scatter,
            less the measurement noise that is fitted to the distribution of |e|.
        shapes: Whether e is an "ellipticity" or a "distortion". By default it is an ellipticity,
            and the data are checked for that.
        join: A second table, FILE or FILE:NAME, with more columns for the same rows. Where both
            tables have a column and its values differ, write main/NAME or joined/NAME.
        true_shear: The shapes are the shear itself, as in some simulations, and not the reduced
            shear that galaxies show. Columns named gamma1 and gamma2 always count as shear.
    """

    path: Path | tuple[Path, ...]
    survey: str | None = None
    table: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    position_unit: str | None = None
    cuts: tuple[str, ...] = ()
    z_range: tuple[float, float] | None = None
    rows: str | tuple[str, ...] | None = None
    m: float | str | tuple[float, ...] | None = None
    response: float | str | tuple[float, ...] | tuple[str, ...] | None = None
    offset: tuple[float | str, float | str] | None = None
    subtract_mean: bool | None = None
    distortion_rms: float | str | None = None
    z_edges: tuple[float, ...] | None = None
    true_shear: bool = field(default=False, kw_only=True)
    shapes: Literal["ellipticity", "distortion"] | None = None
    join: Path | None = None

    @property
    def files(self) -> list[Path]:
        """Every file of galaxies, with wildcards expanded."""
        patterns = self.path if isinstance(self.path, list | tuple) else [self.path]
        files = [file for path in patterns for file in expand_wildcard(Path(path))]
        if not files or len({file.resolve() for file in files}) < len(files):
            raise InputError("the catalogue names no file, or one twice; give each file once")
        if self.join and len(files) > 1:
            raise InputError("a second table has the rows of one file; give only that file")
        external_lists = [source for source in self.row_lists if split_name(source)[1]]
        if external_lists and len(files) > 1:
            raise InputError(
                f"{external_lists[0]} lists the rows of one file, but the catalogue has "
                f"{len(files)}; give only that file, or --rows NAME for a dataset in each file"
            )
        return files

    @property
    def other_files(self) -> list[Path]:
        """The files of the second table and of the lists of rows."""
        files = [path for path, name in map(split_name, self.row_lists) if name]
        return [*files, split_name(self.join)[0]] if self.join else files

    def located(self, locate: Callable[[Path], Path]) -> Catalogue:
        """Return a copy in which `locate` has been applied to every file's path."""
        paths = self.path
        lists = [str(locate(Path(s))) if split_name(s)[1] else s for s in self.row_lists]
        return replace(
            self,
            path=tuple(map(locate, paths)) if isinstance(paths, list | tuple) else locate(paths),
            join=locate(self.join) if self.join else self.join,
            rows=lists[0] if len(lists) == 1 else tuple(lists) or None,
        )

    @property
    def row_lists(self) -> tuple[str, ...]:
        """The datasets that list the rows to keep."""
        return (self.rows,) if isinstance(self.rows, str) else tuple(self.rows or ())

    @property
    def shapes_in_doubt(self) -> bool:
        """Whether no option states how the shapes respond to shear."""
        options = self.shapes, self.response, self.distortion_rms, self.survey
        return all(option is None for option in options)

    def source_bins(self) -> list[Catalogue]:
        """Return one catalogue for each source bin.

        The bins are those of `z_edges`, or one for each of several `rows`. Without either, all the
        galaxies make one bin.
        """
        edges = self.z_edges or ()
        ranges: list[Any] = list(pairwise(edges)) or [self.z_range]
        if edges and (self.z_range or len(edges) < 2 or not all(a < b for a, b in ranges)):
            raise InputError(f"the z edges are {edges}; give two or more, rising, and no z range")
        lists: list[Any] = [self.rows] * len(ranges)
        if len(self.row_lists) > 1:
            if edges:
                raise InputError("z edges and several lists of rows both make bins; give only one")
            lists = list(self.row_lists)
            ranges = ranges * len(self.row_lists)
        if len(ranges) > MAX_SOURCE_BINS:
            raise InputError(f"there are {len(ranges)} source bins; give at most {MAX_SOURCE_BINS}")
        biases = _split_by_bin("m", self.m, len(ranges))
        responses = _split_by_bin("response", self.response, len(ranges))
        return [
            replace(self, z_edges=None, z_range=z, rows=rows, m=m, response=response)
            for z, rows, m, response in zip(ranges, lists, biases, responses, strict=True)
        ]

    @staticmethod
    def together(bins: list[Catalogue]) -> Catalogue:
        """Select the galaxies of all these source bins, with the first one's calibration."""
        edges = [z for source in bins for z in source.z_range or ()]
        lists = tuple(dict.fromkeys(name for source in bins for name in source.row_lists))
        z_range = (edges[0], edges[-1]) if edges else None
        return replace(bins[0], z_range=z_range, rows=lists or None)

    def with_preset(self) -> Catalogue:
        """Return a copy with the survey's defaults filled in and its cuts added."""
        preset = self._preset
        defaults = {key: preset[key] for key in preset.keys() & vars(self).keys()}
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        if self._lacks_survey_rows:
            del unset["rows"]
        columns = preset.get("columns", {}) | self.columns
        return replace(self, columns=columns, cuts=(*preset.get("cuts", ()), *self.cuts), **unset)

    @property
    def survey_tables(self) -> list[str]:
        """The names of the catalogue's table in the survey's files."""
        return self._preset.get("tables", [])

    @property
    def cuts_where_present(self) -> list[str]:
        """The survey's cuts on columns that some of its releases lack."""
        key = "cuts_without_rows" if self._lacks_survey_rows else "cuts_where_present"
        return self._preset.get(key, [])

    @property
    def published_selection_responses(self) -> list[float] | None:
        """The survey's value for each source bin, or None if `response` is already the total."""
        response = self.response
        is_default = response is None or (
            isinstance(response, list | tuple) and list(response) == self._preset.get("response")
        )
        return self._preset.get("selection_responses") if is_default else None

    @property
    def left_to_user(self) -> str | None:
        """The corrections that the survey's preset does not make."""
        return self._preset.get("leaves_without_rows" if self._lacks_survey_rows else "leaves")

    @property
    def _lacks_survey_rows(self) -> bool:
        """Whether the survey selects by a row list that is neither given nor in the files."""
        if self.rows is not None or "rows" not in self._preset:
            return False
        from massmap.io.row_lists import has_row_list  # h5py is slow to import

        return not any(has_row_list(path, self._preset["rows"]) for path in self.files)

    @property
    def _preset(self) -> dict[str, Any]:
        if self.survey is None:
            return {}
        presets = tomllib.loads((resources.files(__package__) / "presets.toml").read_text())
        if self.survey not in presets:
            raise InputError(f"unknown survey {self.survey!r}; choose from {', '.join(presets)}")
        return presets[self.survey]


def _split_by_bin(name: str, value: Any, bin_count: int) -> list[Any]:
    """Return the value of an option for each source bin. Only a sequence of numbers is split."""
    if not isinstance(value, list | tuple) or (value and all(isinstance(v, str) for v in value)):
        return [value] * bin_count
    if len(value) != bin_count:
        raise InputError(
            f"{name} is {value}; give one value, or one for each of the source bins ({bin_count})"
        )
    return list(value)
