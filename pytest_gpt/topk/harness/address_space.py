"""Arrays of billions of cells in little real memory, so that offsets pass 2^31."""

from __future__ import annotations

import tempfile
import weakref
from typing import Any

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.oracle.arrays import Array

GRANULE = 2 << 20
"""The bytes in which a GPU maps memory."""


def reserve(cells: int, itemsize: int, period: int, device: str | None) -> Array:
    """A flat array of integers, of which the caller may use one period's worth of cells.

    On a GPU, cells that lie a multiple of `period` apart are the same memory. On the host it is a sparse file.
    """
    if devices.is_cuda(device):
        return devices.torch().as_tensor(_Repeating(cells, itemsize, period * itemsize), device=device)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, f"i{itemsize}", "w+", shape=cells))


class _Repeating:
    """One block of the current GPU's memory, mapped again and again."""

    def __init__(self, cells: int, itemsize: int, block: int) -> None:
        from cuda.bindings import driver

        cuda = devices.torch().cuda
        cuda.synchronize()  # This also makes the device's context the thread's.
        memory, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (memory.location, access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, cuda.current_device()
        size = -(-cells * itemsize // block) * block
        handle = _call(driver.cuMemCreate, block, memory, 0)
        address = int(_call(driver.cuMemAddressReserve, size, 0, 0, 0))
        weakref.finalize(self, _release, driver, handle, address, size, block).atexit = False
        for start in range(address, address + size, block):
            _call(driver.cuMemMap, start, block, 0, handle, 0)
        _call(driver.cuMemSetAccess, address, size, [access], 1)
        self.__cuda_array_interface__ = {
            "shape": (cells,),
            "typestr": f"<i{itemsize}",
            "data": (address, False),
            "version": 2,
        }


def _release(driver: Any, handle: Any, address: int, size: int, block: int) -> None:
    """Errors are passed over: after an illegal access, every call fails."""
    driver.cuCtxSynchronize()
    for start in range(address, address + size, block):
        driver.cuMemUnmap(start, block)
    driver.cuMemAddressFree(address, size)
    driver.cuMemRelease(handle)


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status.value:
        raise RuntimeError(f'{function.__name__} failed with {status.name}. Leave scale="serving" out on this GPU.')
    return results[0] if results else None
