"""How long the default suite of `check_topk` takes, and the shares of the kernel and of the oracle.

The kernel is NumPy's `argpartition`, or with --device `torch.topk`. With --lengths it is `argpartition` on ragged
rows, which adds cases. The first line of a process also pays for loading what the later ones reuse.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from pytest_gpt import check_topk
from pytest_gpt.topk.harness import launch


def partition(scores: np.ndarray, k: int) -> np.ndarray:
    return np.argpartition(scores, -k, axis=1)[:, -k:]


def partition_rows(scores: np.ndarray, k: int, lengths: np.ndarray) -> np.ndarray:
    indices = np.full((len(scores), k), -1)
    for row, length in enumerate(lengths.tolist()):
        if count := min(k, length):
            indices[row, :count] = np.argpartition(scores[row, :length], -count)[-count:]
    return indices


def by_torch(scores: Any, k: int) -> Any:
    return scores.topk(k, sorted=False)


def timed(function: Callable[..., Any], name: str, seconds: Counter[str]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds[name] += time.perf_counter() - began
        return result

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--device", choices=["cpu", "cuda"])
    either.add_argument("--lengths", action="store_true")
    options = parser.parse_args()
    kernel = partition_rows if options.lengths else partition
    if options.device:
        import torch

        kernel = by_torch
        torch.zeros(1, device=options.device)
    seconds: Counter[str] = Counter()
    launch.judge = timed(launch.judge, "oracle", seconds)  # It returns once the verdict is on the host.

    print("    k  cases  seconds  in the kernel's calls  in the oracle")
    for k in (8, 64, 512, 2048):
        seconds.clear()
        began = time.perf_counter()
        cases = check_topk(timed(kernel, "kernel", seconds), k=k, device=options.device, save_to=False).cases
        total = time.perf_counter() - began
        print(
            f"{k:5}  {len(cases):5}  {total:7.1f}  {seconds['kernel'] / total:21.0%}  {seconds['oracle'] / total:13.0%}"
        )


if __name__ == "__main__":
    main()
