"""Lists of latencies, throughput and the time of a load, on the scripted backend."""

import contextlib
import json
import threading
import time

import pytest

from pytest_gpt import Latency, Throughput
from pytest_gpt.guard.modes import REPLAY, TUNE, UPDATE
from pytest_gpt.report import json_file, junit, listings, markdown
from pytest_gpt.report.html import page
from pytest_gpt.report.run import Run
from pytest_gpt.worker import bursts

from fake import sample

DATA = [{"x": sample(1)["x"][:rows]} for rows in (1, 2, 16)]


def one_row(inputs):
    return len(inputs["x"]) == 1


def small(inputs):
    return len(inputs["x"]) <= 2


@pytest.fixture
def timed(lab):
    """A call takes 10 ms, and one more for each row."""
    lab.script.sample_ms = lambda inputs: len(inputs["x"])
    lab.declare(data=DATA, latency=[Latency(budget_ms=30), Latency(budget_ms=13, when=small, name="small")])
    return lab


def test_each_latency_is_about_its_own_calls(timed):
    record = timed.pinned()
    assert (record.budget.ms, record.budgets["small"].ms) == (26, 12)
    timed.script.timed_ms = lambda label, ms: ms + 2
    timed.run().fails("over-budget", "small: p50 is 14 ms")


def test_each_latency_has_its_own_margin(timed):
    timed.pinned(latency=[Latency(1.0), Latency(0.1, when=one_row)])
    timed.script.ms = lambda route: 12
    timed.run(REPLAY).fails("slower", "when one_row: the time over the pinned engine's is 1.18")


def test_a_search_honours_a_budget_of_some_calls(timed):
    timed.script.by_label(ms={"on0": 9})
    timed.declare(latency=Latency(budget_ms=10.5, when=one_row), routes="-tile=[0|1]")
    assert timed.run(TUNE).passes().route == "-tile=0"
    timed.declare(latency=Latency(budget_ms=9, when=one_row))
    timed.run(TUNE).fails("over-budget", "every accurate route is over budget: when one_row")


@pytest.mark.parametrize(
    ("latencies", "verdict", "phrase"),
    [
        ([Latency(budget_ms=13, when=lambda i: len(i["x"]) < 3, name="small")], "ok", ""),
        ([Latency(budget_ms=12.5, when=small, name="small")], "stale", "latency"),
        ([Latency(budget_ms=13, when=small, name="renamed")], "stale", "latency"),
        ([Latency(budget_ms=20, when=small, name="small")], "weaker", "small: budget_ms grew from 13 to 20"),
        ([Latency(budget_ms=13, when=one_row, name="small")], "weaker", "no longer selects all the calls"),
        ([], "weaker", "the latency small: max_regression 0.05, p50 within 13 ms is gone"),
    ],
)
def test_each_latency_is_part_of_the_pin(timed, latencies, verdict, phrase):
    timed.pinned()
    timed.declare(latency=[*latencies, Latency(budget_ms=30)])
    timed.run().ends("passed" if verdict == "ok" else "failed", verdict, phrase)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"latency": Latency(when=lambda inputs: False, name="never")}, '"never" selects no call'),
        ({"latency": Latency(when=lambda inputs: inputs["z"])}, "when=lambda() raised KeyError"),
        ({"latency": Latency(when=lambda inputs: None)}, "returned None"),
        ({"latency": Latency(part="decoder")}, "Remove part="),
        ({"latency": [Latency(name="a"), Latency(name="a")]}, 'the name "a" is taken'),
        ({"latency": []}, "is not a Latency"),
        ({"throughput": 4}, "is not a Throughput"),
        ({"max_load_ms": 0}, "Give milliseconds"),
    ],
)
def test_bad_budgets_pin_nothing(timed, change, phrase):
    timed.declare(**change)
    timed.run(UPDATE).fails("invalid", phrase)


@pytest.fixture
def served(lab, monkeypatch):
    """A call sleeps for 1 ms. The engines whose label is in `lab.locked` do so one at a time."""
    lock, lab.locked = threading.Lock(), set()

    def work(label, inputs):
        if threading.current_thread() is not threading.main_thread():
            with lock if label in lab.locked else contextlib.nullcontext():
                time.sleep(0.001)
        return 0

    monkeypatch.setattr(bursts, "_BURST_MS", 0)
    monkeypatch.setattr(bursts, "_FEWEST_CALLS", 1)
    lab.script.extra_loss = work
    lab.declare(throughput=Throughput(clients=8, max_regression=1.0))
    return lab


def test_a_lock_that_leaves_the_latency_as_it_is_fails_the_throughput(served):
    served.pinned()
    served.script.label = lambda route: "new"
    served.locked = {"new"}
    record = served.run(REPLAY).fails("slower", "throughput: the time over the pinned engine's is")
    assert record.ratio == 1


def test_a_search_with_a_throughput_ranks_by_that(served):
    served.script.by_label(ms={"on0": 20})
    served.locked = {"on1"}
    assert served.pinned(routes="-tile=[0|1]").route == "-tile=0"


def test_a_floor_for_the_throughput(served):
    served.declare(throughput=Throughput(2, min_per_second=100_000))
    served.run(TUNE).fails("over-budget", "a second with 2 clients, limit 100000")


def test_a_slow_load_is_over_budget_and_a_search_passes_over_it(lab):
    lab.script.by_label(ms={"on0": 5})
    lab.script.on_load = lambda label: time.sleep(0.04 * (label == "on0"))
    assert lab.pinned(routes="-tile=[0|1]", max_load_ms=20).route == "-tile=1"
    lab.script.on_load = lambda label: time.sleep(0.04)
    lab.run().fails("over-budget", "it loads in")


def test_every_budget_is_in_the_pin_and_in_every_report(served):
    served.pinned(
        latency=Latency(budget_ms=77, name="<a & b>"), throughput=Throughput(2, 10, 5), max_load_ms=6000, data=sample(1)
    )
    run = Run([served.run().passes("<a & b>: p50 is 10 ms", "with 2 clients, limit 10", "load 6000 ms")])
    for text in (markdown.summary(run), page.document(run), junit.document(run)):
        assert all(part in text for part in ("limit 77 ms", "2 clients, limit 10", "load 6000 ms"))
    (guard,) = json.loads(json_file.document(run))["guards"]
    assert (guard["budgets"]["<a & b>"]["limit_ms"], guard["throughput"]["floor"]) == (77, 10)
    assert "at least 10 a second" in "".join(listings.pin(served.pin))
    for change, phrase in [
        ({"max_load_ms": 7000}, "max_load_ms was 6000"),
        ({"throughput": Throughput(2, 5, 5)}, "min_per_second was 10"),
        ({"throughput": Throughput(1, 10, 5)}, "clients went from 2 to 1"),
        ({"throughput": None}, "a second is gone"),
    ]:
        served.declare(**change)
        served.run().fails("weaker", phrase)
