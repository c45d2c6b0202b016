"""A loop of your own: distilgpt2 may write no token twice. Its whole texts are judged by their perplexity."""

import numpy as np
import pytest
from samples import lines
from scipy.special import log_softmax
from transformers import AutoModelForCausalLM, AutoTokenizer

from pytest_gpt import Latency, Score

NAME = "distilbert/distilgpt2"


def prompts():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [{"prompt": np.array([tokenizer.encode(sentence)[:-3]])} for sentence in lines("sentences.txt")[1:9]]


def never_repeating(engine, sample):
    ids, cache, tokens, surprises = sample["prompt"], None, [], []
    for _ in range(16):
        out = engine(input_ids=ids, cache=cache, logits_to_keep=1)
        scores = log_softmax(out["logits"][0, 0])
        scores[tokens] = -np.inf
        tokens.append(scores.argmax())
        surprises.append(-scores.max())
        ids, cache = np.array([tokens[-1:]]), out["cache"]
    return {"tokens": tokens, "surprise": surprises}


def perplexity(_, surprises):
    return np.exp(np.mean(surprises))


@pytest.mark.trt_tune(
    model=lambda: AutoModelForCausalLM.from_pretrained(NAME),
    run=never_repeating,
    data=prompts,
    tolerance=Score(perplexity, on="surprise", max_drop=0.5, lower_is_better=True),
    latency=Latency(budget_ms=50, when=lambda inputs: inputs["input_ids"].size == 1, name="later tokens"),
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    backend="onnxruntime",
)
def test_own_loop(trt_engine):
    assert len(set(never_repeating(trt_engine, prompts()[0])["tokens"])) == 16
