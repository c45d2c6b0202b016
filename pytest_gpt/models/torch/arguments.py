"""The form of a call to a module: which values are inputs, how they are nested, and which are constants."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data import nesting


@dataclass(frozen=True)
class _Slot:
    """Stands in a nest for a tensor."""

    path: str

    def detach(self) -> None:
        """So that the nest counts as one that holds arrays."""


@dataclass(frozen=True)
class Form:
    arguments: dict[str, Any]
    """With a slot for each input."""
    inputs: dict[str, Any]
    """As the call gave them, by path."""
    constants: dict[str, Any]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], tensors: frozenset[str] = frozenset()) -> Form:
        """The inputs are its arrays, and the numbers and lists at the paths `tensors`."""
        leaves = nesting.leaves(dict(arguments), whole=tensors)
        inputs = {path: leaf for path, leaf in leaves.items() if path in tensors or nesting.is_array(leaf)}
        slots = nesting.mapped(dict(arguments), lambda at, leaf: _Slot(at) if at in inputs else leaf, whole=tensors)
        return cls(slots, inputs, {path: leaf for path, leaf in leaves.items() if path not in inputs})

    def filled(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """All else is copied, since a module fills an empty cache that it is given."""

        def fill(path: str, leaf: object) -> object:
            return tensors[leaf.path] if isinstance(leaf, _Slot) else leaf

        filled: dict[str, Any] = nesting.mapped(copy.deepcopy(self.arguments), fill)
        return filled


class Nests:
    """The nests that a module has returned, so that a loop can hand one back as the arrays that it got."""

    def __init__(self) -> None:
        self._known: dict[frozenset[str], Any] = {}
        self._changing: dict[frozenset[str], str] = {}

    def remember(self, result: Mapping[str, Any]) -> None:
        for nest in result.values():
            if not nesting.is_array(nest) and nesting.holds_arrays(nest):
                key = frozenset(path for path, leaf in nesting.leaves(nest).items() if nesting.is_array(leaf))
                if key not in self._known:
                    self._known[key] = nesting.mapped(nest, lambda at, x: _Slot(at) if nesting.is_array(x) else x)
                before, now = nesting.state_of(self._known[key]), nesting.state_of(nest)
                if changed := [path for path in now if before.get(path) != now[path]]:
                    self._changing[key] = changed[0]

    def rebuilt(self, name: str, value: object) -> object:
        if not isinstance(value, nesting.Named) or (key := frozenset(value)) not in self._known:
            return value
        if key in self._changing:
            raise Problem(
                f'"{name}" keeps {self._changing[key]} outside its tensors, and that changes from call to call',
                "An engine passes on only tensors. Wrap the module in one that takes and returns it as a tensor.",
            )
        return nesting.mapped(self._known[key], lambda _, leaf: value[leaf.path] if isinstance(leaf, _Slot) else leaf)

    def require_steady(self, arguments: Mapping[str, object]) -> None:
        for name, value in arguments.items() if self._changing else ():
            self.rebuilt(name, value)


def is_numeric(value: object) -> bool:
    """A number, or lists of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_numeric, value))
    return isinstance(value, int | float | complex | np.number | np.bool_)


def choose_form(
    arguments: Mapping[str, Any], run: Callable[[Form], Arrays], traces: Callable[[Form, str], bool], stacking: bool
) -> Form:
    """A number is an input, and with `stacking` a list of arrays is one, unless the module needs them as they are.

    `run` gives a form's outputs, or raises a Problem. `traces` says whether an engine could have the named input.
    """
    numbers = {path: leaf for path, leaf in nesting.leaves(dict(arguments)).items() if is_numeric(leaf)}
    lists = {name for name, value in arguments.items() if stacking and isinstance(value, list | tuple)}
    open_choices = frozenset({*numbers, *filter(lambda name: nesting.holds_arrays(arguments[name]), lists)})
    scalars = frozenset(path for path, leaf in numbers.items() if not isinstance(leaf, list | tuple))
    failures = []
    for tensors in dict.fromkeys([frozenset[str](), open_choices - scalars, open_choices]):
        try:
            expected = run(Form.of(arguments, tensors))
            break
        except Problem as problem:
            failures.append(problem)
    else:
        raise failures[-1]
    for path in sorted(open_choices - tensors):
        with suppress(Problem):
            if _are_close(run(form := Form.of(arguments, tensors | {path})), expected) and traces(form, path):
                tensors |= {path}
    return Form.of(arguments, tensors)


class Reads(TorchDispatchMode):  # type: ignore[misc]
    """Notes what Python reads of a tensor, or of one that is worked out from it alone."""

    def __init__(self, tensor: Any) -> None:
        super().__init__()
        self._watched = [tensor]
        self.types: set[type] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if given and all(any(arg is known for known in self._watched) for arg in given):
            if isinstance(result, bool | int | float):
                self.types.add(type(result))
            self._watched += result if isinstance(result, list | tuple) else [result]
        return result


def _are_close(outputs: Arrays, expected: Arrays) -> bool:
    """Up to the rounding of a number that has become a tensor."""
    return len(outputs) == len(expected) and all(
        one.shape == other.shape and np.allclose(one.astype(float), other.astype(float), 1e-2, 1e-3, equal_nan=True)
        for one, other in zip(outputs.values(), expected.values(), strict=True)
    )
