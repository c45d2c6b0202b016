"""An OpenVINO engine is the model in OpenVINO's IR, with the properties that it is compiled with on load."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_gpt import Backend
from pytest_gpt.backends.openvino import calls, in_triton, precision, saturation
from pytest_gpt.backends.openvino.profile import Counters

FORMAT = 1
"""The version of the settings in the IR's `rt_info`."""

_SETTINGS = "pytest_gpt"
_AUTO = "auto"
"""The default of a property that OpenVINO chooses by the hint or the system. Only defaults are not passed on."""
_YES_NO = ("YES", "NO")
_COUNT = "0|[1-9][0-9]{0,2}"
_PROPERTIES = {
    "INFERENCE_NUM_THREADS": Backend.Knob(
        "0", (), "Threads for a call; 0 is one for each core.", _COUNT, promising=("1",)
    ),
    "NUM_STREAMS": Backend.Knob(_AUTO, (), "How many calls can run side by side.", f"{_AUTO}|{_COUNT}"),
    "PERFORMANCE_HINT": Backend.Knob("LATENCY", ("LATENCY", "THROUGHPUT"), "What the other defaults aim at."),
    "ENABLE_CPU_PINNING": Backend.Knob(_AUTO, (_AUTO, *_YES_NO), "Bind each thread to a core.", promising=("NO",)),
    "ENABLE_HYPER_THREADING": Backend.Knob(_AUTO, (_AUTO, *_YES_NO), "Use both threads of a core.", promising=("YES",)),
    "SCHEDULING_CORE_TYPE": Backend.Knob(
        "ANY_CORE", ("ANY_CORE", "PCORE_ONLY", "ECORE_ONLY"), "Which cores of a hybrid CPU are used."
    ),
    "CPU_DENORMALS_OPTIMIZATION": Backend.Knob("NO", _YES_NO, "Take denormal numbers for zero."),
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": Backend.Knob(
        "32", (), "With compressed weights, how many activations share an int8 scale; 0 is no quantising.", _COUNT
    ),
}


class OpenVinoBackend(Backend):
    suffixes = (".xml", ".onnx")
    takes_threads = True
    _threads_knob = "-openvino:INFERENCE_NUM_THREADS"
    _takes_groups = True
    _instruction_limits = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")

    def version(self) -> str:
        return str(_openvino().__version__).partition("-")[0]

    def knobs(self) -> dict[str, Any]:
        return {**precision.KNOBS, **{f"-openvino:{name}": knob for name, knob in _PROPERTIES.items()}}

    def recipes(self) -> list[dict[str, str]]:
        return precision.recipes(_openvino().Core())

    def build(self, job: Any) -> list[Path]:
        ov = _openvino()
        core = ov.Core()
        source, hint = precision.apply(job, core)
        chosen = {name: job.route[f"-openvino:{name}"] for name in _PROPERTIES}
        properties = {name: value for name, value in chosen.items() if value != _PROPERTIES[name].default}
        properties["INFERENCE_PRECISION_HINT"] = hint
        model = core.read_model(source)
        settings = json.dumps({"format": FORMAT, "properties": properties}, sort_keys=True)
        model.set_rt_info(settings, _SETTINGS)
        path = job.folder / "engine.xml"
        ov.save_model(model, path, compress_to_fp16=False)
        path.write_bytes(_renumbered(path.read_bytes()))
        try:
            core.read_model(path)
        except RuntimeError:  # It saves some operators that it cannot read, such as GroupQueryAttention.
            from pytest_gpt.backends.openvino import onnx_engine

            return onnx_engine.write(source, job.folder / "engine.onnx", _SETTINGS, settings)
        return [path, path.with_suffix(".bin")]

    def load(self, files: list[Path]) -> Callable[[dict[str, Any]], dict[str, Any]]:
        return calls.function_of(self._compiled(files))

    def profile(self, files: list[Path], folder: Path) -> Counters:
        compiled = self._compiled(files, PERF_COUNT="YES")
        return Counters(compiled, calls.OneRequest(compiled))

    def _lacks_vnni(self) -> bool:
        return saturation.happens_in(_openvino().Core())

    def _needs_vnni(self, files: list[Path]) -> bool:
        return saturation.is_possible_in(_openvino().Core().read_model(files[0]))

    def _in_triton(self, files: list[Path], pin: Any, stated: Any) -> Any:
        # This much must be known even where OpenVINO is not installed.
        if files[0].suffix == ".xml" and b'type="ReadValue"' in files[0].read_bytes():
            return self._TritonForm(obstacle="it keeps state of its own", keeps_state=True)
        if files[0].suffix != ".xml":
            return self._TritonForm(obstacle="it is not in OpenVINO's IR")
        model = _openvino().Core().read_model(files[0])
        properties = _properties(model)
        obstacle = in_triton.obstacle(model, properties, stated)
        if obstacle:
            return self._TritonForm(obstacle=obstacle)
        # Triton fixes the batch at `max_batch_size`, and refuses or pads a smaller one.
        return self._TritonForm("openvino", parameters=in_triton.parameters(properties), takes_any_batch=False)

    def _compiled(self, files: list[Path], **more: str) -> Any:
        core = _openvino().Core()
        # Unmapped, so that the files can be deleted while it runs.
        core.set_property({"ENABLE_MMAP": False})
        model = core.read_model(files[0])
        properties = _properties(model)
        if self._checked_without_vnni or self._is_held_back:
            # Only with VNNI does OpenVINO quantise the activations beside compressed weights, at a loss of accuracy.
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if self.threads:
            properties["INFERENCE_NUM_THREADS"] = str(self.threads)
        return core.compile_model(model, "CPU", {**properties, **more})

    def engine_files(self, path: Path) -> list[Path]:
        if path.suffix.lower() != ".onnx":
            weights = path.with_suffix(".bin")
            return [path, weights] if weights.is_file() else [path]
        from pytest_gpt.backends.openvino import onnx_engine

        return onnx_engine.files_of(path)


def _properties(model: Any) -> dict[str, str]:
    """What a model is compiled with: the properties that `build` stored in its IR, or in its ONNX file."""
    for place in ([_SETTINGS], ["framework", _SETTINGS]):
        if model.has_rt_info(place):
            stored = json.loads(model.get_rt_info(place).astype(str))
            if stored["format"] > FORMAT:
                raise ValueError("the engine is from a newer pytest-gpt")
            return dict(stored["properties"])
    # Left to itself, OpenVINO picks bf16 on a CPU that has it, and fp16 on Arm.
    return {"INFERENCE_PRECISION_HINT": "f32"}


def _renumbered(xml: bytes) -> bytes:
    """Number unnamed nodes by their layer ids. OpenVINO uses a counter of the process, so equal builds would differ."""
    return re.sub(rb'(<layer id="(\d+)" name="[A-Za-z0-9]+_)\d+"(?= type="(?!Parameter|Result))', rb'\1\2"', xml)


def _openvino() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise Backend.Unavailable(f'{error}; pip install "pytest-gpt[openvino]", on Python 3.11 or later') from None
    return openvino
