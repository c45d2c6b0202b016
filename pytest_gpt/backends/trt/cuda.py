"""The little of CUDA's driver API and of NVML that running an engine takes."""

from __future__ import annotations

import functools
import mmap
import os
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.backends.lanes import CAPTURE_LOCK
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import reason

try:
    import pynvml
    from cuda import bindings
    from cuda.bindings import driver
except ImportError as error:
    raise Unavailable(f"{reason(error)}; pip install cuda-bindings nvidia-ml-py") from None

_LEAST_CUDA_FOR_BINDINGS_13 = 12, 8
"""They time a call with `cuEventElapsedTime_v2`, which no earlier driver has."""
_NO_TIMING = 2
"""`CU_EVENT_DISABLE_TIMING`, with which an event is cheaper."""


def call(name: str, *arguments: object) -> Any:
    """Call a function of the driver API, and return its first result. Raise if it fails."""
    results = getattr(driver, name)(*arguments)
    if results[0]:
        raise RuntimeError(f"{name} failed with {results[0].name}")
    return results[1] if len(results) > 1 else None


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
        number = call("cuDriverGetVersion")
        # In CUDA 12, only the second version tells slices apart.
        if hasattr(driver, "cuDeviceGetUuid_v2"):
            identity = call("cuDeviceGetUuid_v2", device)
        else:
            identity = call("cuDeviceGetUuid", device)
        cuda = number // 1000, number % 1000 // 10
        found = Gpu(
            call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
            f"{major}.{minor}",
            _driver_version(),
            ".".join(map(str, cuda)),
            f"GPU-{uuid.UUID(bytes=bytes(identity.bytes))}",
        )
    except Exception as error:  # Without a driver, the bindings raise whatever their loader does.
        raise Unavailable(f"no GPU can be used: {reason(error, 200)}") from None
    if cuda < _LEAST_CUDA_FOR_BINDINGS_13 and not bindings.__version__.startswith("12."):
        raise Unavailable(
            f"cuda-bindings {bindings.__version__} cannot time a call with this driver, which is for CUDA "
            f'{found.cuda}; pip install "cuda-bindings<13", as the extras tensorrt-cu12 and tensorrt-rtx-cu12 do'
        )
    return found


def _driver_version() -> str:
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return "unknown"


def device_of(pointer: int) -> int:
    return int(call("cuPointerGetAttribute", driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer))


def wait_for_every_stream() -> None:
    with CAPTURE_LOCK:
        call("cuCtxSynchronize")


def _release_with(owner: object, function: str, resource: object) -> None:
    """Have the driver release a resource when its owner goes, which can be on any thread and after the engine."""
    process = os.getpid()

    def release() -> None:
        if os.getpid() == process:  # A forked child has no CUDA.
            driver.cuCtxPushCurrent(_primary_context())
            getattr(driver, function)(resource)
            driver.cuCtxPopCurrent()

    weakref.finalize(owner, release).atexit = False


class Buffer:
    """Device memory. It is never empty, since TensorRT wants an address for an empty tensor too."""

    def __init__(self, size: int) -> None:
        self.size = max(size, 1)
        self.pointer = int(call("cuMemAlloc", self.size))
        _release_with(self, "cuMemFree", self.pointer)


class PinnedMemory:
    """Host memory that the device can write to while the host goes on."""

    def __init__(self, size: int) -> None:
        self.bytes = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.pointer = self.bytes.ctypes.data
        driver.cuMemHostRegister(self.pointer, size, 0)  # Where this fails, copies are still right, but each waits.

    def close(self) -> None:
        driver.cuMemHostUnregister(self.pointer)


class Stream:
    """Its copies and launches are queued, and have happened once `wait` returns."""

    def __init__(self) -> None:
        self._stream = call("cuStreamCreate", 1)  # Non-blocking: it does not wait for the default stream.
        self.handle = int(self._stream)
        _release_with(self, "cuStreamDestroy", self._stream)
        self._start = self._event(timed=True)
        self._end = self._event(timed=True)
        self._here = self._event(timed=False)
        self._elsewhere = self._event(timed=False)

    def _event(self, timed: bool) -> Any:
        event = call("cuEventCreate", 0 if timed else _NO_TIMING)
        _release_with(self, "cuEventDestroy", event)
        return event

    def upload(self, array: Array, pointer: int) -> None:
        if array.nbytes:
            call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self._stream)

    def download(self, pointer: int, host_pointer: int, size: int) -> None:
        if size:
            call("cuMemcpyDtoHAsync", host_pointer, pointer, size, self._stream)

    def copy(self, source: int, target: int, size: int) -> None:
        if size:
            call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def poison(self, pointer: int, size: int) -> None:
        """Fill with NaNs, so that an unwritten output cannot pass on what an earlier call left there."""
        if size:
            call("cuMemsetD8Async", pointer, 0xFF, size, self._stream)

    def launch(self, graph: Graph) -> None:
        call("cuGraphLaunch", graph.executable, self._stream)

    def wait(self) -> None:
        call("cuStreamSynchronize", self._stream)

    def follow(self, other: int) -> None:
        """Start later work only after what another stream has queued so far. The host does not wait."""
        is_busy = driver.cuStreamQuery(other)[0]  # Asking is cheaper than an event, for the device too.
        if is_busy:
            call("cuEventRecord", self._elsewhere, other)
            call("cuStreamWaitEvent", self._stream, self._elsewhere, 0)

    def precede(self, other: int) -> None:
        """The reverse of `follow`. Any thread may call this."""
        call("cuEventRecord", self._here, self._stream)
        call("cuStreamWaitEvent", other, self._here, 0)

    def time_ms(self, enqueue: Callable[[], None]) -> float:
        call("cuEventRecord", self._start, self._stream)
        enqueue()
        call("cuEventRecord", self._end, self._stream)
        call("cuEventSynchronize", self._end)
        return float(call("cuEventElapsedTime", self._start, self._end))

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Record what `enqueue` puts on this stream. No other thread may use the stream meanwhile."""
        with CAPTURE_LOCK:
            call("cuStreamBeginCapture", self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                enqueue()
            except BaseException:
                with suppress(RuntimeError):  # Its error would hide the cause.
                    driver.cuGraphDestroy(call("cuStreamEndCapture", self._stream))
                raise
            graph = call("cuStreamEndCapture", self._stream)
        try:
            return Graph(call("cuGraphInstantiate", graph, 0))
        finally:
            driver.cuGraphDestroy(graph)


class Graph:
    def __init__(self, executable: Any) -> None:
        self.executable = executable
        _release_with(self, "cuGraphExecDestroy", executable)
