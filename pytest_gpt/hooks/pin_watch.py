"""Pins that nothing checks: those of tests that have lost their marker, and those of tests that are gone."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Generator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpt.backends.machine import has_device_of
from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.guard.record import Orphan
from pytest_gpt.hooks.naming import pin_id
from pytest_gpt.store import answers, orphans
from pytest_gpt.store.names import composed, stem

if TYPE_CHECKING:
    from pytest_gpt.store.pin import Pin


def why_skipped(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return "it is an xfail"


def forbidden_skip(test: str, why: str) -> str:
    return (
        f"skipped: {test} has a pin for this machine, so --trt-strict lets nothing excuse it: {why}\n\n"
        "Let it run and pass. If this job is not meant to check it, deselect it."
    )


def _ids(item: pytest.Item) -> list[str]:
    """A top-k test's answers are pinned under its id less the case."""
    found = [pin_id(item)]
    if item.get_closest_marker("trt_topk"):
        from pytest_gpt.hooks.topk import answers_id

        found.append(answers_id(item))
    return [composed(name) for name in found]


class PinWatch:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._tests: set[str] = set()
        self._holders: dict[str, bool] = {}
        """Files and classes, and whether their tests were listed: they were opened, and neither skipped nor broken."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """This comes before a node id, -k or -m leaves anything out."""
        outcome = yield
        if not outcome.excinfo and outcome.get_result().passed and isinstance(collector, pytest.File | pytest.Class):
            self._holders[composed(pin_id(collector))] = True
            for node in outcome.get_result().result:
                if isinstance(node, pytest.Item):
                    self._tests.update(_ids(node))
                elif isinstance(node, pytest.Class):
                    self._holders.setdefault(composed(pin_id(node)), False)
        if not outcome.excinfo and outcome.get_result().skipped and self._config.option.trt_strict:
            self._forbid_skip(collector, outcome.get_result())

    def _forbid_skip(self, collector: pytest.Collector, report: pytest.CollectReport) -> None:
        """Make a failure of a file or a folder that skips itself, if it has a pin for this machine."""
        holder = composed(pin_id(collector))
        for path in itertools.chain(*self._pins_by_stem.values()):
            with suppress(Problem):  # `verify` reports a pin that cannot be read.
                stored = self._load(path)
                is_inside = holder == "." or composed(stored.test).startswith((f"{holder}::", f"{holder}/"))
                if is_inside and has_device_of(stored.target):
                    report.outcome = "failed"
                    report.longrepr = forbidden_skip(stored.test, why_skipped(report))
                    return

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._tests.update(_ids(item))  # A plugin may have renamed them.
        if hasattr(self._config, "workeroutput"):  # xdist's controller collects nothing itself.
            pinned = [test for test in self._tests if stem(test) in self._pins_by_stem]
            self._config.workeroutput["trt_collected"] = pinned, self._holders

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        tests, holders = getattr(node, "workeroutput", {}).get("trt_collected", ((), {}))
        self._tests.update(tests)
        self._holders.update(holders)

    def pins_of(self, item: pytest.Item) -> list[str]:
        if not self._pins_by_stem:
            return []
        paths = self._pins_by_stem.get(stem(pin_id(item)), [])
        return [files.shown(path, self._config.rootpath) for path in paths]

    def has_pin_for_this_machine(self, item: pytest.Item, target: str | None) -> bool:
        """`target` is the one that its guard ran on, if it came so far."""
        pinned = [path.name.split(".")[1] for path in self._pins_by_stem.get(stem(pin_id(item)), [])]
        return target in pinned or any(map(has_device_of, pinned))

    def is_uncollected(self, test: str) -> bool:
        """Whether this run has seen that the test is not where it was."""
        if composed(test) in self._tests or getattr(self._config.option, "lf", False):
            return False
        around = list(itertools.accumulate(composed(test).split("::"), "{}::{}".format))
        innermost = next((holder for holder in reversed(around) if holder in self._holders), None)
        if innermost:
            return self._holders[innermost]
        file = self._config.rootpath / test.partition("::")[0]
        return not file.exists()

    def _is_asked_for(self, test: str) -> bool:
        file, _, name = test.partition("::")
        path = self._config.rootpath / file
        start = self._config.invocation_params.dir
        return not self._config.option.pyargs and any(
            path.is_relative_to(os.path.abspath(start / place))
            and (inside in ("", name) or name.startswith((f"{inside}::", f"{inside}[")))
            for place, _, inside in (argument.partition("::") for argument in self._config.args)
        )

    def orphans(self, targets: Collection[str]) -> list[Orphan]:
        """`targets` are those that this run's guards were on."""
        found = []
        root = self._config.rootpath
        for name in self._pins_by_stem.keys() - set(map(stem, self._tests)):
            for path in self._pins_by_stem[name]:
                with suppress(Problem):  # An update has moved it, or `verify` will report it.
                    stored = self._load(path)
                    if self._is_asked_for(stored.test) and self.is_uncollected(stored.test):
                        why = orphans.why_gone(stored.test, root)
                        # A case for another machine's GPU may well be collected only there.
                        is_ours = stored.target in targets or has_device_of(stored.target)
                        if why or is_ours:
                            found.append(
                                Orphan(stored.test, files.shown(path, root), why or f"{stored.test} is not collected")
                            )
        return sorted(found, key=lambda orphan: orphan.pin)

    def _load(self, path: Path) -> Pin | answers.Answers:
        if path.parent == self._folder:
            from pytest_gpt.store import pin_json  # It imports NumPy, which a run without guards does without.

            return pin_json.load(path, path.name)
        return answers.load(path, path.name)

    @cached_property
    def _pins_by_stem(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in [*sorted(self._folder.glob("[!.]*.json")), *answers.paths(self._folder)]:
            found.setdefault(path.name.partition(".")[0], []).append(path)
        return found
