"""What the runners for a GPU share: calls side by side, and CUDA graphs by shape."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

MOST_LANES = 8
MOST_GRAPHS = 16
_CALLS_BEFORE_FORGETTING = 4096

CAPTURE_LOCK = threading.RLock()
"""Held for a capture, and for a wait on the whole device, which would spoil one. PyTorch allows one in a process."""


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Lanes(Generic[T]):
    """A lane is what one call needs to itself, such as a stream and buffers. Another is made when all are in use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.all = [make()]
        self._idle = list(self.all)
        self._in_use = 0
        self._most = MOST_LANES
        self._is_closed = False
        self._waiting = 0
        self._lock = threading.Lock()
        self._freed = threading.Condition(self._lock)

    def take(self) -> T:
        """The lane that was used last, since it is the warmest. The caller must `give_back` it."""
        with self._lock:
            while self._in_use >= self._most:
                self._wait()
            if self._is_closed:
                raise ValueError("the engine is closed")
            self._in_use += 1
            if self._idle:
                return self._idle.pop()
        lane = None
        try:
            lane = self._make()
            self.all.append(lane)
        except Exception:  # The device has no room for another, so calls take turns on those that there are.
            self._most = len(self.all)
        finally:
            if lane is None:
                self.give_back(None)
        return lane or self.take()

    @contextmanager
    def one(self) -> Iterator[T]:
        """`take` and `give_back`, where a microsecond does not matter."""
        lane = self.take()
        try:
            yield lane
        finally:
            self.give_back(lane)

    def give_back(self, lane: T | None) -> None:
        with self._lock:
            self._in_use -= 1
            if lane is not None:
                self._idle.append(lane)
            if self._waiting:
                self._freed.notify_all()

    def close(self) -> None:
        """Wait for the calls that are under way, and refuse any other."""
        with self._lock:
            self._is_closed = True
            while self._in_use:
                self._wait()
            self._idle.clear()
            while self.all:
                self.all.pop().close()

    def _wait(self) -> None:
        self._waiting += 1
        try:
            self._freed.wait()
        finally:
            self._waiting -= 1


class Graphs(Generic[T]):
    """The CUDA graphs of one lane, by shapes. Calls at any other shape run plainly.

    A capture costs many calls. So once all places are taken, a shape gets one only by being far busier than a shape
    that has one. Were the oldest graph dropped instead, a loop over many shapes would capture at every step.
    """

    def __init__(self) -> None:
        self.kept: dict[Hashable, T] = {}
        self._calls: dict[Hashable, int] = {}
        self._counted = 0

    def get(self, shapes: Hashable, capture: Callable[[], T]) -> T | None:
        """Count a call, and return its graph if it has one or has earned one."""
        self._counted += 1
        if self._counted % _CALLS_BEFORE_FORGETTING == 0:  # This follows a change of traffic, and bounds the table.
            self._calls = {key: count // 2 for key, count in self._calls.items() if count > 1}
        calls = self._calls.get(shapes, 0) + 1
        self._calls[shapes] = calls
        graph = self.kept.get(shapes)
        if graph is not None:
            return graph
        if len(self.kept) >= MOST_GRAPHS:
            idlest = min(self.kept, key=lambda key: self._calls.get(key, 0))
            if calls <= 2 * (self._calls.get(idlest, 0) + 1):
                return None
            self.kept.pop(idlest).close()
        self.kept[shapes] = capture()
        return self.kept[shapes]

    def close(self) -> None:
        while self.kept:
            self.kept.popitem()[1].close()
