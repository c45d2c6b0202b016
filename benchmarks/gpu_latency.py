"""Our GPU latency against a bare CUDA-event loop on the same loaded engine. It needs TensorRT and a GPU.

The bare loop uses cuda-bindings and TensorRT directly. The two take turns, in random order.
"""

from __future__ import annotations

import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
from cuda.bindings import driver
from duel import runtime
from models import chain

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.job import Job


def bare_ms(runner, calls: int) -> list[float]:
    lane = runner.inner.lanes.all[0]
    stream, context = lane.stream.handle, lane._contexts[0].trt_context
    (_, start), (_, end) = driver.cuEventCreate(0), driver.cuEventCreate(0)
    times = []
    for _ in range(calls):
        driver.cuEventRecord(start, stream)
        context.execute_async_v3(stream)
        driver.cuEventRecord(end, stream)
        driver.cuEventSynchronize(end)
        times.append(driver.cuEventElapsedTime(start, end)[1])
    return times


def main() -> None:
    backend = runtime("tensorrt")
    print(backend.device().platform)
    for rows, width in ((256, 512), (2048, 1024), (4096, 2048)):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            onnx.save(chain(20, width), folder / "model.onnx")
            span = Span(*[[rows, width]] * 3)
            engine = backend.build(Job(folder / "model.onnx", {}, {}, {"x": span}, [], folder, folder))
            runner = backend.load(engine, [], stack := ExitStack())
        timer = runner.timer({"x": np.random.default_rng(0).standard_normal((rows, width), dtype=np.float32)})
        timer()
        ours, bare = [], []
        for _ in range(20):
            for side in random.sample([ours, bare], 2):
                side += [timer().ms for _ in range(20)] if side is ours else bare_ms(runner, 20)
        a, b = statistics.median(ours), statistics.median(bare)
        print(f"20 layers of {rows} x {width}: ours {a:.4f} ms, bare {b:.4f} ms, ratio {a / b:.3f}")
        stack.close()


if __name__ == "__main__":
    main()
