import importlib.util
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt import GuardFailed, Tolerance, load, tune
from pytest_gpt.backends.openvino import precision
from pytest_gpt.backends.openvino.backend import OpenVinoBackend
from pytest_gpt.core.arrays import Span
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx.precision.knobs import FUSED
from pytest_gpt.testing import BackendContract

from support import ONE_THREAD, batch, mlp, model_of, parsed, runtime

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")


@pytest.fixture(scope="module", autouse=True)
def openvino():
    """Imported before pytester takes its snapshot of the modules."""
    return importlib.import_module("openvino")


class TestOpenVino(BackendContract):
    backend = "openvino"
    tolerance = Tolerance("lInf", 1e-4)


def test_fp32_is_fp32_and_an_export_keeps_its_bf16(project, openvino):
    if "BF16" not in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        pytest.skip("this CPU has no bf16")
    keywords = {"model": "model.onnx", "data": "data", "backend": "openvino"}
    exact, rough = tune(**keywords, routes="-precision=[fp32|bf16]", tolerance=Tolerance("lInf", 1e-4)).trials
    assert (exact.status, rough.status) == ("ok", "inaccurate")
    tune(**keywords, engine="model.onnx", tolerance=Tolerance("lInf", 1e-4)).export("fp32")
    tune(**keywords, routes="-precision=bf16", tolerance=Tolerance("cos", 0.01)).export("bf16")
    with load("fp32") as wide, load("bf16") as narrow:
        assert 1e-4 < abs(wide(x=batch(0))["y"] - narrow(x=batch(0))["y"]).max() < 0.1
    own = tune(**keywords, engine="bf16/engine.xml", tolerance=Tolerance("cos", 0.01))
    assert own.loss == pytest.approx(json.loads(Path("bf16/pin.json").read_text())["loss"], rel=0.01)


def test_a_replay_gives_the_same_bytes_and_outputs_keep_their_names(project):
    graph = (
        "g (float[n, 32] x) => (float[n, 32] z, float[n, 32] y) { a = Relu (x)  z = Identity (a)  y = Identity (a) }"
    )
    project.model(parsed(graph))
    body = "assert set(trt_engine(x=support.batch(0))) == {'y', 'z'}"
    project.pinned(body=body, backend='"openvino"', routes='"-openvino:INFERENCE_NUM_THREADS=1"')
    assert project.pin["engine_names"] == ["engine.xml", "engine.bin"]
    project.run("--trt-replay", "-v").passes("byte for byte")


@pytest.mark.parametrize(
    "route",
    [
        "-precision=int8",
        "-precision=int8 -int8:mode=dynamic",
        "-precision=int8 -int8:smooth=0.5 -precision:rest=bf16 -precision:first=fp32",
        "-precision=fp8",
    ],
)
def test_quantised_routes_lose_a_little_and_build_to_the_same_bytes(project, route):
    keywords = {"model": "model.onnx", "data": "data", "backend": "openvino", "groups": {"first": "/first/*"}}
    results = [tune(**keywords, routes=route, tolerance=Tolerance("cos", 0.05)) for _ in range(1 + ("rest" in route))]
    assert 1e-7 < results[0].loss < 0.05
    assert not [warning for warning in results[0].warnings if "unchanged" in warning]
    exports = [result.export(f"export{index}") for index, result in enumerate(results)]
    assert len({(folder / "engine.xml").read_bytes() for folder in exports}) == 1


def test_several_backends_race_and_the_others_are_named(project):
    project.model(chain(40), "slow.onnx")
    project.model(chain(1), "model.onnx")
    keywords = {"model": {"fast": "model.onnx", "slow": "slow.onnx"}, "tolerance": Tolerance("cos", 0.01)}
    routes = {"onnxruntime": f"-model=slow {ONE_THREAD}", "openvino": "-openvino:INFERENCE_NUM_THREADS=1"}
    backends = ["tensorrt", "onnxruntime", "openvino"]
    data = iter([np.random.default_rng(0).normal(size=(256, 128)).astype("f")])
    result = tune(**keywords, data=data, backend=backends, routes={"tensorrt": None, **routes})
    if "tensorrt: unavailable" not in str(result):
        pytest.skip("a GPU took part")
    assert result.backend == "openvino"
    assert "onnxruntime: its winner takes" in str(result)
    with load(result.export("deploy")) as engine:
        assert engine(x=np.ones((1, 128), "f"))["y"].shape == (1, 128)


def test_several_backends_and_a_mistake_or_no_winner(project):
    keywords = {"model": "model.onnx", "data": "data", "backend": ("onnxruntime", "openvino")}
    with pytest.raises(ValueError, match="openvino has no knob -ort:intra_op_num_threads"):
        tune(**keywords, routes=ONE_THREAD, tolerance=Tolerance("cos", 0.01))
    with pytest.raises(GuardFailed, match="openvino: inaccurate, no route passes"):
        tune(**keywords, routes="-precision=int8", tolerance=Tolerance("lInf", 1e-6))
    project.declare(backend=repr(keywords["backend"]))
    project.run("--trt-tune").fails("invalid", "a guard has one backend")


