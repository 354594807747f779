"""The cache of measured statistics, in a study's `statistics/` directory."""

import json
import uuid
import zipfile
import zlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from massmap.simulation.forward_model import ForwardModel
from massmap.simulation.realisation import Realisation
from massmap.study.pipelines.measuring import Job, ProductValues
from massmap.study.pipelines.products import Product
from massmap.utils.errors import InputError
from massmap.utils.files import write_atomically
from massmap.utils.hashing import compute_digest

_FILE_FORMAT = 1
# Part of every map key. Increase it when the same settings measure different values.
CACHE_VERSION = 2


@dataclass(frozen=True, eq=False)
class StoredValues:
    """One statistic of one reconstruction, on the maps of one stored task.

    Attributes:
        product, about: The key of the settings that determine the values, and their JSON text.
        values: One row for each map.
        map: Each map's key, a digest of all that determines its shear.
        group, cone, tile, draw: Each map's group of realisations, seed, tile and noise draw.
        point: (maps, parameters), the values of the parameters.
        names: The names of the parameters. Files from before version 0.3 have none.
        shear_bias, redshift_shift: In those earlier files, any error injected into each map.
    """

    product: str
    about: str
    values: np.ndarray
    map: np.ndarray
    group: np.ndarray
    cone: np.ndarray
    tile: np.ndarray
    draw: np.ndarray
    point: np.ndarray
    names: list[str] | None = None
    shear_bias: np.ndarray | None = None
    redshift_shift: np.ndarray | None = None


_PER_MAP_FIELDS = [
    f.name for f in fields(StoredValues) if f.name not in ("product", "about", "values", "names")
]


def load_statistics(folder: str | Path) -> list[StoredValues]:
    """Load every value that any study, of any release, has stored in the directory `folder`."""
    files = _list_files(Path(folder))
    if not files:
        raise InputError(f"{folder} holds no statistics/; give the directory of a study")
    return [stored for path in files for stored in _read_file(path)]


def _list_files(directory: Path) -> list[Path]:
    """List the cache files of a study's directory."""
    return sorted(directory.glob("statistics/[0-9a-f]*.npz"))


def _compute_product_key(product: Product) -> str:
    """Return the name under which a product's values are stored."""
    return "p" + compute_digest(_serialise_product(product))


def _read_file(path: Path, product_keys: Container[str] | None = None) -> list[StoredValues]:
    """Read the products with these keys, or all. A corrupt file counts as empty."""
    try:
        with path.open("rb") as stream, np.load(stream) as file:
            file_format = int(file["format"])
            if file_format <= _FILE_FORMAT:
                return list(_read_products(file, product_keys))
    except zipfile.BadZipFile, zlib.error, ValueError, EOFError, KeyError:
        return []
    raise InputError(f"{path} has format {file_format}, from a later massmap; upgrade")


def _write_file(
    directory: Path, values: ProductValues, map_keys: dict[tuple[Realisation, int], str]
) -> Path:
    """Write one task's values, whose maps all have the same parameter names."""
    rows = {map_id: row for row, map_id in enumerate(map_keys)}
    first, _ = next(iter(map_keys))
    arrays: dict[str, Any] = {
        "format": _FILE_FORMAT,
        "map": list(map_keys.values()),
        "names": np.array(list(first.values), str),
        "point": [list(r.values.values()) for r, _ in rows],
        "group": [r.group for r, _ in rows],
        "cone": [r.seed for r, _ in rows],
        "tile": [r.tile for r, _ in rows],
        "draw": [draw for _, draw in rows],
    }
    for product in dict.fromkeys(product for _, _, product in values):
        name = _compute_product_key(product)
        measured = [map_id for map_id in rows if (*map_id, product) in values]
        arrays[name] = [values[realisation, draw, product] for realisation, draw in measured]
        arrays[f"{name}_rows"] = [rows[map_id] for map_id in measured]
        arrays[f"{name}_about"] = _serialise_product(product)
    path = directory / "statistics" / f"{uuid.uuid4().hex}.npz"
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as (temporary,):
        np.savez_compressed(temporary, **arrays)
    return path


def _serialise_product(product: Product) -> str:
    return json.dumps(product.describe(), sort_keys=True)


def _read_products(file: Any, product_keys: Container[str] | None) -> Iterator[StoredValues]:
    columns = {name: file[name] for name in _PER_MAP_FIELDS if name in file}
    names = file["names"].tolist() if "names" in file else None
    for key in (name.removesuffix("_about") for name in file if name.endswith("_about")):
        if product_keys is None or key in product_keys:
            rows = file[f"{key}_rows"]
            selected = {name: column[rows] for name, column in columns.items()}
            yield StoredValues(key, str(file[f"{key}_about"]), file[key], names=names, **selected)


class Store:
    """The cached values, indexed by the key of a map and the key of a product.

    Together the two keys determine the value. Files are only ever added.
    """

    def __init__(self, directory: Path, model: ForwardModel, products: Iterable[Product]):
        self._directory, self._model = directory, model
        self._product_keys = {product: _compute_product_key(product) for product in products}
        self._realisation_keys: dict[Realisation, str] = {}
        keys = self._product_keys.values()
        self._values: dict[str, dict[str, np.ndarray]] = {key: {} for key in keys}
        for path in _list_files(directory):
            self._read(path)

    def get_value(self, realisation: Realisation, draw: int, product: Product) -> np.ndarray:
        """Return a cached value; raise KeyError if it has not been measured."""
        return self._values[self._product_keys[product]][self._compute_map_key(realisation, draw)]

    def find_missing(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Yield the parts of these jobs that are not cached."""
        for job in jobs:
            draws = {}
            for draw, products in job.draws.items():
                key = self._compute_map_key(job.realisation, draw)
                missing = (p for p in products if key not in self._values[self._product_keys[p]])
                if missing_products := tuple(missing):
                    draws[draw] = missing_products
            if draws:
                yield replace(job, draws=draws)

    def add(self, values: ProductValues) -> None:
        """Write one task's values."""
        if values:
            keys = {(r, draw): self._compute_map_key(r, draw) for r, draw, _ in values}
            self._read(_write_file(self._directory, values, keys))

    def _compute_map_key(self, realisation: Realisation, draw: int) -> str:
        if realisation not in self._realisation_keys:
            identity = self._model.identity(realisation)
            self._realisation_keys[realisation] = compute_digest(CACHE_VERSION, identity)
        return f"{self._realisation_keys[realisation]}-{draw}"

    def _read(self, path: Path) -> None:
        for stored in _read_file(path, self._values):
            rows = zip(stored.map.tolist(), stored.values, strict=True)
            self._values[stored.product].update(rows)
