"""The throughput gate's errors at a margin of 5%, under `pytest --trt-replay`.

One engine does the same work as the pinned one, and one serves 15% fewer calls. With `--lanes`, the cores are split
among that many runs, each with its own load.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx
from load import CONDITIONS, added_load
from models import chain

LAYERS = {"baseline": 34, "same": 34, "slower": 40}

TESTS = """
import os

import numpy as np
import pytest

from pytest_gpt import Latency, Throughput, Tolerance


@pytest.fixture
def trt_model(kind):
    return "baseline.onnx" if os.environ["BASELINE"] else kind + ".onnx"


@pytest.mark.parametrize("kind", ["same", "slower"])
@pytest.mark.parametrize("trial", range({count}))
@pytest.mark.trt_tune(
    data={{"x": np.random.default_rng(0).random((32, 256), dtype=np.float32)}},
    routes="-ort:intra_op_num_threads=1",
    tolerance=Tolerance("cos", 0.01),
    latency=Latency(10),
    throughput=Throughput(clients=4, max_regression=0.05),
    backend="onnxruntime",
)
def test_gate(trial, kind):
    pass
"""


def guards(folder: Path, flag: str, baseline: bool = False) -> list[dict]:
    """Each lane has a temporary folder of its own, and so a lock of its own."""
    environment = {**os.environ, "BASELINE": "1" * baseline, "CI": "", "TMPDIR": str(folder)}
    command = [sys.executable, "-m", "pytest", "test_gate.py", flag, "--trt-json=record.json", "--benchmark-disable"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    found = json.loads((folder / "record.json").read_text())["guards"]
    if done.returncode if baseline else not all("throughput" in guard["races"] for guard in found):
        sys.exit(done.stdout + done.stderr)
    return found


def lane(cores: list[int], conditions: list[str], count: int, end: float) -> dict[str, list[dict]]:
    os.sched_setaffinity(0, cores)
    found: dict[str, list[dict]] = {condition: [] for condition in CONDITIONS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, layers in LAYERS.items():
            # With the very same weights, the engine would be the pinned one to the byte, and would not be raced.
            onnx.save(chain(layers, 256, 1 if kind == "baseline" else 1 + 2**-10), folder / f"{kind}.onnx")
        (folder / "test_gate.py").write_text(TESTS.format(count=count))
        (folder / "pytest.ini").touch()
        guards(folder, "--trt-update", baseline=True)
        for condition in itertools.takewhile(lambda _: time.time() < end, conditions):
            with added_load(condition, gpu=False):
                found[condition] += guards(folder, "--trt-replay")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100, help="for each condition and engine")
    parser.add_argument("--round", type=int, default=5, help="trials before the next condition takes its turn")
    parser.add_argument("--lanes", type=int, default=1)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--seconds", type=float, default=1e9, help="start no round after this long")
    given = parser.parse_args()
    cores, end = sorted(os.sched_getaffinity(0)), time.time() + given.seconds
    width, rounds = len(cores) // given.lanes, -(-given.trials // (given.lanes * given.round))
    with ProcessPoolExecutor(given.lanes) as pool:
        running = [
            pool.submit(lane, cores[at * width :][:width], given.conditions * rounds, given.round, end)
            for at in range(given.lanes)
        ]
        lanes = [one.result() for one in running]
    print(lanes[0][given.conditions[0]][0]["platform"], f"{width} cores a lane")
    print("| condition | false alarms | misses | inconclusive | median drop |\n|---|---|---|---|---|")
    for condition in given.conditions:
        found = [guard for one in lanes for guard in one[condition]]
        same, slower = ([g["races"]["throughput"] for g in found if kind in g["test"]] for kind in ("same", "slower"))
        counts = [
            f"{sum(race['verdict'] == verdict for race in races)} of {len(races)}"
            for races, verdict in ((same, "regression"), (slower, "pass"), (same + slower, "inconclusive"))
        ]
        drop = 1 - 1 / statistics.median(race["ratio"]["value"] for race in slower)
        print(f"| {condition} | {' | '.join(counts)} | {drop:.1%} |")


if __name__ == "__main__":
    main()
