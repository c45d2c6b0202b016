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
    """Without a signature, only their form is checked."""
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
        span = Span(*([int(size) for size in shape] for shape in triple))
        if len(span.min) != len(span.max) or not span.covers(span.opt, span.opt):
            raise Problem(f'shapes: "{name}" has {span}, where min <= opt <= max does not hold on every axis', _FORM)
        tensor = signature.inputs[name] if signature else None
        if tensor and not (tensor.takes(tuple(span.min)) and tensor.takes(tuple(span.max))):
            raise Problem(f'shapes: "{name}" has {span}; the model takes {tensor}', "Only a free axis can vary.")
        spans[name] = span
    return spans


def spans_for(samples: Sequence[Sample], declared: Mapping[str, Span], pinned: Mapping[str, Span]) -> dict[str, Span]:
    """Each input's declared span, which must hold the samples, or else their range.

    Then `opt` is the first sample's shape; or the `pinned` one while a sample has it, so that their order is no change.
    """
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
        axes = list(zip(*(sample.shapes[name] for sample in samples), strict=True))
        kept = name in pinned and any(list(sample.shapes[name]) == pinned[name].opt for sample in samples)
        usual = pinned[name].opt if kept else list(first)
        spans[name] = declared.get(name) or Span(list(map(min, axes)), usual, list(map(max, axes)))
    return spans


def label(sample: Sample) -> str:
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in sample.shapes.values()]
    return shapes[0] if len(set(shapes)) == 1 else ",".join(shapes)


def by_shape(samples: Sequence[Sample]) -> dict[str, Sample]:
    """The first sample of each shape, smallest first."""
    firsts: dict[str, Sample] = {}
    for sample in samples:
        firsts.setdefault(label(sample), sample)
    return dict(sorted(firsts.items(), key=lambda entry: entry[1].size))


def ends_and_middle(ordered: Sequence[str]) -> list[str]:
    return list(dict.fromkeys((ordered[0], ordered[len(ordered) // 2], ordered[-1])))


def _is_shape(shape: object) -> bool:
    return isinstance(shape, Sequence) and all(isinstance(size, Integral) and int(size) >= 0 for size in shape)
