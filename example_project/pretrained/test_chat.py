import pytest
from samples import chats
from transformers import AutoModelForCausalLM

from pytest_gpt import Generate, Latency, Tolerance

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.trt_tune(
    model=lambda: AutoModelForCausalLM.from_pretrained(NAME),
    run=Generate(processor=NAME, max_new_tokens=32),
    data=chats()[:12],
    holdout=chats()[12:16],
    tolerance=Tolerance("kl", 0.02),
    latency=[Latency(budget_ms=600, when="prefill"), Latency(budget_ms=100, when="decode")],
    routes="auto",
)
def test_chat(): ...
