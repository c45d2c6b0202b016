"""The `pytest11` entry: options, markers and fixtures. It imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_gpt.hooks import marker, options
from pytest_gpt.hooks.session import Session

if TYPE_CHECKING:
    from pytest_gpt.hooks.fixtures import Engine, Result


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{marker.NAME}(model=, data=, tolerance=, holdout=, latency=, routes=, search=, groups=, shapes=, backend=): "
        "guard the accuracy and speed of a pinned inference engine",
    )
    options.check(config)
    config.pluginmanager.register(Session(config), "gpt-session")


@pytest.fixture
def trt_engine(request: pytest.FixtureRequest) -> Engine:
    """The engine under test: call it with keyword arrays or a dict, and get a dict of outputs."""
    from pytest_gpt.hooks.fixtures import Engine

    return Engine(_marked(request))


@pytest.fixture
def trt_result(request: pytest.FixtureRequest) -> Result:
    """What the guard measured: route, backend, loss, latency_ms, speedup, ratio and trials."""
    from pytest_gpt.hooks.fixtures import Result

    return Result(_marked(request))


@pytest.fixture(scope="session")
def trt_model() -> object:
    """Override this to give guards without `model=` their model."""
    return None


@pytest.fixture(scope="session")
def trt_data() -> object:
    """Override this to give guards without `data=` their samples."""
    return None


@pytest.fixture(scope="session")
def trt_tolerance() -> object:
    """Override this to give guards without `tolerance=` their tolerance."""
    return None


@pytest.fixture(scope="session")
def trt_latency() -> object:
    """Override this to give guards without `latency=` their limits on speed."""
    return None


def _marked(request: pytest.FixtureRequest) -> pytest.Item:
    node: pytest.Item = request.node
    if not node.get_closest_marker(marker.NAME):
        pytest.fail(f"{request.fixturename} needs a guard: add @pytest.mark.trt_tune(...) to this test.", pytrace=False)
    return node
