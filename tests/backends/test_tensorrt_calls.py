"""TensorRT's runner on doubles: a driver whose memory is the host's, and an engine that appends a row to its input."""

import concurrent.futures
import ctypes
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from pytest_gpt.backends import lanes
from pytest_gpt.backends.trt import library, run_settings
from pytest_gpt.data.device import on_device

pytest.importorskip("cuda.bindings")
pytest.importorskip("pynvml")

from pytest_gpt.backends.trt import cuda
from pytest_gpt.backends.trt.runner import TrtRunner

WIDTH = 64


class Driver:
    """It does each piece of work at once, and counts the calls."""

    def __init__(self):
        self.calls = Counter()
        self.memory = {}
        self.captures = {}
        self.device = 0
        self._handles = itertools.count(100)

    def call(self, name, *arguments):
        self.calls[name] += 1
        if hasattr(self, name):
            return getattr(self, name)(*arguments)
        return next(self._handles)

    def cuMemAlloc(self, size):
        block = np.zeros(size + 256, np.uint8)
        pointer = block.ctypes.data + -block.ctypes.data % 256
        self.memory[pointer] = block
        return pointer

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        ctypes.memmove(target, source, size)

    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuMemsetD8Async(self, pointer, value, size, stream):
        ctypes.memset(pointer, value, size)

    def cuPointerGetAttribute(self, attribute, pointer):
        return self.device

    def cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = None

    def cuStreamEndCapture(self, stream):
        return self.captures.pop(stream)

    def cuGraphInstantiate(self, work, flags):
        return work

    def cuGraphLaunch(self, work, stream):
        work()


class Context:
    def __init__(self, gpu):
        self.gpu, self.profile, self.addresses = gpu, 0, {}
        self.set_device_memory = self.infer_shapes = MagicMock()

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_input_shape(self, name, shape):
        self.rows = shape[0]
        least, _, greatest = self.gpu.profiles[self.profile]
        return least <= self.rows <= greatest

    def get_tensor_shape(self, name):
        return self.rows + 1, WIDTH

    def set_tensor_address(self, name, pointer):
        self.addresses[name] = pointer
        return True

    def execute_async_v3(self, stream):
        x, y, rows = self.addresses["x"], self.addresses["y"], self.rows

        def work():
            self.gpu.runs.append(self.profile)
            self.gpu.meanwhile()
            if self.gpu.writes:
                grown = np.full((rows + 1, WIDTH), rows, "f")
                ctypes.memmove(grown.ctypes.data, x, rows * WIDTH * 4)
                ctypes.memmove(y, grown.ctypes.data, grown.nbytes)

        if stream in self.gpu.captures:
            self.gpu.captures[stream] = work
        else:
            work()
        return True


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    gpu = Driver()
    gpu.runs, gpu.writes, gpu.meanwhile = [], True, lambda: None
    monkeypatch.setattr(cuda, "call", gpu.call)
    monkeypatch.setattr(cuda, "driver", MagicMock(cuMemFree=lambda pointer: gpu.memory.pop(pointer, None)))
    monkeypatch.setattr(cuda, "_primary_context", lambda: None)
    trt = MagicMock(__name__="tensorrt", ILogger=object)
    engine = trt.Runtime().deserialize_cuda_engine()
    engine.num_io_tensors, engine.get_tensor_name = 2, "xy".__getitem__
    engine.get_tensor_mode = {"x": trt.TensorIOMode.INPUT}.get
    engine.get_tensor_format.return_value = trt.TensorFormat.LINEAR
    engine.get_tensor_dtype.return_value = SimpleNamespace(name="FLOAT")
    engine.get_aliased_input_tensor.return_value = None
    engine.get_tensor_profile_shape = lambda name, profile: [(rows, WIDTH) for rows in gpu.profiles[profile]]
    engine.create_execution_context = lambda strategy: Context(gpu)
    engine.create_runtime_config().create_runtime_cache().serialize.return_value = b""
    runners = []

    def load(graph=False, profiles=((0, 8, 1 << 20),), module="tensorrt"):
        trt.__name__ = module
        gpu.profiles, engine.num_optimization_profiles = profiles, len(profiles)
        (tmp_path / "a.engine").write_bytes(b"plan")
        runners.append(TrtRunner(library.Library(trt), [tmp_path / "a.engine", *run_settings.write(tmp_path, graph)]))
        return runners[-1]

    gpu.load = load
    yield gpu
    for runner in runners:
        runner.lanes.close()


def counted(rows):
    """What the engine makes of nothing in so many calls."""
    return np.repeat(np.arange(rows, dtype="f")[:, None], WIDTH, 1)


def grow(runner, steps, rows=0):
    x = counted(rows)
    for _ in range(steps):
        x = runner.call({"x": x}, ["y"])["y"]
    return x


def test_calls_at_one_shape_capture_once_and_then_only_copy_launch_and_wait(gpu):
    runner = gpu.load(graph=True)
    runner({"x": counted(4)})
    gpu.calls.clear()
    for value in range(10):
        assert runner({"x": counted(4) + value})["y"][:, 0].tolist() == [*range(value, value + 4), 4]
    needed = ["cuCtxSetCurrent", "cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync", "cuStreamSynchronize"]
    assert gpu.calls == dict.fromkeys(needed, 10)


