"""What an idle ONNX Runtime session's spinning threads cost the engine that it takes turns with."""

from __future__ import annotations

import statistics
import time

import numpy as np
import onnxruntime as ort
from models import chain

from pytest_gpt.backends.ort.settings import session_options


def slowdown(options: ort.SessionOptions) -> float:
    """The median call in turns with a second session, over the median call alone."""
    content, sample = chain(20, 512).SerializeToString(), {"x": np.ones((128, 512), np.float32)}

    def median(sessions: list[ort.InferenceSession]) -> float:
        times = []
        for session in sessions * 60:
            start = time.perf_counter()
            session.run(None, sample)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    first = ort.InferenceSession(content, options)
    alone = median([first])
    return median([first, ort.InferenceSession(content, options)]) / alone


if __name__ == "__main__":
    print(f"ONNX Runtime's defaults: {slowdown(ort.SessionOptions()):.2f}x the time alone")
    print(f"as a guard loads it:     {slowdown(session_options({})):.2f}x the time alone")
