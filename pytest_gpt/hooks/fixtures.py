"""The objects behind `trt_engine` and `trt_result`. They are empty until the guard has run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_gpt.core.record import Record, Trial
    from pytest_gpt.guard.engine import LocalEngine

PASSED = pytest.StashKey[tuple["LocalEngine", "Record"]]()


def _passed(node: pytest.Item, fixture: str) -> tuple[LocalEngine, Record]:
    if PASSED not in node.stash:
        pytest.fail(
            f"{fixture} was used before the guard ran. It is filled in after all fixtures, just before the test's "
            "body: use it there, or let your fixture return a function that does.",
            pytrace=False,
        )
    return node.stash[PASSED]


class Engine:
    """The engine under test. Call it with keyword arrays or a dict; it returns a dict from output name to array."""

    def __init__(self, node: pytest.Item) -> None:
        self._node = node

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        if not isinstance(inputs, Mapping | None):
            raise TypeError("trt_engine takes its inputs by name: trt_engine(x=array), or a dict of them.")
        return _passed(self._node, "trt_engine")[0]({**(inputs or {}), **named})

    def __repr__(self) -> str:
        return "<trt_engine>"


class Result:
    """What the guard measured."""

    route: str
    backend: str
    loss: float
    """The worst loss, holdout included, under the tolerance that comes nearest to its threshold."""
    latency_ms: float
    speedup: float | None
    """Over the default route. In a plain check it is the pin's figure."""
    ratio: float | None
    """This engine's time over the pinned engine's; None when there was no race."""
    trials: list[Trial]

    def __init__(self, node: pytest.Item) -> None:
        self._node = node

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            __tracebackhide__ = True
            if name not in Result.__annotations__:
                raise AttributeError(f"trt_result has no {name!r}. It has: {', '.join(Result.__annotations__)}.")
            return getattr(_passed(self._node, "trt_result")[1], name)

    def __repr__(self) -> str:
        return f"<trt_result of {self.route!r}>" if PASSED in self._node.stash else "<trt_result, not filled in yet>"
