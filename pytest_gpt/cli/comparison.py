"""How one set of pins differs from another, in words."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.samples import Contents
from pytest_gpt.report import figures
from pytest_gpt.store import matched, pin_json, upgrade
from pytest_gpt.store.answers import Answers
from pytest_gpt.store.matched import same_subject
from pytest_gpt.store.names import composed
from pytest_gpt.store.pin import Pin

STATUSES = ("broken", "deleted", "weaker", "accepted", "changed", "renamed", "added", "same")
"""Worst first."""

SampleKeys = Callable[[Pin, str], Contents | None]
"""What one set has by a pin's references, or None if that file cannot be had."""


@dataclass(frozen=True)
class Difference:
    status: str
    test: str
    target: str
    kind: str = "engine"
    renamed_from: str | None = None
    weaker: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def between(old: Sequence[Pin | Answers], new: Sequence[Pin | Answers], keys: SampleKeys) -> list[Difference]:
    before = list(old)
    after = list(new)
    found = []
    for belong_together in (_same_test, _only_renamed, _same_subject):
        for one in list(before):
            other = next((pin for pin in after if _kind(pin) == _kind(one) and belong_together(one, pin)), None)
            if other:
                before.remove(one)
                after.remove(other)
                found.append(of_pair(one, other, keys))
    for status, pins in (("deleted", before), ("added", after)):
        found += [Difference(status, pin.test, pin.target, _kind(pin), changes=[_summary(pin)]) for pin in pins]
    return found


def of_pair(old: Pin | Answers, new: Pin | Answers, keys: SampleKeys) -> Difference:
    if isinstance(old, Pin) and isinstance(new, Pin):
        gone, doubts = _samples_gone(old, new, keys)
        before, after = old.matched, new.matched
        if not upgrade.know_functions_alike(old, new):
            before, after = before.unprobed(), after.unprobed()
            # An update has compared the functions, unless the pin was deleted first.
            if pin_json.lineage(old) != pin_json.lineage(new) and before.accuracy.has_function:
                doubts.append("the pin was made anew on other references, so it is unknown if a function was loosened")
        weaker = [*matched.weakenings(before, after, gone), *doubts]
        accepted = list((Counter(new.accepted) - Counter(old.accepted)).elements())
        kind = f"{Verdict.WEAKER}: "
        weaker = weaker or [text.removeprefix(kind) for text in accepted if text.startswith(kind)]
        accepted = [text for text in accepted if not text.startswith(kind)]
        changes = [*(one.text for one in matched.changes(before, after).values()), *_result_changes(old, new)]
    else:
        assert isinstance(old, Answers)
        assert isinstance(new, Answers)
        weaker, accepted, changes = _answer_changes(old, new)
    if old.target != new.target:
        changes.insert(0, f"target {old.target} -> {new.target}")
    if not (weaker or accepted or changes) and dataclasses.replace(old, test=new.test) != new:
        changes.append("only the trials, or the names of the files behind the marker")
    renamed = None
    if composed(old.test) != composed(new.test):
        renamed = old.test
    signs = {"weaker": weaker, "accepted": accepted, "changed": changes, "renamed": renamed}
    status = next((status for status, sign in signs.items() if sign), "same")
    return Difference(status, new.test, new.target, _kind(new), renamed, weaker, accepted, changes)


def _kind(pin: Pin | Answers) -> str:
    return "engine" if isinstance(pin, Pin) else "topk"


def _same_test(old: Pin | Answers, new: Pin | Answers) -> bool:
    return (composed(old.test), old.target) == (composed(new.test), new.target)


def _only_renamed(old: Pin | Answers, new: Pin | Answers) -> bool:
    return dataclasses.replace(old, test=new.test) == new


def _same_subject(old: Pin | Answers, new: Pin | Answers) -> bool:
    return isinstance(old, Pin) and isinstance(new, Pin) and same_subject(old.matched, new.matched)


