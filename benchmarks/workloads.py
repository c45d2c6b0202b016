"""The guards that the benchmarks of tuning run. Each function returns a marker's keywords.

The pretrained ones download their models from huggingface.co, and need requirements.txt.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from pytest_gpt import Tolerance

HERE = Path(__file__).parent
ONE_THREAD = "-ort:intra_op_num_threads=1"
MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def run_guard(
    folder: Path, keywords: str, *flags: str, python: Path | None = None, may_fail: bool = False
) -> tuple[float, dict]:
    """One whole pytest process on a guard with these keywords, as source. Returns its seconds and its record."""
    source = f"import pytest, workloads\n\n@pytest.mark.trt_tune(**{keywords})\ndef test_it():\n    pass\n"
    (folder / "test_it.py").write_text(source)
    (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = '{HERE}'\n")
    command = [python or sys.executable, "-m", "pytest", "test_it.py", "--trt-json=record.json", *flags]
    start = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, "CI": ""}, capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    if done.returncode and not may_fail:
        sys.exit(done.stdout + done.stderr)
    return seconds, json.loads((folder / "record.json").read_text())["guards"][0]


def blocks(backend: str = "onnxruntime") -> dict:
    """Four seeded blocks, each in full or low precision: 16 routes."""
    from models import seeded_blocks

    gpu = backend == "tensorrt"
    rows, width, low = (2048, 1024, "fp16") if gpu else (64, 512, "int8")
    return {
        "model": seeded_blocks(4, width),
        "data": [{"x": np.random.default_rng(n).standard_normal((rows, width), np.float32)} for n in range(4)],
        "groups": {f"b{n}": f"/{n}/*" for n in range(4)},
        "routes": " ".join([*[ONE_THREAD] * (not gpu), *(f"-precision:b{n}=[fp32|{low}]" for n in range(4))]),
        "search": "full",
        "tolerance": Tolerance("cos", 0.01),
        "backend": backend,
    }


def resnet18(backend: str = "tensorrt") -> dict:
    """With seeded weights, and each of its four stages in fp32 or fp16: 16 routes."""

    def model() -> object:
        import torch
        import torchvision

        torch.manual_seed(0)
        return torchvision.models.resnet18()

    return _in_parts(model, "x", (32, 3, 224, 224), [f"/layer{n}.*" for n in range(1, 5)], backend)


def encoder(backend: str = "tensorrt") -> dict:
    """Four seeded transformer layers, each in fp32 or fp16: 16 routes."""

    def model() -> object:
        import torch

        torch.manual_seed(0)
        return torch.nn.Sequential(
            *(torch.nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True) for _ in range(4))
        )

    return _in_parts(model, "input", (32, 128, 384), [f"/{n}/*" for n in range(4)], backend)


def _in_parts(model: object, name: str, shape: tuple[int, ...], globs: list[str], backend: str) -> dict:
    return {
        "model": model,
        "data": [{name: np.random.default_rng(n).standard_normal(shape, np.float32)} for n in range(4)],
        "groups": {f"p{n}": glob for n, glob in enumerate(globs)},
        "routes": " ".join(f"-precision:p{n}=[fp32|fp16]" for n in range(len(globs))),
        "search": "full",
        "tolerance": Tolerance("cos", 1e-4),
        "backend": backend,
    }


def for_inductor(name: str, batch: int, tokens: int = 32, half: bool = False) -> dict:
    """Without routes. All but `minilm` are seeded. A `half` module is on the GPU."""
    import torch
    import transformers

    class OneOutput(torch.nn.Module):
        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    data = [{"x": rng.integers(1000, 20000, (batch, tokens))} for _ in range(2)]
    if name == "resnet":
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        config = transformers.ResNetConfig(layer_type="basic", num_labels=1000, **sizes)
        inner = transformers.ResNetForImageClassification(config)
        data = [{"x": rng.normal(size=(batch, 3, 224, 224)).astype("f")} for _ in range(2)]
    elif name == "minilm":
        inner = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    elif name == "tiny-bert":
        sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 512}
        inner = transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **sizes))
    else:
        inner = transformers.BertModel(transformers.BertConfig(num_hidden_layers=4))
    model = OneOutput(inner).eval()
    return {"model": model.half().cuda() if half else model, "data": data, "tolerance": Tolerance("cos", 1e-4)}


def mean_pooled(outputs: dict, inputs: dict) -> np.ndarray:
    return outputs["last_hidden_state"].mean(axis=1)


def minilm(backend: str = "onnxruntime") -> dict:
    """The example's model and sentences, one in each call: 16 routes."""
    from huggingface_hub import hf_hub_download

    precision = "-precision:{}=[fp32|int8]"
    groups = {"values": "*/attention/self/value/*", "ffn_down": "/encoder/layer.?/output/dense/*"}
    return {
        "model": hf_hub_download(MINILM, "onnx/model.onnx"),
        **_sentences("minilm"),
        "groups": groups,
        "routes": " ".join(
            [ONE_THREAD, "-int8:reduce_range=[off|on] -precision=[fp32|int8]", *map(precision.format, groups)]
        ),
        "search": "full",
        "tolerance": Tolerance("cos", 0.01, on=mean_pooled),
        "backend": backend,
    }


