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
    """The outline of the model that has this digest, this signature and these weight files."""
    inputs = [_text(name, tensor) for name, tensor in signature.inputs.items()]
    outputs = [_text(name, tensor) for name, tensor in signature.outputs.items()]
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
    inputs = dict(map(_tensor, outline.inputs))
    outputs = dict(map(_tensor, outline.outputs))
    return Signature(
        inputs, outputs, constants=outline.constants, optional=outline.optional, state=tuple(outline.state)
    )


def valid_shapes(pin: Pin, part: str = "") -> ValidShapes | None:
    """The shapes for which the pin's engine is valid. None unless it is built from a module."""
    matched = pin.matched
    if part:
        matched = pin.of_part(part).matched
    outline = pin.outlines.get(matched.reference)
    if outline and outline.conditions_seal:
        return ValidShapes(outline.conditions, _WIDEN)
    if _is_module_of_earlier_release(pin, part, matched.reference):
        return _checked_shapes(pin, part, outline)
    return None


def _is_module_of_earlier_release(pin: Pin, part: str, reference: str) -> bool:
    """Guess whether a pin or export that holds no conditions was built from a module all the same.

    This exists only to read what version 0.2.0 and earlier stored, which does not say what kind of model it had.
    A module's pin of today always holds conditions, and never comes here. Nothing new may rely on the guess.
    """
    if pin.built_route is None:  # The user built the engine.
        return False
    variant = routes.within(part, pin.built_route).get("-model", "")
    name = routes.of_part(part, variant)
    if name not in pin.matched.model:
        name = reference
    # A module goes by its class's name, where a file goes by its path.
    called = pin.matched.model[name].name
    if not called.isidentifier() or called == "ModelProto":
        return False
    if name not in pin.outlines:
        return True
    # A file's path may look like a class's name, but a module states no shapes for its outputs.
    outputs = signature(pin.outlines[name]).outputs
    return all(tensor.shape is None for tensor in outputs.values())


def _checked_shapes(pin: Pin, part: str, outline: Outline | None) -> ValidShapes:
    """Hold the engine of an earlier release to the shapes that it was checked on, for want of its conditions."""
    spans = routes.within(part, pin.matched.shapes)
    if outline and len(spans) < len(outline.inputs):  # Of a loop, only declared shapes were stored.
        warnings.warn(f"The shapes for which {part or 'this engine'} is valid are not known. {_PIN_ANEW}", stacklevel=3)
    return ValidShapes(within(spans), _PIN_ANEW)


def _seal(sha256: str, outline: Outline) -> str:
    """A digest that ties the outline to its model, so that a change to either is noticed."""
    return digest([sha256, outline.inputs, outline.outputs, outline.weights])[:16]


def _text(name: str, tensor: Tensor) -> str:
    """An input or output as a pin holds it: `float32[?,32] x`, with `[*]` for an unknown rank."""
    sizes = "*"
    if tensor.shape is not None:
        sizes = ",".join("?" if size is None else str(size) for size in tensor.shape)
    return f"{tensor.dtype.name}[{sizes}] {name}"


def _tensor(text: str) -> tuple[str, Tensor]:
    """The inverse of `_text`."""
    kind, name = text.split("] ", 1)
    dtype, sizes = kind.split("[")
    shape = None
    if sizes != "*":
        shape = tuple(None if size == "?" else int(size) for size in sizes.split(",") if size)
    return name, Tensor(dtype_named(dtype), shape)
