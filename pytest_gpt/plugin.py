"""The `pytest11` entry: options, markers and fixtures. The rest of the package loads when a run needs it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.core import keywords

if TYPE_CHECKING:
    from pytest_gpt.hooks.fixtures import EngineFixture, PartEngineFixtures
    from pytest_gpt.hooks.topk_case import TopkCase
    from pytest_gpt.report.result import Result

_MARKER = "trt_tune"
_TOPK_MARKER = "trt_topk"
_STALE_ON = "model data holdout tolerance latency routes search groups shapes runtime"


def pytest_addoption(parser: pytest.Parser) -> None:
    option = parser.getgroup("trt", "engine guards (pytest-gpt)").addoption
    for flag, text in {
        "replay": "build each pinned route again, and race it against the pinned engine",
        "tune": "search for the best route, and hold it to the pin",
        "update": "tune and pin each guard whose pin is missing or stale",
        "accept": "let --trt-update pin a weaker guard, a slower engine or references that moved",
        "update-in-ci": "allow --trt-update although the variable CI is set",
        "strict": "fail a guard that has a pin for this machine if it is skipped or expected to fail",
        "explain": "say which layers lose each guard's accuracy, and which operators take its time",
        "explain-failures": "as --trt-explain, for the guards that fail",
        "dry-run": "list the routes and build nothing",
    }.items():
        option(f"--trt-{flag}", action="store_true", help=text)
    option("--trt-backend", metavar="NAME", default="auto", help="for guards that name none (default: auto)")
    option("--trt-require", metavar="NAME", action="append", default=[], help="fail, not skip, without this backend")
    option("--trt-accept-only", metavar="KINDS", help="as --trt-accept, for these verdicts only, as in slower,weaker")
    option("--trt-timeout", metavar="SECONDS", help="time limit for one route (default: 1800)")
    option("--trt-budget", metavar="SECONDS", help="start no new route after this long in a sweep")
    option("--trt-max-routes", metavar="N", help="most routes in a full search (default: 10000)")
    option("--trt-keep-engines", metavar="DIR", help="keep every engine of a sweep here")
    option("--trt-tuning-cache", metavar="DIR", help="write each sweep here as a trtexec tuning cache")
    option("--trt-pins", metavar="DIR", help="the folder of pins (default: trt_pins in the rootdir)")
    option("--trt-pinned-python", metavar="auto|PATH", help="race the pinned engine under its own, older runtime")
    option("--trt-json", metavar="PATH", help="write every guard's record to this file")
    option("--trt-junit", metavar="PATH", help="write JUnit XML with a case for each gate and route")
    option("--trt-html", metavar="PATH", help="write a report as one self-contained page")
    option("--trt-store", metavar="URL", help="keep engines and references at this fsspec URL, not beside the pins")
    option("--trt-scheduler", metavar="ADDRESS", help="build and check a sweep's routes on this Dask cluster")
    parser.addini("trt_store", "an fsspec URL for engines and references", default="")
    parser.addini("trt_stale_on", "the changes that make a pin stale", type="args", default=_STALE_ON.split())
    parser.addini("trt_pins", "the folder of pins, from the rootdir", default="trt_pins")
    parser.addini("trt_timeout", "time limit for one route, in seconds", type=_number_type(), default="1800")
    parser.addini("trt_undecided", "fail or skip, when a speed gate cannot decide", default="fail")
    parser.addini("trt_max_routes", "most routes in a full search", type=_number_type(), default="10000")


def _number_type() -> Any:
    """From version 9, pytest's own TOML table keeps types. From 9.2, a key can take both 600 and "600"."""
    version = pytest.version_tuple[:2]
    if version >= (9, 2):
        return float | str
    if version >= (9, 0):
        return "float"
    return "string"


def pytest_configure(config: pytest.Config) -> None:
    listed = ", ".join(f"{keyword}=" for keyword in keywords.NAMES)
    config.addinivalue_line("markers", f"{_MARKER}({listed}): guard the accuracy and speed of a pinned engine")
    config.addinivalue_line(
        "markers",
        f"{_TOPK_MARKER}(k=, pin=False, ...): one test for each hard input of a top-k kernel, as the fixture "
        "topk_case; takes the options of check_topk",
    )
    flagged = any(value and value != "auto" for name, value in vars(config.option).items() if name.startswith("trt_"))
    # Pins are watched even if every marker has gone. An xdist controller collects nothing, so it cannot wait for one.
    if (
        flagged
        or (config.rootpath / config.getini("trt_pins")).is_dir()
        or getattr(config.option, "dist", "no") != "no"
    ):
        _wake(config)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> Generator[None, object, object]:
    own = None
    if isinstance(obj, FunctionType):
        own = getattr(obj, "pytestmark", [])
    if not isinstance(own, list) or not any(mark.name == _MARKER for mark in (*own, *collector.iter_markers())):
        return (yield)
    from pytest_gpt.hooks import marker

    with marker.requesting_fixtures(collector, own):
        return (yield)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker(_TOPK_MARKER):
        from pytest_gpt.hooks import topk

        topk.parametrise(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker(_MARKER) for item in session.items):
        _wake(session.config)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker(_MARKER):  # A fixture can add it this late.
        _wake(item.config)
    if item.get_closest_marker(_TOPK_MARKER) and not item.config.pluginmanager.has_plugin("gpt-topk"):
        from pytest_gpt.hooks.topk import Cases

        item.config.pluginmanager.register(Cases(), "gpt-topk")


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = []
    for group in terminalreporter.stats.values():
        reports += [report for report in group if hasattr(report, "trt_topk")]
    if reports:
        from pytest_gpt.hooks.topk_summary import summarise

        summarise(terminalreporter, reports)


def _wake(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("gpt-session"):
        from pytest_gpt.hooks.session import Session

        config.pluginmanager.register(Session(config), "gpt-session")


@pytest.fixture
def trt_engine(request: pytest.FixtureRequest) -> EngineFixture | PartEngineFixtures:
    """The engine under test: call it with keyword arrays or a dict, and get a dict of outputs. By name, for parts."""
    from pytest_gpt.hooks.fixtures import engine_of

    return engine_of(_marked(request))


@pytest.fixture
def trt_result(request: pytest.FixtureRequest) -> Result:
    """What the guard measured: route, backend, loss, latency_ms, speedup, ratio, scores, trials and warnings."""
    from pytest_gpt.hooks.fixtures import result_of

    return result_of(_marked(request))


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


@pytest.fixture(scope="session")
def tie_aware_check() -> Callable[..., None]:
    """`assert_topk`: an exact check of a top-k answer, whichever tied scores it chose."""
    from pytest_gpt.topk.oracle.assertion import assert_topk

    return assert_topk


@pytest.fixture
def topk_case(request: pytest.FixtureRequest) -> TopkCase:
    """One case of the trt_topk marker. Call `topk_case.check(kernel)`."""
    from pytest_gpt.hooks import topk

    return topk.case_of(request)


def _marked(request: pytest.FixtureRequest) -> pytest.Item:
    node: pytest.Item = request.node
    if not node.get_closest_marker(_MARKER):
        pytest.fail(f"{request.fixturename} needs a guard: add @pytest.mark.trt_tune(...) to this test.", pytrace=False)
    return node
