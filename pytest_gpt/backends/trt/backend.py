"""A TensorRT engine is the plan file, exactly as TensorRT wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.backends.protocol import Device, Engine, Job, Runner, Unavailable
from pytest_gpt.backends.trt import knobs, library
from pytest_gpt.core.matched import Platform
from pytest_gpt.core.routes import Knob
from pytest_gpt.store.files import slug


class TrtBackend:
    """CUDA is imported only where it is used, since TensorRT-RTX builds without a GPU."""

    def device(self) -> Device:
        if library.installed() is None:  # Before CUDA's packages, whose absence would hide this one.
            raise Unavailable(library.NOT_INSTALLED)
        from pytest_gpt.backends.trt import cuda

        gpu = cuda.gpu()
        platform = Platform(
            backend="tensorrt",
            target=f"tensorrt-{slug(gpu.name)}",
            runtime=library.current().version,
            device=f"{gpu.name} (compute capability {gpu.capability})",
            driver=f"{gpu.driver} (CUDA {gpu.cuda})",
        )
        lazy = not library.current().times_tactics
        return Device(platform, gpu.uuid, exclusive=True, suffix=".engine", parallel_builds=lazy, compiles_on_load=lazy)

    def knobs(self) -> dict[str, Knob]:
        installed = library.current()
        builder = installed.trt.Builder(installed.logger)
        return knobs.offered(installed, builder.create_builder_config())

    def build(self, job: Job) -> Engine:
        from pytest_gpt.backends.trt.builder import build

        return build(library.current(), job)

    def load(self, engine: Sequence[Path], plugins: Sequence[Path] = ()) -> Runner:
        from pytest_gpt.backends.trt.runner import TrtRunner

        library.current().load_plugins(plugins)
        return TrtRunner(library.current(), engine)

    def kernels(self) -> dict[str, bytes]:
        return library.current().compiled
