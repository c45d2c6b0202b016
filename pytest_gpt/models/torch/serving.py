"""A module as a plain PyTorch service runs it, so that an engine can be timed against it."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import counted, user_code
from pytest_gpt.core.timing import Call
from pytest_gpt.data.signature import as_array
from pytest_gpt.data.state import Keeper, State
from pytest_gpt.models.torch.arguments import Form
from pytest_gpt.models.torch.forward import Forward, unwrapped
from pytest_gpt.store.arrays import dtype_named

_KEEPER = Keeper("the source models", lambda tensor: as_array(tensor, "state"))


@dataclass(frozen=True)
class ServedModule:
    """Its time is that of the forward pass and of the copies to and from the device. Our own work is left out."""

    name: str
    module: Any
    forward: Forward
    form_of: Callable[[Mapping[str, Any]], Form]
    device: str

    def __call__(
        self, inputs: Mapping[str, Any], on_device: Collection[str], state: Collection[str]
    ) -> tuple[dict[str, Any], Call]:
        seconds: list[float] = []
        tensors = {name: _given(value) for name, value in inputs.items()}
        with user_code(self.name), torch.no_grad():
            with self._timed([]):  # Before the clock starts.
                tensors |= {name: tensors[name].to(self.device) for name in on_device}
            with self._timed(seconds):
                tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
            arguments = self.form_of(inputs).filled(tensors)
            with self._timed(seconds):
                result = self.forward(self.module, arguments)
            outputs = self.forward.named(result, inputs)
            with self._timed(seconds):
                on_host = {name: tensor.cpu() for name, tensor in outputs.items() if name not in state}
        for name, tensor in outputs.items():
            if name in on_host:
                outputs[name] = as_array(on_host[name], name)
            else:
                dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
                outputs[name] = State(tensor, tuple(tensor.shape), dtype, _KEEPER)
        return outputs, Call(sum(seconds) * 1e3)

    @contextmanager
    def _timed(self, seconds: list[float]) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)


@contextmanager
def place(on_gpu: bool, threads: int | None) -> Iterator[tuple[str, str]]:
    """Sets PyTorch up to run where an engine does. Gives the device, and what to call a model that runs there."""
    device = "cuda" if on_gpu and torch.cuda.is_available() else "cpu"
    with using_threads(threads):
        if device == "cuda":
            where = "on the GPU"
        elif on_gpu:
            where = "on the CPU, not the GPU"
        else:
            where = f"with {counted(torch.get_num_threads(), 'thread')}"
        yield device, f"the source model in PyTorch {where}"


def tensor_of(array: Array) -> Any:
    """A copy of the array, on the CPU."""
    if array.dtype.name == "bfloat16":  # torch.from_numpy does not know this type.
        return torch.from_numpy(array.astype(np.float32)).to(torch.bfloat16)
    return torch.from_numpy(array.copy())


def _given(value: Any) -> Any:
    if isinstance(value, State):
        value = value.held_for(_KEEPER.model)
    if isinstance(value, torch.Tensor):
        return value
    return tensor_of(value)


def moved_to(module: Any, device: str) -> Any:
    """The module if it is there already, and else a copy that is. The user's own is never moved."""
    if all(tensor.device.type == device for tensor in (*module.parameters(), *module.buffers())):
        return module
    return with_tensors(unwrapped(module), lambda tensor: tensor.to(device))


def with_tensors(module: Any, convert: Callable[[Any], Any]) -> Any:
    """A copy of the module with each tensor converted. It shares those that `convert` returns as they are."""
    # deepcopy takes these in place of its own copies, so no weight is copied twice and tied ones stay tied.
    converted = {}
    for submodule in module.modules():
        for value in (*submodule.buffers(recurse=False), *vars(submodule).values()):
            if isinstance(value, torch.Tensor):
                converted[id(value)] = convert(value.detach())
    for weight in module.parameters():
        converted[id(weight)] = torch.nn.Parameter(convert(weight.detach()), requires_grad=False)
    return copy.deepcopy(module, converted)


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """PyTorch has one count for the whole process. None leaves it as it is."""
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
