"""How a module is called with named tensors, and what its results are named."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from pytest_gpt.core.problem import Problem, listing, nearest, user_code

UNNAMED_OUTPUT = re.compile(r"output(_\d+)?")


class Forward:
    """The parameters of a module's `forward`, seen through `torch.compile` and `DataParallel`."""

    def __init__(self, module: Any) -> None:
        inner = _unwrapped(module)
        self._name = f"{type(inner).__name__}.forward"
        with user_code(f"model: reading the parameters of {self._name}()"):
            parameters = inspect.signature(inner.forward).parameters.values()
            self.lone_input = next(iter(_by_name(inspect.signature(module.forward).parameters.values())), "input")
        self._parameters = _by_name(parameters)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def input_names(self, sample: Collection[str], outputs_for: Callable[[list[str]], Collection[str]]) -> list[str]:
        """Which of a sample's keys are inputs. `outputs_for` names what a call with some of them returns."""
        required = [name for name, p in self._parameters.items() if p.default is p.empty]
        named = [name for name in self._parameters if name in sample]
        keys = [key for key in sample if not UNNAMED_OUTPUT.fullmatch(key)]
        stray = [key for key in keys if key not in self._parameters]
        complete = set(required) <= set(named)
        # A lone input can go by any name: nn.Sequential calls its own "input".
        if len(keys) == 1 and len(required) <= 1 and not (named and complete):
            return keys
        if complete and self._takes_any and stray:
            with suppress(Problem):  # It needs some of them.
                references = outputs_for(named)
                stray = [key for key in stray if key not in references]
            return named + stray
        if named and complete:
            return named
        raise Problem(
            f"data: the keys {listing(keys)} do not fit {self._name}({', '.join(self._parameters)})",
            "Name each input after its parameter. " + (nearest(stray[0], self._parameters) if stray else ""),
        )

    def __call__(self, module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
        if len(tensors) == 1 and not tensors.keys() & self._parameters.keys():
            result = module(*tensors.values())
        else:
            result = module(**tensors)
        # A graph cannot have an input and an output of one name.
        outputs = {f"output_{name}" if name in tensors else name: tensor for name, tensor in _named(result, "")}
        if not outputs:
            raise Problem(f"model: {self._name}() returned no tensor", "Return what the engine should compute.")
        return outputs


def _unwrapped(module: Any) -> Any:
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else _unwrapped(compiled)


def _by_name(parameters: Collection[inspect.Parameter]) -> dict[str, inspect.Parameter]:
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _named(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Name each tensor: by its key or field where it has one, else `output` or `output_N`."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, torch.Tensor):
        yield name or "output", result
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _named(item, f"{name}_{key}" if name else str(key))
    elif isinstance(result, list | tuple):
        for index, item in enumerate(result):
            yield from _named(item, f"{name or 'output'}_{index}")
    elif result is not None:
        raise Problem(
            f'model: output "{name or "output"}" is a {type(result).__name__}, and only tensors can be compared',
            "Wrap the module in one that returns tensors, or a tuple or dict of them.",
        )
