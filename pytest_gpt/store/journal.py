"""A sweep's finished routes, one JSON line each, so that a killed sweep can go on."""

from __future__ import annotations

import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.problem import counted
from pytest_gpt.core.race import Ratio
from pytest_gpt.core.routes import BadRoute, Route
from pytest_gpt.core.schema import from_plain, to_plain
from pytest_gpt.core.verdicts import Verdict

FORMAT = 1


@dataclass(frozen=True)
class Measurement:
    """All that a sweep knows of one route."""

    route: Route
    status: Verdict
    message: str = ""
    details: list[list[str]] = field(default_factory=list)
    loss: float | None = None
    share: float | None = None
    """The loss as a share of its limit."""
    ratio: Ratio | None = None
    """The time over that of the sweep's first engine."""
    latency_ms: float | None = None
    engine: list[str] = field(default_factory=list)
    engine_names: list[str] = field(default_factory=list)
    recipe: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    losses: dict[str, float | None] = field(default_factory=dict)
    log: str = ""
    timeout: float | None = None
    """The limit that a `timeout` ran into."""
    elsewhere: bool = False
    """Whether its accuracy was measured on another machine."""
    over_budget: bool = False
    """Whether it misses a declared budget, such as one of size or memory."""
    engine_parts: list[str] = field(default_factory=list)
    typical: float | None = None
    """The mean share of the worst few samples of `data`, which is steadier than the worst one's."""
    projected: float | None = None
    """The worst share to expect among ten times as many samples."""
    missed: float = 0.0
    """The share of `data` that is over a tolerance with `share=`."""

    @property
    def timed(self) -> Ratio:
        """`ratio`, of a row that is known to have one."""
        assert self.ratio is not None
        return self.ratio

    @property
    def identity(self) -> tuple[str, ...]:
        """The same as its engine's `Engine.identity`."""
        return (*self.engine, *self.engine_names, *self.engine_parts)


class Journal:
    """One sweep's rows on disk. `key` stands for all that they depend on, and rows under another key are dropped."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder = folder
        self.engine_dir = folder / "engines"
        self._path = folder / "journal.jsonl"
        self._header = {"format": FORMAT, "key": key}
        self.damage = ""
        self.rows = self._read()
        if not self.rows:
            self.discard()
            self.engine_dir.mkdir(parents=True)
            self._write(self._header)

    def append(self, row: Measurement) -> None:
        self._write(to_plain(row))
        self.rows[row.route] = row

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self) -> dict[Route, Measurement]:
        """Read the rows, and cut off a torn last line, which a kill leaves. Any other bad line is noted as damage."""
        try:
            whole, newline, _torn = self._path.read_bytes().rpartition(b"\n")
            os.truncate(self._path, len(whole + newline))
            self.engine_dir.mkdir(exist_ok=True)
        except OSError:
            return {}
        header, *lines = whole.split(b"\n")
        if header != json.dumps(self._header).encode():
            if whole and not re.fullmatch(rb'\{"format": \d+, "key": "\w+"\}', header):
                self.damage = "the journal of an earlier sweep is damaged, so the sweep started again"
            return {}
        rows = []
        for line in lines:
            with suppress(ValueError, RecursionError, BadRoute):
                rows.append(from_plain(Measurement, json.loads(line)))
        lost = len(lines) - len(rows)
        if lost:
            self.damage = f"the journal of an earlier sweep has {counted(lost, 'damaged line')}; such routes ran again"
        return {row.route: row for row in rows}

    def _write(self, line: object) -> None:
        with self._path.open("ab") as file:
            file.write(json.dumps(line).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
