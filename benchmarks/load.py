"""Other work on the machine, for the benchmarks of the speed gate."""

from __future__ import annotations

import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

CONDITIONS = ("quiet", "steady", "bursts")


@contextmanager
def added_load(condition: str, gpu: bool) -> Iterator[None]:
    """One busy process for each core, half of them streaming memory; or one that streams the GPU's memory."""
    kinds = [_on_gpu] if gpu else [(_computing, _streaming)[core % 2] for core in range(len(os.sched_getaffinity(0)))]
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_work, args=(kind, condition == "bursts"), daemon=True) for kind in kinds]
    processes = [] if condition == "quiet" else processes
    for process in processes:
        process.start()
    try:
        yield
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("the load ended early")
    finally:
        for process in processes:
            process.kill()
            process.join()


def _work(kind: Callable[[], Callable[[], object]], pausing: bool) -> None:
    step = kind()
    while True:
        end = time.monotonic() + random.uniform(0.1, 2)
        while time.monotonic() < end:
            step()
        if pausing:
            time.sleep(random.uniform(0.1, 2))


def _computing() -> Callable[[], object]:
    return lambda: sum(range(100_000))


def _streaming() -> Callable[[], object]:
    source, target = np.ones(64 << 20, np.uint8), np.ones(64 << 20, np.uint8)
    return lambda: np.copyto(target, source)


def _on_gpu() -> Callable[[], object]:
    from pytest_gpt.backends.trt import cuda

    cuda.activate()
    stream, buffer = cuda.Stream(), cuda.Buffer(1 << 30)
    return lambda: (stream.poison(buffer), stream.wait())
