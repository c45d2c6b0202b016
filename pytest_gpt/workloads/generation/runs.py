"""The two ways to run the source model or `engine.model`: freely, and along given tokens."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.data.signature import as_array
from pytest_gpt.models.generation import held_cache


def generated(model: Any, tensors: Arrays, keywords: Mapping[str, Any]) -> Any:
    """What the model's own `generate()` returns. Any sampling starts from one seed, and leaves the user's as it was."""
    on_device = {name: _tensor(array, model) for name, array in tensors.items()}
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []), quiet():
        torch.default_generator.manual_seed(0)
        if model.device.type == "cuda":
            torch.cuda.default_generators[model.device.index].manual_seed(0)
        return model.generate(**on_device, **keywords)


@contextmanager
def quiet() -> Iterator[None]:
    """A guard generates hundreds of times, and `transformers` would repeat its hints each time."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(before)


def free(model: Any, processor: Any, tensors: Arrays, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`tokens` are the new ones; an encoder-decoder's include those that its decoder starts with."""
    sequences = generated(model, tensors, {**keywords, "return_dict_in_generate": True})["sequences"]
    tokens = as_array(sequences, "tokens")
    if not model.config.is_encoder_decoder:
        tokens = tokens[:, tensors["input_ids"].shape[1] :]
    if processor is None:
        return {"tokens": tokens}
    with quiet():
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
    return {"tokens": tokens, "text": texts[0] if len(texts) == 1 else texts}


def choices(model: Any, tokens: Array) -> Array:
    """The tokens that the model chose. An encoder-decoder was given its first."""
    return tokens[:, 1:] if model.config.is_encoder_decoder else tokens


def logits_along(model: Any, tensors: Arrays, tokens: Array, ends: Sequence[int], stepwise: bool) -> Array:
    """A row of logits for each choice among `tokens`, given those before it. What follows one of the `ends` is padding.

    `stepwise` goes through the cache a token at a time, as `generate()` does. Otherwise it is one call.
    """
    chosen = choices(model, tokens)
    steps = chosen.shape[1]
    pieces = [1] * steps if stepwise else [steps]
    logits = np.concatenate(list(feed(model, tensors, tokens, pieces)), 1)
    is_end = np.isin(chosen, ends)
    return np.asarray(logits[is_end.cumsum(1) - is_end == 0])


def feed(
    model: Any, tensors: Arrays, tokens: Array, pieces: Sequence[int], all_logits: bool = False
) -> Iterator[Array]:
    """Call the model once for each of the `pieces`, and yield the logits of that many choices among `tokens`.

    `tokens` may have several rows for each of the sample's, as `num_return_sequences` gives.
    """
    copies = len(tokens) // len(tensors[model.main_input_name])
    parameters = inspect.signature(model.forward).parameters
    has_encoder = model.config.is_encoder_decoder
    same = {"use_cache": len(pieces) > 1}
    if len(pieces) > 1:
        same[held_cache.keyword_of(model)] = held_cache.empty(has_encoder)
    if has_encoder:
        same |= _encoded(model, tensors, copies)
        ids, start, growing = tokens, 1, {}
    else:
        prompt, mask = (tensors[name].repeat(copies, 0) for name in ("input_ids", "attention_mask"))
        ids, start = np.concatenate([prompt, tokens], 1), prompt.shape[1]
        growing = {"attention_mask": np.concatenate([mask, np.ones_like(tokens)], 1)}
    sliced = {"decoder_input_ids" if has_encoder else "input_ids": ids}
    if growing and "position_ids" in parameters:
        sliced["position_ids"] = np.maximum(growing["attention_mask"].cumsum(1) - 1, 0)

    done, end = 0, start - 1
    for count in pieces:
        end += count
        arguments = {name: _tensor(array[:, done:end], model) for name, array in sliced.items()}
        arguments |= {name: _tensor(array[:, :end], model) for name, array in growing.items()}
        if "logits_to_keep" in parameters and not all_logits:
            arguments["logits_to_keep"] = count
        with torch.no_grad():
            logits = model(**arguments, **same).logits
        yield as_array(logits[:, -count:], "logits")
        done = end


def _encoded(model: Any, tensors: Arrays, copies: int) -> dict[str, Any]:
    """What a decoder takes of its encoder."""
    names = [name for name in (model.main_input_name, "attention_mask") if name in tensors]
    given = {name: _tensor(tensors[name], model) for name in names}
    with torch.no_grad():
        outputs = model.get_encoder()(**given)
    outputs["last_hidden_state"] = outputs[0].repeat_interleave(copies, 0)
    arguments = {"encoder_outputs": outputs}
    if "attention_mask" in given:
        arguments["attention_mask"] = given["attention_mask"].repeat_interleave(copies, 0)
    return arguments


def _tensor(array: Array, model: Any) -> Any:
    tensor = torch.tensor(array, device=model.device)
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor
