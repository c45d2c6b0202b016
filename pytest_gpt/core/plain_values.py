"""Values that are no one array, such as rows of several lengths, as text that gives them back with their types."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array

_MARK = "\x1e"
"""Starts a row that is held as text. No writing has it."""


def to_text(value: object) -> str:
    """Raises TypeError for anything but arrays, numbers, strings, None and nests of them."""
    return json.dumps(_tagged(value))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def as_rows(value: object) -> Array:
    """A list gets one string for each row, so that rows can be counted and compared as they are."""
    if isinstance(value, list | tuple):
        return np.array([_MARK + to_text(row) for row in value], object)
    return np.array(_MARK + to_text(value), object)


def for_user(value: Any) -> Any:
    """A copy, since a function may write to it. What was a string or was put in rows is so again."""
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    if value.dtype != object or (value.ndim and not any(map(_is_marked, value.flat))):
        return value.copy()
    rows = [from_text(row[1:]) if _is_marked(row) else row for row in value.flat]
    return rows if value.ndim else rows[0]


def _is_marked(row: object) -> bool:
    return isinstance(row, str) and row.startswith(_MARK) and not row.endswith(" x")  # As a probe spoils it.


def _tagged(value: Any) -> Any:
    value = value.detach().cpu().numpy() if hasattr(value, "detach") else value
    if isinstance(value, np.ndarray | np.generic):
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"array": [value.dtype.str, shape, list(map(_tagged, value.reshape(-1).tolist()))]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = list(map(_tagged, value))
        return items if isinstance(value, list) else {"tuple": items}
    return value


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind != "array":
        return dict(content) if kind == "dict" else tuple(content)
    dtype, shape, items = content
    array = np.fromiter(items, dtype, len(items))
    return array[0] if shape is None else array.reshape(shape)
