"""`max_engine_mb`, `max_memory_mb` and `max_load_ms`: an engine's size, its memory and the time of its load."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field

from pytest_gpt.core.advice import Action, Step
from pytest_gpt.core.text import rounded
from pytest_gpt.core.verdicts import Status, Verdict
from pytest_gpt.limits.bench import Candidate, Incumbent, Instruments
from pytest_gpt.limits.figures import Figures, Footprint, GateResult, Reading
from pytest_gpt.limits.limit import Limit, Scope, number_above_zero

SIZE = "size"
_WORDS = {"engine_mb": ("the engine has", "MB"), "memory_mb": ("it runs in", "MB"), "load_ms": ("it loads in", "ms")}
_ADVICE = Step("Look for a smaller route:", Action.SEARCH), Step("Raise the budget.", otherwise=True)


@dataclass(frozen=True)
class ResourceLimit(Limit):
    label = "budgets"
    gates = (SIZE,)
    is_quick = True
    names_itself = True

    footprint: Footprint = field(default_factory=Footprint)

    @classmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> ResourceLimit:
        engine_mb = number_above_zero(keywords, "max_engine_mb", "megabytes")
        memory_mb = number_above_zero(keywords, "max_memory_mb", "megabytes")
        load_ms = number_above_zero(keywords, "max_load_ms", "milliseconds")
        return cls(Footprint(engine_mb, memory_mb, load_ms))

    def __str__(self) -> str:
        return "" if self.footprint == Footprint() else str(self.footprint)

    @property
    def limits_bytes(self) -> bool:
        return bool(self.footprint.engine_mb or self.footprint.memory_mb)

    def weakenings(self, pinned: ResourceLimit) -> list[str]:
        found = []
        for name, was in asdict(pinned.footprint).items():
            now = getattr(self.footprint, name)
            if was is not None and now is None:
                found.append(f"max_{name} was {was:g}, and is now gone")
            elif was is not None and now > was:
                found.append(f"max_{name} was {was:g}, and is now {now:g}")
        return found

    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        limits, engine = self.footprint, candidate.engine
        # Each of these two takes a process of its own, so it is measured only where it has a limit.
        memory_mb = load_ms = None
        if limits.memory_mb:
            memory_mb = bench.memory_bytes(engine) / 1e6
        if limits.load_ms:
            load_ms = bench.load_ms(engine, limits.load_ms)
        taken = Footprint(engine.size / 1e6, memory_mb, load_ms)
        figures = Figures(footprint=taken, footprint_limits=limits)
        excesses = _excesses(taken, limits)
        if excesses:
            yield GateResult(SIZE, Status.FAILED, "; ".join(excesses), figures, Verdict.OVER_BUDGET, advice=_ADVICE)
        elif limits == Footprint():
            yield GateResult(SIZE, Status.NO_LIMIT, str(taken), figures)
        else:
            yield GateResult(SIZE, Status.PASSED, f"{taken}; limits: {limits}", figures)

    @classmethod
    def readings(cls, figures: Figures) -> Iterator[Reading]:
        taken, limits = figures.footprint, figures.footprint_limits
        if taken:
            text = "" if limits == Footprint() else f"{taken}; limits: {limits}"
            yield Reading(SIZE, text, asdict(taken), is_drawn=True)


def _excesses(taken: Footprint, limits: Footprint) -> list[str]:
    found = []
    for name, (what, unit) in _WORDS.items():
        amount, most = getattr(taken, name), getattr(limits, name)
        if most and amount > most:
            found.append(f"{what} {rounded(amount, 4)} {unit}, limit {most:g} {unit}")
    return found
