"""`engine=`: an engine that the user built."""

import json
from pathlib import Path

import onnxruntime
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.cli import main
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import CHECK, DRY_RUN, REPLAY, TUNE, UPDATE
from pytest_gpt.worker.client import Worker, WorkerError

from explain.planted import KEYWORDS, stack, supply
from fake import engine_file
from support import batch, mlp, parsed

COMMON = {"model": "model.onnx", "data": "data", "tolerance": Tolerance("cos", 0.01)}


@pytest.fixture
def own(lab):
    lab.declare(engine="own.fake")
    return lambda **facts: engine_file(lab.path / "own.fake", **facts)


def test_other_bytes_are_checked_and_raced_in_every_mode_and_only_an_update_pins_them(lab, own):
    own(ms=5)
    lab.run().fails("no-pin", "Check and pin it")
    lab.run(DRY_RUN).ends("skipped", "dry-run", "nothing to search")
    assert lab.pinned().speedup == 2
    assert lab.run(UPDATE).passes("No pin was written").from_pin
    today = own(ms=4).read_bytes()
    for mode in (CHECK, REPLAY, TUNE):
        run = lab.run(mode)
        assert (run.passes().ratio, run.record.changed, run.pinned) == (pytest.approx(0.8), [], False)
    lab.run(UPDATE).passes("1 pin written")
    assert lab.store.engine(lab.pin).paths[0].read_bytes() == today


@pytest.mark.parametrize("mode", [CHECK, REPLAY, TUNE, UPDATE])
@pytest.mark.parametrize(("facts", "verdict"), [({"ms": 20}, "slower"), ({"loss": 2}, "inaccurate")])
def test_todays_file_fails_although_the_pinned_one_would_pass(lab, own, mode, facts, verdict):
    own()
    lab.pinned()
    own(**facts)
    run = lab.run(mode)
    run.fails(verdict, "check how it was built")
    assert "route:" not in run.text


def test_a_new_model_is_stale_and_says_what_todays_engine_would_do(lab, own):
    own()
    lab.pinned()
    lab.model(scale=1.001)
    own(scale=1.001)
    lab.run().fails("stale", "today    passes", "Pin today's engine:  pytest --trt-update")


def test_a_guard_that_changes_between_routes_and_an_engine_is_stale(lab, own):
    own()
    lab.pinned(engine=None)
    lab.declare(engine="own.fake")
    lab.run().fails("stale", "engine= was added")
    lab.pinned()
    lab.declare(engine=None)
    lab.run(REPLAY).fails("stale", "no route to build again")
    assert lab.pinned().route == ""


def test_an_ort_file_from_a_function_is_pinned_byte_for_byte_and_exported(project):
    prelude = """
        def build():
            import onnxruntime
            options = onnxruntime.SessionOptions()
            options.optimized_model_filepath = "model.ort"
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
            onnxruntime.InferenceSession("model.onnx", options)
            return "model.ort"
    """
    body = "assert trt_engine(x=support.batch(0))['y'].shape == (8, 32) and trt_result.speedup > 0"
    project.pinned(body=body, prelude=prelude, engine="build", routes=None, backend=None, latency="Latency(5)")
    assert (project.engine_path.read_bytes(), project.pin["format"]) == (Path("model.ort").read_bytes(), 2)
    assert main(["export", "test_model", "deploy"]) == 0
    project.declare(engine='"deploy"', routes=None, backend=None, latency="Latency(5)")
    assert project.run().passes().guard["from_pin"]


def test_external_weights_stay_with_their_file(project):
    project.model(mlp(), "own.onnx", save_as_external_data=True, location="own weights.data")
    tune(**COMMON, engine="own.onnx").export("deploy")
    Path("own weights.data").unlink()
    with load("deploy") as engine:
        assert engine(x=batch(0))["y"].shape == (8, 32)
    assert json.loads(Path("deploy/pin.json").read_text())["engine_names"] == ["own.onnx", "own weights.data"]


def test_without_a_model_the_samples_must_bring_references(project):
    project.declare(model=None, engine='"model.onnx"', routes=None)
    project.run("--trt-update").fails("invalid", 'brings no reference for the output "y"')
    session = onnxruntime.InferenceSession("model.onnx")
    for index in range(4):
        project.sample(index, x=batch(index), y=session.run(None, {"x": batch(index)})[0])
    assert project.run("--trt-update").passes("1 pin written").guard["speedup"] is None
    project.model(mlp(seed=1))
    project.run().fails("inaccurate", "given as model.onnx")


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("g (float[n, 32] z) => (float[n, 32] y) { y = Relu (z) }", 'takes an input "z"; the model takes x'),
        ("g (float[n, 32] x) => (float[n, 32] z) { z = Relu (x) }", 'has no output "y"; it gives z'),
        ("g (float[1, 32] x) => (float[1, 32] y) { y = Relu (x) }", r"as \(1, 32\), and sample 0 .* has \(8, 32\)"),
        ("g (int64[n, 32] x) => (int64[n, 32] y) { y = Abs (x) }", "as int64, and the model as float32"),
        (("own.onnx", None), "own.onnx is corrupt"),
        (("own.ort", None), "own.ort does not load or run with onnxruntime"),
        (("own.plan", "onnxruntime"), "is an engine for tensorrt, and this guard's backend is onnxruntime"),
        (("own.xml", None), "Name its backend with backend=: openvino"),
        (["model.onnx", "model.onnx"], "the only one checked"),
        (Path("data"), "is not an export"),
        (Path("gone.onnx"), "does not exist"),
        (lambda: None, "returned None, which is not a path"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_wrong_engine(project, engine, words):
    backend = None
    if isinstance(engine, str):
        project.model(parsed(engine), engine := "own.onnx")
    elif isinstance(engine, tuple):
        engine, backend = engine
        Path(engine).write_bytes(b"\xff" * 64)
    with pytest.raises(ValueError, match=words):
        tune(**COMMON, engine=engine, backend=backend)


def test_a_quantised_model_is_said_to_be_its_own_reference(project):
    keywords = {**COMMON, "backend": "onnxruntime"}
    tune(**keywords, routes="-precision=int8 -int8:reduce_range=on").export("int8")
    assert not tune(**keywords, engine="int8/engine.onnx").warnings
    (warning,) = tune(**{**keywords, "model": "int8/engine.onnx"}).warnings
    assert "quantised already, so it is its own reference" in warning


def test_an_engine_that_times_out_is_given_more_time_and_not_built_again(lab, monkeypatch):
    def time_out(self, *arguments, **keywords):
        raise WorkerError("timed out after 1 s", Verdict.TIMEOUT)

    monkeypatch.setattr(Worker, "load", time_out)
    lab.declare(**KEYWORDS, model=stack(), routes=None)
    assert lab.run(UPDATE).fails("timeout", "timed out").next_steps == ["Give it more time, with --trt-timeout."]
    supply(lab, stack())
    assert lab.run(UPDATE).fails("timeout", "timed out").next_steps == ["Give it more time, with --trt-timeout."]
