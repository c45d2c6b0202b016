"""Which samples to time, by how long they take. An input's size does not tell: a long prefill's is small."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from pytest_gpt.data.shapes import ends_and_middle

MOST_SHAPES = 3

_CONFIRMING_CALLS = 3
_MUCH_SLOWER, _JITTER_MS = 1.25, 0.05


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


def shapes_to_time(by_size: Sequence[str], pinned: Collection[str], time_once: Callable[[str], float]) -> list[str]:
    """The fastest, a middling and the slowest shape. Where times are alike, a pin's shapes or the sizes decide.

    A pin's shapes all stay, so that its times can be compared, and a shape that has become the slowest joins them.
    """
    worst, times = slowest(by_size, time_once)
    kept = [shape for shape in by_size if shape in pinned]
    chosen = set(kept if len(kept) >= MOST_SHAPES else [*kept, *ends_and_middle(by_size)])
    best = min(by_size, key=times.__getitem__)
    for shape in {*chosen, best}:
        times[shape] = min(times[shape], *(time_once(shape) for _ in range(_CONFIRMING_CALLS)))
    if _is_slower(times[worst], max(times[shape] for shape in chosen)):
        chosen.add(worst)
    if _is_slower(min(times[shape] for shape in chosen), times[best]) and not kept:
        chosen.add(best)
    chosen = {*ends_and_middle(sorted(chosen, key=times.__getitem__)), *chosen.intersection(kept)}
    return [shape for shape in by_size if shape in chosen]


def _is_slower(ms: float, other_ms: float) -> bool:
    return ms > other_ms * _MUCH_SLOWER + _JITTER_MS
