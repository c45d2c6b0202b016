"""`export --layout=triton`: which backend each engine gets, and what a real server then answers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.core.problem import Problem
from pytest_gpt.serving.triton import config, plan
from pytest_gpt.store import pin_json

from store.helpers import command
from support import ONE_THREAD, batch, mlp, parsed

NOT_IN_TRITON = f"{ONE_THREAD} -ort:enable_mem_reuse=off"
ODD = 'a "b" \\ }\n{x} größe'
SAMPLES = [{"x": batch(0, rows=1)}, {"x": batch(1, rows=3)}, {"x": batch(2, rows=8)}]
TOLERANCE = Tolerance("lInf", 0.1)


def exported(folder, model=None, data=SAMPLES, **keywords):
    """The folder of the repository's lone model."""
    keywords = {"tolerance": TOLERANCE, "backend": "onnxruntime", "routes": ONE_THREAD, **keywords}
    return tune(model=model or mlp(), data=data, **keywords).export(folder, layout="triton") / "model"


def parameters(config):
    return {key: value["string_value"] for key, value in config.get("parameters", {}).items()}


def dims(config):
    return {one["name"]: list(map(int, one["dims"])) for one in config["input"] + config["output"]}


# Native backends


def test_the_native_backend_gets_the_route_s_settings_and_the_checked_batches(tmp_path, config_of):
    routes = f"{ONE_THREAD} -ort:enable_mem_pattern=off -ort:graph_optimization_level=ORT_ENABLE_BASIC"
    model = exported(tmp_path / "models", routes=routes, determinism="batch")
    config = config_of(model)
    assert (config["backend"], config["max_batch_size"], config["dynamic_batching"]) == ("onnxruntime", 8, {})
    assert parameters(config) == {"intra_op_thread_count": "1", "enable_mem_pattern": "0"}
    assert config["optimization"] == {"graph": {"level": -1}}
    assert config["instance_group"] == [{"count": 1, "kind": "KIND_CPU"}]
    assert dims(config) == {"x": [32], "y": [32]}
    onnx.checker.check_model(model / "1" / config["default_model_filename"])
    with load(model / "1") as engine:
        assert engine(x=batch(0))["y"].shape == (8, 32)


@pytest.mark.parametrize(("knob", "backend"), [("off", "python"), ("on", "onnxruntime")])
def test_int8_is_native_only_if_it_cannot_saturate(tmp_path, config_of, knob, backend):
    routes = f"{ONE_THREAD} -precision=int8 -int8:reduce_range={knob}"
    config = config_of(exported(tmp_path / "models", routes=routes, tolerance=Tolerance("cos", 0.05)))
    assert config["backend"] == backend
    assert not config.keys() & {"max_batch_size", "dynamic_batching"}
    assert dims(config) == {"x": [-1, 32], "y": [-1, 32]}


@pytest.mark.parametrize(
    ("graph", "more"),
    [
        ("(float[n, 32] x) => (float[32, n] y) { y = Transpose (x) }", {}),
        ("(float[n, 32] x, float[32] b) => (float[n, 32] y) { y = Add (x, b) }", {"b": batch(5)[0]}),
        (
            "(float[n, 32] x) => (float[n, 32] y, float[1, 1] z) { y = Tanh (x)  z = ReduceMax (x) }",
            {},
        ),
    ],
)
def test_requests_are_not_joined_unless_all_rows_lie_on_the_first_axis(tmp_path, config_of, graph, more):
    data = [sample | more for sample in SAMPLES]
    config = config_of(exported(tmp_path / "models", parsed(f"g {graph}"), data, determinism="batch"))
    assert not config.keys() & {"max_batch_size", "dynamic_batching"}


def test_openvino_is_native_only_in_bf16(tmp_path, config_of):
    openvino = pytest.importorskip("openvino")
    assert config_of(exported(tmp_path / "fp32", backend="openvino", routes="-precision=fp32"))["backend"] == "python"
    # A route would get fp32 on a CPU without bf16, so the engine is made by hand.
    model = openvino.Core().read_model(mlp().SerializeToString())
    properties = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": "1"}
    model.set_rt_info(json.dumps({"format": 1, "properties": properties}), "pytest_gpt")
    openvino.save_model(model, tmp_path / "own.xml", compress_to_fp16=False)
    config = config_of(exported(tmp_path / "bf16", backend="openvino", routes=None, engine=tmp_path / "own.xml"))
    assert (config["backend"], config["default_model_filename"]) == ("openvino", "own.xml")
    assert parameters(config) == {"HINT_BF16": "YES", "INFERENCE_NUM_THREADS": "1"}


