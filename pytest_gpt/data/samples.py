"""Samples, and how they are checked against the model."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.problem import Problem, listing, nearest
from pytest_gpt.core.rows_in_call import RowsInCall
from pytest_gpt.data.formats import UNNAMED, RawBytes, Values
from pytest_gpt.data.nesting import lies_under
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.data.signature import Signature, Tensor, as_array
from pytest_gpt.data.values import is_lone_text, is_packed, original_name, packed, unpacked
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.matched import Source

CONSTANTS = "(constants)"
"""The key under which a sample is stored with the plain arguments of its module."""
_POSITION = re.compile(r"(input|output)(?:_(\d+))?")
"""A key that gives only a place among the model's inputs or outputs, such as `input_0`."""


@dataclass(frozen=True, slots=True)
class Sample:
    """`key` is the set's name and a digest of the inputs, so it finds the same sample in a pin."""

    key: str
    label: str
    shapes: dict[str, tuple[int, ...]]
    on_device: frozenset[str] = frozenset()
    """The inputs that it was given with on a GPU."""
    rows: RowsInCall | None = None
    """Set for a call that `Rows` made."""

    @property
    def row_labels(self) -> list[str]:
        return self.rows.labels if self.rows else []

    @property
    def split(self) -> str:
        """The set that it is in: "data" or "holdout"."""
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
    """All of `data`, or all of the holdout. Their arrays are read from the archive when they are asked for."""

    source: Source
    items: list[Sample]
    archive: Archive
    row_calls: RowCalls | None = None
    """Set for `Rows`."""
    warnings: tuple[str, ...] = ()
    has_references: bool = True
    """Whether arrays under the names of outputs count as references."""

    def inputs(self, sample: Sample) -> dict[str, Array]:
        return {name: array for name, array in self.archive[sample.key].items() if name in sample.shapes}

    def supplied(self, sample: Sample) -> dict[str, Array]:
        """The references that came with the sample."""
        if not self.has_references:
            return {}
        arrays = self.archive[sample.key].items()
        return {name: array for name, array in arrays if name not in sample.shapes and not is_packed(name)}

    def values(self, sample: Sample) -> dict[str, Any]:
        """The sample as the user's functions get it: its inputs, its labels and the like."""
        arrays = self.archive[sample.key]
        inputs = {name: array for name, array in arrays.items() if name in sample.shapes}
        return {**inputs, **unpacked(arrays)}


@dataclass(frozen=True)
class Contents:
    """What a set has, for telling what has left it."""

    keys: set[str]
    row_calls: RowCalls | None

    @classmethod
    def stored(cls, references: Archive, split: str) -> Contents:
        keys = {key for key in references.entries if key.startswith(f"{split}/")}
        return cls(keys, RowCalls.stored(references, split))

    def count_missing_from(self, later: Contents) -> int:
        """Rows where both have them, and else samples. A repeat does not count."""
        if self.row_calls and later.row_calls:
            return len(np.setdiff1d(self.row_calls.keys, later.row_calls.keys))
        return sum(not is_repeat(key) for key in self.keys - later.keys)


@dataclass(frozen=True)
class Bound:
    """One sample, ready to be stored. Its key comes from its `inputs`; `others` are its references and labels."""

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
        for_model: Values = {}
        for_functions: Values = {}
        for name, value in values.items():
            if name not in signature.inputs and self._is_for_functions(name):
                for_functions[name] = value
            else:
                for_model[name] = value
        for_model = signature.flat(named(for_model, signature, self.spans, label), label)
        inputs = signature.bind(for_model, label)
        others = {}
        for name, value in for_model.items():
            if name not in inputs:
                others[name] = as_array(value, f'{label}: reference "{name}"')
        others |= packed(for_functions, label)
        if signature.constants:  # They are part of the samples, so another value makes the pin stale.
            others |= packed({CONSTANTS: signature.constants}, label)
        return Bound(inputs, {name: array.shape for name, array in inputs.items()}, others)

    def _is_for_functions(self, name: str) -> bool:
        """Whether this key of a sample is meant for the user's own functions, as a label is, and not for the model."""
        if name in self.truths:
            return True
        if not self.open_ended or name == UNNAMED or _POSITION.fullmatch(name):
            return False
        known = (*self.signature.inputs, *self.signature.outputs, *self.signature.constants)
        return not any(lies_under(path, name) for path in known)


