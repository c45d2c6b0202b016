"""One call of a kernel, on guarded buffers, and the verdict on it. Answers are judged on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.families import scores_of
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.buffers import Buffer
from pytest_gpt.topk.harness.kernel import Kernel, blamed, unpack
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.assertion import judge
from pytest_gpt.topk.oracle.rules import WrongAnswer

UNWRITTEN = -0x5A5A5A5B


def scores_buffer(inputs: Inputs, suite: Suite) -> Buffer:
    """The cells around the scores would win, if a kernel read them."""
    form = inputs.form
    best = scores_of(np.array([form.inf - form.floating]), form, suite.rules.largest)
    return Buffer(inputs.scores, int(best.view(form.storage)[0]), suite.device, inputs.layout, suite.alignment)


def index_arguments(kernel: Kernel, inputs: Inputs, index_dtype: str, out: Array | None) -> dict[str, Array]:
    """The keyword arguments of a call. One that the case lacks is passed only if it has no default."""
    starts, ends = inputs.windows()
    neutral = {"lengths": ends - starts, "starts": starts, "hint": -1, "out": UNWRITTEN}
    given = {"lengths": inputs.lengths, "starts": inputs.starts, "hint": inputs.hint, "out": out}
    arguments = {}
    for name, array in given.items():
        if name in kernel.requires or (name in kernel.takes and array is not None):
            shape = (inputs.rows, inputs.k) if name in ("hint", "out") else (inputs.rows,)
            arguments[name] = np.full(shape, neutral[name] if array is None else array, index_dtype)
    return arguments


class Launch:
    def __init__(self, kernel: Kernel, inputs: Inputs, suite: Suite, out: Array | None = UNWRITTEN) -> None:
        """`out` is what the output buffer holds before the call."""
        self._kernel, self._inputs, self._suite = kernel, inputs, suite
        self._buffers = {"scores": scores_buffer(inputs, suite)}
        for name, array in index_arguments(kernel, inputs, suite.index_dtype, out).items():
            self._buffers[name] = Buffer(array, UNWRITTEN if name == "out" else 0, suite.device)

    def refill(self, other: Launch) -> None:
        self._inputs = other._inputs
        for name, buffer in self._buffers.items():
            buffer.refill(other._buffers[name])

    def call(self) -> Any:
        given = {name: buffer.array for name, buffer in self._buffers.items()}
        return self._kernel.function(given.pop("scores"), self._inputs.k, **given)

    def run(self) -> Array:
        with blamed():
            result = self.call()
        return self.verdict(result)

    def verdict(self, result: Any) -> Array:
        """The indices, as a copy on the host, once all about them is right."""
        with blamed():
            devices.wait(self._suite.device)
        for name, buffer in self._buffers.items():
            if where := buffer.damage(writable=name == "out"):
                rule = "overrun" if name == "out" else "mutation"
                raise WrongAnswer(f"{rule}: the kernel wrote to {name}, {where}", rule)
        out = arrays.to_host(self._buffers["out"].array) if "out" in self._buffers else None
        if out is not None and (out == UNWRITTEN).any():
            row, slot = np.argwhere(out == UNWRITTEN)[0].tolist()
            raise WrongAnswer(f"row {row}: unwritten: slot {slot} of out was never written", "unwritten", row)
        values, indices = unpack(result, out)
        inputs = self._inputs
        judge(inputs.scores, indices, inputs.k, values, inputs.lengths, inputs.starts, self._suite.rules)
        answer = arrays.to_host(arrays.as_array(indices)).astype(np.int64)
        if out is not None and (out != answer).any():
            row = int((out != answer).any(1).argmax())
            raise WrongAnswer(f"row {row}: out: it differs from the indices that were returned", "out", row)
        return answer