def chain(length):
    """The same function at any length."""
    weights = {f"w{index}": np.eye(128, dtype="f") for index in range(length)}
    names = ["x", *(f"h{index}" for index in range(length - 1)), "y"]
    nodes = [helper.make_node("MatMul", [names[index], f"w{index}"], [names[index + 1]]) for index in range(length)]
    kind = (TensorProto.FLOAT, ["n", 128])
    return model_of(nodes, {"x": kind}, {"y": kind}, weights)


def test_an_own_engine_brings_its_weights_and_must_give_every_reference(project):
    project.model(mlp(), "own.onnx", save_as_external_data=True, location="own.data")
    keywords = {"engine": "own.onnx", "backend": "openvino", "tolerance": Tolerance("cos", 0.01)}
    with pytest.raises(ValueError, match='"z", which the engine neither needs nor returns'):
        tune(**keywords, data=dict.fromkeys("xyz", batch(0)))


def test_an_own_engine_brings_the_weights_of_its_constant_nodes(tmp_path):
    weight = numpy_helper.from_array(batch(1, 32), "w")
    nodes = [helper.make_node("Constant", [], ["w"], value=weight), helper.make_node("MatMul", ["x", "w"], ["y"])]
    kind = (TensorProto.FLOAT, ["n", 32])
    model = model_of(nodes, {"x": kind}, {"y": kind})
    onnx.save(model, tmp_path / "own.onnx", save_as_external_data=True, location="own.data", convert_attribute=True)
    assert OpenVinoBackend().engine_files(tmp_path / "own.onnx") == [tmp_path / "own.onnx", tmp_path / "own.data"]


def built(model, route, folder, spans=None):
    onnx.save(model, folder / "source.onnx")
    return runtime("openvino").build(Job(folder / "source.onnx", route, {}, spans or {}, [], folder, folder))


def test_a_graph_whose_ir_does_not_read_back_stays_onnx_and_keeps_its_properties(tmp_path):
    model = parsed("""g (float[1, n, 32] q, float[1, n, 16] k, float[1, n, 16] v, float[1, 1, p, 16] old_k,
        float[1, 1, p, 16] old_v, int32[1] last, int32 total) => (float[1, n, 32] y, float[1, 1, t, 16] new_k,
        float[1, 1, t, 16] new_v) { y, new_k, new_v = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1> (q, k, v, old_k, old_v, last, total) }""")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    engine = built(model, {"-openvino:NUM_STREAMS": "2"}, tmp_path)
    (tmp_path / "unpacked").mkdir()
    compiled = OpenVinoBackend()._compiled(engine.unpack(tmp_path / "unpacked"))
    assert str(compiled.get_property("NUM_STREAMS")) == "2"
    assert [port.get_any_name() for port in compiled.outputs] == ["y", "new_k", "new_v"]


def test_an_input_with_a_default_stays_an_input_if_the_samples_give_it(tmp_path):
    model = parsed("g (float[2] x, float[1] t = {1}) => (float[2] y) { y = Div (x, t) }")
    engine = built(model, {}, tmp_path, {"x": Span([2], [2], [2]), "t": Span([1], [1], [1])})
    (tmp_path / "unpacked").mkdir()
    run = OpenVinoBackend().load(engine.unpack(tmp_path / "unpacked"))
    assert run({"x": np.ones(2, "f"), "t": np.full(1, 4, "f")})["y"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize(("capabilities", "hint"), [(["FP32", "FP16"], "f16"), (["FP32", "BF16"], "f32")])
def test_fp16_is_used_and_tried_where_the_cpu_has_it(tmp_path, capabilities, hint):
    onnx.save(mlp(), tmp_path / "model.onnx")
    core = SimpleNamespace(get_property=lambda device, name: capabilities)
    job = Job(tmp_path / "model.onnx", {"-precision": "fp16", FUSED: "on"}, {}, {}, [], tmp_path, tmp_path)
    assert precision.apply(job, core) == (job.model, hint)
    assert ({"-precision": "fp16"} in precision.recipes(core)) == (hint == "f16") == (not job.notes)


def test_an_export_loads_without_pytest_onnx_or_another_runtime(project):
    tune(model="model.onnx", data="data", backend="openvino", tolerance=Tolerance("cos", 0.01)).export("deploy")
    script = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "onnx", "torch", "onnxruntime"]))
import numpy, pytest_gpt
numpy.save("y.npy", pytest_gpt.load("deploy")(numpy.load("data/0.npz"))["y"])"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.load("y.npy").shape == (8, 32)


