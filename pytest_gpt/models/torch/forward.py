"""How a module is called with named arguments, and what its results are named."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from pytest_gpt.core.problem import Problem, listing, nearest, user_code
from pytest_gpt.data import nesting

UNNAMED_OUTPUT = re.compile(r"output(_\d+)?")


class Forward:
    """The parameters of a module's `forward`, seen through `torch.compile` and `DataParallel`."""

    def __init__(self, module: Any, positional: int = 0) -> None:
        """The first `positional` parameters cannot be given by name."""
        inner = unwrapped(module)
        self._name = f"{type(inner).__name__}.forward"
        with user_code(f"model: reading the parameters of {self._name}()"):
            parameters = inspect.signature(inner.forward).parameters.values()
            outermost = _by_name(inspect.signature(module.forward).parameters.values())
        self.lone_input = next(iter(outermost), "input")
        """The name for an array that a sample gives without one."""
        self._parameters = _by_name(parameters)
        self._positional = list(self._parameters)[:positional]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def argument_names(self, sample: Collection[str], outputs_for: Callable[[list[str]], Collection[str]]) -> list[str]:
        """Which of a sample's keys are arguments. `outputs_for` names what a call with some of them returns."""
        required = [name for name, p in self._parameters.items() if p.default is p.empty]
        named = [name for name in self._parameters if name in sample]
        keys = [key for key in sample if not UNNAMED_OUTPUT.fullmatch(key)]
        stray = [key for key in keys if key not in self._parameters]
        complete = set(required) <= set(named)
        fits_by_name = complete and len(named) > 0
        # A lone input can go by any name: nn.Sequential calls its own "input".
        if len(keys) == 1 and len(required) <= 1 and not fits_by_name:
            return keys
        if complete and self._takes_any and stray:
            # **kwargs gets the keys that name no output. If the module cannot run without them, it gets them all.
            with suppress(Problem):
                references = outputs_for(named)
                stray = [key for key in stray if key not in references]
            return named + stray
        if fits_by_name:
            return named
        advice = "Name each input after its parameter. "
        if stray:
            advice += nearest(stray[0], self._parameters)
        raise Problem(f"data: the keys {listing(keys)} do not fit {self._name}({', '.join(self._parameters)})", advice)

    def __call__(self, module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Call the module, and return its result's fields or items by name. Those may be nests themselves."""
        if len(arguments) == 1 and not arguments.keys() & self._parameters.keys():
            result = module(*arguments.values())
        else:
            by_name = {name: value for name, value in arguments.items() if name not in self._positional}
            result = module(*(arguments[name] for name in self._positional), **by_name)
        if isinstance(result, torch.Tensor) or not nesting.holds_arrays(result):
            if isinstance(result, Mapping):
                return dict(result)
            return {"output": result}
        if isinstance(result, list | tuple) and not hasattr(result, "_fields"):
            return {f"output_{index}": item for index, item in enumerate(result)}
        return {str(key): item for key, item in nesting.items(result).items()}

    def named(self, result: Mapping[str, Any], inputs: Collection[str]) -> dict[str, Any]:
        """The tensors in a result, by the names that an engine gives them."""
        outputs = {}
        for name, tensor in _tensors(result):
            if name in inputs:
                name = nesting.CLASH + name
            outputs[name] = tensor
        if not outputs:
            raise Problem(f"model: {self._name}() returned no tensor", "Return what the engine should compute.")
        return outputs


def unwrapped(module: Any) -> Any:
    """The module inside any wrappers of `torch.compile` and `DataParallel`."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    if compiled is not None:
        return unwrapped(compiled)
    return module


def _by_name(parameters: Collection[inspect.Parameter]) -> dict[str, inspect.Parameter]:
    return {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _tensors(result: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, leaf in nesting.leaves(dict(result)).items():
        if isinstance(leaf, torch.Tensor):
            yield name, leaf
        elif not _is_empty(leaf):
            raise Problem(
                f'model: output "{name}" is a {type(leaf).__name__}, and only tensors can be compared',
                "Wrap the module in one that returns tensors, or a tuple or dict of them.",
            )


def _is_empty(leaf: object) -> bool:
    return leaf is None or (isinstance(leaf, list | tuple) and all(map(_is_empty, leaf)))
