"""Is `served_ms` what a service gets? It is set against a separate process that calls the export through `load()`.

On a CPU with one thread and seeded weights: one call of a small ResNet, and a loop over a small Llama with a cache.
Each round checks the export again, for a new `served_ms`, and then starts the service.
"""

from __future__ import annotations

import inspect
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pytest_gpt import Tolerance, load, tune

ROUNDS, NEW_TOKENS = 3, 16


def one_call(engine, sample: dict) -> dict:
    return engine(sample)


def decode(engine, sample: dict) -> dict:
    """The tokens are given, so that a seeded model's near ties do not matter."""
    ids, cache, steps = sample["ids"][:, :-NEW_TOKENS], None, []
    for step in range(NEW_TOKENS):
        out = engine(input_ids=ids, logits_to_keep=1, **{sample["cache"]: cache})
        ids, cache = sample["ids"][:, [step - NEW_TOKENS]], out[sample["cache"]]
        steps.append(out["logits"][0, 0])
    return {"logits": np.array(steps)}


def service(folder: Path) -> None:
    name, sample = pickle.loads((folder / "sample.pickle").read_bytes())
    times = []
    with load(folder / "export") as engine:
        for _ in range(25):
            start = time.perf_counter()
            globals()[name](engine, sample)
            times.append(time.perf_counter() - start)
    print(1e3 * statistics.median(times[3:]))


def guards() -> dict[str, dict]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, ResNetConfig, ResNetModel

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    resnet = ResNetModel(ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], layer_type="basic")).eval()
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "vocab_size": 2048}
    llama = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes)).eval()
    cache = "cache" if "cache" in inspect.signature(llama.forward).parameters else "past_key_values"
    images = [{"pixel_values": rng.standard_normal((1, 3, 128, 128), "f")} for _ in range(4)]
    texts = [{"ids": rng.integers(3, 2048, (1, 64 + NEW_TOKENS + more)), "cache": cache} for more in range(3)]
    return {"a call": {"model": resnet, "data": images}, "a loop": {"model": llama, "data": texts, "run": decode}}


def main() -> None:
    common = {"tolerance": Tolerance("cos", 1e-3), "backend": "onnxruntime"}
    for name, keywords in guards().items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            export = tune(**keywords, **common, routes="-ort:intra_op_num_threads=1").export(folder / "export")
            request = keywords.get("run", one_call).__name__, keywords["data"][1]
            (folder / "sample.pickle").write_bytes(pickle.dumps(request))
            for _ in range(ROUNDS):
                reported = tune(**keywords, **common, engine=export).served_ms
                measured = float(subprocess.check_output([sys.executable, __file__, folder]))
                print(f"{name}: served_ms {reported:.3g}, the service {measured:.3g} ms, {reported / measured:.2f}")


if __name__ == "__main__":
    service(Path(sys.argv[1])) if len(sys.argv) > 1 else main()
