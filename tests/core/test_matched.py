import functools
import runpy
from dataclasses import replace

import numpy as np
import pytest

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.platform import Platform
from pytest_gpt.limits.accuracy.limit import AccuracyLimit
from pytest_gpt.limits.accuracy.tolerance import RuleSpec
from pytest_gpt.limits.determinism import DeterminismLimit
from pytest_gpt.limits.latency import LatencyLimit, LatencySpec
from pytest_gpt.limits.resources import ResourceLimit
from pytest_gpt.limits.throughput import ThroughputLimit
from pytest_gpt.store import matched
from pytest_gpt.store.matched import MatchedSet, Source
from pytest_gpt.store.upgrade import function_id

from store.helpers import edited

RULE = RuleSpec("l0", 0.1, ["a", "b"], 1e-3, 1e-3)
OLD = MatchedSet(
    model={"default": Source("m.onnx", "1")},
    reference="default",
    data=Source("data", "2", 4),
    holdout=Source("holdout", "3", 2),
    limits=[
        AccuracyLimit([RULE]),
        DeterminismLimit(),
        LatencyLimit(LatencySpec(0.05, 10, 95)),
        ThroughputLimit(),
        ResourceLimit(),
    ],
    routes="",
    search="mixed",
    groups={},
    shapes={"x": Span([1], [4], [8])},
    platform=Platform("onnxruntime", "onnxruntime-x86_64", "onnxruntime 1", "cpu"),
)


@pytest.mark.parametrize(
    ("part", "value", "weaker"),
    [
        ("tolerance", [replace(RULE, threshold=0.2)], True),
        ("tolerance", [replace(RULE, atol=1e-2)], True),
        ("tolerance", [replace(RULE, threshold=0.01, rtol=1e-2)], True),
        ("tolerance", [replace(RULE, on="f@1")], True),
        ("tolerance", [RuleSpec("lInf", 1e-9, ["a", "b"])], True),
        ("tolerance", [replace(RULE, outputs=["a"]), replace(RULE, outputs=["b"], threshold=0.2)], True),
        ("tolerance", [replace(RULE, outputs=["a"]), replace(RULE, outputs=["b"], threshold=0.05)], False),
        ("tolerance", [RULE, RuleSpec("cos", 0.5, ["a"])], False),
        ("latency", LatencySpec(0.06, 10, 95), True),
        ("latency", LatencySpec(0.05, 11, 95), True),
        ("latency", LatencySpec(0.05, None, 95), True),
        ("latency", LatencySpec(0.05, 10, 50), True),
        ("latency", LatencySpec(0.01, 9, 99), False),
        ("shapes", {"x": Span([2], [4], [8])}, True),
        ("shapes", {"x": Span([1], [4], [7])}, True),
        ("shapes", {"x": Span([1], [2], [9])}, False),
        ("routes", "-precision=int8", False),
        ("search", "fast", False),
        ("groups", {"g": ["*"]}, False),
        ("model", {"default": Source("m.onnx", "other")}, False),
    ],
)
def test_every_change_is_named_and_only_a_plainly_stricter_one_is_not_weaker(part, value, weaker):
    new = edited(OLD, **{part: value})
    assert list(matched.changes(OLD, new)) == [part]
    assert bool(matched.weakenings(OLD, new, {})) == weaker


def test_a_moved_file_is_no_change():
    assert (
        matched.changes(OLD, replace(OLD, model={"default": Source("new.onnx", "1")}, data=Source("new", "2", 4))) == {}
    )


def test_a_function_is_known_by_name_and_source_but_not_by_layout(tmp_path):
    def identity(index, text):
        (tmp_path / f"{index}.py").write_text(text)
        return function_id(runpy.run_path(str(tmp_path / f"{index}.py"))["f"])

    plain = identity(0, "def f(a, r):\n    return abs(a - r).max()\n")
    assert identity(1, '\ndef f(a,r):\n  """Doc."""\n  return abs(a-r).max()  # why\n') == plain
    assert identity(2, "def f(a, r):\n    return abs(a - r).min()\n") != plain
    assert identity(3, "f, x = (lambda a, r: a), 1\n") == identity(4, "f, x = (lambda a, r: a), 2\n")
    assert identity(5, "f = lambda a, r: a\n") != identity(6, "f = lambda a, r: r\n")


def test_a_value_bound_to_a_function_is_part_of_it():
    def scaled(factor):
        return lambda a, r: factor * a

    assert function_id(scaled(1)) == function_id(scaled(1)) != function_id(scaled(0.5))
    assert function_id(functools.partial(scaled, factor=1)) != function_id(functools.partial(scaled, factor=2))


def halve(outputs, inputs, by=2):
    return outputs["y"] / by


def test_digests_are_part_of_the_pin_format():
    assert function_id(halve) == "halve@c8836df77cc5"
    assert arrays_digest({"x": np.arange(3, dtype="f"), "s": np.array(["é"], object)}).startswith("5e97ad9dad2c4992")


class Weighted:
    def __init__(self, weight):
        self.weight, self.calls = weight, 0

    def loss(self, a, r):
        self.calls += 1
        return self.weight * abs(a - r).max()

    __call__ = loss


def captured(value):
    return lambda a, r: (value, a, r)


@pytest.mark.parametrize(
    "bind", [captured, lambda v: functools.partial(halve, by=v), Weighted, lambda v: Weighted(v).loss]
)
@pytest.mark.parametrize(
    "value", [lambda n: [1, n], np.float32, lambda n: np.full(3, n), lambda n: {"w": n}, Weighted, captured]
)
def test_any_setting_counts_however_it_is_bound(bind, value):
    assert function_id(bind(value(1))) == function_id(bind(value(1))) != function_id(bind(value(2)))


def test_logs_counts_and_absolute_paths_do_not_count():
    seen, metric = [], Weighted(1)

    def logged(a, r):
        seen.append(a)

    before = function_id(logged), function_id(metric)
    logged(1, 1)
    metric(np.ones(1), 1)
    assert (function_id(logged), function_id(metric)) == before
    assert function_id(captured("/one/checkout")) == function_id(captured("/another"))
