"""A record's keys are a read-only view of its attributes."""

import pickle
from dataclasses import FrozenInstanceError, dataclass, replace

import pytest

from massmap.utils.record import Record, restrict_repr


@dataclass(frozen=True, eq=False)
class Measurement(Record):
    mean: float
    baseline: str | None
    std: float | None = None


def test_keys_are_the_fields_without_unset_optional_ones():
    record = Measurement(0.8, None)
    assert dict(record) == record == {"mean": 0.8, "baseline": None}
    assert len(record) == 2
    assert replace(record, std=0.1)["std"] == 0.1
    for name in ("std", "keys", "__class__", 0):
        with pytest.raises(KeyError):
            record[name]


def test_neither_keys_nor_attributes_can_be_modified():
    record = Measurement(0.8, None)
    with pytest.raises(TypeError):
        record["mean"] = 0.7
    with pytest.raises(TypeError):
        del record["mean"]
    with pytest.raises(FrozenInstanceError):
        record.mean = 0.7
    assert not any(hasattr(record, name) for name in ("update", "pop", "clear", "setdefault"))


def test_hidden_fields_stay_hidden_in_views_and_in_another_process():
    record = Measurement(0.8, None, 0.1)
    restrict_repr(record, "std")
    clone = pickle.loads(pickle.dumps(record))
    assert clone["mean"] == 0.8
    assert repr(clone) == "Measurement(std=0.1, <other fields hidden>)"
    assert "0.8" not in repr((record.items(), record.values()))
