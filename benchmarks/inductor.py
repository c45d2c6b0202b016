"""What Inductor's compiler knobs gain over its default route, with the precision and the CUDA graph held fixed.

    python benchmarks/inductor.py resnet --backend=inductor-cuda --half --batch=32 --search=screen mixed

The weights are seeded, except MiniLM's, which are downloaded. Without --routes it searches every marked knob.
"""

import argparse
import time

import numpy as np
import torch

from pytest_gpt import Tolerance, tune
from pytest_gpt.backends.inductor import knobs


class Output(torch.nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x):
        return self.model(x)[self.name]


def model_and_samples(name, batch, tokens):
    import transformers

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    if name == "resnet":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
        images = [{"x": rng.normal(size=(batch, 3, 224, 224)).astype("f")} for _ in range(2)]
        return Output(transformers.ResNetForImageClassification(config), "logits"), images
    if name == "minilm":
        bert = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    else:
        bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=4))
    return Output(bert, "last_hidden_state"), [{"x": rng.integers(1000, 20000, (batch, tokens))} for _ in range(2)]


def marked(backend):
    offered = knobs.offered(backend.partition("-")[2]).items()
    return " ".join(f"{name}=[{'|'.join(knob.promising)}]" for name, knob in offered if knob.native and knob.promising)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["resnet", "bert", "minilm"], help="ResNet-18, a 4-layer BERT, or MiniLM")
    parser.add_argument("--backend", default="inductor-cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--half", action="store_true", help="move the module to the GPU in fp16 first")
    parser.add_argument("--routes")
    parser.add_argument("--search", nargs="+", default=["screen"])
    parser.add_argument("--budget", type=float)
    given = parser.parse_args()
    model, samples = model_and_samples(given.model, given.batch, given.tokens)
    model = model.eval().half().cuda() if given.half else model.eval()
    for search in given.search:
        start = time.monotonic()
        result = tune(
            model=model,
            data=samples,
            tolerance=Tolerance("cos", 1e-4),
            backend=given.backend,
            routes=given.routes or marked(given.backend),
            search=search,
            budget=given.budget,
        )
        print(result)
        print(f"{search}: {result.speedup:.2f}x in {len(result.trials)} builds and {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
