"""From a part's recorded calls to what its build needs: one signature, ranges of shapes and an example."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_gpt.core.arrays import Arrays, Span
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data.nesting import lies_under
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.arrays import write_archive
from pytest_gpt.workloads.loop.recording import KeptCall, Recording, Shapes
from pytest_gpt.workloads.workload import Usage

Axis = tuple[str, int]

OWN_PART = "An engine is one graph. Give each way of calling the model a part of its own, in parts=."


def one_signature(forms: Sequence[Signature], recording: Recording, what: str) -> Signature:
    """The fullest of the calls' signatures. An input that some calls leave out, as a cache is at first, is optional."""
    fullest = max(forms, key=lambda form: len(form.inputs))
    for form in forms:
        stray = [name for name in form.inputs if name not in fullest.inputs]
        if stray:
            others = listing([name for name in fullest.inputs if name not in form.inputs])
            raise Problem(f'{what} is called with "{stray[0]}" at times, and with {others} at others', OWN_PART)
        for name in {**form.constants, **fullest.constants}:
            one = form.constants.get(name, "None")
            other = fullest.constants.get(name, "None")
            if one != other and not _stands_for(name, fullest.inputs):
                raise Problem(f'{what} is called with the plain argument "{name}" as {one} and as {other}', OWN_PART)
    always = [name for name in fullest.inputs if all(name in form.inputs for form in forms)]
    shapes = [call.shapes for call in recording.kept() if call.shapes.keys() == fullest.inputs.keys()]
    optional = {
        name: list(_empty_axes(name, always, shapes, recording)) for name in fullest.inputs if name not in always
    }
    nones = {}
    for form in forms:
        for name, text in form.constants.items():
            if text == "None" and not _stands_for(name, optional):
                nones[name] = text
    return replace(fullest, constants={**nones, **fullest.constants}, optional=optional)


def _stands_for(argument: str, inputs: Iterable[str]) -> bool:
    """Whether one of the inputs is this argument or a piece of it, as `cache_0` is of `cache`."""
    return any(lies_under(name, argument) for name in inputs)


def usage_of(signature: Signature, recording: Recording, declared: Mapping[str, Span], archive: Path) -> Usage:
    """This writes the calls that may be calibrated on to `archive`."""
    kept = list(recording.kept())
    shapes = [_completed_shapes(signature, call) for call in kept]
    drawn = sorted((call for call in kept if call.sample.split == "data"), key=lambda call: call.sampling_key)
    write_archive(archive, ((f"data/{n}", signature.completed(call.inputs())) for n, call in enumerate(drawn)))

    commonest = sorted(recording.kinds[0].drawn, key=KeptCall.rank)
    usual = _completed_shapes(signature, commonest[len(commonest) // 2])
    least = {}
    greatest = {}
    varying = []
    for name in usual:
        of_kept = [one[name] for one in shapes]
        least[name] = [min(sizes) for sizes in zip(recording.least[name], *of_kept, strict=True)]
        greatest[name] = [max(sizes) for sizes in zip(recording.greatest[name], *of_kept, strict=True)]
        varying += [(name, axis) for axis, size in enumerate(least[name]) if size != greatest[name][axis]]
    sums = _sums(varying, shapes)
    # A compiler checks the least and the greatest shapes as if each were one call.
    for ends, ((name, axis), terms) in itertools.product((least, greatest), sums.items()):
        ends[name][axis] = sum(ends[other][at] for other, at in terms)
    spans = {name: Span(least[name], list(usual[name]), greatest[name]) for name in usual}
    for name, span in declared.items():
        for call, seen in zip(kept, shapes, strict=True):
            if not span.covers(seen[name], seen[name]):
                headline = f'{call.label}: input "{name}" has shape {seen[name]}, outside the declared {span}'
                raise Problem(headline, "Widen shapes=.")
    fullest = max(kept, key=lambda call: (len(call.shapes), call.rank()))
    by_label = {call.label: seen for call, seen in zip(kept, shapes, strict=True)}
    return Usage(
        signature, spans | dict(declared), [archive], lambda: _example(fullest.inputs(), varying, sums), by_label
    )


def _empty_axes(name: str, always: Sequence[str], shapes: Sequence[Shapes], recording: Recording) -> Iterator[str]:
    """An axis that varies goes with another input's, as a batch does, or else grows from nothing."""
    for axis, (least, greatest) in enumerate(zip(recording.least[name], recording.greatest[name], strict=True)):
        if least == greatest:
            yield str(least)
        else:
            yield _twin_axis(name, axis, always, shapes) or "0"


def _twin_axis(name: str, axis: int, others: Sequence[str], shapes: Sequence[Shapes]) -> str | None:
    """The first axis of another input that has the same size in every call, as `input:axis`."""
    for other in others:
        for at in range(len(shapes[0][other])):
            if all(shape[other][at] == shape[name][axis] for shape in shapes):
                return f"{other}:{at}"
    return None


def _completed_shapes(signature: Signature, call: KeptCall) -> Shapes:
    stand_ins = {name: np.broadcast_to(False, shape) for name, shape in call.shapes.items()}
    return {name: array.shape for name, array in signature.completed(stand_ins).items()}


def _sums(varying: Sequence[Axis], shapes: Sequence[Shapes]) -> dict[Axis, tuple[Axis, Axis]]:
    """The axes that are always the sum of two others, as a mask's is of the cache's and the new tokens'."""
    sizes = {(name, axis): tuple(shape[name][axis] for shape in shapes) for name, axis in varying}
    distinct = {column: axis for axis, column in sizes.items()}
    totals = {
        tuple(map(sum, zip(one, other, strict=True))): (distinct[one], distinct[other])
        for one, other in itertools.combinations(distinct, 2)
    }
    return {axis: totals[column] for axis, column in sizes.items() if column in totals}


def _example(inputs: Arrays, varying: Sequence[Axis], sums: Mapping[Axis, tuple[Axis, Axis]]) -> Arrays:
    """A tracer takes a size of 1 for a constant, so such an axis gets 2, and a sum grows with it."""
    grown = dict(inputs)
    for name, axis in sorted(varying, key=sums.__contains__):
        have = grown[name].shape[axis]
        wanted = sum(grown[other].shape[at] for other, at in sums.get((name, axis), ())) or max(have, 2)
        if have:
            grown[name] = grown[name].take(np.arange(wanted), axis, mode="clip")
    return grown
