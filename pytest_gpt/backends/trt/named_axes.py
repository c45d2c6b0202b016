"""Axes that have one name have one size, so TensorRT builds nothing unless their ranges fit each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_gpt.core.arrays import Span
from pytest_gpt.store.arrays import Archive


def fitted(
    spans: Mapping[str, Span], axis_names: Mapping[str, Sequence[str | None]], archives: Sequence[Path]
) -> dict[str, Span]:
    """The spans, with one range for each name. So `shapes=` for `input_ids` holds for `attention_mask` too."""
    places: dict[str, list[tuple[str, int]]] = {}
    for name, names in axis_names.items():
        for axis, axis_name in enumerate(names):
            if axis_name:
                places.setdefault(axis_name, []).append((name, axis))
    with Archive(archives[0]) as samples:
        first = samples[next(iter(samples.entries))]

    def likely_declared(place: tuple[str, int]) -> tuple[int, bool]:
        """An undeclared span is just wide enough for the samples, and its usual shape is the first sample's."""
        name, axis = place
        span = spans[name]
        return span.max[axis] - span.min[axis], span.opt[axis] != first[name].shape[axis]

    result = {name: Span(list(span.min), list(span.opt), list(span.max)) for name, span in spans.items()}
    for shared in places.values():
        leader, leading_axis = max(shared, key=likely_declared)
        for name, axis in shared:
            result[name].min[axis] = spans[leader].min[leading_axis]
            result[name].opt[axis] = spans[leader].opt[leading_axis]
            result[name].max[axis] = spans[leader].max[leading_axis]
    return result
