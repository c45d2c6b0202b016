"""A sentiment classifier, judged by its F1 against labels and served to four clients. It downloads 270 MB, once."""

from pathlib import Path

import pytest
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pytest_gpt import Score, Throughput

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [line.split("\t") for line in (Path(__file__).parent / "reviews.tsv").read_text().splitlines()]


def samples():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [{"input_ids": [tokenizer.encode(text)], "label": int(label)} for label, text in REVIEWS]


@pytest.mark.trt_tune(
    model=lambda: AutoModelForSequenceClassification.from_pretrained(NAME),
    data=samples,
    shapes={"input_ids": ((1, 3), (1, 12), (1, 128))},
    tolerance=Score(f1_score, on=lambda outputs, _: outputs["logits"].argmax(-1), truth="label", max_drop=0.02),
    throughput=Throughput(clients=4, min_per_second=20),
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    max_load_ms=5000,
    backend="onnxruntime",
)
def test_sentiment(trt_engine):
    assert trt_engine(input_ids=samples()[0]["input_ids"])["logits"].argmax() == 1
