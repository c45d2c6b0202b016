"""Digests that stay the same across machines, Python versions and reformatting."""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import inspect
import json
import os
import textwrap
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array


def digest(value: object) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def arrays_digest(arrays: Mapping[str, Array]) -> str:
    """SHA-256 of names, types, shapes and values, in any key order and memory layout."""
    total = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        if array.dtype.kind in "OSU":
            total.update(json.dumps([name, "string", array.shape]).encode())
            total.update(json.dumps([str(item) for item in array.flat]).encode())
        else:
            total.update(json.dumps([name, array.dtype.name, array.shape]).encode())
            total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def function_name(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def plain(value: object) -> str | None:
    """The text of a number, a string or a nest of them; None for anything that differs from run to run."""
    if isinstance(value, np.generic):
        return plain(value.item())
    if isinstance(value, enum.Enum):
        return plain(value.name)
    if isinstance(value, str) and os.path.isabs(value):  # It differs from machine to machine.
        return None
    if value is None or isinstance(value, bool | int | float | str | bytes | slice | range):
        return repr(value)
    if not isinstance(value, list | tuple | set | frozenset | Mapping):
        return None
    items = value.items() if isinstance(value, Mapping) else value
    texts = [plain(item) for item in items]
    if None in texts:
        return None
    if isinstance(value, list | tuple):
        return str(texts)
    return str(sorted(map(str, texts)))  # The order of a set or a mapping means nothing.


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
        if not code:
            return ""
        return _bytecode(code)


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
