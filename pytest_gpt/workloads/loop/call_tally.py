"""Which calls a run makes, and how a pin's references keep that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import digest
from pytest_gpt.limits.accuracy.metrics import is_float
from pytest_gpt.store.arrays import Archive, dtype_named
from pytest_gpt.workloads.traffic import CallMix, WeightedCall

_TALLY = "calls/"
_TIMED = "timed/"
_KEPT_BYTES = 1 << 16
"""Of one input that is no float."""


@dataclass(frozen=True)
class Tally:
    """One sample's calls, by part and shape, in any order: a run may call from several threads."""

    count: int
    digest: str


class CallCounter:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()

    def add(self, part: str, inputs: Arrays) -> None:
        self._calls[str([part, sorted((name, array.shape) for name, array in inputs.items())])] += 1

    def tally(self) -> Tally:
        return Tally(self._calls.total(), digest(self._calls)[:16])


def entries(tallies: Mapping[str, Tally], timed: CallMix) -> Iterator[tuple[str, Arrays]]:
    """For the archive of references: each sample's tally, and the calls that are timed in place of a run."""
    for key, tally in tallies.items():
        yield _TALLY + key, {"count": np.array(tally.count), "digest": np.array(tally.digest)}
    for number, step in enumerate(timed):
        entry = {"part": np.array(step.part), "weight": np.array(step.weight)}
        for name, array in step.inputs().items():
            # A cache is large and its values cost no time. Lengths and positions are small, and must fit each other.
            if is_float(array) or array.nbytes > _KEPT_BYTES:
                entry[f"shape/{name}"] = np.array([array.dtype.name, *map(str, array.shape)])
            else:
                entry[f"input/{name}"] = array
        yield f"{_TIMED}{number}", entry


def pinned_tally(references: Archive, sample_key: str) -> Tally | None:
    if _TALLY + sample_key not in references.entries:
        return None
    entry = references[_TALLY + sample_key]
    return Tally(int(entry["count"]), str(entry["digest"]))


def pinned_run(references: Archive, today: CallMix) -> CallMix:
    """The calls that were timed when the pin was made. Inputs that were kept as shapes get today's values."""
    steps = []
    for key in references.entries:
        if key.startswith(_TIMED):
            entry = references[key]
            part = str(entry["part"])
            alike = [step.inputs() for step in today if step.part == part]
            steps.append(WeightedCall(part, _inputs_of(entry, alike).copy, float(entry["weight"])))
    return tuple(steps)


def _inputs_of(entry: Arrays, alike: list[Arrays]) -> dict[str, Array]:
    inputs = {}
    for key, stored in entry.items():
        kind, _, name = key.partition("/")
        if kind == "input":
            inputs[name] = stored
        elif kind == "shape":
            dtype = dtype_named(stored[0])
            shape = tuple(map(int, stored[1:]))
            values = next((call[name] for call in alike if name in call and call[name].size), np.zeros(1))
            inputs[name] = np.resize(values, shape).astype(dtype)
    return inputs
