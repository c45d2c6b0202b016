"""The installed TensorRT. Every difference between TensorRT 10, 11 and TensorRT-RTX is in this file."""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.core import files
from pytest_gpt.core.problem import reason

MODULES = ("tensorrt", "tensorrt_rtx")
"""If both are installed, the first is used."""

NOT_INSTALLED = 'neither tensorrt nor tensorrt_rtx is installed; pip install "pytest-gpt[tensorrt]"'

HOST_CODE = "PYTEST_GPT_ALLOW_HOST_CODE"
"""A variable of the environment, so that no pin or export can allow itself to run code."""

_MOST_COMPILED = 16


def name_in_model(name: str, outputs: Collection[str]) -> str:
    """An input's name in the ONNX model. TensorRT's parser puts `__` before one that is also an output."""
    if name.startswith("__") and name[2:] in outputs:
        return name[2:]
    return name


def installed() -> str | None:
    for name in MODULES:
        spec = importlib.util.find_spec(name)
        # Any folder of that name on the path can be imported, as a namespace package. That has no origin.
        if spec and spec.origin:
            return name
    return None


@functools.cache
def current() -> Library:
    """The installed TensorRT. There is one for the process, since TensorRT keeps the first logger that it is given."""
    name = installed()
    if name is None:
        raise Unavailable(NOT_INSTALLED)
    try:
        module = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise Unavailable(f"{name} cannot be imported: {reason(error)}") from None
    if name == "tensorrt" and int(module.__version__.partition(".")[0]) < 10:
        raise Unavailable(f"tensorrt {module.__version__} is too old; version 10 or later is needed")
    return Library(module)


