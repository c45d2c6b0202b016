"""Inductor's knobs: the installed PyTorch's own settings, of which `promising.py` marks those worth a build."""

from __future__ import annotations

import operator
import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_gpt.backends.inductor import undocumented
from pytest_gpt.backends.inductor.promising import PROMISING
from pytest_gpt.core.routes import Knob, KnobValues

PREFIX = "-inductor:"
CUDA_GRAPH = "-cuda:graph"
TIMING = tuple(
    PREFIX + name
    for name in ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "benchmark_fusion", "benchmark_kernel")
)
"""The switches with which a build times kernels even on a CPU."""

_NOT_FOR_A_ROUTE = re.compile(
    r"^(_|TYPE_CHECKING|trace\.|test_configs\.|aot_inductor_mode\.|triton\.cudagraph|aot_inductor\.package)"
    r"|TESTING_ONLY|vec_isa_ok|_pass$(?<!gemm_pass)|_dir$|path$"
)
"""Debugging, functions, places, the package's own form, CUDA graphs, which AOTInductor leaves to its caller, and a
setting that is read once for the whole process."""
_PATTERNS = {int: r"-?\d{1,18}", float: r"-?\d+(\.\d*)?(e-?\d+)?", str: ".+"}


def offered(kind: str) -> dict[str, Knob]:
    from torch._inductor import config, list_options

    low = ("fp16", "bf16") if kind == "cuda" else ("bf16",)
    knobs = {"-precision": Knob("fp32", ("fp32", "fp16", "bf16"), "The type that products run in.", promising=low)}
    if kind == "cuda":
        knobs[CUDA_GRAPH] = Knob.switch(False, "Run the engine as a captured CUDA graph.", promising=True)
    for name in list_options():
        if _NOT_FOR_A_ROUTE.search(name):
            continue
        default = operator.attrgetter(name)(config)
        knob = _knob(default, undocumented.annotation(name), PROMISING[kind], name)
        if knob:
            knobs[PREFIX + name] = knob
    return knobs


def configs(route: KnobValues, knobs: Mapping[str, Knob]) -> dict[str, Any]:
    """The route's `inductor_configs`: each setting that it changes, as a Python value."""
    changed = {}
    for knob, text in route.items():
        if knob.startswith(PREFIX) and text != knobs[knob].default:
            name = knob.removeprefix(PREFIX)
            changed[name] = _value(text, _members(undocumented.annotation(name)))
    return changed


def _knob(default: object, annotation: object, marked: Mapping[str, tuple[str, str]], name: str) -> Knob | None:
    """The knob for one of Inductor's settings. None if a route cannot spell its values, as with a list."""
    members = _members(annotation)
    usual = _spelled(default)
    if not isinstance(default, bool | int | float | str | None) or not re.fullmatch(r"[^\s\[\]|]+", usual):
        return None
    values, text = marked.get(name, ("", ""))
    promising = tuple(value for value in values.split() if value != usual)
    if members == [True, False]:
        return replace(Knob.switch(bool(default), text), native=True, promising=promising)
    spelled = [_spelled(member) for member in members if not isinstance(member, type)]
    patterns = [_PATTERNS[member] for member in members if member in _PATTERNS]
    if patterns:
        return Knob(usual, (), text, "|".join([*patterns, *map(re.escape, spelled)]), native=True, promising=promising)
    allowed = tuple(dict.fromkeys([usual, *spelled]))
    if len(allowed) == 1:
        return None
    return Knob(usual, allowed, text, native=True, promising=promising)


def _members(annotation: Any) -> list[Any]:
    """The types and the single values that an annotation allows."""
    if annotation is bool:
        return [True, False]
    origin = typing.get_origin(annotation)
    if origin is typing.Literal:
        return list(typing.get_args(annotation))
    if getattr(origin, "__name__", "") in ("Union", "UnionType"):
        members = []
        for part in typing.get_args(annotation):
            members += _members(part)
        return members
    if annotation is type(None):
        return [None]
    if annotation in _PATTERNS:
        return [annotation]
    return []


def _spelled(value: object) -> str:
    """A setting's value as a route spells it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)


def _value(text: str, members: list[Any]) -> Any:
    """The reverse of `_spelled`, for a setting that allows these `members`."""
    for member in members:
        if not isinstance(member, type) and _spelled(member) == text:
            return member
    for number in (int, float):
        if number in members:
            with suppress(ValueError):
                return number(text)
    return text
