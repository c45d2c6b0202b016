"""A loaded package. It is called as from C++, with a flat list of tensors."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt.backends.float_mode import FloatMode
from pytest_gpt.backends.inductor import settings, undocumented
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.timing import Call
from pytest_gpt.store.arrays import dtype_named

_MOST_GRAPHS = 16


class _Package(Runner):
    def __init__(self, path: Path, kind: str, checked: Mapping[str, Span]) -> None:
        """A package that the user built does not say which shapes it takes, so it takes the `checked` ones."""
        self._settings = settings.read(path)
        self._spans = self._settings.spans or checked
        # Without the runner's own threads and events, which a CUDA graph cannot hold.
        load = functools.partial(torch._inductor.aoti_load_package, str(path), run_single_threaded=True)
        # Code built with unsafe maths can turn on flush-to-zero as it loads. That is dropped, since PyTorch's threads
        # would inherit it for good.
        model = FloatMode().run(load)
        built_for = model.get_metadata().get("AOTI_DEVICE_KEY", kind)
        if built_for != kind:
            raise ValueError(f"the package is for the device {built_for}, and this backend runs on {kind}")
        self._run = undocumented.flat_call(model)
        self._kind = kind
        takes, gives = undocumented.call_structure(model)
        self._inputs = [keys[-1] for keys in _leaves(takes)]
        self._outputs = list(map(_output_name, _leaves(gives)))

    def close(self) -> None:
        del self._run

    def _tensors(self, inputs: Arrays) -> list[Any]:
        """The inputs as tensors, in the package's order. They are copies, since a model may write to its inputs."""
        unclaimed = (name for name in inputs if name not in self._inputs)
        names = []
        for key in self._inputs:
            if isinstance(key, str):
                names.append(key)
            else:  # A positional argument has no name, and takes the next input that no keyword claims.
                names.append(next(unclaimed, f"number {key + 1}"))
        missing = [name for name in names if name not in inputs]
        if missing:
            raise ValueError(f'the engine takes an input "{missing[0]}" that the sample lacks')
        return [_tensor(self._checked(name, inputs[name])).to(self._kind) for name in names]

    def _checked(self, name: str, array: Array) -> Array:
        """Copy an input in the package's type. Its shape is checked here, or compiled code would read past its end."""
        span = self._spans.get(name)
        if span and not span.covers(array.shape, array.shape):
            raise ValueError(
                f'input "{name}" has shape {array.shape}, and the engine was built for {tuple(span.min)} to '
                f"{tuple(span.max)}. Widen shapes=."
            )
        dtype = self._settings.dtypes.get(name)
        if not dtype:
            return np.array(array, order="C")
        return np.array(array, dtype_named(dtype), order="C")

    def _arrays(self, tensors: list[Any]) -> dict[str, Array]:
        named = zip(self._outputs, tensors, strict=True)
        return {name: _array(tensor) for name, tensor in named if tensor is not None}


class CpuRunner(_Package):
    def __init__(self, path: Path, checked: Mapping[str, Span]) -> None:
        super().__init__(path, "cpu", checked)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        return self._arrays(self._run(self._tensors(inputs)))

    def bare_call(self, inputs: Arrays) -> Callable[[], object]:
        return functools.partial(self._run, self._tensors(inputs))


class CudaRunner(_Package):
    """A package on a GPU. It runs on a stream of its own, and is timed by events with the inputs on the device."""

    clock = "gpu"

    def __init__(self, path: Path, checked: Mapping[str, Span]) -> None:
        super().__init__(path, "cuda", checked)
        self._stream = torch.cuda.Stream()
        self._graphs: dict[tuple[object, ...], tuple[list[Any], Callable[[], list[Any]]]] = {}
        """By shapes, the least recently used first: the inputs that a graph reads, and its launch."""
        self._package_bytes = path.stat().st_size

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        with torch.cuda.stream(self._stream):
            tensors = self._tensors(inputs)
            if not self._settings.cuda_graph:
                return self._arrays(self._run(tensors))
            shapes = tuple(tensor.shape for tensor in tensors)
            if shapes not in self._graphs:
                kept = [tensor.clone() for tensor in tensors]
                self._graphs[shapes] = kept, self._captured(kept)
            kept, launch = self._graphs.pop(shapes)
            self._graphs[shapes] = kept, launch  # It is now the most recently used.
            if len(self._graphs) > _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            for place, tensor in zip(kept, tensors, strict=True):
                place.copy_(tensor)
            return self._arrays(launch())

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        with torch.cuda.stream(self._stream):
            tensors = self._tensors(inputs)
            launch: Callable[[], list[Any]] = functools.partial(self._run, tensors)
            if self._settings.cuda_graph:
                launch = self._captured(tensors)
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)

        def timed() -> Call:
            with torch.cuda.stream(self._stream):
                start.record()
                launch()
                end.record()
            end.synchronize()
            return Call(start.elapsed_time(end))

        return timed

    def device_memory(self) -> int:
        """The weights, which are outside PyTorch's allocator, and that allocator's peak."""
        return self._package_bytes + int(torch.cuda.max_memory_allocated())

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()
        super().close()

    def _captured(self, tensors: list[Any]) -> Callable[[], list[Any]]:
        self._run(tensors)  # The first call loads kernels, which cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = self._run(tensors)

        def launch(inputs: list[Any] = tensors) -> list[Any]:  # The argument keeps the graph's inputs alive.
            graph.replay()
            return outputs

        return launch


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


def _tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _array(tensor: Any) -> Array:
    """A copy, since an output may be one of the package's own constants."""
    tensor = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if tensor.dtype is torch.bfloat16:  # PyTorch does not convert it to NumPy.
        return np.asarray(tensor.view(torch.int16).numpy()).view(dtype_named("bfloat16"))
    return np.asarray(tensor.numpy())
