"""Which layer, on ONNX Runtime."""

import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper

from pytest_gpt import Part, Score, Tolerance
from pytest_gpt.core.trials import LayerLoss, LayerLosses
from pytest_gpt.explain import layer_losses
from pytest_gpt.explain.ablation_graph import HEAD
from pytest_gpt.explain.remedy import restoring
from pytest_gpt.guard.modes import CHECK, REPLAY, TUNE, UPDATE
from pytest_gpt.store.pin_json import encode

from explain.planted import DATA, INT8, WIDTH, explained, in_fp16, name, stack, supply
from support import model_of


def pasted(record):
    return json.loads(record.next_steps[-1].partition("routes=")[2].removesuffix(")"))


def test_the_layer_that_causes_the_loss_is_first_and_the_route_that_restores_it_passes(real):
    real.pinned()
    real.declare(model=stack(scaled=1, by=1000))
    real.run(REPLAY).fails("inaccurate", "See which layer:  pytest --trt-explain")
    record = explained(real, REPLAY).fails("inaccurate", f"Confirmed: a build with {name(1)} in fp32 passes")
    culprit, *others = record.explanation.layers
    assert (culprit.name, culprit.precision, record.explanation.gaps) == (name(1), "int8", [])
    assert culprit.loss > 0.01 > max(layer.loss for layer in others) > 0  # The later layers only pass the error on.
    assert not any("--trt-explain" in step for step in record.next_steps)
    real.declare(routes=pasted(record))
    real.run(TUNE).passes()


@pytest.mark.parametrize("more", ["", " -int8:mode=static"])
def test_a_search_that_finds_no_route_explains_its_nearest_miss_without_node_names(real, more):
    real.declare(model=stack(scaled=3, by=1000, named=False), routes=INT8 + more)
    real.run(UPDATE).fails("inaccurate", "See which layer:  pytest --trt-tune --trt-explain")
    record = explained(real, TUNE).fails("inaccurate")
    assert record.explanation.remedy.restored == [f"{name(3)}:0"]
    real.declare(routes=pasted(record))
    real.run(TUNE).passes()


def test_what_the_automatic_search_measured_stands_beside_a_layers_loss(real):
    real.pinned()
    pin = replace(
        real.store.load(*real.store.paths()), layer_losses=LayerLosses("", [LayerLoss(f"-precision:@{name(1)}", 0.25)])
    )
    real.store.path(pin.test, pin.target).write_bytes(encode(pin))
    for mode in (CHECK, REPLAY):
        layers = explained(real, mode).passes("in the search").explanation.layers
        assert {layer.name: layer.searched_loss for layer in layers if layer.searched_loss} == {name(1): 0.0025}


def test_a_layer_that_a_group_keeps_in_fp32_is_not_blamed(real):
    real.declare(model=stack(scaled=1, by=1000), groups={"kept": "/1/*"}, routes=f"{INT8} -precision:kept=fp32")
    layers = explained(real, TUNE).passes().explanation.layers
    assert sorted(layer.name for layer in layers) == [name(0), name(2), name(3), name(4)]


def test_a_group_named_rest_lowers_its_layers_as_any_other_does(real):
    real.declare(groups={"rest": "/1/*"}, routes="-precision:rest=int8")
    assert [layer.name for layer in explained(real, TUNE).passes().explanation.layers] == [name(1)]


def test_layers_in_the_type_of_the_rest_are_ranked_too(real):
    real.declare(routes=f"-precision:@{name(1)}=int8 -precision:rest=fp16")
    layers = explained(real, TUNE).passes().explanation.layers
    assert [layer.precision for layer in layers] == ["int8", *["fp16"] * 4]


def test_an_overflow_is_named_with_its_range_and_the_limit(real):
    real.declare(model=stack(scaled=2, by=1e5, channels=WIDTH))
    supply(real, in_fp16(stack(scaled=2, by=1e5, channels=WIDTH), "/2/Mul:0"))
    found = explained(real, TUNE).fails("inaccurate", "is the first tensor that overflows", "65,504").explanation
    assert (found.layers[0].name, found.layers[0].loss) == (name(1), None)
    assert (found.overflow.tensor, found.overflow.precision) == ("/2/Mul:0", "fp16")
    assert max(found.overflow.high, -found.overflow.low) > found.overflow.limit == 65504


