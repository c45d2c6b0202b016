"""A metric or an `on=` is known by its losses, however it is written."""

import argparse
import functools
import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpt import Tolerance
from pytest_gpt.guard.modes import UPDATE
from pytest_gpt.limits.accuracy import fingerprint
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.store.arrays import dtype_named

CONFIG = argparse.Namespace(atol=0.1)
REFERENCE = np.random.default_rng(0).normal(size=(8, 64)).astype("f")


def share_over(a, r, atol=None):
    return float((abs(a - r) > (atol or CONFIG.atol)).mean())


def spec(metric, on=None, reference=REFERENCE, threshold=0.01):
    return fingerprint.spec(Rule(Tolerance(metric, threshold, on=on), ("y",)), [({}, {"y": reference})])


def test_a_loosened_constant_is_weaker_a_tightened_one_stale_and_a_rewrite_nothing(lab, monkeypatch):
    lab.pinned(tolerance=Tolerance(share_over, 0.01))
    monkeypatch.setattr(CONFIG, "atol", 0.2)
    lab.run().fails("weaker", "share_over() < 0.01 on y gives lower losses", "--trt-accept-only=weaker")
    monkeypatch.setattr(CONFIG, "atol", 0.05)
    lab.run().fails("stale", "gives other losses")
    lab.declare(tolerance=Tolerance(lambda out, ref: np.mean(np.abs(ref - out) > 0.1), 0.01))
    lab.run().passes()


def test_a_function_that_does_not_repeat_is_said_to_be_unwatched_and_is_never_weaker_by_chance(lab):
    lab.declare(tolerance=Tolerance(lambda a, r: abs(a - r).max() * random.uniform(1, 2), 1))
    lab.run(UPDATE).passes("a change to its function cannot be seen")
    lab.run().passes()


@settings(max_examples=25)
@given(st.floats(-5, 0), st.floats(1.3, 1000), st.integers(-3, 3))
def test_any_looser_bound_at_any_scale_is_seen(power, factor, size):
    reference, atol = REFERENCE * np.float32(10.0**size), 10 ** (power + size)
    strict, loose = (spec(functools.partial(share_over, atol=a), reference=reference) for a in (atol, atol * factor))
    assert (strict.is_as_strict_as(loose), loose.is_as_strict_as(strict)) == (True, False)


@pytest.mark.parametrize(
    ("reference", "bounds"),
    [
        (np.arange(256, dtype="uint8"), [0.5, 1, 2, 3, 4, 8, 10, 30, 40, 100]),
        (np.arange(-9000, 9000, 50, dtype="int16"), [1, 2, 150, 200, 1000, 2000]),
        (np.array(0.7, "f"), [1e-4, 1.3e-4, 0.1, 0.13, 0.2, 5, 7]),
    ],
    ids=["pixels", "sound", "one score"],
)
def test_a_looser_bound_is_seen_on_integers_and_on_few_floats(reference, bounds):
    def over(bound):
        return spec(lambda a, r: float(np.mean(abs(a.astype(float) - r) > bound)), reference=reference)

    for strict, loose in itertools.pairwise(map(over, bounds)):
        assert (strict.is_as_strict_as(loose), loose.is_as_strict_as(strict)) == (True, False)


@pytest.mark.parametrize(
    ("metric", "on"),
    [
        (lambda a, r: abs(a - r).mean(), None),
        (lambda a, r: abs(a - r).max() / 2, None),
        (lambda a, r: max((a - r).max(), 0), None),
        (lambda a, r: abs(a - r)[:, :-8].max(), None),
        (lambda a, r: abs(a - r)[:1].max(), None),
        (lambda a, r: abs(a - a.mean() - r + r.mean()).max(), None),
        (lambda a, r: abs(a - r).max(), lambda out, _: out["y"][:, 1:]),
        (lambda a, r: abs(a - r).max(), lambda out, _: out["y"].clip(-1, 1)),
    ],
    ids=["mean", "halved", "one side", "some columns", "one row", "centred", "one column less", "clipped"],
)
def test_other_ways_to_look_away(metric, on):
    strict = spec(lambda a, r: abs(a - r).max(), on and (lambda out, _: out["y"]))
    assert not spec(metric, on).is_as_strict_as(strict)


@pytest.mark.parametrize("kind", ["int8", "uint8", "int64", "bool", "float16", "bfloat16", "complex64", "object"])
@pytest.mark.parametrize("shape", [(), (0, 3), (200,)])
def test_every_type_and_shape_is_perturbed(kind, shape):
    reference = np.full(shape, "a" if kind == "object" else 1, dtype_named(kind))
    counting, blind = (spec(lambda a, r, k=k: k * float(np.sum(a != r)), reference=reference) for k in (1, 0))
    assert blind.is_as_strict_as(counting) == (reference.size == 0)


def test_the_perturbations_are_part_of_the_pin_format():
    found = spec("l1", lambda out, _: out["y"], np.arange(1.0, 13).reshape(3, 4)).probes.split()
    assert (len(found), found[:3], found[53], found[-1]) == (62, ["12", "2.155e-06", "2.448e-06"], "2.155", "2259")
