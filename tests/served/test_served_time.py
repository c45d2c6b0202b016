"""Budgets and races go by what a caller waits."""

import pytest

from pytest_gpt import Latency
from pytest_gpt.guard.modes import REPLAY, UPDATE

from fake import sample


@pytest.fixture
def gpu(lab):
    """An engine takes 10 ms on the device, and a caller waits 15."""
    lab.script.own_clock = True
    lab.script.served_ms = lambda label, is_new_shape: 5
    return lab


def rows(*counts):
    return [{"x": sample(number)["x"][:count]} for number, count in enumerate(counts, 1)]


def test_both_times_are_reported_and_pinned(gpu):
    record = gpu.pinned()
    assert (record.latency_ms, record.served_ms) == (10, 15)
    assert (list(gpu.pin.latency_ms.values()), gpu.pin.served_ms) == ([10], 15)
    assert gpu.run().passes().served_ms == 15


def test_a_budget_is_for_the_served_time_unless_it_names_the_device(gpu):
    gpu.declare(latency=Latency(budget_ms=12))
    gpu.run(UPDATE).fails("over-budget", "p50 is 15 ms")
    record = gpu.pinned(latency=Latency(budget_ms=12, clock="device"))
    assert (record.budget.ms, record.served_ms) == (10, 15)


def test_the_devices_clock_is_a_weaker_limit(gpu):
    gpu.pinned()
    gpu.declare(latency=Latency(clock="device"))
    gpu.run(UPDATE).fails("weaker", "the clock went from the served time to the device's")


@pytest.mark.parametrize(("clock", "verdict"), [("served", "slower"), ("device", "ok")])
def test_a_race_is_lost_by_the_served_time_too(gpu, clock, verdict):
    gpu.pinned(latency=Latency(clock=clock))
    gpu.script.label = lambda route: "rebuilt"
    gpu.script.served_ms = lambda label, is_new_shape: 30 if label == "rebuilt" else 5
    assert gpu.run(REPLAY).record.verdict == verdict


def test_copies_do_not_hide_a_slower_engine(gpu):
    gpu.script.served_ms = lambda label, is_new_shape: 1000
    gpu.pinned()
    gpu.script.ms = lambda route: 20
    gpu.run(REPLAY).fails("slower")


@pytest.mark.parametrize(
    ("data", "percentile", "verdict"),
    [
        (rows(1, 2, 3, 4, 5, 6), 50, "over-budget"),
        (rows(1, 1, 2, 2, 3, 3), 50, "ok"),
        (rows(1, 1, 2, 2, 3, 3, 4), 50, "ok"),
        (rows(1, 1, 2, 2, 3, 3, 4), 90, "over-budget"),
    ],
    ids=["every shape is new", "shapes repeat", "few are new", "few are new, and the tail counts"],
)
def test_the_first_call_at_a_new_shape_counts_where_such_calls_are_common(lab, data, percentile, verdict):
    lab.script.served_ms = lambda label, is_new_shape: 90 * is_new_shape
    lab.declare(data=data, latency=Latency(budget_ms=20, percentile=percentile))
    ran = lab.run(UPDATE)
    assert ran.record.verdict == verdict
    assert ("the first call at a new shape: p50 is 100 ms" in ran.text) == (verdict != "ok")


def test_there_is_no_other_clock():
    with pytest.raises(ValueError, match='clock= is "served" or "device"'):
        Latency(clock="gpu")
