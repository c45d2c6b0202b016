"""Samples, checked against the model and spooled to disk, so that memory holds one at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_gpt.core.identity import arrays_digest, digest
from pytest_gpt.core.matched import Source, Span
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data.formats import UNNAMED, RawBytes, Values
from pytest_gpt.data.signature import Signature, Tensor, as_array
from pytest_gpt.data.sources import Found, SampleSource
from pytest_gpt.store.arrays import Archive, write_archive

MOST_SAMPLES = 1_000_000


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
        return {name: array for name, array in self.archive[sample.key].items() if name not in sample.shapes}


def spool(
    source: SampleSource,
    found: Iterable[Found],
    signature: Signature,
    spans: Mapping[str, Span],
    scratch: Path,
    stack: ExitStack,
) -> Samples:
    """Bind every sample. The archive stays open until `stack` closes."""
    what, name, path = source.what, source.name, scratch / f"{source.what}.zip"
    items: list[Sample] = []
    digests: list[str] = []
    repeats: Counter[str] = Counter()

    def entries() -> Iterator[tuple[str, Arrays]]:
        for index, (file, values) in enumerate(found):
            if index == MOST_SAMPLES:
                raise Problem(f"{what}: {name} has more than {MOST_SAMPLES:,} samples", "Make sure that it ends.")
            label = f"{'holdout ' if what == 'holdout' else ''}sample {index} ({file or name})"
            values = named(values, signature, spans, label)
            inputs = signature.bind(values, label)
            supplied = {n: as_array(v, f'{label}: reference "{n}"') for n, v in values.items() if n not in inputs}
            identity = arrays_digest(inputs)[:24]
            repeats[identity] += 1
            key = f"{what}/{identity}" + (f"-{repeats[identity]}" if repeats[identity] > 1 else "")
            items.append(Sample(key, label, {n: array.shape for n, array in inputs.items()}))
            digests.append(identity + arrays_digest(supplied))
            yield key, {**inputs, **supplied}

    write_archive(path, entries())
    return Samples(
        Source(name, digest(digests), len(items), digest(sorted(digests))), items, stack.enter_context(Archive(path))
    )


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
        elif name not in known and (position := re.fullmatch(r"(input|output)(?:_(\d+))?", name)):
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