def _summary(pin: Pin | Answers) -> str:
    if isinstance(pin, Answers):
        return counted(len(pin.cases), "top-k answer")
    return f"route {route_label(pin.route)}; loss {pin.loss:.3g}, under {pin.matched.accuracy}"


def _samples_gone(old: Pin, new: Pin, keys: SampleKeys) -> tuple[dict[str, int], list[str]]:
    """How many samples left each set, and a sentence for each set where that cannot be told."""
    gone = {}
    doubts = []
    for part in ("data", "holdout"):
        was = getattr(old.matched, part)
        now = getattr(new.matched, part)
        if was is None or (now and now.same_as(was)):
            continue
        if now is None:
            gone[part] = was.count
            continue
        before = keys(old, part)
        after = None if before is None else keys(new, part)
        if before is not None and after is not None:
            gone[part] = before.count_missing_from(after)
        else:
            doubts.append(f"the {part} changed, and without both pins' references it is unknown if a sample left")
    return gone, doubts


def _result_changes(old: Pin, new: Pin) -> Iterator[str]:
    if old.route != new.route:
        yield f"route {route_label(old.route)} -> {route_label(new.route)}"
    for name in sorted(old.recipe.keys() & new.recipe.keys()):
        if old.recipe[name] != new.recipe[name]:
            yield f"recipe {name} {old.recipe[name]} -> {new.recipe[name]}"
    if old.engine != new.engine:
        was, now = (f"{p.engine[0].file[:12]} ({sum(b.bytes for b in p.engine):,} bytes)" for p in (old, new))
        yield f"engine {was} -> {now}"
    if old.references != new.references:
        yield f"references {old.references.file[:12]} -> {new.references.file[:12]}"
    if old.loss != new.loss:
        yield f"loss {old.loss:.4g} -> {new.loss:.4g}"
    for shape in sorted(old.latency_ms.keys() | new.latency_ms.keys()):
        if old.latency_ms.get(shape) != new.latency_ms.get(shape):
            was, now = (figures.number(pin.latency_ms.get(shape)) for pin in (old, new))
            yield f"recorded latency at {shape}: {was} -> {now} ms (two runs, not a race)"
    if old.served_ms != new.served_ms:
        was, now = (figures.number(pin.served_ms) for pin in (old, new))
        yield f"served time {was} -> {now} ms (two runs, not a race)"
    if old.versus != new.versus:
        yield f"over today's {figures.versus_speedup(old.versus)} -> {new.versus or '-'}"
    yield from (f"score now: {score}" for score in new.scores if score not in old.scores)
    if old.speedup != new.speedup:
        yield f"speed-up over the default route {figures.speedup(old.speedup)} -> {figures.speedup(new.speedup)}"
    if old.creep.over_best != new.creep.over_best:
        before = f"{old.creep.worst:.2f}x before"
        creep = new.creep if new.creep.over_best else "none"
        yield f"creep: {creep}; {before}"
    if old.drift != new.drift:
        drift = new.drift if new.drift.updates else "none"
        yield f"drift: {drift}"
    if old.in_store != new.in_store:
        direction = "into" if new.in_store else "out of"
        yield f"the engine and references moved {direction} a store"


def _answer_changes(old: Answers, new: Answers) -> tuple[list[str], list[str], list[str]]:
    differing = [case for case in old.cases if new.cases.get(case, old.cases[case]) != old.cases[case]]
    answered = [case for case in differing if old.cases[case].split()[0] == new.cases[case].split()[0]]

    def said(what: str, cases: list[str]) -> list[str]:
        if not cases:
            return []
        return [f"{counted(len(cases), 'top-k case')} {what}: {listing(cases)}"]

    return (
        said("lost the pinned answer", [case for case in old.cases if case not in new.cases]),
        said("with another answer to the same inputs", answered),
        said("with other inputs or options", [case for case in differing if case not in answered])
        + said("added", [case for case in new.cases if case not in old.cases]),
    )
