"""The timing rules, on a fake clock."""

import contextlib
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core import budget, timing
from pytest_gpt.core.creep import Creep
from pytest_gpt.core.race import PairedTimer, Ratio
from pytest_gpt.core.timing import Call


class Machine:
    """`cost(side, shape)` is a call's true time. `load(now)` is what the machine multiplies it by."""

    clock = "wall"

    def __init__(self, cost, load=lambda now: 1.0, single_threaded=False):
        self.cost, self.load, self.single_threaded = cost, load, single_threaded
        self.now = 0.0
        self.loads, self.orders = [], []

    def __call__(self, order):
        self.loads.append(tuple(order))
        return contextlib.nullcontext(self)

    def time(self, shape, sides):
        self.orders.append(list(sides))
        calls = []
        for side in sides:
            true = self.cost(side, shape)
            ms = true * self.load(self.now)
            self.now += ms
            calls.append(Call(ms, true, ms - true))
        return calls

    def paired(self, shapes=("1x8",), seed=0):
        return PairedTimer(self, shapes, random.Random(seed))


def drifting_and_spiking(seed):
    rng = random.Random(seed)
    return lambda now: (1 + now / 2000) * (10 if rng.random() < 0.1 else rng.uniform(1, 1.02))


@pytest.mark.parametrize("ms", [0.3, 20])
@pytest.mark.parametrize("seed", range(10))
def test_drift_and_spikes_neither_fail_a_twin_nor_hide_a_slowdown(ms, seed):
    assert Machine(lambda side, _: ms, drifting_and_spiking(seed)).paired(seed=seed).gate(1.05).verdict == "pass"
    race = Machine(lambda side, _: ms * (2 - side), drifting_and_spiking(seed)).paired(seed=seed).gate(1.05)
    assert race.verdict == "regression"
    assert race.ratio.value == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("ms", "pairs"), [(1, 96), (3, 48)])
def test_three_loads_and_both_orders(ms, pairs):
    machine = Machine(lambda *_: ms)
    race = machine.paired().gate(1.05)
    assert (race.loads, race.pairs) == (3, pairs)
    timed = machine.orders[-1]
    assert set(zip(timed[::2], timed[1::2], strict=True)) == {(0, 1), (1, 0)}


def test_one_slow_load_is_no_regression():
    machine = Machine(lambda side, _: 1.3 if side == 0 and len(machine.loads) == 1 else 1)
    assert machine.paired().gate(1.05).verdict == "pass"


def test_a_slowdown_at_one_shape_is_not_averaged_away():
    machine = Machine(lambda side, shape: 50 if shape else 2 - side)
    race = machine.paired(["small", "large"]).gate(1.05)
    assert (race.verdict, race.shape) == ("regression", "small")


@pytest.mark.parametrize(
    ("single", "verdict", "clock"), [(False, "inconclusive", "wall"), (True, "pass", "thread CPU")]
)
def test_cpu_time_is_the_last_resort_of_single_threads_only(single, verdict, clock):
    rng = random.Random(1)
    race = Machine(lambda *_: 5, lambda now: math.exp(rng.uniform(0, 6)), single).paired().gate(1.05)
    assert (race.verdict, race.clock) == (verdict, clock)
    assert (race.loads == 6) == single


def test_an_open_race_goes_on_until_a_busy_spell_is_over_and_no_longer_than_its_overtime():
    rng = random.Random(1)
    machine = Machine(lambda *_: 5, lambda now: math.exp(rng.uniform(0, 3)) if len(machine.loads) <= 6 else 1)
    race = machine.paired().gate(1.05)
    assert (race.verdict, race.loads > 6) == ("pass", True)
    slow = Machine(lambda *_: 2000, lambda now: math.exp(rng.uniform(0, 6)))
    race = slow.paired().gate(1.05)
    assert (race.verdict, race.loads) == ("inconclusive", 7)


@pytest.mark.parametrize(("true", "verdict"), [(8, "pass"), (12, "over")])
def test_a_budget_s_tail_is_decided_once_a_busy_spell_is_over(true, verdict):
    machine = Machine(lambda *_: true, lambda now: 3 if len(machine.loads) <= 7 else 1)
    assert budget.gate(machine, {"1x8": 10}, 99)[0].verdict == verdict


def test_beating_needs_a_clear_gain():
    assert Machine(lambda side, _: 1 + side).paired().beats(0.98)
    assert not Machine(lambda *_: 1).paired().beats(0.98)


