"""How long a sweep times each route. Each test is a case that a simpler rule would get wrong."""

import collections
import math
import random
from types import SimpleNamespace

import pytest

from pytest_gpt.core.routes import Knob
from pytest_gpt.guard.modes import TUNE
from pytest_gpt.search.finals import Finals
from pytest_gpt.worker.client import Worker

from fake import sample

# An engine's calls in each stage, with those that warm it up.
QUICK_LOOK, FIRST_LOAD, LATER_LOAD = 1 + 4, 3 + 8, 3 + 16


class Machine:
    """Its calls have seeded noise, and an engine's first load can be slow. Only calls move its clock."""

    def __init__(self, lab, monkeypatch, seed):
        self.lab, self.seed = lab, seed
        self.load_seconds = 1
        self.slow_first_load = {}
        self.sweep_calls = {}
        """How often each engine was timed before the finals."""
        self._seconds = 0
        self._loads = collections.Counter()
        self._noise = {}
        lab.script.on_load = lambda label: self._loads.update([label])
        lab.script.timed_ms = self._timed_ms
        monkeypatch.setattr("pytest_gpt.search.ranking.time", SimpleNamespace(monotonic=lambda: self._seconds))
        load_seconds = property(lambda _: self.load_seconds, lambda *_: None)
        monkeypatch.setattr(Worker, "load_seconds", load_seconds, raising=False)
        winner = Finals.winner
        monkeypatch.setattr(
            Finals, "winner", lambda finals: self.sweep_calls.update(lab.script.timed) or winner(finals)
        )

    def _timed_ms(self, label, ms):
        # Each engine has noise of its own, so the order of a race's calls changes nothing.
        noise = self._noise.setdefault(label, random.Random(f"{self.seed} {label}"))
        ms *= noise.lognormvariate(0, 0.003)
        if self._loads[label] == 1:
            ms *= self.slow_first_load.get(label, 1)
        self._seconds += ms / 1000
        return ms

    def tune(self, search, default_ms, **factors):
        """Each knob multiplies the time by its factor. An engine's label, and the result, is the knobs that are on."""
        script = self.lab.script
        script.knobs = {f"-{name}": Knob("off", ("off", "on")) for name in factors}
        script.label = lambda route: "".join(name for name in factors if route[f"-{name}"] == "on")
        script.ms = lambda route: default_ms * math.prod(factors[name] for name in script.label(route))
        self.lab.declare(routes=" ".join(f"-{name}=[off|on]" for name in reversed(factors)), search=search)
        route = self.lab.run(TUNE).passes().route
        return "".join(name for name in factors if f"-{name}=on" in route)


@pytest.fixture(params=range(2))
def machine(lab, monkeypatch, request):
    return Machine(lab, monkeypatch, request.param)


def test_a_small_gain_that_one_slow_load_hides_is_still_combined(machine):
    machine.slow_first_load = {"b": 1.04}
    assert machine.tune("mixed", 10, a=0.5, b=0.95) == "ab"
    assert machine.sweep_calls["b"] == QUICK_LOOK + FIRST_LOAD + 2 * LATER_LOAD


def test_a_large_gain_needs_no_second_load(machine):
    assert machine.tune("mixed", 10, a=0.5, b=0.8) == "ab"
    assert (machine.sweep_calls["a"], machine.sweep_calls["b"]) == (QUICK_LOOK + FIRST_LOAD, QUICK_LOOK)


def test_routes_that_tie_for_the_lead_are_left_to_the_finals(machine):
    machine.tune("fast", 10, a=0.5, b=0.5, c=0.5)
    assert [machine.sweep_calls[name] for name in "abc"] == [QUICK_LOOK + FIRST_LOAD] * 3


def test_a_runner_up_with_one_slow_load_wins_if_the_leader_fails_the_holdout(lab, machine):
    lab.declare(holdout=sample(-1))
    lab.script.holdout_loss = lambda route: 2 if route["-a"] == "on" else 0
    machine.slow_first_load = {"c": 1.08}
    assert machine.tune("fast", 10, a=0.3, b=0.5, c=0.48) == "c"
    assert machine.sweep_calls["c"] == QUICK_LOOK


def test_where_loads_are_cheap_the_fastest_route_survives_a_slow_one(machine):
    machine.load_seconds = 0.001
    machine.slow_first_load = {"e": 1.08}  # By that load alone, it is behind four finalists.
    assert machine.tune("fast", 2, a=0.5, b=0.5, c=0.5, d=0.5, e=0.48) == "e"


def test_where_loads_are_dear_a_clear_leader_gets_a_few_pairs_of_one(machine):
    assert machine.tune("fast", 2, a=0.5) == "a"
    assert machine.sweep_calls["a"] == QUICK_LOOK + FIRST_LOAD
