"""The `trt_tune` marker's keywords, and the fixtures that stand in for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import pytest

NAME = "trt_tune"

_FROM_FIXTURES = ("model", "data", "tolerance", "latency")


def keywords(node: pytest.Item | pytest.Collector, nearer: Iterable[pytest.Mark] = ()) -> dict[str, object]:
    """Keyword by keyword, the nearest marker wins: a parameter's, then the function's, the class's, the module's."""
    inherited = [mark for part in node.listchain() for mark in part.own_markers]
    marks = [mark for mark in (*inherited, *nearer) if mark.name == NAME]
    return {keyword: value for mark in marks for keyword, value in mark.kwargs.items()}


def fixtures_needed(given: Mapping[str, object]) -> list[str]:
    return [f"trt_{keyword}" for keyword in _FROM_FIXTURES if keyword not in given]


@contextmanager
def requesting_fixtures(collector: pytest.Collector, own: Iterable[pytest.Mark]) -> Iterator[None]:
    """Request the stand-in fixtures while one test is collected, so that a parametrised one multiplies it."""
    request = pytest.mark.usefixtures(*fixtures_needed(keywords(collector, own))).mark
    collector.own_markers += [request] if request.args else []
    try:
        yield
    finally:
        collector.own_markers[:] = [mark for mark in collector.own_markers if mark is not request]
