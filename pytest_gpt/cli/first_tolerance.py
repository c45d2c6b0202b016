"""The tolerance of a first test, tried against plainly broken outputs on the model's own references."""

from __future__ import annotations

import itertools
import math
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
"""Of the usual difference between two rows: how far an element may be off."""


def lines(model: Path, signature: Signature, samples: Iterable[Arrays]) -> list[str]:
    pairs = _with_references(model, samples)
    by_output = {name: _for_output(name, tensor, pairs) for name, tensor in signature.outputs.items()}
    if len(kinds := set(by_output.values())) == 1:
        return [f"tolerance={kinds.pop()},"]
    return ["tolerance={", *(f"    {literal(name)}: {text}," for name, text in by_output.items()), "},"]


def _with_references(model: Path, samples: Iterable[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """None, if the samples do not run. The test will say why."""
    try:
        with loaded_model(model) as loaded:
            return [(x, loaded.worker.ask(Server.run, loaded.handle, x)) for x in itertools.islice(samples, _SAMPLES)]
    except (Problem, WorkerError):
        return []


def _for_output(name: str, tensor: Tensor, pairs: list[tuple[Arrays, Arrays]]) -> str:
    if kind_of(tensor.dtype) != "float":
        return 'Tolerance("lInf", 0.5)'
    text, tolerance = 'Tolerance("cos", 0.01)', Tolerance("cos", 0.01)
    # Of a single score, a cosine sees only the sign.
    if tensor.shape is not None and math.prod(size or 2 for size in tensor.shape[1:]) == 1:
        text, tolerance = 'Tolerance("l0", 0.01, atol=0.001, rtol=0.01)', Tolerance("l0", 0.01, atol=0.001, rtol=0.01)
    alone = [(inputs, {name: references[name]}) for inputs, references in pairs]
    is_blind = alone and any(vacuity.decoy_warnings([Rule(tolerance, (name,))], lambda: alone))
    if is_blind and (usual := vacuity.usual_difference(name, lambda: alone)):
        # The rtol lets fp16 round a mask, unless that would hide the differences between rows.
        sharp = Rule(Tolerance("l0", 0.01, atol=usual * _ERROR_SHARE, rtol=0.001), (name,))
        rtol = 0 if any(vacuity.decoy_warnings([sharp], lambda: alone)) else 0.001
        return f'[{text}, Tolerance("l0", 0.01, atol={usual * _ERROR_SHARE:.2g}, rtol={rtol})]'
    return text
