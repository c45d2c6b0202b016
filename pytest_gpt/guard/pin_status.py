"""How an existing pin stands against today's declaration: whole or damaged, fresh or stale, as strict or weaker."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import modules, references
from pytest_gpt.guard.case import Case
from pytest_gpt.limits.accuracy import fingerprint
from pytest_gpt.store import matched, orphans, upgrade
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.matched import MatchedSet
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import DamagedBlob, PinStore, same_subject
from pytest_gpt.workloads import scoring
from pytest_gpt.workloads.loop.loop import Loop


@dataclass(frozen=True)
class PinStatus:
    """`engine` or `references` is None where `damage` says why."""

    pin: Pin
    engine: Engine | None
    references: Archive | None
    damage: list[Problem]
    changes: dict[str, str]
    stale: list[str]
    """The parts among `changes` that make the pin stale."""
    weakenings: list[str]

    @classmethod
    def of(cls, pin: Pin, case: Case, store: PinStore, stale_on: Collection[str], stack: ExitStack) -> PinStatus:
        damage: list[Problem] = []
        engine = pinned = None
        try:
            engine = store.engine(pin)
        except DamagedBlob as problem:
            damage.append(problem)
        try:
            pinned = stack.enter_context(Archive(store.references(pin)))
        except DamagedBlob as problem:
            damage.append(problem)

        workload, stale_on = case.workload, set(stale_on)
        other = references.other_outputs(pinned, workload) if pinned else None
        before, today = pin.matched, _comparable(pin, case, None if other else pinned)
        changes = matched.changes(before, today)
        if not other and (before.parts != today.parts or bool(before.run) != bool(today.run)):
            other = changes.get("model", "it has other parts")
        if not other and isinstance(workload, Loop):
            workload.hold_to(pin)
            other = None if workload.pinned else f"{workload.driver.name} calls it with other arguments"
        if other:
            # The pinned engine cannot be called or judged as today's would be, whatever trt_stale_on says.
            changes["model"] = f"model ({other})"
            stale_on.add("model")
        elif (
            pinned and "model" not in changes and (how := modules.moved(workload, pin, pinned, "tolerance" in changes))
        ):
            changes["model"] = f"model ({how})"
        gone = references.gone_from(pinned, workload) if pinned else {}
        stale = [part for part in changes if part in stale_on]
        return cls(pin, engine, pinned, damage, changes, stale, matched.weakenings(before, today, gone))

    @property
    def staleness(self) -> str:
        texts = [self.changes[part] for part in self.stale]
        return "; ".join(f"{text} changed" if text.endswith(")") else text for text in texts)

    def summary(self) -> str:
        """Everything that changed, and the main things that did not."""
        same = [part for part in ("model", "data", "runtime") if part not in self.changes]
        return "; ".join([*self.changes.values(), *([f"same {', '.join(same)}"] if same else [])])

    def warnings(self) -> list[str]:
        return [f"changed since the pin: {text}" for part, text in self.changes.items() if part not in self.stale]

    def weaker(self) -> Problem | None:
        if not self.weakenings:
            return None
        return Problem(
            f"the guard is {'stale, and ' if self.stale else ''}weaker than its pin: {'; '.join(self.weakenings)}",
            Step("Undo that, or accept it:", Action.ACCEPT, Verdict.WEAKER),
            verdict=Verdict.WEAKER,
        )


def _comparable(pin: Pin, case: Case, pinned: Archive | None) -> MatchedSet:
    """Today's matched set, with its functions known in the same way as the pin's."""
    rules = case.workload.rules
    by_source = upgrade.rules_by_source(pin, rules)
    if by_source is not None:
        return replace(case.matched, tolerance=by_source)
    samples = references.probed(case.workload, pinned, pin.matched.probed) if pinned else {}
    tolerance = [fingerprint.spec(rule, list(samples.values())) for rule in rules]
    return replace(case.matched, tolerance=tolerance, scores=scoring.probed_specs(case.workload, pinned))


def pin_of_renamed(test: str, today: MatchedSet, store: PinStore, is_uncollected: Callable[[str], bool]) -> Pin | None:
    """Of the pins whose test is gone, the one that is most like this test: by parameters, name and declaration."""
    gone = [
        pin
        for pin in store.lookalikes(test, today)
        if orphans.why_gone(pin.test, store.root) or (is_uncollected(pin.test) and same_subject(pin.matched, today))
    ]

    def distance(pin: Pin) -> tuple[int, ...]:
        other_names = map(operator.ne, _parameters_and_function(pin.test), _parameters_and_function(test))
        return *other_names, len(matched.changes(pin.matched.unprobed(), today))

    return min(gone, key=distance, default=None)


def _parameters_and_function(test: str) -> tuple[str, str]:
    names, _, parameters = test.partition("::")[2].partition("[")
    return parameters, names.rpartition("::")[2]
