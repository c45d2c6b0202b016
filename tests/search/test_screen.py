"""search="screen", on 48 knobs whose effects are known."""

import math
from types import SimpleNamespace

import pytest

from pytest_gpt.core.routes import Knob, Route
from pytest_gpt.guard.modes import TUNE, UPDATE
from pytest_gpt.search.screen import Comparison, Screen

from fake import sample

NAMES = [f"-k{number}" for number in range(48)]
"""They are dealt into 12 groups, so 0, 12, 24 and 36 share one."""


def switched_on(route):
    return {int(name[2:]) for name in NAMES if route[name] == "on"}


def screen(lab, factors, crash=(), wrong=(), mode=TUNE, **settings):
    """A key of `factors` is a knob's number, or several that must all be on. So are `crash` and `wrong`."""

    def holds(key, route):
        return key != () and switched_on(route).issuperset(key if isinstance(key, tuple) else [key])

    def ms(route):
        if holds(crash, route):
            raise RuntimeError("the compiler gave up")
        return 100 * math.prod(factor for key, factor in factors.items() if holds(key, route))

    lab.script.knobs = dict.fromkeys(NAMES, Knob("off", ("off", "on")))
    lab.script.label, lab.script.ms = lambda route: str(sorted(switched_on(route))), ms
    lab.script.loss = lambda route: 2 * holds(wrong, route)
    lab.declare(routes=" ".join(f"{name}=[off|on]" for name in NAMES), search="screen")
    return lab.run(mode, **settings)


def test_it_finds_the_few_knobs_that_matter_and_the_pin_says_what_each_does(lab):
    factors = {3: 0.8, 40: 0.9, 17: 1.3, 22: 0.5}
    record = screen(lab, factors, crash=30, wrong=22, mode=UPDATE).passes()
    assert (switched_on(Route.parse(record.route)), record.speedup) == ({3, 40}, pytest.approx(1 / 0.72))
    assert len(record.trials) < 36
    first, second, harm, *faults, rest = lab.pin.reasons
    assert first == "-k3=on takes 0.80 (0.80-0.80) times as long"
    assert (second[:18], harm[:18]) == ("-k40=on takes 0.90", "-k17=on takes 1.30")
    assert sorted(faults)[0].startswith("-k22=on is not accurate enough: ")
    assert sorted(faults)[1] == "-k30=on does not run: RuntimeError: the compiler gave up"
    assert rest == "43 other values made no clear difference"


@pytest.mark.parametrize(
    ("factors", "crash", "best", "words"),
    [
        ({0: 0.8, 24: 1.25}, (), 0.8, "-k24=on takes 1.25"),
        ({36: 0.8}, 12, 0.8, "-k12=on does not run"),
        (
            {1: 0.8, 2: 0.9, (1, 2): 1.5},
            (),
            0.8,
            "-k2=on takes 0.90 (0.90-0.90) times as long, but is not in the winner",
        ),
        ({0: 0.9, 12: 0.7, 5: 0.8}, (0, 12), 0.56, "-k0=on takes 0.90"),
        ({1: 0.8, (1, 30): 0.5}, (), 0.4, "-k30=on takes 0.50"),
        ({(7, 32): 0.5}, (), 0.5, "times as long, with -k"),
        ({(7, 32): 0.5}, (2, 9), 0.5, "does not run"),
        ({1: 0.8, 2: 1.2, 3: 1.1, (1, 2): 0.5}, (), 0.48, "-k2=on takes 0.60"),
    ],
    ids=[
        "a gain and a harm cancel",
        "a crash hides a gain",
        "two gains clash",
        "a greater gain crashes beside a smaller",
        "a knob needs a gain",
        "two gain only together",
        "two others crash only together",
        "a harm turns into a gain",
    ],
)
def test_knobs_that_hide_or_need_each_other(lab, factors, crash, best, words):
    assert screen(lab, factors, crash).passes(words).speedup == pytest.approx(1 / best)


