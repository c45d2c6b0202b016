"""`Score` on the scripted backend, whose engine adds its loss to every value."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Score, Tolerance
from pytest_gpt.guard.modes import REPLAY, TUNE, UPDATE
from pytest_gpt.limits.accuracy.score import ScoredSet

from fake import sample


def accuracy(truth, predicted):
    return np.mean(np.equal(truth, predicted))


def is_high(outputs, sample):
    return outputs["y"][:, 0] >= 50


def labelled(start=0, flipped=()):
    """The rows 0 to 99, of which those from 50 on are high. A loss of n gets n rows wrong."""
    rows = np.arange(100.0) + start
    labels = (rows >= 50) ^ np.isin(rows, flipped)
    return [{"x": x[:, None], "label": label} for x, label in zip(np.split(rows, 4), np.split(labels, 4), strict=True)]


def score(metric=accuracy, **limits):
    return Score(metric, **{"on": is_high, "truth": "label", **(limits or {"max_drop": 0.03})})


@pytest.fixture
def scored(lab):
    lab.declare(data=labelled(), tolerance=score())
    return lab


@pytest.mark.parametrize("search", ["fast", "mixed", "full"])
def test_a_search_takes_the_fastest_route_within_the_drop(scored, search):
    scored.script.by_label(ms={"on0": 2, "on2": 5}, loss={"on0": 4, "on2": 3})
    record = scored.pinned(routes="-tile=[0|1|2]", search=search)
    (found,) = record.scores
    assert (record.route, found.score, found.source, found.rows) == ("-tile=2", 0.97, 1, 100)
    assert found.low < found.drop < found.high
    scored.run().passes("accuracy is 0.97, the source model's 1, limit 0.97", "95% interval")


def test_a_dropped_score_is_red_and_a_better_one_passes(scored):
    scored.pinned(data=labelled(flipped=range(40, 50)))
    scored.script.loss = lambda route: 10
    assert scored.run(REPLAY).passes().scores[0].drop == pytest.approx(-0.1)
    scored.script.loss = lambda route: -4
    scored.run(REPLAY).fails("inaccurate", "the score accuracy is 0.86, the source model's 0.9, limit 0.87")


def test_a_limit_binds_even_where_the_source_model_misses_it(scored):
    scored.declare(data=labelled(flipped=range(40, 50)), tolerance=score(limit=0.95))
    scored.run(TUNE).fails("inaccurate", "is 0.9, the source model's 0.9, limit 0.95")
    scored.script.loss = lambda route: 5
    scored.run(TUNE).passes()


def test_the_holdout_has_a_score_of_its_own(scored):
    scored.script.by_label(ms={"on0": 5})
    scored.script.holdout_loss = lambda route: 9 * (route["-tile"] == "0")
    holdout = [{"x": np.arange(-1.0, 99)[:, None], "label": np.arange(-1, 99) >= 50}]
    record = scored.pinned(routes="-tile=[0|1]", holdout=holdout)
    assert (record.route, [one.set for one in record.scores]) == ("-tile=1", ["data", "holdout"])


def test_without_a_truth_the_source_model_is_the_truth(lab):
    def error(truth, predicted):
        return np.abs(np.subtract(truth, predicted)).mean()

    lab.script.loss = lambda route: 0.25
    assert lab.pinned(tolerance=Score(error, on="y", limit=0.5, lower_is_better=True)).scores[0].score == 0.25


def test_auto_steers_by_a_smooth_loss_where_no_single_layer_moves_the_score(scored):
    costs = {"a": 0.1, "b": 0.9, "c": 0.1, "d": 0.1}

    def low(route):
        return [name for name in costs if route.get(f"-precision:@{name}", route["-precision"]) == "int8"]

    scored.model(layers=list(costs))
    scored.script.recipes = [{"-precision": "int8"}]
    scored.script.ms = lambda route: 10 - 2 * len(low(route))
    scored.script.loss = lambda route: sum(map(costs.get, low(route)))
    record = scored.pinned(routes="auto", tolerance=score(max_drop=0))
    assert record.route == "-precision=int8 -precision:@b=fp32"


@pytest.mark.parametrize(
    ("change", "verdict", "phrase"),
    [
        ({"tolerance": score(max_drop=0.1)}, "weaker", "max_drop 0.1"),
        ({"tolerance": score(limit=0.97)}, "weaker", "is now accuracy"),
        ({"tolerance": score(lambda t, p: accuracy(t, p) ** 0.5)}, "weaker", "the score"),
        ({"tolerance": score(on=lambda outputs, sample: sample["label"], max_drop=0.03)}, "weaker", "the score"),
        ({"tolerance": score(max_drop=0.01)}, "stale", "tolerance"),
        ({"data": labelled(flipped=[3])}, "stale", "data"),
    ],
)
def test_the_score_and_its_truth_are_part_of_the_pin(scored, change, verdict, phrase):
    scored.pinned()
    scored.declare(tolerance=score(lambda truth, predicted: sum(map(np.equal, truth, predicted)) / len(truth)))
    scored.run().passes()
    scored.declare(**change)
    scored.run().fails(verdict, phrase)


def test_a_retrained_model_with_a_lower_score_has_moved(scored):
    scored.pinned()
    scored.model(scale=1.5)
    scored.run(UPDATE).fails("moved", "the score accuracy is 0.84")


def test_a_sweep_by_a_score_can_be_saved_as_a_tuning_cache(scored):
    scored.run(TUNE, tuning_cache=scored.path / "caches").passes()
    (path,) = scored.path.glob("caches/*")
    assert '"accuracy"' in path.read_text()


def test_too_few_rows_to_show_the_drop_are_a_warning(scored):
    scored.declare(tolerance=score(max_drop=0.01))
    scored.run(TUNE).passes("100 rows of the data are too few to show a drop of 0.01")
    scored.declare(tolerance=score(max_drop=0.1))
    assert not scored.run(TUNE).passes().warnings


def raising_on_the_third(truth, predicted):
    return 1 / (len(truth) <= 50)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"data": [*labelled(), sample(7)]}, 'sample 4 (a list) has no truth "label"'),
        ({"data": [{**sample(3), "label": [1, 0]}]}, 'sample 0 (a list): the truth "label" has 2 rows, and is_high()'),
        ({"tolerance": score(raising_on_the_third)}, "raised ZeroDivisionError: division by zero, at sample 2"),
        ({"tolerance": score(lambda t, p: math.nan)}, "it returned NaN, at sample 0"),
        ({"tolerance": score(lambda t, p: {"f1": 1})}, "where one number belongs"),
        ({"tolerance": score(on=lambda o, s: o["z"], limit=1)}, "at sample 0 (a list), on=lambda() raised KeyError"),
        ({"tolerance": score(on="z", limit=1)}, 'there is no output "z"'),
        ({"tolerance": score(max_drop=0.5)}, "the constant answer"),
        ({"tolerance": score(lambda t, p: 1.0)}, "the constant answer"),
        ({"tolerance": score(on=lambda o, s: s["label"], limit=1)}, "outputs of nonsense would pass"),
        ({"data": labelled(start=48)}, "the constant answer True would score 0.98"),
        ({"tolerance": score(lambda t, p: 1 - accuracy(t, p))}, "add lower_is_better=True"),
        ({"tolerance": Tolerance("l1", 1)}, 'no input or output "label"'),
    ],
)
def test_bad_input_is_named_and_pins_nothing(scored, change, phrase):
    scored.declare(**change)
    scored.run(UPDATE).fails("invalid", phrase)


def test_rows_that_are_losses_already_are_not_taken_for_constant_answers(lab):
    lab.pinned(tolerance=Score(lambda _, losses: np.mean(losses), on="y", max_drop=1, lower_is_better=True))


def test_a_metric_that_fails_only_on_an_engine_costs_that_route(scored):
    scored.script.by_label(ms={"on0": 5}, loss={"on0": 0.5})
    fragile = Score(lambda t, p: math.nan if p[0] % 1 else -abs(np.subtract(t, p)).sum(), on="y", max_drop=1)
    record = scored.pinned(routes="-tile=[0|1]", tolerance=fragile, data=sample(1))
    assert "it returned NaN, at sample 0" in record.trials[1].message


@pytest.mark.parametrize(
    "arguments",
    [{"on": "y"}, {"on": 3, "limit": 1}, {"on": "y", "max_drop": -1}, {"on": "y", "truth": [1], "limit": 1}],
)
def test_a_score_checks_its_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match="Score: "):
        Score(accuracy, **arguments)


@given(st.integers(0, 20), st.integers(0, 20), st.integers(0, 20), st.none() | st.integers(0, 20), st.booleans())
def test_a_score_passes_just_where_it_meets_both_limits(source, engine, drop, limit, lower):
    """In twentieths, so that equality happens and is spoiled by rounding."""
    bar = None if limit is None else limit / 20
    declared = Score(lambda _, rows: rows[0] / 20, on="y", max_drop=drop / 20, limit=bar, lower_is_better=lower)
    scored = ScoredSet(declared, "data")
    scored.add("", {"y": np.array(engine)}, {"y": np.array(source)}, {})
    sign = -1 if lower else 1
    finding, _ = scored.judged()
    assert finding.passed == (sign * (source - engine) <= drop and (limit is None or sign * (engine - limit) >= 0))
    assert finding.passed == (finding.share <= 1)
