"""Our speed gate and pytest-benchmark's --benchmark-compare-fail, side by side, both at a margin of 5%.

Each runs under pytest, as its users run it, on an engine that does the same work as the baseline's and on one that
does 10% more. Every round starts with a new quiet baseline for pytest-benchmark, which is the best case for it.
A false alarm is any red test of the equal engine, an undecided one included.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import onnx
from load import CONDITIONS, added_load
from models import chain

LAYERS = {"same": 20, "slower": 22}
FIELDS = ("median", "min")

TESTS = """
import os
from contextlib import ExitStack

import numpy as np
import pytest

from pytest_gpt import Latency, Tolerance
from pytest_gpt.backends import registry
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.job import Job
from pytest_gpt.core.arrays import Span

SAMPLE = {{"x": np.random.default_rng(0).random({shape}, dtype=np.float32)}}
pytestmark = [pytest.mark.parametrize("kind", ["same", "slower"]), pytest.mark.parametrize("trial", range({count}))]


@pytest.fixture
def trt_model(kind):
    return "baseline.onnx" if os.environ["BASELINE"] else kind + ".onnx"


@pytest.mark.trt_tune(
    data=SAMPLE, routes={routes!r}, tolerance=Tolerance("cos", 0.01), latency=Latency(0.05), backend={backend!r}
)
def test_ours(trial, kind):
    pass


def test_theirs(trial, kind, trt_model, benchmark, tmp_path, pytestconfig):
    backend = Runtime(registry.find({backend!r}))
    route = dict([{routes!r}.split("=")])
    spans = {{"x": Span(*[list({shape})] * 3)}}
    job = Job(pytestconfig.rootpath / trt_model, route, {{}}, spans, [], tmp_path, tmp_path)
    runner = backend.load(backend.build(job), [], stack := ExitStack())
    call = runner.timer(SAMPLE)
    for _ in range(3):
        call()
    benchmark(call)
    stack.close()
"""


def pytest(folder: Path, test: str, *flags: str, baseline: bool = False) -> str:
    command = [sys.executable, "-m", "pytest", f"test_gate.py::{test}", "-q", "--tb=line", *flags]
    environment = {**os.environ, "BASELINE": "1" * baseline, "CI": ""}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if baseline and done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def ours(folder: Path, tally: Counter[tuple[str, str, str]]) -> list[dict]:
    pytest(folder, "test_ours", "--trt-replay", "--trt-json=record.json", "--junitxml=junit.xml", "--benchmark-disable")
    seconds = {
        case.get("name"): float(case.get("time")) for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
    }
    guards = json.loads((folder / "record.json").read_text())["guards"]
    for guard in guards:
        if guard["race"] is None:
            sys.exit(f"there was no race: {guard['message']}")
        guard["seconds"] = seconds[guard["test"].partition("::")[2]]
        kind = "slower" if "slower" in guard["test"] else "same"
        tally["pytest-gpt", kind, "pass" if guard["outcome"] == "passed" else "red"] += 1
        tally["pytest-gpt", kind, "inconclusive"] += guard["verdict"] == "inconclusive"
    return guards


def theirs(folder: Path, tally: Counter[tuple[str, str, str]], count: int, seconds: float) -> None:
    checks = ["--benchmark-compare-fail", *(f"{field}:5%" for field in FIELDS)]
    output = pytest(folder, "test_theirs", f"--benchmark-max-time={seconds}", "--benchmark-compare", *checks)
    if output.count("(NOW)") < 2 * count:
        sys.exit(output)
    failures = set(re.findall(r"test_theirs\[(.+?)\] .* Field '(\w+)' has failed", output))
    if bool(failures) != ("Performance has regressed" in output):
        sys.exit(output)
    for field in FIELDS:
        for kind in LAYERS:
            failed = sum(kind in name and found == field for name, found in failures)
            tally[f"pytest-benchmark, {field}", kind, "red"] += failed
            tally[f"pytest-benchmark, {field}", kind, "pass"] += count - failed


def prepare(folder: Path, given: argparse.Namespace) -> None:
    gpu = given.backend == "tensorrt"
    shape = given.shape or ((8192, 256) if gpu else (64, 256))
    for name, layers in {"baseline": 20, **LAYERS}.items():
        # With the very same weights, the engine would be the pinned one to the byte, and would not be raced.
        onnx.save(chain(layers, shape[1], 1 if name == "baseline" else 1 + 2**-9), folder / f"{name}.onnx")
    routes = "-precision=fp32" if gpu else f"-ort:intra_op_num_threads={given.threads}"
    source = TESTS.format(shape=tuple(shape), count=given.round, routes=routes, backend=given.backend)
    (folder / "test_gate.py").write_text(source)
    (folder / "pytest.ini").touch()
    pytest(folder, "test_ours", "--trt-update", baseline=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("onnxruntime", "tensorrt"), default="onnxruntime")
    parser.add_argument("--trials", type=int, default=100, help="for each condition and engine")
    parser.add_argument("--round", type=int, default=20, help="trials before the next condition takes its turn")
    parser.add_argument("--shape", type=int, nargs=2, help="rows and width; the default takes up to 1 ms")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="pytest-benchmark's time for one measurement")
    given = parser.parse_args()

    tallies = {condition: Counter() for condition in CONDITIONS}
    guards = {condition: [] for condition in CONDITIONS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder, given)
        for done in range(0, given.trials, given.round):
            print(f"{done} of {given.trials} trials", file=sys.stderr, flush=True)
            pytest(
                folder, "test_theirs", f"--benchmark-max-time={given.seconds}", "--benchmark-autosave", baseline=True
            )
            for condition in CONDITIONS:
                with added_load(condition, given.backend == "tensorrt"):
                    guards[condition] += ours(folder, tallies[condition])
                    theirs(folder, tallies[condition], given.round, given.seconds)
                print(condition, dict(tallies[condition]), file=sys.stderr, flush=True)

    print(guards["quiet"][0]["platform"])
    print("| condition | gate | false alarms | misses | inconclusive |\n|---|---|---|---|---|")
    for condition, tally in tallies.items():
        trials = len(guards[condition]) // 2
        for gate in dict.fromkeys(gate for gate, _, _ in tally):
            open_ = sum(tally[gate, kind, "inconclusive"] for kind in LAYERS)
            figures = (tally[gate, "same", "red"], trials), (tally[gate, "slower", "pass"], trials)
            cells = [f"{count} of {total}" for count, total in (*figures, (open_, 2 * trials))]
            print(f"| {condition} | {gate} | {' | '.join(cells)} |")
    for condition, found in guards.items():
        call, test = (statistics.median(guard[key] for guard in found) for key in ("latency_ms", "seconds"))
        pairs = statistics.median(guard["race"]["pairs"] for guard in found)
        print(f"{condition}: medians of {call:.2f} ms a call, {pairs:g} pairs and {test:.2f} s a whole replay")
        print(f"{condition}: at most {max(guard['race']['loads'] for guard in found)} loads")


if __name__ == "__main__":
    main()
