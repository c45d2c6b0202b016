import json

import pytest

from pytest_gpt.core.progress import Position
from pytest_gpt.core.race import Race, Ratio
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome, Timing, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.figures import Versus
from pytest_gpt.report import terminal
from pytest_gpt.report.causes import shared_causes
from pytest_gpt.report.progress import progress_for
from pytest_gpt.store.pin_json import _seal


def test_the_worst_guard_comes_first_and_an_unmeasured_figure_is_a_dash():
    race = Race(Timing.REGRESSION, Ratio(1.31, 1.27, 1.35), 1.05, "8x4", 48, 3, "wall")
    figures = {"metric": "cos", "loss": 0.0007, "threshold": 0.01, "served_ms": 14.2}
    records = [
        Record("a.py::test_fine", "replay", route="", speedup=1.0, versus=Versus(34.1, 2.4), **figures),
        Record("a.py::test_gpu", "replay", Verdict.SKIPPED, Outcome.SKIPPED, "no GPU; nothing was checked"),
        Record(
            "b.py::test_fine",
            "replay",
            Verdict.SLOWER,
            Outcome.FAILED,
            "slower: by much\nmore",
            route="-a=1",
            race=race,
            **figures,
        ),
    ]
    assert [line for line, _ in terminal.summary(records, verbosity=0)] == [
        "verdict  test             loss / limit       served ms  over today's  speed-up  time over pin (98% interval)",
        "slower   b.py::test_fine  0.0007 / 0.01 cos       14.2             -         -  1.31 (1.27-1.35), limit 1.05",
        "  why      by much",
        "  route    -a=1",
        "skipped  test_gpu         -                          -             -         -  -",
        "  why      no GPU; nothing was checked",
        "ok       a.py::test_fine  0.0007 / 0.01 cos       14.2         2.40x     1.00x  -",
        "",
        "Guards: 1 failed, 1 passed, 1 not checked. No pin was written.",
    ]


def test_twenty_guards_are_read_at_a_glance(project, monkeypatch):
    marker = project.marker(holdout="{'x': support.batch(9)}", routes=None)
    project.source(f"@pytest.mark.parametrize('n', range(20))\n@{marker}\ndef test_model(n): ...")
    project.run("--trt-update").passes(count=20)
    green = project.run("-q").passes("holdout  1 sample without a miss shows", count=20)
    assert len(green.text.splitlines()) <= 30
    assert not any(noise in green.text for noise in ("Legend:", "no race", "tensorrt"))

    for path in project.path.glob("trt_pins/*.json"):
        pin = json.loads(path.read_text())
        pin["matched"]["platform"]["runtime"] = "onnxruntime 0.1"
        path.write_text(json.dumps({**pin, "seal": _seal(pin)}))
    monkeypatch.setenv("CI", "true")  # There pytest's short summary would repeat each failure in full.
    red = project.run("--junitxml=junit.xml").says("20 guards: the pin no longer matches", "all are still accurate")
    assert len(red.text.splitlines()) <= 120
    assert red.text.count("--trt-update") == red.text.count("  replay  ") == 1
    red.says("Race the two versions, and pin:  pytest --last-failed --trt-update --trt-replay --trt-pinned-python=auto")
    assert (project.path / "junit.xml").read_text().count("  replay  ") >= 20


def test_a_command_for_one_cause_updates_no_other_failure():
    def failure(name, message):
        steps = [f"Pin it:  pytest 'a.py::test[{name} x]' --trt-update", "Then commit it's folder."]
        return Record(f"a.py::test[{name} x]", "check", Verdict.STALE, Outcome.FAILED, message, steps)

    (cause,) = shared_causes([failure("a", "one"), failure("b", "other"), failure("c", "one")], failures=3)
    assert cause.steps == [
        "Pin it:  pytest 'a.py::test[a x]' 'a.py::test[c x]' --trt-update",
        "Then commit it's folder.",
    ]


@pytest.mark.parametrize("flags", [[], ["--tb=no"], ["--no-summary"]])
def test_a_failure_and_its_command_are_printed_once(project, monkeypatch, flags):
    monkeypatch.setenv("CI", "true")
    project.declare(latency="Latency(budget_ms=1e-5)")
    run = project.run("--trt-tune", *flags).fails("over-budget")
    assert run.text.count(run.guard["next_steps"][-1]) == 1


def test_progress_is_a_bar_on_a_terminal_and_lines_in_ci(monkeypatch):
    def written(ci):
        monkeypatch.setenv("CI", ci)
        monkeypatch.setenv("TERM", "xterm")
        texts = []
        progress = progress_for("test", texts.append, width=100)
        progress.show(Position("choosing layers", 0.25, 120, is_whole=False))
        progress.say("confirming")
        progress.end()
        return "".join(texts)

    words = "test: choosing layers, about 2 min left in this stage"
    assert written("") == f"\r\x1b[K[###.........] {words}\r\x1b[Ktest: confirming\n"
    assert written("true") == f"{words}\ntest: confirming\n"


def test_a_table_of_trials_shows_what_each_route_changes():
    def last_column(*routes):
        _, head, *rows = terminal.trial_table([Trial(route, Verdict.OK) for route in routes], None, "trials")
        return [line[head.index("route") :] for line in (head, *rows)]

    assert last_column("-a=0 -b=0 -c=0", "-a=1 -b=0 -c=0", "-a=0 -b=1 -c=0") == [
        "route, or what it changes in the first",
        "-a=0 -b=0",
        "-a=1",
        "-b=1",
    ]
    assert last_column("-a=0", "-a=0 -b=1", "-b=1") == ["route", "-a=0", "-a=0 -b=1", "-b=1"]


def test_a_command_that_accepts_names_its_tests():
    steps = {name: [f"Accept it:  pytest a.py::{name} --trt-update --trt-accept-only=weaker"] for name in "xy"}
    records = [Record(f"a.py::{name}", "check", Verdict.WEAKER, Outcome.FAILED, "", steps[name]) for name in steps]
    (cause,) = shared_causes(records, failures=2)
    assert cause.steps == ["Accept it:  pytest a.py::x a.py::y --trt-update --trt-accept-only=weaker"]
