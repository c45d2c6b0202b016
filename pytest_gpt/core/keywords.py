"""The keywords that declare a guard. The marker, its help and `tune` all take them from here."""

from __future__ import annotations

from typing import TypedDict


class Keywords(TypedDict, total=False):
    model: object
    parts: object
    run: object
    data: object
    holdout: object
    tolerance: object
    latency: object
    throughput: object
    versus: object
    determinism: str | None
    routes: object
    engine: object
    search: str | None
    groups: object
    shapes: object
    backend: object
    plugins: object
    assets: object
    max_engine_mb: float | None
    max_memory_mb: float | None
    max_load_ms: float | None


NAMES = tuple(Keywords.__annotations__)
