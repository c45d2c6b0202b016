"""What a limit is shown: the engine under test, the pinned one, and the instruments to measure them with.

Pins hold limits, and a service reads pins, so limits lie below the code that measures. They know it by these protocols.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from pytest_gpt.core.budget import Budget
from pytest_gpt.core.creep import Creep
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.race import PairedTimer, Ratio
from pytest_gpt.core.timing import Call
from pytest_gpt.core.trials import LayerLosses
from pytest_gpt.core.verdicts import Origin
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.limits.accuracy.score import ScoredSet
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.figures import Versus

CallsByShape = dict[str, list[Call]]
ServeToday = Callable[[dict[str, Any]], object]
"""The function of `versus=`."""

SERVED, DEVICE = "served", "device"
"""The two clocks: the wall time through the code that `load()` runs, and the runtime's own time on its device."""


@dataclass(frozen=True)
class Candidate:
    """The engine under test, and how it came to be."""

    route: str
    engine: Engine
    origin: Origin
    speedup: float | None = None
    note: str = ""
    """Why a search chose it, where that is not plain."""
    reasons: list[str] = field(default_factory=list)
    """Why the automatic search kept each layer in a wider type."""
    cut: bool = False
    """Whether the time for its search ran out."""
    label: str = ""
    """The user's name for an engine of their own."""
    layer_losses: LayerLosses | None = None
    is_recorded: bool = False
    """Whether its times go into a pin or an export, which makes them worth more calls."""
    races_versus: bool = False
    """Whether it is raced against what the team serves today. Any other shows the pin's ratio."""


@dataclass(frozen=True)
class Contender:
    """A route of a search that is accurate on `data`, and fast enough to win."""

    build: Callable[[], Candidate]
    judged_elsewhere: bool
    """Whether another machine measured that accuracy. Its CPU can give other int8 results."""
    needs_room: bool
    """Whether the worst loss that more samples would show must be within the limit too."""
    waits_for_holdout: bool = False
    """Whether the search tests the holdout itself, once it has ended."""

    @cached_property
    def candidate(self) -> Candidate:
        """A sweep keeps only its best engines on disk, so this may have to build it again."""
        return self.build()


@dataclass(frozen=True)
class Timed:
    """Which calls are timed, and how. By default all, one at a time."""

    name: str = ""
    """A pin records the times under it. If it names a `Latency` that selects calls, only those are timed."""
    clients: int = 0
    """If set, a call's time is that of a burst from so many threads, over the number of its calls."""
    clock: str = SERVED


class Timer(Protocol):
    """Times one kind of calls. Each method takes the device's lock, and loads the engine itself."""

    @property
    def clock(self) -> str:
        """Of the latest timing: `wall` or `gpu`."""

    @property
    def shapes(self) -> Collection[str]:
        """All that the calls have."""

    def timed(self, engine: Engine) -> Collection[str]:
        """The few shapes that are timed."""

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> CallsByShape:
        """`count` calls at each timed shape, on each of so many loads."""

    def against_budget(self, engine: Engine, limit_ms: float, percentile: float) -> tuple[Budget, CallsByShape]:
        """Time until the percentile is known to be within the limit, or over it."""

    def served_ms(self, engine: Engine, thorough: bool) -> float:
        """The time of one sample."""

    def first_calls(self, engine: Engine, limit_ms: float, percentile: float) -> Budget | None:
        """Hold the first call at each new shape to the limit, if the samples say that such calls are that common."""

    def against_record(self, engine: Engine, limits_ms: Mapping[str, float], slack: float) -> Budget:
        """The same for the median, with a limit for each shape. A time is over it only at `slack` times as much."""


@dataclass(frozen=True)
class Judgement:
    """An engine's outputs against the references."""

    summary: AccuracySummary
    scores: Sequence[tuple[ScoredSet, ScoreResult]]
    unread: Sequence[str]
    """The outputs that no rule reads."""
    warnings: Sequence[str]
    repeats_in_holdout: int
    equal_first_choices: float | None = None
    """For a model that generates: the share of the steps at which its likeliest token is the source model's."""


@dataclass(frozen=True)
class Steadiness:
    """How an engine's outputs stand up to being asked for again."""

    failure: AccuracySummary | None = None
    """Of a repeat that missed the tolerance."""
    spread: float | None = None
    """The most that two outputs for one sample differed, if any did."""


