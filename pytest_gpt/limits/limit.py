"""What a limit is. `resources.py` is a short example, and `kinds.py` lists them all."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, ClassVar

from pytest_gpt.core.problem import Problem
from pytest_gpt.limits.accuracy.score import ScoreSpec
from pytest_gpt.limits.accuracy.tolerance import RuleSpec
from pytest_gpt.limits.bench import Candidate, Contender, Incumbent, Instruments, Timed
from pytest_gpt.limits.figures import Figures, GateResult, Reading

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(frozen=True)
class Choice:
    """What a `when=` says of one call, with digests of the call."""

    shape: str
    inputs: str
    selected: bool


@dataclass(frozen=True)
class Scope:
    """What is known of a guard's models and samples by the time that its limits are read."""

    parts: Collection[str] = ()
    rules: list[RuleSpec] = field(default_factory=list)
    scores: list[ScoreSpec] = field(default_factory=list)
    choices: Mapping[str, list[Choice]] = field(default_factory=dict)
    """For each latency that selects calls, by its name."""
    has_rows: bool = False
    """Whether a sample is one call, whose rows can run alone."""


@dataclass(frozen=True)
class Changed:
    """A difference between a pin and today, in words."""

    text: str
    needs_verb: bool = False
    """Whether it only names the thing, as `model (a.onnx)` does, and a sentence must add that it changed."""


@dataclass(frozen=True)
class Limit(ABC):
    """One kind of limit, as a guard declares it. Every guard has one of each kind, if only one that is not set.

    Its fields are what a pin stores, as keys of `matched`. Its text says what is set, and is empty if nothing is.
    """

    label: ClassVar[str]
    """What messages call it. Limits with one label share a sentence when they change."""
    gates: ClassVar[tuple[str, ...]]
    """The names of its results, in the order of the reports."""
    stale_on: ClassVar[str] = "latency"
    """The word of `trt_stale_on` that covers it."""
    is_timed: ClassVar[bool] = False
    """Whether it times calls. Such limits are checked last, so that an engine which fails anyway is not timed."""
    is_quick: ClassVar[bool] = False
    """Whether a search should apply it before the others, which cost more."""
    needs_scope: ClassVar[bool] = False
    """Whether it reads the `Scope`. If not, a mistake in its keywords is refused before any model is loaded."""
    names_itself: ClassVar[bool] = False
    """Whether its text says what it is about, so that a listing needs no label for it."""

    @classmethod
    @abstractmethod
    def declared(cls, keywords: Mapping[str, object], scope: Scope) -> Self:
        """Read its keywords, or raise a Problem that says what is wrong with them."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def weakenings(self, pinned: Self) -> list[str]:
        """A sentence for each way in which it is not plainly as strict as the pinned one."""

    @abstractmethod
    def check(self, bench: Instruments, candidate: Candidate, incumbent: Incumbent | None) -> Iterator[GateResult]:
        """One result for each thing that it looks at. The caller may stop at a failure."""

    def admit(self, bench: Instruments, contender: Contender) -> Iterator[GateResult]:
        """The check of a search, which passes over a route that fails it."""
        if str(self):
            yield from self.check(bench, contender.candidate, None)

    def differs_from(self, pinned: Self) -> bool:
        return self != pinned

    def hidden_change(self, pinned: Self) -> Changed | None:
        """For a limit that differs although it is declared as before, as when a function of the user's was edited."""
        return None

    def for_a_pin(self) -> Self:
        """Without what only this run needs."""
        return self

    def ranks_by(self) -> Timed | None:
        """What a search should rank routes by, if not by the time of a call."""
        return None

    @classmethod
    def readings(cls, figures: Figures) -> Iterator[Reading]:
        """For a limit with fields of its own in `Figures`. Any other puts its readings into `Figures.readings`."""
        yield from ()


def number_above_zero(keywords: Mapping[str, object], keyword: str, unit: str) -> float | None:
    """The value of a keyword that takes an amount, or None if it is not given."""
    value = keywords.get(keyword)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise Problem(f"{keyword}: {value!r} is not a number above 0", f"Give {unit}, as in {keyword}=200.")
    return float(value)
