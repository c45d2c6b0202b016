"""An Inductor engine is an AOTInductor package, with a file beside it that says how it is called."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from pytest_gpt.backends import cpu
from pytest_gpt.backends.inductor import knobs, settings
from pytest_gpt.backends.protocol import GPU_TIME_SLACK, Backend, Device, Profiler, Unavailable
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.files import slug
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import Platform, cpu_architecture
from pytest_gpt.core.problem import reason
from pytest_gpt.core.routes import Knob


class _Inductor(Backend):
    """What the backends for CPU and CUDA share. PyTorch is imported only where it is used, since that takes seconds."""

    formats = ("pt2",)
    suffixes = (".pt2",)
    _takes_groups = True
    kind: ClassVar[str]
    """PyTorch's name for the device."""

    def version(self) -> str:
        if sys.platform == "win32":
            raise Unavailable("it does not run on Windows")
        try:
            return importlib.metadata.version("torch")
        except importlib.metadata.PackageNotFoundError:
            raise Unavailable('torch is not installed; pip install "pytest-gpt[torch]"') from None

    def knobs(self) -> dict[str, Knob]:
        self.version()
        return knobs.offered(self.kind)

    def build(self, job: Job) -> list[Path]:
        from pytest_gpt.backends.inductor.builder import build

        return build(job, self.kind)

    def profile(self, files: list[Path], folder: Path) -> Profiler:
        from pytest_gpt.backends.inductor.profile import PackageProfiler

        return PackageProfiler(files[0], self.kind, lambda: self.load(files))

    def engine_files(self, path: Path) -> Sequence[Path]:
        if settings.beside(path).is_file():
            return [path, settings.beside(path)]
        return [path]


class CpuBackend(_Inductor):
    kind = "cpu"

    def load(self, files: list[Path]) -> Runner:
        from pytest_gpt.backends.inductor.runner import CpuRunner

        return CpuRunner(files[0], self._checked_shapes)

    def _device(self) -> Device:
        target = f"{self.name}-{cpu_architecture()}"
        instructions = cpu.instruction_set()
        if instructions:  # A package is compiled for them.
            target += f"-{instructions}"
        return Device(Platform(self.name, target, f"torch {self.version()}", cpu.model()), timing_knobs=knobs.TIMING)


class CudaBackend(_Inductor):
    kind = "cuda"

    def load(self, files: list[Path]) -> Runner:
        from pytest_gpt.backends.inductor.cuda_runner import CudaRunner

        return CudaRunner(files[0], self._checked_shapes)

    def _device(self) -> Device:
        runtime = f"torch {self.version()}"
        if runtime.endswith("+cpu"):
            raise Unavailable(f"{runtime} is built without CUDA")
        import torch

        try:
            gpu = torch.cuda.get_device_properties(0)
        except Exception as error:  # Its kind depends on how PyTorch was built.
            raise Unavailable(f"no GPU can be used: {reason(error, 200)}") from None
        device = f"{gpu.name} (compute capability {gpu.major}.{gpu.minor})"
        platform = Platform(self.name, f"{self.name}-{slug(gpu.name)}", runtime, device)
        # Every build times its Triton kernels, to choose their block sizes.
        return Device(
            platform,
            f"GPU-{gpu.uuid}",
            exclusive=True,
            parallel_builds=False,
            has_own_clock=True,
            recorded_time_slack=GPU_TIME_SLACK,
        )
