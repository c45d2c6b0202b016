"""What one guard declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from pytest_gpt.core.problem import Problem, nearest


@dataclass(frozen=True)
class Declaration:
    """The keywords of the marker or of `tune`, as the user gave them."""

    model: object = None
    data: object = None
    holdout: object = None
    tolerance: object = None
    latency: object = None
    determinism: object = None
    routes: object = None
    engine: object = None
    search: object = None
    groups: object = None
    shapes: object = None
    backend: object = None
    plugins: object = None
    max_engine_mb: object = None
    max_memory_mb: object = None

    @classmethod
    def of(cls, keywords: Mapping[str, object]) -> Declaration:
        known = [field.name for field in fields(cls)]
        for keyword in keywords:
            if keyword not in known:
                raise Problem(f"trt_tune has no keyword {keyword}", nearest(keyword, known))
        declared = cls(**keywords)
        if declared.engine is not None and declared.routes is not None:
            raise Problem(
                "engine= and routes= cannot be combined: an engine that you built has no routes to search",
                "Remove routes= to guard your engine, or engine= to have one tuned.",
            )
        return declared
