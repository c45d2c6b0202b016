"""The `model=` of a `Generate` guard: the source of the references, and of an engine for each of its steps."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.identity import digest
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data import conditions
from pytest_gpt.data.conditions import Shapes
from pytest_gpt.data.nesting import CLASH
from pytest_gpt.data.signature import Signature, Tensor, as_array
from pytest_gpt.models.generation import steps as stepping
from pytest_gpt.models.generation.layout import CHUNK, CROSS, ENCODER, PARTS, PROCESSOR, Layout
from pytest_gpt.models.generation.steps import OWN_LOOP, Steps
from pytest_gpt.models.source import Graph
from pytest_gpt.models.torch import identity, serving, validity
from pytest_gpt.models.torch.cached_export import CachedExport
from pytest_gpt.models.torch.export import EXPORTERS, Tracing
from pytest_gpt.models.torch.forward import unwrapped

_OPSET = 23
"""The first with operators for attention, rotary embeddings and RMS norms."""
_LENGTH_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
_FLOAT, _LONG = np.dtype(np.float32), np.dtype(np.int64)


@dataclass(frozen=True)
class Sizes:
    """The free sizes of one call."""

    rows: int
    new: int
    past: int
    logits: int
    source: int
    """The length of the encoder's input."""


class GenerativeModel:
    steps: Steps
    """Set by `learn`."""

    def __init__(self, given: object, folder: Path) -> None:
        self.folder = folder
        self._given = _checked(given)
        self.name = type(self._given).__name__
        with user_code(f"model: reading the weights of {self.name}"):
            self.fingerprint = identity.fingerprint(self._given)
            self.module = _working_copy(self._given)
        self.has_encoder = bool(self.module.config.is_encoder_decoder)
        names = PARTS if self.has_encoder else [""]
        self.parts = {name: StepModel(self, name) for name in names}
        self._source_shape: tuple[int, ...] = ()
        self._on_gpu: Any = None

    @property
    def most_tokens(self) -> int | None:
        """The decoder's own limit. A model with relative positions has none."""
        return _length_limit(self.module.config.get_text_config(decoder=True))

    @property
    def most_encoder_tokens(self) -> int | None:
        if self.has_encoder and self.module.main_input_name == "input_ids":
            return _length_limit(self.module.get_encoder().config)
        return None

    def tensors(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """On the model's device."""
        return {name: torch.as_tensor(array, device=self.module.device) for name, array in arrays.items()}

    def learn(self, source: Array) -> None:
        """`source` is the main input of one sample."""
        self._source_shape = source.shape
        with torch.no_grad():
            self.steps = stepping.learn(self.module, self.tensors({"": source})[""])

    def shapes(self, part: str, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """The shape of each of a part's inputs, in a call of these sizes."""
        steps, rows, axis = self.steps, sizes.rows, self.steps.encoder_time_axis
        source, encoded, masks = [rows, *self._source_shape[1:]], [rows, *steps.encoded_shape[1:]], {}
        if axis is not None:
            encoded[1] = math.ceil(sizes.source * encoded[1] / source[axis])
            source[axis] = sizes.source
            masks["attention_mask" if part == ENCODER else "encoder_attention_mask"] = rows, sizes.source
        if part == ENCODER:
            return {steps.encoder_input: tuple(source), **masks}
        if part == CROSS:
            return {"encoded": tuple(encoded)}
        shapes: dict[str, tuple[int, ...]] = {"input_ids": (rows, sizes.new)}
        shapes["attention_mask"] = rows, sizes.past + sizes.new
        if steps.positions:
            shapes["position_ids"] = rows, sizes.new
        shapes["logits_at"] = (sizes.logits,)
        shapes |= {name: (rows, heads, sizes.past, width) for name, (heads, width) in steps.cache.items()}
        shapes |= {name: (rows, heads, encoded[1], width) for name, (heads, width) in steps.cross_cache.items()}
        return shapes | masks

    def traced_sizes(self) -> Sizes:
        """All differ, so that a tracer takes no two for the same, and none is 0 or 1."""
        axis = self.steps.encoder_time_axis
        length = 7
        if axis is not None and self.steps.encoder_input != "input_ids":  # Its convolutions need some length.
            length = self._source_shape[axis]
        return Sizes(rows=2, new=3, past=5, logits=4, source=length)

    def save(self, folder: Path, processor: Any, **limits: int | None) -> None:
        """Write all that `engine.model` and `engine.processor` need. `limits` are those fields of a `Layout`."""
        steps = self.steps
        _save_settings(self.module.config, folder / "config.json")
        _save_settings(self.module.generation_config, folder / "generation_config.json")
        if processor is not None:
            processor.save_pretrained(folder / PROCESSOR)
        Layout(
            model_class=_stock_class(self.module),
            processor_class="" if processor is None else _stock_class(processor),
            cache=steps.cache,
            cross_cache=steps.cross_cache,
            positions=steps.positions,
            encoder_input=steps.encoder_input,
            encoder_time_axis=steps.encoder_time_axis,
            **limits,
        ).write(folder)

    @contextmanager
    def served(self, on_gpu: bool, threads: int | None) -> Iterator[ServedGenerator]:
        """On a GPU it has the type that it came in. A CPU gets fp32, which is the fastest on most."""
        with serving.place(on_gpu, threads) as (device, name), user_code(f"copying {self.name} to {device}"):
            if device == "cuda" and self._on_gpu is None:
                self._on_gpu = serving.with_tensors(self._given, lambda tensor: tensor.to(device)).eval()
            module = self._on_gpu if device == "cuda" else serving.moved_to(self.module, device)
            yield ServedGenerator(name, module)
        self._on_gpu = None


@dataclass(frozen=True)
class ServedGenerator:
    name: str
    module: Any


class StepModel:
    """The `ModelSource` of one part."""

    stated = None
    formats = tuple(EXPORTERS)

    def __init__(self, whole: GenerativeModel, part: str) -> None:
        self.whole = whole
        self._part = part
        self.fingerprint = whole.fingerprint
        self.weight_files: list[str] = []
        self.served = whole.served
        self._exports: dict[str, CachedExport] = {}
        self._conditions: dict[str, list[str]] = {}

    def signature(self, first: Mapping[str, object] | None = None) -> Signature:
        return self._signature

    @cached_property
    def _signature(self) -> Signature:
        whole, steps = self.whole, self.whole.steps
        one, other = (whole.shapes(self._part, sizes) for sizes in (whole.traced_sizes(), Sizes(1, 1, 0, 1, 1)))
        inputs = {}
        for name, shape in one.items():
            is_long = name.endswith(("_ids", "_mask", "_at"))
            fixed = [size if size == again else None for size, again in zip(shape, other[name], strict=True)]
            inputs[name] = Tensor(_LONG if is_long else _FLOAT, tuple(fixed))
        state = {ENCODER: [], CROSS: list(steps.cross_cache)}.get(self._part, [CLASH + name for name in steps.cache])
        outputs = {ENCODER: ["encoded"], CROSS: []}.get(self._part, ["logits"]) + state
        return Signature(inputs, dict.fromkeys(outputs, Tensor(_FLOAT, None)), state=tuple(state))

    def signature_of_call(self, arguments: Mapping[str, object]) -> Signature:
        return self.signature()

    def eager(self, inputs: Arrays) -> dict[str, Array]:
        whole = self.whole
        with torch.no_grad():
            outputs = self._step()(whole.module, whole.tensors(inputs))
        return {name: as_array(tensor, name) for name, tensor in outputs.items()}

    def export(self, format: str, example: Arrays, spans: Mapping[str, Span], outputs: list[str]) -> Graph:
        """One export serves all shapes, so it is the same whatever the samples are."""
        if format not in self._exports:
            whole, signature = self.whole, self.signature()
            shapes = whole.shapes(self._part, whole.traced_sizes())
            tensors = whole.tensors({name: np.ones(shapes[name], one.dtype) for name, one in signature.inputs.items()})
            free = {}
            for name, tensor in signature.inputs.items():
                free[name] = [axis for axis, size in enumerate(tensor.shape or ()) if size is None]
            tracing = Tracing(whole.module, self._step(), tensors, free, list(signature.outputs), _OPSET)
            known_by = digest([whole.fingerprint.sha256, _settings(whole.module.config)])
            export = self._exports[format] = CachedExport(format, tracing, known_by, whole.folder)
            self._conditions[format] = self._limits_of(export, spans)
        return self._exports[format].graph

    def conditions(
        self, format: str, example: Arrays, spans: Mapping[str, Span], checked: Collection[Shapes]
    ) -> list[str]:
        return self._conditions[format]

    def frees_batch(self, format: str, example: Arrays) -> bool:
        return True

    def _limits_of(self, export: CachedExport, spans: Mapping[str, Span]) -> list[str]:
        """What the tracer assumed that ordinary calls do not meet, such as a length below which the model branches.

        It assumes hundreds of things that every call from `engine.model` meets, and each would cost every token time.
        """
        whole = self.whole
        traced = whole.traced_sizes()
        length = whole.most_tokens or 1 << 16
        new = min(CHUNK, length // 2)
        source = whole.most_encoder_tokens or 8 * traced.source
        ordinary = [whole.shapes(self._part, sizes) for sizes in (traced, Sizes(3, new, length - new, 2, source))]
        first_and_later = [whole.shapes(self._part, Sizes(1, 1, past, 1, traced.source)) for past in (0, 1)]

        def find() -> list[str]:
            assumed = validity.assumptions(export.program, list(export.tracing.example), ordinary)
            unmet = [one for one in assumed if not all(map(one.holds, ordinary))]
            return [conditions.admitting(one, first_and_later) for one in unmet]

        return export.conditions(str(ordinary), find)

    def sources_of_variation(self, example: Arrays) -> list[str]:
        return []

    def _step(self) -> Callable[[Any, Mapping[str, Any]], dict[str, Any]]:
        steps = self.whole.steps
        return {ENCODER: steps.encode, CROSS: steps.cross}.get(self._part, steps.decode)


def _checked(given: object) -> Any:
    model = unwrapped(given) if isinstance(given, torch.nn.Module) else given
    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        advice = "Give one, as in model=lambda: AutoModelForCausalLM.from_pretrained(NAME)."
        if hasattr(model, "merge_and_unload"):
            advice = "Give model.merge_and_unload(), which has the adapter in its weights."
        raise Problem(f"model: Generate needs one transformers model, and this is a {name}", advice)
    if not model.can_generate():
        raise Problem(
            f"model: {name} cannot generate",
            "Load it with its head, as AutoModelForCausalLM and AutoModelForSeq2SeqLM do. Or leave out run=.",
        )
    return model


def _working_copy(model: Any) -> Any:
    """In fp32 whatever the checkpoint's type, so that the references have no rounding of their own to speak of."""
    module = serving.with_tensors(model, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)
    module.generation_config.cache_implementation = None  # An engine has its own.
    if module.config._attn_implementation not in ("eager", "sdpa"):  # The others are kernels that cannot be traced.
        module.set_attn_implementation("sdpa")
    if getattr(module.config, "_experts_implementation", None) not in (None, "eager"):
        module.set_experts_implementation("batched_mm")
    return module.eval()


def _length_limit(config: Any) -> int | None:
    limits = [getattr(config, name, None) for name in _LENGTH_LIMITS]
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _stock_class(thing: object) -> str:
    """The nearest of its classes that `transformers` has, since `load()` imports no code of the user's."""
    for kind in type(thing).__mro__:
        if kind.__module__.startswith(("transformers.models.", "transformers.tokenization_utils_")):
            return kind.__name__
    raise Problem(
        f"{type(thing).__name__} is not one of transformers' own classes, so no export could load it", OWN_LOOP
    )


def _settings(config: Any) -> dict[str, Any]:
    """Without what says only where it came from. That would make a pin stale, and may name a private folder."""

    def cleaned(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in ("transformers_version", "_name_or_path")}

    return dict(json.loads(copy.deepcopy(config).to_json_string(), object_hook=cleaned))


def _save_settings(config: Any, path: Path) -> None:
    path.write_text(json.dumps(_settings(config), indent=1, sort_keys=True) + "\n", "utf-8")
