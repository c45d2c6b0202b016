"""The example's top-k kernel against unsorted `torch.topk`, on a cold cache. It needs a CUDA device."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pytest_gpt import compare_kernels

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project"))
from gvr import fallback, routes
from gvr.gpu import topk

GRID = {
    "k": [512, 1024, 2048],
    "widths": [4096, 16_384, 65_536, 262_144],
    "batches": [1, 4, 16, 64, 256, 1024],
    "families": ["normal", "tails", "few_values"],
    "lengths": ["uniform", "ragged", "bimodal"],
}
HARD = {
    "k": 2048,
    "widths": [16_384, 262_144],
    "batches": [1, 16, 256],
    "families": [
        *("uniform", "plateau", "constant", "coarse", "ulp", "scales"),
        *("limits", "placement", "zeros", "subnormals", "infinities", "nans"),
    ],
    "lengths": "uniform",
}


def unsorted(scores: torch.Tensor, k: int) -> Any:
    return torch.topk(scores, k, sorted=False)


def by_fallback(scores: torch.Tensor, k: int, lengths: torch.Tensor | None = None) -> torch.Tensor:
    return fallback.topk(scores, k, lengths)


def write_smooth(folder: str) -> Path:
    """Each score is the sum of 32 neighbours in a row of noise, so a sample of neighbours learns less."""
    sums = np.random.default_rng(0).standard_normal((64, routes.MAX_WIDTH + 32)).cumsum(1)
    path = Path(folder, "smooth.npy")
    np.save(path, (sums[:, 32:] - sums[:, :-32]).astype(np.float32))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="time plain calls, not replays of CUDA graphs")
    parser.add_argument("--hard", action="store_true", help="a smaller grid, of all the other families of scores")
    parser.add_argument("--table", action="store_true", help="race the fallback route, and list the buckets it wins")
    options = parser.parse_args()
    if not torch.cuda.is_available() or routes.switched_off():
        sys.exit("The kernel would not run. Use a machine with a CUDA device, and unset GVR_DISABLE.")
    if options.table:
        routes.FALLBACK = frozenset()

    with tempfile.TemporaryDirectory() as folder:
        grid = HARD | {"captured": write_smooth(folder)} if options.hard else GRID
        baseline = by_fallback if options.table else unsorted
        result = compare_kernels(topk, baseline, device="cuda", cuda_graph=not options.eager, **grid)
    print(result)
    if options.table:
        lost = {routes.bucket(cell.batch, cell.width) for cell in result.cells if cell.ratio < 1 / 1.1}
        print(f"\nFALLBACK = frozenset({sorted(lost)})")
    elif result.geomean < 1.4 or result.floor < 0.9:
        sys.exit("That misses the target: a geometric mean of 1.4, and no cell below 0.9.")


if __name__ == "__main__":
    main()
