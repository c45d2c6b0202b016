"""What a run was asked to do, and what one test declares."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path

from pytest_gpt.core.problem import Problem, nearest


@dataclass(frozen=True)
class Import:
    """A tuning cache, and its engine if that is not the one it names."""

    cache: Path
    engine: Path | None


@dataclass(frozen=True)
class Settings:
    root: Path
    pins: Path
    store: str | None
    """The URL at which engines and references are kept, if not beside the pins."""
    journals: Path | None
    replay: bool
    tune: bool
    update: bool
    accept: bool
    strict: bool
    dry_run: bool
    backend: str
    require: tuple[str, ...]
    stale_on: tuple[str, ...]
    timeout: float
    budget: float | None
    max_routes: int
    keep_engines: Path | None
    tuning_cache: Path | None
    scheduler: str | None
    pinned_python: str | None
    imported: Import | None

    @property
    def mode(self) -> str:
        chosen = {"dry run": self.dry_run, "update": self.update, "tune": self.tune, "replay": self.replay}
        return next((name for name, on in chosen.items() if on), "check")

    @property
    def accept_flags(self) -> str:
        """The flags that repeat this run and pin its result, whatever needs accepting."""
        return f"--trt-update{' --trt-replay' * self.replay}{' --trt-tune' * self.tune} --trt-accept"


@dataclass(frozen=True)
class Declaration:
    """The marker's keywords, as the user gave them."""

    model: object = None
    data: object = None
    holdout: object = None
    tolerance: object = None
    latency: object = None
    routes: object = None
    search: object = None
    groups: object = None
    shapes: object = None
    backend: object = None
    plugins: object = None
    max_engine_mb: object = None
    max_memory_mb: object = None

    @classmethod
    def of(cls, keywords: dict[str, object]) -> Declaration:
        known = [field.name for field in fields(cls)]
        for keyword in keywords:
            if keyword not in known:
                raise Problem(f"trt_tune has no keyword {keyword}", nearest(keyword, known))
        return cls(**keywords)
