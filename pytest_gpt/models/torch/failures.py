"""Why an export failed: the module or the argument at fault, and the ways out that are known."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpt.core.problem import Problem, reason

_WAYS_OUT = {
    r"data-dependent|GuardOnDataDependent": (
        "Python branches on a tensor's value there. Use torch.where or torch.cond. "
        "Give a flag as a plain True or False, and it becomes a constant."
    ),
    r"specializ|Constraints violated": (
        "The module fixes an axis that varies among the samples or in shapes=. Give that axis one size, or free it."
    ),
    r"\.numpy\(\)|data pointer": "NumPy cannot be traced. Do that step in PyTorch, or outside the module, in run=.",
}


def export_failure(module: Any, inputs: Sequence[str], error: BaseException, target: str, advice: str) -> Problem:
    """`inputs` are the names of the tensors that the tracer knows by their places."""
    causes = list(_causes(error))
    text = reason(causes[min(1, len(causes) - 1)], 600)
    text = re.sub(r"(?:L\['tensors'\]|tensors|args|inputs\['tensors'\])\[(\d+)\]", lambda at: _name(inputs, at), text)
    whole = " ".join(map(str, causes))
    steps = [way for pattern, way in _WAYS_OUT.items() if re.search(pattern, whole)]
    attention = {getattr(getattr(part, "config", None), "_attn_implementation", None) for part in module.modules()}
    if attention - {None, "eager"}:
        steps.append('Try loading the model with attn_implementation="eager".')
    where, details = _place(module, causes, whole)
    return Problem(
        f"model: {type(module).__name__} cannot be exported{target}{where}: {text}", *steps, advice, details=details
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _name(inputs: Sequence[str], place: re.Match[str]) -> str:
    return f'"{inputs[int(place[1])]}"' if int(place[1]) < len(inputs) else place[0]


def _place(module: Any, causes: Sequence[BaseException], text: str) -> tuple[str, list[tuple[str, str]]]:
    """The innermost module that was running, with its line; or else the one that the converter names."""
    names = {id(part): name for name, part in module.named_modules()}
    frames = [entry for cause in causes for entry in traceback.walk_tb(cause.__traceback__)]
    for frame, line in reversed(frames):
        part = frame.f_locals.get("self")
        if id(part) in names and "torch/nn/modules/module.py" not in frame.f_code.co_filename.replace("\\", "/"):
            (summary,) = traceback.StackSummary.extract(iter([(frame, line)]))
            details = [("at", f"{summary.filename}:{line}: {summary.line}")]
            return f", in {names[id(part)] or 'forward'} ({type(part).__name__})", details
    scopes = re.findall(r"'inner\.([\w.]+)'", text)
    return f", in {scopes[-1]}" if scopes else "", []
