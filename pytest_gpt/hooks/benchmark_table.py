"""A guard's timed calls as rows of pytest-benchmark's table, JSON and saved runs.

The `benchmark` fixture cannot carry them: it is off under xdist, a body may use it itself, and its flags must not
reach a gate. So the rows are made from the records, in the process that prints the table.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING

import pytest

from pytest_gpt.core.schema import to_plain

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


def add_rows(config: pytest.Config, records: Sequence[Record]) -> None:
    """Only if one of pytest-benchmark's flags asks for them."""
    session = config.pluginmanager.get_plugin("pytest-benchmark")
    given = config.option
    if session is None or session.skip or (given.benchmark_disable and not given.benchmark_enable):
        return
    words = [*config.invocation_params.args, *config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()]
    if not any(str(word).startswith("--benchmark-") for word in words):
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
