"""Plans with features that our own builds never have, and the memory that the runner hands to TensorRT."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from pytest_gpt.backends.trt import library
from pytest_gpt.core.engine import Engine
from pytest_gpt.data.device import on_device

from support import parsed, runtime


class Plans:
    def __init__(self, path, stack):
        self.path, self.stack, self.library = path, stack, library.current()
        self.trt = self.library.trt
        self.builder = self.trt.Builder(self.library.logger)
        self.config = self.builder.create_builder_config()
        self.network = self.library.network(self.builder)

    def parse(self, graph, **spans):
        self.parser = self.trt.OnnxParser(self.network, self.library.logger)
        assert self.parser.parse(parsed(graph).SerializeToString())
        if spans:
            profile = self.builder.create_optimization_profile()
            for name, (low, high) in spans.items():
                profile.set_shape(name, low, high, high)
            self.config.add_optimization_profile(profile)

    def load(self):
        if not self.path.exists():
            self.path.write_bytes(memoryview(self.builder.build_serialized_network(self.network, self.config)))
        return runtime("tensorrt").load(Engine.of([self.path]), [], self.stack).inner


@pytest.fixture
def plans(tmp_path):
    with ExitStack() as stack:
        yield Plans(tmp_path / "plan.engine", stack)


def test_the_gpu_has_the_name_and_the_id_that_nvml_gives_it(gpu):
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByUUID(runtime("tensorrt").device().lock)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    assert gpu.device == f"{pynvml.nvmlDeviceGetName(handle)} (compute capability {major}.{minor})"


@pytest.mark.parametrize(("given", "returned"), [("HWC8", "LINEAR"), ("LINEAR", "HWC8"), ("CHW2", "HWC8")])
def test_padded_formats_take_and_give_plain_arrays(plans, gpu, given, returned):
    if given == "HWC8" and gpu.runtime.startswith("tensorrt_rtx 1.4"):
        pytest.skip("TensorRT-RTX 1.4 reads this input without the padding that its own strides state")
    plans.parse("g (float16[n, 3, 4, 5] x) => (float16[n, 3, 4, 5] y) { y = Neg (x) }", x=[(1, 3, 4, 5), (4, 3, 4, 5)])
    plans.network.get_input(0).allowed_formats = 1 << int(getattr(plans.trt.TensorFormat, given))
    plans.network.get_output(0).allowed_formats = 1 << int(getattr(plans.trt.TensorFormat, returned))
    runner = plans.load()
    assert [runner.plan.engine.get_tensor_format(name).name for name in "xy"] == [given, returned]
    for rows in (4, 1):
        x = np.arange(rows * 60, dtype=np.float16).reshape(rows, 3, 4, 5)
        assert runner({"x": x})["y"].tolist() == (-x).tolist()
        assert runner.time_once({"x": x}).ms > 0


def test_a_kv_cache_is_updated_in_a_copy_of_the_callers_tensor(plans):
    torch, trt, network = pytest.importorskip("torch"), plans.trt, plans.network
    if not hasattr(network, "add_kv_cache_update"):
        pytest.skip("this TensorRT has no layer for a KV cache")
    shapes = {"cache": (trt.float16, (1, 2, 8, 16)), "new": (trt.float16, (1, 2, 1, 16)), "at": (trt.int32, (1,))}
    layer = network.add_kv_cache_update(*(network.add_input(n, *t) for n, t in shapes.items()), trt.KVCacheMode.LINEAR)
    layer.get_output(0).name = "updated"
    network.mark_output(layer.get_output(0))
    cache, expected = torch.ones(1, 2, 8, 16, dtype=torch.float16, device="cuda"), np.ones((1, 2, 8, 16))
    expected[:, :, 3] = 7
    outputs = plans.load()({"cache": on_device(cache), "new": np.full((1, 2, 1, 16), 7), "at": np.array([3])})
    assert outputs["updated"].tolist() == expected.tolist()
    assert (cache == 1).all()


def test_a_tensor_at_an_odd_address_is_copied(plans):
    torch = pytest.importorskip("torch")
    plans.parse("g (float[64] x) => (float[64] y) { y = Neg (x) }")
    runner, x = plans.load(), torch.arange(68.0, device="cuda")[4:]
    assert runner({"x": on_device(x)})["y"].tolist() == (-x).tolist()
    assert runner.lanes.all[0]._contexts[0].trt_context.get_tensor_address("x") % 256 == 0


def test_a_later_call_leaves_an_earlier_ones_shape_output_alone(plans):
    x = plans.network.add_input("x", plans.trt.float32, (-1, 2))
    outputs = {"size": plans.network.add_shape(x).get_output(0), "y": plans.network.add_identity(x).get_output(0)}
    for name, tensor in outputs.items():
        tensor.name = name
    plans.network.mark_output_for_shapes(outputs["size"])
    plans.network.mark_output(outputs["y"])
    profile = plans.builder.create_optimization_profile()
    profile.set_shape("x", (1, 2), (4, 2), (8, 2))
    plans.config.add_optimization_profile(profile)
    runner = plans.load()
    sizes = [runner({"x": np.ones((rows, 2))})["size"] for rows in (3, 5, 8)]
    assert [size.tolist() for size in sizes] == [[3, 2], [5, 2], [8, 2]]


def test_each_call_gets_the_profile_that_fits(plans):
    plans.parse("g (float[n, 2] x) => (float[n, 2] y) { y = Neg (x) }", x=[(1, 2), (4, 2)])
    profile = plans.builder.create_optimization_profile()
    profile.set_shape("x", (8, 2), (8, 2), (16, 2))
    plans.config.add_optimization_profile(profile)
    runner = plans.load()
    for rows in (9, 2, 16, 4):
        assert runner({"x": np.ones((rows, 2))})["y"].tolist() == [[-1, -1]] * rows
    with pytest.raises(ValueError, match=r"shape \(6, 2\).* \(1, 2\) to \(4, 2\) or \(8, 2\) to \(16, 2\)"):
        runner({"x": np.ones((6, 2))})


def test_a_profile_is_chosen_by_the_values_of_a_shape_input_too(plans):
    plans.parse("g (float[1] x, int64[1] size) => (float[n] y) { y = Expand (x, size) }")
    for least, greatest in ((1, 4), (8, 16)):
        profile = plans.builder.create_optimization_profile()
        profile.set_shape_input("size", [least], [greatest], [greatest])
        plans.config.add_optimization_profile(profile)
    runner = plans.load()
    for size in (9, 2, 16, 9):
        assert runner({"x": np.ones(1), "size": np.array([size])})["y"].tolist() == [1] * size


def test_loads_run_in_threads_of_their_own_and_take_an_empty_input(plans):
    graph = "g (float[n, 2] past, float[1, 2] x) => (float[m, 2] y) { y = Concat <axis = 0> (past, x) }"
    plans.parse(graph, past=[(0, 2), (8, 2)])

    def grow(runner):
        past = np.zeros((0, 2), np.float32)
        assert runner.timer({"past": past, "x": np.ones((1, 2))})().ms > 0
        for step in range(4):
            past = runner({"past": past, "x": np.full((1, 2), step)})["y"]
        return past[:, 0].tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(grow, [plans.load() for _ in range(3)])) == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("allowed", [False, True])
def test_only_the_environment_allows_host_code(plans, monkeypatch, allowed):
    monkeypatch.setenv(library.HOST_CODE, str(int(allowed)))
    plans.parse("g (float[4] x) => (float[4] y) { y = Neg (x) }")
    assert plans.load().plan.runtime.engine_host_code_allowed is allowed
