"""A package on a GPU.

A call that leaves everything on the device runs on the caller's current stream and does not wait, as a module would.
Any other runs on a stream of its own, so that calls from several threads overlap, and waits once at its end.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt.backends.inductor.runner import Package, as_tensor
from pytest_gpt.backends.lanes import CAPTURE_LOCK, Graphs, Lanes
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray, TensorArray, current_torch_stream, on_host, tensor_as_array

_ALIGNMENT = 16
"""Generated kernels take it that an input's address is a multiple of this."""
_MOST_STAGED_BYTES = 2 << 20
"""A larger output does not come to the host through pinned memory, which PyTorch would keep for good."""


class CudaRunner(Runner):
    clock = "gpu"
    thread_safe = True
    takes_device_arrays = True

    def __init__(self, path: Path, checked: Mapping[str, Span]) -> None:
        with torch.cuda.device(0):
            package = Package(path, "cuda", checked)
        self.package = package
        queuing = threading.Lock()

        def run(tensors: list[Any]) -> list[Any]:
            with queuing:  # A package queues one call at a time, although the device can run several.
                return package.run(tensors)

        self.lanes = Lanes(lambda: _Lane(package, run))
        self._package_bytes = path.stat().st_size

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        return self.call(inputs)

    def call(self, inputs: Mapping[str, Any], resident: Container[str] = (), poison: bool = False) -> dict[str, Any]:
        """A package allocates its outputs itself, so there is nothing to poison."""
        lane = self.lanes.take()
        try:
            return lane.call(self.package.in_order(inputs), resident)
        finally:
            self.lanes.give_back(lane)

    def upload(self, array: Array) -> DeviceArray:
        uploaded = TensorArray(_host_tensor(array, None).to("cuda:0"), torch.cuda.current_stream(0))
        uploaded.is_ready = True
        return uploaded

    def wait(self) -> None:
        for lane in self.lanes.all:
            stream = lane.last_stream
            if stream is not lane.stream:  # There nothing is left running, and another thread may be capturing.
                stream.synchronize()

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        """By CUDA events around the package's launch."""
        package = self.package
        on_device = {}
        for name, array in package.in_order(inputs).items():
            on_device[name] = self.upload(np.asarray(array, package.dtypes.get(name)))
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)

        def timed() -> Call:
            with self.lanes.one() as lane:
                lane.call(on_device, package.outputs, (start, end))
            end.synchronize()
            return Call(start.elapsed_time(end))

        timed()  # The first call loads kernels.
        return timed

    def device_memory(self) -> int:
        """The weights, which are outside PyTorch's allocator, and that allocator's peak."""
        return self._package_bytes + int(torch.cuda.max_memory_allocated(0))

    def close(self) -> None:
        self.lanes.close()
        self.package.close()


class _Captured:
    """A graph, with the tensors that it reads and writes."""

    def __init__(self, lane: _Lane, tensors: list[Any]) -> None:
        self._lane = lane
        # The lane's graphs can share memory, since they take turns and their outputs are copied at once.
        pool = next((other.graph.pool() for other in lane.graphs.kept.values()), None)
        lane.stream.wait_stream(lane.last_stream)
        # A tensor from a caller's inference mode could not be written to by a later caller outside it.
        with CAPTURE_LOCK, torch.cuda.stream(lane.stream), torch.inference_mode(False):
            self.inputs = [tensor.to("cuda:0", copy=True) for tensor in tensors]
            lane.run(self.inputs)  # The first call loads kernels, which cannot be captured.
            lane.stream.synchronize()
            self.graph: Any = torch.cuda.CUDAGraph()
            # `torch.cuda.graph` would also wait for the whole device and empty the allocator's cache.
            self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                self.outputs = lane.run(self.inputs)
            finally:
                self.graph.capture_end()

    def close(self) -> None:
        self._lane.last_stream.synchronize()
        with CAPTURE_LOCK:
            del self.graph, self.inputs, self.outputs


