"""An argument of a kernel, laid out in memory between guard cells, with a record of what it should hold."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.harness import address_space
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array

_GUARD_BYTES = 1024
_ALIGNED = 256
_HOST_CELLS, _DEVICE_CELLS = 1 << 16, 1 << 24
_ALIASED_BYTES = 16 << 20


class Buffer:
    def __init__(
        self,
        array: Array,
        order: Array | None,
        filler: int,
        device: str | None,
        layout: str = "contiguous",
        alignment: int = 1,
    ) -> None:
        """It holds the array's rows in this order. Every cell around them holds the bits `filler`."""
        self._gpu = device if devices.is_cuda(device) else None
        self._filler, self._layout, self._itemsize = filler, layout, array.itemsize
        self._source = arrays.to_device(array.view(f"i{array.itemsize}").reshape(len(array), -1), self._gpu)
        self._order = None if order is None else arrays.to_device(order, self._gpu)
        rows, width = len(array if order is None else order), self._source.shape[1]
        self._guards: dict[str, Array] = {}
        if layout == "aliased":
            self._body, self._stored = self._aliased(rows, width, len(array))
        else:
            self._body = self._stored = self._guarded(rows, width, max(alignment // array.itemsize, 1))
        for guard in self._guards.values():
            guard[...] = filler
        for block, content in self._blocks():
            self._stored[block] = content
        shaped = self._body if array.ndim == 2 else self._body[:, 0]
        if device is not None and self._gpu is None:
            shaped = devices.torch().from_numpy(shaped)
        self.array = arrays.view(shaped, array.dtype.name)

    def refill(self, other: Buffer) -> None:
        """Take the content of a buffer like this one. On a GPU that is queued on the current stream."""
        self._stored[...] = other._stored
        self._source, self._order = other._source, other._order

    def damage(self, writable: bool) -> str | None:
        """Where the kernel wrote and should not have."""
        flags = [(guard != self._filler).any() for guard in self._guards.values()]
        if not writable:
            flags += [(self._stored[block] != content).any() for block, content in self._blocks()]
        if not arrays.library(self._body).stack(flags).any():
            return None
        for block, content in () if writable else self._blocks():
            if len(cells := np.argwhere(arrays.to_host(self._stored[block] != content))):
                place = (cells[0] + [block.start, 0]).tolist()[: self.array.ndim]
                return f"at {place}" + (f" and {len(cells) - 1:,} more" if len(cells) > 1 else "")
        changed = {side: arrays.to_host(guard != self._filler) for side, guard in self._guards.items()}
        if changed["before"].any():
            return f"{len(changed['before']) - changed['before'].argmax()} before its first cell"
        return f"{changed['after'].argmax() + 1} past its last cell" if changed["after"].any() else "between its cells"

    def _blocks(self) -> Iterator[tuple[slice, Array]]:
        """What it should hold, some rows at a time."""
        rows, width = self._stored.shape
        step = max(1, (_DEVICE_CELLS if self._gpu else _HOST_CELLS) // width)
        for first in range(0, rows, step):
            block = slice(first, min(first + step, rows))
            if self._order is None:
                yield block, self._source[block]
            else:  # One row needs no copy.
                yield block, self._source[self._order[first if step == 1 and not self._gpu else block]]

    def _guarded(self, rows: int, width: int, unit: int) -> Array:
        layout, guard = self._layout, _GUARD_BYTES // self._itemsize
        if layout == "far":
            flat, first, pitch = self._far(rows, width, guard)
        else:
            first = guard + (unit if layout == "offset" else 0)
            pitch = {"padded": width + 3 * unit, "strided": 2 * width}.get(layout, width)
            flat = self._aligned(first + rows * pitch + guard)
        end = first + rows * pitch
        self._guards = {"before": flat[first - guard : first], "after": flat[end : end + guard]}
        if layout == "transposed":
            return flat[first:end].reshape(width, rows).T
        spans = flat[first:end].reshape(rows, pitch)
        if layout == "strided":
            self._guards["between"] = spans[:, 1::2]
            return spans[:, ::2]
        if pitch > width:
            self._guards["between"] = spans[:, width : width + guard]
        return spans[:, ::-1] if layout == "reversed" else spans[:, :width]

    def _aligned(self, cells: int) -> Array:
        count = cells + _ALIGNED
        room: Array = self._source.new_empty(count) if self._gpu else np.empty(count, self._source.dtype)
        return room[-(room.data_ptr() if self._gpu else room.ctypes.data) % _ALIGNED // self._itemsize :]

    def _far(self, rows: int, width: int, guard: int) -> tuple[Array, int, int]:
        """Rows over 2^30 cells apart, after 2^31 spare cells: an offset that wraps reads other cells and survives."""
        granule, room = address_space.GRANULE // self._itemsize, (width // guard + 2) * guard
        period = (max((rows + 1) * room // granule + 1, 32) | 1) * granule  # It divides no power of two.
        first, pitch = ((1 << 31) // period + 1) * period + guard, ((1 << 30) // period + 1) * period + room
        return address_space.reserve(first + rows * pitch + guard, self._itemsize, period, self._gpu), first, pitch

    def _aliased(self, rows: int, width: int, distinct: int) -> tuple[Array, Array]:
        """Contiguous rows that repeat in a cycle, and the first of them, which alone take memory."""
        stored = distinct * max(1, _ALIASED_BYTES // (width * self._itemsize))
        flat = address_space.reserve(rows * width, self._itemsize, stored * width, self._gpu)
        return flat.reshape(rows, width), flat.reshape(rows, width)[:stored]
