"""Whatever goes wrong leaves a gap that says why, and the verdict as it was."""

import pytest

from pytest_gpt import Backend, Latency
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.modes import DRY_RUN, REPLAY, TUNE, UPDATE

from explain.planted import explained
from fake import FakeBackend


class Scripted:
    """One operator, which takes the engine's whole time."""

    def __init__(self, runner):
        self.runner, self.times = runner, []

    def run(self, inputs):
        self.times.append(Backend.Operator("only_fused", self.runner.ms))

    def finish(self):
        return self.times


@pytest.fixture
def slower(lab, monkeypatch):
    monkeypatch.setattr(FakeBackend, "profile", lambda self, files, folder: Scripted(self.load(files)))
    lab.script.by_label(ms={"on1": 4})
    lab.pinned()
    lab.script.by_label()
    return lab


def test_a_backends_profiler_needs_only_names_and_times(slower):
    found = explained(slower, REPLAY).fails("slower", "tells no operator's precision").explanation
    (row,) = found.operators
    assert (row.name, row.ms, row.pinned_ms, row.change, found.explained) == ("only", 10, 4, "slower", 1)


def test_a_call_includes_its_waits_as_its_operators_do(slower, monkeypatch):
    monkeypatch.setattr(Runner, "time_once", lambda self, inputs: Call(self.ms, waited=self.ms / 2))
    found = explained(slower, REPLAY).fails("slower").explanation
    assert (found.call_ms, found.pinned_call_ms) == (10, 4)


@pytest.mark.parametrize(
    ("finish", "why"),
    [
        (lambda self: [], "the profiler reported no operator"),
        (lambda self: 1 / 0, "ZeroDivisionError"),
        (lambda self: ["text"], "not a Backend.Operator"),
        (lambda self: [Backend.Operator("only", float("nan"))], "not a Backend.Operator"),
    ],
)
def test_a_profiler_that_is_off_or_fails(slower, monkeypatch, finish, why):
    monkeypatch.setattr(Scripted, "finish", finish)
    assert explained(slower, REPLAY).fails("slower", why).explanation.operators == []


def test_a_backend_without_a_profiler_says_so_and_is_not_offered(lab):
    lab.script.by_label(ms={"on1": 4})
    lab.pinned()
    lab.script.by_label()
    assert "--trt-explain" not in lab.run(REPLAY).text
    explained(lab, REPLAY).fails("slower", "the backend fake has no profiler", "lowers no layer's precision")


def test_a_pinned_engine_that_does_not_load_leaves_the_other_profiled(slower):
    def refuse(label):
        if label == "on1":
            raise RuntimeError("too old")

    slower.script.on_load = refuse
    slower.declare(routes="-fuse=off -tile=[0|2]", latency=Latency(0.05))
    before, after = slower.run(TUNE).record, explained(slower, TUNE).record
    assert (after.verdict, after.outcome, after.message) == (before.verdict, before.outcome, before.message)
    assert [(row.ms, row.pinned_ms) for row in after.explanation.operators] == [(10, None)]
    assert "not compared with the pinned engine's: RuntimeError: too old" in after.explanation.gaps[0]


def test_a_guard_without_an_engine_has_nothing_to_explain(lab):
    explained(lab).fails("no-pin", "nothing to explain")
    assert explained(lab, DRY_RUN).record.explanation is None
    lab.declare(model="absent.onnx")
    explained(lab, UPDATE).fails("invalid", "nothing to explain")


def test_only_failures_are_explained_if_so_asked(slower):
    assert slower.run(explain=(Outcome.FAILED,)).passes().explanation is None
    assert slower.run(REPLAY, explain=(Outcome.FAILED,)).fails("slower").explanation.operators
