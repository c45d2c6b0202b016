"""How an existing pin stands against today's declaration: whole or damaged, fresh or stale, as strict or weaker."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.case import Case
from pytest_gpt.limits.limit import Changed
from pytest_gpt.store import matched, orphans
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.matched import MatchedSet, same_subject
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import DamagedBlob, PinStore
from pytest_gpt.workloads import known_functions
from pytest_gpt.workloads.references import has_other_calls, other_outputs, samples_gone


@dataclass(frozen=True)
class PinStatus:
    """`engine` or `references` is None, or `assets` is empty, where `damage` says why."""

    pin: Pin
    engine: Engine | None
    references: Archive | None
    assets: dict[str, Path]
    damage: list[Problem]
    changes: dict[str, Changed]
    """By the word of `trt_stale_on`."""
    stale: list[str]
    """The words among `changes` that make the pin stale."""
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
        assets = {}
        try:
            assets = store.assets(pin)
        except DamagedBlob as problem:
            damage.append(problem)

        workload, before = case.workload, pin.matched
        misfit = other_outputs(pinned, workload) if pinned else None
        if pinned and not misfit:
            workload.find_rows([pinned])
        today = case.matched.with_limit(known_functions.as_known_by(pin, workload, None if misfit else pinned))
        changes = matched.changes(before, today)
        misfit = misfit or _other_structure(before, today, changes) or workload.hold_to(pin)
        if misfit:
            # The pinned engine cannot be called or judged as today's would be, whatever trt_stale_on says.
            changes["model"] = Changed(f"model ({misfit})", needs_verb=True)
            stale_on = {*stale_on, "model"}
        elif pinned and "model" not in changes:
            unseen = workload.changed_since(pin, pinned, rules_changed="tolerance" in changes)
            if unseen:
                changes["model"] = Changed(f"model ({unseen})", needs_verb=True)
        stale = [word for word in changes if word in stale_on]
        gone = samples_gone(pinned, workload) if pinned else {}
        weakenings = matched.weakenings(before, today, gone)
        if pinned and before.data.rows and not (weakenings or misfit):
            weakenings = _uncompared(before, today, "model" in changes and has_other_calls(pinned, workload))
        return cls(pin, engine, pinned, assets, damage, changes, stale, weakenings)

    @property
    def change_texts(self) -> list[str]:
        return [change.text for change in self.changes.values()]

    @property
    def staleness(self) -> str:
        """Why it is stale, as a sentence."""
        changes = [self.changes[word] for word in self.stale]
        return "; ".join(f"{one.text} changed" if one.needs_verb else one.text for one in changes)

    def summary(self) -> str:
        """Everything that changed, and the main things that did not."""
        texts = self.change_texts
        same = [word for word in ("model", "data", "runtime") if word not in self.changes]
        if same:
            texts.append(f"same {', '.join(same)}")
        return "; ".join(texts)

    def warnings(self) -> list[str]:
        """For the changes that do not make it stale."""
        return [f"changed since the pin: {one.text}" for word, one in self.changes.items() if word not in self.stale]

    def weaker(self) -> Problem | None:
        if not self.weakenings:
            return None
        what = "stale, and weaker" if self.stale else "weaker"
        return Problem(
            f"the guard is {what} than its pin: {'; '.join(self.weakenings)}",
            Step("Undo that, or accept it:", Action.ACCEPT, Verdict.WEAKER),
            verdict=Verdict.WEAKER,
        )


def _uncompared(before: MatchedSet, today: MatchedSet, has_unjudged_model: bool) -> list[str]:
    """The same rows can make other calls, which the pin has no references for. What those guard may not change too."""
    why = "encode or batch= gives other calls than the pinned ones"
    if has_unjudged_model:
        return [f"{why}, so it is unknown how far the model moved"]
    if before.accuracy.is_probed and not today.accuracy.is_probed:
        return [f"{why}, so it is unknown if a function of the tolerance was loosened"]
    return []


def _other_structure(before: MatchedSet, today: MatchedSet, changes: dict[str, Changed]) -> str | None:
    if before.parts == today.parts and bool(before.run) == bool(today.run):
        return None
    return changes["model"].text if "model" in changes else "it has other parts"


def pin_of_renamed(test: str, today: MatchedSet, store: PinStore, is_uncollected: Callable[[str], bool]) -> Pin | None:
    """Of the pins whose test is gone, the one that is most like this test: by parameters, name and declaration."""

    def is_gone(pin: Pin) -> bool:
        if orphans.why_gone(pin.test, store.root):
            return True
        return is_uncollected(pin.test) and same_subject(pin.matched, today)

    def distance(pin: Pin) -> tuple[bool, bool, int]:
        its_parameters, its_function = _parameters_and_function(pin.test)
        parameters, function = _parameters_and_function(test)
        changes = matched.changes(pin.matched.unprobed(), today)
        return its_parameters != parameters, its_function != function, len(changes)

    return min(filter(is_gone, store.lookalikes(test, today)), key=distance, default=None)


def _parameters_and_function(test: str) -> tuple[str, str]:
    names, _, parameters = test.partition("::")[2].partition("[")
    return parameters, names.rpartition("::")[2]
