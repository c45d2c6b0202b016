"""Two engine files, timed in turns."""

from __future__ import annotations

import json
import random
import statistics
from pathlib import Path

from pytest_gpt import backends


def pinned_engine(folder: Path) -> list[Path]:
    (pin,) = folder.glob("trt_pins/*.json")
    return [folder / "trt_pins/engines" / blob["file"] for blob in json.loads(pin.read_text())["engine"]]


def time_ratio(backend: str, one: list[Path], other: list[Path], samples: list[dict]) -> float:
    """The median of one's time over the other's for all these samples, in 30 pairs on each of 3 loads."""
    ratios = []
    for _ in range(3):
        runners = [backends.get(backend).load(engine) for engine in (one, other)]
        timers = [[runner.timer(sample) for sample in samples] for runner in runners]
        for pair in range(33):
            ms = {side: sum(timer().ms for timer in timers[side]) for side in random.sample([0, 1], 2)}
            ratios += [ms[0] / ms[1]] * (pair >= 3)
        for runner in runners:
            runner.close()
    return statistics.median(ratios)
