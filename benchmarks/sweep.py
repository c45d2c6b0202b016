"""A whole `pytest --trt-update` against trtexec's protocol over the same builds, then a race of the two winners.

That protocol starts a process for each route, which builds, checks every sample, warms up for 200 ms, and times the
last sample for 3 s and at least 10 calls. The least mean wins. It is handed its references; ours computes them.
"""

from __future__ import annotations

import argparse
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import workloads
from duel import pinned_engine, time_ratio

from pytest_gpt import backends
from pytest_gpt.core import accuracy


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


def as_trtexec(folder: Path, keywords: dict) -> tuple[float, str, list[Path], list[dict]]:
    """The seconds, the winning route and its engine, and the samples that our guard times."""
    from pytest_gpt.core.routes import text_of
    from pytest_gpt.guard import case as cases
    from pytest_gpt.guard import references
    from pytest_gpt.guard.settings import Declaration
    from pytest_gpt.guard.worker.client import Worker
    from pytest_gpt.inputs.model import Places
    from pytest_gpt.store.arrays import Archive

    backend = backends.get(keywords["backend"])
    with ExitStack() as stack:
        places = Places(folder, folder, folder)
        case = cases.prepare(Declaration(**keywords), places, backend.device().platform, backend.knobs(), 99, stack)
        expected = Archive(references.take(case, stack.enter_context(closing(Worker("onnxruntime", 600)))))
        samples = [(case.data.inputs(sample), expected[sample.key]) for sample in case.data.items]
        seconds, passing = 0.0, []
        for route in case.space.full():
            own = Path(tempfile.mkdtemp(dir=folder))
            job = keywords["backend"], case.job(route, own), case.rules, samples
            (own / "job.pickle").write_bytes(pickle.dumps(job))
            start = time.perf_counter()
            done = subprocess.run([sys.executable, __file__, "--one-route", own], capture_output=True, check=False)
            if done.returncode:
                sys.exit(f"{text_of(route)} failed:\n{done.stderr.decode(errors='replace')[-3000:]}")
            seconds += time.perf_counter() - start
            passed, ms, engine = pickle.loads((own / "result.pickle").read_bytes())
            passing += [(ms, text_of(route), engine)] * passed
        return seconds, *min(passing)[1:], [case.data.inputs(sample) for sample in case.timed.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", choices=("blocks", "minilm"), default="blocks")
    parser.add_argument("--backend", choices=backends.NAMES, default="onnxruntime")
    parser.add_argument("--one-route", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one_route:
        one_route(given.one_route)
        return
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        keywords = getattr(workloads, given.workload)(given.backend)
        source = f"workloads.{given.workload}({given.backend!r})"
        our_seconds, guard = workloads.run_guard(Path(ours), source, "--trt-update")
        print(
            guard["platform"],
            f"\n{len(guard['trials'])} routes\nours     {our_seconds:6.1f} s  {guard['route']}",
            flush=True,
        )
        their_seconds, route, engine, samples = as_trtexec(Path(theirs), keywords)
        print(f"trtexec  {their_seconds:6.1f} s  {route}", flush=True)
        ratio = time_ratio(given.backend, pinned_engine(Path(ours)), engine, samples)
    print(f"{their_seconds / our_seconds:.2f}x as fast; our winner takes {ratio:.3f} times as long as theirs")


if __name__ == "__main__":
    main()