class _Lane:
    """A stream and the graphs of one call at a time."""

    def __init__(self, package: Package, run: Callable[[list[Any]], list[Any]]) -> None:
        self._package = package
        self.run = run
        self.stream = torch.cuda.Stream(0)
        self.last_stream = self.stream
        """The one that the latest call ran on, and may still be running on."""
        self.graphs: Graphs[_Captured] = Graphs()

    def call(
        self, inputs: Mapping[str, Any], resident: Container[str], events: tuple[Any, Any] | None = None
    ) -> dict[str, Any]:
        """As `Runner.call`. `events` are recorded just before and after the package's own work."""
        callers = current_torch_stream()
        if self._stays_on_device(inputs, resident):
            outputs = self._launch(inputs, callers, events)
            return {name: TensorArray(_own_copy(tensor), callers) for name, tensor in outputs.items()}
        if any(isinstance(value, DeviceArray) and value.is_lent for value in inputs.values()):
            self.stream.wait_stream(callers)
        with torch.cuda.stream(self.stream):
            return self._handed_over(self._launch(inputs, self.stream, events), resident)

    def close(self) -> None:
        self.last_stream.synchronize()
        self.graphs.close()

    def _stays_on_device(self, inputs: Mapping[str, Any], resident: Container[str]) -> bool:
        for value in inputs.values():
            if not isinstance(value, TensorArray):
                return False
        for name in self._package.outputs:
            if name not in resident:
                return False
        return bool(torch.cuda.current_device() == 0)

    def _launch(self, inputs: Mapping[str, Any], stream: Any, events: tuple[Any, Any] | None) -> dict[str, Any]:
        """Queue the call on `stream`, which is the current one. The next call may write to the tensors returned."""
        package = self._package
        shapes = tuple([value.shape for value in inputs.values()])
        if shapes not in self.graphs.kept:
            package.check_shapes(inputs)
        tensors = [self._tensor(name, value, stream) for name, value in inputs.items()]
        if stream is not self.last_stream:
            if self.last_stream is not self.stream:  # A call on the lane's own stream has ended when it returns.
                stream.wait_stream(self.last_stream)
            self.last_stream = stream
        captured = None
        if package.settings.cuda_graph:
            captured = self.graphs.get(shapes, lambda: _Captured(self, tensors))
        if captured:
            for place, tensor in zip(captured.inputs, tensors, strict=True):
                place.copy_(tensor, non_blocking=True)
        else:
            tensors = [self._readable(name, tensor) for name, tensor in zip(inputs, tensors, strict=True)]
        if events:
            events[0].record(stream)
        if captured:
            captured.graph.replay()
            outputs = captured.outputs
        else:
            outputs = self.run(tensors)
        if events:
            events[1].record(stream)
        return {name: tensor for name, tensor in zip(package.outputs, outputs, strict=True) if tensor is not None}

    def _tensor(self, name: str, value: Array | DeviceArray, stream: Any) -> Any:
        """An input as a tensor of the package's type, on the host or the device, that `stream` may read."""
        dtype = self._package.dtypes.get(name)
        if not isinstance(value, DeviceArray) or (dtype is not None and value.dtype != dtype):
            return _host_tensor(on_host(value), dtype)
        if not isinstance(value, TensorArray):
            try:
                return torch.from_dlpack(value)
            except BufferError:
                return _host_tensor(value.to_host(), dtype)
        tensor = value.owner
        if value.stream != stream.cuda_stream:
            if not value.is_ready:
                stream.wait_stream(value.torch_stream)
            if stream is not self.stream:  # The call returns before it has read the tensor.
                tensor.record_stream(stream)
        return tensor.detach() if tensor.requires_grad else tensor

    def _readable(self, name: str, tensor: Any) -> Any:
        """The tensor itself if the package can take it as it is and leaves it alone, or else a copy on the device."""
        if tensor.is_cuda and name in self._package.settings.only_read and tensor.data_ptr() % _ALIGNMENT == 0:
            return tensor
        return tensor.to("cuda:0", non_blocking=True, copy=True)

    def _handed_over(self, tensors: Mapping[str, Any], resident: Container[str]) -> dict[str, Any]:
        """Copy each output to where the caller wants it, with one wait for all."""
        copies = {}
        for name, tensor in tensors.items():
            if name in resident:
                copies[name] = _own_copy(tensor)
            else:
                is_small = tensor.nbytes <= _MOST_STAGED_BYTES
                copies[name] = tensor.to("cpu", non_blocking=is_small, memory_format=torch.contiguous_format, copy=True)
        self.stream.synchronize()
        outputs: dict[str, Any] = {}
        for name, copy in copies.items():
            if name in resident:
                outputs[name] = TensorArray(copy, self.stream)
                outputs[name].is_ready = True
            elif copy.nbytes <= _MOST_STAGED_BYTES:
                outputs[name] = tensor_as_array(copy).copy()
            else:
                outputs[name] = tensor_as_array(copy)
        return outputs


def _own_copy(tensor: Any) -> Any:
    """An output may be a graph's own tensor, a view of an input, or one of the package's constants."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _host_tensor(array: Array, dtype: np.dtype[Any] | None) -> Any:
    """PyTorch takes only an array that can be written to."""
    return as_tensor(np.require(array, dtype, ["C", "W"]))
