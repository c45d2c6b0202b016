"""A pretrained sentence encoder, judged on the embedding that its users see. It downloads 90 MB, once."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

from pytest_gpt import Tolerance

SENTENCES = (Path(__file__).parent / "sentences.txt").read_text().splitlines()


def fetch(name):
    cached = try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", name)
    return cached if isinstance(cached, str) else hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def encode(sentences):
    """One sample for each sentence, so that the worst sentence decides."""
    settings = json.loads(Path(fetch("tokenizer.json")).read_bytes())
    tokenizer = Tokenizer.from_str(json.dumps({**settings, "padding": None}))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
    for sentence in sentences:
        ids = np.array([tokenizer.encode(sentence).ids], dtype=np.int64)
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def mean_pooled(outputs, inputs):
    mask = inputs["attention_mask"][..., None]
    return (outputs["last_hidden_state"] * mask).sum(axis=1) / mask.sum(axis=1)


@pytest.mark.trt_tune(
    model=lambda: fetch("onnx/model.onnx"),
    data=lambda: encode(SENTENCES[:32]),
    holdout=lambda: encode(SENTENCES[32:]),
    # The two kinds of layer that routes="auto" keeps in fp32. The plain -precision covers all the others.
    groups={"values": "*/attention/self/value/*", "ffn_down": "/encoder/layer.?/output/dense/*"},
    routes="""
        -ort:intra_op_num_threads=1 -int8:reduce_range=[off|on]
        -precision=[fp32|int8] -precision:values=[fp32|int8] -precision:ffn_down=[fp32|int8]
    """,
    search="full",
    tolerance=Tolerance("cos", 0.01, on=mean_pooled),
    backend="onnxruntime",
)
def test_minilm(trt_engine):
    texts = ["How do I change my password?", "I cannot remember my login details.", "The soup needs more salt."]
    query, related, unrelated = (mean_pooled(trt_engine(sample), sample)[0] for sample in encode(texts))

    def similarity(other):
        return query @ other / np.linalg.norm(query) / np.linalg.norm(other)

    assert similarity(related) > similarity(unrelated) + 0.2
