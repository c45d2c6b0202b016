"""Conditions on the shapes of a call, as text that a pin can hold: `size('mask', 1) == size('ids', 1)`."""

from __future__ import annotations

import ast
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.problem import Problem

Axis = tuple[str, int]
"""An input's name, and the number of one of its axes."""
Shapes = Mapping[str, tuple[int, ...]]

_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (abs, min, max, round, float, math.floor, math.ceil, math.trunc, math.sqrt, math.log2)
}
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.IfExp),
    *(ast.BoolOp, ast.boolop, ast.BinOp, ast.operator, ast.UnaryOp, ast.unaryop, ast.Compare, ast.cmpop),
)
_MOST_REMEMBERED = 256


class Condition:
    """Arithmetic and comparisons in Python's syntax. Any other text is a ValueError, so a pin cannot run code."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            tree = ast.parse(text, mode="eval")
            self.axes = list(dict.fromkeys(_axes_in(tree)))
        except (SyntaxError, ValueError):
            raise ValueError(f"{text[:80]!r} is not a condition on shapes that this pytest-gpt knows") from None
        self._code = compile(tree, "<condition>", "eval")

    def holds(self, shapes: Shapes) -> bool:
        names = {"__builtins__": _FUNCTIONS, "size": lambda name, axis: shapes[name][axis]}
        try:
            return bool(eval(self._code, names))
        except (ArithmeticError, LookupError, ValueError):  # Such as a division by a size of 0.
            return False


class ValidShapes:
    """The calls for which an engine is valid. A service pays for a look-up where it has seen the shapes before."""

    def __init__(self, conditions: Sequence[str], advice: str) -> None:
        self._conditions = list(map(Condition, conditions))
        self._advice = advice
        self._accepted: set[tuple[tuple[int, ...], ...]] = set()

    def require(self, inputs: Mapping[str, Any], where: str) -> None:
        """Raise a Problem if the inputs' shapes break a condition. The inputs must come in one order in every call."""
        key = tuple([array.shape for array in inputs.values()])
        if key in self._accepted:
            return
        shapes = dict(zip(inputs, key, strict=True))
        for condition in self._conditions:
            # A user's own engine may lack one of its model's inputs.
            names = list(dict.fromkeys(name for name, _ in condition.axes))
            if all(name in shapes for name in names) and not condition.holds(shapes):
                given = " and ".join(f'input "{name}" has shape {tuple(shapes[name])}' for name in names)
                raise Problem(f"{where}: {given}, and the engine is valid only where {condition.text}", self._advice)
        if len(self._accepted) >= _MOST_REMEMBERED:
            self._accepted.clear()
        self._accepted.add(key)


def size_of(axis: Axis) -> str:
    """The size of an axis, as a condition writes it."""
    return f"size({axis[0]!r}, {axis[1]})"


def between(axis: Axis, least: int, greatest: int) -> str:
    if least == greatest:
        return f"{size_of(axis)} == {least}"
    return f"{least} <= {size_of(axis)} <= {greatest}"


def within(spans: Mapping[str, Span]) -> list[str]:
    """The conditions that hold every axis to its span."""
    conditions = []
    for name, span in spans.items():
        for axis, (least, greatest) in enumerate(zip(span.min, span.max, strict=True)):
            conditions.append(between((name, axis), least, greatest))
    return conditions


def admitting(condition: Condition, checked: Collection[Shapes]) -> str:
    """Widen the condition to admit the `checked` calls, which were found right even where they break it.

    Of such a call, a size of 0 or 1 admits only itself. A larger one admits the range of that axis's sizes over 1.
    """
    breaking = [shapes for shapes in checked if not condition.holds(shapes)]
    if not breaking:
        return condition.text
    ranges = {}
    for name, axis in condition.axes:
        larger = [shapes[name][axis] for shapes in checked if shapes[name][axis] > 1]
        ranges[name, axis] = min(larger, default=0), max(larger, default=0)
    exceptions = set()
    for shapes in breaking:
        terms = []
        for name, axis in condition.axes:
            size = shapes[name][axis]
            if size > 1:
                terms.append(between((name, axis), *ranges[name, axis]))
            else:
                terms.append(between((name, axis), size, size))
        exceptions.add(" and ".join(terms))
    return " or ".join(f"({text})" for text in (condition.text, *sorted(exceptions)))


def _axes_in(node: ast.AST) -> Iterator[Axis]:
    """Yield the axes whose sizes an expression reads. Raise a ValueError for anything but arithmetic on those."""
    match node:
        case ast.Call(ast.Name("size"), [ast.Constant(str(name)), ast.Constant(int(axis))], []):
            yield name, axis
            return
        case ast.Constant(value) if not isinstance(value, int | float):
            raise ValueError(value)
        case ast.Name(name) if name not in _FUNCTIONS:
            raise ValueError(name)
    if not isinstance(node, _SYNTAX):
        raise ValueError(node)
    for child in ast.iter_child_nodes(node):
        yield from _axes_in(child)
