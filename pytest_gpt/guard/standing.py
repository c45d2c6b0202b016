"""How an existing pin stands against today's declaration: whole or damaged, fresh or stale, as strict or weaker."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core import matched
from pytest_gpt.core.problem import Problem, Step
from pytest_gpt.guard import references
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.settings import Settings
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import DamagedBlob, PinStore


@dataclass(frozen=True)
class Standing:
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
    def of(cls, pin: Pin, case: Case, store: PinStore, settings: Settings, stack: ExitStack) -> Standing:
        damage: list[Problem] = []
        engine = pinned = None
        try:
            engine = Engine(store.engine(pin), pin.recipe)
        except DamagedBlob as problem:
            damage.append(problem)
        try:
            pinned = stack.enter_context(Archive(store.references(pin)))
        except DamagedBlob as problem:
            damage.append(problem)

        changes = matched.changes(pin.matched, case.matched)
        stale_on = set(settings.stale_on)
        if pinned and (other := references.other_outputs(pinned, case)):
            # No engine can be judged by rules for other outputs, whatever trt_stale_on says.
            changes["model"] = f"model ({other})"
            stale_on.add("model")
        elif pinned and not changes.keys() & {"model", "tolerance"} and references.eager_moved(case, pinned):
            changes["model"] = f"model ({case.reference.source.name} gives other outputs)"
        gone = references.gone_from(pinned, case) if pinned else {}
        stale = [part for part in changes if part in stale_on]
        return cls(pin, engine, pinned, damage, changes, stale, matched.weakenings(pin.matched, case.matched, gone))

    @property
    def staleness(self) -> str:
        return "; ".join(self.changes[part] + " changed" * self.changes[part].endswith(")") for part in self.stale)

    def summary(self) -> str:
        """Everything that changed, and the main things that did not."""
        same = [part for part in ("model", "data", "runtime") if part not in self.changes]
        return "; ".join([*self.changes.values(), *([f"same {', '.join(same)}"] if same else [])])

    def warnings(self) -> list[str]:
        return [f"changed since the pin: {text}" for part, text in self.changes.items() if part not in self.stale]

    def weaker(self, settings: Settings) -> Problem | None:
        if not self.weakenings:
            return None
        return Problem(
            f"the guard is {'stale, and ' * bool(self.stale)}weaker than its pin: {'; '.join(self.weakenings)}",
            Step("Undo that, or accept it:", settings.accept_flags),
            verdict="weaker",
        )
