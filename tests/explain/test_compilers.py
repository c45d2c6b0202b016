"""The profilers of compilers. A real Inductor package waits for PYTEST_GPT_BUILD_PACKAGES=1, and TensorRT for a GPU."""

import json
import os

import numpy as np
import pytest

from pytest_gpt import Tolerance, tune
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.trt import profile as trt
from pytest_gpt.explain.ablation_graph import HEAD
from pytest_gpt.explain.changes import compared
from pytest_gpt.explain.matching import ModelNames
from pytest_gpt.explain.profiles import TimedOperator

from explain.planted import stack
from support import runtime


def kernels(*listed, described="{}", layers=3):
    graph = stack(layers).graph
    for node in graph.node:
        node.name = f"/block.{node.name[1:]}"
    return list(
        ModelNames.of_graph(graph).match([TimedOperator(one, 0) for one in trt.operators(list(listed), described)])
    )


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
        ("AddMean in /block.0/MatMul", "/block.0/MatMul"),
        ("/block.1/MatMul", "/block.1/MatMul", "/block.2/MatMul"),
        ("/block.2/LeakyRelu", "/block.2/MatMul"),
    ]


FC, ATTENTION = "__myl_FcAddRelu", "_gemm_mha_v2"


@pytest.mark.parametrize(
    ("names", "layers", "unplaced"),
    [
        ([FC, ATTENTION, FC, 2, "__myl_CorrCast"], [0, 0, 1, 2, 3], []),
        ([0, FC, 1, 3], [0, 2, 1, 3], []),  # A branch that runs early.
        ([0, 2, FC, 3], [0, 2, 1, 3], []),  # One that runs late.
        ([FC, 2, FC], [None, 2, 3], [0]),  # The first is either of two layers, or both.
        ([0, FC, FC, 2, 3], [0, 0, 0, 2, 3], [1, 2]),
    ],
)
def test_a_product_that_names_no_node_goes_by_its_place_where_that_is_certain(names, layers, unplaced):
    spelled = [name if isinstance(name, str) else f"/block.{name}/MatMul" for name in names]
    found = kernels(*((f"{name}_myl0_{place}", 1) for place, name in enumerate(spelled)), layers=4)
    assert [one.layers[0] for one in found] == [HEAD if n is None else f"/block.{n}/MatMul" for n in layers]
    assert [place for place, one in enumerate(found) if one.unplaced] == unplaced


def test_a_new_number_or_one_more_cast_in_a_kernels_name_is_no_change():
    def profile(helper, norm, product, ms):
        return kernels(("/block.0/MatMul_myl0_0", 1), (helper, 0), (norm, 1), (product, ms), ("/block.2/MatMul", 1))

    pinned = profile("__mye2701_myl0_1", "__myl_AddCastMeanMul_myl0_2", "/block.1/MatMul_myl0_3", 1)
    today = profile("__mye2698_myl0_1", "__myl_AddMeanMulReshCast_myl0_2", "__myl_FcCast_myl0_3", 3)
    assert [(row.name, row.change) for row in compared(today, pinned) if row.change] == [("/block.1/MatMul", "slower")]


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


@pytest.mark.parametrize(("dimensions", "change"), [([8, 64], ""), ([8, 65], "gives 8x65, and the pinned one 2x4x64")])
def test_an_output_of_another_size_is_a_change_and_one_that_is_only_reshaped_is_not(dimensions, change):
    def profile(dimensions):
        layer = {"Name": "/block.0/MatMul", "Outputs": [{"Dimensions": dimensions}]}
        return kernels((layer["Name"], 1), described=json.dumps({"Layers": [layer]}))

    assert [row.change for row in compared(profile(dimensions), profile([2, 4, 64]))] == [change]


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