def exported(route):
    keywords = {"model": "model.onnx", "data": "data", "backend": "openvino", "tolerance": Tolerance("cos", 0.01)}
    return tune(**keywords, routes=route).export("deploy")


def compiled_with(engine, name):
    return str(engine._runner.inner._function.request.get_compiled_model().get_property(name))


def test_a_value_that_the_route_names_holds_under_any_hint_and_threads_can_be_overridden(project):
    exported("-openvino:PERFORMANCE_HINT=THROUGHPUT -openvino:NUM_STREAMS=1 -openvino:INFERENCE_NUM_THREADS=2")
    with load("deploy") as as_tuned, load("deploy", threads=1) as narrow:
        assert compiled_with(as_tuned, "NUM_STREAMS") == compiled_with(narrow, "INFERENCE_NUM_THREADS") == "1"


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two streams need two cores")
def test_overlapping_calls_each_have_a_request_and_their_own_outputs(project, openvino, monkeypatch):
    with load(exported("-openvino:NUM_STREAMS=2")) as engine, ThreadPoolExecutor(3) as threads:
        samples = [{"x": batch(seed, rows=1 + seed % 2)} for seed in range(9)]
        expected = [engine(sample)["y"].tolist() for sample in samples]
        infer, together = openvino.InferRequest.infer, threading.Barrier(3, timeout=20)

        def infer_and_meet(*arguments, **keywords):
            results = infer(*arguments, **keywords)
            together.wait()
            return results

        monkeypatch.setattr(openvino.InferRequest, "infer", infer_and_meet)
        assert [outputs["y"].tolist() for outputs in list(threads.map(engine, samples))] == expected


@pytest.fixture
def running_sum(project, openvino):
    """An IR that adds up its inputs, and the keywords that check it."""
    ops = importlib.import_module("openvino.opset13")
    x, before = (ops.parameter([1, 32], np.float32, name=name) for name in ("x", "before"))
    after = ops.add(x, before)
    y = ops.negative(after)
    for node, name in ((x, "x"), (before, "before"), (after, "after"), (y, "y")):
        node.output(0).get_tensor().set_names({name})
    model, passes = openvino.Model([y, after], [x, before]), importlib.import_module("openvino.passes")
    manager = passes.Manager()
    manager.register_pass(passes.MakeStateful({"before": "after"}))
    manager.run_passes(model)
    openvino.save_model(model, "sum.xml")
    for index in range(4):
        project.sample(index, x=batch(index, 1), y=-batch(index, 1))
    return {"engine": "sum.xml", "data": "data", "backend": "openvino", "tolerance": Tolerance("lInf", 1e-5)}


def test_an_engine_with_state_keeps_it_until_it_is_reset(running_sum):
    ones = np.ones((1, 32), "f")
    with load(tune(**running_sum).export("deploy")) as engine:
        assert (engine.inputs["x"].shape, engine.outputs["y"].dtype) == ((1, 32), "f4")
        sums = [engine(x=ones)["y"] for _ in range(3)]
        engine.reset()
        sums.append(engine(x=ones)["y"])
    assert [one[0, 0] for one in sums] == [-1, -2, -3, -1]


def test_trt_engine_can_be_reset(project, running_sum):
    body = """
        ones = np.ones(trt_engine.inputs["x"].shape, trt_engine.outputs["y"].dtype)
        assert [trt_engine(x=ones)["y"][0, 0] for _ in range(2)] == [-1, -2]
        trt_engine.reset()
        assert trt_engine(x=ones)["y"][0, 0] == -1"""
    project.pinned(body=body, model=None, routes=None, engine='"sum.xml"', backend='"openvino"')
    project.run().passes()


def test_scalar_empty_and_read_only_inputs_are_taken_and_left_alone(tmp_path):
    model = parsed("""g (float[n, 32] x, float[m, 32] past, float k) => (float[r, 32] y, float[n, 32] same) {
        a = Relu (x)  b = Concat <axis = 0> (past, a)  y = Mul (b, k)  same = Identity (x) }""")
    samples = [{"x": batch(rows), "past": batch(0, rows), "k": np.array(rows + 2, "f")} for rows in (0, 2, 1)]
    result = tune(model=model, data=samples, backend="openvino", tolerance=Tolerance("lInf", 1e-5))
    for array in samples[1].values():
        array.flags.writeable = False
    with load(result.export(tmp_path / "deploy")) as engine:
        results = [engine(sample) for sample in samples]
    for rows, sample, outputs in zip((0, 2, 1), samples, results, strict=True):
        assert np.allclose(outputs["y"], np.concatenate([batch(0, rows), batch(rows).clip(0)]) * (rows + 2))
        assert np.array_equal(sample["x"], batch(rows))
        assert not np.shares_memory(outputs["same"], sample["x"])
