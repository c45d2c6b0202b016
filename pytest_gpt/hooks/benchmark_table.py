"""A guard's timed calls as rows of pytest-benchmark's table, JSON and saved runs.

The `benchmark` fixture cannot carry them: it is off under xdist, a body may use it itself, and its flags must not
reach a gate. So the rows are made from the records, in the process that prints the table.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import pytest

from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.verdicts import Outcome

if TYPE_CHECKING:
    from pytest_gpt.guard.record import Record

_EXTRA_INFO = (
    "route",
    "loss",
    "threshold",
    "metric",
    "backend",
    "verdict",
    "speedup",
    "ratio",
    "served_ms",
    "versus_ms",
)
_WANT_ROWS = ("json", "save", "autosave", "compare", "histogram")


def add_rows(config: pytest.Config, records: Sequence[Record]) -> None:
    """Where a guard failed, only if a flag asks for them: the table would push the failure off the screen."""
    session = config.pluginmanager.get_plugin("pytest-benchmark")
    given = config.option
    if session is None or session.skip or (given.benchmark_disable and not given.benchmark_enable):
        return
    asked = config.get_verbosity() > 0 or any(getattr(given, f"benchmark_{flag}") for flag in _WANT_ROWS)
    if not asked and any(record.outcome is Outcome.FAILED for record in records):
        return
    from pytest_benchmark.stats import Metadata

    # Each row must have every parameter that the table is grouped by.
    groupings = given.benchmark_group_by.split(",")
    params = {one.removeprefix("param:"): "-" for one in groupings if one.startswith("param:")}
    for record in records:
        clock = record.clock
        for shape, times in record.times_ms.items():
            figures = to_plain({name: getattr(record, name) for name in _EXTRA_INFO})
            source = SimpleNamespace(
                name=f"{record.test.partition('::')[2]} @ {shape}",
                fullname=f"{record.test} @ {shape}",
                group=f"pytest-gpt, {clock} time",
                param=None,
                params=params or None,
                extra_info={**figures, "shape": shape, "clock": clock},
                cprofile_stats=None,
                has_error=False,
            )
            timer = "CUDA events" if clock == "gpu" else "perf_counter"
            row = Metadata(source, 1, {"timer": timer})  # type: ignore[no-untyped-call]
            for ms in times:
                row.update(ms / 1e3)  # type: ignore[no-untyped-call]
            session.benchmarks.append(row)
