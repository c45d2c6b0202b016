"""Bad input to `Generate` is named before anything is exported."""

import numpy as np
import pytest
import torch
import transformers as hf

from pytest_gpt import Generate, Latency, tune
from pytest_gpt.models.generation import steps

import tiny

LLAMA = tiny.model("llama")
WITH_WORDS = Generate(tiny.tokenizer(), max_new_tokens=4)


def prompt(value, run=WITH_WORDS):
    return {"data": [{"prompt": value}], "run": run}


def mamba():
    return hf.MambaForCausalLM(hf.MambaConfig(vocab_size=tiny.WORDS, hidden_size=8, num_hidden_layers=1))


CASES = {
    "no head": ({"model": LLAMA.model}, "LlamaModel cannot generate"),
    "a plain module": ({"model": torch.nn.Linear(2, 2)}, "needs one transformers model"),
    "a file": ({"model": "model.onnx"}, "needs one transformers model"),
    "a recurrent state": ({"model": mamba}, "Write the loop yourself"),
    "a refused keyword": ({"run": Generate(max_new_token=4)}, "max_new_token"),
    "a refused value": ({"run": Generate(max_new_tokens=4, do_sample=True, temperature=-1.0)}, "temperature"),
    "too long": (prompt("w5 " * 598), "598 tokens and up to 4 new ones, and the model takes 600"),
    "over shapes": ({"shapes": {"input_ids": ((1, 1), (1, 4), (1, 6))}}, "the model takes 6"),
    "empty": (prompt(""), "empty prompt"),
    "blank": (prompt(" "), "empty"),
    "a number": (prompt(3), "Give a string"),
    "no processor": (prompt("w5", Generate()), "has no processor"),
    "an unknown processor": (prompt("w5", Generate("./nowhere")), "cannot be loaded"),
    "no processor at all": (prompt("w5", Generate(3)), "cannot turn tokens into text"),
    "unknown tokens": ({"data": [{"input_ids": np.array([[5, 96]])}]}, "the model knows 96"),
    "no input": ({"data": [{"text": "w5"}]}, 'neither of "input_ids" and "prompt"'),
    "a phase without Generate": (
        {"model": torch.nn.Linear(2, 2), "run": None, "latency": Latency(when="decode")},
        "is for a guard with run=Generate",
    ),
}


@pytest.mark.parametrize(("changes", "message"), CASES.values(), ids=CASES)
def test_bad_input(changes, message, capsys):
    with pytest.raises(ValueError, match=message):
        tune(**tiny.guard(LLAMA, **changes))
    assert "exporting" not in capsys.readouterr().err


def test_a_release_that_passes_no_cache_is_named(monkeypatch):
    monkeypatch.setattr(steps, "Cache", type("Renamed", (), {}))
    with pytest.raises(ValueError, match=f"in transformers {hf.__version__}, .* passes no tokens with a Cache"):
        tune(**tiny.guard(LLAMA))


def test_a_model_that_needs_more_than_its_cache_between_steps_is_named():
    model = tiny.model("llama")
    model.model.embed_tokens.register_forward_hook(lambda _, __, embedded: embedded.cumsum(1))
    with pytest.raises(ValueError, match="gives other logits when it is called step by step"):
        tune(**tiny.guard(model))
