import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.testing import BackendContract

from support import batch, mlp, parsed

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
    project.run("--trt-replay").passes("byte for byte")
    project.declare(backend='"openvino"', groups='{"g": "*"}', routes='"-precision:g=bf16"')
    project.run("--trt-tune").fails("invalid", "openvino has no precision for a group or a layer")


def test_an_own_engine_brings_its_weights_and_must_give_every_reference(project):
    project.model(mlp(), "own.onnx", save_as_external_data=True, location="own.data")
    keywords = {"engine": "own.onnx", "backend": "openvino", "tolerance": Tolerance("cos", 0.01)}
    with pytest.raises(ValueError, match='"z", which the engine neither needs nor returns'):
        tune(**keywords, data=dict.fromkeys("xyz", batch(0)))


def test_an_export_loads_without_pytest_onnx_or_another_runtime(project):
    tune(model="model.onnx", data="data", backend="openvino", tolerance=Tolerance("cos", 0.01)).export("deploy")
    script = """
import sys
sys.modules.update(dict.fromkeys(["pytest", "onnx", "torch", "onnxruntime"]))
import numpy, pytest_gpt
numpy.save("y.npy", pytest_gpt.load("deploy")(numpy.load("data/0.npz"))["y"])"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert np.load("y.npy").shape == (8, 32)
