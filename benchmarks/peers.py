"""Our automatic search beside other quantisers, on one thread, judged on samples that no search or calibration saw.

It needs OpenVINO and NNCF. Both can be installed with --no-deps, which leaves out their telemetry.
"""

from __future__ import annotations

import argparse
import logging
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import nncf
import numpy as np
import onnxruntime as ort
import openvino as ov
import workloads
from onnxruntime import quantization

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends import cpu
from pytest_gpt.limits.accuracy import metrics

Engine = Callable[[dict], dict]

ROUTES = {"onnxruntime": f"auto {workloads.ONE_THREAD}", "openvino": "auto -openvino:INFERENCE_NUM_THREADS=1"}
RULES = {
    "minilm": ("cos", workloads.mean_pooled, (0.01, 0.001)),
    "distilbert": ("lInf", workloads.probabilities, (0.1,)),
    "resnet50": ("cos", lambda outputs, inputs: outputs["logits"], (0.01,)),
}
BASELINE = "ONNX Runtime, fp32"
ROUNDS, TIMED_SAMPLES = 31, 4


def on_ort(path: Path) -> Engine:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda sample: dict(zip(names, session.run(None, sample), strict=True))


def on_openvino(model: ov.Model, hint: str) -> Engine:
    compiled = ov.Core().compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": hint})
    request = compiled.create_infer_request()
    return lambda sample: {
        name: value for port, value in request.infer(sample, share_outputs=True).items() for name in port.get_names()
    }


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> dict | None:
        return next(self._samples, None)


def peers(model: Path, data: list[dict], transformer: bool, folder: Path) -> Iterator[tuple[str, Engine]]:
    """Each as its own documentation recommends it for this kind of model."""
    yield BASELINE, on_ort(model)
    if transformer:
        quantization.quantize_dynamic(model, folder / "peer.onnx", per_channel=True)
        yield "ONNX Runtime, `quantize_dynamic`", on_ort(folder / "peer.onnx")
    else:
        kinds = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(model, folder / "peer.onnx", Reader(data), **kinds)
        yield "ONNX Runtime, `quantize_static`", on_ort(folder / "peer.onnx")
    has_bf16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    hints = ("f32", "bf16") if has_bf16 else ("f32",)
    yield f"OpenVINO, {hints[-1]}", on_openvino(ov.Core().read_model(model), hints[-1])
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    quantised = nncf.quantize(ov.Core().read_model(model), nncf.Dataset(data), model_type=kind, subset_size=len(data))
    for hint in hints:
        yield f"NNCF on OpenVINO, the rest in {hint}", on_openvino(quantised, hint)
    if not transformer:  # Only images all have one shape.
        quantised.reshape({name: list(array.shape) for name, array in data[0].items()})
        for hint in hints:
            yield f"NNCF on OpenVINO, with fixed shapes, the rest in {hint}", on_openvino(quantised, hint)


def speeds(engines: dict[str, Engine], samples: list[dict]) -> dict[str, float]:
    """Over the baseline: the median of rounds in which all take turns, each after a call that warms the caches."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append({})
        for name in random.sample(list(engines), len(engines)):
            engines[name](samples[0])
            start = time.perf_counter()
            for sample in samples:
                engines[name](sample)
            rounds[-1][name] = time.perf_counter() - start
    return {name: statistics.median(one[BASELINE] / one[name] for one in rounds) for name in engines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=RULES)
    name = parser.parse_args().workload
    logging.disable(logging.WARNING)
    print(cpu.model())
    metric, view, limits = RULES[name]
    keywords, unseen = getattr(workloads, name)(), workloads.unseen(name)
    sets = {key: keywords[key] for key in ("data", "holdout")}
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder, model = Path(temporary), keywords["model"]
        if not isinstance(model, str):  # All start from one ONNX file.
            exported = tune(model=model, data=sets["data"][:4], tolerance=keywords["tolerance"], backend="onnxruntime")
            model = exported.export(folder / "source") / "engine.onnx"
        engines = dict(peers(Path(model), sets["data"], name != "resnet50", folder))
        for limit in limits:
            start, tolerance = time.perf_counter(), Tolerance(metric, limit, on=view)
            result = tune(model=model, **sets, tolerance=tolerance, routes=ROUTES, backend=list(ROUTES))
            print(result, f"{len(result.trials)} builds on it; {time.perf_counter() - start:.0f} s for both", sep="\n")
            engines[f"ours at {limit}, on {result.backend}"] = stack.enter_context(
                load(result.export(folder / str(limit)))
            )
        references = [np.array(view(engines[BASELINE](sample), sample)) for sample in unseen]
        print(f"| {name} | speed | worst {metric} loss of {len(unseen)} unseen samples |")
        for label, speed in speeds(engines, unseen[:: len(unseen) // TIMED_SAMPLES]).items():
            views = (view(engines[label](sample), sample) for sample in unseen)
            loss = max(metrics.loss(metric, *pair) for pair in zip(views, references, strict=True))
            print(f"| {label} | {speed:.2f}x | {loss:.2g} |")


if __name__ == "__main__":
    main()
