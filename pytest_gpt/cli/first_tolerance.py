"""The tolerance of a first test, tried against plainly broken outputs on the model's own references."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from pathlib import Path

from pytest_gpt.cli.synthetic_samples import literal, loaded_model
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.signature import Signature, Tensor, kind_of
from pytest_gpt.limits.accuracy import vacuity
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.worker.client import WorkerError
from pytest_gpt.worker.server import Server

_SAMPLES = 8
_ERROR_SHARE = 0.1
"""How far an element may be off, as a share of the usual difference between two rows."""


def lines(model: Path, signature: Signature, samples: Iterable[Arrays]) -> list[str]:
    """The source of the marker's `tolerance=`."""
    pairs = _with_references(model, samples)
    by_output = {name: _for_output(name, tensor, pairs) for name, tensor in signature.outputs.items()}
    distinct = set(by_output.values())
    if len(distinct) == 1:
        return [f"tolerance={distinct.pop()},"]
    return ["tolerance={", *(f"    {literal(name)}: {text}," for name, text in by_output.items()), "},"]


def _with_references(model: Path, samples: Iterable[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """The first samples, each with the model's outputs. Empty if they do not run: the test will say why."""
    try:
        with loaded_model(model) as loaded:
            return [(x, loaded.worker.ask(Server.run, loaded.handle, x)) for x in itertools.islice(samples, _SAMPLES)]
    except (Problem, WorkerError):
        return []


def _for_output(name: str, tensor: Tensor, pairs: list[tuple[Arrays, Arrays]]) -> str:
    """The source of one output's tolerance. A sharper one is added if broken outputs would pass the usual one."""
    if kind_of(tensor.dtype) != "float":
        return 'Tolerance("lInf", 0.5)'
    if _is_single_score(tensor):  # A cosine would see only its sign.
        text = 'Tolerance("l0", 0.01, atol=0.001, rtol=0.01)'
        tolerance = Tolerance("l0", 0.01, atol=0.001, rtol=0.01)
    else:
        text = 'Tolerance("cos", 0.01)'
        tolerance = Tolerance("cos", 0.01)
    alone = [(inputs, {name: references[name]}) for inputs, references in pairs]

    def passes_broken_outputs(tolerance: Tolerance) -> bool:
        return any(vacuity.decoy_warnings([Rule(tolerance, (name,))], lambda: alone))

    if not alone or not passes_broken_outputs(tolerance):
        return text
    usual = vacuity.usual_difference(name, lambda: alone)
    if not usual:
        return text
    atol = usual * _ERROR_SHARE
    # The rtol lets fp16 round a mask, unless that would hide the differences between rows.
    rtol = 0.001
    if passes_broken_outputs(Tolerance("l0", 0.01, atol=atol, rtol=rtol)):
        rtol = 0
    return f'[{text}, Tolerance("l0", 0.01, atol={atol:.2g}, rtol={rtol})]'


def _is_single_score(tensor: Tensor) -> bool:
    """Whether each row has one value."""
    return tensor.shape is not None and all(size == 1 for size in tensor.shape[1:])
