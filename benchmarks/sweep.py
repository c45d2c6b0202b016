"""A whole `pytest --trt-update` against trtexec's protocol over the same builds, then a race of the two winners.

That protocol starts a process for each route, which builds, checks every sample, warms up for 200 ms, and times the
last sample for 3 s and at least 10 calls. The least mean wins, and a process that fails is a crashed route.
Both sides start from one ONNX file. The protocol is handed its references; ours computes them.
"""

from __future__ import annotations

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import workloads
from duel import pinned_engine, runtime, time_ratio

from pytest_gpt.backends import registry
from pytest_gpt.core.engine import Engine
from pytest_gpt.limits.accuracy import judging

if TYPE_CHECKING:  # A route's process should import no more than it needs.
    from pytest_gpt.guard.case import Case


def one_route(folder: Path) -> None:
    backend, job, rules, samples = pickle.loads((folder / "job.pickle").read_bytes())
    started = runtime(backend)
    started.device()
    engine = started.build(job)
    with ExitStack() as stack:
        runner = started.load(engine, [], stack)
        passed = [all(f.passed for f in judging.judge(rules, runner(x), y, x)) for x, y in samples]
        timer, times, start = runner.timer(samples[-1][0]), [], time.monotonic()
        while time.monotonic() - start < 3.2 or len(times) < 10:
            times.append(timer().ms)
    (folder / "result.pickle").write_bytes(pickle.dumps((all(passed), statistics.fmean(times), engine)))


def prepared(folder: Path, keywords: dict, stack: ExitStack) -> tuple[Case, list]:
    """The case, and each sample's inputs with its references."""
    from pytest_gpt.data.paths import Paths
    from pytest_gpt.guard import modes, references
    from pytest_gpt.guard.case import prepare
    from pytest_gpt.guard.declaration import Declaration
    from pytest_gpt.guard.runtimes import Runtimes
    from pytest_gpt.guard.settings import Settings
    from pytest_gpt.store.arrays import Archive

    with closing(Runtimes(Settings(modes.TUNE, folder))) as runtimes:
        worker = runtimes.choose(keywords["backend"])
        case = prepare(Declaration.of(keywords), Paths(folder, folder, folder), worker, {}, None, 99, runtimes, stack)
        data = case.workload.data
        with Archive(references.take(case.workload)) as expected:
            return case, [(data.inputs(sample), expected[sample.key]) for sample in data.items]


def as_trtexec(case: Case, samples: list) -> tuple[float, str, Engine]:
    """The seconds, and the winning route with its engine."""
    workload = case.workload
    seconds, passing = 0.0, []
    for route in case.space.full():
        own = Path(tempfile.mkdtemp(dir=workload.paths.scratch))
        job = case.matched.platform.backend, workload.job(route, own), workload.rules, samples
        (own / "job.pickle").write_bytes(pickle.dumps(job))
        start = time.perf_counter()
        done = subprocess.run([sys.executable, __file__, "--one-route", own], capture_output=True, check=False)
        seconds += time.perf_counter() - start
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            print(f"crashed     {route}: {cause[:400]}", flush=True)
            continue
        passed, ms, engine = pickle.loads((own / "result.pickle").read_bytes())
        if passed:
            passing.append((ms, str(route), engine))
        else:
            print(f"inaccurate  {route}", flush=True)
    return seconds, *min(passing, key=lambda entry: entry[0])[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=("blocks", "minilm", "resnet18", "encoder"), default="blocks")
    parser.add_argument("--backend", choices=registry.AUTO, default="onnxruntime")
    parser.add_argument("--one-route", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one_route:
        one_route(given.one_route)
        return
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs, ExitStack() as stack:
        case, checked = prepared(Path(theirs), getattr(workloads, given.workload)(given.backend), stack)
        model = str(case.workload.graph("", case.workload.parts[""].reference).path)
        source = f"dict(workloads.{given.workload}({given.backend!r}), model={model!r})"
        our_seconds, guard = workloads.run_guard(Path(ours), source, "--trt-update")
        print(guard["platform"], dict(Counter(trial["status"] for trial in guard["trials"])), sep="\n")
        print(f"ours     {our_seconds:6.1f} s  {guard['route']}", flush=True)
        their_seconds, route, engine = as_trtexec(case, checked)
        print(f"trtexec  {their_seconds:6.1f} s  {route}", flush=True)
        samples = [replay[0].inputs() for replay in case.workload.traffic().by_size.values()]
        ratio = time_ratio(given.backend, pinned_engine(Path(ours)), engine, samples)
    print(f"{their_seconds / our_seconds:.2f}x as fast; our winner takes {ratio:.3f} times as long as theirs")


if __name__ == "__main__":
    main()
