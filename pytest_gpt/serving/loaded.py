"""An engine in the user's own process, as a test's body or a service calls it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, listing, reason
from pytest_gpt.data.conditions import ValidShapes
from pytest_gpt.data.device import Resident, on_device, on_host
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.signature import Signature, Tensor, as_array, fit
from pytest_gpt.data.state import Keeper, State
from pytest_gpt.serving.assets import LoadedAssets
from pytest_gpt.serving.generating import Generating
from pytest_gpt.serving.sharing import CallFailed, SharedRunner


class _Every:
    def __contains__(self, name: object) -> bool:
        return True


class LoadedEngine(Generating):
    """Call it with keyword arrays or a dict, from any thread; it returns a dict from output name to array."""

    _assets: LoadedAssets | None = None

    def __init__(
        self,
        runner: Runner,
        stack: ExitStack,
        signature: Signature | None,
        name: str = "engine",
        *,
        valid: ValidShapes | None = None,
        model: str = "",
        outputs_on_device: bool = False,
        stated: Signature | None = None,
        reload: Callable[[ExitStack], Runner] | None = None,
        files: ExitStack | None = None,
    ) -> None:
        """`name` is what messages call it, `model` is as `Keeper.model`, and `stated` is the runner's `description`.

        For `stack`, `reload` and `files`, see `SharedRunner`.
        """
        self._files = files or ExitStack()
        self._shared = SharedRunner(runner, stack, name, reload, self._files)
        self._signature = signature
        self._stated = stated or Signature({}, {})
        self._name = name
        self._valid = valid
        self._keeper = Keeper(model, on_host)
        self._state = signature.state if signature else ()
        self._resident: Container[str] = frozenset(self._state)
        if outputs_on_device and not runner.keeps_caches:
            self._resident = _Every()
            self._state = ()  # It stays on the device as every output does, and DLPack can take it there.

    @classmethod
    def load(
        cls,
        runtime: Runtime,
        engine: Engine,
        plugins: Sequence[Path],
        signature: Signature | None,
        name: str,
        *,
        is_own: bool = False,
        valid: ValidShapes | None = None,
        model: str = "",
        outputs_on_device: bool = False,
        files: ExitStack | None = None,
    ) -> LoadedEngine:
        """An engine that `is_own`, the user's, may take less than its model does. It takes over `files`."""
        load = functools.partial(runtime.load, engine, plugins)
        with ExitStack() as stack:
            runner = load(stack)
            if is_own or signature is None:
                signature = _combined(runner.signature(), signature)
            return cls(
                runner,
                stack.pop_all(),
                signature,
                name,
                valid=valid,
                model=model,
                outputs_on_device=outputs_on_device,
                stated=runner.description(),
                reload=load,
                files=files.pop_all() if files else None,
            )

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        __tracebackhide__ = True
        if inputs is not None:
            if not isinstance(inputs, Mapping):
                raise TypeError(f"{self._name} takes its inputs by name: {self._name}(x=array), or a dict of them.")
            named = {**inputs, **named}
        try:
            bound = self._bind(named)
            if self._valid:
                self._valid.require(bound, self._name)
            outputs: dict[str, Any] = dict(self._run(bound))
            for name in self._state:
                if name in outputs:
                    value = outputs[name]
                    outputs[name] = State(value, value.shape, value.dtype, self._keeper)
            return Named(outputs)
        except Problem as problem:
            raise ValueError(" ".join([f"{problem.headline}.", *(step.text for step in problem.steps)])) from None

    @property
    def inputs(self) -> dict[str, Tensor]:
        """Each input's `dtype` and `shape`, by name. A free axis is None, and so is a shape that is not known."""
        inputs = dict((self._signature or self._stated).inputs)
        for name in inputs.keys() & self._stated.inputs.keys():
            inputs[name] = Tensor(inputs[name].dtype, _known_shape(inputs[name], self._stated.inputs[name]))
        return inputs

    @property
    def outputs(self) -> dict[str, Tensor]:
        """As `inputs`. The types are the engine's, which a variant of the model may have changed."""
        outputs = dict((self._signature or self._stated).outputs)
        for name in outputs.keys() & self._stated.outputs.keys():
            stated = self._stated.outputs[name]
            outputs[name] = Tensor(stated.dtype, _known_shape(outputs[name], stated))
        return outputs

    @property
    def has_state(self) -> bool:
        """Whether it keeps state of its own between calls."""
        return self._shared.runner.has_state

    def reset(self) -> None:
        """Make an engine that keeps state of its own between calls start afresh. Any other is left as it is."""
        self._shared.reset()

    @property
    def assets(self) -> Path | None:
        """The folder with the guard's `assets=`, which lasts until the engine is closed. None if it had none."""
        if self._assets is None:
            return None
        return self._assets.folder

    def _engines(self, names: list[str]) -> Mapping[str, LoadedEngine]:
        if names != [""]:
            raise ValueError("This is one part of an encoder-decoder. Load the whole export, and use its model.")
        return {"": self}

    def take_assets(self, assets: LoadedAssets, shared: bool = False) -> None:
        """Closing this engine removes them, unless they are `shared` with other parts."""
        self._assets = assets
        if not shared:
            self._files.callback(assets.close)

    def close(self) -> None:
        """Free the engine's memory, as soon as other threads' calls have ended."""
        self._keeper.is_closed = True
        self._shared.close()

    @property
    def _runner(self) -> Runner:
        return self._shared.runner

    def __enter__(self) -> LoadedEngine:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        try:
            return self._shared.call(inputs, self._resident)
        except (Problem, CallFailed, MemoryError):
            raise
        except Exception as error:
            shapes = listing([f'"{name}" of shape {tuple(array.shape)}' for name, array in inputs.items()])
            raise CallFailed(f"{self._name} does not run on {shapes}: {reason(error)}") from error

    def _bind(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Check the inputs, and convert each to what the engine takes. A CUDA tensor that fits is not copied."""
        signature = self._signature
        if signature is None:
            return {name: self._as_array(name, value) for name, value in inputs.items()}
        if inputs.keys() != signature.inputs.keys():
            inputs = self._rearranged(signature, inputs)
        bound: dict[str, Any] = {}
        takes_device_arrays, keeps_caches = self._runner.takes_device_arrays, self._runner.keeps_caches
        for name, tensor in signature.inputs.items():
            value = inputs[name]
            if value is None and name in signature.optional:
                return self._bind(self._rearranged(signature, inputs))
            if type(value) is State:
                value = value.held_for(self._keeper.model)
            if type(value) is np.ndarray and _is_ready(value, tensor):
                bound[name] = value
                continue
            if keeps_caches and isinstance(value, Resident) and tensor.takes(value.shape):
                bound[name] = value
                continue
            if takes_device_arrays:
                resident = on_device(value)
                if resident and resident.dtype == tensor.dtype and tensor.takes(resident.shape):
                    bound[name] = resident
                    continue
            bound[name] = fit(on_host(value), tensor, f'{self._name}: input "{name}"')
        return bound

    def _as_array(self, name: str, value: object) -> Array:
        if type(value) is State:
            value = on_host(value.held_for(self._keeper.model))
        return as_array(value, f'{self._name}: input "{name}"')

    def _rearranged(self, signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs under the engine's own names: nested ones flattened, and optional ones filled in."""
        flat = signature.flat(inputs, self._name, every_constant=False)
        if flat.keys() == signature.inputs.keys():
            return flat
        signature.check_names(flat, self._name)
        return signature.completed(flat)


class LoadedParts(Mapping[str, LoadedEngine], Generating):
    """The engines of a guard with `parts=`, by name, as its `run` takes them."""

    def __init__(self, load: Callable[[str], LoadedEngine], names: Iterable[str]) -> None:
        with ExitStack() as stack:
            self._by_part = {name: stack.enter_context(load(name)) for name in names}
            self._stack = stack.pop_all()

    def __getitem__(self, name: str) -> LoadedEngine:
        return self._by_part[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_part)

    def __len__(self) -> int:
        return len(self._by_part)

    def __call__(self, *arguments: object, **named: object) -> dict[str, Any]:
        raise TypeError(f"This engine has parts. Call one of them, as in engines[{next(iter(self))!r}](...).")

    @property
    def assets(self) -> Path | None:
        """The one folder that all parts have."""
        return next(iter(self.values())).assets

    def _engines(self, names: list[str]) -> Mapping[str, LoadedEngine]:
        return self

    def take_assets(self, assets: LoadedAssets) -> None:
        for engine in self.values():
            engine.take_assets(assets, shared=True)
        self._stack.callback(assets.close)

    def reset(self) -> None:
        for engine in self._by_part.values():
            engine.reset()

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> LoadedParts:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()


def _combined(of_engine: Signature | None, of_model: Signature | None) -> Signature | None:
    """The engine's own inputs and outputs, with the constants and optional inputs that only its model knows."""
    if of_engine is None:
        return of_model
    if of_model is None:
        return of_engine
    optional = {name: axes for name, axes in of_model.optional.items() if name in of_engine.inputs}
    return replace(of_engine, constants=of_model.constants, optional=optional, state=of_model.state)


def _known_shape(of_model: Tensor, of_engine: Tensor) -> tuple[int | None, ...] | None:
    """The sizes that either fixes. A module states none for its outputs, and samples alone fix none."""
    if of_model.shape is None:
        return of_engine.shape
    if of_engine.shape is None or len(of_engine.shape) != len(of_model.shape):
        return of_model.shape
    pairs = zip(of_model.shape, of_engine.shape, strict=True)
    return tuple(other if size is None else size for size, other in pairs)


def _is_ready(array: Array, tensor: Tensor) -> bool:
    """Whether `fit` would return it as it is. A service pays for this on every call."""
    dtype = array.dtype
    return dtype is tensor.dtype and not dtype.hasobject and array.flags.c_contiguous and tensor.takes(array.shape)
