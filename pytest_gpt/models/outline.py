"""A pin's outline of a model. It spares a plain check from parsing ONNX, and tells an export's user what it takes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pytest_gpt.core.identity import digest
from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.store import files
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.store.pin import Outline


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
