"""A loaded TensorRT engine. Calls from several threads run side by side, each in a lane of its own."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_gpt.backends.lanes import Lanes
from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.trt import cuda, run_settings
from pytest_gpt.backends.trt.lane import Lane
from pytest_gpt.backends.trt.library import Library
from pytest_gpt.backends.trt.plan import Plan, Values
from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.timing import Call
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature


class TrtRunner(Runner):
    clock = "gpu"
    thread_safe = True
    takes_device_arrays = True

    def __init__(self, library: Library, engine: Sequence[Path]) -> None:
        cuda.activate()
        as_graph = run_settings.uses_cuda_graph(engine)
        plan = Plan(library, engine[0])
        self.plan = plan
        self.lanes = Lanes(lambda: Lane(plan, as_graph))

    def __call__(self, inputs: Values) -> dict[str, Array]:
        return self.call(inputs)

    def call(self, inputs: Mapping[str, Any], resident: Container[str] = (), poison: bool = False) -> dict[str, Any]:
        lane = self.lanes.take()
        try:
            cuda.activate()
            return lane.call(inputs, resident, poison)
        finally:
            self.lanes.give_back(lane)

    def upload(self, array: Array) -> DeviceArray:
        with self.lanes.one() as lane:
            cuda.activate()
            return lane.upload(array)

    def wait(self) -> None:
        cuda.activate()
        for lane in self.lanes.all:
            lane.stream.wait()

    def signature(self) -> Signature:
        return self.plan.signature()

    def timer(self, inputs: Arrays) -> Callable[[], Call]:
        """By CUDA events around the engine's launch."""
        on_device = {name: self.upload(array) for name, array in inputs.items()}
        outputs = self.plan.outputs
        self.call(on_device, outputs)

        def timed() -> Call:
            times_ms: list[float] = []
            with self.lanes.one() as lane:
                cuda.activate()
                lane.call(on_device, outputs, poison=False, times_ms=times_ms)
            return Call(times_ms[0])

        return timed

    def device_memory(self) -> int:
        """By our own account, since other processes share the device: weights, activations and buffers."""
        return self.plan.size + sum(lane.device_memory() for lane in self.lanes.all)

    def close(self) -> None:
        cuda.activate()
        self.lanes.close()
        self.plan.close()
