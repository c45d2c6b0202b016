"""What a sample holds for the user's own functions: labels, prompts and the like. Each keeps its type on disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.plain_values import from_text, to_text
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.nesting import is_array
from pytest_gpt.data.signature import as_array

_ARRAY = "=array/"
_JSON = "=json/"


def packed(values: Mapping[str, object], label: str) -> dict[str, Array]:
    """Turn each value into an array that an archive can hold, under a name that no input or output has."""
    arrays = {}
    for name, value in values.items():
        if is_array(value) and getattr(value, "dtype", None) != np.dtype(object):
            arrays[_ARRAY + name] = as_array(value, f'{label}: "{name}"')
            continue
        try:
            arrays[_JSON + name] = np.array(to_text(value), object)
        except (TypeError, ValueError):
            raise Problem(
                f'{label}: "{name}" holds a {type(value).__name__}, which cannot be stored',
                "Give arrays, numbers and strings, or lists of them.",
            ) from None
    return arrays


def is_packed(name: str) -> bool:
    return name.startswith((_ARRAY, _JSON))


def original_name(packed_name: str) -> str:
    return packed_name.partition("/")[2]


def unpacked(arrays: Arrays) -> dict[str, Any]:
    """The inverse of `packed`. Arrays that it did not make are left out."""
    values = {}
    for name, array in arrays.items():
        if not is_packed(name):
            continue
        if name.startswith(_JSON):
            value = from_text(array.item())
        elif is_lone_text(array):  # An .npz file holds a string as an array.
            value = array.item()
        else:
            value = array
        values[original_name(name)] = value
    return values


def is_lone_text(array: Array) -> bool:
    return array.dtype == object and array.ndim == 0
