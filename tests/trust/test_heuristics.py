"""Why four heuristics are no simpler: each test has a case that the heuristic gets right and a simpler rule wrong."""

import inspect

import numpy as np
import onnx
import pytest

from pytest_gpt import Score, Tolerance, load, tune
from pytest_gpt.guard.modes import TUNE
from pytest_gpt.limits.accuracy import broken_outputs, judging, vacuity
from pytest_gpt.limits.accuracy.rules import rules_for
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.workloads import thin_data
from pytest_gpt.workloads.reading import WorkloadReader

from support import ONE_THREAD, WIDTH, batch, parsed

RULES = rules_for(Tolerance("cos", 0.01), ["y"])
FEATURES = 4096


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def word_counts(seed):
    return (np.random.default_rng(seed).random((32, FEATURES)) < 0.005).astype("f")


def pixels(seed):
    return np.random.default_rng(seed).random((32, FEATURES)).astype("f")


def some_columns(rows):
    return rows[:, :: FEATURES // 32]


def sums_without_signs(rows):
    return rows.reshape(len(rows), -1, 32).sum(axis=1)


@pytest.mark.parametrize(
    ("data", "holdout", "is_copy", "simpler"),
    [
        (word_counts(0), word_counts(1), False, some_columns),
        (pixels(0), pixels(0) + np.float32(2 / 255), True, sums_without_signs),
    ],
    ids=["other texts", "the same images, a shade brighter"],
)
def test_a_copied_holdout_is_found_by_random_projections(lab, monkeypatch, data, holdout, is_copy, simpler):
    identity = parsed(f"g (float[n, {FEATURES}] x) => (float[n, {FEATURES}] y) {{ y = Identity (x) }}")
    onnx.save(identity, lab.path / "model.onnx")
    lab.declare(data={"x": data}, holdout={"x": holdout}, tolerance=Tolerance("lInf", 0.1))

    def warns():
        return any("holdout nearly equals" in warning for warning in lab.run(TUNE).passes().warnings)

    assert warns() == is_copy
    monkeypatch.setattr(thin_data, "_folded", simpler)
    assert warns() != is_copy


def boxes_and_scores(x):
    return np.concatenate([abs(x[:, :4]) * 640, softmax(x)], axis=1)


def image_with_a_dark_corner(x):
    return np.where(np.arange(WIDTH) == 0, abs(x) / 100, 10 + abs(x) * 100)


def masked(x):
    return np.where(np.arange(WIDTH) < 2, -1e4, x)


def mostly_one_sure_class(x):
    return softmax(np.where(np.arange(WIDTH) == 0, x + 3, x) * 30).astype("f")


@pytest.mark.parametrize(
    ("constant", "without", "make", "rows", "count", "is_blind"),
    [
        ("_HUGE", 1, boxes_and_scores, 8, 6, True),
        ("_DWARFED", 1, lambda x: x, 8, 6, False),
        ("_LEAST_DWARFED_SHARE", 0, image_with_a_dark_corner, 8, 6, False),
        ("_LARGEST_PROBABILITY", 0, lambda x: softmax(x * 20), 8, 6, False),
        ("_ROWS_TO_SHOW_A_CONSTANT", 1, masked, 1, 1, True),
        ("_ROWS_TO_SHOW_A_CONSTANT", 2, mostly_one_sure_class, 2, 20, False),
    ],
    ids=["boxes", "plain logits", "an image", "probabilities", "a mask in a lone row", "two rows that agree"],
)
def test_each_constant_of_the_decoy_for_huge_elements_decides_a_case(
    monkeypatch, constant, without, make, rows, count, is_blind
):
    inputs = [batch(seed, rows) for seed in range(count)]
    samples = [({"x": x}, {"y": make(x.astype(float)).astype("f")}) for x in inputs]

    def warns():
        return any("huge or constant" in warning for warning in vacuity.decoy_warnings(RULES, lambda: samples))

    assert warns() == is_blind
    monkeypatch.setattr(broken_outputs, constant, without)
    assert warns() != is_blind


def int8_summary(rng, samples, rows):
    """Of a layer with weights rounded to 8 bits, on new samples."""
    weights = np.random.default_rng(0).normal(size=(WIDTH, 10))
    step = abs(weights).max() / 127
    rounded = np.round(weights / step) * step
    summary = AccuracySummary()
    for x in rng.normal(size=(samples, rows, WIDTH)):
        summary.add("", judging.judge(RULES, {"y": x @ rounded}, {"y": x @ weights}, {}))
    return summary


def growth_of_the_worst_loss(rows):
    """The factor by which it grows among ten times as many samples, and the factor that was projected."""
    rng = np.random.default_rng(0)
    few = [int8_summary(rng, 32, rows) for _ in range(15)]
    many = [int8_summary(rng, 320, rows) for _ in range(5)]
    worst = np.median([summary.worst.share for summary in few])
    real = np.median([summary.worst.share for summary in many])
    projected = np.median([summary.projected for summary in few])
    return real / worst, projected / worst


def test_the_exponential_tail_leaves_room_only_where_losses_vary():
    """A fixed margin either leaves single rows too little room, or wastes much of the tolerance on batches."""
    batches, batches_projected = growth_of_the_worst_loss(rows=64)
    single_rows, single_rows_projected = growth_of_the_worst_loss(rows=1)
    assert batches_projected == pytest.approx(batches, rel=0.05)
    assert 1.3 * batches < single_rows_projected < single_rows


def tuned_with_text(forward, key, texts):
    """A module with `**kwargs`, under a score whose own function may read any key of a sample."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    model = type("Net", (torch.nn.Module,), {"forward": forward})()

    def on(outputs, sample):
        return [f"{sample.get('caption')} {row}" for row in outputs["output"].argmax(-1)]

    score = Score(lambda truth, predicted: np.mean(np.equal(truth, predicted)), on=on, limit=1)
    data = [{"x": batch(seed), key: text} for seed, text in enumerate(texts)]
    return tune(model=model, data=data, tolerance=score, routes=ONE_THREAD, backend="onnxruntime")


def test_text_that_a_module_swallows_is_no_constant(monkeypatch):
    """The simpler rule: every unknown text is a constant. It refuses a caption that differs between samples."""

    def tuned():
        return tuned_with_text(lambda self, x, **rest: x * 2, "caption", ["a", "b", "c", "d"])

    assert tuned().scores
    monkeypatch.setattr(WorkloadReader, "_ignored_text", lambda *_: [])
    with pytest.raises(ValueError, match="caption"):
        tuned()


def test_text_that_a_module_reads_from_kwargs_is_not_ignored(monkeypatch, tmp_path):
    """The simpler rule: every text that the signature does not name is ignored. It passes another model's engine."""
    x = batch(0)

    def forward(self, x, **rest):
        return x * 2 if rest.get("mode") == "double" else x * 3

    def served(folder):
        tuned_with_text(forward, "mode", ["double"] * 4).export(folder)
        with load(folder) as engine:
            return engine(x=x)["output"]

    def unnamed_text(self, first, signature):
        named = inspect.signature(forward).parameters
        return [name for name, value in first.items() if isinstance(value, str) and name not in named]

    np.testing.assert_allclose(served(tmp_path / "heuristic"), x * 2)
    monkeypatch.setattr(WorkloadReader, "_ignored_text", unnamed_text)
    np.testing.assert_allclose(served(tmp_path / "simpler"), x * 3)
