"""Timing calls that several threads make at once."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from pytest_gpt.backends import cpu
from pytest_gpt.core.timing import Call

_BURST_MS = 10
"""A burst lasts about this long, so that its start and its end count for little."""
_FEWEST_CALLS = 2
"""For each client."""


class Burst:
    """A number of calls that several clients share out, each in a thread of its own."""

    def __init__(self, clients: Sequence[Callable[[], object]], threads: ThreadPoolExecutor, calls: int | None) -> None:
        """Without `calls`, a few short bursts are timed to choose that number."""
        self._clients = clients
        self._threads = threads
        self.calls = _FEWEST_CALLS * len(clients)
        if calls is None:
            ms = min(self().ms for _ in range(3))
            for_each = math.ceil(_BURST_MS / max(ms, 1e-3) / len(clients))
            calls = len(clients) * max(_FEWEST_CALLS, for_each)
        self.calls = calls

    def __call__(self) -> Call:
        """Run one burst, and return its time over the number of its calls."""
        tickets = itertools.count()

        def client(call: Callable[[], object]) -> float:
            before = cpu.queue_wait_ms()
            while next(tickets) < self.calls:
                call()
            return cpu.queue_wait_ms() - before

        cpu_start = time.process_time()
        start = time.perf_counter()
        queued = sum(self._threads.map(client, self._clients))
        ms = (time.perf_counter() - start) * 1e3
        busy = (time.process_time() - cpu_start) * 1e3
        # Clients that wait for each other's core lose nothing. Only core time that went elsewhere was lost.
        lost = max(0.0, min(queued, cpu.usable_cores() * ms - busy))
        waited = ms * lost / max(busy + lost, ms)
        return Call(ms / self.calls, waited=waited / self.calls)
