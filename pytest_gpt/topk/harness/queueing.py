"""Thousands of launches with no wait between them. Some races between blocks show only then."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from pytest_gpt.topk import devices
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.kernel import Kernel, unpack
from pytest_gpt.topk.harness.launch import UNWRITTEN, Launch
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

LAUNCHES = 2400
_GPU_BURST, _HOST_BURST = 800, 100
_CPU_SECONDS = 3.0
"""A slow kernel gets no further burst after this."""
_KEPT_CELLS = 1 << 25
"""The answers that wait to be judged have no more cells than this."""

_Answer = tuple[Array | None, Array]


def run(kernel: Kernel, inputs: Inputs, suite: Suite) -> None:
    """Two inputs take turns, so that what one launch leaves behind is wrong for the next."""
    launches = [Launch(kernel, inputs, suite), Launch(kernel, inputs.other(), suite)]
    began = time.monotonic()
    launches[1].run()
    one_launch, deadline = time.monotonic() - began, time.process_time() + _CPU_SECONDS
    cells = inputs.rows * (inputs.width if suite.rules.output == "mask" else inputs.k)
    turns = max(1, min(_GPU_BURST if devices.is_cuda(suite.device) else _HOST_BURST, _KEPT_CELLS // cells) // 2)
    for first in range(0, LAUNCHES, 2 * turns):
        if time.process_time() > deadline:
            return
        answers = _queue(kernel, launches, turns, suite.device)
        with kernel.running(extra_seconds=2 * turns * one_launch):
            devices.wait(suite.device)
        for side, launch in enumerate(launches):
            launch.check_buffers()
            if _some_are_wrong(launch, answers[side::2]):
                for turn, answer in enumerate(answers[side::2]):
                    try:
                        launch.judge(*answer)
                    except WrongAnswer as wrong:
                        number = first + 2 * turn + side + 1
                        raise wrong.reworded(f"in launch {number:,} of a queue without waits: {wrong}") from None


def _queue(kernel: Kernel, launches: list[Launch], turns: int, device: str | None) -> list[_Answer]:
    out, outs = launches[0].out, None
    if out is not None:
        outs = [arrays.library(out).full_like(out, UNWRITTEN) for _ in range(2 * turns)]
    if devices.is_cuda(device):  # The launches pile up behind this, and then run as fast as the GPU can take them.
        devices.occupy(devices.torch().cuda.current_stream())
    answers = []
    for number in range(2 * turns):
        own = {} if outs is None else {"out": outs[number]}
        with kernel.running():
            values, indices = unpack(launches[number % 2].call(**own), own.get("out"))
            answers.append((_kept(values), indices if indices is own.get("out") else _kept(indices)))
    return answers


def _kept(answer: Any) -> Array | None:
    """A kernel may return the same array every time."""
    if answer is None:
        return None
    array = arrays.as_array(answer)
    return array.copy() if isinstance(array, np.ndarray) else array.clone()


def _some_are_wrong(launch: Launch, answers: list[_Answer]) -> bool:
    """All the answers to one row are judged as one batch, less those that are the same as the first."""
    try:
        values, indices = (_stacked([answer[part] for answer in answers]) for part in (0, 1))
    except (ValueError, TypeError, RuntimeError):  # They differ in shape, or some are no arrays.
        return True
    if indices is None or indices.ndim != 3:
        return True
    new = _unlike_the_first(indices) | (False if values is None else _unlike_the_first(values))
    new[0] = True
    values, indices = None if values is None else values[new], indices[new]
    try:
        launch.judge(*answers[0])
        for row in range(indices.shape[1] if len(indices) > 1 else 0):
            launch.judge(None if values is None else values[:, row], indices[:, row], row)
    except WrongAnswer:
        return True
    return False


def _stacked(answers: list[Array | None]) -> Array | None:
    if all(answer is None for answer in answers):
        return None
    kept = [arrays.as_array(answer) for answer in answers]
    return arrays.library(kept[0]).stack(kept)


def _unlike_the_first(stack: Array) -> Array:
    bits = arrays.view(stack, f"int{8 * stack.itemsize}")
    return (bits != bits[0]).reshape(len(bits), -1).any(1)
