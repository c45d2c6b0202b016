"""`share=` and `confidence=`, and what a plain holdout shows."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Rows, Score, Tolerance
from pytest_gpt.core.routes import Knob
from pytest_gpt.guard import modes
from pytest_gpt.limits.accuracy import bounds
from pytest_gpt.limits.accuracy.score import ScoredSet

from fake import sample

SHARE = Tolerance("lInf", 0.5, share=0.99)


def rows(count, sign=1):
    """The negative ones are for a holdout."""
    table = [{"value": sign * (number + 1), "label": (number + 1) % 2} for number in range(count)]
    return Rows(table, lambda rows: {"x": np.array(rows["value"], float)[:, None]}, 50)


def missing(**values_by_label):
    return lambda label, inputs: np.isin(inputs["x"], values_by_label.get(label, []))


def accuracy(truth, predicted):
    return np.mean(np.equal(truth, predicted))


def score(max_drop=0.01, confidence=0.95):
    def parity(outputs, sample):
        return outputs["y"][:, 0].round() % 2

    return Score(accuracy, on=parity, truth="label", max_drop=max_drop, confidence=confidence)


@given(st.integers(1, 400), st.floats(0.5, 0.999))
def test_the_test_of_a_share_is_the_exact_binomial_one(count, share):
    def chance(misses):
        return sum(math.comb(count, k) * (1 - share) ** k * share ** (count - k) for k in range(misses + 1))

    allowed = bounds.most_misses(count, share)
    assert chance(allowed) <= 0.05 + 1e-12 < chance(allowed + 1) + 2e-12
    assert (allowed >= 0) == (count >= bounds.fewest_samples(share))
    assert bounds.share_shown(count, allowed + 1) < share + 1e-6


def test_a_plain_holdout_says_what_it_shows_without_its_repeats(lab):
    lab.declare(holdout=[*map(sample, range(-16, 0)), sample(-1), sample(1)])
    lab.run(modes.UPDATE).passes("16 samples without a miss show, with 95% confidence, that 83% of such inputs")


def test_a_share_forgives_as_many_misses_as_the_holdout_can_afford(lab):
    lab.script.extra_loss = missing(on1=[7, -5])
    lab.declare(data=rows(100), holdout=rows(473, -1), tolerance=SHARE)
    lab.run(modes.UPDATE).passes("473 rows with 1 over the limit show, with 95% confidence, that 99% of")
    lab.script.extra_loss = missing(on1=[-5, -9])
    lab.run().fails("inaccurate", "on 471 of 473 rows, which shows 98.7%; the share must be 99%", "holdout row 8 (1)")
    lab.script.extra_loss = missing(on1=[7, 8])
    lab.run().fails("inaccurate", "on 98 of 100 rows; the share must be 99%")
    lab.script.extra_loss = lambda label, inputs: np.where(inputs["x"] == 7, np.nan, 0)
    lab.run().fails("inaccurate", "has NaN")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"holdout": None}, "share=0.99 needs a holdout of 299 rows, and there is none"),
        ({"holdout": rows(298, -1)}, "the holdout has 298 rows, and share=0.99 needs 299"),
        ({"holdout": [sample(-1), sample(-2)]}, "the holdout has 2 samples, and share=0.99 needs 299"),
        ({"holdout": [sample(-1)] * 300}, "holdout sample 1 (a list) has the inputs of another sample"),
        ({"tolerance": Tolerance("l1", 1, share=0.99, on=lambda outputs, _: outputs["y"].sum())}, "has 6 calls"),
        ({"tolerance": score(), "holdout": rows(100, -1)}, "with confidence=0.95 needs 300"),
        ({"tolerance": score(), "holdout": None, "routes": "-tile=[0|1|2]"}, "does not choose its route by"),
    ],
)
def test_what_no_engine_could_show_is_invalid(lab, keywords, words):
    lab.declare(**{"data": rows(50), "holdout": rows(299, -1), "tolerance": SHARE, **keywords})
    lab.run(modes.UPDATE).fails("invalid", words)
    assert lab.script.built == []


@pytest.mark.parametrize("value", [0, 1, 99, -0.5])
def test_a_share_and_a_confidence_lie_below_1(value):
    with pytest.raises(ValueError, match="share must lie between 0 and 1"):
        Tolerance("cos", 0.01, share=value)
    with pytest.raises(ValueError, match="confidence must be from"):
        score(confidence=value)


def test_asking_for_less_is_weaker(lab):
    lab.pinned(data=rows(50), holdout=rows(480, -1), tolerance=[SHARE, score()])
    for less in ([Tolerance("lInf", 0.5, share=0.9), score()], [SHARE, score(confidence=None)]):
        lab.declare(tolerance=less)
        lab.run().fails("weaker")
    lab.declare(tolerance=[Tolerance("lInf", 0.5), score(confidence=0.99)])
    lab.run().fails("stale")


def test_the_bound_decides_and_not_the_estimate(lab):
    lab.script.extra_loss = missing(on1=[-1, -2, -3])
    lab.declare(data=rows(50), holdout=rows(500, -1), tolerance=score(confidence=None))
    lab.run(modes.TUNE).passes("drop 0.006")
    lab.declare(tolerance=score())
    lab.run(modes.TUNE).fails("inaccurate", "is 0.994", "with 95% confidence it is no worse than 0.984")


@pytest.mark.parametrize(("wrong", "poisson_bound"), [(0, 2.996), (1, 4.744), (5, 10.513), (200, 224.9)])
def test_for_rows_that_are_right_or_wrong_the_bound_is_poisson_s(wrong, poisson_bound):
    source = np.arange(4000.0)[:, None]
    scored = ScoredSet(score(), "holdout")
    scored.add("", {"y": source + (source < wrong)}, {"y": source}, {"label": source[:, 0] % 2}, batch=4000)
    _, result = scored.judged(deciding=True)
    assert result.bound * 4000 == pytest.approx(poisson_bound, rel=0.04)


@pytest.mark.parametrize(("failing", "winner"), [("", "3"), ("3", "2"), ("2", "1"), ("1", "0")])
def test_a_search_tests_the_safest_route_first_and_none_after_a_failure(lab, failing, winner):
    lab.script.knobs = {"-tile": Knob("0", ("0", "1", "2", "3"))}
    lab.script.label = lambda route: route["-tile"]
    lab.script.ms = lambda route: 16 / 2 ** int(route["-tile"])
    lab.script.loss = lambda route: 0.16 * int(route["-tile"])
    lab.script.extra_loss = missing(**{failing: [-5]})
    lab.declare(data=rows(50), holdout=rows(299, -1), tolerance=SHARE, routes="-tile=[0|1|2|3]")
    assert lab.run(modes.TUNE).passes().route == f"-tile={winner}"


@pytest.mark.parametrize(("most_in_int8", "kept"), [(3, 1), (2, 2)])
def test_the_automatic_search_has_a_safer_mix_ready(lab, most_in_int8, kept):
    """Each layer in int8 harms one row of data a little. With all four, it misses."""
    layers = ["a", "b", "c", "d"]

    def in_int8(route):
        return sum(route.get(f"-precision:@{layer}", route["-precision"]) == "int8" for layer in layers)

    lab.model(layers=layers)
    lab.script.knobs, lab.script.recipes = {}, [{"-precision": "int8"}]
    lab.script.label = lambda route: str(in_int8(route))
    lab.script.ms = lambda route: 16 * 0.7 ** in_int8(route)
    lab.script.extra_loss = lambda label, inputs: (
        0.16 * int(label) * (inputs["x"] == 7) + (int(label) > most_in_int8) * (inputs["x"] == -5)
    )
    lab.declare(data=rows(50), holdout=rows(299, -1), tolerance=SHARE, routes="auto")
    assert lab.run(modes.TUNE).passes().route.count("=fp32") == kept


def test_a_slower_route_cannot_fail_the_default(lab):
    lab.script.by_label(ms={"on0": 20})
    lab.script.extra_loss = missing(on0=[-5])
    lab.declare(data=rows(50), holdout=rows(299, -1), tolerance=SHARE, routes="-tile=[1|0]")
    assert lab.run(modes.TUNE).passes().route == "-tile=1"


@pytest.mark.parametrize("kind", [int, float, str])
def test_the_bound_allows_for_a_wrong_answer_in_a_rare_class(kind):
    def recall(truth, predicted):
        return np.mean([answer == kind(1) for true, answer in zip(truth, predicted, strict=True) if true == kind(1)])

    labels = [kind(int(number >= 396)) for number in range(400)]
    scored = ScoredSet(Score(recall, on=lambda *_: labels, truth="label", max_drop=0.01, confidence=0.95), "holdout")
    scored.add("", {}, {}, {"label": labels}, batch=400)
    assert scored.judged(deciding=True)[1].bound == pytest.approx(3 / 4, rel=0.01)


def test_the_tokens_of_one_input_count_as_one():
    tokens = {"y": np.arange(100.0)[:, None]}
    scored = ScoredSet(score(), "holdout")
    for _ in range(20):
        scored.add("", tokens, tokens, {"label": np.arange(100) % 2})
    assert scored.judged(deciding=True)[1].bound == pytest.approx(3 / 20, rel=0.01)


def test_an_axis_that_is_as_long_as_the_batch_is_not_taken_for_the_rows(lab):
    def by_step(outputs, inputs):
        return np.tile(outputs["y"].T, (50, 1))

    lab.declare(data=rows(50), holdout=rows(300, -1), tolerance=Tolerance("l1", 1, share=0.99, on=by_step))
    lab.run(modes.UPDATE).fails("invalid", "the holdout has 6 calls", "Give Rows batch=1")


def test_a_share_that_zeros_would_meet_is_refused(lab):
    lab.declare(data=rows(50), holdout=rows(50, -1), tolerance=Tolerance("lInf", 48.5, share=0.9))
    lab.run(modes.UPDATE).fails("invalid", "all-zero outputs would pass")


def test_a_share_forgives_no_row_that_depends_on_its_batch(lab):
    lab.script.extra_loss = lambda label, inputs: 0.3 * (inputs["x"] == 7) * (len(inputs["x"]) == 1)
    tolerance = Tolerance("lInf", 0.5, share=0.9)
    lab.declare(data=rows(50), holdout=rows(50, -1), tolerance=tolerance, determinism="batch")
    lab.run(modes.UPDATE).fails("nondeterministic")
