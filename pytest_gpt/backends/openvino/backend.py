"""An OpenVINO engine is the model in OpenVINO's IR, with the properties that it is compiled with on load."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_gpt import Backend
from pytest_gpt.backends.openvino import precision, saturation
from pytest_gpt.backends.openvino.profile import Counters

FORMAT = 1
"""Of the settings in the IR's `rt_info`."""

_SETTINGS = "pytest_gpt"
_YES_NO = ("YES", "NO")
_COUNT = "0|[1-9][0-9]{0,2}"
_PROPERTIES = {
    "INFERENCE_NUM_THREADS": Backend.Knob(
        "0", (), "Threads for a call; 0 is one for each core.", _COUNT, promising=("1",)
    ),
    "NUM_STREAMS": Backend.Knob("1", (), "How many calls can run side by side.", _COUNT),
    "PERFORMANCE_HINT": Backend.Knob("LATENCY", ("LATENCY", "THROUGHPUT"), "What the other defaults aim at."),
    "ENABLE_CPU_PINNING": Backend.Knob("YES", _YES_NO, "Bind each thread to a core.", promising=("NO",)),
    "ENABLE_HYPER_THREADING": Backend.Knob("NO", _YES_NO, "Use both threads of a core.", promising=("YES",)),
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
    _takes_groups = True
    _instruction_limits = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")

    def version(self) -> str:
        return str(_openvino().__version__).partition("-")[0]

    def knobs(self) -> dict[str, Any]:
        return {**precision.KNOBS, **{f"-openvino:{name}": knob for name, knob in _PROPERTIES.items()}}

    def recipes(self) -> list[dict[str, str]]:
        return precision.RECIPES

    def build(self, job: Any) -> list[Path]:
        ov = _openvino()
        core = ov.Core()
        source, hint = precision.apply(job, core)
        chosen = {name: job.route[f"-openvino:{name}"] for name in _PROPERTIES}
        properties = {name: value for name, value in chosen.items() if value != _PROPERTIES[name].default}
        properties["INFERENCE_PRECISION_HINT"] = hint
        model = core.read_model(source)
        model.set_rt_info(json.dumps({"format": FORMAT, "properties": properties}, sort_keys=True), _SETTINGS)
        path = job.folder / "engine.xml"
        ov.save_model(model, path, compress_to_fp16=False)
        path.write_bytes(_renumbered(path.read_bytes()))
        return [path, path.with_suffix(".bin")]

    def load(self, files: list[Path]) -> Callable[[dict[str, Any]], dict[str, Any]]:
        return _Request(self._compiled(files))

    def profile(self, files: list[Path], folder: Path) -> Counters:
        compiled = self._compiled(files, PERF_COUNT="YES")
        return Counters(compiled, _Request(compiled))

    def _lacks_vnni(self) -> bool:
        return saturation.happens_in(_openvino().Core())

    def _needs_vnni(self, files: list[Path]) -> bool:
        return saturation.is_possible_in(_openvino().Core().read_model(files[0]))

    def _compiled(self, files: list[Path], **more: str) -> Any:
        core = _openvino().Core()
        # Unmapped, so that the files can be deleted while it runs.
        core.set_property({"ENABLE_MMAP": False})
        model = core.read_model(files[0])
        # Left to itself, OpenVINO picks bf16 on a CPU that has it.
        properties = {"INFERENCE_PRECISION_HINT": "f32"}
        if model.has_rt_info(_SETTINGS):
            stored = json.loads(model.get_rt_info(_SETTINGS).astype(str))
            if stored["format"] > FORMAT:
                raise ValueError("the engine is from a newer pytest-gpt")
            properties = stored["properties"]
        if self._checked_without_vnni or self._is_held_back:
            # Only with VNNI does OpenVINO quantise the activations beside compressed weights, at a loss of accuracy.
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        return core.compile_model(model, "CPU", {**properties, **more})

    def engine_files(self, path: Path) -> list[Path]:
        if path.suffix.lower() != ".onnx":
            return [path, *filter(Path.is_file, [path.with_suffix(".bin")])]
        import onnx

        weights = onnx.load(path, load_external_data=False).graph.initializer
        places = {entry.value for tensor in weights for entry in tensor.external_data if entry.key == "location"}
        return [
            path,
            *(
                path.parent / place
                for place in sorted(places)
                if (path.parent / place).parent.is_relative_to(path.parent) and ".." not in place
            ),
        ]


class _Request:
    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()
        self._inputs = [list(port.get_names()) for port in compiled.inputs]
        self._outputs = [_output_name(port) for port in compiled.outputs]

    def __call__(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The outputs are views of the request's own tensors."""
        feed = {}
        for index, names in enumerate(self._inputs):
            for name in names:
                if name in inputs:
                    feed[index] = inputs[name].astype(str) if inputs[name].dtype.hasobject else inputs[name]
                    break
            else:
                raise ValueError(f'the engine takes an input "{min(names)}" that the sample lacks')
        results = self.request.infer(feed, share_outputs=True)
        return dict(zip(self._outputs, results.values(), strict=True))


def _output_name(port: Any) -> str:
    """An output also has the names of the tensors that were folded into it. Its node keeps the graph's own."""
    own = str(port.get_node().get_friendly_name()).removesuffix("/sink_port_0")
    return own if own in port.get_names() else str(port.get_any_name())


def _renumbered(xml: bytes) -> bytes:
    """OpenVINO numbers unnamed nodes by a counter of the process, which would make each build's bytes differ."""
    return re.sub(rb'(<layer id="(\d+)" name="[A-Za-z0-9]+_)\d+"(?= type="(?!Parameter|Result))', rb'\1\2"', xml)


def _openvino() -> Any:
    try:
        import openvino
    except ImportError as error:
        raise Backend.Unavailable(f'{error}; pip install "pytest-gpt[openvino]", on Python 3.11 or later') from None
    return openvino
