"""Digests that stay the same across machines, Python versions and reformatting."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import json
import textwrap
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import numpy as np

from pytest_gpt.core.metrics import Array


def digest(value: object) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def arrays_digest(arrays: Mapping[str, Array]) -> str:
    """SHA-256 of names, types, shapes and values, in any key order and memory layout."""
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        text = array.dtype.kind in "OSU"
        total.update(json.dumps([name, "string" if text else array.dtype.name, array.shape]).encode())
        if text:
            total.update(json.dumps([str(item) for item in array.flat]).encode())
        else:
            total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def function_id(function: Callable[..., Any]) -> str:
    """`name@digest`, where the digest covers the source and the plain values bound to the function."""
    return f"{function_name(function)}@{digest(_function_parts(function))[:12]}"


def plain(value: object) -> str | None:
    """The text of a number, a string or a nest of them; None for anything that has no stable text."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, list | tuple):
        parts = [plain(item) for item in value]
        return None if None in parts else str(parts)
    return None


def source_of(thing: Any) -> str:
    """The syntax tree of a function or class, without comments, docstrings or layout. Empty if it has no source."""
    try:
        if getattr(thing, "__name__", "") != "<lambda>":
            return _dump(ast.parse(textwrap.dedent(inspect.getsource(thing))))
        # For a lambda, getsource gives whole lines of the expression around it.
        tree = ast.parse("".join(inspect.findsource(thing)[0]))
        line = thing.__code__.co_firstlineno
        return " ".join(_dump(node) for node in ast.walk(tree) if isinstance(node, ast.Lambda) and node.lineno == line)
    except (OSError, TypeError, SyntaxError):
        code = getattr(thing, "__code__", None)
        return _bytecode(code) if code else ""


def _function_parts(function: Any) -> list[object]:
    if isinstance(function, functools.partial):
        bound = {name: plain(value) for name, value in function.keywords.items()}
        return [_function_parts(function.func), [plain(value) for value in function.args], bound]
    if not inspect.isroutine(function):
        settings = {name: plain(value) for name, value in getattr(function, "__dict__", {}).items()}
        return [source_of(type(function)), settings]
    captured = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    defaults = [
        *(getattr(function, "__defaults__", None) or ()),
        *(getattr(function, "__kwdefaults__", None) or {}).values(),
    ]
    # A captured list is more often a log of calls than a setting.
    constants = {name: plain(value) for name, value in captured.items() if not isinstance(value, list)}
    return [source_of(function), constants, [plain(value) for value in defaults]]


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(item) if isinstance(item, CodeType) else plain(item) for item in code.co_consts]
    return str([code.co_code.hex(), code.co_names, constants])


def _dump(node: object) -> str:
    # ast.dump is not stable: Python versions differ in the empty fields that they have and show.
    if isinstance(node, list):
        return "[" + ",".join(_dump(item) for item in node if not _is_docstring(item)) + "]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value is not None and value != [])
    return f"{type(node).__name__}({','.join(fields)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
