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
    """Say in words why `call`, which runs the module, varies. The list is empty if two calls agree."""
    first = arrays_digest(call())
    states: dict[str, list[Any]] = {}
    drawing: list[str] = []

    def before(name: str, *_: object) -> None:
        states[name] = _generators()

    def after(name: str, *_: object) -> None:
        if not all(map(torch.equal, states[name], _generators())):
            drawing.append(name)

    with ExitStack() as hooks:
        for name, submodule in module.named_modules():
            label = f"{type(submodule).__name__}.forward()"
            if name:
                label = f"{name} ({type(submodule).__name__})"
            hooks.enter_context(submodule.register_forward_pre_hook(functools.partial(before, label)))
            hooks.enter_context(submodule.register_forward_hook(functools.partial(after, label)))
        if arrays_digest(call()) == first:
            return []
    if not drawing:
        return ["something outside the module keeps state, or a generator other than PyTorch's is used"]
    innermost = drawing[0]  # It is the first to end.
    return [f"{innermost} draws random numbers, as a dropout does that eval() leaves on"]


def _generators() -> list[Any]:
    """The states of PyTorch's random generators."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    return states
