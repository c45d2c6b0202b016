"""The commands that a user runs first on a GPU."""

import json
import subprocess
import sys

from support import parsed


def checks_of(*arguments):
    command = [sys.executable, "-m", "pytest_gpt", *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["checks"]


def test_selftest_holds(gpu):
    checks = checks_of("selftest", "tensorrt")
    failed = [check["subject"] for check in checks if check["status"] == "fail"]
    if gpu.runtime.startswith("tensorrt_rtx 1.4."):  # It has no convolution in 8 bits.
        failed = [subject for subject in failed if not subject.startswith(("-precision=int8", "-precision=fp8"))]
    assert failed == []
    held = {check["subject"] for check in checks if check["status"] == "ok"}
    assert {"-precision=fp16", "-cuda:graph=on", "shapes= for one of two inputs"} <= held


def test_doctor_builds_and_times_a_tiny_engine(project):
    (check,) = [check for check in checks_of("doctor") if check["subject"] == "tensorrt"]
    assert (check["status"], "a tiny engine: error" in check["message"]) == ("ok", True)


def test_shapes_for_one_input_let_another_with_the_same_axes_grow(project):
    project.model(parsed("g (float[n, 32] x, float[n, 32] mask) => (float[n, 32] y) { y = Mul (x, mask) }"))
    project.declare(
        body='assert trt_engine(x=support.batch(0, 8), mask=support.batch(1, 8))["y"].shape == (8, 32)',
        backend='"tensorrt"',
        routes=None,
        data='[{"x": support.batch(n, n), "mask": support.batch(9, n)} for n in (2, 3)]',
        shapes='{"x": ((1, 32), (4, 32), (8, 32))}',
    )
    project.run("--trt-tune", subprocess=True).passes()