class Library:
    def __init__(self, module: Any) -> None:
        self.trt = module
        self.is_rtx = module.__name__ == "tensorrt_rtx"
        self.times_tactics = not self.is_rtx
        """Whether a build runs kernels on the GPU to choose among them. If not, a load compiles them."""
        self._errors: list[str] = []
        self._plugins: set[Path] = set()
        self.compiled: dict[str, bytes] = {}
        """TensorRT-RTX's runtime caches, by the engine's file name, oldest first."""
        self.is_quiet = False
        """Whether the log is dropped. The cause of a failure is in its exception even so."""
        errors = self._errors
        log = self.log

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                if int(severity) <= int(module.ILogger.Severity.INFO):
                    log(f"[{severity.name}] {message.strip()}")

        self.logger = Logger()
        if not self.is_rtx:  # TensorRT-RTX ships no standard plugins.
            module.init_libnvinfer_plugins(self.logger, "")

    @property
    def version(self) -> str:
        name = self.trt.__name__
        for major in (13, 12):
            try:
                if importlib.metadata.version(f"{name}_cu{major}_libs") == self.trt.__version__:
                    return f"{name} {self.trt.__version__} for CUDA {major}"
            except importlib.metadata.PackageNotFoundError:
                continue
        return f"{name} {self.trt.__version__}"

    @functools.cached_property
    def takes_fp16_scales(self) -> bool:
        """TensorRT-RTX 1.4 saturates a sum of 8-bit products whose scales are in fp16."""
        return not (self.is_rtx and self.trt.__version__.startswith("1.4."))

    def log(self, line: str) -> None:
        if not self.is_quiet:
            print(line, file=sys.stderr, flush=True)

    def failure(self, what: str) -> RuntimeError:
        """An exception that says `what` failed, and why. TensorRT only returns None or False, and logs the cause."""
        # The latest comes first: a builder logs an error for each tactic that it skips, and the fatal one last.
        causes = [re.sub(r"\s+", " ", text) for text in dict.fromkeys(reversed(self._errors))]
        self.forget_errors()
        if not causes:
            return RuntimeError(what)
        return RuntimeError(f"{what}: {'; '.join(causes[:4])}")

    def forget_errors(self) -> None:
        self._errors.clear()

    def builder(self) -> Any:
        return self._started(self.trt.Builder)

    def _started(self, kind: Callable[[Any], Any]) -> Any:
        """A new builder or runtime. Making one is TensorRT's first use of CUDA."""
        try:
            return kind(self.logger)
        except TypeError:  # What the bindings make of a null pointer.
            error = self.failure(f"{self.version} cannot start")
            extra = self.trt.__name__.replace("_", "-")
            advice = f'Its build for CUDA 13 needs driver 580; for an older driver, install "pytest-gpt[{extra}-cu12]"'
            raise Unavailable(f"{str(error).rstrip('.')}. {advice} in a new environment") from None

    def network(self, builder: Any) -> Any:
        """A new, strongly typed network. Where that is the only kind, the flag for it may be gone."""
        flag = getattr(self.trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        if flag is None:
            return builder.create_network(0)
        return builder.create_network(1 << int(flag))

    def load(self, plan: Path) -> tuple[Any, Any]:
        """An engine, and the runtime that must outlive it."""
        runtime = self._started(self.trt.Runtime)
        if os.environ.get(HOST_CODE) == "1":
            runtime.engine_host_code_allowed = True
        engine = runtime.deserialize_cuda_engine(plan.read_bytes())
        if engine is None:
            error = self.failure("TensorRT cannot load the engine")
            # Only the logged text tells this cause from others: the call just returns None, an error recorder has no
            # code for it, and nothing says whether a plan holds host code. Other wording would lose only the advice.
            if "HostCodeAllowed" not in str(error):
                raise error
            advice = f"A version-compatible plan holds code that runs on the CPU; if you trust it, set {HOST_CODE}=1"
            raise RuntimeError(f"{error}. {advice}")
        return engine, runtime

    def activation_bytes(self, engine: Any) -> int:
        """The device memory that a context needs for its intermediate tensors."""
        if hasattr(engine, "device_memory_size_v2"):
            return int(engine.device_memory_size_v2)
        return int(engine.device_memory_size)  # TensorRT 10.0.

    def host_turn(self) -> AbstractContextManager[object]:
        """A lock for the contexts of one engine. In TensorRT-RTX a call can fail while another thread queues one."""
        if self.is_rtx:
            return threading.Lock()
        return nullcontext()

    def set_activations(self, context: Any, pointer: int, size: int) -> None:
        if hasattr(context, "set_device_memory"):
            context.set_device_memory(pointer, size)
        else:
            context.device_memory = pointer  # TensorRT 10.0.

    def aliased_input(self, engine: Any, output: str) -> str | None:
        """The input that this output overwrites, as a KV cache's does. There is none before TensorRT 10.15."""
        if not hasattr(engine, "get_aliased_input_tensor"):
            return None
        aliased: str | None = engine.get_aliased_input_tensor(output)
        return aliased

    def knob_database(self, config: Any) -> str:
        """TensorRT's own knobs, as JSON. Empty before 11.1, on Windows, and in TensorRT-RTX, which ignores them."""
        return str(getattr(config, "all_build_routes", "") or "")

    @contextmanager
    def timing_cache(self, config: Any, path: Path) -> Iterator[None]:
        """Start a build from the tactics timed so far, and save them after. TensorRT-RTX times none as it builds."""
        if self.is_rtx:
            yield
            return
        saved = path.read_bytes() if path.exists() else b""
        cache = config.create_timing_cache(saved)
        if cache is None or not config.set_timing_cache(cache, False):  # It is from another GPU or version.
            self.forget_errors()
            cache = config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
        yield
        with files.atomic(path) as file:
            file.write(memoryview(config.get_timing_cache().serialize()))

    @contextmanager
    def contexts(self, engine: Any, name: str) -> Iterator[Callable[[], Any]]:
        """A function that makes an execution context, which must then be given memory with `set_activations`."""
        without_memory = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            yield lambda: engine.create_execution_context(without_memory)
            return
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(without_memory)
        # By default TensorRT-RTX compiles a shape's kernels in the background, and gets faster in the middle of a race.
        config.dynamic_shapes_kernel_specialization_strategy = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        # Compiling takes seconds, and a race loads each engine several times. A new engine starts from the last one's.
        cache = config.create_runtime_cache()
        if self.compiled:
            cache.deserialize(self.compiled.get(name) or next(reversed(self.compiled.values())))
        config.set_runtime_cache(cache)
        yield lambda: engine.create_execution_context(config)
        self.compiled.pop(name, None)
        self.compiled[name] = bytes(memoryview(cache.serialize()))
        while len(self.compiled) > _MOST_COMPILED:
            del self.compiled[next(iter(self.compiled))]

    def load_plugins(self, paths: Sequence[Path]) -> None:
        """Load each library once. It either registers its plugins as it loads, or lists them through `getCreators`."""
        for path in paths:
            if path not in self._plugins:
                library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                    # This returns None too if loading the library has registered them already.
                    self.trt.get_plugin_registry().load_library(str(path))
                self._plugins.add(path)
