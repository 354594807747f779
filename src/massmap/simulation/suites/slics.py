"""The DES Y1 mocks of cosmo-SLICS and SLICS (Harnois-Deraps et al. 2021), by their real names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from massmap.catalogue.tiling import MAX_GRID_PIXELS
from massmap.core.filters import smooth_gaussian
from massmap.core.footprint import Footprint
from massmap.core.fourier import find_fast_size
from massmap.core.lensing import compute_shear
from massmap.core.maps import SourceBins, merge_masks
from massmap.core.spectrum import Spectrum
from massmap.io.node_tables import require_files
from massmap.io.tables import open_tables, wrap_read_errors
from massmap.io.tables.table import ColumnRequest
from massmap.simulation.design import COSMO_SLICS
from massmap.simulation.realisation import Realisation, Sky
from massmap.simulation.suites.context import SuiteContext, SuiteSection
from massmap.simulation.suites.suite import PILOT_MAP_COUNT, Suite, measure_spectrum
from massmap.simulation.survey import GaussianTiles, Tiles, build_count_footprint
from massmap.simulation.systematics.systematic import Systematic
from massmap.utils.errors import InputError
from massmap.utils.files import ensure_npz
from massmap.utils.hashing import compute_digest, read_file_stamp
from massmap.utils.sections import AbsolutePath

_TILE_COUNT = 19
_TRAINING_CONES = [(seed, line) for line in range(1, 6) for seed in "af"]
_COVARIANCE_CONES = [line for line in range(74, 200) if line not in (135, 140)]
# Part of each binned tile's cache key. Increment it when the same files give other binned values.
BINNING_VERSION = 1
_NODE_NAMES = {tuple(node): f"{i:02}" for i, node in enumerate(COSMO_SLICS.nodes.tolist())}
_NODE_NAMES[tuple(COSMO_SLICS.fiducial.tolist())] = "fid"
_COLUMN_COUNT = 10
_RA, _DEC, _WEIGHT, _GAMMA_1, _GAMMA_2, _KAPPA = 0, 1, 4, 6, 7, 8


class SlicsSection(SuiteSection):
    """[slics]: the directories of the paper's mocks."""

    training: AbsolutePath
    covariance: AbsolutePath

    def build_suite(self, context: SuiteContext) -> tuple[SlicsSuite, Tiles]:
        if context.observation:
            raise InputError(
                "the SLICS mocks exist only at DES Y1's galaxies, so another catalogue cannot set "
                "their masks; use the observation with [maps] or the built-in light cones"
            )
        context.limit_counts("survey", tiles=_TILE_COUNT)
        context.limit_counts(
            "simulations", training=len(_TRAINING_CONES), covariance=len(_COVARIANCE_CONES)
        )
        suite = SlicsSuite(
            self.training,
            self.covariance,
            context.survey.tiles,
            context.survey.pixel_arcmin,
            context.cache_directory,
            context.is_tomographic,
        )
        return suite, SlicsTiles(suite)


