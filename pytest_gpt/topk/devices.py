"""Where a kernel runs: None for NumPy, or a PyTorch device. PyTorch is imported only for the latter."""

from __future__ import annotations

import importlib.util
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from pytest_gpt.core.platform import cpu_architecture

_MULTIPROCESSORS = 132


class Unavailable(ValueError):
    """This machine does not have the device."""


class Lost(RuntimeError):
    """An earlier kernel made the GPU unusable. That is no skip: the earlier test may have been expected to fail."""


def named(device: object) -> str | None:
    if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise ValueError(
            f'device={device!r} is not allowed. Use None for NumPy arrays, or "cpu" or "cuda" for tensors.'
        )
    return None if device is None else str(device)


def is_cuda(device: str | None) -> bool:
    return device is not None and device.startswith("cuda")


def torch() -> Any:
    return sys.modules["torch"]


def using(device: str | None) -> AbstractContextManager[Any]:
    """Make the device the current one, or raise Unavailable."""
    if device is None:
        return nullcontext()
    try:
        import torch
    except ImportError:
        raise Unavailable(
            f'device="{device}" needs PyTorch. Install it with: pip install "pytest-gpt[torch]"'
        ) from None
    if not is_cuda(device):
        return nullcontext()
    if not torch.cuda.is_available() or (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise Unavailable(f'device="{device}": PyTorch finds no such GPU on this machine.')
    current: AbstractContextManager[Any] = torch.cuda.device(device)
    return current


def require_alive(device: str | None) -> None:
    if is_lost(device):
        raise Lost(
            "nothing was checked: an earlier test left the GPU unusable in this process. isolate=True avoids that"
        )


def multiprocessors(device: str | None) -> int:
    """The GPU's count. Where there is no GPU, an H100's."""
    with suppress(Unavailable):
        if is_cuda(device):
            using(device)
            return int(torch().cuda.get_device_properties(device).multi_processor_count)
    return _MULTIPROCESSORS


def has_cuda_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def occupy(stream: object) -> None:
    """Queue some tens of milliseconds of work for every multiprocessor."""
    with torch().cuda.stream(stream):
        square = torch().zeros(4096, 4096, device="cuda", dtype=torch().float32)
        for _ in range(8):
            torch().mm(square, square)


def describe(device: str | None) -> str:
    return str(torch().cuda.get_device_name(device)) if is_cuda(device) else cpu_architecture()


def wait(device: str | None) -> None:
    if is_cuda(device):
        torch().cuda.synchronize(device)


def is_lost(device: str | None) -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    try:
        wait(device)
    except RuntimeError:
        return True
    return False


def capture(call: Callable[[], Any]) -> tuple[Any, Any]:
    """A CUDA graph of the call, and the result that its replays fill in."""
    cuda = torch().cuda
    graph = cuda.CUDAGraph()
    cuda.synchronize()
    with cuda.stream(cuda.Stream()):
        call()
        _refusing_to_synchronise(call)
        cuda.synchronize()
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    return graph, result


def _refusing_to_synchronise(call: Callable[[], Any]) -> None:
    """A capture that fails half way can harm later tests, so find the usual cause before it starts."""
    cuda = torch().cuda
    before = cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        cuda.set_sync_debug_mode("error")
        try:
            call()
        finally:
            cuda.set_sync_debug_mode(before)
