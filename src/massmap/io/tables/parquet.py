"""Parquet tables."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pyarrow import parquet

from massmap.io.tables import table
from massmap.io.tables.table import ColumnRequest, FileTable, convert_column, parse_yaml_units


def list_tables(path: Path) -> list[FileTable]:
    """Return the file's one table."""
    schema = parquet.read_schema(path)
    units = {}
    for index, field in enumerate(schema):
        metadata = field.metadata or {}
        if unit := metadata.get(b"unit", metadata.get(b"units")):
            units[index] = unit.decode()
    if header := (schema.metadata or {}).get(b"table_meta_yaml"):
        units |= parse_yaml_units(header.decode().splitlines(), schema.names)
    return [FileTable("1", schema.names, partial(_read_blocks, path, schema.names), units)]


def _read_blocks(
    path: Path, columns: list[str], requested: Sequence[ColumnRequest]
) -> Iterator[list[np.ndarray]]:
    named = [(columns[k], as_text) for k, as_text in requested]
    with parquet.ParquetFile(path, pre_buffer=False) as file:
        for batch in file.iter_batches(table.BLOCK_ROWS, columns=list(dict(named))):
            yield [convert_column(batch[n].to_numpy(zero_copy_only=False), n, t) for n, t in named]
