"""The coarse rule for outputs that no tolerance or score reads: they must at least resemble their references."""

from __future__ import annotations

import math
from collections import UserDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.plain_values import for_user
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.limits.accuracy.findings import Finding
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.score import Score
from pytest_gpt.limits.accuracy.tolerance import View

LIMIT = 0.75
"""Zeros have a loss of 1, and unrelated numbers of about 1.4. Low precision that works stays far below."""
_LARGEST = float(np.finfo(np.float16).max)
"""fp16 cuts a mask's huge constant down to this, which is no fault."""
_ROUNDING = 1e-5
"""A reference that is smaller than this may be rounding alone."""


class Resemblance:
    """Finds the outputs that nothing reads, and sums up how far they are off, over one set of samples."""

    def __init__(
        self, rules: Sequence[Rule], scores: Sequence[Score], loop: bool, exempt: Collection[str] = ()
    ) -> None:
        """`loop` says that outputs are fed back, so that one changed choice changes all that follows it.

        The `exempt` outputs need no rule, and no other output depends on them.
        """
        self._exempt = exempt
        self._functions: list[View] = []
        self._read = set(exempt)
        for rule in rules:
            if rule.tolerance.on is None:
                self._read.update(rule.outputs)
            else:
                self._functions.append(rule.tolerance.on)
        for score in scores:
            if callable(score.on):
                self._functions.append(score.on)
            else:
                self._read.add(score.on)
        self._loop = loop
        self._gaps: dict[str, _Gap] = defaultdict(_Gap)

    @property
    def unread(self) -> list[str]:
        return sorted(self._gaps.keys() - self._read)

    def is_needed_for(self, references: Arrays) -> bool:
        return not self._read.issuperset(references)

    def add(self, outputs: Arrays, references: Arrays, sample: Mapping[str, Any]) -> None:
        for function in self._functions:
            self._read |= _read_by(function, references, sample)
        choices = [
            name for name, array in references.items() if not (metrics.is_continuous(array) or name in self._exempt)
        ]
        diverged = self._loop and not all(np.array_equal(outputs[name], references[name]) for name in choices)
        for name in references.keys() - self._read:
            gap = self._gaps[name]
            if not diverged:
                gap.add(outputs[name], references[name])
            elif name in choices:  # Only the first choice was made from the same inputs on both sides.
                gap.add(_first_choice(outputs[name]), _first_choice(references[name]))

    def failures(self) -> Iterator[Finding]:
        for name in self.unread:
            gap = self._gaps[name]
            if gap.loss >= LIMIT:
                fault = (
                    f"is read by no rule, and does not even resemble its reference: it is off by {gap.loss:.0%}, "
                    f"limit {LIMIT:.0%}"
                )
                yield Finding(name, "resemblance", gap.loss, LIMIT, fault, rows=gap.rows, is_output=True)


@dataclass
class _Gap:
    """How far one output is from its references, as sums over its elements."""

    rows: int = 0
    count: int = 0
    squared_error: float = 0.0
    squared_size: float = 0.0
    total: float = 0.0
    wrong: int = 0
    kind: str = "float"

    def add(self, output: Array, reference: Array) -> None:
        self.rows += len(np.atleast_1d(reference))
        if not reference.size:
            return
        output = _in_shape_of(reference, output)
        self.count += reference.size
        if not metrics.is_continuous(reference):
            self.kind = "integer" if metrics.is_integer(reference) else "label"
            self.wrong += _wrong_choices(output, reference)
        if not metrics.is_exact(reference):
            ours = metrics.widen(output)
            theirs = metrics.widen(reference)
            if self.kind == "float":
                ours = ours.clip(-_LARGEST, _LARGEST)
                theirs = theirs.clip(-_LARGEST, _LARGEST)
            self.squared_error += float(np.square(ours - theirs).sum())
            self.squared_size += float(np.square(theirs).sum())
            self.total += float(theirs.sum())

    @property
    def loss(self) -> float:
        if not self.count:
            return 0.0
        least = self.count * _ROUNDING**2
        if self.kind == "float":
            return math.sqrt(self.squared_error / max(self.squared_size, least))
        wrong_share = self.wrong / self.count
        if self.kind == "label":
            return wrong_share
        # Integers may be labels, of which most are right; or quantities, which are all a little off.
        spread = self.squared_size - self.total**2 / self.count
        return min(wrong_share, math.sqrt(self.squared_error / max(spread, least)))


class _Watched(UserDict[str, Any]):
    """Outputs that note which of them are looked at."""

    def __init__(self, outputs: Arrays) -> None:
        self.read: set[str] = set()
        super().__init__(outputs)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return for_user(super().__getitem__(name))


def _read_by(function: View, references: Arrays, sample: Mapping[str, Any]) -> set[str]:
    """The outputs that an `on=` function looks at."""
    watched = _Watched(references)
    with suppress(Exception), np.errstate(all="ignore"):  # Its own rule reports a function that raises.
        function(watched, {name: for_user(value) for name, value in sample.items()})
    return watched.read


def _first_choice(array: Array) -> Array:
    first = array.reshape(-1)[:1]
    if metrics.is_text(array):
        return np.array([str(text)[:1] for text in first], object)
    return first


def _in_shape_of(reference: Array, output: Array) -> Array:
    """An output may have more or fewer rows, as a detector's boxes do. What it lacks counts as zeros."""
    if output.shape == reference.shape and metrics.is_exact(output) == metrics.is_exact(reference):
        return output
    fitted = np.zeros_like(reference)
    if output.ndim == reference.ndim and metrics.is_exact(output) == metrics.is_exact(reference):
        shared = tuple(slice(min(sizes)) for sizes in zip(output.shape, reference.shape, strict=True))
        fitted[shared] = output[shared]
    return fitted


def _wrong_choices(output: Array, reference: Array) -> int:
    """How many elements differ.

    Rows of integers without a repeat may be the indices of the best few. Rounding can change their order, so there
    only the missing ones count.
    """
    if metrics.is_integer(reference) and reference.ndim and reference.shape[-1] > 1:
        width = reference.shape[-1]
        if np.diff(np.sort(reference), axis=-1).all():
            rows = zip(output.reshape(-1, width), reference.reshape(-1, width), strict=True)
            return sum(len(set(theirs.tolist()) - set(ours.tolist())) for ours, theirs in rows)
    return int((output != reference).sum())
