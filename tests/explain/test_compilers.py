"""The profilers of compilers. A real Inductor package waits for PYTEST_GPT_BUILD_PACKAGES=1, and TensorRT for a GPU."""

import json
import os

import numpy as np
import pytest

from pytest_gpt import Tolerance, tune
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.trt import profile as trt
from pytest_gpt.explain.changes import compared
from pytest_gpt.explain.matching import Names
from pytest_gpt.explain.profiles import Timed
from pytest_gpt.explain.switchboard import HEAD

from explain.planted import stack
from support import runtime


def kernels(*listed, described="{}"):
    graph = stack(3).graph
    for node in graph.node:
        node.name = f"/block.{node.name[1:]}"
    return list(Names.of_graph(graph).match([Timed(one, 0) for one in trt.operators(list(listed), described)]))


def test_tensorrts_kernels_are_matched_by_their_names_alone():
    """The names are of the forms that TensorRT-RTX 1.4 gives, and that TensorRT's users have reported."""
    found = kernels(
        ("__myl_Cast_myl0_0", 1),
        ("Reformatting CopyNode for Input Tensor 0 to /block.0/MatMul + /block.0/LeakyRelu", 1),
        ("/block.0/MatMul_myl0_1", 1),
        ("__myl_AddCastMean_myl0_2", 1),
        ("/block_1/MatMul+/block_2/MatMul_myl0_3", 1),
        ("PWN(PWN(/block.2/LeakyRelu), other)", 1),
    )
    assert [(one.name, *one.layers) for one in found] == [
        (f"Cast in {HEAD}", HEAD),
        ("/block.0/MatMul", "/block.0/MatMul"),
        ("/block.0/MatMul", "/block.0/MatMul"),
        ("AddCastMean in /block.0/MatMul", "/block.0/MatMul"),
        ("/block.1/MatMul", "/block.1/MatMul", "/block.2/MatMul"),
        ("/block.2/LeakyRelu", "/block.2/MatMul"),
    ]


def test_a_detailed_plan_tells_a_fallback_and_its_casts_are_charged_to_it():
    def profile(*rows):
        layers = [
            {"Name": name, "LayerType": kind, "Inputs": [{"Format/Datatype": dtype}], "Metadata": nodes}
            for name, kind, dtype, nodes, _ in rows
        ]
        return kernels(*((row[0], row[-1]) for row in rows), described=json.dumps({"Layers": layers}))

    first = ("a_myl0_0", "gemm", "Half", "[ONNX Layer: /block.0/MatMul]\x1f[ONNX Layer: /block.0/LeakyRelu]", 1)
    pinned = profile(first, ("b_myl0_1", "gemm", "Half", "[ONNX Layer: /block.1/MatMul]", 1))
    cast = ("__myl_Cast_myl0_1", "kgen", "Half", "", 0.5)
    today = profile(first, cast, ("b_myl0_2", "gemm", "Float", "[ONNX Layer: /block.1/MatMul]", 3))
    assert [(row.name, row.extra_ms, row.change) for row in compared(today, pinned)] == [
        ("/block.0/MatMul", 0, ""),
        ("/block.1/MatMul", 2.5, "fell back to fp32 from fp16"),
    ]


@pytest.mark.skipif(not os.environ.get("PYTEST_GPT_BUILD_PACKAGES"), reason="set PYTEST_GPT_BUILD_PACKAGES=1")
@pytest.mark.parametrize(
    ("backend", "routes"), [("inductor-cpu", "-inductor:cpp.enable_kernel_profile=on"), ("inductor-cuda", None)]
)
def test_a_packages_kernels_are_matched_to_their_modules(backend, routes):
    torch = pytest.importorskip("torch")
    try:
        runtime(backend).device()
    except Unavailable as error:
        pytest.skip(f"{backend} is not available: {error}")
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(32, 1024), torch.nn.GELU(), linear(1024, 1024), torch.nn.ReLU(), linear(1024, 8))
    data = {"input": np.random.default_rng(0).normal(size=(512, 32)).astype("f")}
    found = tune(model=model, data=data, tolerance=Tolerance("cos", 1e-3), backend=backend, routes=routes).explain()
    assert found.operators[0].layer == "2", found
    assert {row.layer for row in found.operators} == {"0", "2", "4"}, found
