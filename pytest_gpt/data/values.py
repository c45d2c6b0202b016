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

_ARRAY, _JSON = "=array/", "=json/"


def packed(values: Mapping[str, object], label: str) -> dict[str, Array]:
    """Under names that no input or output has."""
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


def unpacked(arrays: Arrays) -> dict[str, Any]:
    return {
        name.partition("/")[2]: from_text(array.item()) if name.startswith(_JSON) else _text_or_array(array)
        for name, array in arrays.items()
        if is_packed(name)
    }


def _text_or_array(array: Array) -> Any:
    """An .npz file holds a string as an array."""
    return array.item() if array.dtype == object and not array.ndim else array