@dataclass(frozen=True, eq=False)
class SlicsSuite(Suite):
    """A `Suite` of catalogues, whose four redshift bins are merged unless `is_tomographic`.

    It uses the first `tile_count` tiles. Each tile of each cone is parsed once, and kept binned in
    `cache_directory`.
    """

    training: Path
    covariance: Path
    tile_count: int
    pixel_arcmin: float
    cache_directory: Path
    is_tomographic: bool = False
    _spectra: dict[SourceBins, Spectrum] = field(default_factory=dict, init=False)
    _counts_paths: dict[int, Path] = field(default_factory=dict, init=False)

    description = "the cosmo-SLICS and SLICS catalogues"
    design = COSMO_SLICS
    has_fiducial_node = True

    def list_files(self, realisation: Realisation) -> list[Path]:
        """Return the catalogue of each source bin."""
        if realisation.group == "covariance":
            run, line, directory = "SLICS", _COVARIANCE_CONES[realisation.seed], self.covariance
        else:
            node = tuple(realisation.values[name] for name in self.design.names)
            if node not in _NODE_NAMES or realisation.seed >= len(_TRAINING_CONES):
                raise InputError(f"cosmo-SLICS has no cone {realisation.seed} at {node}")
            seed, line = _TRAINING_CONES[realisation.seed]
            run = f"{_NODE_NAMES[node]}_{seed}"
            directory = self.training / run
        suffix = f"LOS{line}_R{realisation.tile + 1}.dat"
        return [
            directory / f"LOS{line}" / f"DES_MocksCat_{run}_4_Bin{b}_{suffix}" for b in range(1, 5)
        ]

    def prepare(self, realisations: Iterable[Realisation], survey: Tiles) -> None:
        require_files(path for realisation in realisations for path in self.list_files(realisation))
        for tile in range(self.tile_count):  # every worker needs these
            self.get_counts_path(tile)
        for realisation in self._pilots:
            self._ensure_binned(realisation)

    def sky(
        self,
        realisation: Realisation,
        survey: Tiles,
        systematics: Sequence[Systematic],
        rng: np.random.Generator,
    ) -> Sky:
        return self._read(realisation)

    def sky_label(self, realisation: Realisation) -> tuple[int, ...]:
        """Return the seed, which all tiles of a light cone share at every node."""
        return (realisation.seed,)

    def spectrum(self, bins: SourceBins, survey: Tiles) -> Spectrum:
        if bins not in self._spectra:
            stacks = [self._read(realisation).kappa for realisation in self._pilots]
            footprints = survey.footprints(0)
            mask = merge_masks(footprints)
            self._spectra[bins] = measure_spectrum(stacks, mask, footprints, bins)
        return self._spectra[bins]

    def identity(self, realisation: Realisation) -> str:
        return compute_digest(self._compute_key(realisation), self._pilot_keys)

    def get_cached_bytes(self) -> int:
        return self.get_counts_path(0).stat().st_size

    def get_counts_path(self, tile: int) -> Path:
        """Return the binned file that has the galaxy counts of a tile."""
        if tile not in self._counts_paths:
            require_files(self.list_files(self._get_reference(tile)))
            self._counts_paths[tile] = self._ensure_binned(self._get_reference(tile))
        return self._counts_paths[tile]

    @cached_property
    def _pilots(self) -> list[Realisation]:
        return [self._get_reference(0, seed) for seed in range(PILOT_MAP_COUNT)]

    @cached_property
    def _pilot_keys(self) -> list[str]:
        return [self._compute_key(realisation) for realisation in self._pilots]

    def _get_reference(self, tile: int, seed: int = 0) -> Realisation:
        """Return a tile of a fiducial cone. Seed 0 defines the grid and noise of all cones."""
        return Realisation("training", tuple(self.design.fiducial_values.items()), seed, tile)

    def _compute_key(self, realisation: Realisation) -> str:
        files = self.list_files(realisation)
        files += self.list_files(self._get_reference(realisation.tile))
        stamps = [read_file_stamp(path) for path in files]
        return compute_digest(self.pixel_arcmin, stamps, self.is_tomographic, BINNING_VERSION)

    def _read(self, realisation: Realisation) -> Sky:
        with np.load(self._ensure_binned(realisation)) as binned:
            return Sky(*(np.array(binned[name], ndmin=3) for name in ("kappa", "gamma")))

    def _ensure_binned(self, realisation: Realisation) -> Path:
        path = self.cache_directory / f"{self._compute_key(realisation)}.npz"
        return ensure_npz(path, lambda: self._bin(realisation))

    def _bin(self, realisation: Realisation) -> dict[str, np.ndarray]:
        files, reference = self.list_files(realisation), self._get_reference(realisation.tile)
        if files == self.list_files(reference):
            return _bin_tile(files, self.pixel_arcmin, self.is_tomographic)
        with np.load(self._ensure_binned(reference)) as grid:
            return _bin_tile(files, self.pixel_arcmin, self.is_tomographic, grid)


@dataclass(frozen=True)
class SlicsTiles(GaussianTiles):
    """The `Tiles` of DES Y1, whose galaxies are those of the suite's first fiducial cone."""

    suite: SlicsSuite

    @property
    def count(self) -> int:
        return self.suite.tile_count

    @property
    def pixel_arcmin(self) -> float:
        return self.suite.pixel_arcmin

    @property
    def largest_shape(self) -> tuple[int, int]:
        ny, nx = np.max([self.footprints(tile)[0].shape for tile in range(self.count)], axis=0)
        return int(ny), int(nx)

    def footprints(self, tile: int) -> list[Footprint]:
        return _read_footprints(self.suite.get_counts_path(tile), self.pixel_arcmin)

    def identity(self, tile: int) -> str:
        return "the suite's own"


