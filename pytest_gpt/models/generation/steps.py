"""The calls of a `transformers` model that become engines, as functions from named tensors to named tensors.

What they must know of the model is learnt from one short `generate()`.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data import nesting
from pytest_gpt.models.generation import held_cache
from pytest_gpt.models.generation.layout import cache_names, cached_layers

Tensors = Mapping[str, Any]

OWN_LOOP = "Write the loop yourself, as a function for run=."


@dataclass(frozen=True)
class Steps:
    cache_keyword: str
    cache: dict[str, list[int]]
    cross_cache: dict[str, list[int]]
    positions: str
    encoder_input: str
    encoder_time_axis: int | None
    encoded_shape: tuple[int, ...]
    """Of the encoder's output for the sample that was tried."""
    keeps_logits: bool
    """Whether `forward` can leave out the logits that nobody wants."""

    def encode(self, model: Any, tensors: Tensors) -> dict[str, Any]:
        return {"encoded": model.get_encoder()(**tensors, return_dict=True)[0]}

    def cross(self, model: Any, tensors: Tensors) -> dict[str, Any]:
        """The decoder takes one token. An exporter keeps of that only what fills the cross-attention's cache."""
        encoded, cache = tensors["encoded"], held_cache.empty(has_cross=True)
        ids = torch.zeros((encoded.shape[0], 1), dtype=torch.long, device=encoded.device)
        outputs = BaseModelOutput(last_hidden_state=encoded)
        model(encoder_outputs=outputs, decoder_input_ids=ids, use_cache=True, **{self.cache_keyword: cache})
        return held_cache.read(cache.cross_attention_cache, "cross", cached_layers(self.cross_cache))

    def decode(self, model: Any, tensors: Tensors) -> dict[str, Any]:
        prefix = "decoder_" if self.encoder_input else ""
        names = [name for name in ("input_ids", "attention_mask", "position_ids") if name in tensors]
        arguments = {prefix + name: tensors[name] for name in names}
        cache = held_cache.empty(has_cross=bool(self.encoder_input))
        own, layers = getattr(cache, "self_attention_cache", cache), cached_layers(self.cache)
        held_cache.write(own, "cache", layers, tensors)
        if self.encoder_input:
            arguments |= self._of_the_encoder(tensors, cache)
        if self.keeps_logits:
            arguments["logits_to_keep"] = tensors["logits_at"]
        logits = model(**arguments, use_cache=True, return_dict=True, **{self.cache_keyword: cache}).logits
        if not self.keeps_logits:
            logits = logits.index_select(1, tensors["logits_at"])
        grown = held_cache.read(own, "cache", layers)
        return {"logits": logits, **{nesting.CLASH + name: tensor for name, tensor in grown.items()}}

    def _of_the_encoder(self, tensors: Tensors, cache: Any) -> dict[str, Any]:
        """With the cross-attention's cache filled, the decoder reads only the shape of the encoder's output."""
        layers = cached_layers(self.cross_cache)
        held_cache.write(cache.cross_attention_cache, "cross", layers, tensors)
        cache.is_updated = dict.fromkeys(layers, True)
        keys = tensors[next(iter(self.cross_cache))]
        encoded = keys.new_zeros((keys.shape[0], keys.shape[2], self.encoded_shape[-1]))
        arguments = {"encoder_outputs": BaseModelOutput(last_hidden_state=encoded)}
        if self.encoder_time_axis is not None:
            arguments["attention_mask"] = tensors["encoder_attention_mask"]
        return arguments


def learn(model: Any, source: Any) -> Steps:
    """`source` is the main input of one sample: the prompt's tokens, or what the encoder takes."""
    name, has_encoder = type(model).__name__, model.config.is_encoder_decoder
    source = source[:1] if has_encoder else source[:1, -2:]
    with user_code(f"model: {name}.generate()"):
        call = _second_call(model, source)
    keyword = next((key for key, value in call.items() if isinstance(value, Cache)), None)
    prefix = "decoder_" if has_encoder else ""
    if keyword is None or call.get(f"{prefix}input_ids") is None:
        raise Problem(
            f"model: in transformers {transformers.__version__}, {name}.generate() passes no tokens with a Cache",
            f"Try another version of transformers. Or: {OWN_LOOP}",
            details=[("passes", ", ".join(call))],
        )
    cache = call[keyword]
    positions = ""
    if call.get(f"{prefix}position_ids") is not None:
        positions = "in order" if has_encoder else _default_positions(model, source)
    return Steps(
        cache_keyword=keyword,
        cache=_sizes(getattr(cache, "self_attention_cache", cache), "cache", name),
        cross_cache=_sizes(cache.cross_attention_cache, "cross", name) if has_encoder else {},
        positions=positions,
        encoder_input=model.main_input_name if has_encoder else "",
        encoder_time_axis=_time_axis(model, source) if has_encoder else None,
        encoded_shape=tuple(call["encoder_outputs"][0].shape) if has_encoder else (),
        keeps_logits="logits_to_keep" in inspect.signature(model.forward).parameters,
    )


def _second_call(model: Any, source: Any) -> dict[str, Any]:
    """The arguments with which `generate()` asks for a later token."""
    calls: list[dict[str, Any]] = []
    settings = {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "do_sample": False, "use_cache": True}
    with model.register_forward_pre_hook(lambda _, __, keywords: calls.append(dict(keywords)), with_kwargs=True):
        model.generate(**{model.main_input_name: source}, **settings, num_return_sequences=1)
    return calls[-1] if calls else {}


def _sizes(cache: Any, kind: str, model: str) -> dict[str, list[int]]:
    sizes = {}
    for index, layer in enumerate(cache.layers):
        tensors = {path: leaf for path, leaf in nesting.leaves(layer).items() if getattr(leaf, "ndim", 0) > 1}
        if not tensors:
            continue
        if not isinstance(layer, DynamicLayer) or list(tensors) != ["keys", "values"] or layer.keys.ndim != 4:
            raise Problem(
                f"model: layer {index} of {model} keeps other state than keys and values: a {type(layer).__name__}",
                OWN_LOOP,
            )
        for name, tensor in zip(cache_names(kind, index), tensors.values(), strict=True):
            sizes[name] = [tensor.shape[1], tensor.shape[3]]
    if not sizes:
        raise Problem(f"model: {model} leaves its cache of keys and values empty", OWN_LOOP)
    return sizes


def _default_positions(model: Any, ids: Any) -> str:
    """Most models count padding too, if they are given no positions. Some count only what the mask shows."""
    ids = ids[:, -1:].repeat(1, 3)
    mask = torch.tensor([[0, 0, 1]], device=ids.device)
    by_itself, in_order = (
        model(input_ids=ids, attention_mask=mask, position_ids=positions).logits[:, -1]
        for positions in (None, torch.arange(3, device=ids.device)[None])
    )
    return "in order" if torch.equal(by_itself, in_order) else "by mask"


def _time_axis(model: Any, source: Any) -> int | None:
    """The axis on which the encoder takes twice as much. Whisper's has none, since it takes 30 seconds or nothing."""
    if model.main_input_name == "input_ids":
        return 1
    for axis in range(1, source.ndim):
        with suppress(Exception):  # Each model refuses in its own way.
            model.get_encoder()(torch.cat([source, source], axis))
            return axis
    return None
