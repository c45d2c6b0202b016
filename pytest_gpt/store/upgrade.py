"""How pins of format 1 differ from today's. Nothing else knows that format, and no new pin needs this code.

They lack keys, whose defaults in `Pin` stand for them. They have no seal. And they know a function by a digest of its
source and of the values bound to it, which must stay as it is to the byte.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from pytest_gpt.core.identity import arrays_digest, digest, function_name, plain, source_of
from pytest_gpt.limits.accuracy.rules import Rule
from pytest_gpt.limits.accuracy.tolerance import RuleSpec
from pytest_gpt.store.pin import Pin

_MOST_DEPTH = 6
_CHANGING = r"\.(append|extend|insert|add|update|setdefault|pop|clear)\(|(\[.*\])?\s*[-+]=|\[.*\]\s*=(?!=)"


def _is_format_1(pin: Pin) -> bool:
    return pin.document.get("format") == 1


def predates_seals(pin: Pin) -> bool:
    """Such a pin needs no seal, and may have keys that nobody knows."""
    return _is_format_1(pin)


def knows_module_outputs(pin: Pin) -> bool:
    """Whether a module that moves by more than rounding makes it stale. If not, only the tolerance counts."""
    return not _is_format_1(pin)


def rules_by_source(pin: Pin, rules: Sequence[Rule]) -> list[RuleSpec] | None:
    """Today's rules as this pin would have stored them. None if it knows functions by their probes."""
    return list(map(_spec, rules)) if _is_format_1(pin) else None


def know_functions_alike(old: Pin, new: Pin) -> bool:
    """Whether what the two hold of their functions can be compared: two digests, or probes of the same references."""
    if _is_format_1(old) or _is_format_1(new):
        return _is_format_1(old) and _is_format_1(new)
    return (old.references, old.matched.accuracy.probed) == (new.references, new.matched.accuracy.probed)


def _spec(rule: Rule) -> RuleSpec:
    t, named = rule.tolerance, rule.spec()
    return replace(
        named,
        metric=function_id(t.metric) if callable(t.metric) else named.metric,
        on=t.on and function_id(t.on),
        scores=function_id(t.scores) if callable(t.scores) else t.scores,
    )


def function_id(function: Callable[..., Any]) -> str:
    """`name@digest`, where the digest covers the source and the values bound to the function."""
    return f"{function_name(function)}@{digest(_function_parts(function))[:12]}"


def _function_parts(function: Any, depth: int = 0) -> list[object]:
    if isinstance(function, functools.partial):
        return [_function_parts(function.func, depth), _bound([function.args, function.keywords], depth)]
    if inspect.ismethod(function):
        return [_function_parts(function.__func__, depth), _bound(function.__self__, depth)]
    if not inspect.isroutine(function):
        return [source_of(type(function)), _settings(function, depth)]
    captured = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    defaults = [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    constants = {name: _bound(value, depth) for name, value in captured.items() if not _changes(function, name)}
    return [source_of(function), constants, [_bound(value, depth) for value in defaults]]


def _bound(value: Any, depth: int) -> object:
    """What a value that is bound to a function adds to its digest."""
    if depth == _MOST_DEPTH or inspect.ismodule(value):
        return None
    if hasattr(value, "detach") and not inspect.isclass(value):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        return arrays_digest({"": value})
    if isinstance(value, list | tuple):
        return [_bound(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {str(plain(key)): _bound(item, depth + 1) for key, item in value.items()}
    if (text := plain(value)) is not None:
        return text
    if _is_installed(value) or inspect.isclass(value):  # Its source and state change with its package's version.
        return function_name(value)
    return _function_parts(value, depth + 1) if callable(value) else _settings(value, depth + 1)


def _settings(owner: object, depth: int) -> dict[str, object]:
    names = getattr(owner, "__dict__", None) or getattr(owner, "__slots__", ())
    kept = [name for name in names if not _changes(type(owner), f"self.{name}")]
    return {name: _bound(getattr(owner, name, None), depth) for name in kept}


def _changes(code: Any, name: str) -> bool:
    """Whether this function or class writes to the name, which makes it a log, a count or a cache and no setting."""
    try:
        return bool(re.search(rf"\b{re.escape(name)}({_CHANGING})", inspect.getsource(code)))
    except (OSError, TypeError):
        return False


def _is_installed(value: object) -> bool:
    if isinstance(value, functools.partial | SimpleNamespace):
        return False
    home = inspect.getmodule(value if inspect.isroutine(value) else type(value))
    return home is not None and (
        home.__name__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
        or "-packages" in (getattr(home, "__file__", None) or "")
    )
