"""`data=` and `holdout=`, written to disk sample by sample, so that memory holds one at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.progress import Progress, tracked
from pytest_gpt.core.rows_in_call import RowsInCall
from pytest_gpt.data import tables
from pytest_gpt.data.formats import Values
from pytest_gpt.data.nesting import is_on_a_gpu
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.data.rows import EncodedCall, RowReader
from pytest_gpt.data.samples import Bound, Sample, Samples
from pytest_gpt.data.sources import MOST_SAMPLES, Found, SampleSource
from pytest_gpt.data.values import packed
from pytest_gpt.store.arrays import Archive, archive_writer
from pytest_gpt.store.matched import Source

Bind = Callable[[Values, str], Bound]


@dataclass
class DeclaredSets:
    data: object
    holdout: object
    paths: Paths
    truths: Collection[str]
    needs_columns: bool
    """Whether a function of the user's may read any column of `Rows`."""
    pinned_calls: Callable[[str], RowCalls | None]
    """By the name of a set."""
    progress: Progress
    stack: ExitStack
    """The archives stay open until it closes."""

    @cached_property
    def first(self) -> Values:
        """A sample from which to learn how the model is called."""
        rows = self._rows
        if rows:
            return next(rows.encoded(rows.deal(rows.keys[:1], None))).values
        head = next(self._found)
        self._found = itertools.chain([head], self._found)
        return head[1]

    def spool(self, bind: Bind) -> tuple[Samples, Samples | None]:
        share = self._share()
        if share is not None and self._rows:
            is_held_out = _is_held_out(self._rows.keys, share)
            _require_both_sides(share, int(is_held_out.sum()), len(is_held_out), "row")
            data = self._spool_rows("data", self._rows, self._rows.keys[~is_held_out], bind)
            return data, self._spool_rows("holdout", self._rows, self._rows.keys[is_held_out], bind)
        if share is not None:
            return self._split_samples(bind, share)
        if self._rows:
            data = self._spool_rows("data", self._rows, self._rows.keys, bind)
        else:
            data = self._spool_samples(self._source, self._found, bind)
        if self.holdout is None:
            return data, None
        source = SampleSource("holdout", self.holdout, self.paths)
        if not source.rows:
            return data, self._spool_samples(source, iter(source), bind)
        rows = RowReader(source.rows, "holdout", self.truths)
        return data, self._spool_rows("holdout", rows, rows.without(self._rows) if self._rows else rows.keys, bind)

    @cached_property
    def _source(self) -> SampleSource:
        return SampleSource("data", self.data, self.paths)

    @cached_property
    def _found(self) -> Iterator[Found]:
        return iter(self._source)

    @cached_property
    def _rows(self) -> RowReader | None:
        return RowReader(self._source.rows, "data", self.truths) if self._source.rows else None

    def _share(self) -> float | None:
        if not isinstance(self.holdout, Real):
            return None
        if not 0 < float(self.holdout) < 1:
            raise Problem(
                f"holdout: the share {self.holdout!r} is not between 0 and 1",
                "Write holdout=0.3 to set 30% of data aside, or give samples.",
            )
        return float(self.holdout)

    def _spool_samples(self, source: SampleSource, found: Iterator[Found], bind: Bind) -> Samples:
        spool = _Spool(source.what, self.paths, self.stack)
        for label, values, bound in _bound(source, found, bind):
            spool.add(label, values, bound)
        return spool.finished(source.name)

    def _split_samples(self, bind: Bind, share: float) -> tuple[Samples, Samples]:
        data, holdout = (_Spool(split, self.paths, self.stack) for split in ("data", "holdout"))
        for label, values, bound in _bound(self._source, self._found, bind):
            key = np.uint64(int(arrays_digest(bound.inputs)[:16], 16))
            side = holdout if _is_held_out(key, share) else data
            side.add(label, values, bound)
        _require_both_sides(share, len(holdout.items), len(data.items) + len(holdout.items), "sample")
        return data.finished(self._source.name), holdout.finished(self._source.name)

    def _spool_rows(self, split: str, rows: RowReader, keys: Array, bind: Bind) -> Samples:
        spool = _Spool(split, self.paths, self.stack)
        dealt = rows.deal(keys, self.pinned_calls(split))
        for call in tracked(self.progress, f"encoding the {split}", rows.encoded(dealt), len(dealt.sizes)):
            bound = bind(call.values, str(call.rows))
            columns = _other_columns(call) if self.needs_columns else {}
            spool.add(str(call.rows), call.values, bound, call.rows, columns)
        samples = spool.finished(rows.name)
        source = replace(samples.source, count=len(keys), rows=arrays_digest({"": keys})[:16])
        return replace(samples, source=source, row_calls=dealt, warnings=tuple(rows.warnings))


