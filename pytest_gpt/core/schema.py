"""Dataclasses to plain JSON data and back, with every field checked against its annotation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from pytest_gpt.core.routes import Route

T = TypeVar("T")

UNLESS_EMPTY = {"optional": True}
"""The metadata of a field that is stored only where it is set, so that a file that does not use it stays as it was."""

_hints = functools.cache(get_type_hints)


def one_of_each(kinds: Sequence[type]) -> dict[str, Sequence[type]]:
    """The metadata of a list with one dataclass of each kind. Their fields are stored as their owner's own."""
    return {"kinds": kinds}


def _stored_fields(kind: Any) -> list[dataclasses.Field[Any]]:
    """A field that takes no part in comparisons is not stored either."""
    return [field for field in dataclasses.fields(kind) if field.compare]


def to_plain(value: Any) -> Any:
    """Strict JSON has no infinity, so a number that is not finite becomes null."""
    if dataclasses.is_dataclass(value):
        return _fields_to_plain(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Route):
        return str(value)
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def _fields_to_plain(owner: Any) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for field in _stored_fields(owner):
        value = getattr(owner, field.name)
        if "kinds" in field.metadata:
            for item in value:
                plain |= _fields_to_plain(item)
        elif value or not field.metadata.get("optional"):
            plain[field.name] = to_plain(value)
    return plain


def from_plain(kind: type[T], data: object) -> T:
    """Raise ValueError, naming the field, if `data` does not fit. Unknown fields are ignored."""
    return cast(T, _read(kind, data, ""))


def unknown_keys(data: Any, known: Any, where: str) -> Iterator[str]:
    """The places that `data` has and `known` lacks, where `known` is what was read from it, as plain data."""
    if isinstance(data, dict) and isinstance(known, dict):
        for key, item in data.items():
            if key in known:
                yield from unknown_keys(item, known[key], f"{where}.{key}")
            else:
                yield f"{where}.{key}"
    elif isinstance(data, list) and isinstance(known, list):
        for index, (item, known_item) in enumerate(zip(data, known, strict=False)):
            yield from unknown_keys(item, known_item, f"{where}[{index}]")


def _read(kind: Any, data: object, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        (inner,) = (argument for argument in arguments if argument is not NoneType)
        return None if data is None else _read(inner, data, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        return _read_fields(kind, data, where)
    if origin is list and isinstance(data, list):
        return [_read(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(data)]
    if origin is dict and isinstance(data, dict):
        return {key: _read(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    if isinstance(kind, type) and issubclass(kind, Enum) and data in [member.value for member in kind]:
        return kind(data)
    if kind is Route and isinstance(data, str):
        return Route.parse(data)
    if kind is float and type(data) in (int, float) and abs(cast(float, data)) < 1e308:
        return float(cast(float, data))
    if kind in (str, int, bool) and type(data) is kind:
        return data
    raise ValueError(f'"{where or "the top level"}" cannot be {repr(data)[:60]}')


def _read_fields(kind: Any, data: dict[str, object], where: str) -> Any:
    values = {}
    for field in _stored_fields(kind):
        place = f"{where}.{field.name}".lstrip(".")
        if "kinds" in field.metadata:
            values[field.name] = [_read_fields(inner, data, where) for inner in field.metadata["kinds"]]
        elif field.name in data:
            values[field.name] = _read(_hints(kind)[field.name], data[field.name], place)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            raise ValueError(f'"{place}" is missing')
    return kind(**values)
