"""A TensorRT engine is the plan file, exactly as TensorRT wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.backends.protocol import GPU_TIME_SLACK, Device, GraphBackend, Profiler, TunerFlags, Unavailable
from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.backends.trt import in_triton, knobs, library, run_settings, trtexec
from pytest_gpt.core.files import slug
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.routes import Knob, KnobValues
from pytest_gpt.data.signature import Signature
from pytest_gpt.store.pin import Pin

_FIRST_WITH_FP8 = 8, 9


class TrtBackend(GraphBackend):
    """CUDA is imported only where it is used, since TensorRT-RTX builds without a GPU."""

    suffixes = (".engine", ".plan", ".trt")
    knob_families = ("-builder", "-cuda", "-shapes")
    native_knobs_advice = "TensorRT's own knobs need TensorRT 11.1 or later on Linux; TensorRT-RTX would ignore them."
    profile_advice = "for a fuller profile, add -builder:profiling_verbosity=DETAILED to routes=, and pin it"
    takes_plugins = True

    @classmethod
    def absence(cls) -> str | None:
        if library.installed():
            return None
        return library.NOT_INSTALLED

    @classmethod
    def tuner_flags(cls, argv: Sequence[str]) -> TunerFlags:
        return trtexec.read(argv)

    @classmethod
    def run_settings(cls, route: KnobValues, folder: Path) -> list[Path]:
        return run_settings.write(folder, knobs.wants_graph(route))

    def version(self) -> str:
        return library.current().version

    def knobs(self) -> dict[str, Knob]:
        installed = library.current()
        builder = installed.builder()
        return knobs.offered(installed, builder.create_builder_config())

    def recipes(self) -> list[KnobValues]:
        from pytest_gpt.backends.trt import cuda

        capability = tuple(map(int, cuda.gpu().capability.split(".")))
        precisions = ["fp16", "bf16", "int8", "fp8", "int4"]
        if capability < _FIRST_WITH_FP8:
            precisions.remove("fp8")
        return [{"-precision": precision} for precision in precisions]

    def build(self, job: Job) -> list[Path]:
        from pytest_gpt.backends.trt.builder import build

        return build(library.current(), job)

    def load(self, files: list[Path]) -> Runner:
        from pytest_gpt.backends.trt.runner import TrtRunner

        return TrtRunner(library.current(), files)

    def profile(self, files: list[Path], folder: Path) -> Profiler:
        from pytest_gpt.backends.trt.profile import TrtProfiler

        return TrtProfiler(library.current(), files[0])

    def load_plugins(self, paths: Sequence[Path]) -> None:
        library.current().is_quiet = self._is_served  # Every load starts here.
        library.current().load_plugins(paths)

    def kernels(self) -> dict[str, bytes]:
        return library.current().compiled

    def _in_triton(self, files: list[Path], pin: Pin, stated: Signature) -> TritonForm:
        return in_triton.form(files, pin, stated)

    def _device(self) -> Device:
        absence = self.absence()
        if absence:  # Before CUDA's packages, whose absence would hide this one.
            raise Unavailable(absence)
        from pytest_gpt.backends.trt import cuda

        gpu = cuda.gpu()
        platform = Platform(
            backend="tensorrt",
            target=f"tensorrt-{slug(gpu.name)}",
            runtime=self.version(),
            device=f"{gpu.name} (compute capability {gpu.capability})",
            driver=f"{gpu.driver} (CUDA {gpu.cuda})",
        )
        compiles_on_load = not library.current().times_tactics
        return Device(
            platform,
            gpu.uuid,
            exclusive=True,
            parallel_builds=compiles_on_load,
            compiles_on_load=compiles_on_load,
            has_own_clock=True,
            fixes_shapes=True,
            recorded_time_slack=GPU_TIME_SLACK,
        )
