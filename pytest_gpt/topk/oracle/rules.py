"""What makes an answer right, and the order of scores that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array, Format


class WrongAnswer(AssertionError):
    """`rule` names what was broken, and `row` the first row that broke it."""

    def __init__(self, message: str, rule: str = "", row: int | None = None) -> None:
        super().__init__(message)
        self.rule = rule
        self.row = row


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


@dataclass(frozen=True)
class Rules:
    relative: bool = False
    largest: bool = True
    ties: str = "any"
    sorted: bool | str = False
    nan: str = "largest"

    def __post_init__(self) -> None:
        one_of("relative", self.relative, (False, True))
        one_of("largest", self.largest, (True, False))
        one_of("ties", self.ties, ("any", "lowest", "highest"))
        one_of("sorted", self.sorted, (False, True, "stable"))
        one_of("nan", self.nan, ("largest", "smallest", "forbid"))

    @property
    def nan_wins(self) -> bool:
        """A forbidden NaN ranks first, so that it shows as either chosen or wrongly left out."""
        return self.nan == "forbid" or (self.nan == "largest") == self.largest

    def keys(self, bits: Array, form: Format) -> Array:
        """Signed integers that are greater for better scores and equal for tied ones."""
        if not form.floating:
            keys = bits ^ ~form.top if form.unsigned else bits
            return keys if self.largest else ~keys
        size = bits & form.top
        flip = (bits if self.largest else ~bits) >> form.bits - 1
        keys = size ^ flip
        keys -= flip
        keys[size > form.inf] = form.top if self.nan_wins else -form.top
        return keys


@dataclass(frozen=True)
class Claim:
    """An answer of the right shape, with its question. The windows are on the host, the rest on the scores' device."""

    bits: Array
    form: Format
    indices: Array
    value_bits: Array | None
    starts: Array
    ends: Array
    windowed: bool
    rules: Rules

    @property
    def forbids_nan(self) -> bool:
        return self.form.floating and self.rules.nan == "forbid"

    def part(self, rows: slice) -> Claim:
        per_row = {name: getattr(self, name) for name in ("bits", "indices", "value_bits", "starts", "ends")}
        return replace(self, **{name: array[rows] for name, array in per_row.items() if array is not None})
