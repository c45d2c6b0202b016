"""A pin made under one ONNX Runtime and checked under this one, then renewed by the command that the failure gives.

It installs the older runtime and this project into a virtual environment of its own.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads

KEYWORDS = "dict(workloads.blocks(), groups=None, routes=workloads.ONE_THREAD + ' -precision=int8')"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="1.23.2", help="the older version")
    old = parser.parse_args().old
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        python = folder / "old/bin/python"
        subprocess.run([sys.executable, "-m", "venv", folder / "old"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", f"onnxruntime=={old}", workloads.HERE.parent], check=True)
        print("pinned with", workloads.run_guard(folder, KEYWORDS, "--trt-update", python=python)[1]["platform"])
        stale = workloads.run_guard(folder, KEYWORDS, may_fail=True)[1]
        print(stale["message"], *stale["next_steps"], sep="\n")
        flags = [word for word in stale["next_steps"][0].split() if word.startswith("--")]
        seconds, renewed = workloads.run_guard(folder, KEYWORDS, *flags)
        print(f"{renewed['verdict']} in {seconds:.0f} s", renewed["race"], *renewed["notes"], sep="\n")


if __name__ == "__main__":
    main()
