"""`versus=` and its default, on the scripted backend and by a scripted clock."""

import dataclasses
import itertools
import random
import sys
from types import SimpleNamespace

import pytest

from pytest_gpt.cli import comparison
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Outcome, Verdict
from pytest_gpt.guard.modes import REPLAY, TUNE, UPDATE, UPDATE_BY_REPLAY
from pytest_gpt.measure import versus
from pytest_gpt.report import json_file, junit, listings, markdown
from pytest_gpt.report.html import page
from pytest_gpt.report.run import Run

from fake import engine_file


@pytest.fixture
def today(lab, monkeypatch):
    """The guard gets a `versus=` that takes `today.ms`. Its engines take 10."""
    state = SimpleNamespace(ms=30, now=0.0, samples=[])
    monkeypatch.setattr(versus, "time", SimpleNamespace(perf_counter=lambda: state.now))

    def serve(sample):
        state.samples.append(sample["x"].sum())
        sample["x"][...] = 0
        state.now += state.ms / 1e3

    lab.declare(versus=serve)
    state.serve = serve
    return state


def gate(record):
    return next((one.status for one in record.gates if one.name == "versus"), None)


def test_a_search_races_its_winner_and_a_check_shows_the_pins_ratio(lab, today):
    lab.script.by_label(ms={"on0": 5})
    record = lab.pinned(routes="-tile=[1|0]")
    assert (record.served_ms, record.versus_ms, record.versus_speedup, record.speedup) == (5, 30, 6, 2)
    assert gate(record) == "passed"
    assert 0 not in today.samples
    today.samples.clear()
    for ran in (lab.run(), lab.run(REPLAY), lab.run(UPDATE)):
        record = ran.passes("as pinned, 6.00x over the 30 ms of serve()")
        assert (record.versus_ms, record.versus_speedup, gate(record)) == (30, 6, "not checked")
    assert today.samples == []


def test_a_winner_that_loses_is_slower_until_that_is_accepted(lab, today):
    today.ms = 8
    lab.run(TUNE, explain=(Outcome.FAILED,)).fails("slower", "1.25 times as long as serve()", "10 ms against 8 ms")
    lab.run(UPDATE).fails("slower", "Widen routes=", "--trt-accept")
    assert gate(lab.run(UPDATE, accept=(Verdict.SLOWER,)).passes("1 pin written")) == "waived"
    assert lab.run().passes().versus_speedup == 0.8


def test_a_draw_is_no_loss(lab, today):
    today.ms = 9.5
    assert lab.run(TUNE).passes().versus_speedup == 0.95


def test_an_own_engine_and_a_rebuilt_one_are_raced_when_they_are_pinned(lab, today):
    lab.pinned()
    today.ms = 4
    lab.run(UPDATE_BY_REPLAY).fails("slower", "serve()")
    lab.declare(engine=engine_file(lab.path / "own.fake").name)
    lab.run(UPDATE).fails("slower", "serve()", "This engine is your own")


def test_adding_it_is_stale_renaming_it_is_nothing_and_removing_it_is_weaker(lab, today):
    lab.pinned(versus=None)
    without = lab.pin
    lab.declare(versus=today.serve)
    lab.run().fails("stale", "versus= was added")
    lab.run(UPDATE_BY_REPLAY).passes("3.00x")
    lab.declare(versus=lambda sample: None)
    lab.run().passes()
    lab.declare(versus=None)
    lab.run().fails("weaker", "versus=serve is gone")
    lab.run(UPDATE).fails("weaker")
    difference = comparison.of_pair(lab.pin, without, lambda pin: None)
    assert difference.weaker == ["versus=serve is gone"]
    assert "over today's 3.00x -> -" in difference.changes


def test_a_ratio_is_not_shown_for_another_model(lab, today):
    lab.pinned()
    lab.model(scale=1.001)
    assert lab.run(REPLAY).passes().versus is None


async def later(sample):
    pass


@pytest.mark.filterwarnings("ignore:coroutine")
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (12.5, "versus: 12.5 is not a function"),
        (lambda engine, sample: None, "cannot be called with one sample"),
        (lambda sample: sample["ids"], "lambda() raised KeyError"),
        (lambda sample: sys.exit(), "called exit()"),
        (later, "later() returned before it had its answer"),
    ],
)
def test_a_bad_one_is_refused_before_any_build(lab, given, message):
    lab.declare(versus=given)
    lab.run(UPDATE).fails("invalid", message)
    assert lab.script.built == []


def test_one_that_raises_in_the_race_pins_nothing(lab):
    answers = iter([1])
    lab.declare(versus=lambda sample: next(answers))
    lab.run(UPDATE).fails("invalid", "versus: at sample 0", "StopIteration")


def test_a_streamed_answer_is_timed_to_its_end(lab, today):
    lab.declare(versus=lambda sample: (today.serve(sample) for _ in range(3)))
    assert lab.run(TUNE).passes().versus_ms == 90


def test_losing_to_the_source_model_is_a_warning(lab):
    lab.script.source_ms = lambda: 4
    record = lab.pinned()
    assert record.warnings == ["served, the engine takes 2.50 times as long as the source model: 10 ms against 4 ms"]
    assert (record.versus_speedup, gate(record)) == (0.4, None)


def test_losing_to_it_by_microseconds_is_no_warning(lab):
    lab.script.ms, lab.script.source_ms = lambda route: 0.04, lambda: 0.02
    record = lab.pinned()
    assert (record.versus_speedup, record.warnings) == (0.5, [])


@pytest.mark.parametrize(("ms", "most_calls"), [(2000, 6), (20, 16), (2, 16)])
def test_a_clear_gap_ends_the_race(lab, ms, most_calls):
    calls = itertools.count()
    lab.script.source_ms = lambda: ms + 0 * next(calls)
    assert lab.run(TUNE).passes().versus_ms == ms
    assert next(calls) <= most_calls


@pytest.mark.parametrize(("truth", "fewest", "most"), [(1.0, 0, 2), (1.5, 950, 1000)])
def test_how_often_a_noisy_race_is_lost(truth, fewest, most):
    rng, lost = random.Random(0), 0
    for _ in range(1000):
        ratios, is_lost = [], None
        while is_lost is None:
            ratios.append(truth * rng.lognormvariate(0, 0.2))
            is_lost = versus._is_lost(ratios, 0, versus._FOR_A_VERDICT)
        lost += is_lost
    assert fewest <= lost <= most


def test_every_report_has_the_figures(lab, today):
    record = lab.pinned()
    entry, properties = json_file.entry(record), junit.properties(record)
    for name, value in {"served_ms": 10.0, "versus_ms": 30.0, "versus_speedup": 3.0, "clock": "wall"}.items():
        assert (entry[name], properties[f"trt_{name}"]) == (value, str(value))
    for text in (markdown.summary(Run([record])), page.document(Run([record])), "\n".join(listings.pin(lab.pin))):
        assert "3.00x over the 30 ms of serve()" in text
    earlier = dataclasses.replace(lab.pin, served_ms=None, versus=None)
    assert {("served", "-"), ("versus", "-")} <= {tuple(line.split()) for line in listings.pin(earlier)}


def test_a_ratio_from_a_busy_machine_says_so(lab, monkeypatch):
    lab.script.source_ms = lambda: 40
    assert lab.run(TUNE).passes().notes == []
    monkeypatch.setattr("fake.Call", lambda ms: Call(ms, waited=ms / 2))
    lab.run(TUNE).passes("the machine was busy during the race against the source model")
