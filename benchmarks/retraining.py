"""The builds of a first automatic search of MiniLM, and of the searches after retrainings with 3% of noise."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import workloads

NOISE = 0.03


def retrain(source: Path, target: Path, seed: int) -> None:
    """Each matrix gets Gaussian noise of `NOISE` times its own standard deviation."""
    model, rng = onnx.load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        weight = onnx.numpy_helper.to_array(tensor)
        if weight.ndim == 2 and weight.dtype == np.float32:
            noisy = weight + NOISE * weight.std() * rng.standard_normal(weight.shape, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy, tensor.name))
    onnx.save(model, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=0.003)
    parser.add_argument("--retrainings", type=int, default=4)
    options = parser.parse_args()
    source = Path(workloads.minilm()["model"])
    keywords = (
        f"dict(workloads.minilm(), model='model.onnx', groups=None, routes='auto {workloads.ONE_THREAD}', "
        f"tolerance=workloads.Tolerance('cos', {options.limit}, on=workloads.mean_pooled))"
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder, first = Path(temporary), None
        shutil.copy(source, folder / "model.onnx")
        for seed in range(options.retrainings + 1):
            if seed:
                retrain(source, folder / "model.onnx", seed)
            seconds, guard = workloads.run_guard(folder, keywords, "--trt-update", "--trt-accept")
            builds = len(guard["trials"])
            first = first or builds
            print(
                f"{f'retraining {seed}' if seed else 'first search'}: {builds} builds ({builds / first:.2f}), "
                f"{seconds:.0f} s, {guard['speedup']:.2f}x at loss {guard['loss']:.3g}: {guard['route']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
