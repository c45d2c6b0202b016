"""int8 exports on an x86 CPU without VNNI: an emulated one for ONNX Runtime, and oneDNN's own limit for OpenVINO."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends import cpu
from pytest_gpt.backends.ort import saturation
from pytest_gpt.core import files
from pytest_gpt.store.pin_json import _seal

from support import ONE_THREAD, model_of

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 saturates")

WITH_VNNI, WITHOUT_VNNI = "A (family 6, avx2, avx512f, avx512_vnni)", "B (family 6, avx2)"
RNG = np.random.default_rng(0)
X = RNG.uniform(0, 1, (1, 32, 4, 32)).astype("f")
KIND = (TensorProto.FLOAT, X.shape)
SERVICE = """
import json, sys, numpy, pytest_gpt
sys.modules.update(dict.fromkeys(["onnx", "google"]))
found = {}
for folder in sys.argv[1:]:
    try:
        engine = pytest_gpt.load(folder)
    except ValueError as error:
        found[folder] = str(error)
        continue
    checked = numpy.load(folder + ".npz")
    found[folder] = bool(numpy.allclose(engine(x=checked["x"])["y"], checked["y"], atol=0.02))
print(json.dumps(found))"""


def large(*shape):
    """Weights of which most pairs saturate."""
    return (RNG.choice([-1, 1], shape) * RNG.uniform(0.7, 1, shape)).astype("f")


def product():
    return model_of([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": KIND}, {"y": KIND}, {"w": large(32, 32)})


def convolution():
    return model_of([helper.make_node("Conv", ["x", "w"], ["y"])], {"x": KIND}, {"y": KIND}, {"w": large(32, 32, 1, 1)})


def product_in_a_branch():
    def branch(name):
        output = helper.make_tensor_value_info(name, *KIND)
        return helper.make_graph([helper.make_node("MatMul", ["x", "w"], [name])], name, [], [output])

    nodes = [
        helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        helper.make_node("Cast", ["most"], ["any"], to=TensorProto.BOOL),
        helper.make_node("If", ["any"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    return model_of(nodes, {"x": KIND}, {"y": KIND}, {"w": large(32, 32)})


def tied(levels):
    """As a user quantised it. Two products share a weight, which ONNX Runtime then cannot turn into uint8."""
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["q", "step", "zero"]),
        helper.make_node("MatMulInteger", ["q", "w", "zero"], ["a"]),
        helper.make_node("MatMulInteger", ["q", "w"], ["b"]),
        helper.make_node("Add", ["a", "b"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["y"], to=TensorProto.FLOAT),
    ]
    return model_of(nodes, {"x": KIND}, {"y": KIND}, {"w": (large(32, 32) * levels).astype("i1")})


def export(folder, checked_on=None, **keywords):
    """With its outputs on this CPU beside it."""
    tune(data={"x": X}, tolerance=Tolerance("cos", 0.5), **keywords).export(folder)
    with load(folder) as engine:
        np.savez(f"{folder}.npz", x=X, y=engine(x=X)["y"])
    if checked_on:
        pin = json.loads((folder / "pin.json").read_text())
        pin["matched"]["platform"]["device"] = checked_on
        (folder / "pin.json").write_text(json.dumps({**pin, "seal": _seal(pin)}))
        (folder / "SHA256SUMS").write_text(f"{files.sha256(folder / 'pin.json')}  pin.json\n")


def served(folder, emulator=(), **variables):
    """By export: whether it gives the outputs beside it, or why it was refused."""
    names = [path.stem for path in folder.glob("*.npz")]
    command = [*emulator, sys.executable, "-c", SERVICE, *names]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_onnx_runtime_is_exact_without_vnni_or_refuses(tmp_path):
    emulator = []
    if not saturation.happens_here():
        if not shutil.which("qemu-x86_64-static"):
            pytest.skip("this CPU has VNNI, and qemu-user-static is not installed")
        emulator = ["qemu-x86_64-static", "-cpu", "Haswell"]
    int8 = f"{ONE_THREAD} -precision=int8"
    unoptimised = f"{int8} -ort:graph_optimization_level=ORT_ENABLE_BASIC"
    onnx.save(tied(127), tmp_path / "tied.onnx")
    onnx.save(tied(63), tmp_path / "tied_7.onnx")
    guards = {
        "dynamic": {"model": product(), "routes": int8},
        "static": {"model": convolution(), "routes": f"{int8} -int8:mode=static"},
        "branch": {"model": product_in_a_branch(), "routes": int8},
        "unoptimised_7": {"model": product(), "routes": f"{unoptimised} -int8:reduce_range=on"},
        "tied_7": {"model": tmp_path / "tied_7.onnx", "engine": tmp_path / "tied_7.onnx"},
        "unoptimised": {"model": product(), "routes": unoptimised},
        "tied": {"model": tmp_path / "tied.onnx", "engine": tmp_path / "tied.onnx"},
    }
    for name, keywords in guards.items():
        export(tmp_path / name, WITH_VNNI, backend="onnxruntime", **keywords)
    export(tmp_path / "checked_there", WITHOUT_VNNI, backend="onnxruntime", **guards["tied"])
    found = served(tmp_path, emulator)
    for name in ("unoptimised", "tied"):
        assert "saturate without VNNI" in found.pop(name)
    assert isinstance(found.pop("checked_there"), bool)
    assert found == dict.fromkeys(["dynamic", "static", "branch", "unoptimised_7", "tied_7"], True)


def test_a_cpu_with_vnni_keeps_the_fast_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(saturation, "happens_here", lambda: False)
    export(tmp_path / "deploy", backend="onnxruntime", model=product(), routes="-precision=int8")
    with load(tmp_path / "deploy") as engine, pytest.raises(RuntimeError, match="x64quantprecision"):
        engine._runner.inner._session.get_session_options().get_session_config_entry("session.x64quantprecision")


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
def test_openvino_is_refused_without_vnni_unless_it_has_7_bits_or_was_checked_so(tmp_path, monkeypatch):
    keywords = {"backend": "openvino", "model": convolution()}
    export(tmp_path / "full", WITH_VNNI, routes="-precision=int8", **keywords)
    export(tmp_path / "seven", WITH_VNNI, routes="-precision=int8 -int8:reduce_range=on", **keywords)
    export(tmp_path / "fp32", WITH_VNNI, **keywords)
    with monkeypatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        tune(data={"x": X}, tolerance=Tolerance("cos", 0.5), routes="-precision=int8", **keywords).export(
            tmp_path / "checked_there"
        )
    shutil.copy(tmp_path / "full.npz", tmp_path / "checked_there.npz")
    found = served(tmp_path, ONEDNN_MAX_CPU_ISA="AVX2")
    assert "-int8:reduce_range=on" in found.pop("full")
    assert isinstance(found.pop("checked_there"), bool)
    assert found == {"seven": True, "fp32": True}


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
def test_openvino_quantises_no_activations_that_it_did_not_in_the_check(tmp_path):
    """With compressed weights it does so only on a CPU with VNNI."""
    keywords = {"backend": "openvino", "model": product()}
    route = "-precision=int8 -int8:mode=dynamic"
    export(tmp_path / "deploy", WITHOUT_VNNI, routes=route, **keywords)
    export(tmp_path / "floats", routes=f"{route} -openvino:DYNAMIC_QUANTIZATION_GROUP_SIZE=0", **keywords)
    with load(tmp_path / "deploy") as engine, load(tmp_path / "floats") as as_checked:
        assert np.array_equal(engine(x=X)["y"], as_checked(x=X)["y"])


@pytest.mark.parametrize(
    ("then", "lacked"),
    [(WITH_VNNI, False), ("C (avx2, avx_vnni)", False), (WITHOUT_VNNI, True), ("D", False), ("E", True)],
)
def test_a_cpu_whose_instructions_are_unknown_may_have_had_vnni_unless_it_is_this_one(then, lacked):
    assert cpu.lacked_vnni(then, now="E") is lacked
