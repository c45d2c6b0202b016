"""The findings on a set of samples, summed up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_gpt.core.problem import counted
from pytest_gpt.limits.accuracy import bounds
from pytest_gpt.limits.accuracy.findings import AskedShare, Finding, share_of

_RANKED = 10
_NAMED = 5
_MORE_SAMPLES = 10


@dataclass
class ShareCount:
    """The losses of one rule with `share=` on one set."""

    share: float
    part: str
    with_confidence: bool
    """Whether the set must show the share, and not only have it."""
    noun: str
    losses: list[float] = field(default_factory=list)
    misses: int = 0
    worst: list[tuple[str, Finding]] = field(default_factory=list)

    def add(self, label: str, finding: Finding) -> None:
        self.losses.append(finding.loss)
        self.misses += not finding.passed
        self.worst = _worst_first([*self.worst, (label, finding)])

    def finding(self) -> Finding:
        """Its loss is the worst of those that are left when as many as may miss are set aside."""
        count = len(self.losses)
        allowed = math.floor((1 - self.share) * count + 1e-9)
        if self.with_confidence:
            allowed = bounds.most_misses(count, self.share)
        loss = math.inf
        if allowed >= 0:
            loss = sorted(self.losses, reverse=True)[min(allowed, count - 1)]
        label, worst = self.worst[0]
        text = f"is within {worst.metric} {worst.limit:g} on {count - self.misses:,} of {counted(count, self.noun)}"
        if self.with_confidence:
            text += f", which shows {bounds.as_percent(bounds.share_shown(count, self.misses))}"
        text += f"; the share must be {self.share * 100:g}%"
        return replace(worst, loss=loss, fault=text, rows=count, element=f"in {label}: {worst.element}")

    def missed(self) -> str:
        named = [f"{label} ({finding.loss:.3g})" for label, finding in self.worst[:_NAMED] if not finding.passed]
        if self.misses > len(named):
            return f"{', '.join(named)} and {self.misses - len(named):,} more"
        return ", ".join(named)


class AccuracySummary:
    """The findings on the samples seen so far. Those that are averaged over a set are kept in *pools*."""

    def __init__(self, deciding: str = "") -> None:
        """`deciding` is the set that must show each `share=`, if one must."""
        self.seen = 0
        self.failed = 0
        """The samples or rows that fail by themselves."""
        self.judged_alone: Counter[str] = Counter()
        """By set, the samples or rows that were held to the rule of the worst sample."""
        self.noun = "sample"
        self.shares: dict[tuple[str, AskedShare], ShareCount] = {}
        self._deciding = deciding
        self._units = 0
        self._worst_samples: list[tuple[str, Finding]] = []
        self._pools: dict[tuple[str, str, str, float], Finding] = {}
        self._losses: dict[str, float] = {}

    def add(self, sample: str, findings: Sequence[Finding], part: str = "data", rows: Sequence[str] = ()) -> None:
        """Count one sample's findings. `part` is its set: "data" or "holdout". `rows` are the labels of its rows."""
        self.seen += 1
        self._units += len(rows) or 1
        if rows:
            self.noun = "row"
        alone: dict[str, list[Finding]] = {}
        shared: dict[AskedShare, dict[str, list[Finding]]] = {}
        for finding in findings:
            label = sample
            if finding.row is not None:
                label = rows[finding.row % len(rows)]  # A short call is filled with repeats.
            if finding.asked:
                shared.setdefault(finding.asked, {}).setdefault(label, []).append(finding)
            elif finding.rows is None:
                alone.setdefault(label, []).append(finding)
            elif (finding.row or 0) < max(len(rows), 1):
                self._add_to_pool(part, label, finding, finding.rows)
        for label, own in alone.items():
            self._add_alone(label, own)
        self.judged_alone[part] += len(_by_unit(alone, sample))
        for asked, by_label in shared.items():
            if (part, asked) not in self.shares:
                self.shares[part, asked] = ShareCount(asked.share, part, part == self._deciding, self.noun)
            if len(rows) > 1 and sample in by_label:
                self.shares[part, asked].noun = "call"
            for label, own in _by_unit(by_label, sample).items():
                self.shares[part, asked].add(label, max(own, key=_badness))

    def _add_alone(self, label: str, findings: Sequence[Finding]) -> None:
        if not all(finding.passed for finding in findings):
            self.failed += 1
        # Reversed, so that the first rule that judges an output gives its loss.
        first_losses = {finding.name: finding.loss for finding in reversed(findings)}
        for name, loss in first_losses.items():
            self._losses[name] = max(loss, self._losses.get(name, 0.0))
        self._worst_samples = _worst_first([*self._worst_samples, (label, max(findings, key=_badness))])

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
        return _worst_first([*self._worst_samples, *self._whole_sets()])

    def _whole_sets(self) -> list[tuple[str, Finding]]:
        pooled = [(f"the {pool.rows:,} rows of the {part}", pool) for (part, *_), pool in self._pools.items()]
        return [*pooled, *((f"the {one.part}", one.finding()) for one in self.shares.values())]

    @property
    def worst(self) -> Finding | None:
        return next((finding for _, finding in self.ranking), None)

    @property
    def missed(self) -> float:
        """The most that any rule with `share=` misses, as a share of its set."""
        return max((one.misses / len(one.losses) for one in self.shares.values()), default=0.0)

    @property
    def _tail(self) -> list[float]:
        """The shares of the limit that the worst few samples take, whether or not a `share=` forgives them."""
        forgiven = [entry for one in self.shares.values() for entry in one.worst]
        return [finding.share for _, finding in _worst_first([*self._worst_samples, *forgiven])]

    @property
    def typical(self) -> float:
        """The mean share of the limit that the worst few samples take, or that of a whole set if it is greater."""
        shares = self._tail
        return max([sum(shares) / max(len(shares), 1), *(pool.share for pool in self._pools.values())])

    @property
    def projected(self) -> float:
        """The worst share of the limit to expect among ten times as many samples.

        No fixed margin would do, since some models' losses hardly vary and others' have a long tail. So the worst few
        are taken for an exponential tail, whose maximum grows by its mean excess times ln 10.
        """
        shares = self._tail
        worst = max(shares, default=0.0)
        if len(shares) > 1 and worst < math.inf:
            *worse, least = shares
            mean_excess = sum(worse) / len(worse) - least
            worst += mean_excess * math.log(_MORE_SAMPLES)
        return max([worst, *(share_of(pool.feared or pool.loss, pool.limit) for pool in self._pools.values())])

    @property
    def sample(self) -> str:
        """The label of the worst sample or set."""
        return self.ranking[0][0]

    @property
    def losses(self) -> dict[str, float]:
        """The worst loss of each output or `on=` function, under the first rule that judges it."""
        return {whole.name: whole.loss for _, whole in self._whole_sets()} | self._losses

    @property
    def passed(self) -> bool:
        return self.seen > 0 and self.failed == 0 and all(whole.passed for _, whole in self._whole_sets())

    def details(self) -> list[tuple[str, str]]:
        """The labelled lines of a failure: the worst sample, and its worst element."""
        where, worst = self.ranking[0]
        if worst.rows is None:
            verb = "is" if self.failed == 1 else "are"
            where += f"; {self.failed} of {self._units} {self.noun}s {verb} over the limit"
        for one in self.shares.values():
            if one.misses and one.finding() == worst:
                where = f"in the {one.part}: {one.missed()}"
        lines = [("worst", where)]
        if worst.element:
            lines.append(("element", worst.element))
        return lines


def _by_unit(by_label: dict[str, list[Finding]], sample: str) -> dict[str, list[Finding]]:
    """A call that could not be judged row by row throughout counts as one."""
    if sample in by_label:
        return {sample: [finding for own in by_label.values() for finding in own]}
    return by_label


def _badness(finding: Finding) -> tuple[float, float]:
    return finding.share, finding.loss


def _worst_first(entries: list[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
    return sorted(entries, key=lambda entry: _badness(entry[1]), reverse=True)[:_RANKED]
