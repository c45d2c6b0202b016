"""The `shapes=` keyword, and the shapes that samples have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral

from pytest_gpt.core.arrays import Span
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.data.samples import Sample
from pytest_gpt.data.signature import Signature

_FORM = 'Write shapes={"x": ((1, 64), (8, 64), (32, 64))}: the least, the usual and the greatest shape.'


def declared_spans(declared: object, signature: Signature | None) -> dict[str, Span]:
    """Read `shapes=`, and check it against the model's inputs. Without a signature, only its form is checked."""
    if declared is None:
        return {}
    if not isinstance(declared, Mapping):
        raise Problem("shapes: not a dict by input name", _FORM)
    spans = {}
    for name, triple in declared.items():
        if signature and name not in signature.inputs:
            raise Problem(f'shapes: the model has no input "{name}"', nearest(str(name), signature.inputs))
        if not (isinstance(triple, Sequence) and len(triple) == 3 and all(map(_is_shape, triple))):
            raise Problem(f'shapes: "{name}" has {triple!r}, which is not (min, opt, max)', _FORM)
        least, usual, greatest = (list(map(int, shape)) for shape in triple)
        span = Span(least, usual, greatest)
        if len(span.min) != len(span.max) or not span.covers(span.opt, span.opt):
            raise Problem(f'shapes: "{name}" has {span}, where min <= opt <= max does not hold on every axis', _FORM)
        if signature:
            tensor = signature.inputs[name]
            if not (tensor.takes(tuple(least)) and tensor.takes(tuple(greatest))):
                raise Problem(f'shapes: "{name}" has {span}; the model takes {tensor}', "Only a free axis can vary.")
        spans[name] = span
    return spans


def spans_for(samples: Sequence[Sample], declared: Mapping[str, Span], pinned: Mapping[str, Span]) -> dict[str, Span]:
    """Each input's span: the declared one, which must hold every sample, or else the range of the samples."""
    spans = {}
    for name, first in samples[0].shapes.items():
        for sample in samples:
            shape = sample.shapes[name]
            if len(shape) != len(first):
                raise Problem(
                    f'{sample.label}: input "{name}" has rank {len(shape)}, and the first sample rank {len(first)}',
                    "Give an input the same rank in every sample.",
                )
            if name in declared and not declared[name].covers(shape, shape):
                raise Problem(
                    f'{sample.label}: input "{name}" has shape {shape}, outside the declared {declared[name]}',
                    "Widen shapes=, or remove the sample.",
                )
        if name in declared:
            spans[name] = declared[name]
        else:
            spans[name] = _range_of([sample.shapes[name] for sample in samples], pinned.get(name))
    return spans


def _range_of(shapes: Sequence[tuple[int, ...]], pinned: Span | None) -> Span:
    usual = list(shapes[0])
    # The pinned `opt` stays while a sample has it, so that putting the samples in another order changes nothing.
    if pinned and tuple(pinned.opt) in shapes:
        usual = pinned.opt
    sizes_by_axis = list(zip(*shapes, strict=True))
    return Span(list(map(min, sizes_by_axis)), usual, list(map(max, sizes_by_axis)))


def label(sample: Sample) -> str:
    """A sample's shapes as reports show them: "8x64", or "8x64,8x1" if its inputs differ."""
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in sample.shapes.values()]
    if len(set(shapes)) == 1:
        return shapes[0]
    return ",".join(shapes)


def by_shape(samples: Sequence[Sample]) -> dict[str, Sample]:
    """The first sample of each shape, smallest first."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        firsts.setdefault(label(sample), sample)
    return dict(sorted(firsts.items(), key=lambda entry: entry[1].size))


def ends_and_middle(ordered: Sequence[str]) -> list[str]:
    """The first, the middle and the last, without repeats."""
    return list(dict.fromkeys((ordered[0], ordered[len(ordered) // 2], ordered[-1])))


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Sequence) and all(isinstance(size, Integral) and int(size) >= 0 for size in shape)
