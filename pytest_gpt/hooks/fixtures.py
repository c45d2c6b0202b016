"""The objects behind `trt_engine` and `trt_result`. They are empty until the guard has run."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.hooks import marker
from pytest_gpt.report.result import Result, ResultData
from pytest_gpt.serving.generating import Generating

if TYPE_CHECKING:
    from pytest_gpt.data.signature import Tensor
    from pytest_gpt.guard.result import Winner
    from pytest_gpt.serving.loaded import LoadedEngine

WINNER = pytest.StashKey[tuple["Winner", ResultData]]()


def _winner(node: pytest.Item, fixture: str) -> tuple[Winner, ResultData]:
    if WINNER not in node.stash:
        pytest.fail(
            f"{fixture} was used before the guard ran. It is filled in after all fixtures, just before the test's "
            "body: use it there, or let your fixture return a function that does.",
            pytrace=False,
        )
    return node.stash[WINNER]


class EngineFixture(Generating):
    """The engine under test. Call it with keyword arrays or a dict; it returns a dict from output name to array."""

    def __init__(self, node: pytest.Item, part: str = "") -> None:
        self._node = node
        self._part = part
        self._loaded: LoadedEngine | None = None
        self._loading = threading.Lock()
        self._parts: dict[str, EngineFixture] = {}

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        with self._in_use() as engine:
            return engine(inputs, **named)

    @property
    def inputs(self) -> dict[str, Tensor]:
        with self._in_use() as engine:
            return engine.inputs

    @property
    def outputs(self) -> dict[str, Tensor]:
        with self._in_use() as engine:
            return engine.outputs

    @property
    def assets(self) -> Path | None:
        winner, _ = _winner(self._node, "trt_engine")
        return winner.asset_folder

    def __getitem__(self, part: str) -> EngineFixture:
        """One of the parts that `Generate` has split an encoder-decoder into."""
        winner, _ = _winner(self._node, "trt_engine")
        if part not in winner.pin.matched.parts:
            raise KeyError(f"This guard has no part {part!r}.")
        return self._parts.setdefault(part, EngineFixture(self._node, part))

    def _engines(self, names: list[str]) -> Mapping[str, EngineFixture]:
        return {name: self[name] if name else self for name in names}

    @property
    def has_state(self) -> bool:
        with self._in_use() as engine:
            return engine.has_state

    def reset(self) -> None:
        with self._in_use() as engine:
            engine.reset()

    @contextmanager
    def _in_use(self) -> Iterator[LoadedEngine]:
        """The engine, which is loaded on first use, with the right to use its device."""
        __tracebackhide__ = True
        winner, _ = _winner(self._node, "trt_engine")
        with winner.using_device():
            if winner.pin.matched.parts and not self._part:
                raise TypeError("This guard has parts. Use trt_engine.model, or call one, as in trt_engine['encoder'].")
            with self._loading:
                if self._loaded is None:
                    self._loaded = winner.load(repr(self).strip("<>"), self._part)
                    self._node.addfinalizer(self._loaded.close)
            yield self._loaded

    def __repr__(self) -> str:
        return f"<trt_engine[{self._part!r}]>" if self._part else "<trt_engine>"


class PartEngineFixtures(dict[str, EngineFixture], Generating):
    """For a guard with `parts=`: each part's engine by its name."""

    @property
    def assets(self) -> Path | None:
        return next(iter(self.values())).assets

    def _engines(self, names: list[str]) -> Mapping[str, EngineFixture]:
        return self

    def __call__(self, *arguments: object, **named: object) -> None:
        __tracebackhide__ = True
        raise TypeError(f"This guard has parts. Call one of them, as in trt_engine[{next(iter(self))!r}](...).")

    def reset(self) -> None:
        for engine in self.values():
            engine.reset()


def engine_of(node: pytest.Item) -> EngineFixture | PartEngineFixtures:
    parts = marker.keywords(node).get("parts")
    if isinstance(parts, Mapping):
        return PartEngineFixtures({name: EngineFixture(node, name) for name in parts})
    return EngineFixture(node)


def result_of(node: pytest.Item) -> Result:
    return Result(lambda: _winner(node, "trt_result")[1], lambda: WINNER in node.stash)
