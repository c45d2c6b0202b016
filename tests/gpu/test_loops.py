"""A loop with two parts and a growing cache, on TensorRT."""

import pytest

pytest.importorskip("torch")

PRELUDE = """
import torch
from pytest_gpt import Part, Throughput, load

torch.manual_seed(0)
WIDTH = 256
encoder = torch.nn.Sequential(torch.nn.Embedding(99, WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())

class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.out = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, memory, cache=None):
        keys = self.key(x) if cache is None else torch.cat([cache[0], self.key(x)], 1)
        seen = torch.cat([memory, keys], 1)
        return {"next": self.out((x @ seen.mT).softmax(-1) @ seen).tanh() + x / 2, "cache": (keys,)}

def translate(engines, sample):
    memory = engines["encoder"](input=sample["ids"])["output"]
    x, cache, steps = memory[:, -1:], None, []
    for _ in range(12):
        out = engines["decoder"](x=x, memory=memory, cache=cache)
        x, cache = out["next"], out["cache"]
        steps.append(x)
    return {"states": np.array(steps)}

data = [{"ids": np.random.default_rng(n).integers(99, size=(1, n))} for n in range(3, 9)]
"""
BODY = """
import tempfile
with load(trt_result.export(tempfile.mkdtemp())) as engines:
    np.testing.assert_array_equal(translate(engines, data[0])["states"], translate(trt_engine, data[0])["states"])
"""


def test_a_loop_with_parts_is_tuned_pinned_checked_and_replayed(project):
    project.declare(
        BODY,
        PRELUDE,
        model=None,
        parts='{"encoder": encoder, "decoder": Part(Decoder(), routes="-precision=[fp32|int8]")}',
        run="translate",
        data="data",
        routes='"-precision=fp16"',
        backend='"tensorrt"',
        latency='[Latency(1.0, budget_ms=500), Latency(1.0, budget_ms=50, part="decoder")]',
        throughput="Throughput(2, min_per_second=1, max_regression=3)",
        max_load_ms="60_000",
    )
    guard = project.run("--trt-update", "-v", subprocess=True).passes("1 pin written").guard
    assert {trial["status"] for trial in guard["trials"]} <= {"ok", "inaccurate"}
    assert len(guard["trials"]) == 2
    assert (guard["clock"], project.pin["engine_parts"]) == ("gpu", ["decoder", "encoder"])
    assert project.run(subprocess=True).passes().guard["from_pin"]
    project.run("--trt-replay", subprocess=True).passes()
