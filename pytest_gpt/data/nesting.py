"""Arrays inside tuples, dicts and objects such as a KV cache. Each goes by its path, as in `cache_layers_0_keys`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from pytest_gpt.core.problem import listing

CLASH = "output_"
"""A graph cannot have an input and an output of one name, so the output gets this before it."""

_DEEPEST = 12


class Named(dict[str, Any]):
    """Arrays by path. The start of a path gives all that lie under it, which an engine takes as one argument."""

    def __missing__(self, name: str) -> Any:
        for path in (name, f"{CLASH}{name}", name.removeprefix(CLASH)) if isinstance(name, str) else ():
            if super().__contains__(path):
                return self[path]
            if under := {key[len(path) + 1 :]: array for key, array in self.items() if key.startswith(f"{path}_")}:
                return Named(under)
        raise KeyError(f"{name} is not among {listing(list(self), 4)}")

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and self.get(name) is not None)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach") or hasattr(value, "__cuda_array_interface__")


def holds_arrays(value: object, depth: int = _DEEPEST) -> bool:
    return is_array(value) or (depth > 0 and any(holds_arrays(item, depth - 1) for item in items(value).values()))


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "", whole: Container[str] = ()) -> Any:
    """A copy of the nest, with `change(path, leaf)` for each leaf. What lies at a path in `whole` is a leaf.

    Of an object's attributes only those with arrays are looked into.
    """
    if path in whole or is_array(value) or not (isinstance(value, Mapping) or holds_arrays(value)):
        return change(path, value)
    is_object = not isinstance(value, Mapping | list | tuple)
    changed = {
        key: mapped(item, change, f"{path}_{key}" if path else str(key), whole)
        for key, item in items(value).items()
        if not is_object or holds_arrays(item)
    }
    if isinstance(value, list | tuple):
        return type(value)(**changed) if hasattr(value, "_fields") else type(value)(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return changed
    rebuilt = copy.copy(value)
    for key, item in changed.items():
        if is_object:
            object.__setattr__(rebuilt, key, item)
        else:
            rebuilt[key] = item
    return rebuilt


def leaves(value: object, path: str = "", whole: Container[str] = ()) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def note(place: str, leaf: object) -> object:
        found[place] = leaf
        return leaf

    mapped(value, note, path, whole)
    return found


def state_of(value: object, path: str = "", depth: int = _DEEPEST) -> dict[str, object]:
    """The plain values in a nest's objects. They are no part of its arrays, and so cannot reach an engine."""
    found: dict[str, object] = {}
    for key, item in items(value).items() if depth and not is_array(value) else ():
        place = f"{path}_{key}" if path else str(key)
        if isinstance(item, bool | int | float | str):
            found[place] = item
        else:
            found |= state_of(item, place, depth - 1)
    return found


def attributes_of(value: object, path: str = "") -> dict[str, object]:
    """The `state_of` each object in a nest. Unlike what lies in a dict or a list, it is neither input nor constant."""
    if not isinstance(value, Mapping | list | tuple):
        return state_of(value, path)
    found: dict[str, object] = {}
    for key, item in items(value).items():
        found |= attributes_of(item, f"{path}_{key}" if path else str(key))
    return found


def items(value: Any) -> Mapping[Any, Any]:
    """What lies directly in a nest, by key, index or attribute."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    if callable(value) or isinstance(value, type(np)):
        return {}
    slots = [name for name in getattr(value, "__dataclass_fields__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots}
