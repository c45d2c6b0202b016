"""What the command line in trtexec's tuning cache says of the engine that it built."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_gpt.backends.protocol import TunerFlags
from pytest_gpt.backends.trt.knobs import CUDA_GRAPH

_NUMBERS = {
    "--builderOptimizationLevel": "builder_optimization_level",
    "--avgTiming": "avg_timing_iterations",
    "--maxAuxStreams": "max_aux_streams",
    "--maxTactics": "max_num_tactics",
    "--l2LimitForTiling": "l2_limit_for_tiling",
}
_TILING = {"0": "NONE", "1": "FAST", "2": "MODERATE", "3": "FULL"}
_MEBIBYTES = {"B": 2**-20, "K": 2**-10, "M": 1, "": 1, "G": 2**10}
_WITHOUT_A_KNOB = re.compile(
    "--(allowWeightStreaming|decomposableAttentions|directIO|hardwareCompatibilityLevel|(in|out)putIOFormats"
    "|layerDeviceTypes|markDebug|markUnfusedTensorsAsDebugTensors|pi|pluginInstanceNorm|preview|profile|refit"
    "|runtimePlatform|safe|strip(All)?Weights|tacticSources|useDLACore|vc|versionCompatible)"
)


def read(argv: Sequence[str]) -> TunerFlags:
    settings, others = {}, []
    for argument in argv[1:]:
        flag, _, value = argument.partition("=")
        if flag in _NUMBERS and value != "-1":
            settings[_NUMBERS[flag]] = value
        elif flag == "--tilingOptimizationLevel":
            settings["tiling_optimization_level"] = _TILING.get(value, value)
        elif flag == "--noTF32":
            settings["TF32"] = "off"
        elif flag == "--sparsity" and value != "disable":
            settings["SPARSE_WEIGHTS"] = "on"
            if value != "enable":
                others.append(argument)
        elif flag == "--memPoolSize":
            for pool in value.split(","):
                size = re.fullmatch(r"workspace:(\d{1,15}(?:\.\d*)?)([BKMG]?)", pool, re.IGNORECASE)
                if size:
                    settings["WORKSPACE"] = str(round(float(size[1]) * _MEBIBYTES[size[2].upper()]))
                else:
                    others.append(f"{flag}={pool}")
        elif _WITHOUT_A_KNOB.fullmatch(flag):
            others.append(argument)
    built = {f"-builder:{name}": value for name, value in settings.items()}
    timed = {CUDA_GRAPH: "off" if "--noCudaGraph" in argv else "on"}
    # Where an engine cannot be captured, as with NonMaxSuppression, trtexec only warns, and launches it plainly.
    return TunerFlags(built, timed, others, fallback={CUDA_GRAPH: "off"})
