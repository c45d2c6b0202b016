"""Every way in which a reference is broken on purpose, to see what a tolerance or a score makes of it.

    way                 what it gives                              what it is for
    zeros               all zeros                                  a tolerance that passes them is refused
    DECOYS              four plain faults in a float output        a tolerance that passes one gets a warning
    like                nonsense of the same shapes and types      a score or a loop that passes it is refused
    constant_answers    rows to give as the answer to everything   a score that passes one is refused
    swapped_rows        a share of the rows in other places        a score's probes, and the warning of too few rows
    Perturber           errors of known sizes                      the probes of tolerances and of scores

Pins store the probes, so `swapped_rows` and `Perturber` must keep their results to the digit.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.limits.accuracy import metrics
from pytest_gpt.limits.accuracy.score import RowList, is_same_row

TRIES = 2
"""Nonsense can pass a small set by chance, so it must pass this often."""

_HUGE = 30
"""An element is huge if it is within this factor of the largest. Box corners, unlike a mask, are not all equal."""
_DWARFED = 150
"""How far the huge elements must be above the others. Any output has some small elements that do not matter."""
_LEAST_DWARFED_SHARE = 0.05
"""Fewer small elements than this are values that happen to be near zero."""
_LARGEST_PROBABILITY = 1
"""An output that stays within this may hold probabilities, whose small ones do not matter."""
_ROWS_TO_SHOW_A_CONSTANT = 4
"""Fewer rows may agree by chance."""

_COMMON_ANSWERS = 4
_ROWS_TO_SWAP_WITH = 7
_FEW_FLOATS = 256


def zeros(references: Arrays) -> Arrays:
    """All zeros, with empty strings for text."""
    return {name: np.full_like(array, "" if metrics.is_text(array) else 0) for name, array in references.items()}


def like(outputs: Arrays, rng: np.random.Generator) -> Arrays:
    """Nonsense with the names, shapes and types of these outputs."""
    return {name: _nonsense(array, rng) for name, array in outputs.items()}


def _nonsense(array: Array, rng: np.random.Generator) -> Array:
    if metrics.is_float(array):
        # A loop feeds nonsense back, and without a bound it would grow until it overflows.
        bound = 1e4 if array.itemsize <= 2 else 1e30
        wide = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0).clip(-bound, bound)
        # The mean doubles, so that an output which is itself a loss gets worse.
        middle = 2 * wide.sum() / max(1, wide.size)
        reach = 4 * (np.abs(wide).max(initial=0) or 1)
        values = rng.uniform(middle - reach, middle + reach, array.shape)
        return np.asarray(values).astype(array.dtype)
    if metrics.is_integer(array):
        end = max(2, int(array.max(initial=0)) + 1)
        return np.asarray(rng.integers(0, end, array.shape)).astype(array.dtype)
    if array.dtype == object:
        return _other_text(array)
    return np.asarray(rng.random(array.shape) < 0.5).astype(array.dtype)


def _other_text(array: Array) -> Array:
    return np.asarray(array + " x", dtype=object)


@dataclass(frozen=True)
class FloatOutput:
    """One float output of one sample, from which decoys are made."""

    array: Array
    input_rows: int | None
    """The length of the inputs' first axis."""
    others: list[Array]
    """The same output of other samples, cut or repeated to this shape. A batch needs none."""

    @property
    def is_batch(self) -> bool:
        return self.array.ndim > 0 and len(self.array) == self.input_rows and self.input_rows > 1

    @property
    def peers(self) -> Array:
        """The rows to compare: those of a batch, or else this output and the other samples'."""
        if self.is_batch:
            return self.array
        return np.stack([self.array, *self.others])