def test_an_overflow_that_the_real_engine_escapes_is_named_too(real):
    steps = [("MatMul", ["x", "up"], ["large"]), ("Max", ["large", "x"], ["z"]), ("MatMul", ["z", "down"], ["y"])]
    weights = {"up": np.eye(WIDTH, dtype="f") * 5e4, "down": np.eye(WIDTH, dtype="f") / 5e4}
    kind = (TensorProto.FLOAT, ["rows", WIDTH])
    model = model_of([helper.make_node(*step) for step in steps], {"x": kind}, {"y": kind}, weights)
    real.declare(model=model, routes="-precision=fp16")
    record = explained(real, TUNE).passes("is accurate all the same", "with no pinned engine to compare")
    assert (record.explanation.overflow.tensor, record.explanation.remedy) == ("large", None)


def test_a_model_that_moved_is_compared_with_the_pinned_engine(real):
    real.pinned()
    real.declare(model=stack(retrained=3))
    found = explained(real).fails("stale", "each one's change since the pin", "did not change still").explanation
    assert found.layers[0].name == name(3)
    assert found.layers[0].loss > 0.01 > found.layers[1].loss


def test_parts_in_a_loop_are_ranked_together(real):
    def run(engines, sample):
        return engines["second"](x=engines["first"](x=sample["x"])["y"])

    parts = {"first": stack(2), "second": Part(stack(3, scaled=1, by=1000))}
    real.declare(model=None, parts=parts, run=run)
    record = explained(real, TUNE).fails(
        "inaccurate", "by the relative error", "for second in test.py::test, which passes:  Part("
    )
    assert record.explanation.layers[0].name == f"second:{name(1)}"
    assert {row.name.partition(":")[0] for row in record.explanation.operators} == {"first", "second"}
    real.declare(parts={**parts, "second": Part(parts["second"].model, routes=pasted(record))})
    real.run(TUNE).passes()


def test_under_a_score_the_layers_go_by_their_error(real):
    score = Score(lambda truth, found: np.mean(np.equal(truth, found)), on=lambda o, s: o["y"].argmax(1), max_drop=0.2)
    real.declare(model=stack(scaled=4, by=1000), tolerance=score)
    assert explained(real, TUNE).fails("inaccurate").explanation.remedy.restored == [name(4)]


def test_a_loss_that_no_precision_explains_is_said_to_be_so(real):
    real.declare(data=[{**sample, "y": sample["x"]} for sample in DATA])
    found = explained(real, TUNE).fails("inaccurate", "with every layer in fp32").explanation
    assert found.remedy is None


def test_branches_that_read_outer_tensors_are_spliced_too(real):
    model = stack(scaled=1, by=1000)
    model.graph.node[-1].output[0] = "z"
    result = helper.make_tensor_value_info("r", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Neg", ["z"], ["r"])], "branch", [], [result])
    yes = helper.make_tensor("yes", TensorProto.BOOL, [], [True])
    model.graph.initializer.append(yes)
    model.graph.node.append(helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch))
    real.declare(model=model)
    assert explained(real, TUNE).fails("inaccurate").explanation.remedy.restored == [name(1)]


def test_of_very_many_layers_only_the_worst_stretches_are_ranked(real, monkeypatch):
    monkeypatch.setattr(layer_losses, "_MOST_SINGLES", 10)
    real.declare(model=stack(25, scaled=17, by=1000))
    found = explained(real, TUNE).fails("inaccurate", "Of 25 layers, only the 15").explanation
    assert found.layers[0].name == name(17)


def test_a_graph_without_layers_is_one(real):
    kind = (TensorProto.FLOAT, ["rows", WIDTH])
    real.declare(model=model_of([helper.make_node("Tanh", ["x"], ["y"])], {"x": kind}, {"y": kind}))
    real.declare(tolerance=Tolerance("lInf", 1e-9))
    supply(real, model_of([helper.make_node("Sin", ["x"], ["y"])], {"x": kind}, {"y": kind}))
    assert [layer.name for layer in explained(real, TUNE).fails("inaccurate").explanation.layers] == [HEAD]


@pytest.mark.parametrize(
    ("kept", "knobs"),
    [
        ({"a1"}, {"-precision": "fp16", "-precision:@a1": "fp32"}),
        ({"a1", "a2"}, {"-precision": "fp16", "-precision:@a#": "fp32"}),
        ({HEAD, "a2"}, {"-precision": "fp32", "-precision:@a1": "fp16", "-precision:@b": "fp16"}),
    ],
)
def test_a_restoring_route_is_short(kept, knobs):
    assert restoring({"-precision": "fp16"}, dict.fromkeys([HEAD, "a1", "a2", "b"], "fp16"), kept) == knobs
