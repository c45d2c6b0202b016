"""Samples, checked against the model and spooled to disk, so that memory holds one at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.problem import Problem, listing, nearest
from pytest_gpt.data.formats import UNNAMED, RawBytes, Values
from pytest_gpt.data.signature import Signature, Tensor, as_array
from pytest_gpt.data.sources import MOST_SAMPLES, Found, SampleSource
from pytest_gpt.data.values import is_packed, packed, unpacked
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.store.matched import Source

_POSITION = re.compile(r"(input|output)(?:_(\d+))?")


@dataclass(frozen=True)
class Sample:
    """`key` is the set's name and a digest of the inputs, so it finds the same sample in a pin."""

    key: str
    label: str
    shapes: dict[str, tuple[int, ...]]

    @property
    def part(self) -> str:
        return self.key.partition("/")[0]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def identity(self) -> str:
        """The same for samples with the same inputs, in either set."""
        return self.key.partition("/")[2].partition("-")[0]


@dataclass(frozen=True)
class Samples:
    source: Source
    items: list[Sample]
    archive: Archive

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return {name: array for name, array in self.archive[sample.key].items() if name in sample.shapes}

    def supplied(self, sample: Sample) -> dict[str, Array]:
        """The references that came with the sample."""
        arrays = self.archive[sample.key].items()
        return {name: array for name, array in arrays if name not in sample.shapes and not is_packed(name)}

    def values(self, sample: Sample) -> dict[str, Any]:
        """The sample as the user's functions get it: its inputs, its labels and the like."""
        arrays = self.archive[sample.key]
        return {**{name: array for name, array in arrays.items() if name in sample.shapes}, **unpacked(arrays)}


@dataclass(frozen=True)
class Bound:
    """One sample, ready to be stored. It is known by its `inputs`."""

    inputs: Arrays
    shapes: dict[str, tuple[int, ...]]
    others: Arrays


@dataclass(frozen=True)
class ForModel:
    """Binds samples that are each one call of the model."""

    signature: Signature
    spans: Mapping[str, Span]
    truths: Collection[str] = ()
    open_ended: bool = False
    """Whether a function of the user's may read keys that are neither inputs nor outputs."""

    def __call__(self, values: Values, label: str) -> Bound:
        signature = self.signature
        _require_truths(self.truths, values, label)
        own = {name: values[name] for name in values if name not in signature.inputs and self._is_own(name)}
        values = named({name: values[name] for name in values if name not in own}, signature, self.spans, label)
        values = signature.flat(values, label)
        inputs = signature.bind(values, label)
        supplied = {n: as_array(v, f'{label}: reference "{n}"') for n, v in values.items() if n not in inputs}
        others = {**supplied, **packed(own, label)}
        if signature.constants:  # They are part of the samples, so another value makes the pin stale.
            others |= packed({"(constants)": signature.constants}, label)
        return Bound(inputs, {name: array.shape for name, array in inputs.items()}, others)

    def _is_own(self, name: str) -> bool:
        known = (*self.signature.inputs, *self.signature.outputs, *self.signature.constants)
        is_known = name == UNNAMED or _POSITION.fullmatch(name) or any(f"{k}_".startswith(f"{name}_") for k in known)
        return name in self.truths or (self.open_ended and not is_known)


@dataclass(frozen=True)
class ForRun:
    """Binds the samples of a `run=`, which are the user's own affair."""

    truths: Collection[str]

    def __call__(self, values: Values, label: str) -> Bound:
        if UNNAMED in values or any(isinstance(value, RawBytes) for value in values.values()):
            raise Problem(
                f"{label} is an array without a name or a type, and run= takes a dict",
                'Give each sample as a dict, as in {"prompt": ...}, or as an .npz file.',
            )
        _require_truths(self.truths, values, label)
        arrays = packed(values, label)
        sizes = {name: (len(a.item()),) if a.dtype == object and not a.ndim else a.shape for name, a in arrays.items()}
        return Bound(arrays, {name.partition("/")[2]: size for name, size in sizes.items()}, {})


