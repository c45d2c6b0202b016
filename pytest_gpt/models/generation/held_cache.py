"""A cache of `transformers` whose keys and values stay with the engine until someone looks at them.

Beam search, `crop` and a copy of the cache all look, so those are `transformers`' own code on plain tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from pytest_gpt.data.device import on_host
from pytest_gpt.data.signature import as_array
from pytest_gpt.models.generation.layout import cache_names


def as_tensor(value: Any) -> Any:
    """An engine's output as a tensor on the CPU."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    return torch.from_numpy(as_array(on_host(value), "an output"))


def _looked_at(slot: int) -> property:
    def get(layer: HeldLayer) -> Any:
        layer.held[slot] = as_tensor(layer.held[slot])
        return layer.held[slot]

    def put(layer: HeldLayer, value: Any) -> None:
        layer.held[slot] = value

    return property(get, put)


class HeldLayer(DynamicLayer):  # type: ignore[misc]
    """It holds every token, also under a sliding window. The model's mask hides those that have left the window."""

    keys = _looked_at(0)
    values = _looked_at(1)

    def __init__(self, keys: Any, values: Any) -> None:
        self.held: list[Any] = [None, None]
        super().__init__()
        self.held = [keys, values]
        self.is_initialized = True
        self.dtype, self.device = torch.float32, torch.device("cpu")

    def get_seq_length(self) -> Any:
        return 0 if self.held[0] is None else self.held[0].shape[2]


def keyword_of(model: Any) -> str:
    """What this release of `transformers` calls the cache, in arguments and outputs."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def is_cache(value: object) -> bool:
    return isinstance(value, Cache)


def taken_from(arguments: dict[str, Any], has_cross: bool) -> Any:
    """The cache among these arguments, under whatever name; or else an empty one."""
    for name, value in arguments.items():
        if is_cache(value):
            return arguments.pop(name)
    return empty(has_cross)


def empty(has_cross: bool) -> Any:
    if has_cross:
        return EncoderDecoderCache(DynamicCache(), DynamicCache())
    return DynamicCache()


def read(cache: Any, kind: str, layers: Sequence[int]) -> dict[str, Any]:
    """The keys and values of these layers, as an engine's inputs. None is looked at."""
    inputs = {}
    for index in layers:
        layer = cache.layers[index]
        keys, values = cache_names(kind, index)
        inputs[keys], inputs[values] = layer.held if isinstance(layer, HeldLayer) else (layer.keys, layer.values)
    return inputs


def write(cache: Any, kind: str, layers: Sequence[int], arrays: Mapping[str, Any]) -> None:
    """Put these layers' keys and values into the cache, which may be one that the caller goes on using."""
    cache.layers += [DynamicLayer() for _ in range(len(cache.layers), layers[-1] + 1)]
    for index in layers:
        keys, values = cache_names(kind, index)
        if isinstance(cache.layers[index], HeldLayer):
            cache.layers[index].held = [arrays[keys], arrays[values]]
        else:
            cache.layers[index] = HeldLayer(arrays[keys], arrays[values])
