"""Every mode against every state of a pin, on the scripted backend."""

import itertools

import pytest

from pytest_gpt import Latency, Tolerance
from pytest_gpt.core.verdicts import ACCEPTABLE
from pytest_gpt.guard.modes import CHECK, DRY_RUN, REPLAY, TUNE, UPDATE, UPDATE_BY_REPLAY, UPDATE_BY_SEARCH

from fake import sample

SEARCH, REBUILD = ["on1", "on0"], ["on0", "on1"]
"""A replay builds the default route second, for the speed-up."""


def gates(record):
    return {gate.name: gate.status for gate in record.gates}


@pytest.fixture
def lab(lab):
    lab.script.by_label({"on0": 5})
    lab.declare(routes="-tile=[1|0]")
    return lab


@pytest.mark.parametrize(
    ("mode", "state", "verdict", "built", "pins"),
    [
        (CHECK, "none", "no-pin", [], False),
        (CHECK, "fresh", "ok", [], False),
        (CHECK, "stale", "stale", ["on0"], False),
        (REPLAY, "none", "no-pin", [], False),
        (REPLAY, "fresh", "ok", REBUILD, False),
        (REPLAY, "stale", "ok", REBUILD, False),
        *((TUNE, state, "ok", SEARCH, False) for state in ("none", "fresh", "stale")),
        (UPDATE, "none", "ok", SEARCH, True),
        (UPDATE, "fresh", "ok", [], False),
        (UPDATE, "stale", "ok", SEARCH, True),
        (UPDATE_BY_REPLAY, "none", "no-pin", [], False),
        *((UPDATE_BY_REPLAY, state, "ok", REBUILD, True) for state in ("fresh", "stale")),
        *((UPDATE_BY_SEARCH, state, "ok", SEARCH, True) for state in ("none", "fresh", "stale")),
        *((DRY_RUN, state, "dry-run", [], False) for state in ("none", "stale")),
    ],
)
def test_what_each_mode_builds_and_pins(lab, mode, state, verdict, built, pins):
    if state != "none":
        lab.pinned()
    if state == "stale":
        lab.declare(data=[sample(1), sample(2), sample(3)])
    lab.script.built.clear()
    record = lab.run(mode).record
    assert (record.verdict, lab.script.built, record.pin_written) == (verdict, built, pins)


def test_weights_that_moved_a_little_need_an_update_but_no_acceptance(lab):
    lab.pinned()
    lab.model(scale=1.001)
    lab.run().fails("stale", "replay   passes", "--trt-update --trt-replay")
    record = lab.run(REPLAY).passes("the pin is stale")
    assert (record.loss, record.ratio) == (pytest.approx(0.0395), 1)
    assert lab.run(UPDATE_BY_REPLAY).passes("the references moved within the tolerance").loss == 0
    assert lab.pin.accepted == []
    lab.run().passes()


def test_a_slower_build(lab):
    lab.pinned()
    lab.script.by_label({"on0": 8})
    assert lab.run(REPLAY).fails(
        "slower", "limit 1.05", "Look for a faster route:  pytest --trt-tune"
    ).ratio == pytest.approx(1.6)
    lab.run(REPLAY).fails("slower", "accept it:  pytest --trt-update --trt-accept")
    lab.run(TUNE).fails("slower", "Widen routes=", "pytest --trt-update --trt-tune --trt-accept")
    assert gates(lab.run(UPDATE_BY_SEARCH).fails("slower"))["speed"] == "failed"
    assert gates(lab.run(UPDATE_BY_SEARCH, accept=ACCEPTABLE).passes())["speed"] == "waived"
    assert lab.pin.accepted[0].startswith("slower: ")


def test_accepted_slowdowns_add_up_in_every_later_report(lab):
    lab.pinned()
    for ms in (6, 7.5):
        lab.script.by_label({"on0": ms})
        lab.run(UPDATE_BY_REPLAY, accept=ACCEPTABLE).passes()
    assert lab.run().passes("creep: this engine is 50% slower", "in 2 steps").creep.over_best == {"16x1": 1.5}
    lab.script.by_label({"on0": 4})
    assert "creep" not in lab.run(UPDATE_BY_REPLAY).text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tolerance": Tolerance("l1", 2)}, "the tolerance was l1 < 1 on y, and is now l1 < 2 on y"),
        ({"holdout": None}, "the holdout is gone"),
        ({"data": [sample(1)]}, "1 pinned sample changed or left the data"),
        ({"data": [sample(1), sample(3)]}, "1 pinned sample changed or left the data"),
        ({"latency": Latency(0.1)}, "max_regression grew from 0.05 to 0.1"),
    ],
)
def test_a_weaker_guard_fails_in_every_mode_until_it_is_accepted(lab, change, words):
    lab.pinned(holdout=sample(-1))
    lab.declare(**change)
    for mode in (CHECK, REPLAY, TUNE, UPDATE):
        assert gates(lab.run(mode).fails("weaker", "stale, and weaker", words, "--trt-accept"))["pin"] == "failed"
    lab.run(UPDATE, accept=ACCEPTABLE).passes()
    assert words in lab.pin.accepted[0]
    lab.run().passes()


