"""What judging found: one loss, and the sum of them over a set of samples."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpt.core.problem import counted

_RANKED = 10
_MORE_SAMPLES = 10


@dataclass(frozen=True)
class Finding:
    """One rule's loss on one output of one sample. A `fault` is a difference that no threshold forgives."""

    subject: str
    metric: str
    loss: float
    limit: float
    fault: str = ""
    element: str = ""
    rows: int | None = None
    """For a loss that is averaged over a whole set: how many rows it stands for."""

    @property
    def name(self) -> str:
        return self.subject.removeprefix('output "').removesuffix('"')

    @property
    def passed(self) -> bool:
        return self.loss == 0 or self.loss < self.limit

    @property
    def share(self) -> float:
        """The loss as a share of the limit, which makes different rules comparable."""
        return share_of(self.loss, self.limit)

    def __str__(self) -> str:
        return f"{self.subject} {self.fault or f'has {self.metric} loss {self.loss:.3g}, limit {self.limit:g}'}"


@dataclass(frozen=True)
class ScoreResult:
    """`low` and `high` are the 95% interval of `drop`, which is positive where the engine is worse."""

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
        interval = "" if self.low is None else f" (95% interval {self.low:.3g} to {self.high:.3g})"
        return (
            f"{self.name} is {self.score:.4g}, the source model's {self.source:.4g}, limit {self.bar:.4g}; "
            f"drop {self.drop:.3g}{interval} on {counted(self.rows, 'row')} of the {self.set}"
        )


class AccuracySummary:
    """The findings on the samples seen so far."""

    def __init__(self) -> None:
        self.seen = 0
        self.failed = 0
        """The samples that fail by themselves."""
        self._ranking: list[tuple[str, Finding]] = []
        self._pools: dict[tuple[str, str, str, float], Finding] = {}
        self._losses: dict[str, float] = {}

    def add(self, sample: str, findings: Sequence[Finding], part: str = "data") -> None:
        self.seen += 1
        single = [finding for finding in findings if finding.rows is None]
        self.failed += not all(finding.passed for finding in single)
        for name, loss in {finding.name: finding.loss for finding in reversed(single)}.items():
            self._losses[name] = max(loss, self._losses.get(name, 0.0))
        if single:
            self._ranking = _worst_first([*self._ranking, (sample, max(single, key=_badness))])
        for new in findings:
            if new.rows is not None:
                key = part, new.subject, new.metric, new.limit
                old = self._pools.get(key) or dataclasses.replace(new, rows=0, element="")
                rows = (old.rows or 0) + new.rows
                loss = (old.loss * (old.rows or 0) + new.loss * new.rows) / max(rows, 1)
                first = old.element or (new.element and f"first in {sample}: {new.element}")
                self._pools[key] = dataclasses.replace(old, loss=loss, rows=rows, element=first)

    def add_whole(self, part: str, finding: Finding) -> None:
        """A finding on a whole set."""
        self._pools[part, finding.subject, str(len(self._pools)), finding.limit] = finding

    @property
    def ranking(self) -> list[tuple[str, Finding]]:
        """The worst few samples and sets, each with its worst finding."""
        pooled = [(f"the {pool.rows:,} rows of the {key[0]}", pool) for key, pool in self._pools.items()]
        return _worst_first([*self._ranking, *pooled])

    @property
    def worst(self) -> Finding | None:
        return next((finding for _, finding in self.ranking), None)

    @property
    def typical(self) -> float:
        """The mean share of the worst few samples, or that of a whole set if it is greater."""
        shares = [finding.share for _, finding in self._ranking]
        return max([sum(shares) / max(len(shares), 1), *(pool.share for pool in self._pools.values())])

    @property
    def projected(self) -> float:
        """The worst share among `_MORE_SAMPLES` times as many, if the worst few are of an exponential tail."""
        *worse, least = [finding.share for _, finding in self._ranking] or [0.0]
        excess = sum(worse) / len(worse) - least if worse and least < math.inf else 0.0
        worst = max([*worse, least]) + excess * math.log(_MORE_SAMPLES)
        return max([worst, *(pool.share for pool in self._pools.values())])

    @property
    def sample(self) -> str:
        return self.ranking[0][0]

    @property
    def losses(self) -> dict[str, float]:
        """The worst loss of each output or view, under the first rule that judges it."""
        return {**{pool.name: pool.loss for pool in self._pools.values()}, **self._losses}

    @property
    def passed(self) -> bool:
        return self.seen > 0 and self.failed == 0 and all(pool.passed for pool in self._pools.values())

    def details(self) -> list[tuple[str, str]]:
        sample, worst = self.ranking[0]
        count = f"; {self.failed} of {self.seen} samples {'is' if self.failed == 1 else 'are'} over the limit"
        lines = [("worst", sample + count if worst.rows is None else sample)]
        return [*lines, ("element", worst.element)] if worst.element else lines


def share_of(loss: float, limit: float) -> float:
    return loss / limit if limit else math.inf if loss else 0.0


def _badness(finding: Finding) -> tuple[float, float]:
    return finding.share, finding.loss


def _worst_first(entries: list[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
    return sorted(entries, key=lambda entry: _badness(entry[1]), reverse=True)[:_RANKED]
