"""A loop's state: finding the outputs that `run` only hands back, and leaving them in the worker."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.timing import Call, weighted_sum
from pytest_gpt.data import nesting
from pytest_gpt.data.state import Keeper, State
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.worker.client import Loaded
from pytest_gpt.worker.loads import Held, LoopCall
from pytest_gpt.worker.server import Server

Output = tuple[str, str]
"""A part, and the name of one of its outputs. See `output_of`."""

_LONG_CALL_MS = 20
"""The cost of waking a process is under about 2% of such a call."""
_MOST_REPLAYED_BYTES = 256 << 20


def output_of(part: str, name: str) -> Output:
    """A module's output has a prefix only in the calls that have an input of its name, so that does not count."""
    return part, name.removeprefix(nesting.CLASH)


class StateTrial:
    """Gives `run` some of the source models' outputs as `State`, to learn which of them it never looks at."""

    def __init__(self, candidates: set[Output]) -> None:
        self.unread = set(candidates)
        self._keeper = Keeper("", self._read)

    def given(self, part: str, inputs: Arrays, outputs: Arrays) -> dict[str, Any]:
        given: dict[str, Any] = {name: array.copy() for name, array in outputs.items()}
        for name, array in given.items():
            if output_of(part, name) in self.unread:
                given[name] = State((output_of(part, name), array), array.shape, array.dtype, self._keeper)
        return given

    def taken_back(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """A call's arguments, as a source model can take them."""

        def plain(path: str, leaf: object) -> object:
            if isinstance(leaf, State):
                return leaf.peek() if leaf.was_looked_at else leaf.held_for("")[1]
            return leaf

        return dict(nesting.mapped(dict(arguments), plain))

    def _read(self, held: tuple[Output, Array]) -> Array:
        output, array = held
        self.unread.discard(output)
        return array


class RunInWorker:
    """The calls of one run with engines. Their state lasts until it is closed."""

    def __init__(self, loaded: Loaded, is_timed: bool) -> None:
        self._loaded = loaded
        self._is_timed = is_timed
        self._keeper = Keeper("", self._read)
        self._dropped: list[int] = []
        self._times: list[Call] = []
        self._to_replay: list[LoopCall] = []
        self._answers: list[dict[str, Any]] = []
        self._bytes = 0

    def call(self, part: str, inputs: Mapping[str, Any], state: tuple[str, ...]) -> dict[str, Any]:
        """The outputs, with those named in `state` as `State`."""
        sent = {name: value.held_for("") if isinstance(value, State) else value for name, value in inputs.items()}
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]  # Another thread may add to it meanwhile.
        request = LoopCall(part, sent, state, not self._times, dropped, self._is_timed)
        outputs, taken = self._loaded.worker.ask(Server.serve, self._loaded.handle, request)
        self._times.append(taken)
        self._bytes += sum(one.nbytes for one in (*sent.values(), *outputs.values()) if not isinstance(one, Held))
        if self._is_timed and self._bytes <= _MOST_REPLAYED_BYTES:
            # Copies, since `run` may change an array later, and a `Held` that is kept is never dropped.
            self._to_replay.append(replace(request, inputs=copy.deepcopy(sent)))
            self._answers.append({name: _stand_in(value) for name, value in outputs.items()})
        return {name: self._for_the_run(value) for name, value in outputs.items()}

    @property
    def can_be_replayed(self) -> bool:
        """Each call wakes two processes, which are then cold. Short calls show that, so they are timed again."""
        is_short = sum(call.ms for call in self._times) <= _LONG_CALL_MS * len(self._times)
        return is_short and len(self._to_replay) == len(self._times)

    def time_in_engines(self) -> Call:
        """Of the finished run."""
        if self.can_be_replayed:
            return self._loaded.worker.ask(Server.replay, self._loaded.handle, self._to_replay)
        return weighted_sum(self._times, [1] * len(self._times))

    def answers(self) -> Iterator[dict[str, Any]]:
        """The outputs of each call, for a replay of `run` without engines."""
        return iter(self._answers)

    def close(self) -> None:
        self._keeper.is_closed = True

    def _for_the_run(self, output: Array | Held) -> Array | State:
        if not isinstance(output, Held):
            return output.copy()  # It arrived read-only.
        weakref.finalize(output, self._dropped.append, output.number)
        return State(output, output.shape, dtype_named(output.dtype), self._keeper)

    def _read(self, held: Held) -> Array:
        return self._loaded.worker.ask(Server.read_state, self._loaded.handle, held.number)


def _stand_in(output: Array | Held) -> Array | State:
    """State has its shape and no values."""
    if isinstance(output, Held):
        return State(None, output.shape, dtype_named(output.dtype), Keeper("", np.asarray, is_closed=True))
    return output.copy()
