"""What judging found: a loss on one sample or row, or on a whole set."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytest_gpt.core.problem import counted
from pytest_gpt.core.schema import UNLESS_EMPTY


@dataclass(frozen=True)
class AskedShare:
    """A rule's `share=`."""

    share: float
    rule: str
    """It tells one rule's findings from another's."""


@dataclass(frozen=True)
class Finding:
    """One rule's loss on one output of one sample, or on a whole set."""

    name: str
    """Of what was judged: an output, an `on=` function or a score."""
    metric: str
    loss: float
    limit: float
    fault: str = ""
    """Words to show in place of the loss, as for a difference that no threshold forgives."""
    element: str = ""
    """The worst element beside its reference, in words."""
    rows: int | None = None
    """For a loss that is averaged over a whole set: how many rows it stands for."""
    is_output: bool = False
    row: int | None = None
    """Its place in the call, if it is about one row of a table."""
    asked: AskedShare | None = None
    """Set if it may miss, as long as few others do."""
    feared: float | None = None
    """For a score with a confidence: the loss that the set does not rule out, if any gain was luck."""

    @property
    def subject(self) -> str:
        """What messages call the thing that was judged."""
        if self.is_output:
            return f'output "{self.name}"'
        return self.name

    @property
    def passed(self) -> bool:
        return self.loss == 0 or self.loss < self.limit

    @property
    def share(self) -> float:
        """The loss as a share of the limit, which makes different rules comparable."""
        return share_of(self.loss, self.limit)

    def __str__(self) -> str:
        if self.fault:
            return f"{self.subject} {self.fault}"
        return f"{self.subject} has {self.metric} loss {self.loss:.3g}, limit {self.limit:g}"


@dataclass(frozen=True)
class ScoreResult:
    """A score on one set. `low` and `high` are the 95% interval of `drop`, which is positive for a worse engine."""

    name: str
    set: str
    rows: int
    score: float
    source: float
    drop: float
    bar: float
    """The worst score that passes."""
    low: float | None = None
    high: float | None = None
    bound: float | None = field(default=None, metadata=UNLESS_EMPTY)
    """The drop is at most this, with the score's `confidence=`."""

    def __str__(self) -> str:
        drop = f"drop {self.drop:.3g}"
        if self.bound is not None:
            drop += f" (at most {self.bound:.3g}, with the stated confidence)"
        elif self.low is not None:
            drop += f" (95% interval {self.low:.3g} to {self.high:.3g})"
        return (
            f"{self.name} is {self.score:.4g}, the source model's {self.source:.4g}, limit {self.bar:.4g}; "
            f"{drop} on {counted(self.rows, 'row')} of the {self.set}"
        )


def share_of(loss: float, limit: float) -> float:
    """`loss / limit`. Under a limit of 0, any loss is infinitely too much."""
    if limit:
        return loss / limit
    return math.inf if loss else 0.0
