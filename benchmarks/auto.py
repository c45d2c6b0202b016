"""routes="auto" on a pretrained model, on one thread. For MiniLM, also against the best route of its own groups."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import workloads
from duel import pinned_engine, time_ratio


def tune(folder: str, label: str, keywords: str) -> None:
    seconds, guard = workloads.run_guard(Path(folder), keywords, "--trt-update")
    print(guard["platform"])
    builds = len(guard["trials"])
    print(f"{label}: {guard['speedup']:.2f}x at loss {guard['loss']:.3g}, in {builds} builds and {seconds:.0f} s")
    for trial in guard["trials"]:
        loss = "-" if trial["loss"] is None else f"{trial['loss']:.3g}"
        speedup = f"{trial['speedup']:.2f}x" if trial["speedup"] else "-"
        print(f"    {trial['status']:<10} {loss:<9} {speedup:<6} {trial['route']}")
    print(*(f"  {line}" for line in (guard["route"], *guard["notes"], *guard["warnings"])), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=("minilm", "distilbert", "resnet50"))
    name = parser.parse_args().workload
    keywords = getattr(workloads, name)()  # This downloads the model, before any clock runs.
    with tempfile.TemporaryDirectory() as auto, tempfile.TemporaryDirectory() as grouped:
        tune(auto, "auto", f"dict(workloads.{name}(), groups=None, routes='auto {workloads.ONE_THREAD}')")
        if "groups" in keywords:
            tune(grouped, "groups", f"workloads.{name}()")
            engines = pinned_engine(Path(grouped)), pinned_engine(Path(auto))
            ratio = time_ratio("onnxruntime", *engines, keywords["data"][::8])
            print(f"auto's winner is {ratio:.2f}x as fast as that of the groups")


if __name__ == "__main__":
    main()
