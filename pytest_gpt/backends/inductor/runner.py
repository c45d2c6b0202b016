"""A loaded package. It is called as from C++, with a flat list of tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from pytest_gpt.backends.float_mode import FloatMode
from pytest_gpt.backends.inductor import settings, undocumented
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.data.device import tensor_as_array
from pytest_gpt.store.arrays import dtype_named

T = TypeVar("T")


class Package:
    def __init__(self, path: Path, kind: str, checked: Mapping[str, Span]) -> None:
        """A package that the user built does not say which shapes it takes, so it takes the `checked` ones."""
        self.settings = settings.read(path)
        self.dtypes = {name: dtype_named(dtype) for name, dtype in self.settings.dtypes.items()}
        self._spans = self.settings.spans or checked
        # Without the runner's own threads and events, which a CUDA graph cannot hold.
        load = functools.partial(torch._inductor.aoti_load_package, str(path), run_single_threaded=True)
        # Code built with unsafe maths can turn on flush-to-zero as it loads. That is dropped, since PyTorch's threads
        # would inherit it for good.
        model = FloatMode().run(load)
        built_for = model.get_metadata().get("AOTI_DEVICE_KEY", kind)
        if built_for != kind:
            raise ValueError(f"the package is for the device {built_for}, and this backend runs on {kind}")
        self.run = undocumented.flat_call(model)
        takes, gives = undocumented.call_structure(model)
        self._inputs = [keys[-1] for keys in _leaves(takes)]
        self.outputs = list(map(_output_name, _leaves(gives)))

    def close(self) -> None:
        del self.run

    def in_order(self, inputs: Mapping[str, T]) -> dict[str, T]:
        """The inputs that the package takes, in its order."""
        ordered = {}
        for key in self._inputs:
            if isinstance(key, str):
                name = key
            else:  # A positional argument has no name, and takes the next input that no keyword claims.
                unclaimed = (name for name in inputs if name not in self._inputs and name not in ordered)
                name = next(unclaimed, f"number {key + 1}")
            if name not in inputs:
                raise ValueError(f'the engine takes an input "{name}" that the sample lacks')
            ordered[name] = inputs[name]
        return ordered

    def check_shapes(self, inputs: Mapping[str, Any]) -> None:
        """Compiled code checks nothing, and would read past the end of an input."""
        for name, value in inputs.items():
            span = self._spans.get(name)
            if span and not span.covers(value.shape, value.shape):
                raise ValueError(
                    f'input "{name}" has shape {value.shape}, and the engine was built for {tuple(span.min)} to '
                    f"{tuple(span.max)}. Widen shapes=."
                )


class CpuRunner(Runner):
    def __init__(self, path: Path, checked: Mapping[str, Span]) -> None:
        self._package = Package(path, "cpu", checked)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        named = zip(self._package.outputs, self._package.run(self._tensors(inputs)), strict=True)
        # Copies, since an output may be one of the package's own constants.
        return {name: tensor_as_array(tensor.detach()).copy() for name, tensor in named if tensor is not None}

    def bare_call(self, inputs: Arrays) -> Callable[[], object]:
        return functools.partial(self._package.run, self._tensors(inputs))

    def close(self) -> None:
        self._package.close()

    def _tensors(self, inputs: Arrays) -> list[Any]:
        """The inputs in the package's order and types. They are copies, since a model may write to its inputs."""
        package = self._package
        ordered = package.in_order(inputs)
        package.check_shapes(ordered)
        return [as_tensor(np.array(array, package.dtypes.get(name), order="C")) for name, array in ordered.items()]


def _leaves(spec: Mapping[str, Any], path: tuple[str | int, ...] = ()) -> Iterator[tuple[str | int, ...]]:
    """The keys that lead to each tensor, from PyTorch's JSON of a call's structure."""
    if spec["type"] is None:
        yield path
        return
    children = spec["children_spec"]
    keys = None
    if isinstance(spec["context"], str) and spec["context"].startswith("["):
        keys = json.loads(spec["context"])
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _leaves(child, (*path, key))


def _output_name(keys: tuple[str | int, ...]) -> str:
    """The name that the source module's output has: its keys joined, as in `logits` or `output_0`."""
    if not keys or not isinstance(keys[0], str):
        keys = ("output", *keys)
    return "_".join(map(str, keys))


def as_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
