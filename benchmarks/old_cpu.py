"""MiniLM and ResNet-18, tuned by routes="auto" on this CPU, and then served by load() on an emulated Haswell.

    python benchmarks/old_cpu.py minilm resnet18

It needs qemu-x86_64-static, and shows most on a CPU with VNNI. It exits with 1 if an export misses its tolerance.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import workloads

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends import cpu

LIMIT = 0.01
EMULATOR = ["qemu-x86_64-static", "-cpu", "Haswell"]


def minilm(folder: Path) -> dict:
    keywords = workloads.minilm()
    return {name: keywords[name] for name in ("model", "data", "holdout")}


def resnet18(folder: Path) -> dict:
    import torch
    from transformers import AutoModelForImageClassification

    crops, path = workloads.photographs(), folder / "resnet.onnx"
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    example = (torch.from_numpy(crops[0]["pixel_values"]),)
    torch.onnx.export(model, example, path, input_names=["pixel_values"], output_names=["logits"], dynamo=False)
    return {"model": str(path), "data": crops[:16], "holdout": crops[16:]}


def worst_losses(folder: Path) -> dict[str, float]:
    """Of the export under load(), and of its file in a session of ONNX Runtime's own defaults."""
    plain = onnxruntime.InferenceSession(folder / "deploy/engine.onnx")
    losses: dict[str, list[float]] = {"load()": [], "a plain session": []}
    with load(folder / "deploy") as engine:
        for path in sorted(folder.glob("*.npz")):
            inputs = dict(np.load(path))
            reference = inputs.pop("reference").ravel().astype(float)
            outputs = next(iter(engine(inputs).values())), plain.run(None, inputs)[0]
            for way, output in zip(losses, outputs, strict=True):
                cosine = output.ravel() @ reference / np.linalg.norm(output.astype(float)) / np.linalg.norm(reference)
                losses[way].append(float(1 - cosine))
    return {way: max(found) for way, found in losses.items()}


def holds(name: str, samples: int, folder: Path) -> bool:
    keywords = {"minilm": minilm, "resnet18": resnet18}[name](folder)
    result = tune(**keywords, tolerance=Tolerance("cos", LIMIT), routes="auto", backend="onnxruntime")
    result.export(folder / "deploy")
    print(f"{name}: {result.route}; {result.speedup:.2f}x, checked at {result.loss:.3g}", flush=True)
    source = onnxruntime.InferenceSession(keywords["model"])
    for index, inputs in enumerate(keywords["holdout"][:samples]):
        np.savez(folder / f"{index}.npz", reference=source.run(None, inputs)[0], **inputs)
    command = [*EMULATOR, sys.executable, __file__, f"--serve={folder}"]
    emulated = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    for place, losses in ((cpu.model(), worst_losses(folder)), ("Haswell", emulated)):
        print(f"  {place}: " + ", ".join(f"{loss:.3g} by {way}" for way, loss in losses.items()), flush=True)
    return emulated["load()"] < LIMIT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["minilm", "resnet18"], help="minilm or resnet18; by default both")
    parser.add_argument("--samples", type=int, default=4, help="how many of the holdout are served")
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        print(json.dumps(worst_losses(arguments.serve)))
        return 0
    passed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            passed.append(holds(name, arguments.samples, Path(folder)))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
