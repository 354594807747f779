"""A user's table of nodes, with full-sky convergence maps."""

from typing import Literal

import numpy as np
from pydantic import Field

from massmap.io.arrays import ArrayFile
from massmap.io.healpix import HealpixFile
from massmap.io.node_tables import read_nodes, require_distinct_files, require_files
from massmap.io.paths import expand_wildcard, split_name
from massmap.io.small_tables import read_columns
from massmap.simulation.suites.context import FileColumns, SuiteContext
from massmap.simulation.suites.full_sky import (
    ALIGNMENT,
    LENSING,
    FullSkySection,
    FullSkySuite,
    MapSky,
    get_stamp,
)
from massmap.simulation.suites.seeds import (
    FINGERPRINT_NSIDE,
    Point,
    SeedSharing,
    compute_healpix_fingerprint,
    detect_seed_pattern,
)
from massmap.simulation.survey import Tiles
from massmap.utils.errors import InputError
from massmap.utils.sections import AbsolutePath, ParameterNames


class HealpixTableSection(FullSkySection):
    """[healpix]: a table of nodes, and their HEALPix convergence maps."""

    table: AbsolutePath
    parameters: ParameterNames
    fiducial: list[float] | None = None
    labels: list[str] = Field(default=[])
    file_columns: FileColumns = Field(default=["file"])
    alignment_columns: list[str] = Field(default=[])
    ordering: Literal["ring", "nested"] | None = None
    skies: SeedSharing | None = None

    def build_suite(self, context: SuiteContext) -> tuple[FullSkySuite, Tiles]:
        skies, bin_count = self._list_skies(), len(self.file_columns)
        point = self.fiducial or np.mean(list(skies), axis=0).round(6).tolist()
        if len(point) != len(self.parameters):
            raise InputError(f"healpix.fiducial is {point}; give a value for each parameter")
        survey = self.build_survey(context, skies, bin_count)
        sources = context.build_sources(bin_count) if context.is_set("sources") else None
        require_files(path for node in skies.values() for sky in node for path in sky.files)
        has_several = min(map(len, skies.values())) > 1
        is_shared = self.skies == "shared" or (self.skies is None and has_several)
        seeds = detect_seed_pattern(
            skies, _read_fingerprint, get_stamp, context.cache_directory, assume_shared=is_shared
        )
        fiducial = dict(zip(self.parameters, point, strict=True))
        kinds = (ALIGNMENT,) if sources and self.alignment_columns else ()
        return self.assemble_suite(
            context, survey, "a table of HEALPix maps", fiducial, skies, kinds, sources, seeds
        ), survey

    def _list_skies(self) -> dict[Point, list[MapSky]]:
        """Return the skies of each node. Rows with equal parameters are one node."""
        columns = {LENSING: self.file_columns, ALIGNMENT: self.alignment_columns}
        columns = {kind: names for kind, names in columns.items() if names}
        if len({len(names) for names in columns.values()}) > 1:
            raise InputError(
                "give one of healpix.alignment_columns for each of healpix.file_columns"
            )
        names = [*self.file_columns, *self.alignment_columns]
        cells = read_columns(self.table, [], names)
        label_names = [name for name in self.labels if name not in self.parameters]
        skies: dict[Point, list[MapSky]] = {}
        for index, row in enumerate(read_nodes(self.table, [*self.parameters, *label_names])):
            files = {name: self._find_files(cells[name][index]) for name in names}
            if len(set(map(len, files.values()))) > 1:
                raise InputError(
                    f"the columns of a row of {self.table} must name equally many maps"
                )
            node = tuple(row[: len(self.parameters)].tolist())
            labels = dict(zip(label_names, row[len(node) :].tolist(), strict=True))
            for k in range(len(files[names[0]])):
                maps = {kind: [files[name][k] for name in bins] for kind, bins in columns.items()}
                skies.setdefault(node, []).append(MapSky(maps, labels, checks_ordering=True))
        lensing = (file for own in skies.values() for sky in own for file in sky.maps[LENSING])
        require_distinct_files(self.table, (ArrayFile(f.path.resolve(), f.name) for f in lensing))
        return skies

    def _find_files(self, cell: str) -> list[HealpixFile]:
        pattern, name = split_name(cell, self.table.parent)
        paths = expand_wildcard(pattern, self.table.parent)
        return [HealpixFile(path, name, self.ordering) for path in paths]


def _read_fingerprint(sky: MapSky) -> np.ndarray:
    """Read the first source bin and return the fingerprint of its random seed."""
    file = sky.maps[LENSING][0]
    return compute_healpix_fingerprint(file.read(min(file.read_nside(), FINGERPRINT_NSIDE)))
