"""The `model=` keyword, in each of its forms."""

from __future__ import annotations

import copy
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.inputs.model import Model, OnnxModel, Places
from pytest_gpt.store.pin import Outline

_FORMS = "Give an ONNX path, a ModelProto, a torch.nn.Module, a function that returns one, or a dict of them by name."


def load_variants(declared: object, places: Places, known: Mapping[str, Outline]) -> dict[str, Model]:
    """The models by variant name. The first is the reference."""
    if declared is None:
        raise Problem("no model is declared", 'Add model="model.onnx" to the marker, or define a trt_model fixture.')
    declared = _called(declared)
    if not isinstance(declared, Mapping):
        return {"default": _model(declared, places, places.scratch / "model", known.get("default"))}
    if not declared:
        raise Problem("model: the dict of variants is empty", _FORMS)
    for name in declared:
        if not isinstance(name, str) or not re.fullmatch(r"[^\s\[\]|]+", name):
            raise Problem(
                f"model: {name!r} cannot name a variant in a route", 'Use text without spaces, "[", "]" or "|".'
            )
    return {
        name: _model(_called(variant), places, places.scratch / f"model-{index}", known.get(name))
        for index, (name, variant) in enumerate(declared.items())
    }


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _called(declared: object) -> object:
    if not callable(declared) or _is_module(declared):
        return declared
    with user_code(f"model: {function_name(declared)}()"):
        return declared()


def _model(declared: object, places: Places, folder: Path, known: Outline | None) -> Model:
    if isinstance(declared, str | os.PathLike):
        path = places.resolve(os.fspath(declared))
        return OnnxModel(path, places.shown(path), known)
    folder.mkdir()
    if "onnx" in sys.modules and isinstance(declared, sys.modules["onnx"].ModelProto):
        from pytest_gpt.inputs import onnx_files

        model = copy.deepcopy(declared)
        onnx_files.weight_files(model, places.base, "the ModelProto")
        onnx_files.load_weights(model, places.base, "the ModelProto")
        onnx_files.save(model, folder / "model.onnx")
        return OnnxModel(folder / "model.onnx", "ModelProto", known)
    if _is_module(declared):
        from pytest_gpt.inputs.torch_model import TorchModel

        return TorchModel(declared, folder)
    raise Problem(f"model: a {type(declared).__name__} is not a model", _FORMS)
