"""ONNX's own operator cases through every precision: does a graph that works in fp32 still work after its rewrite?

    python benchmarks/operator_cases.py [--backend onnxruntime] [--build-only] [--only REGEX]

The cases come from the installed `onnx` package. Their weights are inputs, so each case with a product is also run with
all inputs but the first made weights. `--build-only` is for TensorRT without a GPU.
"""

import argparse
import functools
import re
import tempfile
import warnings
from collections import Counter, defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import reason
from pytest_gpt.core.routes import Route
from pytest_gpt.store.arrays import write_archive

ROUTES = [
    "-precision=fp16",
    "-precision=bf16",
    "-precision=int8",
    "-precision=int8 -int8:mode=static -int8:smooth=0.8 -int8:embeddings=on",
    "-precision=fp8",
    "-precision=int4",
]
WEIGHTED = {"MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM"}
FAR = 0.25
"""Of an output's norm. Rounding stays below it, but where an operator jumps, as Round does."""


def cases(only):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    for case in collected:
        graph, (inputs, _) = case.model.graph, case.data_sets[0]
        tensors = all(isinstance(value, np.ndarray | np.generic) for value in inputs)
        if not (tensors and any(value.dtype == np.float32 for value in inputs) and re.search(only, case.name)):
            continue
        feed = {value.name: np.asarray(array) for value, array in zip(graph.input, inputs, strict=False)}
        operators = {node.op_type for node in graph.node}
        # A shape or a list of axes is a constant in a real graph.
        yield case.name, *with_weights(case.model, feed, [name for name in feed if feed[name].dtype == np.int64])
        if operators & WEIGHTED:
            yield f"{case.name} with weights", *with_weights(case.model, feed, list(feed)[1:])
        if operators == {"Gather"}:
            yield f"{case.name} with weights", *with_weights(case.model, feed, list(feed)[:1])


def with_weights(source, feed, names):
    model = onnx.ModelProto()
    model.CopyFrom(source)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feed[name], name) for name in names)
    del model.graph.input[:]
    model.graph.input.extend(value for value in source.graph.input if value.name not in names)
    return model, {name: array for name, array in feed.items() if name not in names}


@functools.cache
def runtime_of(backend):
    return Runtime(registry.find(backend))


def attempt(backend, build_only, home, route, feed):
    """The engine and its outputs."""
    runtime, folder = runtime_of(backend), Path(tempfile.mkdtemp(dir=home))
    job = Job(home / "model.onnx", Route.parse(route), {}, {}, [home / "data.zip"], folder, folder)
    try:
        engine = runtime.build(job)
        if build_only:
            return engine, {}
        with ExitStack() as stack:
            return engine, {name: np.array(value) for name, value in runtime.load(engine, [], stack)(feed).items()}
    except Exception as error:  # A runtime's own errors cannot be pickled.
        raise RuntimeError(reason(error)[:200]) from None


class Apart:
    """Attempts in another process, since some cases kill a runtime even in fp32."""

    def __init__(self, backend, build_only):
        self._settings, self._pool = (backend, build_only), ProcessPoolExecutor(1)

    def __call__(self, *arguments):
        try:
            return self._pool.submit(attempt, *self._settings, *arguments).result()
        except BrokenProcessPool:
            self._pool = ProcessPoolExecutor(1)
            raise


def is_far(got, wanted):
    if got.shape != wanted.shape or got.dtype != wanted.dtype:
        return True
    if wanted.dtype != np.float32:
        return False
    finite = np.isfinite(wanted)
    return not np.linalg.norm(got[finite] - wanted[finite]) <= FAR * np.linalg.norm(wanted[finite]) + 1e-3


def outcomes(apart, routes, model, feed):
    """By route, with the error if there was one. Nothing if the case does not work in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        onnx.save(model, home / "model.onnx")
        write_archive(home / "data.zip", [("0", feed)])
        try:
            _, wanted = apart(home, "", feed)
        except RuntimeError:
            return
        for route in routes:
            try:
                engine, got = apart(home, route, feed)
            except RuntimeError as error:
                yield route, "failed", str(error)
                continue
            if any("left the graph unchanged" in note for note in engine.notes):
                yield route, "unchanged", ""
            else:
                yield route, "far" if any(is_far(got[name], wanted[name]) for name in wanted) else "converted", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    runtime, apart = runtime_of(options.backend), Apart(options.backend, options.build_only)
    routes = [route for route in ROUTES if Route.parse(route)["-precision"] in runtime.knobs["-precision"].allowed]
    counts = defaultdict(Counter)
    for name, model, feed in cases(options.only):
        # Only weights are quantised, so a graph without any has nothing more to show.
        own = routes if "with weights" in name else [route for route in routes if route.endswith("16")]
        for route, outcome, error in outcomes(apart, own, model, feed):
            counts[route][outcome] += 1
            if outcome in ("far", "failed"):
                print(f"{outcome}: {name}, {route} {error}", flush=True)
    columns = ["converted", "unchanged", "far", "failed"]
    print("| route | cases |", " | ".join(columns), "|")
    for route in routes:
        print(f"| `{route}` | {counts[route].total()} |", " | ".join(str(counts[route][c]) for c in columns), "|")


if __name__ == "__main__":
    main()
