"""The tolerance of a first test, tried against plainly broken outputs on the model's own references."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from pytest_gpt.cli.synthetic_samples import literal, loaded_model
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.signature import Signature, Tensor, kind_of
from pytest_gpt.limits.accuracy import vacuity
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.store.scratch import Scratch
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.worker.server import Server

_MARGIN = 8
"""How far a bound stays below the least one that a broken output passes. That leaves the noise of a `cos` of 0.01."""
_HALVINGS = 48
_LEAST_FOR_PROBABILITIES = 0.01
"""As a share of the largest. Sound int8 moves a probability by this much, however alike the samples are."""


def lines(model: Path, signature: Signature, samples: Iterable[Arrays]) -> list[str]:
    """The source of the marker's `tolerance=`."""
    by_output = {}
    with closing(Scratch()) as scratch:
        path = scratch.path / "references.zip"
        inputs = _write_references(model, samples, path)
        with Archive(path) as references:

            def each_sample(name: str) -> vacuity.EachSample:
                return lambda: ((inputs[key], {name: references[key][name]}) for key in references.entries)

            for name, tensor in signature.outputs.items():
                by_output[name] = _for_output(name, tensor, each_sample(name))
    distinct = set(by_output.values())
    if len(distinct) == 1:
        return [f"tolerance={distinct.pop()},"]
    return ["tolerance={", *(f"    {literal(name)}: {text}," for name, text in by_output.items()), "},"]


def _write_references(model: Path, samples: Iterable[Arrays], path: Path) -> dict[str, Arrays]:
    """Store the model's outputs, which may not fit in memory. Return stand-ins with each sample's shapes, by key."""
    inputs: dict[str, Arrays] = {}

    def outputs() -> Iterator[tuple[str, Arrays]]:
        with suppress(Problem, WorkerError), loaded_model(model) as loaded:  # The test will say what is wrong.
            for index, sample in enumerate(samples):
                inputs[str(index)] = {name: np.broadcast_to(0, array.shape) for name, array in sample.items()}
                yield str(index), loaded.worker.ask(Server.run, loaded.handle, sample)

    write_archive(path, outputs())
    return inputs


def _for_output(name: str, tensor: Tensor, samples: vacuity.EachSample) -> str:
    """The source of one output's tolerance. A sharper one is added if broken outputs would pass the usual one."""
    if kind_of(tensor.dtype) != "float":
        return 'Tolerance("lInf", 0.5)'
    if _is_single_score(tensor):  # A cosine would see only its sign.
        bound = _bound(name, samples, lambda bound: Tolerance("lInf", bound))
        if bound is None:
            return 'Tolerance("l0", 0.01, atol=0.001, rtol=0.01)'
        return f'Tolerance("lInf", {bound:.2g})'
    usual = 'Tolerance("cos", 0.01)'
    if not _is_blind(Tolerance("cos", 0.01), name, samples):
        return usual
    # The rtol lets fp16 round a mask, unless that would hide the differences between rows.
    rtol = 0.001
    if _is_blind(Tolerance("l0", 0.01, atol=0, rtol=rtol), name, samples):
        rtol = 0
    bound = _bound(name, samples, lambda bound: Tolerance("l0", 0.01, atol=bound, rtol=rtol))
    if bound is None:
        return usual
    return f'[{usual}, Tolerance("l0", 0.01, atol={bound:.2g}, rtol={rtol})]'


def _bound(name: str, samples: vacuity.EachSample, tolerance: Callable[[float], Tolerance]) -> float | None:
    """A bound on an element's error that broken outputs clearly miss. None if the samples show none."""
    lowest = highest = 0.0
    for _, references in samples():
        finite = references[name][np.isfinite(references[name])]
        lowest = min(lowest, float(finite.min(initial=0)))
        highest = max(highest, float(finite.max(initial=0)))
    if lowest == highest:
        return None
    rising = [4 * (highest - lowest) / (1 << halvings) for halvings in reversed(range(_HALVINGS))]
    first_blind = bisect.bisect(rising, False, key=lambda bound: _is_blind(tolerance(bound), name, samples))
    if first_blind in (0, len(rising)):
        return None
    bound = rising[first_blind] / _MARGIN
    if lowest >= 0 and highest <= 1:
        return max(bound, highest * _LEAST_FOR_PROBABILITIES)
    return bound


def _is_blind(tolerance: Tolerance, name: str, samples: vacuity.EachSample) -> bool:
    """Whether some broken output passes on every sample."""
    has_samples = any(True for _ in samples())
    return has_samples and any(vacuity.decoy_warnings([Rule(tolerance, (name,))], samples))


def _is_single_score(tensor: Tensor) -> bool:
    """Whether each row has one value."""
    return tensor.shape is not None and all(size == 1 for size in tensor.shape[1:])
