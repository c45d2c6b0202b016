"""A sentiment classifier, judged by its F1 against labels and served to four clients. It downloads 270 MB, once."""

from pathlib import Path

import pandas
import pytest
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pytest_gpt import Rows, Score, Throughput

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def encode(rows):
    return tokenizer(rows["text"], padding=True, return_token_type_ids=False, return_tensors="np")


def predicted(outputs, sample):
    return outputs["logits"].argmax(-1)


@pytest.mark.trt_tune(
    model=lambda: AutoModelForSequenceClassification.from_pretrained(NAME),
    data=Rows(pandas.read_csv(Path(__file__).with_name("reviews.tsv"), sep="\t"), encode, batch=[1, 4]),
    tolerance=Score(f1_score, on=predicted, truth="label", max_drop=0.02),
    throughput=Throughput(clients=4, min_per_second=5),
    routes="auto -ort:intra_op_num_threads=1 -int8:mode=dynamic",
    max_load_ms=5000,
    backend="onnxruntime",
)
def test_sentiment(trt_engine):
    assert (
        trt_engine(encode({"text": ["A warm, funny film that earns every one of its tears."]}))["logits"].argmax() == 1
    )
