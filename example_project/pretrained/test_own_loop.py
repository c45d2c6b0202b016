"""A loop of your own: distilgpt2 may write no token twice. Its texts are judged by the share of tokens that differ."""

import numpy as np
import pytest
from samples import lines
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_gpt import Latency, Tolerance

NAME = "distilbert/distilgpt2"


def prompts():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [{"prompt": np.array([tokenizer.encode(sentence)[:-3]])} for sentence in lines("sentences.txt")[1:9]]


def never_repeating(engine, sample):
    ids, cache, tokens = sample["prompt"], None, []
    for _ in range(16):
        out = engine(input_ids=ids, cache=cache, logits_to_keep=1)
        scores = out["logits"][0, 0].copy()
        scores[tokens] = -np.inf
        tokens.append(scores.argmax())
        ids, cache = np.array([tokens[-1:]]), out["cache"]
    return {"tokens": tokens}


@pytest.mark.trt_tune(
    model=lambda: AutoModelForCausalLM.from_pretrained(NAME),
    run=never_repeating,
    data=prompts,
    tolerance=Tolerance("labels", 0.1),
    latency=Latency(budget_ms=50, when=lambda inputs: inputs["input_ids"].size == 1, name="later tokens"),
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    backend="onnxruntime",
)
def test_own_loop(trt_engine):
    assert len(set(never_repeating(trt_engine, prompts()[0])["tokens"])) == 16
