"""The `trt_topk` marker: one test for each case, none of which passes without having checked it."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.hooks import naming, options
from pytest_gpt.hooks.topk_case import Shared, TopkCase
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness.pins import Pins
from pytest_gpt.topk.oracle.rules import one_of

NAME = "trt_topk"
FIXTURE = "topk_case"

_CASE = pytest.StashKey[TopkCase]()
_SHARED = pytest.StashKey[Shared]()


@dataclass(frozen=True)
class _Parameter:
    case: plan.Case
    suite: Suite
    pin: bool
    left_out: dict[str, str]
    pinnable: frozenset[str]
    """The names of all the test's cases, or none without `pin=True`."""

    def __repr__(self) -> str:
        return self.case.name


def parametrise(metafunc: pytest.Metafunc) -> None:
    """A bad marker makes one failing test, and does not stop the collection of the others."""
    if FIXTURE not in metafunc.fixturenames:
        return
    try:
        parameters = _parameters(metafunc.definition)
    except (TypeError, ValueError) as error:
        metafunc.parametrize(FIXTURE, [f"{NAME}: {error}"], ids=["invalid"], indirect=True)
    else:
        metafunc.parametrize(FIXTURE, parameters, ids=repr, indirect=True)


def _parameters(node: pytest.Item) -> list[_Parameter]:
    """Keyword by keyword, the nearest marker wins."""
    marks = []
    for holder in node.listchain():
        marks += [mark for mark in holder.own_markers if mark.name == NAME]
    if any(mark.args for mark in marks):
        raise TypeError(f"it takes keywords only, as in {NAME}(k=64).")
    given: dict[str, Any] = {}
    for mark in marks:
        given.update(mark.kwargs)
    pin = given.pop("pin", False)
    one_of("pin", pin, (False, True))
    suite = declare(given)
    if pin and suite.compared not in ("set", "order"):
        raise ValueError('pin=True needs answers that repeat. Use determinism="set" or stricter.')
    planned = plan.plan(suite)
    pinnable = frozenset(case.name for case in planned.cases if pin)
    return [_Parameter(case, suite, pin, planned.left_out, pinnable) for case in planned.cases]


def _parameter(item: pytest.Item) -> Any:
    if not hasattr(item, "callspec"):
        return None
    return item.callspec.params.get(FIXTURE)


def case_of(request: pytest.FixtureRequest) -> TopkCase:
    given = getattr(request, "param", None)
    if not isinstance(given, _Parameter):
        unmarked = f"{FIXTURE} needs @pytest.mark.{NAME}(k=...) on the test, its class or its module."
        pytest.fail(given if isinstance(given, str) else unmarked, pytrace=False)
    try:
        devices.using(given.suite.device)
        if given.suite.timeout is None:
            devices.require_alive(given.suite.device)
    except devices.Unavailable as error:
        pytest.skip(str(error))
    except devices.Lost as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    why = plan.cannot_run(given.case, given.suite)
    if why:
        pytest.skip(f"the {given.case.family} probe did not run: {why}")
    case = TopkCase(given.case, given.suite, given.pin, naming.command(request.node), _shared(request.node))
    request.node.stash[_CASE] = case
    return case


def _shared(item: pytest.Item) -> Shared:
    """One at a time, so that one isolated process at most holds the GPU."""
    stash = item.config.stash
    test = answers_id(item)
    if _SHARED not in stash:
        item.config.add_cleanup(lambda: stash[_SHARED].close())
    elif stash[_SHARED].test == test:
        return stash[_SHARED]
    else:
        stash[_SHARED].close()
    stash[_SHARED] = Shared(test)
    return stash[_SHARED]


class Cases:
    def __init__(self) -> None:
        self._pinned: set[str] = set()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        case = item.stash.get(_CASE, None)
        if case is None:
            if any(mark.name == NAME for mark in item.own_markers):
                pytest.fail(f"{NAME} checks nothing here: the test must take the fixture {FIXTURE}.", pytrace=False)
            return (yield)
        try:
            result = yield
        except pytest.skip.Exception:
            if case.declined:
                with _reported(item):
                    _pins(item).require_answered(case.name, case.entries())
            raise
        case.require_use()
        with _reported(item):
            _pins(item).require_checked(_parameter(item).pinnable)
            if _parameter(item).pin:
                self._hold_to_pins(item, case)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """What the summary needs rides on the report, so that it arrives from xdist's workers too."""
        report = yield
        given = _parameter(item)
        if report.when == "teardown":
            if _CASE in item.stash:
                item.stash[_CASE].release()
                del item.stash[_CASE]
        elif isinstance(given, _Parameter) and (report.when == "call" or not report.passed):
            cause = None
            if _CASE in item.stash:
                cause = item.stash[_CASE].cause
            facts = {"test": answers_id(item), "cause": cause or given.case.family, "left_out": given.left_out}
            vars(report)[NAME] = facts | {"pinned": item.nodeid in self._pinned}
            if report.skipped and isinstance(report.longrepr, tuple):  # Point at the test, not at this file.
                report.longrepr = str(item.path), (item.reportinfo()[1] or 0) + 1, report.longrepr[2]
        return report

    def _hold_to_pins(self, item: pytest.Item, case: TopkCase) -> None:
        settings = options.settings(item.config)
        pins = _pins(item)
        pins.require_answered(case.name, case.entries())
        if not settings.mode.pins and pins.predate(case.family):
            pytest.skip("the answer is valid, but this case is newer than the pinned ones; --trt-update pins it too")
        entries = {
            name: found
            for name, found in case.entries().items()
            if pins.needs_writing(name, found, settings.mode.pins, Verdict.CHANGED in settings.accept)
        }
        if entries:
            pins.write(entries)
            self._pinned.add(item.nodeid)


def _pins(item: pytest.Item) -> Pins:
    settings = options.settings(item.config)
    assert settings.pins is not None
    return Pins.of(settings.pins, settings.root, answers_id(item), _parameter(item).suite.device)


@contextmanager
def _reported(item: pytest.Item) -> Iterator[None]:
    """Its commands are for all the test's cases."""
    try:
        yield
    except Problem as problem:
        *classes, name = naming.names(item)
        spelling = naming.spelling(item, [*classes, name.partition("[")[0]])
        raise pytest.fail.Exception(spelling.in_full(problem), pytrace=False) from None


def answers_id(item: pytest.Item) -> str:
    """The id of its pin, without the case."""
    whole = naming.pin_id(item)
    case = repr(_parameter(item))
    for with_separator in (f"[{case}]", f"{case}-", f"-{case}"):
        if with_separator in whole:
            return whole.replace(with_separator, "", 1)
    return whole
