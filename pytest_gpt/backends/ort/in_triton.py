"""An engine's session settings, as the config of Triton's backend for ONNX Runtime spells them."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from pytest_gpt.backends.ort import saturation, settings
from pytest_gpt.backends.ort.runner import OrtRunner
from pytest_gpt.backends.triton_form import TritonForm

_PARAMETERS = {
    "intra_op_num_threads": "intra_op_thread_count",
    "inter_op_num_threads": "inter_op_thread_count",
    "execution_mode": "execution_mode",
    "enable_cpu_mem_arena": "enable_mem_arena",
    "enable_mem_pattern": "enable_mem_pattern",
}
_VALUES = {"on": "1", "off": "0", "ORT_SEQUENTIAL": "0", "ORT_PARALLEL": "1"}
_GRAPH_LEVELS = {"ORT_ENABLE_BASIC": -1, "ORT_ENABLE_EXTENDED": 1, "ORT_DISABLE_ALL": 2}


def form(engine: Path) -> TritonForm:
    # Triton refuses a config whose outputs differ from those that the session infers, so the file's word is not enough.
    with closing(OrtRunner(engine)) as runner:
        signature = runner.signature()
    if runner.keeps_caches:
        return TritonForm(obstacle="its caches grow in place, which only load() arranges", signature=signature)
    parameters = {}
    optimization = ""
    for name, value in settings.read(engine).items():
        if name in _PARAMETERS:
            parameters[_PARAMETERS[name]] = _VALUES.get(value, value)
        elif name == "graph_optimization_level" and value in _GRAPH_LEVELS:
            optimization = f"graph {{ level: {_GRAPH_LEVELS[value]} }}"
        else:
            return TritonForm(obstacle=f"Triton's config cannot hold -ort:{name}={value}", signature=signature)
    if saturation.remains_in(engine, exact=False):
        obstacle = "its int8 products would saturate on a CPU without VNNI, which only load() prevents"
        return TritonForm(obstacle=obstacle, signature=signature)
    return TritonForm("onnxruntime", parameters=parameters, optimization=optimization, signature=signature)