class _Spool:
    """One set, while it is written."""

    def __init__(self, split: str, paths: Paths, stack: ExitStack) -> None:
        self.items: list[Sample] = []
        self._split = split
        self._path = paths.scratch / f"{split}.zip"
        self._stack = stack
        self._writing = stack.enter_context(ExitStack())
        self._write = self._writing.enter_context(archive_writer(self._path))
        self._digests: list[str] = []
        self._repeats: Counter[str] = Counter()

    def add(
        self, label: str, values: Values, bound: Bound, rows: RowsInCall | None = None, columns: Arrays | None = None
    ) -> None:
        """`columns` are stored for the scores to read. They are in no digest, since an index is among them."""
        identity = arrays_digest(bound.inputs)[:24]
        key = f"{self._split}/{identity}"
        self._repeats[identity] += 1
        if self._repeats[identity] > 1:
            key += f"-{self._repeats[identity]}"
        self.items.append(Sample(key, label, bound.shapes, _on_device(values, bound), rows))
        self._digests.append(identity + arrays_digest(bound.others))
        self._write(key, {**bound.inputs, **(columns or {}), **bound.others})

    def finished(self, name: str) -> Samples:
        self._writing.close()
        source = Source(name, digest(self._digests), len(self.items), digest(sorted(self._digests)))
        del self._write  # It holds an index as large as the archive's own.
        return Samples(source, self.items, self._stack.enter_context(Archive(self._path)))


def _bound(source: SampleSource, found: Iterator[Found], bind: Bind) -> Iterator[tuple[str, Values, Bound]]:
    noun = "holdout sample" if source.what == "holdout" else "sample"
    for index, (file, values) in enumerate(found):
        if index == MOST_SAMPLES:
            raise source.too_many()
        label = f"{noun} {index} ({file or source.name})"
        bound = bind(values, label)
        source.count_bytes(sum(map(_stored_bytes, [*bound.inputs.values(), *bound.others.values()])))
        yield label, values, bound


def _is_held_out(keys: Array | np.uint64, share: float) -> Array:
    """Keys are spread evenly over 64 bits, so each one's side depends on nothing else."""
    return np.asarray(keys / 2.0**64 < share)


def _require_both_sides(share: float, held_out: int, count: int, noun: str) -> None:
    if held_out in (0, count):
        empty = "the holdout" if held_out == 0 else "data"
        raise Problem(
            f"holdout: a share of {share:g} of {counted(count, noun)} leaves none for {empty}",
            f"Add {noun}s, or choose another share.",
        )


def _other_columns(call: EncodedCall) -> Arrays:
    """Those that can be stored. One of images, say, is of use only to `encode`."""
    arrays: dict[str, Array] = {}
    for name, cells in call.columns.items():
        if name not in call.values:
            with suppress(Problem):
                arrays |= packed({name: list(map(tables.storable, cells))}, "")
    return arrays


def _on_device(values: Values, bound: Bound) -> frozenset[str]:
    """An array that came under another name, such as its position, is taken to stand for all that have no match."""
    there = {name for name, value in values.items() if is_on_a_gpu(value)}
    if there - bound.shapes.keys():
        there |= bound.shapes.keys() - values.keys()
    return frozenset(there & bound.shapes.keys())


def _stored_bytes(array: Array) -> int:
    """An array's size in the archive. There each string takes four bytes for each character of the longest one."""
    if array.dtype == object:
        return 4 * array.size * max(map(len, array.flat), default=0)
    return array.nbytes
