"""JUnit XML: a guard's figures as properties, and --trt-junit's suite for each guard."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite  # type: ignore[import-untyped]

from pytest_gpt.core.routes import route_label
from pytest_gpt.core.text import printable
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Outcome, Status, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits import kinds
from pytest_gpt.report import figures
from pytest_gpt.report.run import NOTHING_RAN, Run, full_message, headline, status_of


def properties(record: Record) -> dict[str, str]:
    """A figure that was not measured is left out."""
    loss: object = record.loss
    if record.loss is None and record.threshold is not None:  # It was judged, and no number describes its fault.
        loss = "inf"
    found: dict[str, object] = {
        "verdict": record.verdict,
        "outcome": record.outcome,
        "mode": record.mode,
        "backend": record.backend,
    }
    if record.platform:
        found |= {"target": record.platform.target, "runtime": record.platform.runtime}
    if record.route is not None:
        found["route"] = route_label(record.route)
    found |= {
        "metric": record.metric,
        "loss": loss,
        "threshold": record.threshold,
        "latency_ms": record.latency_ms,
        "clock": record.clock,
        "served_ms": record.served_ms,
        "versus_ms": record.versus_ms,
        "versus_speedup": record.versus_speedup,
        "speedup": record.speedup,
        "ratio": record.ratio,
    }
    race = record.race
    if race:
        found |= {"ratio_low": race.ratio.low, "ratio_high": race.ratio.high, "ratio_limit": race.limit}
    for reading in kinds.readings(record):
        found |= reading.numbers
    return {printable(f"trt_{name}"): printable(str(value)) for name, value in found.items() if value is not None}


def document(run: Run) -> str:
    suites = [_suite(record, run.seconds.get(record.test, 0.0)) for record in run.records]
    cases = [_case("pytest-gpt", orphan.pin, Status.FAILED, str(orphan)) for orphan in run.orphans]
    caveats = list(run.caveats)
    if not run.records:
        caveats.insert(0, NOTHING_RAN)
    if caveats:
        cases.append(_case("pytest-gpt", "run", Status.NOT_CHECKED, " ".join(caveats)))
    if cases:
        suites.append(_element(TestSuite("pytest-gpt", cases), 0))
    totals = {name: str(sum(int(suite.attrib[name]) for suite in suites)) for name in ("tests", "failures", "errors")}
    root = ElementTree.Element("testsuites", {"name": "pytest-gpt", **totals})
    root.extend(suites)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _suite(record: Record, seconds: float) -> ElementTree.Element:
    return _element(TestSuite(printable(record.test), list(_cases(record)), properties=properties(record)), seconds)


def _element(suite: TestSuite, seconds: float) -> ElementTree.Element:
    """The library's own document has a `disabled` count and long fractions, which the Jenkins schema refuses."""
    element: ElementTree.Element = suite.build_xml_doc()
    del element.attrib["disabled"]
    element.set("time", f"{seconds:.3f}")
    return element


def _cases(record: Record) -> Iterator[TestCase]:
    verdict: str = record.verdict
    if record.message:
        verdict = f"{record.verdict}: {headline(record)}"
    yield _case(record.test, "guard", status_of(record), verdict, full_message(record))
    for gate in record.gates:
        text = gate.message
        if gate.status not in (Status.PASSED, Status.FAILED):  # JUnit calls all the others skipped.
            text = f"{gate.status}: {text}"
        yield _case(record.test, f"gate {gate.name}", gate.status, text)
    if not record.from_pin:  # A pin's trials did not run today.
        yield from (_route(record, trial) for trial in record.trials)
    for route in record.planned:
        yield _case(
            record.test, f"route {route_label(route)}", Status.NOT_CHECKED, "not checked: a dry run builds nothing"
        )


def _route(record: Record, trial: Trial) -> TestCase:
    """Dropping routes is a search's job, so one fails only where the search was left with none."""
    measured = f"loss {figures.number(trial.loss)}, {figures.number(trial.latency_ms)} ms"
    text = f"{trial.status}: {measured}"
    if trial.message:
        text += f"; {trial.message}"
    if trial.status is Verdict.OK:
        outcome = Status.PASSED
        if trial.route == record.route:
            text += "; the engine under test"
    elif record.outcome is Outcome.FAILED and record.route is None:
        outcome = Status.FAILED
    else:
        outcome = Status.WAIVED
    return _case(record.test, f"route {route_label(trial.route)}", outcome, text, trial.log)


def _case(test: str, name: str, status: Status, message: str, details: str = "") -> TestCase:
    """Whatever neither passed nor failed is skipped."""
    case = TestCase(printable(name), printable(test))
    message = printable(message)
    details = printable(details)
    if status == Status.PASSED:
        case.stdout = "\n".join(text for text in (message, details) if text)
    elif status == Status.FAILED:
        case.add_failure_info(message, details)
    else:
        case.add_skipped_info(message, details)
    return case
