"""MiniLM tuned by the marker, by tune() and by the command, on each CPU backend. Each export is then checked again.

The command takes no function, so all three judge the raw hidden states. The check runs in a script that cannot import
pytest, onnx or torch: its worst loss must be the one that the guard reported.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import workloads

from pytest_gpt import Tolerance, tune

ROUTES = {"onnxruntime": f"auto {workloads.ONE_THREAD}", "openvino": "auto -openvino:INFERENCE_NUM_THREADS=1"}
LIMIT = 0.01

SERVICE = """
import glob, sys
sys.modules.update(dict.fromkeys(["pytest", "onnx", "torch"]))
import numpy as np, pytest_gpt
losses = []
with pytest_gpt.load(sys.argv[1]) as engine:
    for path in glob.glob("*/*.npz"):
        sample = dict(np.load(path))
        theirs = sample.pop("last_hidden_state").ravel().astype(float)
        ours = engine(**sample)["last_hidden_state"].ravel().astype(float)
        losses.append(1 - ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs))
print(max(losses))
"""


def by_marker(keywords: dict, folder: str) -> None:
    source = f"dict({keywords!r}, tolerance=workloads.Tolerance('cos', {LIMIT}))"
    workloads.run_guard(Path.cwd(), source, "--trt-update")
    (pin,) = Path("trt_pins").glob(f"*.{keywords['backend']}-*.json")
    subprocess.run([sys.executable, "-m", "pytest_gpt", "export", pin, folder], check=True, capture_output=True)


def by_library(keywords: dict, folder: str) -> None:
    tune(**keywords, tolerance=Tolerance("cos", LIMIT)).export(folder)


def by_command(keywords: dict, folder: str) -> None:
    flags = [f"--{name}={value}" for name, value in keywords.items() if name != "model"]
    command = ["tune", keywords["model"], *flags, f"--tolerance=cos:{LIMIT}", f"--output={folder}"]
    subprocess.run([sys.executable, "-m", "pytest_gpt", *command], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=ROUTES, action="append")
    backends = parser.parse_args().backend or ROUTES
    minilm = workloads.minilm()
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        session = onnxruntime.InferenceSession(minilm["model"])
        for part in ("data", "holdout"):
            os.mkdir(part)
            for index, sample in enumerate(minilm[part]):
                np.savez(f"{part}/{index}.npz", **sample, last_hidden_state=session.run(None, sample)[0])
        del session
        print("| backend | way in | seconds | routes | speed-up | loss | loss in the service | route |")
        for backend in backends:
            keywords = {"model": minilm["model"], "data": "data", "holdout": "holdout", "routes": ROUTES[backend]}
            for way in (by_marker, by_library, by_command):
                folder, start = f"{backend}-{way.__name__}", time.perf_counter()
                way({**keywords, "backend": backend}, folder)
                seconds, pin = time.perf_counter() - start, json.loads(Path(folder, "pin.json").read_text())
                served = float(subprocess.check_output([sys.executable, "-c", SERVICE, folder]))
                figures = f"{seconds:.0f} | {len(pin['trials'])} | {pin['speedup']:.2f}x | {pin['loss']:.4g}"
                print(f"| {backend} | {way.__name__} | {figures} | {served:.4g} | {pin['route']} |", flush=True)


if __name__ == "__main__":
    main()
