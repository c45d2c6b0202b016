"""Knowing a user's function by what it does: a rule's losses on fixed perturbations of the references.

Pins store these losses, so the perturbations and their order are part of the format. Add new ones at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import RuleSpec

_SCALES = [10 ** (half / 2) for half in range(-12, 5)]
_FEW_SCALES = [1e-3, 1e-1, 1e1]
_SLABS = {-1: 8, 0: 4}
"""By axis: into how many parts it is cut, to see whether the rule still looks at each."""
_FLIGHTS, _STEPS = 8, 10
_FEW_FLOATS = 256

Pair = tuple[Arrays, Arrays]
"""A sample's inputs and its references."""


def spec(rule: Rule, samples: Sequence[Pair]) -> RuleSpec:
    if not rule.has_function or not samples:
        return rule.spec()
    columns = zip(*(list(_losses(rule, *sample)) for sample in samples), strict=True)
    return replace(rule.spec(), probes=" ".join(f"{sum(column) / len(column):.4g}" for column in columns))


def repeatable_spec(rule: Rule, samples: Sequence[Pair]) -> tuple[RuleSpec, bool]:
    """For a pin, and whether the rule repeats. One that does not could later seem weaker by chance, so it holds NaN."""
    first = spec(rule, samples)
    return (first, True) if first == spec(rule, samples) else (replace(first, probes="nan"), False)


def with_noise(references: Arrays, scale: float) -> Arrays:
    errors = {name: _Errors(array) for name, array in references.items()}
    return {name: one.added(scale * one.noise) for name, one in errors.items()}


def _losses(rule: Rule, inputs: Arrays, references: Arrays) -> Iterator[float]:
    """First how much the rule looks at, then its loss on each perturbation."""
    yield float(sum(array.size for array in judging.subjects(rule, references, inputs).values()))

    def loss(outputs: Arrays) -> float:
        try:
            return sum(finding.loss for finding in judging.apply(rule, outputs, references, inputs))
        except Problem:  # A function that cannot digest an error does not pass it.
            return math.inf

    errors = {name: _Errors(array) for name, array in sorted(references.items())}
    yield from map(loss, _perturbed(references, errors))
    coarse = {name: one for name, one in errors.items() if one.is_coarse}
    for flight in range(_FLIGHTS):
        steps = range(flight * _STEPS, (flight + 1) * _STEPS) if coarse else ()
        yield sum(loss({**references, **{name: one.stepped(step) for name, one in coarse.items()}}) for step in steps)


def _perturbed(references: Arrays, errors: Mapping[str, _Errors]) -> Iterator[Arrays]:
    for scale in _SCALES:
        yield {name: one.added(scale * one.noise) for name, one in errors.items()}
        yield {name: one.multiplied(scale * one.noise) for name, one in errors.items()}
    for scale in _FEW_SCALES:
        yield {name: one.added(scale) for name, one in errors.items()}
        yield {name: one.multiplied(scale) for name, one in errors.items()}
    for axis, count in _SLABS.items():
        for index in range(count):
            yield {name: one.added(one.noise * one.slab(axis, index, count)) for name, one in errors.items()}
    for name, one in errors.items():
        yield {**references, name: one.added(one.noise)}


class _Errors:
    """Floats move by a share of their usual size. Of any other type, that share of the elements is replaced."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._is_float = "float" in array.dtype.name or array.dtype.kind == "c"
        # RandomState's numbers are the same in every NumPy.
        self.noise = np.random.RandomState(0).uniform(-1, 1, array.shape).astype(np.float32)
        sizes = (
            np.abs(array.reshape(-1)[:: max(1, array.size // 10_000)]).astype(np.float64) if self._is_float else None
        )
        usable = sizes[np.isfinite(sizes) & (sizes > 0)] if sizes is not None else np.zeros(0)
        self._usual = float(np.median(usable)) if usable.size else 1.0

    def added(self, share: Array | float) -> Array:
        with np.errstate(all="ignore"):
            return self._as_it_was(self._array + share * self._usual) if self._is_float else self._replaced(share)

    def multiplied(self, share: Array | float) -> Array:
        if not self._is_float:
            return self._replaced(share, by=max(1, int(np.abs(share).max(initial=0))))
        with np.errstate(all="ignore"):
            return self._as_it_was(self._array + self._array * share)

    @property
    def is_coarse(self) -> bool:
        """Whether noise gives it errors of only a few sizes, between which a bound could move unseen."""
        return self._array.dtype.kind in "iu" or (self._is_float and self._array.size < _FEW_FLOATS)

    def stepped(self, step: int) -> Array:
        """Every element moved alike, a little further with each step."""
        if self._is_float:
            return self.added(10 ** (step / 10 - 6))
        return self._replaced(2, by=min(max(step + 1, round(1.125**step)), np.iinfo(self._array.dtype).max // 2))

    def slab(self, axis: int, index: int, count: int) -> Array:
        if not self._array.ndim:
            return np.asarray(index == 0)
        length, shape = self._array.shape[axis], [1] * self._array.ndim
        shape[axis] = length
        return np.asarray(np.arange(length) * count // max(length, 1) == index).reshape(shape)

    def _as_it_was(self, moved: Array) -> Array:
        """In its own type, with what was or has become infinite left alone."""
        narrow = np.asarray(moved).astype(self._array.dtype)
        return np.where(np.isfinite(narrow), narrow, self._array).astype(self._array.dtype, copy=False)

    def _replaced(self, share: Array | float, by: int = 1) -> Array:
        array, chosen = self._array, (self.noise * 1000) % 1 < np.abs(share)
        if array.dtype.kind in "iu":
            other = np.where(array >= by, array - array.dtype.type(by), array + array.dtype.type(by))
        else:
            other = ~array if array.dtype.kind == "b" else np.asarray(array + " x", dtype=object)
        return np.where(chosen, other, array).astype(array.dtype)
