"""What a module writes to its arguments. An engine gives only outputs, so its caller would miss those writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpt.core.problem import Problem
from pytest_gpt.data import nesting

_ACTIVATIONS = frozenset(
    f"{name}_"
    for names in (
        ("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "mish", "threshold"),
        ("hardtanh", "hardswish", "hardsigmoid", "clamp", "clamp_min", "clamp_max", "nan_to_num"),
    )
    for name in names
)
_MOST_HANDED_IN = 1024


def contents(value: object, path: str, seen: set[int] | None = None) -> dict[str, Any]:
    """Each array and plain value in a nest by its path, and the length of each collection."""
    if value is None or isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float | str):
        return {path: value}
    if seen is None:
        seen = set()
    if id(value) in seen or callable(value):
        return {}
    seen.add(id(value))
    found: dict[str, Any] = {}
    for key, item in nesting.items(value).items():
        found |= contents(item, f"{path}.{key}", seen)
    if isinstance(value, Sized) and type(value).__module__ in ("builtins", "collections"):
        found[path] = len(value)
    return found


def is_unchanged(now: Any, before: Any) -> bool:
    """Whether two values from `contents` are equal. NaN equals NaN."""
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if not isinstance(now, torch.Tensor):
        return np.array_equal(now, before, equal_nan=np.asarray(now).dtype.kind == "f")
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return False
    if now.layout is not torch.strided:
        now, before = now.to_dense(), before.to_dense()
    return bool(torch.equal(now, before) or torch.allclose(now, before, rtol=0, atol=0, equal_nan=True))


def only_activates(tensor: Any, call: Callable[[], object]) -> bool:
    """Whether `call` changes the tensor by nothing but the likes of `ReLU(inplace=True)`, which only saves memory."""
    with _Writers(tensor) as writers:
        call()
    return bool(writers.names) and writers.names <= _ACTIVATIONS


class _Writers(TorchDispatchMode):  # type: ignore[misc]
    """Notes the operators after which a tensor holds other values."""

    def __init__(self, tensor: Any) -> None:
        super().__init__()
        self._tensor = tensor
        self._before = tensor.clone()
        self.names: set[str] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not is_unchanged(self._tensor, self._before):
            self.names.add(function.overloadpacket.__name__)
            self._before = self._tensor.clone()
        return result


def changed_nests(
    arguments: Mapping[str, Any], before: Mapping[str, dict[str, Any]], result: Mapping[str, Any]
) -> Iterator[str]:
    """Yield the name of each argument that a call changed, such as a cache. Refuse a change that it does not return.

    `before` has the `contents` of each argument before the call.
    """
    returned = {id(leaf) for leaf in contents(result, "").values() if nesting.is_array(leaf)}
    for name, argument in arguments.items():
        now = contents(argument, name)
        changed = [path for path in {**before[name], **now} if _differs(now.get(path), before[name].get(path))]
        if not changed:
            continue
        arrays = [now[path] for path in changed if nesting.is_array(now.get(path))]
        is_returned = any(argument is item for item in result.values())
        arrays_are_returned = len(arrays) > 0 and all(id(array) in returned for array in arrays)
        if not (is_returned or arrays_are_returned):
            raise Problem(
                f'model: the module changes its argument "{name}", at {changed[0]}, and does not return it',
                "An engine gives only its outputs. Return what is new, and hand that to the next call.",
                "If nothing needs the change, let the module work on a copy.",
            )
        yield name


def _differs(now: object, before: object) -> bool:
    """Whether a value in a nest was replaced. An array counts by identity, since its values are compared elsewhere."""
    if nesting.is_array(now) or nesting.is_array(before):
        return now is not before
    return not is_unchanged(now, before)


def in_place(path: str) -> Problem:
    return Problem(
        f'model: the module writes in place to its input "{path}", and an engine leaves its inputs as they are',
        "Let it write to a .clone(). If the next call needs what it wrote, return that and hand it back.",
    )


@dataclass(frozen=True)
class _HandedIn:
    """References to a nest that a loop has passed to the module, and to the arrays that it held."""

    nest: Callable[[], object]
    arrays: list[Callable[[], object]]


class SpentNests:
    """The nests that a loop has handed in, and that the module has changed.

    In PyTorch such a cache now holds the change. With an engine it does not, so the loop may not hand it in again.
    """

    def __init__(self) -> None:
        self._spent: list[_HandedIn] = []

    def add(self, nest: object) -> None:
        self._spent.append(_HandedIn(_reference(nest), list(map(_reference, _arrays_in(nest)))))
        del self._spent[:-_MOST_HANDED_IN]

    def refuse(self, arguments: Mapping[str, object]) -> None:
        """Raise a Problem if one of the arguments is a spent nest, or holds the very same arrays as one."""
        if not self._spent:
            return
        for name, value in arguments.items():
            if value is None or nesting.is_array(value):
                continue
            arrays = _arrays_in(value)
            if any(value is spent.nest() or _are_the_same(arrays, spent.arrays) for spent in self._spent):
                raise Problem(
                    f'the module has changed its argument "{name}", and the loop passes the same one again',
                    "An engine leaves its arguments as they are. Hand back the one that it returned.",
                    "To start from the earlier one again, pass a copy.deepcopy() of it.",
                )


def _arrays_in(nest: object) -> list[Any]:
    return [leaf for leaf in nesting.leaves(nest).values() if nesting.is_array(leaf)]


def _are_the_same(arrays: list[Any], references: list[Callable[[], object]]) -> bool:
    if not arrays or len(arrays) != len(references):
        return False
    return all(array is reference() for array, reference in zip(arrays, references, strict=True))


def _reference(value: object) -> Callable[[], object]:
    """A function that returns the value. It is a weak reference if it can be, so that a loop's old caches are freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
