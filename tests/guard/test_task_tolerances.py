"""Tolerances by label, short list and chosen index, and the warnings for thin data."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Tolerance, assert_topk
from pytest_gpt.limits.accuracy import metrics

from support import ONE_THREAD, batch, parsed


def variants(project, reference, other, **keywords):
    project.model(parsed(reference))
    project.model(parsed(other), "other.onnx")
    models = '{"model": "model.onnx", "other": "other.onnx"}'
    project.declare(model=models, routes=repr(f"{ONE_THREAD} -model=other"), **keywords)
    return project.run("--trt-tune")


SAME = "g (float[n, 3] x) => (float[n, 3] y) { y = Identity (x) }"
NUDGED = "g (float[n, 3] x) => (float[n, 3] y) <float[3] b = {0, 0, 0.5}> { y = Add (x, b) }"
ONE_IN_TEN = "[np.array([[0, 2, 1.8 if n == 3 else -n - 1.0]]) for n in range(10)]"


def test_labels_are_counted_over_the_whole_set(project):
    assert (
        variants(project, SAME, NUDGED, data=ONE_IN_TEN, tolerance='Tolerance("labels", 0.15)').passes().guard["loss"]
        == 0.1
    )
    run = variants(project, SAME, NUDGED, data=ONE_IN_TEN, tolerance='Tolerance("labels", 0.05)')
    run.fails(
        "inaccurate", "labels loss 0.1", "the 10 rows of the data", "first in sample 3", "chose 2, the reference 1"
    )


def test_the_holdout_is_not_diluted_by_the_data(project):
    keywords = {"data": ONE_IN_TEN, "holdout": "np.array([[0, 2, 1.9]])", "tolerance": 'Tolerance("labels", 0.3)'}
    variants(project, SAME, NUDGED, **keywords).fails("inaccurate", "rows of the holdout")


def test_overlap_ignores_the_order_within_the_best(project):
    keywords = {"data": "np.array([[0, 2, 1.8]])", "tolerance": 'Tolerance("overlap", 0.1, k=2)'}
    variants(project, SAME, NUDGED, **keywords).passes()
    keywords["data"] = "np.array([[0, 2, 1.8], [1, 2, 0.8]])"
    variants(project, SAME, NUDGED, **keywords).fails("inaccurate", "top-2 overlap loss 0.25")


def best_two(bias):
    return f"""g (float[n, 4] x) => (int64[n, 2] chosen) <float[4] b = {{{bias}}}, int64[1] k = {{2}}> {{
        s = Add (x, b)  v, chosen = TopK (s, k) }}"""


@pytest.mark.parametrize("scores", ['"x"', 'lambda references, inputs: inputs["x"]'])
def test_an_engine_may_pick_another_tied_index_but_not_a_smaller_score(project, scores):
    keywords = {"data": "np.array([[1, 9, 1, 0.999]])", "tolerance": f'Tolerance("indices", 0, scores={scores})'}
    variants(project, best_two("0, 0, 0, 0"), best_two("0, 0, 1, 0"), **keywords).passes()
    run = variants(project, best_two("0, 0, 0, 0"), best_two("0, 0, 0, 1"), **keywords)
    run.fails("inaccurate", "it chose 1, 3, the reference 1, 0")


@given(st.lists(st.sampled_from([0.0, -0.0, 1.0, 1 + 2**-52, np.inf, np.nan]), min_size=3, max_size=6), st.data())
def test_indices_agrees_with_the_oracle(row, data):
    scores = np.array([row])
    chosen = np.array([data.draw(st.lists(st.integers(-2, len(row)), min_size=2, max_size=2))])
    wrong = metrics.indices(chosen, np.argsort(scores)[:, -2:], scores)[0]
    try:
        assert_topk(scores, chosen)
    except AssertionError:
        assert wrong
    else:
        assert not wrong


@pytest.mark.parametrize(
    ("tolerance", "words"),
    [
        ('Tolerance("indices", 0, scores="x")', "which are not indices"),
        ('Tolerance("indices", 0, scores="z")', "is no output or input"),
        ('Tolerance("overlap", 0.1, k=32)', "guards nothing"),
    ],
)
def test_a_task_metric_that_does_not_fit(project, tolerance, words):
    project.declare(tolerance=tolerance)
    project.run("--trt-tune").fails("invalid", words)


@pytest.mark.parametrize(
    ("metric", "options"),
    [("overlap", {}), ("overlap", {"k": 0}), ("cos", {"k": 1}), ("indices", {}), ("l1", {"scores": "x"})],
)
def test_options_belong_to_their_metric(metric, options):
    with pytest.raises(ValueError, match="Tolerance: "):
        Tolerance(metric, 0.1, **options)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"data": "support.batch(0, 2)"}, "1 distinct sample with 2 distinct rows"),
        ({"data": "support.batch(0, 1).repeat(32, 0)"}, "1 distinct sample with 1 distinct row in all"),
        ({"holdout": "[support.batch(1)[::-1], support.batch(9)]"}, "1 of 2 holdout samples also in the tuning data"),
        ({"data": "[support.batch(0) + n * 1e-4 for n in range(9)]"}, "all 9 samples are alike"),
        ({"holdout": "[support.batch(1), support.batch(9)]"}, "1 of 2 holdout samples also in the tuning data"),
        ({"shapes": '{"x": ((1, 32), (8, 32), (64, 32))}'}, "the samples only from (8, 32) to (8, 32)"),
    ],
)
def test_thin_data_is_visible(project, keywords, words):
    project.declare(**keywords)
    (warning,) = project.run("--trt-tune").passes().guard["warnings"]
    assert words in warning


def test_a_winner_near_its_limit_is_called_out(project):
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Identity (x) }"))
    for index in range(4):
        project.sample(index, x=batch(index), y=batch(index) + 0.095)
    project.declare(tolerance='Tolerance("lInf", 0.1)')
    project.run("--trt-tune").passes("takes 95% of its tolerance")
