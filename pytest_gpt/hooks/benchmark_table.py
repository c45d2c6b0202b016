"""A guard's timed calls as rows of pytest-benchmark's table, JSON and saved runs.

The `benchmark` fixture cannot carry them: it is off under xdist, a body may use it itself, and its flags must not
reach a gate. So the rows are made from the records, in the process that prints the table.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING

import pytest

from pytest_gpt.core.schema import to_plain

if TYPE_CHECKING:
    from pytest_gpt.core.record import Record

_EXTRA_INFO = ("route", "loss", "threshold", "metric", "backend", "verdict", "speedup", "ratio")


def add_rows(config: pytest.Config, records: Iterable[Record]) -> None:
    session = config.pluginmanager.get_plugin("pytest-benchmark")
    given = config.option
    if session is None or session.skip or (given.benchmark_disable and not given.benchmark_enable):
        return
    from pytest_benchmark.stats import Metadata

    for record in records:
        clock = record.clock
        for shape, times in record.times_ms.items():
            figures = to_plain({name: getattr(record, name) for name in _EXTRA_INFO})
            source = SimpleNamespace(
                name=f"{record.test.partition('::')[2]} @ {shape}",
                fullname=f"{record.test} @ {shape}",
                group=f"pytest-gpt, {clock} time",
                param=None,
                params=None,
                extra_info={**figures, "shape": shape, "clock": clock},
                cprofile_stats=None,
                has_error=False,
            )
            row = Metadata(source, 1, {"timer": "CUDA events" if clock == "gpu" else "perf_counter"})  # type: ignore[no-untyped-call]
            for ms in times:
                row.update(ms / 1e3)  # type: ignore[no-untyped-call]
            session.benchmarks.append(row)
