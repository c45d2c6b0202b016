"""An argument of a kernel, laid out in memory between guard cells, with a record of what it should hold."""

from __future__ import annotations

import numpy as np

from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array

_GUARD_BYTES = 1024
_ALIGNED = 256


class Buffer:
    def __init__(
        self, array: Array, filler: int, device: str | None, layout: str = "contiguous", alignment: int = 1
    ) -> None:
        """Every cell that is not the array's holds the bits `filler`."""
        self._shape, self._layout = array.shape, layout
        self._unit = max(alignment // array.itemsize, 1)
        guard = _GUARD_BYTES // array.itemsize
        self._first = guard + (self._unit if layout == "offset" else 0)
        self._cells = {"padded": len(array) * (array.shape[-1] + 3 * self._unit), "strided": 2 * array.size}.get(
            layout, array.size
        )
        self._image = np.full(self._first + self._cells + guard, filler, f"i{array.itemsize}")
        self._shaped(self._image)[...] = array.view(self._image.dtype)
        self._live = _aligned_copy(self._image, device)
        self.array = self._shaped(arrays.view(self._live, array.dtype.name))

    def refill(self, other: Buffer) -> None:
        """Take the content of a buffer like this one. On a GPU that is queued on the current stream."""
        self._live[...] = other._live
        self._image = other._image

    def damage(self, writable: bool) -> str | None:
        """Where the kernel wrote and should not have."""
        changed = arrays.to_host(self._live) != self._image
        if writable:
            self._shaped(changed)[...] = False
        if not changed.any():
            return None
        inside = np.argwhere(self._shaped(changed))
        if len(inside):
            return f"at {inside[0].tolist()}" + (f" and {len(inside) - 1:,} more" if len(inside) > 1 else "")
        place = int(changed.argmax()) - self._first
        if place < 0:
            return f"{-place} before its first cell"
        return f"{place - self._cells + 1} past its last cell" if place >= self._cells else "between its cells"

    def _shaped(self, flat: Array) -> Array:
        body = flat[self._first : self._first + self._cells]
        if self._layout == "transposed":
            return body.reshape(self._shape[::-1]).T
        if self._layout == "padded":
            return body.reshape(self._shape[0], -1)[:, : self._shape[1]]
        if self._layout == "strided":
            return body.reshape(self._shape[0], -1)[:, ::2]
        return body.reshape(self._shape)[:, ::-1] if self._layout == "reversed" else body.reshape(self._shape)


def _aligned_copy(image: Array, device: str | None) -> Array:
    cells = len(image) + _ALIGNED
    source = arrays.to_device(image, device and "cpu")
    room: Array = np.empty(cells, image.dtype) if device is None else source.new_empty(cells, device=device)
    address = room.ctypes.data if device is None else room.data_ptr()
    first = -address % _ALIGNED // image.itemsize
    live = room[first : first + len(image)]
    live[...] = source
    return live