def test_two_values_that_shared_a_quiet_group_or_are_of_one_knob_never_share_a_new_one():
    changes = [(name, "on") for name in NAMES]
    row = SimpleNamespace(route={}, identity=())
    screen = Screen(None, row, changes)
    screen._quiet = [Comparison(row, changes[first::12], row) for first in range(12)]
    screen._quiet.append(Comparison(row, changes[1:6], row))
    groups = screen._regrouped([*changes, ("-k0", "other")])
    assert sorted(change for group in groups for change in group) == sorted([*changes, ("-k0", "other")])
    assert max(len(set(group) & set(quiet.changes)) for group in groups for quiet in screen._quiet) == 1
    assert all(len(dict(group)) == len(group) for group in groups)


def test_a_gain_and_a_harm_that_cancel_in_the_build_of_what_two_crashes_left_untried_are_found(lab):
    record = screen(lab, {36: 0.89, 25: 1.15}, crash=0, wrong=1).passes("-k25=on takes 1.15")
    assert switched_on(Route.parse(record.route)) == {36}


def test_a_harm_that_is_found_late_betrays_the_gain_that_it_had_cancelled(lab):
    """-k0 is cancelled by -k12 in its first group, and by -k4 in its second."""
    record = screen(lab, {0: 0.89, 12: 1.13, 4: 1.13, 28: 0.89}).passes()
    assert switched_on(Route.parse(record.route)) == {0, 28}


def test_a_gain_that_clashes_is_not_taken_for_the_partner_of_a_later_one(lab):
    factors = {1: 0.7, 24: 0.9, (1, 24): 1.5, 2: 0.8, (0, 2): 0.5}
    assert switched_on(Route.parse(screen(lab, factors).passes().route)) == {0, 1, 2}


def test_what_two_crashes_left_untried_shares_a_build(lab):
    screen(lab, {}, crash=0, wrong=1).passes()
    assert "[12, 13, 24, 25, 36, 37]" in lab.script.built


def test_the_winner_has_no_knob_that_was_only_company(lab):
    lab.script.extra_loss = lambda label, inputs: 1e-9 * (label == "[7, 32]")
    assert switched_on(Route.parse(screen(lab, {(7, 32): 0.5}).passes().route)) == {7, 32}


def test_a_gain_that_fails_the_holdout_is_not_built_upon(lab):
    lab.declare(holdout=sample(-1))
    lab.script.holdout_loss = lambda route: 2 * (route["-k1"] == "on")
    assert screen(lab, {1: 0.5, 2: 0.8, 3: 0.9}).passes().speedup == pytest.approx(1 / 0.72)


def test_it_has_its_gains_early_and_resumes_without_building_a_route_twice(lab):
    factors = {3: 0.8, 40: 0.9, 17: 1.3, 20: 1.2}

    def interrupt(label):
        if label == "[5, 17]":  # The first half of a group that harms.
            raise KeyboardInterrupt

    lab.script.on_load = interrupt
    with pytest.raises(KeyboardInterrupt):
        screen(lab, factors)
    finished = set(lab.script.built[:-1])
    assert "[3, 40]" in finished
    lab.script.on_load, lab.script.built = str, []
    assert screen(lab, factors).passes(f"{len(finished)} routes came from").speedup == pytest.approx(1 / 0.72)
    assert finished.isdisjoint(lab.script.built)


def test_a_budget_cuts_it(lab):
    screen(lab, {3: 0.8}, budget=1e-9).passes("cut the search after 1 of 13 or more routes", "when the screen was cut")


def test_each_value_of_a_knob_is_tried_and_the_best_is_kept(lab):
    lab.script.by_label({"on0": 8, "on2": 6, "off1": 9, "off2": 5})
    lab.declare(routes="-fuse=[on|off] -tile=[0|1|2]", search="screen")
    assert lab.run(TUNE).passes("-tile=0 takes 0.80").route == "-fuse=off -tile=2"


def test_it_starts_from_another_route_if_the_baseline_fails(lab):
    lab.script.by_label({"off0": 5}, dict.fromkeys(["on0", "on1", "on2"], 2))
    lab.declare(routes="-fuse=[on|off] -tile=[0|1|2]", search="screen")
    assert lab.run(TUNE).passes().route == "-fuse=off -tile=0"
    lab.script.loss = lambda route: 2
    lab.run(TUNE).fails("inaccurate", "no route passes")


def test_with_nothing_to_vary_it_builds_the_default_route(lab):
    lab.declare(routes="-tile=2", search="screen")
    assert [trial.route for trial in lab.run(TUNE).passes().trials] == ["-tile=2"]
