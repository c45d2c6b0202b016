"""Small graphs on a real GPU."""

import hashlib
import importlib.util
import json
import subprocess
import sys

import pytest

from pytest_gpt.worker.client import Worker
from pytest_gpt.worker.server import Server

from support import parsed


def on_gpu(project, **keywords):
    project.declare(**{"backend": None, "routes": None, **keywords})


def test_the_same_guard_with_auto_takes_the_gpu_and_never_passes_on_the_cpu(project, gpu, monkeypatch):
    on_gpu(
        project,
        routes=repr({"tensorrt": "-precision=[fp32|fp16|bf16|int8] -cuda:graph=[off|on]", "onnxruntime": None}),
        search='"fast"',
        max_memory_mb=50,
    )
    run = project.run("--trt-update", "-v").passes("backend auto is tensorrt", f"update on {gpu.target}")
    assert set(run.statuses().values()) == {"ok"}
    assert all(trial["log"] for trial in run.guard["trials"])
    assert "compute capability" in project.pin["matched"]["platform"]["device"]
    assert "CUDA" in project.pin["matched"]["platform"]["driver"]
    assert 0 < project.run().passes().guard["footprint"]["memory_mb"] < 50
    project.run("--trt-replay").passes()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.run().fails("unavailable", f"on {gpu.target}, and this machine has that device", "no GPU can be used")


