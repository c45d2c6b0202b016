"""A pin made under one ONNX Runtime and replayed under this one, with and without --trt-pinned-python.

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
        for flags in ([], ["--trt-pinned-python=auto"]):
            guard = workloads.run_guard(folder, KEYWORDS, "--trt-replay", *flags, may_fail=True)[1]
            print(f"\n{guard['platform']['runtime']}, {'with' if flags else 'without'} the flag: {guard['verdict']}")
            print(guard["race"], guard["message"], *guard["notes"], sep="\n")


if __name__ == "__main__":
    main()
