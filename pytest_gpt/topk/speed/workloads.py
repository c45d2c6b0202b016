"""The inputs of the timing grid: a few distinct rows for each workload, which a batch repeats."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core.problem import Problem
from pytest_gpt.topk.cases.build import generator
from pytest_gpt.topk.cases.families import VALUES, Draw, scores_of
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array, Format
from pytest_gpt.topk.oracle.rules import Rules

MIXES = ("uniform", "ragged", "bimodal")
_DISTINCT = 20


@dataclass(frozen=True)
class Workload:
    family: str
    mix: str
    inputs: Inputs


def synthetic(
    family: str, width: int, k: int, mixes: Sequence[str], form: Format, rules: Rules, seed: int
) -> Iterator[Workload]:
    rng, recipes = generator(seed, f"{family} {width} {k}"), VALUES[family]
    ranks = [recipes[row % len(recipes)](Draw(rng, form, width, k)) for row in range(_DISTINCT)]
    scores = scores_of(np.stack(ranks), form, rules.largest)
    lengths = {
        "uniform": None,
        "ragged": rng.permutation(np.linspace(k, width, _DISTINCT + 1)[1:].astype(np.int64)),
        "bimodal": np.where(np.arange(_DISTINCT) % 10, max(width // 16, k), width),
    }
    for mix in mixes:
        yield Workload(family, mix, _masked(Inputs(scores, k, lengths[mix]), rules))


def captured(path: Any, ks: Sequence[int], rules: Rules) -> list[Workload]:
    """A file's `scores`, with its `lengths` and `hint` if it has them."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"captured takes the paths of files, not {type(path).__name__}.")
    given = _read(Path(path))
    try:
        scores = np.atleast_2d(arrays.as_array(given["scores"]))
        if scores.ndim != 2 or not len(scores) or scores.shape[1] < max(ks):
            raise ValueError(f"scores has shape {scores.shape}. It must be (rows, width), at least k={max(ks)} wide.")
        inputs = Inputs(scores, ks[0], given.get("lengths"))
        if inputs.lengths is not None:
            inputs = replace(inputs, lengths=inputs.windows()[1])
        inputs = _masked(inputs, rules)
        if rules.nan == "forbid" and inputs.nans().any():
            raise ValueError('scores holds a NaN, and nan="forbid".')
        hint = None if "hint" not in given else np.atleast_2d(given["hint"])
        if hint is not None and not (arrays.is_integer(hint) and hint.shape in [(len(scores), k) for k in ks]):
            raise ValueError(f"hint is {hint.dtype} of shape {hint.shape}. It must be integers, (rows, k).")
    except ValueError as error:
        raise ValueError(f"captured: {path}: {error}") from None
    mix = "uniform" if inputs.lengths is None else "captured"
    hints = {} if hint is None else {hint.shape[1]: hint}
    return [Workload(Path(path).name, mix, replace(inputs, k=k, hint=hints.get(k))) for k in ks]


def _read(path: Path) -> dict[str, Array]:
    from pytest_gpt.data import formats  # It loads ONNX.

    if path.suffix.lower() not in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"captured: {path} must be a .npy, .npz or .safetensors file.")
    try:
        (given,) = formats.read(path, str(path), "captured")
    except Problem as problem:
        raise ValueError(f"{problem.headline}.") from None
    if len(given) != 1 and "scores" not in given:
        raise ValueError(f"captured: {path} holds {', '.join(given) or 'nothing'}. Name one array scores.")
    return given if "scores" in given else {"scores": next(iter(given.values()))}


def _masked(inputs: Inputs, rules: Rules) -> Inputs:
    """The worst score past each length, so that a kernel which takes no `lengths` can be timed on the same rows."""
    form = inputs.form
    if inputs.lengths is None:
        return inputs
    worst = scores_of(np.array([~form.inf]), form, rules.largest).view(form.storage)
    bits = np.where(np.arange(inputs.width) < inputs.lengths[:, None], inputs.bits, worst)
    return replace(inputs, scores=arrays.view(bits, form.name))
