"""Plain `pytest` against a bare script that loads the pinned engine and runs the samples; whole processes, in turns.

It is measured on MiniLM at several amounts of data, with the peak memory of pytest's process.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
from duel import pinned_engine

BARE = """
import glob, sys
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
for path in glob.glob("data/*.npz"):
    session.run(None, dict(numpy.load(path)))
"""
CONFTEST = """
def pytest_unconfigure():
    from pathlib import Path
    from pytest_gpt.backends.cpu import peak_memory
    Path("peak").write_text(str(peak_memory()))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[48, 160, 480])
    parser.add_argument("--tokens", type=int, default=128)
    given = parser.parse_args()
    keywords = (
        f"dict(model={workloads.minilm()['model']!r}, data='data', backend='onnxruntime', "
        f"routes='{workloads.ONE_THREAD} -precision=int8 -int8:reduce_range=on', "
        "tolerance=workloads.Tolerance('cos', 0.2, on=workloads.mean_pooled))"
    )
    for count in given.samples:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "data").mkdir()
            (folder / "conftest.py").write_text(CONFTEST)
            for index in range(count):
                ids = np.random.default_rng(index).integers(1000, 30000, (1, given.tokens))
                np.savez(folder / f"data/{index}", input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
            workloads.run_guard(folder, keywords, "--trt-update")
            pairs = []
            for _ in range(5):
                start = time.perf_counter()
                subprocess.run([sys.executable, "-c", BARE, pinned_engine(folder).paths[0]], cwd=folder, check=True)
                bare = time.perf_counter() - start
                pairs.append((workloads.run_guard(folder, keywords)[0], bare))
            ours, bare = map(statistics.median, zip(*pairs, strict=True))
            ratio, peak = statistics.median(a / b for a, b in pairs), int((folder / "peak").read_text()) / 1e6
            print(
                f"{count} samples: pytest {ours:.2f} s, bare {bare:.2f} s, ratio {ratio:.2f}; peak {peak:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
