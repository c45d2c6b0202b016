"""Running the user's `run` on one sample, so that it can be stopped whatever it does.

It runs on a thread of its own and hands each engine call to the guard's thread, which owns the workers and the locks.
"""

from __future__ import annotations

import contextvars
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from pytest_gpt.core.advice import Term
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, listing, nearest, user_code
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.signature import as_array

MOST_CALLS = 20_000

Serve = Callable[[str, Mapping[str, Any]], Arrays]
"""Answers one call of a part."""


class _Abandoned(BaseException):
    """Ends a `run` whose result is no longer wanted. Its `except Exception` does not catch this."""


@dataclass(frozen=True)
class Finished:
    outputs: dict[str, Array]
    calls: int
    own_ms: float
    """The time outside the engines."""


@dataclass(frozen=True)
class Driver:
    run: Callable[[Any, dict[str, Any]], object]
    parts: Sequence[str]
    timeout: float

    @property
    def name(self) -> str:
        return f"{function_name(self.run)}()"

    def __call__(self, sample: dict[str, Any], serve: Serve, most_calls: int | None = None) -> Finished:
        """A fault of `run` is a Problem. What `serve` raises passes through, and `run` never sees it."""
        most_calls = most_calls or MOST_CALLS
        requests: queue.SimpleQueue[tuple[str, Mapping[str, Any], Future[Arrays]] | None] = queue.SimpleQueue()
        ended, result = threading.Event(), Future[object]()

        def work() -> None:
            try:
                with user_code(self.name):
                    result.set_result(self.run(self._engines(requests, ended), sample))
            except BaseException as error:
                result.set_exception(error)
            requests.put(None)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        start, calls, serving, request = time.perf_counter(), 0, 0.0, None
        thread.start()
        try:
            while request := self._next(requests, start):
                if (calls := calls + 1) > most_calls:
                    raise Problem(
                        f"{self.name} does not end: it has made more than {most_calls:,} calls",
                        "Give its loop a limit, such as a number of tokens.",
                    )
                asked = time.perf_counter()
                part, arguments, answer = request
                answer.set_result(serve(part, arguments))
                serving += time.perf_counter() - asked
        finally:
            ended.set()
            if not result.done():
                _abandon(thread, request[2] if request else None)
        own_ms = (time.perf_counter() - start - serving) * 1e3
        outputs = self._outputs(result.result())
        if not calls:
            raise Problem(f"{self.name} called no engine", "Call the engine that it is given, not the model.")
        return Finished(outputs, calls, own_ms)

    def _next(self, requests: queue.SimpleQueue[Any], start: float) -> Any:
        try:
            if (left := start + self.timeout - time.perf_counter()) > 0:
                return requests.get(timeout=min(left, threading.TIMEOUT_MAX))
        except queue.Empty:
            pass
        raise Problem(
            f"{self.name} does not end within {self.timeout:g} s",
            f"Give its loop a limit, or give it more time with {Term.TIMEOUT}.",
            verdict=Verdict.TIMEOUT,
        )

    def _engines(self, requests: queue.SimpleQueue[Any], ended: threading.Event) -> object:
        def engine_of(part: str) -> Callable[..., Named]:
            def engine(inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Named:
                if not isinstance(inputs, Mapping | None):
                    raise TypeError("an engine takes its inputs by name: engine(x=array), or a dict of them")
                if ended.is_set():
                    raise _Abandoned
                answer = Future[Arrays]()
                requests.put((part, {**(inputs or {}), **named}, answer))
                return Named(answer.result())

            return engine

        return engine_of("") if "" in self.parts else _Engines({part: engine_of(part) for part in self.parts})

    def _outputs(self, result: object) -> dict[str, Array]:
        if not isinstance(result, Mapping) or not result:
            what = "nothing" if result is None or isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise Problem(f"{self.name} returned {what}", 'Return a dict of what is judged, as in {"text": text}.')
        return {str(name): as_array(value, f'{self.name}: its "{name}"').copy() for name, value in result.items()}


class _Engines(dict[str, Callable[..., Named]]):
    def __missing__(self, name: str) -> Callable[..., Named]:
        raise LookupError(f"there is no part {name!r}. {nearest(str(name), self)}")

    def __call__(self, *arguments: object, **named: object) -> None:
        raise TypeError(f"with parts=, run gets a dict of engines: {listing(list(self))}")


def _abandon(thread: threading.Thread, waiting_for: Future[Arrays] | None) -> None:
    if waiting_for and not waiting_for.done():
        waiting_for.set_exception(_Abandoned())
    elif thread.ident is not None:  # It may be in a loop that calls no engine.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Abandoned))
    thread.join(1)
