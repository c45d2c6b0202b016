"""Why an export failed: the module or the argument at fault, and the ways out that are known."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_gpt.core.problem import Problem, reason

# PyTorch tells most of these causes apart only in its text. A match adds a hint to the failure, and decides nothing.
_WAYS_OUT = {
    r"data-dependent|GuardOnDataDependent": (
        "Python branches on a tensor's value there. Use torch.where or torch.cond. "
        "Give a flag as a plain True or False, and it becomes a constant."
    ),
    r"specializ|Constraints violated|inferred a static shape": (
        "The module fixes an axis that varies among the samples or in shapes=. Give that axis one size, or free it."
    ),
    r"\.numpy\(\)|data pointer": "NumPy cannot be traced. Do that step in PyTorch, or outside the module, in run=.",
}
_INPUT_BY_PLACE = re.compile(r"(?:L\['tensors'\]|tensors|args|inputs\['tensors'\])\[(\d+)\]")


def export_failure(module: Any, inputs: Sequence[str], error: BaseException, target: str, advice: str) -> Problem:
    """Explain the exporter's error. `inputs` are the names of the tensors that the tracer knows by their places."""
    causes = list(_causes(error))
    # The exporter wraps the error that says what went wrong in a general one.
    text = reason(error.__cause__ or error, 600)
    text = _INPUT_BY_PLACE.sub(lambda place: _name(inputs, place), text)
    whole = " ".join(map(str, causes))
    steps = [way for pattern, way in _WAYS_OUT.items() if re.search(pattern, whole)]
    if any(map(_has_fused_attention, module.modules())):
        steps.append('Try loading the model with attn_implementation="eager".')
    where, details = _place(module, causes, whole)
    return Problem(
        f"model: {type(module).__name__} cannot be exported{target}{where}: {text}", *steps, advice, details=details
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _has_fused_attention(module: Any) -> bool:
    """Whether this is a Hugging Face module with any attention but the plain one."""
    config = getattr(module, "config", None)
    return getattr(config, "_attn_implementation", None) not in (None, "eager")


def _name(inputs: Sequence[str], place: re.Match[str]) -> str:
    index = int(place[1])
    if index >= len(inputs):
        return place[0]
    return f'"{inputs[index]}"'


def _place(module: Any, causes: Sequence[BaseException], text: str) -> tuple[str, list[tuple[str, str]]]:
    """Where the export failed, as words for the headline and as details.

    That is the innermost module that was running, with its line; or else the one that the converter's `text` names.
    """
    names = {id(submodule): name for name, submodule in module.named_modules()}
    frames = [entry for cause in causes for entry in traceback.walk_tb(cause.__traceback__)]
    for frame, line in reversed(frames):
        running = frame.f_locals.get("self")
        is_pytorchs_wrapper = "torch/nn/modules/module.py" in frame.f_code.co_filename.replace("\\", "/")
        if id(running) in names and not is_pytorchs_wrapper:
            (summary,) = traceback.StackSummary.extract(iter([(frame, line)]))
            details = [("at", f"{summary.filename}:{line}: {summary.line}")]
            return f", in {names[id(running)] or 'forward'} ({type(running).__name__})", details
    scopes = re.findall(r"'inner\.([\w.]+)'", text)
    if scopes:
        return f", in {scopes[-1]}", []
    return "", []
