"""Arrays inside tuples, dicts and objects such as a KV cache. Each goes by its path, as in `cache_layers_0_keys`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from pytest_gpt.core.problem import listing
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.state import State

CLASH = "output_"
"""A graph cannot have an input and an output of one name, so the output gets this before it."""

_DEEPEST = 12
_ARRAYS = (np.ndarray, State, DeviceArray)


class Named(dict[str, Any]):
    """Arrays by path. The start of a path gives all that lie under it, which an engine takes as one argument."""

    def __missing__(self, name: str) -> Any:
        if isinstance(name, str):
            for path in (name, f"{CLASH}{name}", name.removeprefix(CLASH)):
                if super().__contains__(path):
                    return self[path]
                prefix = f"{path}_"
                under = {key[len(prefix) :]: array for key, array in self.items() if key.startswith(prefix)}
                if under:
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
    return isinstance(value, _ARRAYS) or hasattr(value, "detach") or hasattr(value, "__cuda_array_interface__")


def is_on_a_gpu(value: object) -> bool:
    if hasattr(value, "is_cuda"):  # PyTorch's interface raises for a tensor that needs gradients.
        return bool(value.is_cuda)
    return hasattr(value, "__cuda_array_interface__")


def holds_arrays(value: object, depth: int = _DEEPEST) -> bool:
    """Whether the value is an array, or has one inside it. `depth` ends the search in a nest that holds itself."""
    if is_array(value):
        return True
    return depth > 0 and any(holds_arrays(item, depth - 1) for item in items(value).values())


def lies_under(path: str, start: str) -> bool:
    """Whether `path` is `start`, or leads to something inside it."""
    return f"{path}_".startswith(f"{start}_")


def _joined(path: str, key: object) -> str:
    if not path:
        return str(key)
    return f"{path}_{key}"


def mapped(value: Any, change: Callable[[str, Any], Any], path: str = "", whole: Container[str] = ()) -> Any:
    """A copy of the nest, with `change(path, leaf)` for each leaf. What lies at a path in `whole` is a leaf.

    Of an object's attributes only those with arrays are looked into.
    """
    if path in whole or is_array(value) or not (isinstance(value, Mapping) or holds_arrays(value)):
        return change(path, value)
    is_object = not isinstance(value, Mapping | list | tuple)
    changed = {}
    for key, item in items(value).items():
        if not is_object or holds_arrays(item):
            changed[key] = mapped(item, change, _joined(path, key), whole)
    if isinstance(value, list | tuple):
        if hasattr(value, "_fields"):  # A named tuple.
            return type(value)(**changed)
        return type(value)(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return changed
    rebuilt = copy.copy(value)
    for key, item in changed.items():
        if is_object:
            object.__setattr__(rebuilt, key, item)  # This also works on a frozen dataclass.
        else:
            rebuilt[key] = item
    return rebuilt


def leaves(value: object, path: str = "", whole: Container[str] = ()) -> dict[str, Any]:
    """The leaves of a nest, by path. What lies at a path in `whole` is a leaf."""
    found: dict[str, Any] = {}

    def note(place: str, leaf: object) -> object:
        found[place] = leaf
        return leaf

    mapped(value, note, path, whole)
    return found


def state_of(value: object, path: str = "", depth: int = _DEEPEST) -> dict[str, object]:
    """The numbers, flags and strings anywhere in a nest, by path. Only arrays can reach an engine."""
    if depth == 0 or is_array(value):
        return {}
    found: dict[str, object] = {}
    for key, item in items(value).items():
        place = _joined(path, key)
        if isinstance(item, bool | int | float | str):
            found[place] = item
        else:
            found |= state_of(item, place, depth - 1)
    return found


def attributes_of(value: object, path: str = "") -> dict[str, object]:
    """The plain values that the objects in a nest hold, by path.

    Those that lie directly in a dict or a list are left out, since they become inputs or constants.
    """
    if not isinstance(value, Mapping | list | tuple):
        return state_of(value, path)
    found: dict[str, object] = {}
    for key, item in items(value).items():
        found |= attributes_of(item, _joined(path, key))
    return found


def items(value: Any) -> Mapping[Any, Any]:
    """What lies directly in a nest, by key, index or attribute."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        if hasattr(value, "_asdict"):
            return dict(value._asdict())
        return dict(enumerate(value))
    if callable(value) or isinstance(value, ModuleType):
        return {}
    slots = [name for name in getattr(value, "__dataclass_fields__", ()) if hasattr(value, name)]
    return getattr(value, "__dict__", None) or {name: getattr(value, name) for name in slots}
