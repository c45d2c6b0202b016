"""The example's top-k kernel beside one read of the scores, and with each kind of hint. It needs a CUDA device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt import assert_topk
from pytest_gpt.topk.devices import capture
from pytest_gpt.topk.speed.stopwatch import Stopwatch

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project"))
from gvr import routes
from gvr.gpu import topk

K, PAIRS = 2048, 30


def race(stopwatch: Stopwatch, scores: torch.Tensor, others: dict[str, Callable[[], Any]]) -> None:
    """The kernel without a hint, against each of the others. All are replays of CUDA graphs."""
    plain, indices = capture(partial(topk, scores, K))
    for name, call in others.items():
        graph, _ = capture(call)
        times = stopwatch.pairs(plain.replay, graph.replay, PAIRS)
        ours, theirs = np.median(times, axis=0)
        ratio = np.median(times[:, 1] / times[:, 0])
        print(f"{len(scores):4} x {scores.shape[1]:<7} {name:12} {theirs:.4f} ms, {ratio:5.2f}x its {ours:.4f} ms")
    assert_topk(scores, indices, ties="lowest")


def main() -> None:
    if not torch.cuda.is_available() or routes.switched_off():
        sys.exit("The kernel would not run. Use a machine with a CUDA device, and unset GVR_DISABLE.")
    print(f"{torch.cuda.get_device_name()}, k={K}, normal scores, against the kernel without a hint")
    torch.manual_seed(0)
    stopwatch = Stopwatch("cuda")
    scores = torch.randn(1024, routes.MAX_WIDTH, device="cuda")
    race(stopwatch, scores, {"one read": scores.sum, "torch.topk": partial(torch.topk, scores, K, sorted=False)})
    for width in (16_384, 65_536, routes.MAX_WIDTH):
        scores = torch.randn(16, width, device="cuda")
        best = torch.topk(scores, 2 * K).indices.int()
        hints = {"exact": best[:, :K], "stale": best[:, 1::2], "random": torch.randint_like(best[:, :K], width)}
        calls = {f"{name} hint": partial(topk, scores, K, hint=hint.contiguous()) for name, hint in hints.items()}
        race(stopwatch, scores, calls)


if __name__ == "__main__":
    main()