@dataclass(frozen=True)
class ForRun:
    """Binds the samples of a `run=`. Only the user's function reads them, so they need not fit any model."""

    truths: Collection[str]

    def __call__(self, values: Values, label: str) -> Bound:
        if UNNAMED in values or any(isinstance(value, RawBytes) for value in values.values()):
            raise Problem(
                f"{label} is an array without a name or a type, and run= takes a dict",
                'Give each sample as a dict, as in {"prompt": ...}, or as an .npz file.',
            )
        _require_truths(self.truths, values, label)
        arrays = packed(values, label)
        shapes = {original_name(name): _shape_or_length(array) for name, array in arrays.items()}
        return Bound(arrays, shapes, {})


def _shape_or_length(array: Array) -> tuple[int, ...]:
    """An array's shape. A lone text counts by its length, so that a longer prompt is a larger sample."""
    if is_lone_text(array):
        return (len(array.item()),)
    return array.shape


def _require_truths(truths: Collection[str], values: Values, label: str) -> None:
    for truth in truths:
        if values.get(truth) is not None:
            continue
        advice = "Give every sample one."
        names = [name for name in values if name != UNNAMED]
        if names and truth not in values:
            advice = f"{advice} {nearest(truth, names)}".strip()
        raise Problem(f'{label} has no truth "{truth}" for the score', advice)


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
        elif name not in known:
            name = _name_at_position(name, signature)
        if name in found:
            raise Problem(f'{label} gives "{name}" twice', "Remove one of the two.")
        if isinstance(value, RawBytes) and name in known:
            value = _from_bytes(value.content, known[name], spans.get(name), f'{label}: "{name}"')
        found[name] = value
    return found


def _name_at_position(key: str, signature: Signature) -> str:
    """The model's name for a key such as `input_1`, or for a lone `output`. Any other key is returned as it is."""
    position = _POSITION.fullmatch(key)
    if not position:
        return key
    side, number = position.groups()
    names = list(signature.inputs if side == "input" else signature.outputs)
    if number is None and len(names) == 1:
        return names[0]
    if number is not None and int(number) < len(names):
        return names[int(number)]
    return key


def _from_bytes(content: bytes, tensor: Tensor, span: Span | None, where: str) -> Array:
    """Read a raw file as an array of the model's type and shape."""
    count, spare_bytes = divmod(len(content), tensor.dtype.itemsize)
    shape = _raw_shape(tensor, span)
    if spare_bytes or shape is None or not _fills(count, shape) or tensor.dtype.kind == "O":
        raise Problem(
            f"{where} has {len(content):,} raw bytes, which do not settle a {tensor.dtype.name} array of {tensor}",
            "Check the file's type. With several free axes, give the shape as the opt of shapes=, or use .npy.",
        )
    return np.frombuffer(content, tensor.dtype).reshape(shape)


def _raw_shape(tensor: Tensor, span: Span | None) -> list[int] | None:
    """The model's shape, with -1 for its free axis. A file's length cannot settle several, so `shapes=` has to."""
    if tensor.shape is not None and tensor.shape.count(None) <= 1:
        return [-1 if size is None else size for size in tensor.shape]
    if span:
        return span.opt
    return None


def _fills(count: int, shape: list[int]) -> bool:
    """Whether this many elements make an array of the shape, in which -1 stands for any size but 0."""
    fixed = math.prod(size for size in shape if size != -1)
    if -1 in shape:
        return count > 0 and count % fixed == 0
    return count == fixed