def test_trt_stale_on_narrows_what_is_stale_but_not_what_is_weaker(lab):
    lab.pinned()
    lab.declare(data=[sample(1), sample(2), sample(3)])
    lab.run().fails("stale", "data (a list, 2 -> 3 samples) changed")
    assert gates(lab.run(stale_on=("model",)).passes("changed since the pin: data"))["pin"] == "waived"
    lab.declare(tolerance=Tolerance("l1", 5))
    lab.run(stale_on=("model",)).fails("weaker")


def test_replay_cannot_pin_a_route_that_drops_a_fixed_knob(lab):
    lab.pinned()
    lab.declare(routes="-tile=[1|0] -fuse=off")
    lab.run().fails("stale", "Search again and pin the winner:  pytest --trt-update")
    lab.run(UPDATE_BY_REPLAY).fails("stale", "no longer allows the pinned route")


@pytest.mark.parametrize(
    ("change", "verdict"), [({"loss": {"on0": 2}}, "inaccurate"), ({"ms": {"on0": 90}}, "over-budget")]
)
def test_no_acceptance_pins_an_inaccurate_engine_or_one_over_its_budget(lab, change, verdict):
    lab.pinned(latency=Latency(budget_ms=20))
    lab.script.by_label(**change)
    record = lab.run(UPDATE_BY_REPLAY, accept=ACCEPTABLE).fails(verdict)
    assert (record.accepted, gates(record)["speed"]) == ([], "not checked")


def test_a_race_that_cannot_decide_never_passes(lab):
    lab.pinned()
    lab.script.by_label({"on0": 5.001})
    noise = itertools.cycle([0.5, 2])
    lab.script.timed_ms = lambda label, ms: ms * next(noise) if ms == 5.001 else ms
    assert (
        gates(lab.run(REPLAY, skip_undecided=True).ends("skipped", "inconclusive", "quieter"))["speed"] == "undecided"
    )
    assert gates(lab.run(REPLAY).fails("inconclusive"))["speed"] == "failed"
    lab.run(UPDATE_BY_REPLAY).fails("inconclusive", "--trt-accept")
    lab.run(UPDATE_BY_REPLAY, accept=ACCEPTABLE).passes("accepted")


@pytest.mark.parametrize(("slower", "outcome"), [(1, "passed"), (1.5, "failed"), (3, "failed")])
def test_a_new_driver_is_held_to_the_recorded_time(lab, slower, outcome):
    lab.pinned()
    lab.script.driver, lab.script.timed_ms = "2", lambda label, ms: ms * slower
    run = lab.run()
    assert (run.record.outcome, "a recorded time is weaker" in run.text) == (outcome, True)
    assert (gates(run.record)["speed"] == "passed") == (outcome == "passed")


def test_a_pinned_engine_that_no_longer_loads_is_only_a_warning_unless_pinning(lab):
    lab.pinned()
    lab.script.label, lab.script.ms = lambda route: "new", lambda route: 5
    lab.script.on_load = lambda label: 1 / (label == "new")
    lab.run().fails("broken-pin", "the pinned engine does not run")
    assert gates(lab.run(REPLAY).passes("warning  the pinned engine cannot be raced"))["speed"] == "passed"
    lab.run(UPDATE_BY_REPLAY).fails("inconclusive", "cannot be raced")
    lab.script.version = "2.0"
    lab.run().fails("stale", "engine   the pinned engine cannot be raced")


def test_the_record_of_a_failure_never_says_ok_and_no_unreached_gate_passes(lab):
    lab.script.on_load = lambda label: 1 / 0
    assert set(gates(lab.run(TUNE).fails("crashed", "no route runs")).values()) == {"not checked"}


def test_a_budget_that_reads_the_same_is_no_change(lab):
    lab.pinned(latency=Latency(budget_ms=1000 / 30))
    lab.declare(latency=Latency(budget_ms=33.3333))
    lab.run().passes()