def test_a_growing_cache_is_neither_copied_nor_waited_for_and_seldom_needs_memory(gpu):
    runner = gpu.load()
    cache = grow(runner, 1, rows=999)
    gpu.calls.clear()
    for _ in range(200):
        cache = runner.call({"x": cache}, ["y"])["y"]
    assert gpu.calls.keys() == {"cuCtxSetCurrent", "cuMemAlloc"}
    assert gpu.calls["cuMemAlloc"] <= 4
    assert (cache.to_host() == counted(1200)).all()


def test_a_loop_over_more_shapes_than_graphs_stops_capturing_and_a_busy_shape_still_gets_one(gpu):
    runner = gpu.load(graph=True)
    for _ in range(3):
        assert (grow(runner, 40).to_host() == counted(40)).all()
    assert gpu.calls["cuStreamBeginCapture"] == lanes.MOST_GRAPHS
    for _ in range(20):
        runner({"x": counted(99)})
    assert gpu.calls["cuStreamBeginCapture"] == lanes.MOST_GRAPHS + 1


def test_a_shape_that_cannot_be_captured_runs_plainly_and_the_log_has_the_cause(gpu, monkeypatch, capsys):
    execute = Context.execute_async_v3
    monkeypatch.setattr(Context, "execute_async_v3", lambda self, on: on not in gpu.captures and execute(self, on))
    runner = gpu.load(graph=True)
    for _ in range(3):
        assert (runner({"x": counted(2)})["y"] == counted(3)).all()
    assert capsys.readouterr().err == "This shape runs without a CUDA graph: TensorRT cannot run the engine\n"


def test_idle_memory_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr("pytest_gpt.backends.trt.memory._SPARE_BYTES", 0)
    runner = gpu.load()
    for rows in range(100, 4000, 50):
        runner({"x": counted(rows)})
    one_call = 2 * counted(4000).nbytes
    assert sum(block.nbytes for block in gpu.memory.values()) < 2.5 * one_call


@pytest.mark.parametrize("graph", [False, True])
def test_an_output_is_the_callers_until_it_lets_go_even_after_the_close(gpu, graph):
    runner = gpu.load(graph)
    held = [runner.call({"x": counted(3) + value}, ["y"])["y"] for value in range(5)]
    runner.close()
    assert [np.asarray(array)[0, 0] for array in held] == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="closed"):
        runner({"x": held[0]})
    del held
    assert len(gpu.memory) == 0


def test_lent_memory_is_used_again_only_after_a_wait_for_the_device(gpu):
    runner, pointers = gpu.load(), []
    while not gpu.calls["cuCtxSynchronize"]:
        assert len(set(pointers)) == len(pointers) < 100
        pointers.append(grow(runner, 1, rows=50).__cuda_array_interface__["data"][0])
    assert grow(runner, 1, rows=50).pointer in pointers


@pytest.mark.parametrize("graph", [False, True])
def test_poison_shows_an_output_that_was_not_written(gpu, graph):
    runner = gpu.load(graph)
    runner({"x": counted(2)})
    gpu.writes = False
    assert np.isnan(runner.call({"x": counted(2)}, poison=True)["y"]).all()


def test_each_call_gets_the_profile_that_was_tuned_for_it(gpu):
    runner = gpu.load(profiles=[(1, 32, 32), (32, 32, 32), (1, 2, 4), (40, 40, 64)])
    for rows in (32, 20, 3, 50):
        assert (runner({"x": counted(rows)})["y"] == counted(rows + 1)).all()
    assert gpu.runs == [1, 0, 2, 3]
    with pytest.raises(ValueError, match=r'"x" has shape \(35, 64\).* or \(40, 64\) to \(64, 64\). Widen shapes='):
        runner({"x": counted(35)})


def test_calls_from_threads_overlap(gpu):
    runner = gpu.load()
    gpu.meanwhile = threading.Barrier(3, timeout=10).wait
    with ThreadPoolExecutor(3) as threads:
        grown = list(threads.map(lambda rows: grow(runner, 5, rows), [1, 10, 20]))
    assert [array.to_host()[:, 0].tolist() for array in grown] == [list(range(rows)) for rows in (6, 15, 25)]


def test_tensorrt_rtx_is_given_one_call_of_an_engine_at_a_time(gpu):
    runner, barrier = gpu.load(module="tensorrt_rtx"), threading.Barrier(2, timeout=0.1)
    gpu.meanwhile = barrier.wait
    with ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(runner, {"x": counted(1)}) for _ in range(2)]
    assert [type(call.exception()) for call in calls] == [threading.BrokenBarrierError] * 2


def test_calls_take_turns_where_there_is_no_room_for_another_lane():
    spare = [MagicMock()]
    few = lanes.Lanes(spare.pop)
    only = few.take()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(few.take)
        with pytest.raises(concurrent.futures.TimeoutError):
            waiting.result(0.05)
        few.give_back(only)
        assert waiting.result(10) is only


def test_an_array_on_another_gpu_is_refused(gpu):
    interface = {"data": (256, False), "shape": (1, WIDTH), "typestr": "<f4"}
    for array in (
        SimpleNamespace(is_cuda=True, get_device=lambda: 1),
        SimpleNamespace(__cuda_array_interface__=interface, __dlpack_device__=lambda: (2, 1)),
    ):
        with pytest.raises(ValueError, match="is on GPU 1, and the engine runs on GPU 0"):
            on_device(array)
    gpu.device = 1
    with pytest.raises(ValueError, match="is on GPU 1"):
        gpu.load()({"x": on_device(SimpleNamespace(__cuda_array_interface__=interface))})