def huge_or_constant_only(output: FloatOutput) -> Array | None:
    """Zero all but what swamps a loss over the whole output, as a mask does. None if it has no such elements."""
    array = output.array
    peers = output.peers
    sizes = np.abs(np.nan_to_num(array, posinf=0, neginf=0))
    kept = np.isinf(array)
    if len(peers) >= _ROWS_TO_SHOW_A_CONSTANT:
        kept = kept | (peers == peers[0]).all(axis=0)
    huge = sizes >= sizes.max() / _HUGE
    small = sizes[~huge & (sizes > 0)]
    could_be_dwarfed = sizes.max() > _LARGEST_PROBABILITY and small.size > array.size * _LEAST_DWARFED_SHARE
    if could_be_dwarfed and np.median(small) < np.median(sizes[huge] / _DWARFED):
        kept = kept | huge
    if not sizes[kept].any():
        return None
    return np.where(kept, array, 0)


def _mixed_up(output: FloatOutput) -> Array | None:
    if output.is_batch:
        return np.roll(output.array, 1, axis=0)
    return next(iter(output.others), None)


def _mean_row(output: FloatOutput) -> Array | None:
    with np.errstate(all="ignore"):
        mean = np.broadcast_to(output.peers.mean(axis=0, dtype=np.float64), output.array.shape)
    return np.where(np.isfinite(mean) & np.isfinite(output.array), mean, output.array)


def _shifted(output: FloatOutput) -> Array | None:
    """Only where a row has one score. Among a row's several, a shift may change no decision."""
    peers = output.peers
    if output.array.size != (output.input_rows or 1) or not np.isfinite(peers).all():
        return None
    return np.asarray(output.array + np.ptp(peers))


@dataclass(frozen=True)
class Decoy:
    """A plainly broken output. A tolerance that passes it is blind to that kind of fault."""

    make: Callable[[FloatOutput], Array | None]
    """It returns None where the fault does not apply."""
    description: str
    advice: str
    keeps_order: bool = False
    """Whether the scores still rank as they did, so that it is no fault where only their order is judged."""


_BY_ELEMENT = 'add Tolerance("l0", ..., atol=...) with an atol below the differences that matter'
DECOYS = [
    Decoy(huge_or_constant_only, "with all but its huge or constant elements zeroed", _BY_ELEMENT),
    Decoy(
        _mixed_up,
        "with its rows or samples mixed up",
        f"lower the threshold, use more varied samples, or {_BY_ELEMENT}",
    ),
    Decoy(_mean_row, "with the mean row in place of every row", f"lower the threshold, or {_BY_ELEMENT}"),
    Decoy(
        _shifted,
        "with every score shifted past all the others",
        "add lInf, or judge the decisions through on=",
        keeps_order=True,
    ),
]


def constant_answers(rows: RowList, truth: RowList) -> RowList:
    """The rows that would score best if one of them were the answer to everything: common, extreme, mean or empty."""
    first = rows[0]
    if isinstance(first, np.ndarray) and first.dtype.kind in "fiub":
        same_shape = [row for row in rows if np.shape(row) == first.shape]
        mean = np.asarray(sum(row / len(same_shape) for row in same_shape)).astype(first.dtype)
        extremes = [min(same_shape, key=np.sum), max(same_shape, key=np.sum)]
        return [np.zeros_like(first), mean, *extremes, *rows[:_COMMON_ANSWERS]]
    if not all(isinstance(row, str | int | float) for row in rows):
        return rows[:_COMMON_ANSWERS]
    same_type = [row for row in (*rows, *truth) if type(row) is type(first)]
    answers = [row for row, _ in Counter(same_type).most_common(_COMMON_ANSWERS)]
    answers += [min(same_type), max(same_type)]
    if isinstance(first, float):
        answers.append(sum(same_type) / len(same_type))
    empty = type(first)()
    return [*answers, empty]


