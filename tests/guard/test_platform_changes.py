"""Another runtime, CPU or target, imitated by editing the pin."""

import hashlib
import os
import sys

import onnxruntime
import pytest

from support import ONE_THREAD, mlp

TODAY = f"onnxruntime {onnxruntime.__version__}"


def age(project, latency_factor, **platform):
    latency = {shape: ms * latency_factor for shape, ms in project.pin["latency_ms"].items()}
    project.edit_pin({"runtime": "onnxruntime 1.0.0", **platform}, latency_ms=latency)


def test_an_older_runtime_is_stale_and_its_recorded_time_is_compared(project):
    project.model(mlp(delay=2))
    project.pinned(latency=None)
    age(project, 1 / 20)
    project.run().fails(
        "stale", f"onnxruntime 1.0.0 -> {TODAY}", "slower:", "a recorded time is weaker evidence than a race"
    )
    project.run("--trt-update").fails("slower", "--trt-pinned-python")
    age(project, 400)
    project.run("--trt-replay", "-v").passes("a recorded time is weaker")
    project.run("--trt-update").passes("1 pin written")


def test_an_undecided_speed_gate_fails_or_on_request_skips_after_the_body(project):
    project.pinned(body="open('body ran', 'w').close()")
    (project.path / "body ran").unlink()
    age(project, 1 / 100, device="Another CPU")
    project.run("--trt-replay").fails("inconclusive", "recorded on Another CPU")
    project.ini("trt_undecided = skip")
    project.run("--trt-replay", "-rs").skips("inconclusive", "recorded on Another CPU", "--trt-strict", "1 undecided")
    assert (project.path / "body ran").exists()
    project.run("--trt-replay", "--trt-strict").fails("inconclusive")
    project.run("--trt-update").fails("inconclusive", "--trt-accept")
    project.declare(body="assert False")
    project.run("--trt-replay").result.assert_outcomes(failed=1)


def test_another_cpu_warns_and_is_named_if_accuracy_fails(project):
    project.pinned(routes=repr(f"{ONE_THREAD} -precision=int8"))
    project.edit_pin({"device": "Other (avx512_vnni)"}, latency_ms={"8x32": 1e-9})
    project.run().passes("changed since the pin: device Other (avx512_vnni) ->")
    project.ini("trt_stale_on = model")
    project.declare(routes=repr(f"{ONE_THREAD} -precision=int8"), tolerance='Tolerance("cos", 1e-9)')
    project.run().fails("inaccurate", "device Other (avx512_vnni) ->", "not raced: the engine is inaccurate")


def test_a_pin_for_another_target_is_neither_used_nor_touched(project):
    project.pinned()
    theirs = project.pin_path.rename(
        project.pin_path.with_name(project.pin_path.name.split(".")[0] + ".tensorrt-h100.json")
    )
    content = theirs.read_bytes()
    project.run().fails("no-pin", "only on tensorrt-h100")
    project.run("--trt-update").passes()
    assert theirs.read_bytes() == content


def test_an_engine_with_the_right_hash_that_does_not_load(project):
    project.pinned()
    content = b"\xff" * 64 + project.engine_path.read_bytes()
    name = f"{hashlib.sha256(content).hexdigest()}.onnx"
    project.engine_path.with_name(name).write_bytes(content)
    project.edit_pin(engine=[{"file": name, "bytes": len(content)}])
    project.run().fails("broken-pin", "rotobuf", f"pinned with {TODAY}, now {TODAY}", "--trt-accept")
    project.run("--trt-update", "--trt-tune").fails("inconclusive", "cannot be raced")
    project.run("--trt-update", "--trt-tune", "--trt-accept").passes()
    project.run().passes()


def test_the_pinned_python_must_have_the_pinned_runtime(project):
    project.pinned()
    age(project, 1)
    project.run("--trt-replay", f"--trt-pinned-python={sys.executable}").fails(
        "invalid", f"--trt-pinned-python has {TODAY}"
    )


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs from the package index, which only CI is sure to reach")
def test_auto_installs_the_pinned_runtime_once_and_races_against_it(project, monkeypatch):
    project.model(mlp(delay=2))
    project.pinned(latency="Latency(max_regression=4)")
    age(project, 1, runtime="onnxruntime 1.23.2")
    raced = "the pinned engine raced under onnxruntime 1.23.2"
    project.run("--trt-replay", "--trt-pinned-python=auto", "-v").passes("installing onnxruntime 1.23.2", raced)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    project.run("--trt-update", "--trt-replay", "--trt-pinned-python=auto").passes(raced, "1 pin written")


@pytest.mark.parametrize(
    ("runtime", "why"),
    [
        ("onnxruntime 1.0.0", "No matching distribution"),
        ("another_package 1.0", "it is no release of the package"),
        ("onnxruntime 1.0 --index-url=x", "it is no release of the package"),
    ],
)
def test_auto_says_why_it_cannot_install_the_pinned_runtime(project, monkeypatch, runtime, why):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    project.pinned()
    age(project, 1, runtime=runtime)
    before = project.stored()
    project.run("--trt-update", "--trt-replay", "--trt-pinned-python=auto").fails("unavailable", why)
    assert project.stored() == before
