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
from pytest_gpt.models.torch.rounding import roughly_equal


@dataclass(frozen=True)
class _Slot:
    """Stands in a nest for a tensor."""

    path: str

    def detach(self) -> None:
        """So that the nest counts as one that holds arrays."""


def _with_slots(nest: object) -> Any:
    """A copy of the nest, with a slot in the place of each array."""
    return nesting.mapped(nest, lambda path, leaf: _Slot(path) if nesting.is_array(leaf) else leaf)


def _filled(nest: object, arrays: Mapping[str, Any]) -> Any:
    """A copy of the nest, with each slot replaced by the array of its path."""
    return nesting.mapped(nest, lambda _, leaf: arrays[leaf.path] if isinstance(leaf, _Slot) else leaf)


@dataclass(frozen=True)
class Form:
    """One way to call a module: which of the values among its arguments are an engine's inputs, and which constants."""

    arguments: dict[str, Any]
    """The arguments by name, with a slot in the place of each input."""
    inputs: dict[str, Any]
    """The inputs by path, as the call gave them."""
    constants: dict[str, Any]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], tensors: frozenset[str] = frozenset()) -> Form:
        """The form whose inputs are all the arrays, and the numbers and lists at the paths `tensors`."""
        inputs = {}
        constants = {}
        for path, leaf in nesting.leaves(dict(arguments), whole=tensors).items():
            if path in tensors or nesting.is_array(leaf):
                inputs[path] = leaf
            else:
                constants[path] = leaf

        def slot(path: str, leaf: object) -> object:
            return _Slot(path) if path in inputs else leaf

        return cls(nesting.mapped(dict(arguments), slot, whole=tensors), inputs, constants)

    def filled(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments for a call with these tensors as its inputs."""
        # A copy, since a module fills an empty cache that it is given.
        filled: dict[str, Any] = _filled(copy.deepcopy(self.arguments), tensors)
        return filled


class Nests:
    """The nests that a guard's modules have returned, such as caches.

    A loop gets only their arrays, as it would from an engine. When it hands those on, a module needs the nest.
    """

    def __init__(self) -> None:
        self._known: dict[frozenset[str], Any] = {}
        """Each nest with slots for its arrays, by the paths of those."""
        self._changing: dict[frozenset[str], str] = {}
        """For a nest with a plain value that differs between calls, that value's path."""

    def remember(self, result: Mapping[str, Any]) -> None:
        for nest in result.values():
            if nesting.is_array(nest) or not nesting.holds_arrays(nest):
                continue
            key = frozenset(path for path, leaf in nesting.leaves(nest).items() if nesting.is_array(leaf))
            if key not in self._known:
                self._known[key] = _with_slots(nest)
            before = nesting.state_of(self._known[key])
            changed = [path for path, value in nesting.state_of(nest).items() if before.get(path) != value]
            if changed:
                self._changing[key] = changed[0]

    def rebuilt(self, name: str, value: object) -> object:
        """For a dict of arrays by path, the nest that has those paths. Any other value is returned as it is."""
        if not (isinstance(value, dict) and all(map(nesting.is_array, value.values()))):
            return value
        key = frozenset(value)
        if key not in self._known:
            return value
        if key in self._changing:
            raise Problem(
                f'"{name}" keeps {self._changing[key]} outside its tensors, and that changes from call to call',
                "An engine passes on only tensors. Wrap the module in one that takes and returns it as a tensor.",
            )
        return _filled(self._known[key], value)

    def require_steady(self, arguments: Mapping[str, object]) -> None:
        """Refuse an argument whose nest has a plain value that changes, since no engine could pass that on."""
        if not self._changing:
            return
        for name, value in arguments.items():
            self.rebuilt(name, value)


def is_numeric(value: object) -> bool:
    """Whether the value is a number, or lists of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_numeric, value))
    return isinstance(value, int | float | complex | np.number | np.bool_)


def choose_form(
    arguments: Mapping[str, Any], run: Callable[[Form], Arrays], traces: Callable[[Form, str], bool], stacking: bool
) -> Form:
    """Make a tensor of each number, and with `stacking` of each list of arrays, unless the module needs it as it is.

    `run` gives a form's outputs, or raises a Problem. `traces` says whether an engine could have the named input.
    """
    scalars = set()
    lists = set()
    for path, leaf in nesting.leaves(dict(arguments)).items():
        if not is_numeric(leaf):
            continue
        if isinstance(leaf, list | tuple):
            lists.add(path)
        else:
            scalars.add(path)
    if stacking:
        for name, value in arguments.items():
            if isinstance(value, list | tuple) and nesting.holds_arrays(value):
                lists.add(name)
    choices = frozenset(scalars | lists)

    # Start from the call that is nearest to the user's own and works. Then convert whatever else changes nothing.
    tensors, expected = _first_that_runs(arguments, run, [frozenset(), choices - scalars, choices])
    for path in sorted(choices - tensors):
        with suppress(Problem):
            form = Form.of(arguments, tensors | {path})
            if roughly_equal(run(form), expected) and traces(form, path):
                tensors |= {path}
    return Form.of(arguments, tensors)


def _first_that_runs(
    arguments: Mapping[str, Any], run: Callable[[Form], Arrays], attempts: list[frozenset[str]]
) -> tuple[frozenset[str], Arrays]:
    """The first of these sets of paths that the module takes as tensors, and its outputs. The last may raise."""
    *earlier, last = dict.fromkeys(attempts)
    for tensors in earlier:
        with suppress(Problem):
            return tensors, run(Form.of(arguments, tensors))
    return last, run(Form.of(arguments, last))


class Reads(TorchDispatchMode):  # type: ignore[misc]
    """Notes the `types` of the numbers that Python reads from a tensor, or from one that is computed from it alone."""

    def __init__(self, tensor: Any) -> None:
        super().__init__()
        self._watched = [tensor]
        self.types: set[type] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if given and all(map(self._is_watched, given)):
            if isinstance(result, bool | int | float):
                self.types.add(type(result))
            if isinstance(result, list | tuple):
                self._watched.extend(result)
            else:
                self._watched.append(result)
        return result

    def _is_watched(self, tensor: Any) -> bool:
        return any(tensor is known for known in self._watched)
