"""Which samples to time, by how long they take. An input's size does not tell: a long prefill's is small."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from pytest_gpt.data.shapes import ends_and_middle

MOST_SHAPES = 3

_CONFIRMING_CALLS = 3
_MUCH_SLOWER = 1.25


def slowest(keys: Sequence[str], time_once: Callable[[str], float]) -> tuple[str, dict[str, float]]:
    """The slowest key, and each one's least time. Noise only adds time, so only the leader needs more calls."""
    times = {key: time_once(key) for key in keys}
    confirmed: set[str] = set()
    for key in sorted(keys, key=times.__getitem__, reverse=True):
        if confirmed and times[key] <= max(times[known] for known in confirmed):
            break
        times[key] = min(times[key], *(time_once(key) for _ in range(_CONFIRMING_CALLS)))
        confirmed = {max([*confirmed, key], key=times.__getitem__)}
    return confirmed.pop(), times


def shapes_to_time(shapes: Sequence[str], pinned: Collection[str], time_once: Callable[[str], float]) -> list[str]:
    """The fastest, the middle and the slowest. A pin's shapes stay, so that its times can be compared."""
    worst, times = slowest(shapes, time_once)
    ordered = sorted(shapes, key=lambda shape: (shape == worst, times[shape]))
    kept = [shape for shape in ordered if shape in pinned]
    if len(kept) < MOST_SHAPES:
        chosen = {*kept, *ends_and_middle(ordered)}
    else:
        chosen = set(ends_and_middle(kept))
        kept_ms = max(min(times[shape], time_once(shape)) for shape in chosen)
        chosen |= {worst} if times[worst] > kept_ms * _MUCH_SLOWER else set()
    return [shape for shape in shapes if shape in chosen]
