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
from duel import pinned_engine, time_ratio

from pytest_gpt import backends
from pytest_gpt.core import accuracy

if TYPE_CHECKING:  # A route's process should import no more than it needs.
    from pytest_gpt.guard.case import Case


def one_route(folder: Path) -> None:
    backend, job, rules, samples = pickle.loads((folder / "job.pickle").read_bytes())
    backends.get(backend).device()
    engine = backends.get(backend).build(job)
    runner = backends.get(backend).load(engine.files)
    passed = [all(f.passed for f in accuracy.judge(rules, runner.run(x), y, x)) for x, y in samples]
    timer, times, start = runner.timer(samples[-1][0]), [], time.monotonic()
    while time.monotonic() - start < 3.2 or len(times) < 10:
        times.append(timer().ms)
    (folder / "result.pickle").write_bytes(pickle.dumps((all(passed), statistics.fmean(times), engine.files)))
    runner.close()


def prepared(folder: Path, keywords: dict, stack: ExitStack) -> Case:
    from pytest_gpt.guard.case import prepare
    from pytest_gpt.guard.settings import Declaration
    from pytest_gpt.inputs.model import Places

    backend, places = backends.get(keywords["backend"]), Places(folder, folder, folder)
    return prepare(Declaration(**keywords), places, backend.device().platform, backend.knobs(), 99, stack)


def as_trtexec(case: Case) -> tuple[float, str, list[Path]]:
    """The seconds, and the winning route with its engine."""
    from pytest_gpt.core.routes import text_of
    from pytest_gpt.guard import references
    from pytest_gpt.guard.worker.client import Worker
    from pytest_gpt.store.arrays import Archive

    with closing(Worker("onnxruntime", 600)) as worker, Archive(references.take(case, worker)) as expected:
        samples = [(case.data.inputs(sample), expected[sample.key]) for sample in case.data.items]
    seconds, passing = 0.0, []
    for route in case.space.full():
        own = Path(tempfile.mkdtemp(dir=case.places.scratch))
        job = case.matched.platform.backend, case.job(route, own), case.rules, samples
        (own / "job.pickle").write_bytes(pickle.dumps(job))
        start = time.perf_counter()
        done = subprocess.run([sys.executable, __file__, "--one-route", own], capture_output=True, check=False)
        seconds += time.perf_counter() - start
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            print(f"crashed     {text_of(route)}: {cause[:400]}", flush=True)
            continue
        passed, ms, engine = pickle.loads((own / "result.pickle").read_bytes())
        if passed:
            passing.append((ms, text_of(route), engine))
        else:
            print(f"inaccurate  {text_of(route)}", flush=True)
    return seconds, *min(passing)[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=("blocks", "minilm", "resnet18", "encoder"), default="blocks")
    parser.add_argument("--backend", choices=backends.NAMES, default="onnxruntime")
    parser.add_argument("--one-route", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one_route:
        one_route(given.one_route)
        return
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs, ExitStack() as stack:
        case = prepared(Path(theirs), getattr(workloads, given.workload)(given.backend), stack)
        model = str(case.graph(case.matched.reference).path)
        source = f"dict(workloads.{given.workload}({given.backend!r}), model={model!r})"
        our_seconds, guard = workloads.run_guard(Path(ours), source, "--trt-update")
        print(guard["platform"], dict(Counter(trial["status"] for trial in guard["trials"])), sep="\n")
        print(f"ours     {our_seconds:6.1f} s  {guard['route']}", flush=True)
        their_seconds, route, engine = as_trtexec(case)
        print(f"trtexec  {their_seconds:6.1f} s  {route}", flush=True)
        samples = list(map(case.data.inputs, case.timed.values()))
        ratio = time_ratio(given.backend, pinned_engine(Path(ours)), engine, samples)
    print(f"{their_seconds / our_seconds:.2f}x as fast; our winner takes {ratio:.3f} times as long as theirs")


if __name__ == "__main__":
    main()
