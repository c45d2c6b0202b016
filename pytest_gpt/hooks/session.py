"""The plugin's state for one pytest run. The guard's code loads when the first marked test does."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_gpt.hooks import marker, options
from pytest_gpt.hooks.pin_watch import PinWatch
from pytest_gpt.hooks.reports import Reports

if TYPE_CHECKING:
    from pytest_gpt.guard.runtimes import Runtimes
    from pytest_gpt.hooks.guarded import GuardedTest


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        settings = options.settings(config)
        assert settings.pins is not None
        self._watch = PinWatch(config, settings.pins)
        self._settings = dataclasses.replace(settings, is_uncollected=self._watch.is_uncollected)
        self._runtimes: Runtimes | None = None
        self._running: dict[pytest.Item, GuardedTest] = {}
        config.pluginmanager.register(self._watch, "gpt-pins")
        config.pluginmanager.register(Reports(config, self._watch), "gpt-reports")

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        """The header's last line says what `auto` comes to."""
        if self._config.option.collectonly:
            return []
        guards = [item for item in items if item.get_closest_marker(marker.NAME)]
        notes = {
            self._started().auto_note(given.get("backend"))
            for given in map(marker.keywords, guards)
            if given.get("engine") is None
        }
        return [f"pytest-gpt: {note}" for note in notes if note]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Request the stand-in fixtures of a marker that collection did not see, as on a parameter or a TestCase."""
        if isinstance(item, pytest.Function) and item.get_closest_marker(marker.NAME):
            item.fixturenames = list(
                dict.fromkeys([*item.fixturenames, *marker.fixtures_needed(marker.keywords(item))])
            )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if not self._is_guarded(item):
            return (yield)
        self._started().launch(marker.keywords(item).get("backend"))
        test = self._running[item] = self._guarded(item)
        test.run()
        test.in_body = True
        try:
            return (yield)
        finally:
            test.in_body = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown":
            test = self._running.pop(item, None)
            if test:
                test.report_teardown(report)
        elif item in self._running:
            self._running[item].report(report)
        elif not report.passed and self._is_guarded(item):
            self._guarded(item).report(report)
        return report

    def pytest_unconfigure(self) -> None:
        if self._runtimes:
            self._runtimes.close()

    def _is_guarded(self, item: pytest.Item) -> bool:
        return bool(item.get_closest_marker(marker.NAME) or self._watch.pins_of(item))

    def _guarded(self, item: pytest.Item) -> GuardedTest:
        from pytest_gpt.hooks.guarded import GuardedTest

        runtimes = self._started()
        return GuardedTest(item, self._settings, runtimes, self._watch)

    def _started(self) -> Runtimes:
        from pytest_gpt.guard.runtimes import Runtimes

        if self._runtimes is None:
            self._settings = dataclasses.replace(self._settings, journals=options.journals(self._config))
            self._runtimes = Runtimes(self._settings)
        return self._runtimes
