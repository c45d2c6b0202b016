"""A pretrained sentence encoder, judged on the embedding that its users see. It downloads 90 MB, once."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

from pytest_gpt import Rows, Tolerance

TABLE = [{"text": line} for line in Path(__file__).with_name("sentences.txt").read_text().splitlines()]


def fetch(name):
    cached = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", name)
    return cached if isinstance(cached, str) else hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


@functools.cache
def tokenizer():
    settings = json.loads(Path(fetch("tokenizer.json")).read_bytes())
    settings["padding"]["strategy"] = "BatchLongest"
    made = Tokenizer.from_str(json.dumps(settings))
    return made.compile() if hasattr(made, "compile") else made  # From tokenizers 1.0 on.


def encode(rows):
    ids = np.array([text.ids for text in tokenizer().encode_batch(rows["text"])], np.int64)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def mean_pooled(outputs, inputs):
    mask = inputs["attention_mask"][..., None]
    return (outputs["last_hidden_state"] * mask).sum(axis=1) / mask.sum(axis=1)


@pytest.mark.trt_tune(
    model=lambda: fetch("onnx/model.onnx"),
    data=Rows(TABLE, encode, batch=[1, 4]),
    holdout=0.3,
    routes="auto -ort:intra_op_num_threads=1",
    tolerance=Tolerance("cos", 0.01, on=mean_pooled),
    backend="onnxruntime",
)
def test_minilm(trt_engine):
    texts = ["How do I change my password?", "I cannot remember my login details.", "The soup needs more salt."]
    inputs = encode({"text": texts})
    query, related, unrelated = mean_pooled(trt_engine(inputs), inputs)

    def similarity(other):
        return query @ other / np.linalg.norm(query) / np.linalg.norm(other)

    assert similarity(related) > similarity(unrelated) + 0.2
