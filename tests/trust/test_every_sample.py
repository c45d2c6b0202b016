"""Budgets and races go by measured time, not by an input's size."""

import numpy as np
import pytest

from pytest_gpt import Latency
from pytest_gpt.guard.modes import REPLAY, TUNE

SAMPLES = [{"x": np.arange(9.0, 9 + rows)[:, None]} for rows in range(2, 12)]
SAME_SHAPE, HELD_OUT = {"x": SAMPLES[0]["x"] + 100}, {"x": -SAMPLES[0]["x"]}


@pytest.mark.parametrize(
    ("slow", "words"), [(SAMPLES[2], "4x1"), (SAME_SHAPE, "2x1, sample 10"), (HELD_OUT, "holdout sample 0")]
)
def test_one_slow_sample_is_over_the_budget(lab, slow, words):
    lab.pinned(data=[*SAMPLES, SAME_SHAPE], holdout=HELD_OUT, latency=Latency(budget_ms=20))
    lab.script.sample_ms = lambda inputs: 50 * np.array_equal(inputs["x"], slow["x"])
    lab.run().fails("over-budget", "p50 is 60 ms", words)


def test_the_slowest_and_the_fastest_shape_are_timed_whatever_their_size(lab):
    lab.script.sample_ms = lambda inputs: {4: 50, 9: -8}.get(len(inputs["x"]), 0)
    assert {"4x1", "9x1"} < set(lab.pinned(data=SAMPLES).shape_ms)
    assert len(lab.pin.latency_ms) == 3


@pytest.mark.parametrize("mode", [REPLAY, TUNE])
def test_a_shape_that_has_become_slow_joins_the_race_and_the_rest_are_listed(lab, mode):
    lab.pinned(data=SAMPLES)
    lab.script.by_label({"on1": 10.01})
    lab.run(mode).passes("raced at 2x1, 7x1, 11x1; 7 shapes not raced: 3x1, 4x1")
    lab.script.sample_ms = lambda inputs: 30 * (len(inputs["x"]) == 5)
    lab.run(mode).passes("raced at 2x1, 5x1, 7x1, 11x1")
