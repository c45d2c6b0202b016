"""The order of a sweep and the choice of its winner, with engines whose cost and loss are known."""

import contextlib
from collections import Counter
from types import SimpleNamespace

import pytest

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core.findings import Finding, Tally
from pytest_gpt.core.matched import Footprint, LatencySpec
from pytest_gpt.core.race import Heats, glimpse
from pytest_gpt.core.routes import Knob, parse
from pytest_gpt.core.search import Space
from pytest_gpt.core.timing import Call
from pytest_gpt.guard.selection import select
from pytest_gpt.guard.sweep import Sweep
from pytest_gpt.store.journal import Journal


class FakeBench:
    """Engines are named by their values, as in `on1`. Unlisted ones take 10 ms and lose nothing."""

    worker = SimpleNamespace(one_timeout=contextlib.nullcontext, take_log=str, load_seconds=0)

    def __init__(self, search, ms, loss):
        space = Space.of(parse("-fuse=[on|off] -tile=[0|1|2]"), {"-fuse": Knob("on"), "-tile": Knob("1")})
        matched = SimpleNamespace(search=search, footprint=Footprint(), latency=LatencySpec(0.05, None, 50))
        self.case = SimpleNamespace(
            space=space, matched=matched, default_route=space.baseline, data=SimpleNamespace(items=[0]), holdout=None
        )
        self.ms, self.loss, self.built = ms, loss, []
        self.timed = Counter()

    def build(self, route, shelf):
        self.built.append("".join(route.values()))
        (shelf / self.built[-1]).touch()
        return Engine([shelf / self.built[-1]])

    def accuracy(self, engine, *_, hasty=False):
        tally = Tally()
        tally.add("sample", [Finding("y", "l1", self.loss.get(engine.name, 0), 1)])
        return tally

    def lapse(self, engine, references):
        return None

    def calls(self, engine):
        return {"1": [Call(self.ms.get(engine.name, 10))]}

    def heats(self, *engines, warm=False):
        return Heats(self._loader(engines), ["1"])

    def glimpse(self, *engines):
        return glimpse(self._loader(engines), 1)

    def _loader(self, engines):
        def time(shape, sides):
            self.timed.update(engines[side].name for side in sides)
            return [Call(self.ms.get(engines[side].name, 10)) for side in sides]

        watch = SimpleNamespace(clock="wall", single_threaded=False, time=time)
        return lambda order: contextlib.nullcontext(watch)


def sweep(folder, ms, loss=None, search="mixed"):
    settings = SimpleNamespace(budget=None, timeout=9, max_routes=99)
    progress = SimpleNamespace(route=lambda position: None, say=lambda text: None)
    made = Sweep(FakeBench(search, ms, loss or {}), None, Journal(folder / "journal", "key"), settings, progress)
    made.search()
    return made


PHASE_1 = ["on1", "on0", "on2", "off1"]


@pytest.mark.parametrize(
    ("ms", "loss", "phase_2"),
    [
        ({"on2": 5, "off1": 5}, {}, ["off0", "off2"]),
        ({"on2": 5, "on0": 5}, {}, []),
        ({"off1": 5}, {}, []),
        ({"on2": 5, "off1": 9.9}, {}, []),
        ({"on2": 5, "off1": 5}, {"off1": 2}, []),
        ({"on2": 5, "off1": 5}, {"on1": 2}, []),
    ],
    ids=[
        "two knobs gain",
        "one knob gains twice",
        "one row gains",
        "a gain within noise",
        "a fast row is inaccurate",
        "the baseline is inaccurate",
    ],
)
def test_phase_two(tmp_path, ms, loss, phase_2):
    assert sweep(tmp_path, ms, loss).bench.built == PHASE_1 + phase_2


@pytest.mark.parametrize(
    ("ms", "loss", "winner"),
    [
        ({"on0": 5, "off2": 2}, {"off2": 2}, "-fuse=on -tile=0"),
        ({"on0": 5, "off2": 5}, {}, "-fuse=on -tile=0"),
        ({"on0": 5, "off2": 5.01}, {"on0": 0.5}, "-fuse=off -tile=2"),
        ({"on0": 9.95}, {}, "-fuse=on -tile=1"),
        ({"on0": 20}, dict.fromkeys(["on1", "on2", "off0", "off1", "off2"], 2), "-fuse=on -tile=0"),
    ],
    ids=["accuracy admits", "a tie keeps the earlier", "a draw goes to accuracy", "noise", "only a slow one passes"],
)
def test_the_winner(tmp_path, ms, loss, winner):
    assert select(sweep(tmp_path, ms, loss, "full")).route == winner


@pytest.mark.parametrize(("loss", "winner"), [(0, "-fuse=on -tile=0"), (0.5, "-fuse=off -tile=2")])
def test_a_draw_among_more_routes_than_there_are_finalists(tmp_path, loss, winner):
    ms = {"on0": 5.02, "on2": 5, "off0": 5, "off1": 5, "off2": 5.01 + loss / 20}
    losses = dict.fromkeys(["on0", "on2", "off0", "off1"], loss)
    assert select(sweep(tmp_path, ms, losses, "full")).route == winner


def test_only_a_route_that_may_win_is_timed_for_more_than_a_few_calls(tmp_path):
    made = sweep(tmp_path, {"on0": 4, "on2": 8, "off0": 2, "off1": 4.1}, {"off0": 2}, "full")
    assert {name for name, calls in made.bench.timed.items() if calls <= 4} == {"on2", "off0", "off2"}
    assert [round(trial.speedup, 2) for trial in made.trials()] == [2.5, 1, 1.25, 5, 2.44, 1]


def test_a_mixed_search_goes_on_timing_a_slower_route_whose_gain_is_open(tmp_path):
    made = sweep(tmp_path, {"on0": 4, "on2": 8, "off1": 9.5})
    assert made.bench.timed["on2"] <= 4 < made.bench.timed["off1"]
    assert made.bench.built == [*PHASE_1, "off0", "off2"]


@pytest.mark.parametrize(("load_seconds", "calls"), [(0, 4 + 11 + 19 + 19), (1, 4 + 11)])
def test_a_clear_leader_gets_more_loads_only_if_they_are_cheap(tmp_path, monkeypatch, load_seconds, calls):
    monkeypatch.setattr("pytest_gpt.guard.sweep.time", SimpleNamespace(monotonic=float))
    monkeypatch.setattr(FakeBench.worker, "load_seconds", load_seconds)
    assert sweep(tmp_path, {"on0": 4}, search="full").bench.timed["on0"] == calls


def test_a_resumed_sweep_keeps_its_baseline_its_best_and_phase_two(tmp_path):
    ms = {"on2": 2, "off1": 5}
    sweep(tmp_path, ms, search="fast")
    with (tmp_path / "journal" / "journal.jsonl").open("ab") as file:
        file.write(b'{"route": "-fuse=off -ti')
    resumed = sweep(tmp_path, ms)
    assert select(resumed).route == "-fuse=on -tile=2"
    assert resumed.bench.built == ["off0", "off2"]
    assert len(Journal(tmp_path / "journal", "key").rows) == 6


def test_the_pinned_route_is_a_finalist_even_if_the_sweep_timed_it_badly(tmp_path):
    ms = {"on0": 7, "off2": 30}
    made = sweep(tmp_path, ms, {"off2": 0.5}, "full")
    ms["off2"] = 5
    assert select(made).route == "-fuse=on -tile=0"
    assert select(made, "-fuse=off -tile=2").route == "-fuse=off -tile=2"
