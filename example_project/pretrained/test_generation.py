"""Greedy generation with distilgpt2 and its KV cache, judged on whole texts. It downloads 350 MB, once."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_gpt import Latency, Score, Tolerance

NAME, NEW_TOKENS = "distilbert/distilgpt2", 16
SENTENCES = (Path(__file__).parent / "sentences.txt").read_text().splitlines()


def prompts(sentences):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [{"prompt": np.array([tokenizer.encode(sentence)[:-3]])} for sentence in sentences]


def generate(engine, sample):
    ids, cache, steps = sample["prompt"], None, []
    for _ in range(NEW_TOKENS):
        out = engine(input_ids=ids, cache=cache, logits_to_keep=1)
        ids, cache = out["logits"].argmax(-1), out["cache"]
        steps.append(out["logits"][0, 0])
    logits = np.array(steps)
    return {"logits": logits, "tokens": logits.argmax(-1), "surprise": -log_softmax(logits, -1).max(-1)}


def perplexity(_, surprises):
    return np.exp(np.mean(surprises))


@pytest.mark.trt_tune(
    model=lambda: AutoModelForCausalLM.from_pretrained(NAME),
    run=generate,
    data=lambda: prompts(SENTENCES[1:9]),
    tolerance=[{"logits": Tolerance("kl", 0.05)}, Score(perplexity, on="surprise", max_drop=0.2, lower_is_better=True)],
    latency=[
        Latency(budget_ms=200, when=lambda inputs: inputs["input_ids"].size > 1, name="first token"),
        Latency(budget_ms=50, when=lambda inputs: inputs["input_ids"].size == 1, name="later tokens"),
    ],
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    backend="onnxruntime",
)
def test_generation(trt_engine):
    assert len(generate(trt_engine, prompts(SENTENCES[-1:])[0])["tokens"]) == NEW_TOKENS
