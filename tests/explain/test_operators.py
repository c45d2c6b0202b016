"""Which operator, by each runtime's own profiler."""

import importlib.util

import pytest
from onnx import helper

from pytest_gpt.guard.modes import TUNE

from explain.planted import INT8, explained, name, stack, supply
from support import ONE_THREAD, mlp

OPENVINO = pytest.param(
    "openvino", marks=pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
)


def changes(record):
    return {row.layer: row.change for row in record.explanation.operators if row.change}


@pytest.mark.parametrize("backend", ["onnxruntime", OPENVINO])
@pytest.mark.parametrize("named", [True, False])
def test_a_wider_layer_is_first(real, backend, named):
    real.declare(backend=backend, model=stack(named=named))
    supply(real, stack(named=named))
    real.pinned()
    supply(real, stack(wide=3, named=named))
    found = explained(real).fails("slower", "of the difference").explanation
    assert found.operators[0].layer.startswith(name(3))
    assert found.operators[0].ms > 2 * found.operators[0].pinned_ms
    assert found.explained > 0.1  # It is about 1, but a busy machine's speed drifts between the two timings.
    assert found.gaps == []


def test_a_slowdown_offers_an_explanation(real):
    supply(real, stack())
    real.pinned()
    supply(real, stack(wide=3))
    assert real.run().fails("slower").next_steps[0] == "See which operator:  pytest --trt-explain"


def test_a_layer_that_fell_back_to_fp32_is_said_to(real):
    real.pinned()
    real.declare(routes=f"{INT8} -precision:@{name(2)}=fp32")
    assert changes(explained(real, TUNE).record)[name(2)] == "fell back to fp32 from int8"


def test_a_lost_fusion_is_said_to_be_one(real):
    real.declare(model=mlp(), data=[{"x": sample["x"][:, :32]} for sample in real.keywords["data"]])
    real.pinned(routes=ONE_THREAD)
    real.declare(routes=f"{ONE_THREAD} -ort:graph_optimization_level=ORT_DISABLE_ALL")
    assert changes(explained(real, TUNE).record)["/first/Gemm"] == "lost a fusion: FusedGemm is now Gemm, Tanh"


def test_an_operator_that_appeared_is_put_in_its_layer(real):
    supply(real, model := stack())
    real.pinned()
    model.graph.node.insert(4, helper.make_node("Max", model.graph.node[3].output[:] * 2, ["z"], "new"))
    model.graph.node[5].input[0] = "z"
    supply(real, model)
    (row,) = [row for row in explained(real).record.explanation.operators if row.change == "appeared"]
    assert (row.name, row.layer, row.pinned_ms) == (f"Max in {name(1)}", name(1), 0)


def test_the_pinned_engine_by_itself_is_listed_slowest_first(real):
    real.pinned(model=stack(wide=1), routes=ONE_THREAD)
    rows = explained(real).passes().explanation.operators
    assert (rows[0].name, rows[0].pinned_ms) == (name(1), rows[0].ms)
    assert [row.ms for row in rows] == sorted((row.ms for row in rows), reverse=True)


def test_unnamed_nodes_in_fp16_are_matched_by_their_outputs(real):
    real.declare(model=stack(wide=1, named=False), routes=f"{ONE_THREAD} -precision=fp16")
    found = explained(real, TUNE).passes().explanation
    assert found.gaps == []
    assert {f"{name(index)}:0" for index in range(5)} <= {row.name for row in found.operators}
