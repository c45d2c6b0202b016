"""Tune, pin and check the classifier in a scratch copy of this project, then break it twice and see the guard fail."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def shift_the_bias(graph: onnx.GraphProto) -> None:
    """As if a new export had lost most of the scaler's mean."""
    bias = next(tensor for tensor in graph.initializer if tensor.name == "block1/input.bias")
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * np.float32(0.5), bias.name))


def add_useless_work(graph: onnx.GraphProto) -> None:
    """Multiply by the identity before the head: the same outputs, later."""
    for step in ("copy1", "copy2", "copy3"):
        position, head = next((i, node) for i, node in enumerate(graph.node) if node.name == "/block4/head/Gemm")
        graph.initializer.append(numpy_helper.from_array(np.eye(512, dtype=np.float32), f"{step}.weight"))
        copy = helper.make_node("MatMul", [head.input[0], f"{step}.weight"], [step], f"/{step}/MatMul")
        head.input[0] = step
        graph.node.insert(position, copy)


def run(project: Path, title: str, flags: list[str], expected: str) -> None:
    print(f"\n\n#### {title}\n$ pytest {' '.join(flags)}".rstrip(), flush=True)
    # These pins are thrown away, so writing them is harmless in CI too.
    quiet = ["--no-header", "--trt-update-in-ci", "--trt-json=record.json"]
    subprocess.run([sys.executable, "-m", "pytest", *flags, *quiet], cwd=project, check=False)
    verdicts = [guard["verdict"] for guard in json.loads((project / "record.json").read_text())["guards"]]
    if verdicts != [expected]:
        sys.exit(f"The demo expected the verdict {expected!r} here, and got {verdicts}.")


def plant(project: Path, original: bytes, fault: Callable[[onnx.GraphProto], None]) -> None:
    model = onnx.load_from_string(original)
    fault(model.graph)
    onnx.save(model, project / "models" / "classifier.onnx")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch) / "example_project"
        shutil.copytree(Path(__file__).parent, project, ignore=shutil.ignore_patterns("models", "trt_pins", ".*"))
        run(project, "1. Train the model, tune 16 engines and pin the winner", ["--trt-update", "-v"], "ok")
        run(project, "2. Check the pinned engine, as CI does", [], "ok")
        original = (project / "models" / "classifier.onnx").read_bytes()
        plant(project, original, shift_the_bias)
        run(project, "3. A planted accuracy regression: this must fail", ["--trt-replay"], "moved")
        plant(project, original, add_useless_work)
        run(project, "4. A planted slowdown with the same outputs: this must fail", ["--trt-replay"], "slower")
    print("\nThe guard passed the pinned engine and caught both planted regressions.")


if __name__ == "__main__":
    main()
