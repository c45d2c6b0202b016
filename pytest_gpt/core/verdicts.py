"""The closed sets of words that results are made of. Each is stored, printed and compared as its text."""

from __future__ import annotations

from enum import Enum


class Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(Word):
    """Of a guard. A single route is `OK`, `INACCURATE`, `NONDETERMINISTIC`, `CRASHED` or `TIMEOUT`."""

    OK = "ok"
    INACCURATE = "inaccurate"
    NONDETERMINISTIC = "nondeterministic"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    MOVED = "moved"
    SLOWER = "slower"
    OVER_BUDGET = "over-budget"
    INCONCLUSIVE = "inconclusive"
    NO_PIN = "no-pin"
    NO_MARKER = "no-marker"
    STALE = "stale"
    WEAKER = "weaker"
    BROKEN_PIN = "broken-pin"
    CHANGED = "changed"
    INVALID = "invalid"
    UNAVAILABLE = "unavailable"
    ERROR = "error"
    BODY_FAILED = "body-failed"
    SKIPPED = "skipped"
    DRY_RUN = "dry-run"


ACCEPTABLE = (Verdict.MOVED, Verdict.SLOWER, Verdict.WEAKER, Verdict.INCONCLUSIVE, Verdict.BROKEN_PIN, Verdict.CHANGED)
NOTHING_CHECKED = (Verdict.SKIPPED, Verdict.DRY_RUN)
DID_NOT_RUN = (Verdict.CRASHED, Verdict.TIMEOUT)


class Outcome(Word):
    """As pytest reports a test."""

    FAILED = "failed"
    SKIPPED = "skipped"
    PASSED = "passed"


class Timing(Word):
    """Of a race, which can find a `REGRESSION`, or of a time against a limit, which can be `OVER` it."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    REGRESSION = "regression"
    OVER = "over"

    @property
    def severity(self) -> int:
        return list(Timing).index(self)


class Status(Word):
    """Of a gate, worst first. `WAIVED` is a miss that failed no test."""

    FAILED = "failed"
    UNDECIDED = "undecided"
    WAIVED = "waived"
    PASSED = "passed"
    NOT_CHECKED = "not checked"
    NO_LIMIT = "no limit"
    """It only measured. Reports leave it out."""


class Origin(Enum):
    """Where a candidate comes from. The value is how a report introduces its route."""

    PINNED = "pinned"
    REBUILT = "rebuilt from"
    SEARCHED = "built from"
    SUPPLIED = "given as"


KEYWORDS = ("model", "data", "holdout", "tolerance", "latency", "routes", "search", "groups", "shapes")
"""With `PLATFORM_PARTS`, the words of `trt_stale_on`. Every other keyword counts under one of these."""
PLATFORM_PARTS = ("runtime", "driver", "device")
