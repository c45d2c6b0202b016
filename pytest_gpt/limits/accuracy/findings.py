"""What judging found: single losses, and their summary over a set of samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core.problem import counted

_RANKED = 10
_MORE_SAMPLES = 10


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

    def __str__(self) -> str:
        drop = f"drop {self.drop:.3g}"
        if self.low is not None:
            drop += f" (95% interval {self.low:.3g} to {self.high:.3g})"
        return (
            f"{self.name} is {self.score:.4g}, the source model's {self.source:.4g}, limit {self.bar:.4g}; "
            f"{drop} on {counted(self.rows, 'row')} of the {self.set}"
        )


class AccuracySummary:
    """The findings on the samples seen so far. Those that are averaged over a set are kept in *pools*."""

    def __init__(self) -> None:
        self.seen = 0
        self.failed = 0
        """The samples that fail by themselves."""
        self._worst_samples: list[tuple[str, Finding]] = []
        self._pools: dict[tuple[str, str, str, float], Finding] = {}
        self._losses: dict[str, float] = {}

    def add(self, sample: str, findings: Sequence[Finding], part: str = "data") -> None:
        """Count one sample's findings. `part` is its set: "data" or "holdout"."""
        self.seen += 1
        single = [finding for finding in findings if finding.rows is None]
        if not all(finding.passed for finding in single):
            self.failed += 1
        # Reversed, so that the first rule that judges an output gives its loss.
        first_losses = {finding.name: finding.loss for finding in reversed(single)}
        for name, loss in first_losses.items():
            self._losses[name] = max(loss, self._losses.get(name, 0.0))
        if single:
            self._worst_samples = _worst_first([*self._worst_samples, (sample, max(single, key=_badness))])
        for finding in findings:
            if finding.rows is not None:
                self._add_to_pool(part, sample, finding, finding.rows)

    def _add_to_pool(self, part: str, sample: str, finding: Finding, new_rows: int) -> None:
        key = part, finding.subject, finding.metric, finding.limit
        pool = self._pools.get(key) or replace(finding, rows=0, element="")
        old_rows = pool.rows or 0
        rows = old_rows + new_rows
        loss = (pool.loss * old_rows + finding.loss * new_rows) / max(rows, 1)
        element = pool.element
        if finding.element and not element:
            element = f"first in {sample}: {finding.element}"
        self._pools[key] = replace(pool, loss=loss, rows=rows, element=element)

    def add_whole(self, part: str, finding: Finding) -> None:
        """Count a finding on a whole set. It gets a pool of its own, since two scores may share a name."""
        self._pools[part, finding.subject, str(len(self._pools)), finding.limit] = finding

    @property
    def ranking(self) -> list[tuple[str, Finding]]:
        """The worst few samples and sets, each with its worst finding."""
        pooled = [(f"the {pool.rows:,} rows of the {part}", pool) for (part, *_), pool in self._pools.items()]
        return _worst_first([*self._worst_samples, *pooled])

    @property
    def worst(self) -> Finding | None:
        return next((finding for _, finding in self.ranking), None)

    @property
    def typical(self) -> float:
        """The mean share of the limit that the worst few samples take, or that of a whole set if it is greater."""
        shares = [finding.share for _, finding in self._worst_samples]
        return self._or_worst_pool(sum(shares) / max(len(shares), 1))

    @property
    def projected(self) -> float:
        """The worst share of the limit to expect among ten times as many samples.

        No fixed margin would do, since some models' losses hardly vary and others' have a long tail. So the worst few
        are taken for an exponential tail, whose maximum grows by its mean excess times ln 10.
        """
        shares = [finding.share for _, finding in self._worst_samples]
        worst = max(shares, default=0.0)
        if len(shares) > 1 and worst < math.inf:
            *worse, least = shares
            mean_excess = sum(worse) / len(worse) - least
            worst += mean_excess * math.log(_MORE_SAMPLES)
        return self._or_worst_pool(worst)

    def _or_worst_pool(self, share: float) -> float:
        return max([share, *(pool.share for pool in self._pools.values())])

    @property
    def sample(self) -> str:
        """The label of the worst sample or set."""
        return self.ranking[0][0]

    @property
    def losses(self) -> dict[str, float]:
        """The worst loss of each output or `on=` function, under the first rule that judges it."""
        pooled = {pool.name: pool.loss for pool in self._pools.values()}
        return pooled | self._losses

    @property
    def passed(self) -> bool:
        return self.seen > 0 and self.failed == 0 and all(pool.passed for pool in self._pools.values())

    def details(self) -> list[tuple[str, str]]:
        """The labelled lines of a failure: the worst sample, and its worst element."""
        where, worst = self.ranking[0]
        if worst.rows is None:
            verb = "is" if self.failed == 1 else "are"
            where += f"; {self.failed} of {self.seen} samples {verb} over the limit"
        lines = [("worst", where)]
        if worst.element:
            lines.append(("element", worst.element))
        return lines


def share_of(loss: float, limit: float) -> float:
    """`loss / limit`. Under a limit of 0, any loss is infinitely too much."""
    if limit:
        return loss / limit
    return math.inf if loss else 0.0


def _badness(finding: Finding) -> tuple[float, float]:
    return finding.share, finding.loss


def _worst_first(entries: list[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
    return sorted(entries, key=lambda entry: _badness(entry[1]), reverse=True)[:_RANKED]