@given(st.integers(1, 200))
def test_the_rank_is_the_binomial_one(n):
    def tail(k):
        return sum(math.comb(n, i) for i in range(k)) / 2**n

    k = timing.rank(n, 0.5)
    assert tail(k) <= 0.01 < tail(k + 1)


@pytest.mark.parametrize(("share", "calls"), [(0.5, 7), (0.95, 90), (0.99, 459)])
def test_calls_needed_to_bound_a_percentile(share, calls):
    assert timing.calls_needed(share) == calls
    assert timing.bounds(range(calls), share)[1] < math.inf
    assert timing.bounds(range(calls - 1), share)[1] == math.inf


@pytest.mark.parametrize(
    ("true", "load", "verdict", "loads"),
    [(5, 1, "pass", 1), (12, 1, "over", 3), (8, 2, "inconclusive", 15), (100, 2, "over", 3)],
)
def test_a_busy_machine_excuses_only_a_near_miss_of_the_budget(true, load, verdict, loads):
    machine = Machine(lambda *_: true, lambda now: load)
    assert budget.gate(machine, {"1x8": 10}, 50)[0].verdict == verdict
    assert len(machine.loads) == loads


def test_the_budget_sees_the_tail():
    rng = random.Random(0)
    machine = Machine(lambda *_: 30 if rng.random() < 0.2 else 5)
    assert budget.gate(machine, {"1x8": 10}, 50)[0].verdict == "pass"
    assert budget.gate(machine, {"1x8": 10}, 95)[0].verdict == "over"


def rarely_slow(seed, share):
    rng = random.Random(seed)
    return lambda side, _: (3 if side == 0 and rng.random() < share else 1) * rng.uniform(1, 1.1)


@pytest.mark.parametrize("seed", range(10))
def test_a_slowdown_in_few_calls_fails_only_where_a_percentile_is_asked_for(seed):
    assert Machine(rarely_slow(seed, 0.12)).paired(seed=seed).gate(1.05).verdict == "pass"
    race = Machine(rarely_slow(seed, 0.12)).paired(seed=seed).gate(1.05, 95)
    assert (race.verdict, race.percentile) == ("regression", 95)
    assert race.ratio.low > 2
    twin = Machine(rarely_slow(seed, 0), drifting_and_spiking(seed), single_threaded=True)
    assert twin.paired(seed=seed).gate(1.05, 95).verdict == "pass"


def test_a_busy_machine_can_mask_a_tail_so_that_is_no_pass():
    race = Machine(rarely_slow(0, 0.12), drifting_and_spiking(0)).paired().gate(1.05, 95)
    assert (race.verdict, race.percentile) == ("inconclusive", 95)


def test_an_open_race_spends_more_pairs_unless_the_calls_are_long():
    def pairs(ms):
        return Machine(lambda side, _: ms * (1.05 if side == 0 else 1)).paired().gate(1.05).pairs

    assert (pairs(1), pairs(1024)) == (32 * (24 + 12 * 12), 16 * 7)


def test_under_load_a_much_faster_route_still_wins():
    rng = random.Random(2)
    assert Machine(lambda side, _: 5 * (1 + side), lambda now: math.exp(rng.uniform(0, 3))).paired().beats(0.98)


def test_creep_adds_up_and_a_faster_engine_clears_it():
    creep = Creep()
    for _ in range(10):
        creep = creep.after({"a": 1.04, "b": 0.99}, 2.0).after({}, 1.5)
    assert (creep.updates, creep.best_speedup, list(creep.over_best)) == (10, 2.0, ["a"])
    assert str(creep).startswith("48% slower than the fastest earlier pin at shape a, in 10 steps")
    assert creep.after({"a": 0.5}, 1.0) == Creep({}, 0, 2.0)


def test_a_quick_ratio_adds_up_the_shapes_and_declines_a_busy_machine():
    def cost(side, shape):
        return [[2, 16], [4, 20]][side][shape]

    assert vars(PairedTimer(Machine(cost), "ab").quick_ratio()) == pytest.approx(vars(Ratio(0.75, 0.75, 0.75)))
    assert PairedTimer(Machine(cost, lambda now: 2), "ab").quick_ratio() is None


@pytest.mark.parametrize(("ratio", "loads"), [(0.8, 1), (0.95, 3), (1.05, 3), (1.2, 1)])
def test_a_race_that_may_stop_early_ends_after_one_load_only_on_a_wide_gap(ratio, loads):
    paired = Machine(lambda side, _: 5 * (1 if side else ratio)).paired()
    assert (paired.beats(1, stop_early=True), paired.loads) == (ratio < 1, loads)
