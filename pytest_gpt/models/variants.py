"""The `model=` keyword, in each of its forms."""

from __future__ import annotations

import copy
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, reason, undeclared, user_code
from pytest_gpt.data.paths import Paths
from pytest_gpt.models import outline
from pytest_gpt.models.onnx.model import OnnxModel
from pytest_gpt.models.opaque import OpaqueFile
from pytest_gpt.models.source import ONNX, ModelSource, Traced
from pytest_gpt.store.pin import Outline

_FORMS = "Give an ONNX path, a ModelProto, a module, an ExportedProgram, a function that returns one, or a dict."


def load_variants(
    declared: object, paths: Paths, known: Mapping[str, Outline], formats: Sequence[str]
) -> dict[str, ModelSource]:
    """The models by variant name. The first is the reference.

    `known` has the pin's outlines, and `formats` are those that the backend takes.
    """
    if declared is None:
        raise undeclared("no model is declared", "model", '"model.onnx"')
    declared = _called(declared)
    if not isinstance(declared, Mapping):
        declared = {"default": declared}
    if not declared:
        raise Problem("model: the dict of variants is empty", _FORMS)
    for name in declared:
        if not isinstance(name, str) or not re.fullmatch(r"[^\s\[\]|]+", name):
            raise Problem(
                f"model: {name!r} cannot name a variant in a route", 'Use text without spaces, "[", "]" or "|".'
            )
    forms: dict[Any, Any] = {}  # Shared, so that a module is called in the way that was found for the reference.
    models = {}
    for name, variant in declared.items():
        models[name] = _model(_called(variant), paths, known.get(name), formats, forms)
    return models


def generative_steps(declared: object, scratch: Path) -> Mapping[str, ModelSource]:
    """The `model=` of a `Generate` guard, as a model for each of its parts."""
    if declared is None:
        raise undeclared("no model is declared", "model", "lambda: AutoModelForCausalLM.from_pretrained(NAME)")
    model = _called(declared)
    try:
        from pytest_gpt.models.generation.source import GenerativeModel
    except ImportError as error:
        raise Problem(
            f"run: Generate needs PyTorch and transformers 5: {reason(error)}",
            'Install them with: pip install "pytest-gpt[generate]"',
        ) from None
    return GenerativeModel(model, Path(tempfile.mkdtemp(prefix="model-", dir=scratch))).parts


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # It is slow to import, and whoever has a module has imported it.
    return torch is not None and isinstance(value, torch.nn.Module | torch.export.ExportedProgram)


def _called(declared: object) -> object:
    """What the user's function returns, if `declared` is one. A module is callable too, but is the model itself."""
    if not callable(declared) or _is_module(declared):
        return declared
    with user_code(f"model: {function_name(declared)}()"):
        return declared()


def _model(
    declared: object, paths: Paths, known: Outline | None, formats: Sequence[str], forms: dict[Any, Any]
) -> ModelSource:
    if isinstance(declared, Traced) and not _is_module(declared):  # One of `generative_steps`.
        return cast(ModelSource, declared)
    if isinstance(declared, str | os.PathLike):
        path = paths.resolve(os.fspath(declared))
        suffix = path.suffix.lower().removeprefix(".")
        if suffix != ONNX and suffix in formats:
            return OpaqueFile(path, paths.shown(path), suffix)
        if ONNX not in formats and suffix != ONNX:
            raise Problem(f"model: this backend cannot build from {paths.shown(path)}", f"Give a .{formats[0]} file.")
        return OnnxModel(path, paths.shown(path), known)
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=paths.scratch))
    if "onnx" in sys.modules and isinstance(declared, sys.modules["onnx"].ModelProto):
        from pytest_gpt.models.onnx import onnx_files

        model = copy.deepcopy(declared)
        onnx_files.weight_files(model, paths.base, "the ModelProto")
        onnx_files.load_weights(model, paths.base, "the ModelProto")
        onnx_files.save(model, folder / "model.onnx")
        return OnnxModel(folder / "model.onnx", "ModelProto", known)
    if _is_module(declared):
        from pytest_gpt.models.torch.model import TorchModel

        pinned = outline.signature(known) if known else None
        return TorchModel(declared, folder, forms, pinned)
    raise Problem(f"model: a {type(declared).__name__} is not a model", _FORMS)


def share_nests(models: Iterable[ModelSource]) -> None:
    """Let each module among these take a cache object that another has returned."""
    modules = [model for model in models if hasattr(model, "nests")]
    for module in modules:
        module.nests = modules[0].nests
