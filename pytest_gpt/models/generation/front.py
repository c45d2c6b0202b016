"""`engine.model`: a `transformers` model without weights, whose `forward` calls engines."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import modeling_outputs

from pytest_gpt.core.arrays import Array
from pytest_gpt.data.device import on_host
from pytest_gpt.data.nesting import CLASH
from pytest_gpt.data.signature import as_array
from pytest_gpt.models.generation import held_cache
from pytest_gpt.models.generation.layout import CHUNK, CROSS, ENCODER, PROCESSOR, Layout, cached_layers

Engines = Mapping[str, Callable[[dict[str, Any]], Mapping[str, Any]]]
"""By part."""

_WITHOUT_EFFECT = ("return_dict", "use_cache", "cache_position", "is_first_iteration")


class Front:
    def __init__(self, folder: Path, engines: Engines) -> None:
        """`folder` has the layout, and the configurations that `transformers` saved."""
        self.engines = engines
        self.layout = layout = Layout.read(folder)
        self._layers = cached_layers(layout.cache)
        self._cross_layers = cached_layers(layout.cross_cache)
        self._prefix = "decoder_" if layout.encoder_input else ""
        self._output = modeling_outputs.CausalLMOutputWithPast
        if layout.encoder_input:
            self._output = modeling_outputs.Seq2SeqLMOutput
        self.model = _without_weights(folder, layout.model_class)
        self._cache_keyword = held_cache.keyword_of(self.model)
        _replace_forward(self.model, self._forward)
        if layout.encoder_input:
            _replace_forward(self.model.get_encoder(), self._encode)

    def _encode(self, given: dict[str, Any]) -> Any:
        layout = self.layout
        source, mask = given.pop(layout.encoder_input, None), given.pop("attention_mask", None)
        _refuse_others(given)
        if source is None:
            raise ValueError(f"engine.model needs {layout.encoder_input}.")
        inputs = {layout.encoder_input: as_array(source, layout.encoder_input)}
        if layout.encoder_time_axis is not None:
            length = source.shape[layout.encoder_time_axis]
            _require_length(length, layout.most_encoder_tokens)
            inputs["attention_mask"] = _mask(mask, len(source), length)
        encoded = held_cache.as_tensor(self._call(ENCODER, inputs)["encoded"])
        return modeling_outputs.BaseModelOutput(last_hidden_state=encoded.to(source.device))

    def _forward(self, given: dict[str, Any]) -> Any:
        layout, prefix = self.layout, self._prefix
        ids = given.pop(f"{prefix}input_ids", None)
        mask = given.pop(f"{prefix}attention_mask", None)
        positions = given.pop(f"{prefix}position_ids", None)
        wanted = given.pop("logits_to_keep", 0)
        wants_cache = given.get("use_cache") is not False or any(map(held_cache.is_cache, given.values()))
        cache = held_cache.taken_from(given, has_cross=bool(layout.encoder_input))
        own = getattr(cache, "self_attention_cache", cache)
        as_tuple = given.get("return_dict") is False
        inputs = {}
        if layout.encoder_input:
            inputs = self._cross_inputs(given, cache)
        _refuse_others(given)
        if ids is None or (positions is not None and not layout.positions):
            raise ValueError(
                f"engine.model needs {prefix}input_ids, and takes only the positions that generate() gives."
            )

        (rows, new), past = ids.shape, own.get_seq_length()
        if layout.most_rows is not None and rows > layout.most_rows:
            raise ValueError(f"The batch has {rows} rows, beams included, and shapes= allows {layout.most_rows}.")
        _require_length(new, None)
        _require_length(past + new, layout.most_tokens)
        inputs["input_ids"] = as_array(ids, "input_ids")
        inputs["attention_mask"] = _mask(mask, rows, past + new)
        if layout.positions:
            inputs["position_ids"] = self._positions(positions, inputs["attention_mask"], new)
        if past:
            inputs |= held_cache.read(own, "cache", self._layers)
        else:
            inputs |= {name: np.zeros((rows, heads, 0, width), "f4") for name, (heads, width) in layout.cache.items()}
        logits = self._decode(inputs, _indices(wanted, new))
        held_cache.write(own, "cache", self._layers, inputs)

        output = self._output(
            logits=held_cache.as_tensor(logits).to(ids.device), **{self._cache_keyword: cache if wants_cache else None}
        )
        return output.to_tuple() if as_tuple else output

    def _cross_inputs(self, given: dict[str, Any], cache: Any) -> dict[str, Any]:
        """What the decoder needs of the encoder. This takes the encoder's arguments out of `given`."""
        layout = self.layout
        source, mask = given.pop(layout.encoder_input, None), given.pop("attention_mask", None)
        encoded = given.pop("encoder_outputs", None)
        if encoded is None:
            encoded = self._encode({layout.encoder_input: source, "attention_mask": mask})
        if not cache.cross_attention_cache.get_seq_length():
            made = self._call(CROSS, {"encoded": as_array(encoded[0], "encoder_outputs")})
            held_cache.write(cache.cross_attention_cache, "cross", self._cross_layers, made)
            cache.is_updated = dict.fromkeys(self._cross_layers, True)
        inputs = held_cache.read(cache.cross_attention_cache, "cross", self._cross_layers)
        if layout.encoder_time_axis is not None:
            rows, length = encoded[0].shape[:2] if mask is None else mask.shape
            inputs["encoder_attention_mask"] = _mask(mask, rows, length)
        return inputs

    def _positions(self, given: Any, mask: Array, new: int) -> Array:
        if given is not None:
            positions = as_array(given, "position_ids")
        elif self.layout.positions == "by mask":
            positions = np.maximum(mask.cumsum(1) - 1, 0)
        else:
            positions = np.arange(mask.shape[1])[None]
        if len(positions) < len(mask):
            positions = positions.repeat(len(mask), 0)
        return np.ascontiguousarray(positions[:, -new:])

    def _decode(self, inputs: dict[str, Any], wanted: Array) -> Any:
        """The logits at the `wanted` places among the new tokens. The caches in `inputs` are replaced as they grow."""
        new = inputs["input_ids"].shape[1]
        if new <= CHUNK:
            return self._step(inputs, {"logits_at": wanted})
        past = inputs["attention_mask"].shape[1] - new
        logits: dict[int, Any] = {}
        for start in range(0, new, CHUNK):
            end = min(start + CHUNK, new)
            chunk: dict[str, Array] = {
                name: inputs[name][:, start:end] for name in ("input_ids", "position_ids") if name in inputs
            }
            chunk["attention_mask"] = inputs["attention_mask"][:, : past + end]
            places = [place for place in wanted if start <= place < end] or [start]  # An engine gives at least one.
            chunk["logits_at"] = np.array(places) - start
            logits.update(zip(places, held_cache.as_tensor(self._step(inputs, chunk)).unbind(1), strict=True))
        return torch.stack([logits[place] for place in wanted], 1)

    def _step(self, inputs: dict[str, Any], own: Mapping[str, Array]) -> Any:
        outputs = self._call(self.layout.decoder, {**inputs, **own})
        for name in self.layout.cache:
            inputs[name] = outputs[CLASH + name]
        return outputs["logits"]

    def _call(self, part: str, inputs: dict[str, Any]) -> Mapping[str, Any]:
        """A batch that is larger than the engine was built for goes through it in pieces."""
        engine, most = self.engines[part], self.layout.rows_at_once
        rows = next(iter(inputs.values())).shape[0]
        if most is None or rows <= most:
            return engine(inputs)
        whole = {name: as_array(on_host(value), name) for name, value in inputs.items()}
        pieces = []
        for start in range(0, rows, most):
            own = {name: array if name == "logits_at" else array[start : start + most] for name, array in whole.items()}
            pieces.append(engine(own))
        return {name: torch.cat([held_cache.as_tensor(piece[name]) for piece in pieces]) for name in pieces[0]}


