"""The shapes for which a module's export is valid.

A tracer follows one branch wherever Python looks at a size, and notes what it assumed. An ONNX file drops those notes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from pytest_gpt.core.arrays import Span
from pytest_gpt.data.conditions import Axis, Condition, Shapes, admitting, between, size_of


def conditions(
    program: Any,
    example: Shapes,
    spans: Mapping[str, Span],
    checked: Collection[Shapes],
    is_right_at: Callable[[Shapes], bool],
) -> list[str]:
    """The conditions that PyTorch assumed of the inputs of `program`, widened to admit the `checked` calls.

    PyTorch assumes that no free axis is 0 or 1, mostly without need. So such shapes are tried: `is_right_at` says
    whether the export agrees with the module on them.
    """
    sizes = _traced_sizes(program, list(example))
    free = [axis for axis, size in sizes.items() if not isinstance(size, int)]
    assumed = list(_assumptions(program, sizes, checked))

    trials = [_with_ones(example, axes) for axes in _moving_together(free, spans, checked)]
    trials.append({name: tuple(span.min) for name, span in spans.items()})
    right = list(checked)
    for shapes in trials:
        if shapes not in right and is_right_at(shapes):
            right.append(shapes)

    # Axes that may each be 1 need not be right when all are.
    may_be_one = [(name, axis) for name, axis in free if any(shapes[name][axis] == 1 for shapes in right)]
    all_ones = _with_ones(example, may_be_one)
    if may_be_one and all_ones not in right:
        if is_right_at(all_ones):
            right.append(all_ones)
        else:
            assumed.append(" or ".join(f"{size_of(axis)} != 1" for axis in may_be_one))

    found = []
    for condition in map(Condition, dict.fromkeys(assumed)):
        # A trial speaks only of its sizes 0 and 1. It may break a relation between larger axes, and be right by luck.
        small = [shapes for shapes in right if all(shapes[name][axis] <= 1 for name, axis in condition.axes)]
        found.append(admitting(condition, [*checked, *small]))
    return found


def assumptions(program: Any, names: list[str], checked: Collection[Shapes]) -> list[Condition]:
    """All that PyTorch assumed of the inputs of `program`, which have these names."""
    return list(map(Condition, dict.fromkeys(_assumptions(program, _traced_sizes(program, names), checked))))


def _traced_sizes(program: Any, names: list[str]) -> dict[Axis, Any]:
    """The size of each axis of the inputs as the tracer saw it: a number if it is fixed, and else a `torch.SymInt`."""
    given = program.graph_signature.user_inputs
    tensors = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in given]
    sizes = {}
    for name, tensor in zip(names, tensors, strict=True):
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                sizes[name, axis] = size
            else:
                sizes[name, axis] = int(size)
    return sizes


def _assumptions(program: Any, sizes: Mapping[Axis, Any], checked: Collection[Shapes]) -> Iterator[str]:
    """Yield all that the tracer assumed of the sizes, each as the text of a condition."""
    free = {}
    for axis, size in sizes.items():
        if isinstance(size, int):
            yield between(axis, size, size)
        else:
            free[axis] = size.node
    if not free:
        return
    # A symbol's home is the first axis of that size. Conditions write the symbol as the size of that axis.
    homes: dict[Any, Axis] = {}
    for axis, node in free.items():
        if node.expr.is_Symbol:
            homes.setdefault(node.expr, axis)

    def written(expression: Any, form: str = "{}") -> Iterator[str]:
        """The expression as a condition. If it cannot be one, its axes are held to the range of the checked calls."""
        try:
            yield Condition(form.replace("{}", _text(expression, homes), 1)).text
        except (KeyError, ValueError, NotImplementedError):
            for (name, axis), node in free.items():
                if node.expr.free_symbols & expression.free_symbols:
                    seen = [shapes[name][axis] for shapes in checked]
                    yield between((name, axis), min(seen), max(seen))

    for axis, node in free.items():
        if homes.get(node.expr) != axis:
            yield from written(node.expr, f"{{}} == {size_of(axis)}")
    for symbol, axis in homes.items():
        bounds = program.range_constraints[symbol]
        yield f"{size_of(axis)} >= {max(2, int(bounds.lower))}"
        if bounds.upper.is_Integer:
            yield f"{size_of(axis)} <= {bounds.upper}"
    # The ranges leave out the likes of `n % 8 == 0` and `mask == past + new`.
    tracer = next(iter(free.values())).shape_env
    notes = list(tracer.guards)
    for asserts in tracer.deferred_runtime_asserts.values():
        notes += asserts
    of_inputs = {symbol for node in free.values() for symbol in node.expr.free_symbols}
    for note in notes:
        expression = tracer.replace(note.expr)
        # Any other symbol is a size that depends on a tensor's values.
        if expression.free_symbols and expression.free_symbols <= of_inputs:
            yield from written(expression)


def _text(expression: Any, homes: Mapping[Any, Axis]) -> str:
    """A SymPy expression in the syntax of a `Condition`."""
    names = {str(symbol): size_of(homes[symbol]) for symbol in expression.free_symbols}
    text = re.sub(r"\b(math\.|torch\._?sym_)", "", PythonPrinter().doprint(expression))
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def _moving_together(free: list[Axis], spans: Mapping[str, Span], checked: Collection[Shapes]) -> list[list[Axis]]:
    """The axes that no checked call has at 1, grouped where they are equal in every call, as batch axes are."""
    groups: dict[tuple[int, ...], list[Axis]] = {}
    for name, axis in free:
        seen = [shapes[name][axis] for shapes in checked]
        if 1 not in seen:
            groups.setdefault((spans[name].min[axis], spans[name].max[axis], *seen), []).append((name, axis))
    return list(groups.values())


def _with_ones(shapes: Shapes, axes: Collection[Axis]) -> Shapes:
    """The shapes, with a size of 1 on these axes."""
    sizes = {name: list(shape) for name, shape in shapes.items()}
    for name, axis in axes:
        sizes[name][axis] = 1
    return {name: tuple(shape) for name, shape in sizes.items()}
