"""The tuning cache of `trtexec` and of Torch-TensorRT: JSON Lines, a header and then one row for each route."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.verdicts import Verdict

FORMAT = 1
"""The version of what we export, in the extra field `pytest_gpt_format`. NVIDIA's format itself has no number."""

MOST_BYTES = 256_000_000

_ALGORITHMS = {"l0": "L0", "l1": "L1", "l2": "L2", "lInf": "LInf", "cos": "Cosine"}


@dataclass(frozen=True)
class CacheRow:
    route: str
    crashed: bool
    message: str
    losses: dict[str, float | None]
    ms: float | None

    @property
    def status(self) -> Verdict:
        if self.crashed:
            return Verdict.CRASHED
        # No field says that a row is inaccurate. trtexec gives such a row a message, and Torch-TensorRT no time.
        if self.message or self.ms is None:
            return Verdict.INACCURATE
        return Verdict.OK


@dataclass(frozen=True)
class TuningCache:
    tuner_version: str
    metric: str
    threshold: float | None
    """None if accuracy was not checked."""
    search: str
    expression: str
    engine: str | None
    """Where trtexec saved the winner."""
    partition: str | None
    """Set in Torch-TensorRT's caches, each of which covers one subgraph."""
    argv: list[str]
    """trtexec's command line. Empty in a cache that we wrote."""
    rows: list[CacheRow]

    @property
    def winner(self) -> CacheRow | None:
        """The fastest row that passed, and of equals the earlier. The file itself does not name it."""
        passed = [row for row in self.rows if row.status is Verdict.OK]
        return min(passed, key=lambda row: row.ms or 0, default=None)


def read(path: Path, name: str) -> TuningCache:
    files.require_file(path, name, "tuning cache")
    if path.stat().st_size > MOST_BYTES:
        raise Problem(
            f"{name} is over the limit of {MOST_BYTES // 1_000_000} MB for a tuning cache",
            "Give the file from --tuningCacheFile, not the engine or the timing cache.",
        )
    return parse(files.text_of(path), name)


def parse(text: str, name: str) -> TuningCache:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    entries = []
    for number, line in lines:
        try:
            entries.append((number, json.loads(line)))
        except (ValueError, RecursionError):
            if not entries or number != lines[-1][0]:  # A killed run may leave a cut last line.
                raise _invalid(name, number, "is not JSON") from None
    header = entries[0][1] if entries else None
    if not isinstance(header, dict) or "tuning_expr" not in header:
        raise _invalid(name, 1, 'is no header with a "tuning_expr"')
    parameters = _table(header, "accuracy_parameter")
    engine = _table(header, "files").get("save_engine")
    argv = header.get("argv")
    if "pytest_gpt_format" in header or not isinstance(argv, list):
        argv = []
    return TuningCache(
        tuner_version=str(header.get("tuner_version") or "unknown"),
        metric=str(header.get("accuracy_algorithm") or "none"),
        threshold=_number(parameters.get("epsilon")) or None,
        search=str(header.get("searching_algorithm") or "unknown"),
        expression=str(header["tuning_expr"]),
        engine=str(engine) if engine else None,
        partition=str(header["partition_key"]) if "partition_key" in header else None,
        argv=list(map(str, argv)),
        rows=[_row(entry, name, number) for number, entry in entries[1:]],
    )


def write(
    path: Path,
    rows: Sequence[CacheRow],
    *,
    metric: str,
    parameters: Mapping[str, float],
    search: str,
    expression: str,
    default_route: str,
    argv: Sequence[str],
) -> None:
    header = {
        "tuner_version": "unknown",
        "accuracy_algorithm": _ALGORITHMS.get(metric, metric),
        "accuracy_parameter": dict(parameters),
        "searching_algorithm": search,
        "command_line": " ".join(argv),
        "default_build_route": default_route,
        "tuning_expr": expression,
        "files": None,
        "argv": list(argv),
        "pytest_gpt_format": FORMAT,
    }
    lines: list[object] = [header]
    for index, row in enumerate(rows):
        lines.append(
            {
                "iter": index,
                "build_route": row.route,
                "crash": row.crashed,
                "error_message": row.message,
                "accuracy_loss": None if row.crashed else row.losses,
                "gpu_time": None if row.crashed else row.ms,
            }
        )
    with files.atomic(path) as file:
        file.writelines(json.dumps(to_plain(line)).encode() + b"\n" for line in lines)


def _row(entry: Any, name: str, number: int) -> CacheRow:
    if not isinstance(entry, dict) or not isinstance(entry.get("build_route"), str):
        raise _invalid(name, number, 'has no "build_route"')
    ms = _number(entry.get("gpu_time"))
    if ms is not None and ms <= 0:
        ms = None
    return CacheRow(
        route=" ".join(entry["build_route"].split()),
        crashed=bool(entry.get("crash")),
        message=str(entry.get("error_message") or ""),
        losses={output: _number(loss) for output, loss in _table(entry, "accuracy_loss").items()},
        ms=ms,
    )


def _table(entry: dict[str, Any], key: str) -> dict[str, Any]:
    """The JSON object under a key. Empty if anything else is there, such as null."""
    value = entry.get(key)
    return value if isinstance(value, dict) else {}


def _number(value: object) -> float | None:
    """The value as a float. None for NaN, an infinity, or anything that is no number."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e300 < value < 1e300:
        return None
    return float(value)


def _invalid(name: str, number: int, fault: str) -> Problem:
    return Problem(
        f"{name} is not a tuning cache: line {number} {fault}",
        "Give the file that trtexec wrote for --tuningCacheFile; by default that is best_config.json.",
    )