def _require_truths(truths: Collection[str], values: Values, label: str) -> None:
    for truth in truths:
        if values.get(truth) is None:
            advice = nearest(truth, filter(None, values)) if truth not in values and any(values) else ""
            raise Problem(f'{label} has no truth "{truth}" for the score', f"Give every sample one. {advice}".strip())


def spool(
    source: SampleSource, found: Iterable[Found], bind: Callable[[Values, str], Bound], scratch: Path, stack: ExitStack
) -> Samples:
    """Bind every sample. The archive stays open until `stack` closes."""
    what, name, path = source.what, source.name, scratch / f"{source.what}.zip"
    items: list[Sample] = []
    digests: list[str] = []
    repeats: Counter[str] = Counter()

    def entries() -> Iterator[tuple[str, Arrays]]:
        for index, (file, values) in enumerate(found):
            if index == MOST_SAMPLES:
                raise source.too_many()
            label = f"{'holdout ' if what == 'holdout' else ''}sample {index} ({file or name})"
            bound = bind(values, label)
            source.count_bytes(sum(map(_stored_bytes, [*bound.inputs.values(), *bound.others.values()])))
            identity = arrays_digest(bound.inputs)[:24]
            repeats[identity] += 1
            key = f"{what}/{identity}" + (f"-{repeats[identity]}" if repeats[identity] > 1 else "")
            items.append(Sample(key, label, bound.shapes))
            digests.append(identity + arrays_digest(bound.others))
            yield key, {**bound.inputs, **bound.others}

    write_archive(path, entries())
    return Samples(
        Source(name, digest(digests), len(items), digest(sorted(digests))), items, stack.enter_context(Archive(path))
    )


def _stored_bytes(array: Array) -> int:
    """Text takes four bytes for each character of its longest string."""
    if array.dtype == object:
        return 4 * array.size * max(map(len, array.flat), default=0)
    return array.nbytes


def is_repeat(key: str) -> bool:
    """Whether an earlier sample of its set has the same inputs."""
    return "-" in key


def named(values: Values, signature: Signature, spans: Mapping[str, Span], label: str) -> Values:
    """Give names to arrays that have only a position, and types to raw bytes."""
    known = {**signature.outputs, **signature.inputs}
    found: Values = {}
    for name, value in values.items():
        if name == UNNAMED:
            if len(signature.inputs) != 1:
                raise Problem(
                    f"{label} is one array without a name; the model takes {listing(list(signature.inputs))}",
                    "Give each sample as a dict or an .npz file with one array for each input.",
                )
            (name,) = signature.inputs
        elif name not in known and (position := _POSITION.fullmatch(name)):
            side = list(signature.inputs if position[1] == "input" else signature.outputs)
            index = int(position[2] or 0)
            name = side[index] if index < len(side) and (position[2] or len(side) == 1) else name
        if name in found:
            raise Problem(f'{label} gives "{name}" twice', "Remove one of the two.")
        if isinstance(value, RawBytes) and name in known:
            value = _from_bytes(value.content, known[name], spans.get(name), f'{label}: "{name}"')
        found[name] = value
    return found


def _from_bytes(content: bytes, tensor: Tensor, span: Span | None, where: str) -> Array:
    """A raw file takes the model's shape with one free axis worked out, or else the `opt` of `shapes`."""
    count, rest = divmod(len(content), tensor.dtype.itemsize)
    shape = [-1 if size is None else size for size in tensor.shape] if tensor.shape is not None else [-1, -1]
    if shape.count(-1) > 1 and span:
        shape = span.opt
    fixed = math.prod(size for size in shape if size != -1)
    fits = count == fixed if -1 not in shape else shape.count(-1) == 1 and count > 0 and count % fixed == 0
    if rest or not fits or tensor.dtype.kind == "O":
        raise Problem(
            f"{where} has {len(content):,} raw bytes, which do not settle a {tensor.dtype.name} array of {tensor}",
            "Check the file's type. With several free axes, give the shape as the opt of shapes=, or use .npy.",
        )
    return np.frombuffer(content, tensor.dtype).reshape(shape)
