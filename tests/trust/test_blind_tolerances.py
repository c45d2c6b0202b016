import numpy as np
import pytest
from onnx import TensorProto, helper

from pytest_gpt import Tolerance
from pytest_gpt.cli import main
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import TUNE, UPDATE, UPDATE_BY_REPLAY
from pytest_gpt.limits.accuracy import vacuity
from pytest_gpt.limits.accuracy.rules import rules_for

from fake import sample
from support import WIDTH, batch, model_of

COS = Tolerance("cos", 0.01)


def warnings(make, tolerance=COS, rows=8):
    samples = [({"x": batch(seed, rows)}, {"y": make(batch(seed, rows)).astype("f")}) for seed in range(6)]
    return list(vacuity.decoy_warnings(rules_for(tolerance, ["y"]), lambda: samples))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("make", "tolerance", "words"),
    [
        (lambda x: np.where(np.arange(WIDTH) < 2, -1e4, x), COS, "huge or constant"),
        (lambda x: np.where(np.arange(WIDTH) < 29, np.finfo("f").min, x), COS, "huge or constant"),
        (lambda x: np.where(x > 1, -1e9, x), COS, "huge or constant"),
        (lambda x: np.concatenate([abs(x[:, :4]) * 640, softmax(x)], 1), COS, "huge or constant"),
        (lambda x: x + 50, COS, "mixed up"),
        (lambda x: x + 8, COS, "the mean row"),
        (lambda x: x[:, 0], Tolerance("labels", 0.01), "shifted"),
        (lambda x: x + 50, Tolerance("cos", 0.01, on=lambda out, _: out["y"] * 2), "mixed up"),
    ],
    ids=["a mask", "mostly masked", "a moving mask", "boxes", "an offset", "a small offset", "one score", "a view"],
)
def test_a_decoy_that_passes_is_named(make, tolerance, words, rows):
    (warning,) = warnings(make, tolerance, rows)
    assert words in warning or (rows == 1 and tolerance.metric == "labels")


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda x: x, COS),
        (lambda x: x, Tolerance("labels", 0.01)),
        (lambda x: np.maximum(x, 0), COS),
        (lambda x: softmax(x * 20), COS),
        (lambda x: softmax(x), Tolerance("lInf", 0.05)),
        (lambda x: np.where(np.arange(WIDTH) < 2, -np.inf, x), COS),
        (lambda x: np.where(np.arange(WIDTH) < 2, -1e4, x), [COS, Tolerance("l0", 0.01, atol=0.1)]),
        (lambda x: x[:, :1], Tolerance("lInf", 0.01)),
    ],
)
def test_an_ordinary_output_gets_no_warning(make, tolerance, rows):
    assert warnings(make, tolerance, rows) == []


@pytest.mark.parametrize(
    ("make", "words"),
    [(lambda x: x, None), (lambda x: x + 100, "mixed up"), (lambda x: np.where(np.arange(WIDTH) < 2, -300, x), "huge")],
)
def test_sequences_that_all_differ_in_length_have_decoys_too(make, words):
    inputs = [batch(length, length)[None] for length in range(3, 12)]
    samples = [({"x": x}, {"y": make(x).astype("f")}) for x in inputs]
    found = list(vacuity.decoy_warnings(rules_for(COS, ["y"]), lambda: samples))
    assert [words in warning for warning in found] == ([True] if words else [])


def test_init_writes_a_tolerance_that_sees_past_a_mask(project):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Where", ["open", "h", "fill"], ["y"])]
    weights = {"w": np.eye(WIDTH, dtype="f"), "open": np.arange(WIDTH) > 1, "fill": np.float32(-1e4)}
    kind = (TensorProto.FLOAT, ["n", WIDTH])
    project.model(model_of(nodes, {"x": kind}, {"y": kind}, weights))
    (project.path / "test_guard.py").unlink()
    assert main(["init", "model.onnx", "--data=data"]) == 0
    assert 'Tolerance("l0", 0.01, atol=0.' in (project.path / "test_model.py").read_text()
    assert project.run("--trt-update").passes().guard["warnings"] == []
    project.model(model_of(nodes, {"x": kind}, {"y": kind}, {**weights, "w": -weights["w"]}))
    project.run("--trt-update").fails("moved")


def test_small_moves_of_the_model_add_up_until_one_is_accepted(lab):
    lab.pinned()
    for step in (1, 2):
        lab.model(scale=1 + 0.02 * step)
        run = lab.run(UPDATE)
    run.passes("warning  drift: the references have moved by up to 158% of the tolerance, in 2 updates")
    assert lab.run().passes("drift: the references").drift.share == pytest.approx(1.58)
    assert lab.run(UPDATE_BY_REPLAY, accept=(Verdict.MOVED,)).passes("accepted moved: the references").warnings == []
    assert lab.pin.drift.updates == 0


@pytest.mark.parametrize(("offset", "warns"), [(1e-3, True), (0.4, False), (100, False)])
def test_a_holdout_that_nearly_equals_the_data(lab, offset, warns):
    lab.declare(holdout={"x": sample(1)["x"] + offset})
    assert ("holdout nearly equals" in lab.run(TUNE).text) == warns
