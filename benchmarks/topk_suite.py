"""How long the default suite of `check_topk` takes on a NumPy `argpartition` kernel, and the kernel's share of that."""

from __future__ import annotations

import time

import numpy as np

from pytest_gpt import check_topk


def main() -> None:
    spent: list[float] = []

    def kernel(scores: np.ndarray, k: int) -> np.ndarray:
        began = time.perf_counter()
        indices = np.argpartition(scores, -k, axis=1)[:, -k:]
        spent.append(time.perf_counter() - began)
        return indices

    print("    k  cases  calls  seconds  in the kernel")
    for k in (8, 64, 512, 2048):
        spent.clear()
        began = time.perf_counter()
        cases = check_topk(kernel, k=k).cases
        seconds = time.perf_counter() - began
        print(f"{k:5}  {len(cases):5}  {len(spent):5}  {seconds:7.1f}  {sum(spent) / seconds:13.0%}")


if __name__ == "__main__":
    main()