def processor_in(folder: Path) -> Any:
    """The tokenizer or processor that was saved there, or None."""
    name = Layout.read(folder).processor_class
    if not name:
        return None
    return _class_named(name).from_pretrained(folder / PROCESSOR)


def _class_named(name: str) -> Any:
    if not hasattr(transformers, name):
        raise ValueError(f"transformers {transformers.__version__} has no {name}. Install the version of the guard.")
    return getattr(transformers, name)


def _without_weights(folder: Path, class_name: str) -> Any:
    """The model's class, around the saved configurations. It says that it is on the CPU, and cannot be moved."""
    kind = _class_named(class_name)
    with torch.device("meta"):
        model = kind(kind.config_class.from_pretrained(folder)).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    members = {
        "__module__": kind.__module__,
        "device": property(lambda self: torch.device("cpu")),
        "dtype": property(lambda self: torch.float32),
        "_apply": lambda self, *arguments, **keywords: self,
    }
    model.__class__ = type(class_name, (kind,), members)  # A pipeline knows a model by its class's name.
    return model


def _replace_forward(module: Any, function: Callable[[dict[str, Any]], Any]) -> None:
    """`generate()` reads the parameters of `forward` to learn what to pass, so those stay."""
    signature = inspect.signature(module.forward)

    @functools.wraps(module.forward)
    def forward(*arguments: Any, **keywords: Any) -> Any:
        return function({**dict(zip(signature.parameters, arguments, strict=False)), **keywords})

    forward.__signature__ = signature  # type: ignore[attr-defined]
    module.forward = forward


def _refuse_others(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if not (value is None or value is False or name in _WITHOUT_EFFECT):
            raise ValueError(f"engine.model does not take {name}: its engine turns tokens into logits, and no more.")


def _require_length(tokens: int, most: int | None) -> None:
    if not tokens:
        raise ValueError("The prompt is empty. Give it at least one token.")
    if most is not None and tokens > most:
        raise ValueError(
            f"The text has {tokens:,} tokens, and the engine takes {most:,}. Shorten it, or generate fewer."
        )


def _mask(given: Any, rows: int, length: int) -> Array:
    if given is None:
        return np.ones((rows, length), np.int64)
    if getattr(given, "shape", None) != (rows, length):
        raise ValueError(
            f"engine.model needs an attention mask of shape {(rows, length)}, with an entry for each token so far. "
            "It has a cache of its own, so leave out cache_implementation."
        )
    return as_array(given, "attention_mask").astype(np.int64, copy=False)


def _indices(logits_to_keep: Any, new: int) -> Array:
    """As `transformers` reads that argument: the last so many, all for 0, or a tensor of places."""
    places = np.arange(new)
    if isinstance(logits_to_keep, torch.Tensor):
        return np.asarray(places[as_array(logits_to_keep, "logits_to_keep")])
    return places[-(logits_to_keep or 0) :]