def probabilities(outputs: dict, inputs: dict) -> np.ndarray:
    odds = np.exp(outputs["logits"] - outputs["logits"].max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def distilbert() -> dict:
    from transformers import AutoModelForSequenceClassification

    return {
        "model": AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager"),
        **_sentences("distilbert"),
        "tolerance": Tolerance("lInf", 0.1, on=probabilities),
        "backend": "onnxruntime",
    }


def resnet50() -> dict:
    from transformers import AutoModelForImageClassification

    crops = photographs()
    return {
        "model": AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"),
        "data": crops[:16],
        "holdout": crops[16:],
        "tolerance": Tolerance("cos", 0.01),
        "backend": "onnxruntime",
    }


def unseen(workload: str) -> list[dict]:
    """Samples that are in neither `data` nor the holdout: 96 film reviews, or 48 other crops."""
    if workload == "resnet50":
        return photographs(48, seed=1)
    lines = (HERE.parent / "example_project/pretrained/reviews.tsv").read_text().splitlines()[1:]
    return _tokenised(workload, [line.split("\t")[1] for line in lines])


def photographs(count: int = 24, seed: int = 0) -> list[dict]:
    """Seeded crops of the two that ship with scikit-learn."""
    from sklearn.datasets import load_sample_images

    rng, photos, crops = np.random.default_rng(seed), load_sample_images().images, []
    for index in range(count):
        top, left = rng.integers(0, (427 - 224, 640 - 224))
        crop = photos[index % 2][top : top + 224, left : left + 224] / 255
        scaled = (crop - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        crops.append({"pixel_values": np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], np.float32)})
    return crops


def _sentences(workload: str) -> dict:
    samples = _tokenised(workload, (HERE.parent / "example_project/pretrained/sentences.txt").read_text().splitlines())
    return {"data": samples[:32], "holdout": samples[32:]}


def _tokenised(workload: str, lines: list[str]) -> list[dict]:
    inputs = ["input_ids", "attention_mask"]
    if workload == "minilm":
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        settings = json.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
        tokenizer = Tokenizer.from_str(json.dumps({**settings, "padding": None}))
        # From version 1 on it must be compiled, and transformers still needs an older one.
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        tokens, inputs = [tokenizer.encode(line).ids for line in lines], [*inputs, "token_type_ids"]
    else:
        from transformers import AutoTokenizer

        tokens = AutoTokenizer.from_pretrained(DISTILBERT)(lines)["input_ids"]
    arrays = [np.array([ids], np.int64) for ids in tokens]
    return [dict(zip(inputs, (ids, np.ones_like(ids), np.zeros_like(ids)), strict=False)) for ids in arrays]