@lru_cache(maxsize=2)
def _read_footprints(binned: Path, pixel_arcmin: float) -> list[Footprint]:
    with np.load(binned) as arrays:
        return [build_count_footprint(n, pixel_arcmin) for n in np.array(arrays["counts"], ndmin=3)]


def _bin_tile(
    files: Sequence[Path],
    pixel_arcmin: float,
    is_tomographic: bool,
    reference: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Return the mean `gamma` and `kappa` of these source bins, stacked if `is_tomographic`.

    Positions are local to a tile, so they are taken as flat. Without a `reference` to take the grid
    from, the result can serve as one, and also has the effective `counts` of galaxies.
    """
    parts = [_read_catalogue(path) for path in files]
    ra, dec, weight, gamma_1, gamma_2, kappa = np.hstack(parts)
    row_counts = np.array([part.shape[1] for part in parts])
    # y to the north and x to the west, the frame of these shears.
    cells = np.floor(np.array([dec, ra]) * 60 / pixel_arcmin).astype(int) * [[1], [-1]]
    if reference is None:
        corner = cells.min(axis=1)
        shape = tuple(find_fast_size(n + 1) for n in np.ptp(cells, axis=1))
        if np.prod(shape) > MAX_GRID_PIXELS:
            raise InputError(f"{files[0]} needs {shape} pixels, above the limit; use larger ones")
    else:
        corner, shape = reference["corner"], reference["kappa"].shape[-2:]
        _require_complete(files, row_counts, reference["rows"])
    pixel = np.ravel_multi_index(tuple(cells - corner[:, None]), shape, mode="clip")
    if is_tomographic:
        pixel += np.arange(len(files)).repeat(row_counts) * np.prod(shape)
        shape = len(files), *shape

    def sum_weighted(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(pixel, weight * values, np.prod(shape)).reshape(shape)

    weights = sum_weighted(1)
    gamma = (sum_weighted(gamma_1) + 1j * sum_weighted(gamma_2)) / weights.clip(1e-300)
    kappa = sum_weighted(kappa) / weights.clip(1e-300)
    _require_matching_signs(gamma, kappa, files[0])
    if is_tomographic:
        kappa = np.array(list(map(_fill_empty_pixels, kappa, weights > 0, strict=True)))
    binned = {"gamma": gamma.astype(np.complex64), "kappa": kappa.astype(np.float32)}
    if reference is None:
        counts = weights**2 / sum_weighted(weight).clip(1e-300)
        return binned | {"counts": counts, "corner": corner, "rows": row_counts}
    return binned


def _fill_empty_pixels(kappa: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Fill empty pixels, which are up to half in one source bin, with their neighbours' mean."""
    return np.where(mask, kappa, smooth_gaussian(kappa, 1) / smooth_gaussian(mask, 1).clip(1e-6))


def _require_complete(
    files: Sequence[Path], row_counts: np.ndarray, expected_counts: np.ndarray
) -> None:
    for path, actual, expected in zip(files, row_counts, expected_counts, strict=True):
        if abs(actual - expected) > 0.01 * expected:
            raise InputError(
                f"{path} has {actual:,} galaxies, but that tile has {expected:,} in the first "
                "fiducial cone; one of them is incomplete, so copy it again"
            )


def _read_catalogue(path: Path) -> np.ndarray:
    table = open_tables(path)[-1]
    if len(table.columns) != _COLUMN_COUNT:
        raise InputError(
            f"{path} has {len(table.columns)} columns; a SLICS mock has {_COLUMN_COUNT}"
        )
    with wrap_read_errors(path):
        used = _RA, _DEC, _WEIGHT, _GAMMA_1, _GAMMA_2, _KAPPA
        values = np.array(table.read([ColumnRequest(index) for index in used]))
    if not np.isfinite(values).all():
        raise InputError(f"{path} has missing values; copy it again")
    return values


def _require_matching_signs(gamma: np.ndarray, kappa: np.ndarray, path: Path) -> None:
    """Raise InputError unless each component correlates with the shear of the kappa column."""
    expected = np.array([compute_shear(k) for k in np.array(kappa, ndmin=3)])
    for name, agreement in (
        ("gamma1", gamma.real * expected.real),
        ("gamma2", gamma.imag * expected.imag),
    ):
        if agreement.sum() <= 0:
            raise InputError(
                f"{name} in {path} and its other bins does not match the kappa column; the shear "
                "must be in the west frame, so negate that column"
            )
