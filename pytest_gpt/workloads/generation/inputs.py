"""From a sample to the tensors that `generate()` takes."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import Problem, listing, reason, user_code
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.signature import as_array, kind_of

_BESIDE_THE_MAIN_INPUT = ("attention_mask", "decoder_input_ids")
_FOR_SCORES = ("labels",)
"""`forward` takes these too, and `generate()` does not."""


def prepared_processor(given: object, model: Any, paths: Paths) -> Any:
    """A copy of the user's, which pads a batch as this model needs it and remembers no earlier call."""
    if given is None:
        return None
    processor: Any = given
    if isinstance(given, str | os.PathLike):
        folder = paths.resolve(os.fspath(given))
        try:
            processor = transformers.AutoProcessor.from_pretrained(folder if folder.is_dir() else given)
        except Exception as error:  # The hub's client has many kinds.
            raise Problem(
                f"run: the processor {os.fspath(given)!r} cannot be loaded: {reason(error)}",
                "Give the name of a model on the hub, a folder, or the tokenizer or processor itself.",
            ) from None
    if not hasattr(_tokenizer(processor), "batch_decode"):
        raise Problem(
            f"run: the processor is a {type(processor).__name__}, which cannot turn tokens into text",
            "Give what AutoTokenizer or AutoProcessor loads, or its name.",
        )
    processor = copy.deepcopy(processor)
    tokenizer = _tokenizer(processor)
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    if "local_files_only" in tokenizer.init_kwargs:  # It is saved too, so a run without a network would be stale.
        tokenizer.init_kwargs["local_files_only"] = False
    if not model.config.is_encoder_decoder:
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return processor


def of_sample(values: Mapping[str, Any], label: str, model: Any, processor: Any) -> dict[str, Array]:
    main = model.main_input_name
    raw = "prompt" if main == "input_ids" else "audio"
    known = (main, *_BESIDE_THE_MAIN_INPUT)
    parameters = inspect.signature(model.forward).parameters
    for name in values:
        if name in parameters and name not in (*known, *_FOR_SCORES):
            raise Problem(
                f'{label} has "{name}", and an engine of Generate takes only {listing(known)}',
                "Leave it out, or write the loop yourself, as a function for run=.",
            )
    if (main in values) == (raw in values):
        count = "both" if main in values else "neither"
        raise Problem(
            f'{label} has {count} of "{main}" and "{raw}"', "Give one.", details=[("keys", listing(list(values)))]
        )
    given = {name: values[name] for name in known if values.get(name) is not None}
    if raw in values:
        if processor is None:
            advice = f'Write Generate(processor=NAME), or give "{main}".'
            raise Problem(f'{label} has "{raw}", and Generate has no processor to read it with', advice)
        read = _read_prompt if raw == "prompt" else _read_audio
        with user_code(f"{label}: the processor"):
            made = read(values, label, processor)
        given |= {name: made[name] for name in known if name in made}
    return _checked(given, label, model)


def _read_prompt(values: Mapping[str, Any], label: str, processor: Any) -> Any:
    prompt, tokenizer = values["prompt"], _tokenizer(processor)
    rows = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if isinstance(rows, str) or _is_chat(rows):
        rows = [rows]
    if isinstance(rows, list | tuple):
        if not rows or not all(rows):
            raise Problem(f"{label} has an empty prompt", "Give it some text, or remove the sample.")
        if all(isinstance(row, str) for row in rows):
            return tokenizer(list(rows), padding=True, return_tensors="np")
        if all(map(_is_chat, rows)):
            if tokenizer.chat_template is None:
                raise Problem(f"{label} has chat messages, and the processor has no chat template", "Give plain text.")
            settings = {"add_generation_prompt": True, "padding": True, "return_dict": True, "return_tensors": "np"}
            return tokenizer.apply_chat_template(list(rows), **settings)
    raise Problem(
        f"{label} has the prompt {repr(prompt)[:60]}",
        'Give a string, a list of strings, or messages such as [{"role": "user", "content": "Hello"}].',
    )


def _is_chat(value: object) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in value)


def _read_audio(values: Mapping[str, Any], label: str, processor: Any) -> Any:
    """A waveform, a list of them, or a dict with `array` and `sampling_rate` as data sets have it."""
    extractor = getattr(processor, "feature_extractor", None)
    if extractor is None:
        raise Problem(f"{label} has audio, and the processor reads only text", "Give what AutoProcessor loads.")
    audio, rate = values["audio"], values.get("sampling_rate")
    if isinstance(audio, Mapping):
        rate = audio.get("sampling_rate", rate)
        audio = audio.get("array")
    if rate is not None and int(rate) != extractor.sampling_rate:
        headline = f"{label} has audio at {int(rate):,} Hz, and the model takes {extractor.sampling_rate:,} Hz"
        raise Problem(headline, "Resample it.")
    is_batch = isinstance(audio, list | tuple) and len(audio) > 0 and np.ndim(audio[0]) > 0
    waves = [np.asarray(wave) for wave in (audio if is_batch else [audio])]
    most = getattr(extractor, "n_samples", None)
    for wave in waves:
        if wave.ndim != 1 or not wave.size or wave.dtype.kind != "f":
            raise Problem(
                f"{label} has audio of type {wave.dtype.name} and shape {wave.shape}",
                "Give one channel as floats from -1 to 1, or a list of such waveforms for a batch.",
            )
        if most and len(wave) > most:
            seconds, limit = (count / extractor.sampling_rate for count in (len(wave), most))
            raise Problem(
                f"{label} has {seconds:.4g} s of audio, and the model takes {limit:g} s", "Cut it into pieces."
            )
    padding = {} if most else {"padding": True, "return_attention_mask": True}
    return extractor(waves, sampling_rate=extractor.sampling_rate, return_tensors="np", **padding)


def _checked(given: Mapping[str, Any], label: str, model: Any) -> dict[str, Array]:
    main, tensors = model.main_input_name, {}
    for name, value in given.items():
        array = as_array(value, f'{label}: "{name}"')
        if not array.size:
            raise Problem(f'{label} has an empty "{name}"', "Give it at least one token, or remove the sample.")
        if name == main != "input_ids":
            tensors[name] = array.astype(np.float32)
        elif kind_of(array.dtype) in ("integer", "b") and array.ndim in (1, 2):
            tensors[name] = np.atleast_2d(array).astype(np.int64)
        else:
            raise Problem(
                f'{label}: "{name}" is {array.dtype.name} of shape {array.shape}', "Give integers, as (rows, tokens)."
            )
    if main == "input_ids":
        ids, size = tensors[main], model.get_input_embeddings().num_embeddings
        mask = tensors.setdefault("attention_mask", np.ones_like(ids))
        if mask.shape != ids.shape or not mask.any(1).all():
            raise Problem(f'{label}: "attention_mask" does not fit the tokens, or hides a whole row', "Correct it.")
        if ids.min() < 0 or ids.max() >= size:
            headline = f"{label} has tokens from {ids.min()} to {ids.max():,}, and the model knows {size:,}"
            raise Problem(headline, "Use the model's own tokenizer.")
    return tensors


def _tokenizer(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)
