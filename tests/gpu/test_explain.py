"""Explanations on TensorRT. With -s, they are printed."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import model_of

WIDTH, ROWS = 1024, 2048
DETAILED = " -builder:profiling_verbosity=DETAILED"
EXAMPLES = Path(__file__).parents[2] / "example_project" / "gpu"


def blocks(gain=1.0):
    """Four feed-forward blocks. In the third, the hidden values are `gain` times as large; fp32 gives the same."""
    rng, nodes, value = np.random.default_rng(0), [], "x"
    weights = {"ones": np.ones(WIDTH, "f")}

    def add(name, *others):
        nonlocal value
        nodes.append(helper.make_node(name.rpartition("/")[2], [value, *others], [f"{name}_output"], name))
        value = f"{name}_output"

    for index in range(4):
        start, at, scale = value, f"/block.{index}", gain if index == 2 else 1.0
        weights[f"up{index}"] = (rng.normal(0, WIDTH**-0.5, (WIDTH, 2 * WIDTH)) * scale).astype("f")
        weights[f"down{index}"] = (rng.normal(0, WIDTH**-0.5, (2 * WIDTH, WIDTH)) / scale).astype("f")
        add(f"{at}/up/MatMul", f"up{index}")
        add(f"{at}/Relu")
        add(f"{at}/down/MatMul", f"down{index}")
        add(f"{at}/Add", start)
        add(f"{at}/LayerNormalization", "ones")
    nodes[-1].output[0] = "y"
    kind = (TensorProto.FLOAT, [ROWS, WIDTH])
    return model_of(nodes, {"x": kind}, {"y": kind}, weights)


@pytest.fixture
def guarded(project):
    for path in project.path.glob("data/*"):
        path.unlink()
    project.sample(0, x=np.random.default_rng(1).normal(size=(ROWS, WIDTH)).astype("f"))
    project.model(blocks())
    return project


def declare(project, routes):
    project.declare(backend='"tensorrt"', routes=repr(routes), latency="Latency(0.05)")


def test_an_overflow_is_traced_to_its_tensor_and_a_route_that_passes(guarded):
    guarded.model(blocks(gain=3e4))
    declare(guarded, "-precision=fp16")
    guard = guarded.run("--trt-tune", "--trt-explain").fails("inaccurate").guard
    found = guard["explanation"]
    assert {layer["name"] for layer in found["layers"][:2]} == {"/block.2/up/MatMul", "/block.2/down/MatMul"}
    assert (found["overflow"]["layer"], found["overflow"]["limit"]) == ("/block.2/up/MatMul", 65504)
    assert found["overflow"]["high"] > 65504
    declare(guarded, json.loads(guard["next_steps"][-1].partition("routes=")[2]))
    guarded.run("--trt-tune").passes()


@pytest.mark.parametrize("verbosity", [DETAILED, ""], ids=["detailed", "names"])
def test_the_layers_that_fell_back_to_fp32_are_first(guarded, verbosity):
    kept = ["/block.2/down/MatMul", "/block.2/up/MatMul"]
    declare(guarded, f"-precision=fp16{verbosity}")
    guarded.run("--trt-update").passes()
    declare(guarded, f"-precision=fp16 {' '.join(f'-precision:@{name}=fp32' for name in kept)}{verbosity}")
    found = guarded.run("--trt-tune", "--trt-explain").fails("slower").guard["explanation"]
    worst = found["operators"][:2]
    assert sorted(row["layer"] for row in worst) == kept
    assert [row["change"] == "fell back to fp32 from fp16" for row in worst] == [bool(verbosity)] * 2
    assert found["explained"] > 0.5


def test_a_transformers_fused_product_is_found_without_a_detailed_plan(project):
    """Its kernel has only its operations for a name."""
    pytest.importorskip("torch")
    prelude = f"import sys; sys.path.append({str(EXAMPLES)!r})\nfrom test_encoder import encoder, tokens"
    keywords = {"model": "encoder", "data": "[tokens(0, 32)]", "backend": '"tensorrt"', "latency": "Latency(0.01)"}
    project.declare(prelude=prelude, routes='"-precision=fp16"', **keywords)
    project.run("--trt-update", subprocess=True).passes()
    project.declare(prelude=prelude, routes='"-precision=fp16 -precision:@/layers.#/linear1/MatMul=fp32"', **keywords)
    found = project.run("--trt-tune", "--trt-explain", subprocess=True).fails("slower", "DETAILED").guard["explanation"]
    assert {row["layer"] for row in found["operators"][:4]} == {f"/layers.{n}/linear1/MatMul" for n in range(4)}
