"""What makes an answer right, and the order of scores that follows from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array, Format, to_host


class WrongAnswer(AssertionError):
    """`rule` names what was broken, and `row` the first row that broke it."""

    claim: Claim | None = None
    """That row alone, on the host, to be judged again under other rules."""
    probe: str | None = None
    """The probe that provoked it, if a plain call did not."""
    changed: str | None = None
    """Of two valid answers that differ: the values, the set, or only the order."""

    def __init__(self, message: str, rule: str = "", row: int | None = None) -> None:
        super().__init__(message)
        self.rule = rule
        self.row = row

    @property
    def fatal(self) -> bool:
        """Whether it cost the kernel its process or its GPU."""
        return self.rule in ("crash", "hang")

    def reworded(self, message: str, **changes: Any) -> WrongAnswer:
        """A copy without the traceback, which holds the case's arrays."""
        copy = WrongAnswer(message)
        vars(copy).update(vars(self), **changes)
        return copy


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name}={value!r} is not allowed. Use one of: {', '.join(map(repr, choices))}.")


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} takes a whole number of {least} or more, not {value!r}.")
    return int(value)


def several(value: Any) -> tuple[Any, ...]:
    """An option that takes one value or a list of them, without repeats."""
    is_list = isinstance(value, list | tuple | range | np.ndarray)
    given = sorted(value, key=str) if isinstance(value, set | frozenset) else list(value) if is_list else [value]
    return tuple(item for place, item in enumerate(given) if item not in given[:place])


def wholes(name: str, value: Any, least: int, *, needed: bool = True) -> tuple[int, ...]:
    if needed and not several(value):
        raise ValueError(f"{name} is empty, so nothing would be checked. Give at least one number.")
    return tuple(whole(name, item, least) for item in several(value))


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or abs(int(value)) > 2**31:
        raise ValueError(f"{name} takes a whole number that fits 32 bits, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Rules:
    relative: bool = False
    largest: bool = True
    ties: str = "any"
    sorted: bool | str = False
    nan: str = "largest"
    zeros: str = "equal"
    masked: float | None = None
    output: str = "indices"

    def __post_init__(self) -> None:
        one_of("relative", self.relative, (False, True))
        one_of("largest", self.largest, (True, False))
        one_of("ties", self.ties, ("any", "lowest", "highest", "keep_all"))
        one_of("sorted", self.sorted, (False, True, "stable"))
        one_of("nan", self.nan, ("largest", "smallest", "safe", "forbid"))
        one_of("zeros", self.zeros, ("equal", "signed"))
        one_of("output", self.output, ("indices", "mask"))
        if self.masked is not None:
            if not isinstance(self.masked, float | np.floating) or self.masked != self.worst_score:
                raise ValueError(
                    f"masked={self.masked!r} is not allowed. With largest={self.largest}, "
                    f'use float("{self.worst_score}") or None.'
                )
            object.__setattr__(self, "masked", self.worst_score)
        if self.ties == "keep_all" and self.output != "mask":
            raise ValueError('ties="keep_all" needs output="mask": k slots cannot hold more than k indices.')
        if self.sorted and self.output == "mask":
            raise ValueError('A mask has no order. Leave sorted= out, or use output="indices".')

    @property
    def worst_score(self) -> float:
        return -math.inf if self.largest else math.inf

    @property
    def nan_wins(self) -> bool:
        """A NaN without a rank of its own ranks first, so that a count finds it."""
        return self.nan in ("forbid", "safe") or (self.nan == "largest") == self.largest

    def masked_key(self, form: Format) -> int:
        """The key of `worst_score`."""
        return -form.inf - (self.zeros == "signed")

    def keys(self, bits: Array, form: Format) -> Array:
        """Signed integers that are greater for better scores and equal for tied ones."""
        if not form.floating:
            keys = bits ^ ~form.top if form.unsigned else bits
            return keys if self.largest else ~keys
        size = bits & form.top
        flip = (bits if self.largest else ~bits) >> form.bits - 1
        keys = size ^ flip
        if self.zeros == "equal":
            keys -= flip
        keys[size > form.inf] = form.top if self.nan_wins else -form.top
        return keys


@dataclass(frozen=True)
class Claim:
    """An answer of the right shape, with its question.

    `starts`, `ends` and `counts` are on the host, the rest on the scores' device.
    """

    bits: Array
    form: Format
    chosen: Array
    """The indices; or for a mask, whether each score was kept."""
    value_bits: Array | None
    starts: Array
    ends: Array
    counts: Array
    """How many scores each row must choose."""
    windowed: bool
    rules: Rules

    @property
    def forbids_nan(self) -> bool:
        return self.form.floating and self.rules.nan == "forbid"

    @property
    def excuses_nan(self) -> bool:
        return self.form.floating and self.rules.nan == "safe"

    @property
    def allows_holes(self) -> bool:
        return self.form.floating and self.rules.masked is not None

    def part(self, rows: slice) -> Claim:
        return replace(self, **{name: array[rows] for name, array in self._per_row().items()})

    def row_on_host(self, row: int) -> Claim:
        return replace(self, **{name: to_host(array[row : row + 1]).copy() for name, array in self._per_row().items()})

    def _per_row(self) -> dict[str, Array]:
        names = ("bits", "chosen", "value_bits", "starts", "ends", "counts")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
