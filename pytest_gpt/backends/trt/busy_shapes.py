"""The shapes that get an optimisation profile of their own. Kernels for one shape beat those for a whole range."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from pytest_gpt.backends.trt.knobs import BUSY_SHAPES
from pytest_gpt.core.arrays import Array, Span
from pytest_gpt.core.job import Job
from pytest_gpt.store.arrays import Archive

_Shapes = tuple[tuple[int, ...], ...]
"""Those of one call, for each input with a free axis."""


def spans_of(job: Job, general: Mapping[str, Span]) -> list[dict[str, Span]]:
    """A profile of one shape for each busy one. Only the samples' shapes qualify, so that each profile is checked."""
    wanted = int(job.route.get(BUSY_SHAPES, "0"))
    if not wanted or all(span.min == span.max for span in general.values()):
        return []
    with Archive(job.samples[0]) as samples:
        calls = Counter(_shapes_in(samples[key], general) for key in samples.entries)
    usual = tuple(tuple(span.opt) for span in general.values())

    def work(shapes: _Shapes) -> int:
        return calls[shapes] * sum(map(math.prod, shapes))

    ranked = sorted(calls, key=lambda shapes: (shapes == usual, work(shapes), shapes), reverse=True)
    if len(ranked) > 1:
        ranked.pop()  # The general profile must be checked too.
    else:
        job.notes.append(f"{BUSY_SHAPES}: no sample runs the profile for other shapes; add one of another shape")
    return [
        {name: Span(list(shape), list(shape), list(shape)) for name, shape in zip(general, shapes, strict=True)}
        for shapes in ranked[:wanted]
    ]


def _shapes_in(sample: Mapping[str, Array], names: Iterable[str]) -> _Shapes:
    return tuple(sample[name].shape for name in names)