GRAPHS = {
    "types": (
        """g (int64[n] a, bool[n] b, bfloat16[n] c, float16[n] d, int32[n] e, uint8[n] f) =>
             (int64[n] u, bool[n] v, bfloat16[n] w, float16[n] x, int32[n] y, float[n] z) {
           u = Add (a, a)  v = Not (b)  w = Identity (c)  x = Neg (d)  y = Mul (e, e)  z = Cast <to = 1> (f) }""",
        "[dict(a=[2**40 + 1] * n, b=[False] * n, c=[1.5] * n, d=[2.5] * n, e=[3] * n, f=[200] * n) for n in (1, 3)]",
    ),
    "scalars": (
        "g (float x, float[2] v) => (float y) { s = ReduceSum <keepdims = 0> (v)  y = Mul (s, x) }",
        '{"x": 3, "v": [1, 2]}',
    ),
    "shape_tensor": (
        "g (float[1, 1] x, int64[2] size) => (float[a, b] y) { y = Expand (x, size) }",
        '[{"x": [[7]], "size": size} for size in ([2, 3], [5, 1])]',
    ),
    "an_input_as_output": (
        "g (float[n, 2] x) => (float[n, 2] x, float[n, 2] y) { y = Neg (x) }",
        '[{"x": [[1, 2]] * n} for n in (1, 3)]',
    ),
    "data_dependent": (
        "g (float[4] x) => (int64[1, k] y) { y = NonZero (x) }",
        '[{"x": x} for x in ([0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1])]',
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_awkward_tensors_match_onnx_runtime_exactly(project, gpu, name):
    if name == "data_dependent" and "rtx" in gpu.runtime:
        pytest.skip("TensorRT-RTX builds no operator whose output's shape depends on the data")
    graph, data = GRAPHS[name]
    project.model(parsed(graph))
    on_gpu(project, data=data, tolerance='Tolerance("lInf", 0)')
    project.run("--trt-update").passes()


def test_outputs_can_come_through_the_allocator_that_data_dependent_shapes_need(project):
    body = """
        from pytest_gpt.backends.trt import context

        monkeypatch.setattr(context, "_depends_on_data", lambda shape: True)
        for rows in (2, 16, 1):
            assert (trt_engine(x=support.batch(0, rows))["y"] == -support.batch(0, rows)).all()
    """
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Neg (x) }"))
    on_gpu(project, body=body, arguments="trt_engine, monkeypatch", shapes='{"x": ((1, 32), (8, 32), (16, 32))}')
    project.run("--trt-tune", subprocess=True).passes()


def test_cuda_tensors_are_read_in_place_and_a_shape_outside_the_profile_is_explained(project):
    if not importlib.util.find_spec("torch"):  # An import here would be undone by pytester, and cannot be repeated.
        pytest.skip("torch is not installed")
    body = """
        import torch
        from pytest_gpt.backends.trt.cuda import Stream

        expected = trt_engine(x=support.batch(5))["y"]
        with pytest.raises(ValueError, match="Widen shapes="):
            trt_engine(x=support.batch(5, 99))
        monkeypatch.delattr(Stream, "upload")
        tensor = torch.from_numpy(support.batch(5)).cuda()
        assert (trt_engine(x=tensor)["y"] == expected).all()
        assert (trt_engine(x=tensor.T.contiguous().T)["y"] == expected).all()
    """
    shapes = '{"x": ((1, 32), (8, 32), (16, 32))}'
    on_gpu(project, body=body, arguments="trt_engine, monkeypatch", shapes=shapes, routes='"-cuda:graph=on"')
    project.run("--trt-tune", subprocess=True).passes()


def test_a_route_that_cannot_be_parsed_or_runs_out_of_memory_costs_only_itself(project):
    huge = "g (float[8, 32] x) => (float[a, b, 8, 32] y) <int64[4] n = {20000, 20000, 8, 32}> { y = Expand (x, n) }"
    project.model(parsed(huge), "huge.onnx")
    project.model(parsed("g (float[8, 32] x) => (float[8, 32] y) { y = NoSuchOperator (x) }"), "unknown.onnx")
    on_gpu(
        project,
        model='{name: name + ".onnx" for name in ("model", "unknown", "huge")}',
        routes='"-precision=[fp32|fp16] -model=[model|unknown|huge]"',
        search='"fast"',
    )
    run = project.run("--trt-tune", "-v").passes()
    assert list(run.statuses().values()) == ["ok", "crashed", "crashed", "ok"]
    assert "NoSuchOperator" in run.guard["trials"][1]["message"]


def test_a_new_driver_warns_and_an_engine_that_no_longer_loads_is_stale(project):
    on_gpu(project)
    project.run("--trt-update").passes()
    project.edit_pin({"driver": "1.0 (CUDA 1.0)"}, latency_ms={"8x32": 1000})
    project.run("-v").passes("changed since the pin: driver 1.0 (CUDA 1.0) ->", "a recorded time is weaker")
    project.edit_pin(latency_ms={"8x32": 1e-5})
    project.run().fails("slower", "recorded with")
    project.run("-o", "trt_stale_on=driver").fails("stale", "driver 1.0")

    content = b"\0" * 16 + project.engine_path.read_bytes()[16:]
    name = f"{hashlib.sha256(content).hexdigest()}.engine"
    project.engine_path.with_name(name).write_bytes(content)
    project.edit_pin(engine=[{"file": name, "bytes": len(content)}], latency_ms={"8x32": 1000})
    project.run().fails("stale", "TensorRT cannot load the engine: ")
    project.edit_pin({"runtime": "tensorrt 1.0"})
    project.run().fails("stale", "tensorrt 1.0 ->", "TensorRT cannot load the engine: ")
    project.run("--trt-update", "--trt-accept").passes()


def test_a_saved_plan_and_its_tuning_cache_become_a_pin(project):
    on_gpu(project, routes='"-precision=[fp16]"', search='"full"')
    project.run("--trt-tune", "--trt-keep-engines=kept").passes()
    (index,) = project.path.glob("kept/*/routes.json")
    plan = index.with_name(json.loads(index.read_text())["routes"]["-precision=fp16"])
    on_gpu(project, routes='"-precision=[fp16] -cuda:graph=on"')
    lines = [
        {"tuning_expr": "-precision=[fp16]", "argv": ["trtexec"], "files": {"save_engine": f"/elsewhere/{plan.name}"}},
        {"iter": 0, "build_route": "-precision=fp16", "crash": False, "error_message": "", "gpu_time": 0.1},
    ]
    index.with_name("cache.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    command = [sys.executable, "-m", "pytest_gpt", "import", index.with_name("cache.json"), "test_guard.py"]
    assert subprocess.run(command, check=False).returncode == 0
    assert project.engine_path.read_bytes() == plan.read_bytes()
    assert (project.pin["route"], len(project.pin["engine"])) == ("-precision=fp16 -cuda:graph=on", 2)
    project.run().passes()


def test_kernels_that_a_builder_compiled_serve_the_worker_that_times(project, gpu, monkeypatch):
    if "rtx" not in gpu.runtime:
        pytest.skip("only TensorRT-RTX compiles as it loads")
    ask, adopted = Worker.ask, []

    def watched(worker, method, *arguments, **keywords):
        adopted.extend(arguments[1:] * (method is Server.adopt))
        return ask(worker, method, *arguments, **keywords)

    monkeypatch.setattr(Worker, "ask", watched)
    on_gpu(project, routes='"-precision=[fp32|fp16|bf16] -cuda:graph=[off|on]"', search='"full"')
    assert set(project.run("--trt-tune").passes().statuses().values()) == {"ok"}
    assert len(adopted) == 5
