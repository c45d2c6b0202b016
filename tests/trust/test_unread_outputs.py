"""An output that no rule reads must still resemble its reference, and low precision that works always does."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Score, Tolerance
from pytest_gpt.limits.accuracy.resemblance import Resemblance
from pytest_gpt.limits.accuracy.rules import rules_for, scores_in

from support import parsed

READS_A = Tolerance("cos", 0.01, on=lambda outputs, inputs: outputs["a"])


def judged(outputs, references, tolerance=READS_A, loop=False):
    """The output `b` of each sample, beside an `a` that is right."""
    resemblance = Resemblance(rules_for(tolerance, ["a", "b"]), scores_in(tolerance), loop)
    for output, reference in zip(outputs, references, strict=True):
        resemblance.add({"a": np.ones(2), "b": output}, {"a": np.ones(2), "b": reference}, {})
    return resemblance


def passes(outputs, references, **keywords):
    return not list(judged(outputs, references, **keywords).failures())


VIEWS = {
    "values": lambda x: x,
    "probabilities": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "labels": lambda x: x.argmax(-1),
    "the best ten": lambda x: np.argsort(-x)[..., :10],
    "pixels": lambda x: (128 + 30 * x).astype(np.uint8),
    "words": lambda x: x.argmax(-1).astype(str).astype(object),
}


@given(st.integers(0, 999), st.sampled_from(list(VIEWS)))
def test_three_bits_of_precision_pass_and_unrelated_outputs_do_not(seed, kind):
    exact, other = np.random.default_rng(seed).normal(size=(2, 8, 16, 100)).clip(-4, 4)
    coarse = exact.astype(ml_dtypes.float8_e5m2).astype(float)
    view = VIEWS[kind]
    assert passes(view(coarse), view(exact))
    assert not passes(view(other), view(exact))
    assert not passes(np.zeros_like(view(exact)), view(exact))


def test_a_mask_that_fp16_cut_rounding_around_zero_and_a_lost_row_pass():
    assert passes([np.array([1.0, -65504])], [np.array([1.0, -1e9])])
    assert passes([np.full(4, 1e-7)], [np.zeros(4)])
    assert passes([np.ones((9, 4))], [np.ones((10, 4))])
    assert not passes([np.ones((0, 4))], [np.ones((10, 4))])


def test_in_a_loop_what_follows_a_changed_choice_is_not_held_against_the_engine():
    references = np.random.default_rng(0).integers(0, 9, (8, 40))
    diverged = np.concatenate([references[:, :2], references[:, 2:] + 9], axis=1)
    assert passes(diverged, references, loop=True)
    assert not passes(diverged, references)
    assert not passes(references + 9, references, loop=True)


@pytest.mark.parametrize(
    ("tolerance", "unread"),
    [
        (Score(max, on="a", limit=1), ["b"]),
        (Score(max, on=lambda outputs, sample: outputs.get("b"), limit=1), ["a"]),
        (Tolerance("cos", 1, on=lambda outputs, inputs: sum(outputs.values())), []),
        ([READS_A, {"b": Tolerance("cos", 1)}], []),
    ],
)
def test_a_function_is_watched_for_what_it_reads(tolerance, unread):
    assert judged([np.ones(2)], [np.ones(2)], tolerance).unread == unread


def test_an_engine_with_garbage_beside_the_judged_output_fails_and_a_sound_one_names_it(project):
    def two_heads(operator):
        return parsed(
            f"g (float[n, 32] x) => (float[n, 32] y, float[n, 32] boxes) {{ y = Tanh (x)  boxes = {operator} (x) }}"
        )

    project.model(two_heads("Sin"))
    project.model(two_heads("Cos"), "built.onnx")
    keywords = {"tolerance": 'Tolerance("cos", 0.01, on=lambda outputs, _: outputs["y"])', "routes": None}
    project.declare(engine='"built.onnx"', **keywords)
    project.run("--trt-update").fails("inaccurate", 'output "boxes" is read by no rule')
    project.declare(engine='"model.onnx"', **keywords)
    project.run("--trt-update").passes("no rule reads boxes")
