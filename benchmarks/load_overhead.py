"""A call of `load()`'s engine against the runtime's own call, on the same loaded session. The two take turns."""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import workloads
from models import chain

from pytest_gpt import Tolerance, load, tune

ONE_THREAD = {"onnxruntime": workloads.ONE_THREAD, "openvino": "-openvino:INFERENCE_NUM_THREADS=1"}
PAIRS = 2000


def bare_call(backend: str, engine: object, sample: dict) -> Callable[[], object]:
    """The runtime's own cheapest call that returns arrays which the caller owns."""
    if backend == "onnxruntime":
        session = engine._runner.inner._session
        return lambda: session.run(None, sample)
    request = engine._runner.inner._function.request
    return lambda: request.infer(sample, share_inputs=True)


def compare(name: str, backend: str, model: object, sample: dict) -> None:
    result = tune(
        model=model, data=sample, tolerance=Tolerance("cos", 0.01), routes=ONE_THREAD[backend], backend=backend
    )
    with tempfile.TemporaryDirectory() as folder, load(result.export(folder)) as engine:
        calls = [lambda: engine(**sample), bare_call(backend, engine, sample)]
        times: list[list[float]] = [[], []]
        for _ in range(PAIRS):
            for side in random.sample([0, 1], 2):
                start = time.perf_counter()
                calls[side]()
                times[side].append(time.perf_counter() - start)
    ratio = statistics.median(ours / bare for ours, bare in zip(*times, strict=True))
    bare_ms = statistics.median(times[1]) * 1e3
    print(f"{name} on {backend}: bare {bare_ms:.3f} ms, ratio {ratio:.3f}, {(ratio - 1) * bare_ms * 1e3:+.0f} us")


def main() -> None:
    minilm = workloads.minilm()
    small = {"x": np.random.default_rng(0).random((8, 256), dtype=np.float32)}
    for backend in ONE_THREAD:
        compare("MiniLM", backend, minilm["model"], minilm["data"][0])
        compare("10 layers of 8 x 256", backend, chain(10, 256), small)


if __name__ == "__main__":
    main()
