"""Inductor's knobs under pytest on a GPU: pinned, checked, red on a planted slowdown, and beside TensorRT.

    python benchmarks/inductor_guards.py FOLDER [--cases resnet ...] [--steps pin ...]

The weights are seeded and in fp16, and there is no CUDA graph, so only compiler knobs count. A step finds what earlier
steps left in FOLDER. `compare` times the default route, the pinned engine and TensorRT's in turns, in one process.
"""

import argparse
import json
import random
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path

import workloads
from duel import pinned_engine, runtime

CASES = {"resnet": ("resnet", 32), "small-bert": ("bert", 1, 32), "large-bert": ("bert", 32, 128)}
BACKEND = "inductor-cuda"
ROUTES = "-inductor:freezing=[on] -inductor:max_autotune=[off|on] -inductor:coordinate_descent_tuning=[on]"
UNFUSED = "-inductor:max_fusion_size=1 -inductor:realize_opcount_threshold=5"


def guard(folder, case, verdict, *flags, backend=BACKEND, routes=ROUTES):
    folder.mkdir(parents=True, exist_ok=True)
    model = f"workloads.for_inductor(*{CASES[case]}, half={backend == 'inductor-cuda'})"
    keywords = f"dict({model}, backend={backend!r}, routes={routes!r}, search='full')"
    (folder / "record.json").unlink(missing_ok=True)
    seconds, record = workloads.run_guard(folder, keywords, *flags, may_fail=True)
    print(f"{case}: {backend}, {' '.join(('pytest', *flags))}: {record['verdict']} in {seconds:.0f} s")
    if record["verdict"] != verdict:
        sys.exit(f"{case}: that should have been {verdict}\n{record['message']}")
    return record


def pin(folder, case):
    record = guard(folder / "inductor", case, "ok", "--trt-update", "--trt-keep-engines=kept")
    for trial in record["trials"]:
        print(f"{case}:   {trial['status']} {trial['speedup'] or 0:.2f}x {trial['route'] or 'default'}")
    print(
        f"{case}: pinned {record['route'] or 'the default route'}, {record['speedup']:.2f}x, loss {record['loss']:.1g}"
    )


def check(folder, case):
    guard(folder / "inductor", case, "ok")


def plant(folder, case):
    """As if a change of the routes had lost the gains and most fusions."""
    record = guard(folder / "inductor", case, "slower", "--trt-tune", routes=UNFUSED)
    print(f"{case}: {record['message'].splitlines()[0]}")


def tensorrt(folder, case):
    guard(folder / "tensorrt", case, "ok", "--trt-update", backend="tensorrt", routes="-precision=fp16")


def compare(folder, case):
    (index,) = folder.glob("inductor/kept/*/routes.json")
    inductor, copies = runtime(BACKEND), folder / "default"
    copies.mkdir(exist_ok=True)
    default = inductor.copy_in([index.parent / json.loads(index.read_text())["routes"][""]], copies)
    engines = {"default": (inductor, default), "pinned": (inductor, pinned_engine(folder / "inductor"))}
    if any(folder.glob("tensorrt/trt_pins/*.json")):
        engines["TensorRT"] = runtime("tensorrt"), pinned_engine(folder / "tensorrt")
    sample, times = workloads.for_inductor(*CASES[case])["data"][0], {name: [] for name in engines}
    for _ in range(3):
        with ExitStack() as stack:
            timers = {name: owner.load(engine, [], stack).timer(sample) for name, (owner, engine) in engines.items()}
            for turn in range(220):
                for name in random.sample(list(timers), len(timers)):
                    ms = timers[name]().ms
                    times[name] += [ms] if turn >= 20 else []
    ratio = statistics.median(a / b for a, b in zip(times["default"], times["pinned"], strict=True))
    medians = ", ".join(f"{name} {statistics.median(ms):.3f} ms" for name, ms in times.items())
    print(f"{case}: {medians}; default over pinned {ratio:.2f}x")


def main():
    steps = {step.__name__: step for step in (pin, check, plant, tensorrt, compare)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    given = parser.parse_args()
    for case in given.cases:
        for step in given.steps:
            steps[step](given.folder.absolute() / case, case)


if __name__ == "__main__":
    main()
