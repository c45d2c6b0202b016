"""How much of its final gain does `routes="auto"` have after a minute?

    python benchmarks/first_minute.py [minilm] [resnet18] [rapidocr] [magika] [silero]

Each model is tuned on ONNX Runtime with a budget of 60 s, and again without one if that cut the search. The winners and
the default route then take turns, through `load()`. The last three models come with packages that need not be
importable: pip install --no-deps rapidocr-onnxruntime magika silero-vad
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import numpy as np
import old_cpu
import workloads

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.backends import cpu

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project/pretrained"))
import samples

BUDGET, ROUNDS = 60, 41


def packaged(package: str, name: str, data: list[dict], tolerance: object) -> dict:
    (path,) = [file.locate() for file in metadata.files(package) if file.name == name]
    return {"model": path, "data": data[:32], "holdout": data[32:48], "tolerance": tolerance}


def rapidocr(folder: Path) -> dict:
    """The start of each of the examples' sentences, in Pillow's own font."""
    from PIL import Image, ImageDraw, ImageFont

    data = []
    for line in samples.lines("sentences.txt"):
        image = Image.new("RGB", (320, 48), "white")
        ImageDraw.Draw(image).text((4, 6), line[:20], fill="black", font=ImageFont.load_default(28))
        data.append({"x": np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1})
    return packaged("rapidocr-onnxruntime", "ch_PP-OCRv4_rec_infer.onnx", data, Tolerance("cos", 0.01))


def magika(folder: Path) -> dict:
    """The first and last bytes of files of many types, from scikit-learn's package."""
    files = sorted(file.locate() for file in metadata.files("scikit-learn") if (file.size or 0) > 2048)
    by_type = {(path.suffix, index % 5): path for index, path in enumerate(files)}
    contents = [path.read_bytes() for path in random.Random(0).sample(list(by_type.values()), 48)]
    data = [{"bytes": np.array([list(one[:1024] + one[-1024:])], np.int32)} for one in contents]
    return packaged("magika", "model.onnx", data, Tolerance("cos", 0.01))


def silero(folder: Path) -> dict:
    """Windows of 36 ms of synthetic speech, each from a fresh state."""
    wave = samples.spoken(" ".join(samples.lines("sentences.txt")[:3]))
    windows = [wave[None, start : start + 576] for start in np.random.default_rng(0).integers(len(wave) - 576, size=48)]
    data = [{"input": one, "state": np.zeros((2, 1, 128), "f"), "sr": np.array(16000)} for one in windows]
    tolerance = {"output": Tolerance("lInf", 0.05), "stateN": Tolerance("cos", 0.01)}
    return packaged("silero-vad", "silero_vad.onnx", data, tolerance)


def minilm(folder: Path) -> dict:
    return workloads.minilm()


def resnet18(folder: Path) -> dict:
    return {**old_cpu.resnet18(folder), "tolerance": Tolerance("cos", 0.01)}


def measure(name: str, keywords: dict, folder: Path) -> None:
    common = {key: keywords[key] for key in ("model", "data", "holdout", "tolerance")} | {"backend": "onnxruntime"}
    exports = {"default": tune(**common).export(folder / "default")}
    for side, budget in (("early", BUDGET), ("final", None)):
        start = time.perf_counter()
        result = tune(**common, routes="auto", budget=budget)
        print(f"{name}, {side}: {len(result.trials)} routes in {time.perf_counter() - start:.0f} s: {result.route}")
        exports[side] = result.export(folder / side)
        if not any("cut the search" in warning for warning in result.warnings):
            break
    with ExitStack() as stack:
        engines = {side: stack.enter_context(load(export)) for side, export in exports.items()}
        rounds = []
        for _ in range(ROUNDS):
            rounds.append({})
            for side in random.sample(list(engines), len(engines)):
                engines[side](common["holdout"][0])
                start = time.perf_counter()
                for sample in common["holdout"][:4]:
                    engines[side](sample)
                rounds[-1][side] = time.perf_counter() - start
    speeds = {side: statistics.median(one["default"] / one[side] for one in rounds) for side in engines}
    early, final = speeds["early"], speeds.get("final", speeds["early"])
    print(f"{name}: {early:.2f}x after {BUDGET} s, {final:.2f}x in the end", flush=True)


def main() -> None:
    models = {model.__name__: model for model in (minilm, resnet18, rapidocr, magika, silero)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join(models))
    print(cpu.model())
    for name in parser.parse_args().models or models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, models[name](Path(folder)), Path(folder))


if __name__ == "__main__":
    main()
