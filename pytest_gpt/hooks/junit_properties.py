"""Each guard's figures in pytest's own --junitxml, where the chosen `junit_family` allows properties.

The schema of xunit2, the default, has them on the suite alone. The older families have them on the test case.
"""

from __future__ import annotations

import pytest

from pytest_gpt.core.schema import from_plain
from pytest_gpt.core.text import printable
from pytest_gpt.guard.record import Record
from pytest_gpt.report import junit


class JunitProperties:
    """It works on reports in the process that writes the file, so xdist makes no difference."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._on_suite = config.getini("junit_family") == "xunit2"
        self._records: dict[str, Record] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "trt_record"):
            self._records[report.nodeid] = from_plain(Record, report.trt_record)
            if isinstance(report.longrepr, tuple):  # pytest would spell out the colour codes in a skip's reason.
                report.longrepr = (*report.longrepr[:2], printable(report.longrepr[2]))
        if not self._on_suite and report.nodeid in self._records:
            report.user_properties += junit.properties(self._records[report.nodeid]).items()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if not self._on_suite:
            return
        # The fixture record_testsuite_property calls this method, but does nothing in an xdist worker.
        plugins = self._config.pluginmanager.get_plugins()
        for writer in (plugin for plugin in plugins if hasattr(type(plugin), "add_global_property")):
            for record in sorted(self._records.values(), key=lambda record: record.test):
                for name, value in junit.properties(record).items():
                    writer.add_global_property(f"{printable(record.test)}::{name}", value)
