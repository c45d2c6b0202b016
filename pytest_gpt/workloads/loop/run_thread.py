"""Running the user's `run` on one sample, so that it can be stopped whatever it does.

It runs on a thread of its own and hands each engine call to the guard's thread, which owns the workers and the locks.
"""

from __future__ import annotations

import contextvars
import ctypes
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pytest_gpt.backends import cpu
from pytest_gpt.backends.runner import wall_timed
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.plain_values import as_rows
from pytest_gpt.core.problem import Problem, listing, nearest, user_code
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.signature import as_array

MOST_CALLS = 20_000

WAKING_MS = 0.05
"""After each call, `run` goes on with cold caches. Up to this much of its time counts as a wait."""

Serve = Callable[[str, Mapping[str, Any]], Arrays]
"""Answers one call of a part."""


class _Abandoned(BaseException):
    """Ends a `run` whose result is no longer wanted. Its `except Exception` does not catch this."""


@dataclass(frozen=True)
class Finished:
    outputs: dict[str, Array]
    calls: int
    own: Call
    """The time of `run`'s own code."""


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

        in_all, in_engines = _Stopwatch(), _Stopwatch()

        def work() -> None:
            try:
                engines = self._engines(requests, ended, result, in_engines)
                with user_code(self.name), in_all.running():
                    returned = self.run(engines, sample)
                result.set_result(returned)
            except SystemExit:
                result.set_exception(Problem(f"{self.name} called exit()", "Return a dict, or raise an error."))
            except BaseException as error:
                result.set_exception(error)
            requests.put(None)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        start, calls, request = time.perf_counter(), 0, None
        thread.start()
        try:
            while request := self._next(requests, start):
                if (calls := calls + 1) > most_calls:
                    raise Problem(
                        f"{self.name} does not end: it has made more than {most_calls:,} calls",
                        "Give its loop a limit, such as a number of tokens.",
                    )
                part, arguments, answer = request
                answer.set_result(serve(part, arguments))
        finally:
            ended.set()
            if not result.done():
                _abandon(thread, request[2] if request else None)
        outputs = self._outputs(result.result())
        if not calls:
            raise Problem(f"{self.name} called no engine", "Call the engine that it is given, not the model.")
        ms = max(0.0, in_all.ms - in_engines.ms)
        waited = max(0.0, in_all.waited - in_engines.waited) + calls * WAKING_MS
        return Finished(outputs, calls, Call(ms, waited=min(ms, waited)))

    def time_alone(self, sample: dict[str, Any], serve: Serve) -> Call | None:
        """Time a run that has just ended well once more, without any wait. None if it goes otherwise."""

        def engine_of(part: str) -> Callable[..., Named]:
            return lambda inputs=None, /, **named: Named(serve(part, {**(inputs or {}), **named}))

        engines = engine_of("") if "" in self.parts else _Engines({part: engine_of(part) for part in self.parts})
        try:
            return wall_timed(lambda: self.run(engines, sample))[1]
        except Exception:
            return None

    def _next(self, requests: queue.SimpleQueue[Any], start: float) -> Any:
        try:
            if (left := start + self.timeout - time.perf_counter()) > 0:
                return requests.get(timeout=min(left, threading.TIMEOUT_MAX))
        except queue.Empty:
            pass
        raise Problem(
            f"{self.name} does not end within {self.timeout:g} s",
            f"Give its loop a limit, or give it more time with {Placeholder.TIMEOUT}.",
            verdict=Verdict.TIMEOUT,
        )

    def _engines(
        self, requests: queue.SimpleQueue[Any], ended: threading.Event, result: Future[object], stopwatch: _Stopwatch
    ) -> object:
        def engine_of(part: str) -> Callable[..., Named]:
            def engine(inputs: Mapping[str, Any] | None = None, /, **named: Any) -> Named:
                if not isinstance(inputs, Mapping | None):
                    raise TypeError("an engine takes its inputs by name: engine(x=array), or a dict of them")
                if ended.is_set() and result.done():
                    raise Problem(
                        f"{self.name} calls an engine that it kept from an earlier run, so today's is not checked",
                        "Call the engine that it is given each time, and keep none.",
                    )
                if ended.is_set():
                    raise _Abandoned
                with stopwatch.running():
                    answer = Future[Arrays]()
                    requests.put((part, {**(inputs or {}), **named}, answer))
                    return Named(answer.result())

            return engine

        return engine_of("") if "" in self.parts else _Engines({part: engine_of(part) for part in self.parts})

    def _outputs(self, result: object) -> dict[str, Array]:
        if not isinstance(result, Mapping) or not result:
            what = "nothing" if result is None or isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise Problem(f"{self.name} returned {what}", 'Return a dict of what is judged, as in {"text": text}.')
        return {str(name): stored(name, value, self.name) for name, value in result.items()}


def stored(name: str, value: object, run: str) -> Array:
    """One of the outputs of the function `run`, as an array that an archive can hold."""
    with suppress(Problem):
        return as_array(value, name).copy()
    try:
        return as_rows(value)
    except (TypeError, ValueError):
        raise Problem(
            f'{run} returned a {type(value).__name__} as "{name}", which cannot be stored',
            "Return arrays, numbers and strings, or lists of them.",
        ) from None


class _Stopwatch:
    def __init__(self) -> None:
        self.ms = self.waited = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start, before = time.perf_counter(), cpu.queue_wait_ms()
        yield
        self.waited += cpu.queue_wait_ms() - before
        self.ms += (time.perf_counter() - start) * 1e3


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
