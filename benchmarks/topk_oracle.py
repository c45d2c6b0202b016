"""`assert_topk` against a checker that sorts, and against one read of the scores.

The three are timed in turns on the same tensors, from the call to the verdict on the host. A ratio is the median over
the rounds. The scores are standard normal fp32.
"""

from __future__ import annotations

import argparse
import statistics
import time

import torch

from pytest_gpt import assert_topk

SHAPES = {
    "cpu": [(64, 65_536, 64), (64, 65_536, 2048), (64, 262_144, 2048), (1024, 8192, 512)],
    "cuda": [(1024, 262_144, 2048), (256, 65_536, 2048), (64, 65_536, 512), (1, 65_536, 2048)],
}


def sorting_checker(scores: torch.Tensor, indices: torch.Tensor) -> None:
    """It checks less than `assert_topk` does: a tied index may come twice."""
    expected = torch.topk(scores, indices.shape[1]).values
    if not torch.equal(scores.gather(1, indices).sort(descending=True).values, expected):
        raise AssertionError("wrong answer")


def one_read(scores: torch.Tensor, indices: torch.Tensor) -> None:
    scores.sum().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # assert_topk uses one.
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU, one thread")
    print("rows x width       k   ours ms   sort ms   read ms  sort/ours  ours/read")
    for rows, width, k in SHAPES[arguments.device]:
        scores = torch.randn(rows, width, device=arguments.device)
        indices = torch.topk(scores, k, sorted=False).indices
        times = {check: [] for check in (assert_topk, sorting_checker, one_read)}
        for turn in range(-3, arguments.rounds):
            for check in list(times)[:: 1 if turn % 2 else -1]:
                began = time.perf_counter()
                check(scores, indices)
                if turn >= 0:
                    times[check].append((time.perf_counter() - began) * 1e3)
        ours, sort, read = times.values()
        figures = [statistics.median(ms) for ms in (ours, sort, read)]
        ratios = [statistics.median(a / b for a, b in zip(*pair, strict=True)) for pair in ((sort, ours), (ours, read))]
        print(f"{rows:4} x {width:<7} {k:5}", *(f"{ms:9.3f}" for ms in figures), *(f"{r:10.2f}" for r in ratios))


if __name__ == "__main__":
    main()
