import pytest
from sacrebleu import corpus_chrf
from samples import translations
from transformers import AutoModelForSeq2SeqLM

from pytest_gpt import Generate, Score

NAME = "google-t5/t5-small"


@pytest.mark.trt_tune(
    model=lambda: AutoModelForSeq2SeqLM.from_pretrained(NAME),
    run=Generate(processor=NAME, max_new_tokens=32),
    data=translations,
    tolerance=Score(lambda truth, text: corpus_chrf(text, [truth]).score, on="text", truth="german", max_drop=1.0),
    routes="auto",
)
def test_translation(): ...