def test_a_plan_is_native_unless_it_is_of_tensorrt_rtx(project, config_of):
    project.pinned()
    for runtime, backend, kind in (("tensorrt", "tensorrt", "KIND_GPU"), ("tensorrt_rtx", "python", "KIND_CPU")):
        project.edit_pin({"backend": "tensorrt", "runtime": f"{runtime} 10"}, route="-precision=fp16")
        assert f"Triton's {backend} backend" in command(
            "export", "test_model", runtime, "--layout=triton", "--allow-stale"
        )
        config = config_of(project.path / runtime / "model")
        assert (config["backend"], config["instance_group"][0]["kind"]) == (backend, kind)


def test_state_and_optional_inputs_stay_with_load(project, config_of):
    project.pinned()
    (outline,) = project.pin["outlines"].values()
    for name, change in (("state", {"state": ["y"]}), ("optional", {"optional": {"x": ["0", "32"]}})):
        project.edit_pin(outlines={"default": outline | change})
        command("export", "test_model", name, "--layout=triton", "--allow-stale")
        config = config_of(project.path / name / "model")
        assert (config["backend"], "optional" in config["input"][0]) == ("python", name == "optional")


def test_a_loop_that_needs_an_engine_s_own_state_is_refused(project):
    pytest.importorskip("openvino")
    project.pinned(backend='"openvino"', routes='"-precision=fp32"')
    stored = pin_json.decode(project.pin_path.read_bytes(), "pin")
    (project.path / "engine.xml").write_text('<layer id="1" name="sum" type="ReadValue"/>')
    assert plan.make(stored, "", project.path).backend == "python"
    with pytest.raises(Problem, match="all of Triton's clients would share"):
        plan.make(replace(stored, matched=replace(stored.matched, run="generate")), "", project.path)


# The ways in


def test_both_commands_say_what_they_chose_and_why(project):
    project.pinned(routes=repr(NOT_IN_TRITON))
    text = command("export", "test_model", "models", "--layout=triton")
    assert "python backend around load(), since Triton's config cannot hold -ort:enable_mem_reuse=off" in text
    assert 'Dynamic batching is off, since the guard lacks determinism="batch"' in text
    assert "tritonserver --model-repository=models" in text
    options = ["--data=data", "--tolerance=cos:0.01", "--backend=onnxruntime", f"--routes={ONE_THREAD}"]
    text = command("tune", "model.onnx", *options, "--determinism=batch", "--output=tuned", "--layout=triton")
    assert "Dynamic batching is on, up to 8 rows" in text
    assert [path.name for path in (project.path / "tuned").iterdir()] == ["model"]


def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch):
    result = tune(model=mlp(), data=SAMPLES, tolerance=TOLERANCE, backend="onnxruntime", routes=ONE_THREAD)
    with pytest.raises(ValueError, match='layout must be "plain" or "triton", not \'trition\''):
        result.export(tmp_path / "new/models", layout="trition")
    monkeypatch.delitem(config.TYPES, "float32")
    with pytest.raises(ValueError, match='Triton has no type for "x"'):
        result.export(tmp_path / "new/models", layout="triton")
    assert list(tmp_path.iterdir()) == []


# A real server


def of_odd_kinds():
    model = parsed("""g (float scale, bfloat16[n, 2] half) => (bfloat16[n, 2] copy, float total) {
        wide = Cast <to = 1> (half)  scaled = Mul (wide, scale)
        copy = Cast <to = 16> (scaled)  total = ReduceSum <keepdims = 0> (scaled) }""")
    model.graph.input[0].name = model.graph.node[1].input[1] = ODD
    return model


