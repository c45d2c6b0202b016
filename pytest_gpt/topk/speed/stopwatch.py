"""Two calls timed in pairs, each on a cold cache."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.oracle.arrays import Array

_ASSUMED_CACHE = 64 << 20
_WARM_UPS = 2


def cache_bytes(device: str | None) -> int:
    """The size of the last-level cache."""
    if devices.is_cuda(device):
        return int(devices.torch().cuda.get_device_properties(device).L2_cache_size)
    try:
        sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
        return max(int(size[:-1]) << {"K": 10, "M": 20}[size[-1]] for size in sizes)
    except (OSError, ValueError, LookupError):
        return _ASSUMED_CACHE


class Stopwatch:
    def __init__(self, device: str | None) -> None:
        self._device = device
        words = 2 * cache_bytes(device) // 8
        torch = devices.torch() if devices.is_cuda(device) else None
        self._junk = torch.zeros(words, dtype=torch.int64, device=device) if torch else np.zeros(words, np.int64)

    def pairs(self, first: Callable[[], Any], second: Callable[[], Any], count: int) -> Array:
        """Milliseconds, a row for each pair. The two take turns to go first."""
        calls = (first, second)
        for call in calls * _WARM_UPS:
            call()
        devices.wait(self._device)
        times = np.empty((count, 2))
        for pair in range(count):
            for side in (1, 0) if pair % 2 else (0, 1):
                self._evict()
                times[pair, side] = self._time(calls[side])
        return times

    def _evict(self) -> None:
        self._junk += 1  # A plain fill may use stores that bypass the cache.

    def _time(self, call: Callable[[], Any]) -> float:
        if not devices.is_cuda(self._device):
            began = time.perf_counter()
            call()
            return max(time.perf_counter() - began, 1e-9) * 1e3
        start, end = (devices.torch().cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        call()
        end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)), 1e-6)
