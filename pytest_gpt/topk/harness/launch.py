"""One call of a kernel, on guarded buffers, and the verdict on it."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.families import scores_of
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.buffers import Buffer
from pytest_gpt.topk.harness.kernel import Kernel, unpack
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.assertion import judge
from pytest_gpt.topk.oracle.pages import PageTable
from pytest_gpt.topk.oracle.rules import WrongAnswer

UNWRITTEN = -0x5A5A5A5B
_CELLS_A_SLOT = 50
_HOST_CELLS = 1 << 20
"""Up to this much work, counted in cells, the host judges a GPU's answer sooner than the GPU's launches would."""


def scores_buffer(inputs: Inputs, suite: Suite) -> Buffer:
    """The cells around the scores would win, if a kernel read them."""
    form = inputs.form
    best = scores_of(np.array([form.inf - form.floating]), form, suite.rules.largest).view(form.storage)
    return Buffer(inputs.scores, inputs.order, int(best[0]), suite.device, inputs.layout, suite.alignment)


def index_arguments(
    kernel: Kernel, inputs: Inputs, index_dtype: str, out: int | None, page_size: int = 1
) -> dict[str, Array]:
    """The keyword arguments of a call, for each distinct row. One that the case lacks is passed only if it must be."""
    (starts, ends), rows = inputs.windows(), len(inputs.scores)
    neutral = {"lengths": ends - starts, "starts": starts, "hint": -1, "out": UNWRITTEN, "ks": inputs.k}
    given = {"lengths": inputs.lengths, "starts": inputs.starts, "hint": inputs.hint, "out": out, "ks": inputs.ks}
    arguments = {}
    for name, array in given.items():
        if name in kernel.requires or (name in kernel.takes and array is not None):
            shape = (rows, inputs.k) if name in ("hint", "out") else (rows,)
            arguments[name] = np.full(shape, neutral[name] if array is None else array, index_dtype)
    if "page_table" in (kernel.takes if inputs.paged else kernel.requires):
        arguments["page_table"] = _page_table(rows, -(-inputs.width // page_size)).astype(index_dtype, copy=False)
    return arguments


def _page_table(rows: int, pages: int) -> Array:
    """Scattered pages. No row has those of its neighbours, and no index is its own page's."""
    scattered = (np.arange(pages) * 2_654_435_761 % pages).astype(np.int32)  # A prime.
    return scattered + (np.arange(rows, dtype=np.int32) % 61 + 1)[:, None] * pages


class Launch:
    def __init__(self, kernel: Kernel, inputs: Inputs, suite: Suite, out: Array | None = UNWRITTEN) -> None:
        """`out` is what the output buffer holds before the call: a number, a row, or a whole answer."""
        self._kernel, self._inputs, self._suite = kernel, inputs, suite
        fill = None if out is None or suite.rules.output == "mask" else UNWRITTEN
        arguments = index_arguments(kernel, inputs, suite.index_dtype, fill, suite.page_size)
        self._table = arguments.get("page_table")
        self._buffers = {"scores": scores_buffer(inputs, suite)}
        for name, array in arguments.items():
            self._buffers[name] = Buffer(array, inputs.order, UNWRITTEN if name == "out" else 0, suite.device)
        if self.out is not None and out is not None:
            device = arrays.device_of(self.out)
            self.out[...] = out if isinstance(out, int) else arrays.to_device(out, device)
        devices.wait(suite.device)  # The kernel may run on a stream of its own library's.

    @property
    def out(self) -> Array | None:
        return self._buffers["out"].array if "out" in self._buffers else None

    def refill(self, other: Launch) -> None:
        self._inputs, self._table = other._inputs, other._table
        for name, buffer in self._buffers.items():
            buffer.refill(other._buffers[name])

    def call(self, **instead: Array) -> Any:
        given = {name: buffer.array for name, buffer in self._buffers.items()} | instead
        return self._kernel.function(given.pop("scores"), self._inputs.k, **given)

    def run(self) -> Array:
        with self._kernel.running():
            result = self.call()
        return self.verdict(result)

    def verdict(self, result: Any) -> Array:
        """What the kernel chose, once all about it is right. It may be the kernel's own array, on its device."""
        self.check_buffers()
        out = None if self.out is None else arrays.as_array(self.out)
        if out is not None and out.min() <= UNWRITTEN and (out == UNWRITTEN).any():
            row, slot = np.argwhere(arrays.to_host(out == UNWRITTEN))[0].tolist()
            raise WrongAnswer(f"row {row}: unwritten: slot {slot} of out was never written", "unwritten", row)
        values, indices = unpack(result, self.out)
        chosen = self.judge(values, indices)
        if out is not None and indices is not self.out:
            differs = (arrays.to_host(out) != arrays.to_host(arrays.as_array(indices))).any(1)
            if differs.any():
                row = int(differs.argmax())
                raise WrongAnswer(f"row {row}: out: it differs from the indices that were returned", "out", row)
        return chosen

    def check_buffers(self) -> None:
        with self._kernel.running():
            devices.wait(self._suite.device)
        for name, buffer in self._buffers.items():
            if where := buffer.damage(writable=name == "out"):
                rule = "overrun" if name == "out" else "mutation"
                raise WrongAnswer(f"{rule}: the kernel wrote to {name}, {where}", rule)

    def judge(self, values: Any, answer: Any, row: int | None = None) -> Array:
        """The answer is to the whole batch; or it is many answers to this one row."""
        inputs, suite = self._inputs, self._suite
        if suite.rules.output == "mask" and values is not None:
            raise WrongAnswer('shape: the kernel returned a pair, and output="mask"', "shape")
        rows = inputs.in_order(np.arange(len(inputs.scores)))
        rows = rows if row is None else np.full(len(answer), rows[row])
        scores = self._buffers["scores"].array
        if devices.is_cuda(suite.device) and len(rows) * (inputs.width + _CELLS_A_SLOT * inputs.k) <= _HOST_CELLS:
            scores = inputs.in_order(inputs.scores)
        scores = scores if row is None else arrays.repeated(scores[row], len(rows))
        ks = inputs.ks if "ks" in self._buffers else None
        lengths, starts, ks = (None if array is None else array[rows] for array in (inputs.lengths, inputs.starts, ks))
        pages = None if self._table is None else PageTable(self._table, suite.page_size, rows)
        more: dict[str, Any] = {"ks": ks, "pages": pages, "min_length": min(suite.min_length, 0), "may_compile": False}
        return judge(scores, answer, inputs.k, values, lengths, starts, suite.rules, **more)