def generate(engines, sample):
    cache = engines["encoder"](x=sample["x"])["y"]
    for _ in range(2):
        cache = engines["decoder"](cache=cache)["longer"]
    return {"states": cache}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, packages):
    """Several exports as one repository, each model under a name of its own."""
    home = tmp_path_factory.mktemp("served")
    models = home / "models"
    decoder = parsed(
        "g (float[n, 32] cache) => (float[m, 32] longer) { t = Tanh (cache)  longer = Concat <axis = 0> (cache, t) }"
    )
    keywords = {"tolerance": TOLERANCE, "backend": "onnxruntime", "routes": NOT_IN_TRITON}
    tune(parts={"encoder": mlp(), "decoder": decoder}, run=generate, data=SAMPLES, **keywords).export(
        models, layout="triton"
    )

    weighted = parsed("""g (float[n, 32] x, float[n] weight) => (float[n, 32] y, float[n] top) {
        y = Tanh (x)  most = ReduceMax <axes = [1], keepdims = 0> (x)  top = Mul (most, weight) }""")
    data = [{**sample, "weight": sample["x"][:, 0]} for sample in SAMPLES]
    batched = exported(home / "a", weighted, data, routes=NOT_IN_TRITON, determinism="batch").rename(models / "batched")
    # So that requests are sure to meet: a batch then starts only when it is full.
    text = (batched / "config.pbtxt").read_text()
    shutil.copytree(batched, models / "waiting")
    waiting = "dynamic_batching { max_queue_delay_microseconds: 30000000 }"
    (models / "waiting/config.pbtxt").write_text(text.replace("dynamic_batching { }", waiting))

    echo = parsed("""g (string[n] text, float[n, 32] x) => (string[n] same, float[n, 32] y) {
        same = Identity (text)  y = Tanh (x) }""")
    data = [{"text": ["Köln", str(seed)], "x": batch(seed, rows=2)} for seed in range(2)]
    exported(home / "d", echo, data, routes=NOT_IN_TRITON).rename(models / "echo")
    data = [{ODD: np.float32(seed + 1), "half": batch(seed)[:2, :2]} for seed in range(2)]
    exported(home / "b", of_odd_kinds(), data).rename(models / "odd")
    exported(home / "c", routes=f"{ONE_THREAD} -precision=int8", tolerance=Tolerance("cos", 0.05)).rename(
        models / "int8"
    )
    return models


@pytest.fixture(scope="module")
def server(serving, repository):
    with serving(repository) as server:
        yield server


def test_the_samples_get_the_answers_of_load(server, repository):
    with load(repository / "int8/1") as engine:
        for sample in SAMPLES:
            np.testing.assert_array_equal(server.infer("int8", sample)["y"], engine(sample)["y"], strict=True)


def test_a_loop_runs_on_its_parts(server, repository):
    remote = {part: lambda part=part, **inputs: server.infer(part, inputs) for part in ("encoder", "decoder")}
    with load(repository / "encoder/1") as encoder, load(repository / "decoder/1") as decoder:
        expected = generate({"encoder": encoder, "decoder": decoder}, SAMPLES[1])["states"]
        np.testing.assert_array_equal(generate(remote, SAMPLES[1])["states"], expected)


def test_joined_requests_each_get_their_own_rows(server, repository):
    requests = [{"x": batch(rows, rows), "weight": batch(rows, rows)[:, :1]} for rows in (1, 3, 4)]
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda inputs: server.infer("waiting", inputs), requests))
    (statistics,) = server.ask("models/waiting/stats")["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (8, 1)
    with load(repository / "batched/1") as engine:
        for inputs, answer in zip(requests, answers, strict=True):
            expected = engine(x=inputs["x"], weight=inputs["weight"][:, 0])
            np.testing.assert_allclose(answer["y"], expected["y"], atol=1e-6)
            np.testing.assert_array_equal(answer["top"], expected["top"][:, None], strict=True)
    with pytest.raises(ValueError, match="batch-size must be <= 8"):
        server.infer("batched", {"x": batch(0, 9), "weight": batch(0, 9)[:, :1]})


def test_strings_pass_as_utf_8(server):
    texts = ["Köln", "a\nb", ""]
    assert server.infer("echo", {"text": np.array(texts, object), "x": batch(0, rows=3)})["same"].tolist() == texts


def test_scalars_bfloat16_and_odd_names_pass(server):
    half = np.array([[1, -2], [0.5, 256]], "f")
    inputs = {ODD: np.array([2], "f"), "half": half}
    answer = server.infer("odd", inputs)
    assert answer["copy"].tolist() == (2 * half).tolist()
    assert answer["total"].tolist() == [511]
    with pytest.raises(ValueError, match="cannot hold its value 257"):
        server.infer("odd", {**inputs, "half": np.full((2, 2), 257, "f")})


def test_a_module_is_held_to_its_valid_shapes(tmp_path, serving):
    torch = pytest.importorskip("torch")

    class Positions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.arange(16.0))

        def forward(self, x):
            return x.tanh() + self.table[: x.shape[1]]

    data = [{"x": batch(0, 2)[:, :5]}, {"x": batch(1, 4)[:, :9]}]
    model = exported(tmp_path / "models", Positions, data, determinism="batch")
    with serving(model.parent) as server, load(model / "1") as engine:
        for sample in data:
            np.testing.assert_equal(server.infer("model", sample), dict(engine(sample)))
        with pytest.raises(ValueError, match="the engine is valid only where"):
            server.infer("model", {"x": batch(0, 2)})