@dataclass(frozen=True)
class VersusRace:
    """An engine's served time against that of what the team serves today."""

    name: str
    """What was raced, in words."""
    ms: float
    """That one's time for a sample."""
    served_ms: float
    ratio: Ratio
    """The engine's time over that one's."""
    rounds: int
    is_lost: bool
    """Whether the engine is clearly slower."""
    was_busy: bool = False
    """Whether other work took the cores, which slows a side with several threads far more than one with one."""


class SourceFailed(Problem):
    """The source models do not run as a service would run them. That is no fault of the engine."""


class Instruments(Protocol):
    """Any method raises if the engine crashes or runs out of time. A limit need not catch that."""

    @property
    def platform(self) -> Platform: ...

    @property
    def recorded_time_slack(self) -> float:
        """How far over its limit a time must be to fail against one that was recorded on another day."""

    @property
    def has_own_clock(self) -> bool:
        """Whether the device's time is much less than a caller waits, as on a GPU."""

    @property
    def has_holdout(self) -> bool: ...

    @property
    def has_challenges(self) -> bool: ...

    @property
    def ranked_by(self) -> Timed:
        """What a search ranks routes by."""

    def judge(self, engine: Engine, holdout_only: bool = False) -> Judgement:
        """Run the samples, and apply the tolerances and scores."""

    def failed_challenge(self, engine: Engine) -> AccuracySummary | None:
        """Judge a model that generates on a padded batch and on a long text. Returns the first that fails."""

    def steadiness(self, engine: Engine) -> Steadiness:
        """Call some samples again and again, and judge each output that differs from the first."""

    def first_difference(self, engine: Engine) -> tuple[str, float] | None:
        """Call some samples again and again. Returns the first that gave other bits, and how far apart they were."""

    def alone_against_batched(self, engine: Engine) -> tuple[AccuracySummary, list[str], int | None]:
        """Judge rows alone against those in a batch. Also returns the outputs without rows, and `joined_rows`."""

    def memory_bytes(self, engine: Engine) -> int:
        """What a new process needs to load it and run the samples of every shape."""

    def load_ms(self, engine: Engine, limit_ms: float) -> float:
        """The time of a load in a new process. One that is over the limit is tried again."""

    def timing(self, timed: Timed) -> Timer: ...

    def race_versus(self, candidate: Candidate, given: ServeToday | None) -> VersusRace | None:
        """Against the user's function, or else the source models. None if there is neither."""


@dataclass(frozen=True)
class EditedRun:
    """A race that has not started: today's calls on the candidate, against the pinned run's on the pinned engine."""

    timer: PairedTimer
    fault: str | None
    """Why the pinned engine cannot make those calls."""
    allowance: float
    """The share of the pinned run's time that today's added calls may take, for their way to the worker."""
    is_same_subject: bool
    """Whether the models and the samples are still the pinned ones."""


class Incumbent(Protocol):
    """The pinned engine that a candidate is held to, and what its pin recorded."""

    @property
    def engine(self) -> Engine: ...

    @property
    def platform(self) -> Platform: ...

    @property
    def has_old_runtime(self) -> bool:
        """Whether it runs under the runtime that it was pinned with, in another process than the candidate."""

    @property
    def scores(self) -> Sequence[ScoreResult]: ...

    @property
    def spread(self) -> float | None: ...

    @property
    def versus(self) -> Versus | None:
        """How it raced what the team serves, if that was with today's models and samples."""

    def as_recorded(self, timed: Timed) -> Timed:
        """The same calls, by the clock that the pin's times are of."""

    def recorded_ms(self, timed: Timed) -> Mapping[str, float]:
        """The median call by shape, when it was pinned."""

    def creep_after(self, ratios: Mapping[str, float]) -> Creep:
        """The slowdown since the fastest earlier pin, for an engine whose times over this one's are `ratios`."""

    def why_it_cannot_run(self, timed: Timed, candidate: Engine) -> str | None:
        """On the calls that the candidate is timed on."""

    def race(self, timed: Timed, candidate: Engine) -> PairedTimer:
        """A race that has not started."""

    def edited_run(self, candidate: Engine) -> EditedRun | None:
        """Set if the user's loop makes other calls than it did."""
