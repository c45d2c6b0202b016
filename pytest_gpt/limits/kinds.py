"""The one list of limits, which declarations, pins, searches, guards and reports all loop over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from pytest_gpt.limits.accuracy.limit import AccuracyLimit
from pytest_gpt.limits.bench import Timed
from pytest_gpt.limits.determinism import DeterminismLimit
from pytest_gpt.limits.figures import Figures, Reading
from pytest_gpt.limits.latency import LatencyLimit
from pytest_gpt.limits.limit import Changed, Limit, Scope
from pytest_gpt.limits.resources import ResourceLimit
from pytest_gpt.limits.throughput import ThroughputLimit
from pytest_gpt.limits.versus import VersusLimit

KINDS: list[type[Limit]] = [
    AccuracyLimit,
    DeterminismLimit,
    LatencyLimit,
    ThroughputLimit,
    VersusLimit,
    ResourceLimit,
]
"""In the order in which messages name them."""


def declared(keywords: Mapping[str, object], scope: Scope) -> list[Limit]:
    return [kind.declared(keywords, scope) for kind in KINDS]


def refuse_mistakes(keywords: Mapping[str, object]) -> None:
    """Those that show without a model or a sample."""
    for kind in KINDS:
        if not kind.needs_scope:
            kind.declared(keywords, Scope())


def for_a_guard(limits: Sequence[Limit]) -> list[Limit]:
    """In the order in which a guard checks them."""
    return sorted(limits, key=lambda limit: limit.is_timed)


def for_a_search(limits: Sequence[Limit]) -> list[Limit]:
    """In the order in which a search applies them."""
    return sorted(for_a_guard(limits), key=lambda limit: not limit.is_quick)


def gates(timed: bool) -> list[str]:
    """The names of the gates that time calls, or of those that do not."""
    return [gate for kind in KINDS if kind.is_timed == timed for gate in kind.gates]


def ranked_by(limits: Sequence[Limit]) -> Timed:
    for limit in limits:
        timed = limit.ranks_by()
        if timed:
            return timed
    return Timed()


def changes(pinned: Sequence[Limit], today: Sequence[Limit]) -> dict[str, Changed]:
    """By the word of `trt_stale_on`."""
    found: dict[str, Changed] = {}
    for label in dict.fromkeys(limit.label for limit in today):
        pairs = [(was, now) for was, now in zip(pinned, today, strict=True) if now.label == label]
        change = _change_of(label, pairs)
        if change is None:
            continue
        word = pairs[0][1].stale_on
        if word in found:
            change = Changed(f"{found[word].text}; {change.text}", change.needs_verb)
        found[word] = change
    return found


def _change_of(label: str, pairs: Sequence[tuple[Limit, Limit]]) -> Changed | None:
    """Of the limits that share a label, each as it was pinned and as it is now."""
    hidden = [now.hidden_change(was) for was, now in pairs if now.differs_from(was)]
    if not hidden:
        return None
    if all(hidden):
        return hidden[0]
    before, after = zip(*pairs, strict=True)
    return Changed(f"{label} {in_words(before) or 'none'} -> {in_words(after) or 'none'}")


def in_words(limits: Sequence[Limit]) -> str:
    """Those that are set."""
    return "; ".join(str(limit) for limit in limits if str(limit))


def weakenings(pinned: Sequence[Limit], today: Sequence[Limit]) -> list[str]:
    return [text for was, now in zip(pinned, today, strict=True) for text in now.weakenings(was)]


def readings(figures: Figures) -> Iterator[Reading]:
    for kind in KINDS:
        yield from kind.readings(figures)
    yield from figures.readings
