"""The base class of typed, read-only results."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, ClassVar


class Record(Mapping[str, Any]):
    """A frozen dataclass with a read-only mapping view: `record["fom"]` reads `record.fom`.

    An optional field that has no value is None as an attribute, and absent as a key.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __pydantic_config__: ClassVar[dict[str, Any]] = {"arbitrary_types_allowed": True}

    def __init_subclass__(cls) -> None:
        # `dataclass` generates a __repr__ unless the subclass itself has one.
        cls.__repr__ = Record.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        names = [field.name for field in fields(self)]
        visible = vars(self).get("_repr_fields", names)
        items = [f"{name}={getattr(self, name)!r}" for name in visible]
        if len(visible) < len(names):
            items.append("<other fields hidden>")
        return f"{type(self).__qualname__}({', '.join(items)})"

    def __iter__(self) -> Iterator[str]:
        for field in fields(self):
            if field.default is not None or getattr(self, field.name) is not None:
                yield field.name

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self, name)


def restrict_repr(record: Record, *field_names: str) -> None:
    """Make `repr(record)` show the values of `field_names` only. Attribute access is unchanged."""
    vars(record)["_repr_fields"] = field_names
