"""A pin's outline of a model. It spares a plain check from parsing ONNX, and tells an export's user what it takes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_gpt.core import files, routes
from pytest_gpt.core.identity import digest
from pytest_gpt.data.conditions import ValidShapes, within
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.store.pin import Outline, Pin

_WIDEN = "The module's export holds for no other shapes. To serve this one, add such samples and tune again."
_PIN_ANEW = "An earlier release pinned it without PyTorch's range of shapes. Tune and export it again to get that."


def of(sha256: str, signature: Signature, weights: list[str]) -> Outline:
    inputs, outputs = ([_text(*entry) for entry in side.items()] for side in (signature.inputs, signature.outputs))
    unsealed = Outline(inputs, outputs, weights, "", signature.constants, signature.optional)
    return replace(unsealed, seal=_seal(sha256, unsealed))


def recall(outline: Outline, folder: Path, sha256: Callable[[list[str]], str]) -> tuple[Signature, list[str]] | None:
    """The signature and the weight files, unless the model or its outline has changed.

    `sha256` gives the model's digest, were these its weight files.
    """
    with suppress(OSError, ValueError, TypeError, AttributeError):
        whole = all(files.stays_inside(name) and (folder / name).is_file() for name in outline.weights)
        if whole and outline.seal == _seal(sha256(outline.weights), outline):
            return signature(outline), outline.weights
    return None


def signature(outline: Outline) -> Signature:
    inputs, outputs = (dict(map(_tensor, side)) for side in (outline.inputs, outline.outputs))
    return Signature(inputs, outputs, constants=outline.constants, optional=outline.optional)


def valid_shapes(pin: Pin, part: str = "") -> ValidShapes | None:
    """Those of the pin's engine, if it is built from a module.

    An earlier release stored no conditions. Its engine is held to the shapes that it was checked on.
    """
    reference = (pin.of_part(part) if part else pin).matched.reference
    outline = pin.outlines.get(reference)
    if outline and outline.conditions_seal:
        return ValidShapes(outline.conditions, _WIDEN)
    if not _is_from_a_module(pin, part, reference):
        return None
    spans = routes.within(part, pin.matched.shapes)
    if outline and len(spans) < len(outline.inputs):  # Of a loop, only declared shapes were stored.
        warnings.warn(f"The shapes for which {part or 'this engine'} is valid are not known. {_PIN_ANEW}", stacklevel=2)
    return ValidShapes(within(spans), _PIN_ANEW)


def _is_from_a_module(pin: Pin, part: str, reference: str) -> bool:
    """A module goes by its class's name, where a file has a path, and it states no shapes for its outputs."""
    if pin.built_route is None:
        return False
    variant = routes.within(part, routes.parse_route(pin.built_route)).get("-model", "")
    name = routes.of_part(part, variant)
    if name not in pin.matched.model:
        name = reference
    outputs = signature(pin.outlines[name]).outputs if name in pin.outlines else {}
    return pin.matched.model[name].name.isidentifier() and all(tensor.shape is None for tensor in outputs.values())


def _seal(sha256: str, outline: Outline) -> str:
    return digest([sha256, outline.inputs, outline.outputs, outline.weights])[:16]


def _text(name: str, tensor: Tensor) -> str:
    shape = "*" if tensor.shape is None else ",".join("?" if size is None else str(size) for size in tensor.shape)
    return f"{tensor.dtype.name}[{shape}] {name}"


def _tensor(text: str) -> tuple[str, Tensor]:
    kind, name = text.split("] ", 1)
    dtype, sizes = kind.split("[")
    shape = None if sizes == "*" else tuple(None if s == "?" else int(s) for s in sizes.split(",") if s)
    return name, Tensor(dtype_named(dtype), shape)
