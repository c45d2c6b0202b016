"""Digests that stay the same across machines, Python versions and reformatting."""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import inspect
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np

from pytest_gpt.core.metrics import Array

_MOST_DEPTH = 6
_CHANGING = r"\.(append|extend|insert|add|update|setdefault|pop|clear)\(|(\[.*\])?\s*[-+]=|\[.*\]\s*=(?!=)"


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
    """`name@digest`, where the digest covers the source and the values bound to the function."""
    return f"{function_name(function)}@{digest(_function_parts(function))[:12]}"


def plain(value: object) -> str | None:
    """The text of a number, a string or a nest of them; None for anything that differs from run to run."""
    if isinstance(value, np.generic | enum.Enum):
        return plain(value.item() if isinstance(value, np.generic) else value.name)
    if isinstance(value, str) and os.path.isabs(value):
        return None
    if value is None or isinstance(value, bool | int | float | str | bytes | slice | range):
        return repr(value)
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        parts = [plain(item) for item in (value.items() if isinstance(value, Mapping) else value)]
        return None if None in parts else str(parts if isinstance(value, list | tuple) else sorted(map(str, parts)))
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