def swapped_rows(rows: RowList, share: float, seed: int) -> RowList:
    """A copy in which this share of the rows is replaced by other rows. At 1, the same rows all change places."""
    order = np.random.RandomState(seed).permutation(len(rows)).tolist()
    swapped = list(rows)
    if share == 1 or not rows:
        for place, other in zip(order, order[1:] + order[:1], strict=True):
            swapped[place] = rows[other]
        return swapped
    for at in range(math.ceil(share * len(rows))):
        place = order[at]
        # Labels repeat, so look a little further for one that differs.
        for step in range(1, _ROWS_TO_SWAP_WITH + 1):
            other = rows[order[(at + step) % len(rows)]]
            if not is_same_row(other, rows[place]):
                swapped[place] = other
                break
    return swapped


def with_noise(references: Arrays, scale: float) -> Arrays:
    """With fixed noise of up to `scale` times each output's usual size."""
    perturbers = {name: Perturber(array) for name, array in references.items()}
    return {name: one.added(scale * one.noise) for name, one in perturbers.items()}


class Perturber:
    """Gives one array errors of a chosen size, the same each time.

    Floats move by a share of their usual size. Of any other type, that share of the elements is replaced.
    """

    def __init__(self, array: Array) -> None:
        self._array = array
        self._is_float = metrics.is_float(array) or array.dtype.kind == "c"
        self._usual = _usual_size(array) if self._is_float else 1.0
        # RandomState's numbers are the same in every NumPy.
        self.noise = np.random.RandomState(0).uniform(-1, 1, array.shape).astype(np.float32)

    def added(self, share: Array | float) -> Array:
        """With an error that is a share of the array's usual size."""
        with np.errstate(all="ignore"):
            if not self._is_float:
                return self._replaced(share)
            return self._in_own_type(self._array + share * self._usual)

    def multiplied(self, share: Array | float) -> Array:
        """With an error that is a share of each element's own size."""
        if not self._is_float:
            return self._replaced(share, by=max(1, int(np.abs(share).max(initial=0))))
        with np.errstate(all="ignore"):
            return self._in_own_type(self._array + self._array * share)

    @property
    def is_coarse(self) -> bool:
        """Whether noise gives it errors of only a few sizes, between which a bound could move unseen."""
        return metrics.is_integer(self._array) or (self._is_float and self._array.size < _FEW_FLOATS)

    def stepped(self, step: int) -> Array:
        """With every element moved alike, a little further with each step."""
        if self._is_float:
            return self.added(10 ** (step / 10 - 6))
        distance = max(step + 1, round(1.125**step))
        return self._replaced(2, by=min(distance, np.iinfo(self._array.dtype).max // 2))

    def slab(self, axis: int, index: int, count: int) -> Array:
        """A mask for one of `count` equal pieces along an axis."""
        if not self._array.ndim:
            return np.asarray(index == 0)
        length = self._array.shape[axis]
        shape = [1] * self._array.ndim
        shape[axis] = length
        return np.asarray(np.arange(length) * count // max(length, 1) == index).reshape(shape)

    def _in_own_type(self, moved: Array) -> Array:
        """An element that was or has become infinite is left as it was."""
        narrow = np.asarray(moved).astype(self._array.dtype)
        return np.where(np.isfinite(narrow), narrow, self._array).astype(self._array.dtype, copy=False)

    def _replaced(self, share: Array | float, by: int = 1) -> Array:
        array = self._array
        # The noise's later digits choose the elements, since `share` may itself be a multiple of the noise.
        chosen = (self.noise * 1000) % 1 < np.abs(share)
        if metrics.is_integer(array):
            other = np.where(array >= by, array - array.dtype.type(by), array + array.dtype.type(by))
        elif array.dtype.kind == "b":
            other = ~array
        else:
            other = _other_text(array)
        return np.where(chosen, other, array).astype(array.dtype)


def _usual_size(array: Array) -> float:
    """The median size of the elements that are finite and not zero, from about 10,000 of them."""
    some = array.reshape(-1)[:: max(1, array.size // 10_000)]
    sizes = np.abs(some).astype(np.float64)
    usable = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not usable.size:
        return 1.0
    return float(np.median(usable))
