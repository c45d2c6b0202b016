"""The calls that engines are timed on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.shapes import ends_and_middle
from pytest_gpt.data.state import Keeper, State, peeked
from pytest_gpt.limits.latency import Latency


class BadSelection(Problem):
    """A `when=` failed on a call, which the headline names."""


@dataclass(frozen=True)
class WeightedCall:
    """One call of a part, which stands for `weight` such calls."""

    part: str
    inputs: Callable[[], Arrays]
    weight: float = 1.0
    is_held_out: bool = False
    """Whether it is a sample of the holdout, which no search may steer by."""


CallMix = tuple[WeightedCall, ...]
"""What is timed as one: a single call, or the recorded calls that stand for a whole run."""


@dataclass(frozen=True)
class Traffic:
    by_shape: dict[str, CallMix]
    """The first of each shape, smallest first."""
    every: dict[str, CallMix]
    """By a label that says where each is from."""
    new_shape_share: float = 0.0
    """The share of a service's calls to expect at a shape that it has not seen: that of the samples alone in theirs."""

    @property
    def by_size(self) -> dict[str, CallMix]:
        """The smallest, the middle and the largest shape."""
        return {label: self.by_shape[label] for label in ends_and_middle(list(self.by_shape))}


def is_selected(latency: Latency, part: str, inputs: Mapping[str, Any], label: str) -> bool:
    """Whether a latency is about this call."""
    if latency.part not in (None, part):
        return False
    if not callable(latency.when):
        return True
    try:
        return _asked(latency.when, inputs, label)
    except BadSelection:
        if not any(isinstance(array, State) for array in inputs.values()):
            raise
        return _asked(latency.when, peeked(inputs), label)  # It may need true arrays.


def _asked(when: Callable[[Mapping[str, Any]], Any], inputs: Mapping[str, Any], label: str) -> bool:
    """The function cannot change what the engine gets, and state is read only if it looks at that."""
    views = Named()
    for name, array in inputs.items():
        if isinstance(array, State):
            views[name] = State(array, array.shape, array.dtype, Keeper("", lambda state: state.peek().copy()))
        else:
            views[name] = array.view()
            views[name].flags.writeable = False
    with user_code(f"latency: at {label}, when={function_name(when)}()", BadSelection):
        answer = when(views)
        if answer is None:
            raise ValueError("it returned None, where True or False belongs")
        return bool(answer)


def selects_nothing(name: str, latency: Latency, first: str, count: int, shapes: str) -> Problem:
    function = f'part="{latency.part}"'
    if latency.when:
        function = f"when={function_name(latency.when)}()" if callable(latency.when) else f'when="{latency.when}"'
    return Problem(
        f'latency: "{name}" selects no call, so it would time nothing: {function} is true of none',
        "Correct it, or add samples that lead to such calls. It gets one call's inputs, by name.",
        details=[("samples", f"{first} and {count - 1:,} more"), ("calls", shapes)],
    )
