"""The little of CUDA's driver API and of NVML that running an engine takes."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import reason

try:
    import pynvml
    from cuda.bindings import driver
except ImportError as error:
    raise Unavailable(f"{reason(error)}; pip install cuda-bindings nvidia-ml-py") from None


def call(name: str, *arguments: object) -> Any:
    """Call a function of the driver API, and return its first result. Raise if it fails."""
    status, *results = getattr(driver, name)(*arguments)
    if int(status):
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def _primary_context() -> Any:
    call("cuInit", 0)
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0))


def activate() -> None:
    """Use the first visible GPU, in the context that PyTorch and TensorRT share."""
    call("cuCtxSetCurrent", _primary_context())


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    driver: str
    cuda: str
    uuid: str


def gpu() -> Gpu:
    """The GPU in use. CUDA is asked, not NVML: it tells MIG slices apart, and NVML finds no device on a Jetson."""
    try:
        activate()
        device = call("cuCtxGetDevice")
        kinds = driver.CUdevice_attribute
        major = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        cuda = call("cuDriverGetVersion")
        # In CUDA 12, only the second version tells slices apart.
        if hasattr(driver, "cuDeviceGetUuid_v2"):
            identity = call("cuDeviceGetUuid_v2", device)
        else:
            identity = call("cuDeviceGetUuid", device)
        return Gpu(
            call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
            f"{major}.{minor}",
            _driver_version(),
            f"{cuda // 1000}.{cuda % 1000 // 10}",
            f"GPU-{uuid.UUID(bytes=bytes(identity.bytes))}",
        )
    except Exception as error:  # Without a driver, the bindings raise whatever their loader does.
        raise Unavailable(f"no GPU can be used: {reason(error, 200)}") from None


def _driver_version() -> str:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return "unknown"


class Buffer:
    """Device memory. It is never empty, since TensorRT wants an address for an empty tensor too."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)
        self.pointer = int(call("cuMemAlloc", self.size))

    def free(self) -> None:
        driver.cuMemFree(self.pointer)


class Stream:
    def __init__(self) -> None:
        self.handle = call("cuStreamCreate", 1)  # Non-blocking: it does not wait for the default stream.
        self._start = call("cuEventCreate", 0)
        self._end = call("cuEventCreate", 0)

    def upload(self, array: Array, pointer: int) -> None:
        if array.nbytes:
            call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self.handle)
            self.wait()

    def download(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        if array.nbytes:
            call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self.handle)
            self.wait()
        return array

    def copy(self, source: int, target: int, size: int) -> None:
        if size:
            call("cuMemcpyDtoDAsync", target, source, size, self.handle)

    def poison(self, buffer: Buffer) -> None:
        """Fill with NaNs, so that an unwritten output cannot pass on what an earlier engine left there."""
        call("cuMemsetD8Async", buffer.pointer, 0xFF, buffer.size, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def time_ms(self, enqueue: Callable[[], None]) -> float:
        call("cuEventRecord", self._start, self.handle)
        enqueue()
        call("cuEventRecord", self._end, self.handle)
        call("cuEventSynchronize", self._end)
        return float(call("cuEventElapsedTime", self._start, self._end))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        call("cuStreamBeginCapture", self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            graph = call("cuStreamEndCapture", self.handle)
        executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)
        return Graph(executable, self)

    def close(self) -> None:
        driver.cuEventDestroy(self._start)
        driver.cuEventDestroy(self._end)
        driver.cuStreamDestroy(self.handle)


@dataclass(frozen=True)
class Graph:
    executable: Any
    stream: Stream

    def launch(self) -> None:
        call("cuGraphLaunch", self.executable, self.stream.handle)

    def close(self) -> None:
        driver.cuGraphExecDestroy(self.executable)
