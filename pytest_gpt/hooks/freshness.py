"""For `pytest-gpt export`: have pytest set up a pin's test, and compare its guard with the pin.

That imports the user's code and may start a runtime, so it has a process of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.hooks import marker, options, receipts
from pytest_gpt.hooks.naming import pin_id
from pytest_gpt.report.spelling import UPKEEP
from pytest_gpt.store import pin_json
from pytest_gpt.store.names import composed
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.remote import without_secrets

_TURNED_OFF = {
    **dict.fromkeys(("xmlpath", "trt_json", "trt_junit", "trt_html", "trt_accept_only", "numprocesses")),
    **dict.fromkeys(("trt_update", "trt_accept", "trt_strict", "benchmark_only"), False),
    "dist": "no",
}
"""What a project's `addopts` may ask for, and would overwrite a report or keep the test from this process."""


def objection(pin: Pin, root: Path, pytest_options: Sequence[str]) -> str | None:
    """Why the pin must not ship: it is stale, or nothing here can show that it is not."""
    file = root / pin.test.partition("::")[0]
    if not file.is_file():
        return f"has no test: {file.name} is gone"
    with tempfile.TemporaryDirectory(prefix="pytest-gpt-") as name:
        question = Path(name, "pin.json")
        answer = Path(name, "answer.json")
        question.write_bytes(pin_json.encode(pin))
        command = [sys.executable, "-m", __name__, str(question), str(answer), *pytest_options, str(file)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("GITHUB_STEP_SUMMARY", None)  # This is no run for the job's summary.
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if not answer.exists():
            said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            return _unknown(f"pytest ended with {done.returncode}: {without_secrets(said)}")
        found: str | None = json.loads(answer.read_text())
        return found


def _unknown(why: str) -> str:
    return f"cannot be compared with its guard here: {why}"


class _Comparer:
    """A plugin that runs one test as far as its fixtures, and writes the first thing that it learns."""

    def __init__(self, pin: Pin, answer: Path) -> None:
        self._pin = pin
        self._answer = answer
        self._items: list[pytest.Item] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        vars(config.option).update(_TURNED_OFF)
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """This comes before -k and -m deselect anything."""
        if composed(pin_id(item)) == composed(self._pin.test):
            self._items.append(item)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = self._items
        if not items:
            self._say("has no test: pytest does not collect it")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_obstacle(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_obstacle(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._say(self._compare(item))
        pytest.skip("the guard is only read")
        yield

    def _compare(self, item: pytest.Item) -> str | None:
        from pytest_gpt.guard.freshness import why_stale

        if not item.get_closest_marker(marker.NAME):
            return "has no guard: its test has lost the marker"
        keywords = marker.with_fixtures(item)
        settings = options.settings(item.config)
        try:
            stale = why_stale(self._pin, keywords, item.path.parent, settings, receipts.read(item))
        except Problem as problem:
            return _unknown(UPKEEP.text(problem.headline))
        if stale:
            return f"is stale: {stale}"
        return None

    def _note_obstacle(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if not report.passed:
            if isinstance(report.longrepr, tuple):  # A skip: the file, the line and the reason.
                said = report.longrepr[2]
            else:
                said = report.longreprtext
            lines = said.splitlines() or [report.outcome]
            errors = [line[1:].strip() for line in lines if line.startswith("E ")]
            self._say(_unknown((errors or lines)[-1]))

    def _say(self, found: str | None) -> None:
        if not self._answer.exists():
            self._answer.write_text(json.dumps(found))


if __name__ == "__main__":
    pin_file, answer_file, *arguments = sys.argv[1:]
    comparer = _Comparer(pin_json.load(Path(pin_file), "the pin"), Path(answer_file))
    sys.exit(pytest.main([*arguments, "--assert=plain"], plugins=[comparer]))
