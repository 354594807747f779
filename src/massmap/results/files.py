"""Results on disk: a JSON file, with an .npz file beside it for their arrays.

A blind study's files are sealed: encoded so that no value is read by accident. That is not
encryption: the keystream is fixed, and `load_results` decodes it without a password.
"""

import hashlib
import io
import json
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from pydantic import TypeAdapter, ValidationError

from massmap.results.report_files import (
    MANIFEST_NAME,
    PAGE_NAME,
    archive_files,
    compress_report,
    find_report_files,
)
from massmap.results.study import FORMAT, Results
from massmap.results.upgrades import JsonObject, upgrade_results
from massmap.utils.errors import InputError
from massmap.utils.files import write_atomically
from massmap.utils.record import Record

_SEALED_KEY = "sealed"
_PUBLIC_KEYS = "format", "versions", "is_blind"
_RESULT_NAMES = "results.npz", "results.json"
_READ_ERRORS = ValueError, LookupError, TypeError, EOFError, OSError, BadZipFile, zlib.error
_get_adapter = cache(TypeAdapter)


def load_results(folder: str | Path) -> Results:
    """Load the results that a study stored in `folder`, from any release of massmap."""
    json_path = Path(folder) / "results.json"
    if not json_path.is_file():
        raise InputError(f"{folder} has no results.json; give the directory of a finished study")

    def upgrade(stored: JsonObject) -> JsonObject:
        if stored["format"] > FORMAT:
            raise InputError(f"{folder} has results of format {stored['format']}; upgrade massmap")
        return upgrade_results(stored)

    return load_record(json_path, Results, upgrade)


def load_record[R: Record](
    json_path: Path, record_type: type[R], prepare: Callable[[JsonObject], JsonObject] = dict
) -> R:
    """Load a record that `save_record` wrote, and validate it against `record_type`."""
    try:
        stored = json.loads(json_path.read_text("utf-8"))
        with json_path.with_suffix(".npz").open("rb") as file, np.load(file) as arrays:
            if _SEALED_KEY in stored:
                stored, arrays = _unseal(stored, arrays)
            return _get_adapter(record_type).validate_python(
                prepare(_insert_arrays(stored, arrays))
            )
    except InputError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        state = "missing" if problem["type"] == "missing" else "not valid"
        cause = f" ({'.'.join(map(str, problem['loc']))} is {state})"
    except _READ_ERRORS:
        cause = ""
    raise InputError(f"the results in {json_path.parent} are damaged{cause}; run the study again")


def save_record(
    record: Record,
    json_path: Path,
    is_sealed: bool = False,
    before_replace: Callable[[Path], None] | None = None,
) -> None:
    """Write a record to `json_path`, and its arrays to an .npz file beside it.

    With `is_sealed`, neither file shows the values. `before_replace` is called with the path of
    the new JSON file, just before that replaces `json_path`.
    """
    arrays: dict[str, Any] = {}
    stored = _extract_arrays(record, "", arrays)
    if is_sealed:
        stored, arrays = _seal(stored, arrays)
    _write_files(stored, arrays, json_path, before_replace)


def save_results(results: Results, directory: Path) -> None:
    """Write the results. Earlier ones that differ move to `earlier/`, with their report."""
    json_path = directory / "results.json"

    def archive_previous_results(new_path: Path) -> None:
        if not json_path.exists() or (previous := json_path.read_bytes()) == new_path.read_bytes():
            return
        names = [name for name in (MANIFEST_NAME, *_RESULT_NAMES) if (directory / name).exists()]
        label = hashlib.sha256(previous).hexdigest()[:12]
        archive_files(directory, [*find_report_files(directory), *names], label)

    save_record(results, json_path, results.is_blind, archive_previous_results)
    if results.is_blind:
        _seal_earlier_outputs(directory)


def require_no_foreign_outputs(directory: Path) -> None:
    """Raise InputError if `directory` has results or a report page that no study wrote."""
    json_path = directory / "results.json"
    if json_path.is_file() and b'"massmap"' in json_path.read_bytes():
        return
    for name in (PAGE_NAME, *_RESULT_NAMES):
        if (directory / name).exists():
            raise InputError(f"{directory / name} is not from a study; choose another directory")


def _write_files(
    stored: JsonObject,
    arrays: dict[str, Any],
    json_path: Path,
    before_replace: Callable[[Path], None] | None = None,
) -> None:
    with write_atomically(json_path.with_suffix(".npz"), json_path) as (npz_file, json_file):
        json_file.write_text(json.dumps(stored, indent=1), "utf-8")
        np.savez(npz_file, **arrays)
        if before_replace:
            before_replace(json_file)


def _seal_earlier_outputs(directory: Path) -> None:
    """Hide the observed values that earlier runs left readable in `directory`, without loss."""
    for json_path in (
        *directory.glob("earlier/*/results.json"),
        *directory.glob("analyses/*.json"),
    ):
        with suppress(*_READ_ERRORS):  # a damaged or foreign file is left unchanged
            stored = json.loads(json_path.read_bytes())
            is_readable = _SEALED_KEY not in stored and any(
                entry["observed"] for entry in stored.get("constraints", [stored])
            )
            if is_readable or any(json_path.parent.glob("chains/*_observed.txt")):
                compress_report(json_path.parent, find_report_files(json_path.parent))
            if is_readable:
                with json_path.with_suffix(".npz").open("rb") as file, np.load(file) as arrays:
                    _write_files(*_seal(stored, arrays), json_path)


def _extract_arrays(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON data, with each array moved to `arrays` and replaced by its name."""
    if isinstance(value, np.ndarray):
        name = f"{len(arrays)}_{key if key.isidentifier() else 'values'}"
        arrays[name] = value
        return {"$array": name}
    if is_dataclass(value) and not isinstance(value, Record):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {name: _extract_arrays(item, name, arrays) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_extract_arrays(item, key, arrays) for item in value]
    return value


def _insert_arrays(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `_extract_arrays`."""
    if isinstance(value, dict):
        if isinstance(value.get("$array"), str):
            return arrays[value["$array"]]
        return {key: _insert_arrays(item, arrays) for key, item in value.items()}
    if isinstance(value, list):
        return [_insert_arrays(item, arrays) for item in value]
    return value


def _seal(
    stored: JsonObject, arrays: Mapping[str, np.ndarray]
) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Return a JSON header with no measured value, and uint8 arrays that encode the record."""
    text = json.dumps(stored).encode()
    header = {key: stored[key] for key in _PUBLIC_KEYS if key in stored}
    header[_SEALED_KEY] = hashlib.sha256(text).hexdigest()
    encoded = {_SEALED_KEY: _xor_keystream(text)}
    for name, array in arrays.items():
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        encoded[name] = _xor_keystream(buffer.getvalue())
    return header, encoded


def _unseal(
    header: JsonObject, encoded: Mapping[str, np.ndarray]
) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """Invert `_seal`. Raise ValueError if `header` and `encoded` come from different records."""
    text = _xor_keystream(encoded[_SEALED_KEY].tobytes()).tobytes()
    if hashlib.sha256(text).hexdigest() != header[_SEALED_KEY]:
        raise ValueError("the header's digest does not match the sealed record")
    arrays = {
        name: np.load(io.BytesIO(_xor_keystream(encoded[name].tobytes()).tobytes()))
        for name in encoded
        if name != _SEALED_KEY
    }
    return json.loads(text), arrays


def _xor_keystream(data: bytes) -> np.ndarray:
    keystream = hashlib.shake_128(b"massmap").digest(len(data))
    return np.frombuffer(data, np.uint8) ^ np.frombuffer(keystream, np.uint8)
