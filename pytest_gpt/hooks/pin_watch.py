"""Pins that nothing checks: those of tests that have lost their marker, and those of tests that are gone."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_gpt.core.matched import cpu_architecture
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.record import Orphan
from pytest_gpt.hooks.naming import pin_id
from pytest_gpt.store import files, orphans, pin
from pytest_gpt.store.names import composed, stem


class PinWatch:
    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self._config = config
        self._folder = folder
        self._tests: set[str] = set()
        self._files: set[str] = set()
        """Those that were collected, neither skipped nor broken."""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """This comes before -k and -m deselect anything."""
        self._tests.add(composed(pin_id(item)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            self._files.add(composed(report.nodeid))

    def pytest_collection_finish(self) -> None:
        if hasattr(self._config, "workeroutput"):  # xdist's controller collects nothing itself.
            pinned = [test for test in self._tests if stem(test) in self._pins_by_stem]
            self._config.workeroutput["trt_collected"] = pinned, list(self._files)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        tests, collected_files = getattr(node, "workeroutput", {}).get("trt_collected", ((), ()))
        self._tests.update(tests)
        self._files.update(collected_files)

    def pins_of(self, item: pytest.Item) -> list[str]:
        paths = self._pins_by_stem.get(stem(pin_id(item)), []) if self._pins_by_stem else []
        return [files.shown(path, self._config.rootpath) for path in paths]

    def is_uncollected(self, test: str) -> bool:
        """Whether this run would have collected the test, if it existed."""
        given, root, file = self._config.option, self._config.rootpath, test.partition("::")[0]
        if composed(test) in self._tests or getattr(given, "lf", False) or given.pyargs:
            return False
        path, start = root / file, self._config.invocation_params.dir
        asked = any(path.is_relative_to(os.path.abspath(start / argument)) for argument in self._config.args)
        return asked and (composed(file) in self._files or not path.exists())

    def orphans(self, targets: Collection[str]) -> list[Orphan]:
        """`targets` are those that this run's guards were on."""
        found, root = [], self._config.rootpath
        for name in self._pins_by_stem.keys() - set(map(stem, self._tests)):
            for path in self._pins_by_stem[name]:
                with suppress(Problem):  # An update has moved it, or `verify` will report it.
                    stored = pin.load(path, path.name)
                    if self.is_uncollected(stored.test):
                        why = orphans.why_gone(stored.test, root)
                        # A case for another machine's GPU may well be collected only there.
                        is_ours = stored.target in targets or stored.target.endswith(cpu_architecture())
                        if why or is_ours:
                            found.append(
                                Orphan(stored.test, files.shown(path, root), why or f"{stored.test} is not collected")
                            )
        return sorted(found, key=lambda orphan: orphan.pin)

    @cached_property
    def _pins_by_stem(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in sorted(self._folder.glob("[!.]*.json")):
            found.setdefault(path.name.partition(".")[0], []).append(path)
        return found
