"""What makes a module give other outputs for the same inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import arrays_digest


def causes(module: Any, call: Callable[[], Arrays]) -> list[str]:
    """Nothing, if two calls agree."""
    first = arrays_digest(call())
    states: dict[str, list[Any]] = {}
    drawing: list[str] = []

    def before(name: str, *_: object) -> None:
        states[name] = _generators()

    def after(name: str, *_: object) -> None:
        if not all(map(torch.equal, states[name], _generators())):
            drawing.append(name)

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            label = f"{name} ({type(part).__name__})" if name else f"{type(part).__name__}.forward()"
            hooks.enter_context(part.register_forward_pre_hook(functools.partial(before, label)))
            hooks.enter_context(part.register_forward_hook(functools.partial(after, label)))
        if arrays_digest(call()) == first:
            return []
    # The innermost module ends first.
    found = [f"{name} draws random numbers, as a dropout does that eval() leaves on" for name in drawing[:1]]
    return found or ["something outside the module keeps state, or a generator other than PyTorch's is used"]


def _generators() -> list[Any]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
