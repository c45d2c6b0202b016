"""The order of a sweep and the choice of its winner, with engines whose cost and loss are known."""

import itertools

import pytest

from pytest_gpt.guard.modes import TUNE, UPDATE
from pytest_gpt.search.finals import Finals

from fake import sample

PHASE_1 = ["on1", "on0", "on2", "off1"]


def tune(lab, ms, loss=(), search="mixed", **settings):
    lab.script.by_label(ms, loss)
    lab.declare(routes="-fuse=[on|off] -tile=[0|1|2]", search=search)
    return lab.run(TUNE, **settings)


@pytest.fixture
def before_finals(lab, monkeypatch):
    """How often each engine was timed by the sweep alone."""
    counts, winner = {}, Finals.winner
    monkeypatch.setattr(Finals, "winner", lambda self: counts.update(lab.script.timed) or winner(self))
    return counts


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
def test_phase_two(lab, ms, loss, phase_2):
    tune(lab, ms, loss).passes()
    assert lab.script.built == PHASE_1 + phase_2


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
def test_the_winner(lab, ms, loss, winner):
    assert tune(lab, ms, loss, "full").passes().route == winner


@pytest.mark.parametrize(("loss", "winner"), [(0, "-fuse=on -tile=0"), (0.5, "-fuse=off -tile=2")])
def test_a_draw_among_more_routes_than_there_are_finalists(lab, loss, winner):
    ms = {"on0": 5.02, "on2": 5, "off0": 5, "off1": 5, "off2": 5.01 + loss / 20}
    assert tune(lab, ms, dict.fromkeys(["on0", "on2", "off0", "off1"], loss), "full").passes().route == winner


def test_a_slower_route_leaves_the_default_and_says_why(lab):
    assert tune(lab, {"on1": 5}).passes("the default route wins: no other route is both accurate").speedup == 1


def test_a_winner_that_fails_the_holdout_gives_way_to_the_next(lab):
    lab.declare(holdout=sample(-1))
    lab.script.holdout_loss = lambda route: 2 if route["-tile"] == "0" else 0
    record = tune(lab, {"on0": 2, "on2": 5}, search="fast").passes("1 engine passed on data and failed the holdout")
    assert (record.route, record.speedup, record.trials[1].status) == ("-fuse=on -tile=2", 2, "inaccurate")
    assert "holdout sample 0" in record.trials[1].message


def test_a_winner_that_is_wrong_now_and_then_gives_way(lab):
    calls = itertools.count()
    lab.script.extra_loss = lambda label, _: 5 if label == "on0" and next(calls) == 40 else 0
    record = tune(lab, {"on0": 2, "on2": 5}).passes("-tile=0 was the fastest, but its outputs vary from call to call")
    assert record.route == "-fuse=on -tile=2"


def test_a_route_that_crashes_costs_only_itself(lab):
    lab.script.on_load = lambda label: 1 / (label != "on0")
    record = tune(lab, {"on2": 5}).passes("1 route did not run; -fuse=on -tile=0: ZeroDivisionError")
    assert [trial.status for trial in record.trials] == ["ok", "crashed", "ok", "ok"]


def test_only_a_route_that_may_win_is_timed_for_more_than_a_few_calls(lab, before_finals):
    record = tune(lab, {"on0": 4, "on2": 8, "off0": 2, "off1": 4.1}, {"off0": 2}, "full").passes()
    assert {name for name, calls in before_finals.items() if calls <= 5} == {"on2", "off0", "off2"}
    assert [round(trial.speedup, 2) for trial in record.trials] == [2.5, 1, 1.25, 5, 2.44, 1]


def test_a_mixed_search_goes_on_timing_a_slower_route_whose_gain_is_open(lab, before_finals):
    tune(lab, {"on0": 4, "on2": 8, "off1": 9.5}).passes()
    assert before_finals["on2"] <= 5 < before_finals["off1"]
    assert lab.script.built == [*PHASE_1, "off0", "off2"]


def test_a_resumed_sweep_keeps_its_baseline_its_best_and_phase_two(lab):
    def interrupt(label):
        if label == "off0":
            raise KeyboardInterrupt

    lab.script.on_load = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(lab, {"on2": 2, "off1": 5})
    (journal,) = lab.path.glob("journals/*/journal.jsonl")
    with journal.open("ab") as file:
        file.write(b'{"route": "-fuse=off -ti')
    lab.script.on_load, lab.script.built = str, []
    assert tune(lab, {"on2": 2, "off1": 5}).passes("4 routes came from its journal").route == "-fuse=on -tile=2"
    assert lab.script.built == ["off0", "off2"]


def test_a_cut_search_goes_on_and_its_pin_says_so_until_then(lab):
    lab.declare(routes="-tile=[0|1|2]")
    lab.run(UPDATE, budget=1e-9).passes("--trt-budget cut the search after 1 of 3 routes", "(--trt-tune --trt-update)")
    lab.run().passes("cut the search behind this pin; finish it with --trt-tune --trt-update")
    assert len(lab.run(TUNE).passes("1 route came from its journal").trials) == 3
    assert not list(lab.path.glob("journals/*/journal.jsonl"))


def test_a_journal_of_another_model_is_not_used(lab):
    tune(lab, {}, budget=1e-9).passes()
    lab.model(scale=2)
    assert "resum" not in tune(lab, {}).passes().notes[0]


@pytest.mark.parametrize(("pinned", "winner"), [(False, "-fuse=on -tile=0"), (True, "-fuse=off -tile=2")])
def test_the_pinned_route_is_a_finalist_even_if_the_sweep_timed_it_badly(lab, before_finals, pinned, winner):
    lab.script.by_label({"on0": 7, "off2": 5}, {"off2": 0.5})
    lab.declare(routes="-fuse=[on|off] -tile=[0|1|2]", search="full")
    lab.run(UPDATE if pinned else TUNE).passes()
    before_finals.clear()
    lab.script.timed_ms = lambda label, ms: 30 if label == "off2" and not before_finals else ms
    assert lab.run(TUNE).passes().route == winner
