"""What a run was asked to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core.verdicts import Outcome, Verdict
from pytest_gpt.guard.modes import Mode


@dataclass(frozen=True)
class Import:
    """A tuning cache, and its engine if that is not the one it names."""

    cache: Path
    engine: Path | None


@dataclass(frozen=True)
class Settings:
    mode: Mode
    root: Path
    """Where the paths in messages and pins start."""
    pins: Path | None = None
    """None for a run that knows no pins."""
    store: str | None = None
    """The URL at which engines and references are kept, if not beside the pins."""
    journals: Path | None = None
    accept: tuple[Verdict, ...] = ()
    """What an update may pin all the same."""
    skip_undecided: bool = False
    """Whether a gate that cannot decide skips the test. If not, it fails it."""
    explain: tuple[Outcome, ...] = ()
    """The guards that end so are explained."""
    backend: str = "auto"
    require: tuple[str, ...] = ()
    stale_on: tuple[str, ...] = ()
    timeout: float = 1800
    budget: float | None = None
    max_routes: int = 10_000
    keep_engines: Path | None = None
    tuning_cache: Path | None = None
    scheduler: str | None = None
    pinned_python: str | None = None
    imported: Import | None = None
    is_uncollected: Callable[[str], bool] = lambda test: False
    """Whether this run would have collected a test, and did not."""
