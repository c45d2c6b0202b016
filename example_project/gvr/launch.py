"""Compiles `kernel.cu` with NVRTC, once for each tier, dtype and GPU, and launches it on PyTorch's current stream."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gvr.routes import Tier

try:
    from cuda.bindings import driver, nvrtc
except ImportError as error:
    raise ImportError(
        "gvr compiles its kernel with cuda-bindings. Install the major version of PyTorch's CUDA, such as "
        "`pip install 'cuda-bindings==13.*'`, or set GVR_DISABLE=1 to use torch.topk."
    ) from error

SOURCE = Path(__file__).with_name("kernel.cu")
_KEY_BYTES = 8
_ARGUMENT_TYPES = (*[ctypes.c_void_p] * 4, ctypes.c_longlong, *[ctypes.c_int] * 4)
_MANTISSAS = {torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}


def launch(
    tier: Tier,
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    hint: torch.Tensor | None,
    out: torch.Tensor,
    next_n: int,
    ratio: int,
) -> None:
    """The columns of `scores` must be adjacent, and the other tensors contiguous."""
    device, (rows, width) = scores.device.index, scores.shape
    tensors = (scores, lengths, hint if tier.reads_hint else None, out)
    sizes = (scores.stride(0), width, out.shape[1], next_n, ratio)
    arguments = (*(0 if t is None else t.data_ptr() for t in tensors), *sizes)
    shape = (rows, 1, 1, tier.threads, 1, 1, tier.capacity * _KEY_BYTES)
    stream = torch.cuda.current_stream(device).cuda_stream
    with _current(device):
        function = _function(tier, scores.dtype, next_n == ratio == 1, device)
        _call(driver.cuLaunchKernel, function, *shape, stream, (arguments, _ARGUMENT_TYPES), 0)


def compile_tier(tier: Tier, dtype: torch.dtype, plain: bool, architecture: str) -> bytes:
    """Machine code for an architecture such as sm_90. This needs no GPU."""
    names = ("threads", "blocks", "capacity", "loads", "guesses")
    options = [f"-D{name.upper()}={getattr(tier, name):d}" for name in names]
    options += [f"-DMANTISSA={_MANTISSAS[dtype]}", f"-DPLAIN={plain:d}"]
    options += [f"--gpu-architecture={architecture}", "--std=c++17", "--ftz=false"]  # Subnormal scores must not tie.
    program = _call(nvrtc.nvrtcCreateProgram, SOURCE.read_bytes(), SOURCE.name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"NVRTC cannot compile {SOURCE} for {architecture}:\n{log[:-1].decode()}")
        code = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, code)
        return code
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


@functools.cache
def _function(tier: Tier, dtype: torch.dtype, plain: bool, device: int) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    module = _call(driver.cuModuleLoadData, compile_tier(tier, dtype, plain, f"sm_{major}{minor}"))
    function = _call(driver.cuModuleGetFunction, module, b"gvr_topk")
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call(driver.cuFuncSetAttribute, function, limit, tier.capacity * _KEY_BYTES)
    return function


@functools.cache
def _context(device: int) -> Any:
    """The one that PyTorch uses too."""
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device))


@contextmanager
def _current(device: int) -> Iterator[None]:
    _call(driver.cuCtxPushCurrent, _context(device))
    try:
        yield
    finally:
        _call(driver.cuCtxPopCurrent)


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status.value:
        raise RuntimeError(f"{function.__name__} failed with {status.name}. Set GVR_DISABLE=1 to use torch.topk.")
    return results[0] if results else None
