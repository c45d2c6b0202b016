"""Phase 2 of `mixed` and `mixed-fast`."""

import math

import pytest

from pytest_gpt.core.routes import Knob
from pytest_gpt.guard.modes import TUNE


def tune(lab, search, factors, values="012", **settings):
    """Knob `n` at value `v` multiplies the time by `factors[n][v - 1]`. A label has a digit for each knob."""
    names = [f"-k{n}" for n in range(len(factors))]
    lab.script.knobs = dict.fromkeys(names, Knob("0", tuple(values)))
    lab.script.label = lambda route: "".join(route[name] for name in names)
    lab.script.ms = lambda route: 100 * math.prod([1, *f][int(route[n])] for n, f in zip(names, factors, strict=True))
    lab.declare(routes=" ".join(f"{name}=[{'|'.join(values)}]" for name in names), search=search)
    ran = lab.run(TUNE, **settings)
    return ran, list(dict.fromkeys(lab.script.built))[1 + len(names) * (len(values) - 1) :]


def test_mixed_fast_combines_only_each_knobs_best_value_and_drops_the_smallest_gain_first(lab):
    ran, phase_2 = tune(lab, "mixed-fast", [(0.7, 0.9), (1.2, 1), (0.8, 0.5), (0.9, 2)])
    assert phase_2 == ["1021", "1020", "0021", "1001"]
    assert ran.passes().route == "-k0=1 -k1=0 -k2=2 -k3=1"


def test_mixed_fast_combines_at_most_seven_knobs(lab):
    ran, phase_2 = tune(lab, "mixed-fast", [(0.9 - n / 50,) for n in range(8)], "01")
    ran.passes("left out the smallest gains: -k0")
    assert (len(phase_2), phase_2[0]) == (120, "01111111")


@pytest.mark.parametrize(
    ("search", "limit", "built", "left_out"),
    [
        ("mixed", 26, ["011", "012", "021", "022"], "-k0"),
        ("mixed", 8, [], "-k1, -k0"),
        ("mixed-fast", 3, ["021"], "-k0"),
    ],
)
def test_too_large_a_second_phase_keeps_the_best_knobs(lab, search, limit, built, left_out):
    ran, phase_2 = tune(lab, search, [(0.9, 1), (1, 0.8), (0.5, 1)], max_routes=limit)
    ran.passes(f"left out the smallest gains: {left_out}")
    assert phase_2 == built
