"""Rows of hard scores. A family is a list of recipes, and a recipe draws one row for any dtype, width and k.

Recipes work on ranks: integers that rise with the score, one for each bit pattern, so that a step of 1 is one ulp.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from pytest_gpt.topk.oracle.arrays import Array, Format, view


def scores_of(ranks: Array, form: Format, largest: bool) -> Array:
    """The scores with these ranks, mirrored if smaller is better."""
    bits = np.asarray(ranks if largest else ~ranks).astype(form.storage)
    if form.floating:
        bits ^= (bits >> form.bits - 1) & form.top
    elif form.unsigned:
        bits ^= ~form.top
    return view(bits, form.name)


@dataclass(frozen=True)
class Draw:
    """One row to draw: `n` scores, of which `k` win. `~rank` is the rank of a score's negative."""

    rng: np.random.Generator
    form: Format
    n: int
    k: int

    @property
    def most(self) -> int:
        """The greatest finite score."""
        return self.form.inf - self.form.floating

    @property
    def spread(self) -> int:
        """A distance that fits on both sides of `middle`."""
        return 2 << self.form.mantissa if self.form.floating else self.form.top // 8

    def middle(self, negative: bool = False) -> int:
        """An ordinary score whose low bits are zero: 1.0, for a float."""
        rank = self.form.inf >> 1 & self.form.inf if self.form.floating else 1 << self.form.bits - 2
        return ~rank if negative else rank

    def between(self, low: int, high: int, count: int | None = None) -> Array:
        return self.rng.integers(low, high, self.n if count is None else count, endpoint=True)

    def real(self, numbers: Array) -> Array:
        """The ranks of the nearest finite scores. Integers stand for fixed-point numbers."""
        form = self.form
        if not form.floating:
            return np.clip(numbers * 2.0 ** (form.bits // 2), -form.top // 2, form.top // 2).astype(np.int64)
        with np.errstate(over="ignore", under="ignore"):
            bits = numbers.astype(view(np.zeros(0, form.storage), form.name).dtype).view(form.storage)
        return np.clip(bits ^ ((bits >> form.bits - 1) & form.top), ~self.most, self.most).astype(np.int64)

    def normal(self) -> Array:
        return self.real(self.rng.standard_normal(self.n, np.float32 if self.form.bits < 64 else np.float64))

    def count(self, amount: str) -> int:
        k, n = self.k, self.n
        counts = {"0": 0, "1": 1, "2": 2, "k/2": k // 2, "k-1": k - 1, "k": k, "k+1": k + 1, "2k": 2 * k}
        counts |= {"n/2": max(n // 2, k + 1), "n-k/2": n - k // 2, "n": n}
        return min(counts[amount], n)

    def plant(self, row: Array, planted: Array, where: str = "scattered") -> Array:
        """Write as many of `planted` into the row as fit."""
        count, n = min(len(planted), self.n), self.n
        if where == "scattered":
            columns = self.rng.choice(n, count, replace=False)
        elif where == "spread":
            columns = np.arange(count) * (n - 1) // max(count - 1, 1)
        else:
            first = {"first": 0, "middle": (n - count) // 2, "ends": -(count // 2), "last": n - count}[where]
            columns = np.arange(count) + first
        row[columns] = planted[:count]
        return row

    def above(self, cutoff: int, count: int) -> Array:
        return self.between(cutoff + 1, cutoff + self.spread, count)

    def below(self, cutoff: int) -> Array:
        return self.between(cutoff - self.spread, cutoff - 1)


Recipe = Callable[[Draw], Array]


def _each(recipe: Callable[..., Array], *variants: tuple[Any, ...]) -> list[Recipe]:
    return [partial(recipe, *variant) for variant in variants]


def _crowd(better: int, crowd: Array, side: str, draw: Draw) -> Array:
    """Close scores across rank k, with the better ones before them, after them or among them."""
    leaders = draw.above(int(crowd.max(initial=draw.middle(True))), min(better, draw.n))
    crowd = crowd[: draw.n - len(leaders)]
    row = draw.below(int(crowd.min(initial=draw.middle(True))))
    if side == "after":
        return draw.plant(row, np.concatenate([crowd, leaders]), "spread")
    return draw.plant(row, np.concatenate([leaders, crowd]), "spread" if side == "before" else side)


def _plateau(better: str, tied: str, side: str, negative: bool, draw: Draw) -> Array:
    return _crowd(draw.count(better), np.full(draw.count(tied), draw.middle(negative)), side, draw)


def _coarse(dropped: int, crowded: str, side: str, draw: Draw) -> Array:
    """Scores that differ only in low bits. `dropped` counts them for 32 bits."""
    low_bits = min(max(dropped * draw.form.bits // 32, 2), draw.spread.bit_length() - 1)
    crowd = draw.middle() + draw.between(0, (1 << low_bits - 1) - 1, draw.count(crowded))
    return _crowd(draw.k // 2, crowd, side, draw)


def _ulp(step: int, winner_first: bool, negative: bool, draw: Draw) -> Array:
    """The last winner and the first loser are neighbours. At step 0 the difference carries through every digit."""
    pair = draw.middle(negative) + step + np.array([0, -1] if winner_first else [-1, 0])
    return _crowd(draw.k - 1, pair, "before" if winner_first else "after", draw)


def _digit(byte: int, draw: Draw) -> Array:
    """Scores that differ in one byte alone."""
    shift = min(byte * 8, draw.form.bits - 16) if draw.form.bits > 8 else 0
    return draw.middle() ^ draw.between(0, 255 if draw.form.bits > 8 else 63) << shift


def _few_values(levels: int, draw: Draw) -> Array:
    return draw.rng.choice(draw.real(draw.rng.standard_normal(levels)), draw.n)


def _clusters(winners: str, draw: Draw) -> Array:
    far = draw.most - draw.spread
    return draw.plant(~draw.between(far, far + 7), draw.between(far, far + 7, draw.count(winners)))


def _any_size(draw: Draw) -> Array:
    """Every exponent is as likely as any other."""
    return draw.between(1 << draw.form.mantissa, draw.most) ^ draw.between(-1, 0)


def _scaled(eighths: int, negative: bool, draw: Draw) -> Array:
    """A narrow band, from the smallest normal scores at 0 to the greatest at 8."""
    least = 1 << draw.form.mantissa
    low = least + (draw.most - draw.spread - least) // 8 * eighths
    ranks = draw.between(low, low + draw.spread)
    return ~ranks if negative else ranks


def _across_zero(draw: Draw) -> Array:
    least = 1 << draw.form.mantissa
    return draw.plant(~draw.above(least, draw.n), draw.above(least, draw.k // 2))


def _near_power(power: int, draw: Draw) -> Array:
    """Neighbours just above where a narrower float stops counting in ones."""
    if draw.form.floating:
        return draw.real(np.array([2.0**power])) - draw.between(0, 3)
    zero = ~draw.form.top if draw.form.unsigned else 0
    return zero + (1 << min(power, draw.form.bits - 2)) + draw.between(0, 3)


def _special(name: str, draw: Draw, count: int) -> Array:
    form = draw.form
    quiet_nan = form.inf | 1 << max(form.mantissa - 1, 0)
    if name == "any nan":
        payloads = draw.rng.choice([form.inf + 1, quiet_nan, quiet_nan + 1, form.top], count)
        return payloads ^ draw.between(-1, 0, count)
    if name == "either 0":
        return draw.between(-1, 0, count)
    rank = {"0": 0, "max": draw.most, "inf": form.inf, "nan": quiet_nan}[name.removeprefix("-")]
    return np.full(count, ~rank if name.startswith("-") else rank)


def _specials(name: str, amount: str, draw: Draw) -> Array:
    return draw.plant(draw.normal(), _special(name, draw, draw.count(amount)))


def _two_specials(common: str, rare: str, where: str, draw: Draw) -> Array:
    return draw.plant(_special(common, draw, draw.n), _special(rare, draw, max(draw.k // 2, 1)), where)


def _zeros_at_cutoff(draw: Draw) -> Array:
    planted = np.concatenate([draw.above(draw.middle(), draw.k // 2), _special("either 0", draw, 2 * draw.k)])
    return draw.plant(draw.below(draw.middle(True)), planted)


def _winners(where: str, draw: Draw) -> Array:
    return draw.plant(draw.below(draw.middle()), draw.above(draw.middle(), draw.k), where)


def _strided(stride: int, winning: bool, draw: Draw) -> Array:
    """One lane, or the columns that a sample would read, holds all the best scores or all the worst."""
    row = draw.below(draw.middle())
    lane = row[::stride]
    lane[:] = draw.above(draw.middle(), len(lane)) if winning else draw.middle(True)
    return row


def _unmasked(amount: str, where: str, draw: Draw) -> Array:
    return draw.plant(_special("-inf", draw, draw.n), draw.normal()[: draw.count(amount)], where)


def overflow(capacity: int) -> list[Recipe]:
    """Rows whose ties, or near ties, just fill a buffer of this size and just overflow it."""

    def recipe(extra: int, with_leaders: bool, side: str, tied: bool, draw: Draw) -> Array:
        better = draw.k // 2 if side != "after" else draw.k - 1
        count = max(capacity + extra - better * with_leaders, 1)
        crowd = np.full(count, draw.middle())
        if not tied:  # The best of the crowd comes last, where a full buffer drops it.
            crowd += np.arange(count) * min(count, draw.spread) // count
            crowd[-1] += 1
        return _crowd(better, crowd, side, draw)

    over = [(1, False, side, tied) for tied, side in product((True, False), ("after", "before", "scattered"))]
    exact = [(extra, with_leaders, "after", True) for extra, with_leaders in ((-1, False), (0, False), (0, True))]
    return _each(recipe, *over, *exact, (1, True, "after", True), (capacity // 8, False, "last", False))


VALUES: dict[str, list[Recipe]] = {
    "normal": [Draw.normal],
    "uniform": [lambda draw: draw.real(draw.rng.random(draw.n)), lambda draw: draw.real(-1 - draw.rng.random(draw.n))],
    "plateau": _each(
        _plateau,
        ("k/2", "2k", "scattered", False),
        ("k-1", "2", "after", False),
        ("k-1", "n/2", "scattered", True),
        ("0", "k+1", "before", False),
        ("k/2", "n/2", "after", False),
        ("k/2", "n", "before", True),
        ("1", "k-1", "scattered", False),
        ("k/2", "k", "last", False),
    ),
    "constant": [
        lambda draw: np.full(draw.n, draw.middle()),
        lambda draw: np.full(draw.n, draw.middle(True)),
        lambda draw: np.full(draw.n, 0),
    ],
    "few_values": _each(_few_values, (16,), (2,), (3,), (256,)),
    "coarse": [
        *_each(_coarse, (13, "k+1", "scattered"), (13, "n/2", "after"), (16, "n", "scattered"), (8, "2k", "before")),
        *_each(_coarse, (21, "n/2", "scattered"), (4, "n/2", "before")),
        *_each(_digit, (0,), (1,), (2,)),
    ],
    "ulp": [
        *_each(_ulp, (1, False, False), (1, True, False), (0, False, False), (0, True, True), (1, False, True)),
        *_each(_ulp, (2, False, True), (2, True, True)),
    ],
    "tails": [
        lambda draw: draw.real(draw.rng.standard_cauchy(draw.n)),
        lambda draw: draw.real(1 / np.square(np.square(1 - draw.rng.random(draw.n)))),
        lambda draw: draw.plant(draw.normal(), np.array([draw.most - 1, ~draw.most + 1])),
        *_each(_clusters, ("k-1",), ("k+1",)),
    ],
    "scales": [_any_size, _across_zero, *_each(_scaled, *product((0, 8), (False, True)), (2, True), (6, False))],
    "limits": [
        *_each(_specials, ("max", "k+1"), ("-max", "n-k/2"), ("-max", "n")),
        lambda draw: draw.most - draw.between(0, 2),
        lambda draw: draw.plant(np.full(draw.n, ~draw.most), np.full(draw.k, ~draw.most + 1)),
        *_each(_near_power, (24,), (53,)),
    ],
    "placement": [
        *_each(_winners, ("last",), ("first",), ("middle",), ("ends",), ("spread",)),
        *_each(_strided, (32, True), (1024, True), (16, False)),
        lambda draw: np.sort(draw.normal()),
        lambda draw: np.sort(draw.normal())[::-1],
    ],
    "zeros": [_zeros_at_cutoff, *_each(_two_specials, ("-0", "0", "last"), ("0", "-0", "first"), ("-0", "0", "first"))],
    "subnormals": [
        lambda draw: draw.between(-(1 << draw.form.mantissa), (1 << draw.form.mantissa) - 1),
        lambda draw: draw.plant(np.full(draw.n, 0), np.full(draw.k, 1)),
        lambda draw: draw.plant(np.full(draw.n, ~1), np.full(draw.k, ~0)),
    ],
    "infinities": [
        *_each(_specials, ("-inf", "n-k/2"), ("inf", "1"), ("inf", "k+1"), ("-inf", "n"), ("-inf", "n/2")),
        *_each(_two_specials, ("-inf", "-max", "middle"), ("max", "inf", "middle"), ("-inf", "inf", "scattered")),
    ],
    "nans": [
        *_each(_specials, ("nan", "1"), ("-nan", "1"), ("any nan", "k/2"), ("any nan", "2k"), ("nan", "n-k/2")),
        *_each(_specials, ("any nan", "n")),
        *_each(_two_specials, ("inf", "any nan", "middle"), ("any nan", "-inf", "middle")),
    ],
}
MASKED: list[Recipe] = [
    *_each(_unmasked, *product(("0", "1", "k/2", "k-1", "k", "k+1", "2k"), ("scattered",))),
    *_each(_unmasked, *product(("k/2", "n/2"), ("first", "last"))),
]
FLOATS_ONLY = ("subnormals", "infinities", "nans")
