"""A deserialised engine, and what it says of its tensors and optimisation profiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.backends.trt.library import Library, name_in_model
from pytest_gpt.core.arrays import Array, Span
from pytest_gpt.data.device import DeviceArray
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.store.arrays import dtype_named

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}

Values = Mapping[str, Array | DeviceArray]


class Plan:
    def __init__(self, library: Library, path: Path) -> None:
        library.forget_errors()
        self.library = library
        trt = library.trt
        engine, self.runtime = library.load(path)
        self.engine = engine
        self.size = path.stat().st_size
        self.profiler: Any = None
        """If this is set, each context reports its layers' times to it."""
        self._stack = ExitStack()
        self._create_context = self._stack.enter_context(library.contexts(engine, path.name))
        self.host_turn = library.host_turn()
        """Held while a context is made, works out shapes or queues a call. The device still runs several at once."""

        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        """Tensors whose values are a shape. TensorRT reads and writes them on the CPU."""
        aliases = {name: library.aliased_input(engine, name) for name in self.outputs}
        self.aliases = {output: overwritten for output, overwritten in aliases.items() if overwritten}
        kinds = {name: engine.get_tensor_dtype(name).name for name in names}
        self.dtypes = {name: dtype_named(_DTYPES.get(kind, kind.lower())) for name, kind in kinds.items()}

    def signature(self) -> Signature:
        def tensor(name: str) -> Tensor:
            sizes = self.engine.get_tensor_shape(name)
            return Tensor(self.dtypes[name], tuple(None if size < 0 else size for size in tuple(sizes)))

        inputs = {name_in_model(name, self.outputs): tensor(name) for name in self.inputs}
        return Signature(inputs, {name: tensor(name) for name in self.outputs})

    def is_linear(self, name: str, profile: int) -> bool:
        """Whether a tensor lies in memory as a NumPy array does."""
        return bool(self.engine.get_tensor_format(name, profile) == self.library.trt.TensorFormat.LINEAR)

    def new_context(self) -> Any:
        with self.host_turn:
            context = self._create_context()
        if context is None:
            raise self.library.failure("TensorRT cannot start the engine")
        return context

    def profile_for(self, inputs: Values) -> int:
        """Of the profiles that take these inputs, the one that was tuned nearest to them, and then the narrowest."""
        count = int(self.engine.num_optimization_profiles)
        if count <= 1:
            return 0
        ranks = {}
        for profile in range(count):
            ranges = [self._range(name, value, profile) for name, value in inputs.items()]
            if all(span.covers(given, given) for given, span in ranges):
                distance = sum(_distance(given, span.opt) for given, span in ranges)
                width = sum(_distance(span.min, span.max) for _, span in ranges)
                ranks[profile] = distance, width
        if not ranks:
            raise self.outside_the_profiles(inputs)
        return min(ranks, key=ranks.__getitem__)

    def outside_the_profiles(self, inputs: Values) -> ValueError:
        """The error for a call that no profile takes. It names the inputs that lie outside any."""
        self.library.forget_errors()
        faults = []
        for name, value in inputs.items():
            ranges = [self._range(name, value, profile) for profile in range(self.engine.num_optimization_profiles)]
            if not all(span.covers(given, given) for given, span in ranges):
                what = "values" if name in self.on_host else "shape"
                built = " or ".join(f"{tuple(span.min)} to {tuple(span.max)}" for _, span in ranges)
                shown = name_in_model(name, self.outputs)
                faults.append(f'input "{shown}" has {what} {ranges[0][0]}, and the engine was built for {built}')
        return ValueError(f"{'; '.join(faults[:2]) or 'the inputs do not fit the engine'}. Widen shapes=.")

    def _range(self, name: str, value: Array | DeviceArray, profile: int) -> tuple[tuple[int, ...], Span]:
        """What a profile limits of an input, which is its shape or else its values; and that limit."""
        if name in self.on_host:
            bounds = self.engine.get_tensor_profile_values(profile, name)
            return tuple(np.ravel(value).tolist()), Span(*map(list, bounds))
        bounds = self.engine.get_tensor_profile_shape(name, profile)
        return value.shape, Span(*map(list, bounds))

    def close(self) -> None:
        """Every context must be gone by now."""
        self._stack.close()
        del self._create_context, self.engine, self.runtime


def _distance(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(abs(a - b) for a, b in zip(one, other, strict=True))
