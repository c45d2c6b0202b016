"""Device inputs and outputs, streams and threads through `load()`. Inductor waits for PYTEST_GPT_BUILD_PACKAGES."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune

from support import batch, mlp, parsed

torch = pytest.importorskip("torch")

BUSY_CYCLES = 100_000_000
"""About 50 ms, for which a stream lags behind the host."""
SHAPES = {"x": ((1, 32), (8, 32), (64, 32))}


class Doubling(torch.nn.Module):
    def forward(self, x):
        return {"y": x * 2, "total": x.sum(1)}


def exported(folder, **keywords):
    keywords = {"data": [{"x": batch(0)}, {"x": batch(1, 3)}], "tolerance": Tolerance("lInf", 1e-4), **keywords}
    return tune(**keywords).export(folder / "export")


@pytest.fixture(scope="module", params=["tensorrt off", "tensorrt on", "inductor-cuda off", "inductor-cuda on"])
def export(request, tmp_path_factory):
    backend, graph = request.param.split()
    if backend != "tensorrt" and not os.environ.get("PYTEST_GPT_BUILD_PACKAGES"):
        pytest.skip("set PYTEST_GPT_BUILD_PACKAGES=1 to build real packages")
    folder = tmp_path_factory.mktemp("serving")
    return exported(folder, model=Doubling(), shapes=SHAPES, backend=backend, routes=f"-cuda:graph={graph}")


@pytest.fixture
def engine(export):
    with load(export, outputs="device") as engine:
        engine(x=filled(0))  # A first call waits, which would hide a race.
        yield engine


def filled(value, rows=8):
    return torch.full((rows, 32), float(value), device="cuda")


def test_outputs_are_shared_without_a_copy_and_outlive_later_calls_and_the_engine(engine):
    cupy = pytest.importorskip("cupy")
    readers = [
        torch.from_dlpack,
        cupy.from_dlpack,
        cupy.asarray,
        lambda array: torch.as_tensor(array, device="cuda"),
        lambda array: array,
    ]
    held = []
    for value in range(200):
        y = engine(x=filled(value))["y"]
        view = readers[value % 5](y)
        if isinstance(view, torch.Tensor):
            assert view.data_ptr() == y.pointer
        if value % 7 == 0:
            held.append((value, view))
    engine.close()
    for value, view in held:
        values = view if hasattr(view, "tolist") else np.asarray(view)
        assert values.tolist() == [[2 * value] * 32] * 8


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_runs_after_the_callers_earlier_work_and_before_its_later_work(engine, own_stream):
    x = filled(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(3)
        y = engine(x=x)["y"]
        assert not torch.cuda.current_stream().query()
        x.fill_(5)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.from_dlpack(y).unique().tolist() == [6]


def test_pending_work_is_seen_by_a_call_with_numpy_outputs(export):
    cupy = pytest.importorskip("cupy")
    with load(export) as engine:
        x, other = filled(0), cupy.zeros((8, 32), "f")
        engine(x=x)
        other.fill(1)
        torch.cuda.synchronize()
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            x.fill_(3)
            assert (engine(x=x)["y"] == 6).all()
            torch.cuda._sleep(BUSY_CYCLES)
            other.fill(4)
            assert (engine(x=other)["y"] == 8).all()


def test_memory_that_a_consumer_still_reads_is_not_written(engine):
    copy = filled(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        view = torch.from_dlpack(engine(x=np.ones((8, 32), "f"))["y"])
        torch.cuda._sleep(BUSY_CYCLES)
        copy.copy_(view)
        del view
    for _ in range(5):
        engine(x=np.zeros((8, 32), "f"))
    torch.cuda.synchronize()
    assert copy.unique().tolist() == [2]


def test_threads_hand_outputs_back_at_many_shapes(engine):
    def double_ten_times(rows):
        x = filled(rows, rows) if rows % 2 else np.full((rows, 32), rows, "f")
        for _ in range(10):
            x = engine(x=x)["y"]
        return np.unique(np.asarray(x)).tolist()

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(double_ten_times, range(1, 65))) == [[1024 * rows] for rows in range(1, 65)]


def test_the_graph_is_really_captured(tmp_path):
    with load(exported(tmp_path, model=mlp(), routes="-cuda:graph=on", tolerance=Tolerance("cos", 1e-3))) as engine:
        engine(x=batch(0))
        (captured,) = engine._runner.inner.lanes.all[0].graphs.kept.values()
        assert captured.graph is not None


def test_a_busy_shape_runs_its_own_profile(tmp_path):
    model = parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Neg (x) }")
    with load(exported(tmp_path, model=model, shapes=SHAPES, routes="-shapes:busy=3 -cuda:graph=on")) as engine:
        for rows in (8, 3, 8, 64):
            assert (engine(x=batch(0, rows))["y"] == -batch(0, rows)).all()
        assert [binding.profile for binding in engine._runner.inner.lanes.all[0]._bindings.values()] == [1, 0, 0]


@pytest.mark.parametrize("kind", ["bool", "int64", "bfloat16"])
def test_dlpack_has_the_outputs_type(tmp_path, kind):
    model = parsed(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity (x) }}")
    x = torch.tensor([1, 0], device="cuda").to(getattr(torch, kind))
    with load(exported(tmp_path, model=model, data={"x": x}), outputs="device") as engine:
        y = torch.from_dlpack(engine(x=x)["y"])
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def test_a_service_needs_no_pytorch_and_hears_nothing_from_tensorrt(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import cupy, pytest_gpt
engine = pytest_gpt.load(sys.argv[1], outputs="device")
y = cupy.from_dlpack(engine(x=cupy.ones((8, 32), "f"))["y"])
try:
    engine(x=cupy.ones((99, 32), "f"))
except ValueError:
    print(y.shape)"""
    export = exported(tmp_path, model=mlp(), tolerance=Tolerance("cos", 1e-3))
    service = subprocess.run([sys.executable, "-c", script, export], capture_output=True, text=True, check=False)
    assert (service.stdout, service.stderr, service.returncode) == ("(8, 32)\n", "", 0)
