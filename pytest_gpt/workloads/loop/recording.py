"""A loop's calls of one part: all of them counted, and a bounded few of each kind kept on disk."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.state import peeked
from pytest_gpt.limits.latency import Latency
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.workloads.traffic import is_selected, selects_nothing

KEPT_OF_A_KIND = 24
KEPT_BYTES = 256 << 20
"""For one part. The smallest and the largest call of each kind, and one more, stay whatever their size."""

_MOST_KINDS = 8

Shapes = dict[str, tuple[int, ...]]


@dataclass(eq=False)
class KeptCall:
    sample: Sample
    number: int
    """Among the part's calls for that sample, from 0."""
    shapes: Shapes
    bytes: int
    path: Path

    def __post_init__(self) -> None:
        self.sampling_key = zlib.crc32(f"{self.number} {self.sample.key} {self.number * 2654435761}".encode())
        """The lowest are kept: a fair draw, and the same in every run and in any order of the samples."""

    @property
    def shape(self) -> str:
        return ",".join(dict.fromkeys("x".join(map(str, shape)) or "scalar" for shape in self.shapes.values()))

    @property
    def label(self) -> str:
        return f"call {self.number} of {self.sample.label}"

    def rank(self) -> tuple[int, int]:
        return self.bytes, self.sampling_key

    def inputs(self) -> Arrays:
        with Archive(self.path) as archive:
            return archive["call"]


@dataclass
class Kind:
    """Calls that are alike, as those for the first token are, or those for each later one."""

    selections: frozenset[str]
    count: int = 0
    """In `data`."""
    drawn: list[KeptCall] = field(default_factory=list)
    """Of `data` alone."""
    ends: list[KeptCall] = field(default_factory=list)
    """The smallest and the largest, holdout included."""

    def kept(self) -> list[KeptCall]:
        return sorted({*self.drawn, *self.ends}, key=KeptCall.rank)


class Recording:
    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="calls-", dir=scratch))
        self._kinds: dict[object, Kind] = {}
        self._seen = 0
        self.least: Shapes = {}
        self.greatest: Shapes = {}

    @property
    def kinds(self) -> list[Kind]:
        """Those that `data` has, commonest first."""
        return sorted((kind for kind in self._kinds.values() if kind.count), key=lambda k: (-k.count, k.ends[0].rank()))

    def kept(self) -> Iterator[KeptCall]:
        for kind in self._kinds.values():
            yield from kind.kept()

    def add(self, sample: Sample, number: int, inputs: Arrays, selections: frozenset[str]) -> None:
        shapes = {name: array.shape for name, array in inputs.items()}
        self._widen(shapes)
        self._seen += 1
        size = sum(array.nbytes for array in inputs.values())
        call = KeptCall(sample, number, shapes, size, self._folder / f"{self._seen}.zip")
        before = set(self.kept())
        kind = self._kind(shapes, selections)
        kind.ends = [extreme([*kind.ends, call], key=KeptCall.rank) for extreme in (min, max)]
        if sample.split == "data":
            kind.count += 1
            kind.drawn = sorted([*kind.drawn, call], key=lambda one: one.sampling_key)[:KEPT_OF_A_KIND]
        while sum(one.bytes for one in self.kept()) > KEPT_BYTES:
            fullest = max(self._kinds.values(), key=lambda other: sum(one.bytes for one in other.drawn[1:]))
            if len(fullest.drawn) < 2:
                break
            fullest.drawn.pop()
        after = set(self.kept())
        for dropped in before - after:
            dropped.path.unlink()
        if call in after:
            write_archive(call.path, [("call", peeked(inputs))])

    def _kind(self, shapes: Shapes, selections: frozenset[str]) -> Kind:
        """By the inputs that a call has, and by which of their axes are empty or have one entry."""
        pattern = frozenset((name, tuple(min(size, 2) for size in shape)) for name, shape in shapes.items())
        key: object = selections, pattern
        if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            key = selections, frozenset(shapes)
        return self._kinds.setdefault(key, Kind(selections))

    def _widen(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            least = self.least.setdefault(name, shape)
            greatest = self.greatest.setdefault(name, shape)
            if len(shape) != len(least):
                raise Problem(
                    f'input "{name}" has rank {len(shape)}, and had rank {len(least)} in an earlier call',
                    "Give an input the same rank in every call.",
                )
            self.least[name] = tuple(map(min, least, shape))
            self.greatest[name] = tuple(map(max, greatest, shape))


class Recorder:
    """The calls of one pass over all samples."""

    def __init__(self, recordings: dict[str, Recording], selections: Mapping[str, Latency]) -> None:
        self.recordings = recordings
        self._selections = selections
        self._numbers: dict[str, int] = {}
        self._sample: Sample | None = None
        self.samples = 0

    def add(self, sample: Sample, part: str, inputs: Arrays) -> None:
        if sample is not self._sample:
            self._sample = sample
            self._numbers = {}
            self.samples += 1
        number = self._numbers[part] = self._numbers.get(part, -1) + 1
        label = f"call {number} of {sample.label}"
        chosen = (name for name, latency in self._selections.items() if is_selected(latency, part, inputs, label))
        self.recordings[part].add(sample, number, inputs, frozenset(chosen))

    def require_every_call(self, run: str, first: Sample, count: int) -> None:
        for part, recording in self.recordings.items():
            if not recording.kinds:
                raise Problem(
                    f'{run} never calls the part "{part}", from {first.label} on, so nothing would check it',
                    "Add samples that reach it to data=, or remove the part.",
                )
        kinds = [kind for recording in self.recordings.values() for kind in recording.kinds]
        for name, latency in self._selections.items():
            if not any(name in kind.selections for kind in kinds):
                shapes = listing(list(dict.fromkeys(call.shape for kind in kinds for call in kind.ends)))
                raise selects_nothing(name, latency, first.label, count, shapes)
