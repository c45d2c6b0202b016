"""Time and memory of `tune()` on a table of numbers, as the rows grow. It needs pandas."""

from __future__ import annotations

import argparse
import resource
import time

import numpy as np
import onnx
import pandas

from pytest_gpt import Rows, Tolerance, tune
from pytest_gpt.backends import cpu

MODEL = """<ir_version: 9, opset_import: ["" : 17]>
    tiny (float[rows, 4] x) => (float[rows, 4] y) { y = Tanh(x) }"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("batch", type=int, nargs="*", default=[1, 8])
    given = parser.parse_args()
    table = pandas.DataFrame(np.random.default_rng(0).normal(size=(given.rows, 4)), columns=list("abcd"))
    data = Rows(table, lambda rows: {"x": np.array([rows[name] for name in "abcd"]).T}, given.batch)
    start = time.perf_counter()
    tune(model=onnx.parser.parse_model(MODEL), data=data, holdout=0.3, tolerance=Tolerance("cos", 0.01, share=0.99))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{cpu.model()}: {given.rows:,} rows in {given.batch}: {time.perf_counter() - start:.0f} s, {peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
