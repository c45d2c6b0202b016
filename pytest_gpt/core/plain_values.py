"""The values that go to and from a user's functions.

Those that are no single array, such as rows of several lengths, are held as text that gives them back with their types.
"""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array

_MARK = "\x1e"
"""Starts a string that encodes a row. It is a control character, which ordinary text does not have."""


def to_text(value: object) -> str:
    """Raises TypeError for anything but arrays, numbers, strings, None and nests of them."""
    return json.dumps(_tagged(value))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def as_rows(value: object) -> Array:
    """Encode a value as an array of strings. A list gets one for each row, so that rows can be counted and compared."""
    if isinstance(value, list | tuple):
        return np.array([_MARK + to_text(row) for row in value], object)
    return np.array(_MARK + to_text(value), object)


def for_user(value: Any) -> Any:
    """A copy for a user's function, which may write to it. A lone string is a `str` again, and `as_rows` is undone."""
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    if value.dtype != object:
        return value.copy()
    rows = [_decoded(row) for row in value.flat]
    if not value.ndim:
        return rows[0]
    if all(row is held for row, held in zip(rows, value.flat, strict=True)):  # Plain strings stay an array.
        return value.copy()
    return rows


def one_number(value: Any) -> float | None:
    """What a user's metric returned, as a float. None unless it is a number, or an array or tensor of just one."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        return None
    if hasattr(value, "item"):
        value = value.item()
    return float(value)


def _decoded(row: object) -> Any:
    """The value that a string of `as_rows` encodes. Anything else is returned as it is."""
    if not (isinstance(row, str) and row.startswith(_MARK)):
        return row
    try:
        return from_text(row.removeprefix(_MARK))
    except json.JSONDecodeError:  # It was broken on purpose, and is now a string like any other.
        return row


def _tagged(value: Any) -> Any:
    """For JSON: an array, a dict or a tuple becomes an object whose one key names its type."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        items = [_tagged(item) for item in value.reshape(-1).tolist()]
        return {"array": [value.dtype.str, shape, items]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    return value


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "dict":
        return dict(content)
    if kind != "array":
        return tuple(content)
    dtype, shape, items = content
    array = np.fromiter(items, dtype, len(items))
    if shape is None:  # It was a NumPy scalar.
        return array[0]
    return array.reshape(shape)
