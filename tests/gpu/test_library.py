"""`tune`, `load` and `engine=` on TensorRT."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import Latency, Tolerance, load, tune
from pytest_gpt.testing import BackendContract

from support import batch, mlp

COMMON = {"model": "model.onnx", "data": "data", "tolerance": Tolerance("cos", 0.01)}

OWN_BUILD = """
def build():
    from pytest_gpt.backends.trt import library

    trt, logger = library.current().trt, library.current().logger
    builder = trt.Builder(logger)
    network, config = library.current().network(builder), builder.create_builder_config()
    assert trt.OnnxParser(network, logger).parse_from_file("own.onnx")
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1, 32), (8, 32), (16, 32))
    config.add_optimization_profile(profile)
    with open("own.plan", "wb") as file:
        file.write(builder.build_serialized_network(network, config))
    return "own.plan"
"""


class TestTensorRT(BackendContract):
    backend = "tensorrt"


def test_an_export_runs_as_a_cuda_graph_in_a_service_without_onnx(project):
    result = tune(**COMMON, routes="-precision=fp16 -cuda:graph=on")
    assert result.backend == "tensorrt"
    assert len(list(result.export("deploy").glob("*.json"))) == 2
    script = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "onnx", "torch", "onnxruntime"]))
import numpy, pytest_gpt
with pytest_gpt.load("deploy") as engine:
    numpy.save("y.npy", engine(numpy.load("data/0.npz"))["y"])"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert tune(**{**COMMON, "data": {"x": batch(0), "y": np.load("y.npy")}}, engine="deploy").loss == 0
    torch = pytest.importorskip("torch")
    with load("deploy") as engine:
        assert np.array_equal(engine(x=torch.from_numpy(batch(0)).cuda())["y"], np.load("y.npy"))


def test_a_plan_that_the_user_builds_is_pinned_and_then_guarded(project):
    project.model(mlp(), "own.onnx")
    project.declare(prelude=OWN_BUILD, engine="build", routes=None, backend=None)
    assert project.run("--trt-update").passes("1 pin written").guard["backend"] == "tensorrt"
    assert project.engine_path.read_bytes() == Path("own.plan").read_bytes()
    project.model(mlp(scale=1.001), "own.onnx")
    assert project.run().passes().guard["race"]["clock"] == "gpu"
    project.model(mlp(seed=1), "own.onnx")
    project.run().fails("inaccurate", "given as own.plan")


def test_a_file_that_is_no_plan_is_refused(project):
    Path("own.plan").write_bytes(Path("model.onnx").read_bytes())
    with pytest.raises(ValueError, match=r"own\.plan does not load or run with tensorrt"):
        tune(**COMMON, engine="own.plan")
    with pytest.raises(ValueError, match="is an engine for onnxruntime"):
        tune(**COMMON, engine="model.onnx", backend="tensorrt")


def test_determinism_and_a_budget_over_many_shapes(project):
    keywords = {**COMMON, "data": [batch(seed, 1 + seed % 6) for seed in range(12)], "latency": Latency(budget_ms=50)}
    result = tune(**keywords, routes="-precision=fp16 -cuda:graph=on", determinism="batch")
    assert (result.warnings, 0 < result.latency_ms < 50) == ([], True)
