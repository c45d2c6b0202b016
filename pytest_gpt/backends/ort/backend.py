"""An ONNX Runtime engine is the converted graph with its session settings. It is optimised on load, for that CPU."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_gpt.backends import cpu
from pytest_gpt.backends.ort import denormals
from pytest_gpt.backends.protocol import GraphBackend, Profiler
from pytest_gpt.backends.runner import Runner
from pytest_gpt.backends.triton_form import TritonForm
from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Knob, KnobValues
from pytest_gpt.data.signature import Signature
from pytest_gpt.models.onnx import custom_operators
from pytest_gpt.models.onnx.precision import knobs as precision
from pytest_gpt.store.pin import Pin

_HIDDEN_OVERFLOW = "ONNX Runtime may run fp16 nodes in fp32 on a CPU, which hides an overflow that a GPU would have"
_IN_PLACE = replace(
    Knob.switch(False, "Write each token into a cache that has room, and do not copy the cache.", promising=True),
    operators=("Attention",),
)


class OrtBackend(GraphBackend):
    """ONNX and the runtime are imported where they are used: a plain check builds nothing, and pytest runs nothing."""

    suffixes = (".onnx", ".ort")
    takes_threads = True
    takes_plugins = True
    knob_families = ("-ort",)
    _threads_knob = "-ort:intra_op_num_threads"
    distributions = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino")
    _plugins: Sequence[Path] = ()

    def version(self) -> str:
        is_first_user = "onnxruntime" not in sys.modules
        import onnxruntime

        # Some messages belong to no session. Their level is the whole process's, so an earlier user's choice stands.
        if self._is_served and is_first_user:
            from pytest_gpt.backends.ort import settings

            onnxruntime.set_default_logger_severity(settings.FATAL_ONLY)
        return str(onnxruntime.__version__)

    def knobs(self) -> dict[str, Knob]:
        from pytest_gpt.backends.ort import settings

        quantising = {**precision.PRECISION, **precision.INT8, **precision.BLOCKS, **precision.ARITHMETIC}
        own = {precision.IN_PLACE: _IN_PLACE, **settings.KNOBS, denormals.NAME: denormals.KNOB}
        return {**quantising, **precision.GRAPH, **own}

    def recipes(self) -> list[KnobValues]:
        int8 = [{"-precision": "int8", "-int8:mode": mode} for mode in ("dynamic", "static")]
        if cpu.instruction_set() in ("avx2", "avx512f"):  # Without VNNI only 7-bit weights keep the fast kernels.
            int8 += [{**recipe, "-int8:reduce_range": "on"} for recipe in int8]
        return [*int8, {"-precision": "int4"}]

    def _recipes_for_generation(self) -> list[KnobValues]:
        # A language model has outliers, so smoothing nearly always helps, and calibrated ranges nearly never do.
        common = {"-int8:smooth": "0.5", precision.TIED: "on"}
        dynamic = [recipe for recipe in self.recipes() if recipe.get("-int8:mode") == "dynamic"]
        int4 = {"-precision": "int4", "-blocks:rounding": "data"}
        return [{**recipe, **common} for recipe in ({"-precision": "block8"}, *dynamic, int4)]

    def build(self, job: Job) -> list[Path]:
        from pytest_gpt.backends.ort import settings
        from pytest_gpt.backends.ort.dialect import DIALECT
        from pytest_gpt.models.onnx import onnx_files
        from pytest_gpt.models.onnx.precision import graph
        from pytest_gpt.models.onnx.precision.convert import convert

        fuses_pairs = job.route["-ort:session.disable_quant_qdq"] == "off"
        model = convert(job, replace(DIALECT, block_operators=fuses_pairs))
        denormals.treat(model, job)
        if graph.uses_fp16(model):
            job.notes.append(_HIDDEN_OVERFLOW)
        graph.remove_where(model.metadata_props, lambda entry: entry.key == settings.METADATA_KEY)
        path = job.folder / "engine.onnx"
        weights = onnx_files.save(model, path)
        settings.write(path, job.route)
        return [path, *weights]

    def load(self, files: list[Path]) -> Runner:
        from pytest_gpt.backends.ort.runner import OrtRunner

        return OrtRunner(files[0], self._adjust)

    def load_plugins(self, paths: Sequence[Path]) -> None:
        self._plugins = paths  # Each session registers them for itself.

    def _adjust(self, options: Any) -> None:
        """Apply the plugins, and what `load()` asks for, to a session's options."""
        from pytest_gpt.backends.ort import settings

        custom_operators.register(options, self._plugins)
        if self._is_served:  # An error still reaches the caller, as an exception with the same text.
            options.log_severity_level = settings.FATAL_ONLY
        if self.threads:
            options.intra_op_num_threads = self.threads
            options.inter_op_num_threads = self.threads

    def profile(self, files: list[Path], folder: Path) -> Profiler:
        from pytest_gpt.backends.ort.profile import OrtProfiler

        return OrtProfiler(files[0], folder, self._plugins)

    def _lacks_vnni(self) -> bool:
        from pytest_gpt.backends.ort import saturation

        return saturation.happens_here()

    def _needs_vnni(self, files: list[Path]) -> bool:
        from pytest_gpt.backends.ort import saturation

        return saturation.remains_in(files[0], plugins=self._plugins)

    def _in_triton(self, files: list[Path], pin: Pin, stated: Signature) -> TritonForm:
        from pytest_gpt.backends.ort import in_triton

        if pin.matched.plugins:  # An export does not hold them, and no session opens without.
            return TritonForm(obstacle="only load() checks that its plugins are those of the guard")
        return in_triton.form(files[0])

    def engine_files(self, path: Path) -> list[Path]:
        if path.suffix.lower() != ".onnx":
            return [path]
        from pytest_gpt.models.onnx import onnx_files

        model = onnx_files.read_graph(path, path.name, "engine")
        return [path, *onnx_files.weight_files(model, path.parent, path.name)]
