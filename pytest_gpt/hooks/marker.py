"""The `trt_tune` marker's keywords, and the fixtures that stand in for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict

NAME = "trt_tune"

_FROM_FIXTURES = ("model", "data", "tolerance", "latency")


def keywords(node: pytest.Item | pytest.Collector, nearer: Iterable[pytest.Mark] = ()) -> dict[str, object]:
    """Keyword by keyword, the nearest marker wins: a parameter's, then the function's, the class's, the module's."""
    outermost_first: list[pytest.Mark] = []
    for holder in node.listchain():
        outermost_first += holder.own_markers
    given: dict[str, object] = {}
    for mark in (*outermost_first, *nearer):
        if mark.name == NAME:
            given.update(mark.kwargs)
    return given


def with_fixtures(item: pytest.Item) -> dict[str, object]:
    """The keywords of a test that has been set up, with the fixtures' values for those that it leaves out."""
    given = keywords(item)
    fixtures: Mapping[str, object] = getattr(item, "funcargs", {})
    return {**given, **{name.removeprefix("trt_"): fixtures.get(name) for name in fixtures_needed(given)}}


def fault(item: pytest.Item, pins: Sequence[str]) -> Problem | None:
    """What is wrong with the markers of a test that has one, or has pins."""
    if not item.get_closest_marker(NAME):
        return Problem(
            "this test has a pin and no trt_tune marker, so nothing checks its engine",
            "Put the marker back. If the guard is meant to go, delete its pin; pytest-gpt diff will show that.",
            verdict=Verdict.NO_MARKER,
            details=[("pin", pin) for pin in pins],
        )
    if any(mark.args for mark in item.iter_markers(NAME)):
        return Problem("trt_tune takes keywords only", 'Write trt_tune(model="model.onnx", data=..., tolerance=...).')
    own = getattr(getattr(item, "function", None), "pytestmark", [])
    given: dict[str, object] = {}
    for mark in own:
        if mark.name != NAME:
            continue
        for keyword, value in mark.kwargs.items():
            if not _is_same(given.setdefault(keyword, value), value):
                return Problem(
                    f"two trt_tune markers on this function disagree about {keyword}=, and only one could be checked",
                    "Merge them. For several guards, give each case of a parametrize its own, "
                    "as pytest.param(marks=...).",
                )
    return None


def _is_same(one: object, other: object) -> bool:
    try:
        return one is other or bool(one == other)
    except (ValueError, RuntimeError):  # Arrays have no truth.
        return False


def fixtures_needed(given: Mapping[str, object]) -> list[str]:
    known = set(given)
    if "parts" in given:  # Each part names its own model.
        known.add("model")
    return [f"trt_{keyword}" for keyword in _FROM_FIXTURES if keyword not in known]


@contextmanager
def requesting_fixtures(collector: pytest.Collector, own: Iterable[pytest.Mark]) -> Iterator[None]:
    """Request the stand-in fixtures while one test is collected, so that a parametrised one multiplies it."""
    request = pytest.mark.usefixtures(*fixtures_needed(keywords(collector, own))).mark
    if request.args:
        collector.own_markers.append(request)
    try:
        yield
    finally:
        collector.own_markers[:] = [mark for mark in collector.own_markers if mark is not request]
