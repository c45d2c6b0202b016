"""An ONNX Runtime engine is the converted graph with its session settings. It is optimised on load, for that CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnxruntime as ort

from pytest_gpt.backends import cpu
from pytest_gpt.backends.ort import settings
from pytest_gpt.backends.ort.runner import OrtRunner
from pytest_gpt.backends.precision import knobs as precision
from pytest_gpt.backends.protocol import Device, Engine, Job, Runner
from pytest_gpt.core.matched import Platform
from pytest_gpt.core.routes import Knob
from pytest_gpt.store import files

_HIDDEN_OVERFLOW = "ONNX Runtime may run fp16 nodes in fp32 on a CPU, which hides an overflow that a GPU would have"


class OrtBackend:
    def device(self) -> Device:
        target = f"onnxruntime-{cpu.architecture()}"
        platform = Platform("onnxruntime", target, f"onnxruntime {ort.__version__}", cpu.model())
        return Device(platform, "cpu", exclusive=False, suffix=".onnx")

    def knobs(self) -> dict[str, Knob]:
        return {"-precision": precision.PRECISION, **precision.INT8_ON_CPU, **settings.KNOBS}

    def build(self, job: Job) -> Engine:
        # A plain check builds nothing, and should not pay for importing ONNX.
        from pytest_gpt.backends.precision import graph
        from pytest_gpt.backends.precision.convert import convert
        from pytest_gpt.inputs import onnx_files

        converted = convert(job, precision.INT8_ON_CPU)
        model = converted.model
        notes = [*converted.notes, *([_HIDDEN_OVERFLOW] if graph.uses_fp16(model) else [])]
        graph.remove_where(model.metadata_props, lambda entry: entry.key == settings.METADATA_KEY)
        path = job.folder / "engine.onnx"
        weights = onnx_files.save(model, path)
        settings.write(path, job.route)
        return Engine([files.name_by_content(path, job.folder), *weights], converted.recipe, notes)

    def load(self, engine: Sequence[Path], plugins: Sequence[Path] = ()) -> Runner:
        return OrtRunner(engine[0])

    def kernels(self) -> dict[str, bytes]:
        return {}
