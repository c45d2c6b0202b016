"""What the installed plugin adds to pytest's start in a suite with no guard.

Runs an empty test in pairs of forked processes, with and without the plugin, in random order. pytest and the other
plugins are imported before the fork, which takes their noise out; this plugin is imported anew in every run.
Install the package from a wheel first, since pytest rewrites the modules of a wheel and not of an editable install.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pytest


def run_ms(arguments: list[str]) -> float:
    start = time.perf_counter()
    if (child := os.fork()) == 0:
        os._exit(pytest.main(arguments))
    if os.waitpid(child, 0)[1]:
        sys.exit("pytest failed")
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=200)
    parser.add_argument("--no-bytecode", action="store_true", help="as under PYTHONDONTWRITEBYTECODE=1")
    arguments = parser.parse_args()
    sys.dont_write_bytecode = arguments.no_bytecode
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text("def test_empty():\n    pass\n")
        common = [folder, "-p", "no:cacheprovider", "-p", "no:terminal", "-p", "no:benchmark"]
        sides = {"with": common, "without": [*common, "-p", "no:gpt"]}
        pytest.main(sides["without"])
        run_ms(sides["with"])
        times: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(arguments.pairs):
            for side in random.sample(list(sides), 2):
                times[side].append(run_ms(sides[side]))

    from pytest_gpt.core.timing import bounds

    added = [a - b for a, b in zip(times["with"], times["without"], strict=True)]
    low, high = bounds(added)
    base = statistics.median(times["without"])
    print(f"without the plugin {base:.0f} ms; with it, {1 + statistics.median(added) / base:.3f} times that")
    print(f"added {statistics.median(added):.1f} ms (98% interval {low:.1f} to {high:.1f}), {arguments.pairs} pairs")


if __name__ == "__main__":
    main()
