"""Two engine files, timed in turns."""

from __future__ import annotations

import random
import statistics
from contextlib import ExitStack
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.engine import Engine
from pytest_gpt.store import pin_json
from pytest_gpt.store.pins import PinStore


def runtime(backend: str) -> Runtime:
    return Runtime(registry.find(backend))


def pinned_engine(folder: Path) -> Engine:
    (path,) = folder.glob("trt_pins/*.json")
    return PinStore(path.parent, folder).engine(pin_json.load(path, path.name))


def time_ratio(backend: str, one: Engine, other: Engine, samples: list[dict]) -> float:
    """The median of one's time over the other's for all these samples, in 30 pairs on each of 3 loads."""
    ratios = []
    for _ in range(3):
        with ExitStack() as stack:
            runners = [runtime(backend).load(engine, [], stack) for engine in (one, other)]
            timers = [[runner.timer(sample) for sample in samples] for runner in runners]
            for pair in range(33):
                ms = {side: sum(timer().ms for timer in timers[side]) for side in random.sample([0, 1], 2)}
                ratios += [ms[0] / ms[1]] if pair >= 3 else []
    return statistics.median(ratios)
