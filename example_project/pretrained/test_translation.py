"""English to German with the two parts of t5-small, judged by the chrF of the final text. It downloads 240 MB, once."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from sacrebleu import corpus_chrf
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from pytest_gpt import Latency, Score

NAME, MOST_TOKENS = "google-t5/t5-small", 32
PAIRS = [line.split("\t") for line in (Path(__file__).parent / "translations.tsv").read_text("utf-8").splitlines()]
model = cache(lambda: AutoModelForSeq2SeqLM.from_pretrained(NAME, attn_implementation="eager"))
tokenizer = cache(lambda: AutoTokenizer.from_pretrained(NAME))


def translate(engines, sample):
    ids = np.array([tokenizer().encode(f"translate English to German: {sample['english']}")])
    state, tokens = engines["encoder"](input_ids=ids)["last_hidden_state"], [tokenizer().pad_token_id]
    while tokens[-1] != tokenizer().eos_token_id and len(tokens) < MOST_TOKENS:
        out = engines["decoder"](encoder_outputs=(state,), decoder_input_ids=np.array([tokens]), use_cache=False)
        tokens.append(int(out["logits"][0, -1].argmax()))
    return {"text": tokenizer().decode(tokens, skip_special_tokens=True)}


def chrf(truth, predicted):
    return corpus_chrf(predicted, [truth]).score


@pytest.mark.trt_tune(
    parts={"encoder": lambda: model().get_encoder(), "decoder": model},
    run=translate,
    data=[{"english": english, "german": german} for english, german in PAIRS],
    tolerance=Score(chrf, on="text", truth="german", max_drop=1.0),
    latency=[Latency(budget_ms=2000), Latency(budget_ms=100, part="encoder")],
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    backend="onnxruntime",
)
def test_translation(trt_engine):
    assert "Haus" in translate(trt_engine, {"english": "The house is very old."})["text"]
