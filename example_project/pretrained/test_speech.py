import pytest
from jiwer import wer
from samples import recordings
from transformers import AutoModelForSpeechSeq2Seq

from pytest_gpt import Generate, Score

NAME = "openai/whisper-tiny"


@pytest.mark.trt_tune(
    model=lambda: AutoModelForSpeechSeq2Seq.from_pretrained(NAME),
    run=Generate(processor=NAME, language="en", max_new_tokens=48),
    data=recordings,
    tolerance=Score(wer, on="text", truth="said", max_drop=0.02, lower_is_better=True),
    routes="auto",
)
def test_speech(): ...
