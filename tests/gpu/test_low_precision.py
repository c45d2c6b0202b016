"""8 and 4 bits on a real GPU: they give right answers, and win only where they are fast."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from pytest_gpt import Tolerance, tune

from support import model_of, narrow_lacking

WIDTH = 1024
LIMITS = {
    "-precision=int8": 0.005,
    "-precision=int8 -int8:smooth=0.5 -int8:embeddings=on -precision:rest=fp16": 0.005,
    "-precision=int8 -precision:rest=fp16 -precision:@/1/MatMul=fp16 -precision:@/2/MatMul=fp32": 0.005,
    "-precision=fp8": 0.02,
    "-precision=fp8 -precision:rest=fp16": 0.02,
    "-precision=int4": 0.05,
    "-precision=int4 -precision:rest=fp16": 0.05,
}


def embedded_stack():
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype("f") for n in range(4)}
    nodes = [helper.make_node("Gather", ["table", "ids"], ["h0"], "/embed")]
    for n in range(4):
        nodes.append(helper.make_node("MatMul", [f"h{n}", f"w{n}"], [f"m{n}"], f"/{n}/MatMul"))
        nodes.append(helper.make_node("Tanh", [f"m{n}"], [f"h{n + 1}"], f"/{n}/Tanh"))
    weights["table"] = rng.normal(size=(256, WIDTH)).astype("f")
    model = model_of(nodes, {"ids": (TensorProto.INT64, [2048])}, {"h4": (TensorProto.FLOAT, [2048, WIDTH])}, weights)
    return {"model": model, "data": [{"ids": rng.integers(0, 256, 2048)} for _ in range(2)], "backend": "tensorrt"}


@pytest.mark.parametrize("route", LIMITS)
def test_a_quantised_route_loses_what_its_rounding_explains(route):
    result = tune(**embedded_stack(), routes=route, tolerance=Tolerance("cos", LIMITS[route]))
    print(f"{route}: loss {result.loss:.2g}, {result.latency_ms:.3f} ms")
    assert result.loss > LIMITS[route] / 100
    assert not result.warnings


def test_auto_tries_few_bits_and_keeps_the_fastest():
    result = tune(**embedded_stack(), routes="auto", tolerance=Tolerance("cos", 0.1))
    print(result)
    passed = {trial.route: trial.speedup for trial in result.trials if trial.status == "ok" and trial.speedup}
    assert all(any(f"-precision={kind}" in route for route in passed) for kind in ("fp16", "int8", "int4"))
    assert passed[result.route] > max(passed.values()) / 2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_operators_that_lack_a_type_stay_in_fp32(precision):
    model, sample = narrow_lacking()
    result = tune(model=model, data=sample, routes=f"-precision={precision}", tolerance=Tolerance("cos", 1e-3))
    assert any("no " + precision in warning for warning in result.warnings)
