"""What Inductor's compiler knobs gain over its default route, with the precision and the CUDA graph held fixed.

    python benchmarks/inductor.py resnet --backend=inductor-cuda --half --batch=32 --search=screen mixed

The weights are seeded, except MiniLM's, which are downloaded. Without --routes it searches every marked knob.
"""

import argparse
import time

from workloads import for_inductor

from pytest_gpt import tune
from pytest_gpt.backends.inductor import knobs


def marked(backend, untimed):
    offered = knobs.offered(backend.partition("-")[2]).items()
    chosen = [(name, knob) for name, knob in offered if knob.native and not (untimed and name in knobs.TIMING)]
    return " ".join(f"{name}=[{'|'.join(knob.promising)}]" for name, knob in chosen if knob.promising)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    models = "ResNet-18; BERT with 4 layers of 768, or 2 of 128; MiniLM"
    parser.add_argument("model", choices=["resnet", "bert", "tiny-bert", "minilm"], help=models)
    parser.add_argument("--backend", default="inductor-cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--half", action="store_true", help="move the module to the GPU in fp16 first")
    parser.add_argument("--routes")
    parser.add_argument("--no-autotune", action="store_true", help="leave out the knobs whose builds take minutes")
    parser.add_argument("--search", nargs="+", default=["screen"])
    parser.add_argument("--budget", type=float)
    given = parser.parse_args()
    keywords = for_inductor(given.model, given.batch, given.tokens, given.half)
    for search in given.search:
        start = time.monotonic()
        result = tune(
            **keywords,
            backend=given.backend,
            routes=given.routes or marked(given.backend, given.no_autotune),
            search=search,
            budget=given.budget,
        )
        print(result)
        print(f"{search}: {result.speedup:.2f}x in {len(result.trials)} builds and {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
