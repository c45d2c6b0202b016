"""Digests of Python values that are equal from one process to another, and a note of what each value leads to."""

from __future__ import annotations

import contextvars
import ctypes
import dis
import functools
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

Owner = tuple[str, str]
"""A module's name, and the qualified name of a class in it. That is empty for the module itself."""

_FRAMEWORKS = {"numpy", "torch", "triton", "numba", "cupy", "cuda", "jax", "jaxlib"}
_FRAMEWORKS |= {"cloudpickle", "pytest", "_pytest", "pytest_gpt", *sys.stdlib_module_names}
_RESOURCES = {"threading", "queue", "concurrent.futures.thread", "concurrent.futures.process", "torch._ops"}
"""The modules of objects whose attributes only tell how they have been used."""
_GLOBAL_ACCESS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"}
_SETTINGS = (bool, str, dict, list, set, SimpleNamespace)
CACHED = type(functools.cache(len))
_LOOKUPS = {"getattr", "globals", "vars", "__dict__"}
_IMPORTERS = {"import_module", "__import__", "modules"}


def is_framework(module: object) -> bool:
    """Whether a module of this name keeps state that is about its process, such as whether the GPU has started."""
    if not isinstance(module, str):
        return False
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # A project may have a `select.py` or a `code.py` of its own.
        file = getattr(sys.modules.get(package), "__file__", None)
        return not file or bool(file.startswith(os.path.dirname(os.__file__)))
    return package in _FRAMEWORKS


def is_installed(file: str | None) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file or "").parts)


def is_importable(module: object) -> bool:
    """False for a script, and for what a test has put in a module's place."""
    if not isinstance(module, ModuleType):
        return False
    name = vars(module).get("__name__", "")
    return name != "__main__" and sys.modules.get(name) is module and vars(module).get("__spec__") is not None


def home_of(function: FunctionType) -> str | None:
    """The module whose globals it reads. None for a lambda or a nested function, which takes its globals along."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    if "<" in function.__qualname__ or not is_importable(module) or vars(module) is not function.__globals__:
        return None
    return str(name)


def find(owner: Owner) -> Any:
    """None if it is not there."""
    module, qualified = owner
    found: Any = sys.modules.get(module)
    for name in qualified.split(".") if qualified else ():
        found = getattr(found, "__dict__", {}).get(name)
    return found


def cell_contents(cell: CellType) -> tuple[Any, ...]:
    """Empty for a variable that has no value yet."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


class Digester:
    """A module or a class counts by its name alone, and is noted in `owners`. `names` are those that code uses."""

    def __init__(self, rewritten: Collection[str]) -> None:
        """`rewritten` are the files whose asserts pytest rewrote, so that their bytecode differs between processes."""
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.owners: set[Owner] = set()
        self.imports: set[str] = set()
        """The modules that functions import when they run."""
        self.held: set[str] = set()
        """The modules that are themselves a value, so that any of their attributes could be looked up."""
        self.computes_names = False
        """Whether the project's own code looks an attribute up by a name that it may have put together."""
        self._rewritten = rewritten
        self._seen: dict[int, tuple[object, str]] = {}

    def digest(self, value: object) -> str:
        self._seen = {}
        return self._digest(value)

    def _digest(self, value: Any) -> str:
        if type(value) is str:
            self.strings.add(value)
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # Holding the value keeps its id from being used again.
            total = hashlib.sha256(str(type(value).__qualname__).encode())
            for part in self._parts(value):
                total.update(part if type(part) is bytes else self._digest(part).encode(errors="replace") + b"\0")
            self._seen[id(value)] = value, total.hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Collection[Any]:
        kind = type(value)
        if kind in (bytes, bytearray):
            return [bytes(value)]
        if kind in (list, tuple):
            return list(value)
        if kind in (dict, MappingProxyType):
            return list(value.items())
        if kind in (set, frozenset):
            return [digest.encode(errors="replace") for digest in sorted(map(self._digest, value))]
        if kind is CodeType:
            return self._of_code(value)
        if kind is FunctionType:
            return self._of_function(value)
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is property:
            return [value.fget, value.fset]
        if issubclass(kind, ModuleType):
            return self._of_module(value)
        if issubclass(kind, type):
            return self._of_class(value)
        return [kind, *_state_of(value)]

    def _of_code(self, code: CodeType) -> list[Any]:
        self.names.update(code.co_names)
        constants = self._digest(code.co_consts)
        if code.co_filename in self._rewritten and code.co_name != "<lambda>":
            return [code.co_name, code.co_firstlineno]
        return [code.co_code, code.co_names, constants.encode()]

    def _of_function(self, function: FunctionType) -> list[Any]:
        scope = function.__globals__
        if is_framework(scope.get("__name__")):
            wrapped = None if is_framework(function.__module__) else vars(function).get("__wrapped__")
            return [f"{function.__module__} {function.__qualname__}", wrapped]
        instructions = _instructions(function.__code__)
        used = {one.argval for one in instructions if one.opname in _GLOBAL_ACCESS}
        for imported in (one.argval for one in instructions if one.opname == "IMPORT_NAME"):
            self.imports.update(_meanings(imported, scope.get("__package__") or ""))
        words = {one.argval for one in instructions if isinstance(one.argval, str)}
        if words & _IMPORTERS:
            self.imports.update(words)
        if words & _LOOKUPS and not is_installed(function.__code__.co_filename):
            self.computes_names = True
        cells = [cell_contents(cell) for cell in function.__closure__ or ()]
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), cells]
        home = home_of(function)
        if home is None:
            return [*parts, {name: scope[name] for name in sorted(used) if name in scope}]
        self.owners.add((home, ""))
        self.names.update(function.__qualname__.split("."))
        if "globals" in used:
            self.held.add(home)
        return [*parts, home]

    def _of_module(self, module: ModuleType) -> list[Any]:
        name = vars(module).get("__name__", "")
        if is_importable(module):
            self.owners.add((name, ""))
            self.held.add(name)
        elif is_stand_in(module):
            return [{key: value for key, value in vars(module).items() if not key.startswith("__")}]
        return [name]

    def _of_class(self, kind: type) -> list[Any]:
        module = sys.modules.get(str(kind.__module__))
        # A native class may name its module by an alias, under which it cannot be imported.
        owner = (str(getattr(module, "__name__", kind.__module__)), kind.__qualname__)
        if is_framework(kind.__module__):
            return [" ".join(owner)]
        if is_importable(module) and find(owner) is kind:
            self.owners.add(owner)
            return [" ".join(owner), kind.__bases__]
        own = {name: value for name, value in sorted(vars(kind).items()) if is_telling(name, value)}
        return [kind.__name__, kind.__bases__, own]


def is_stand_in(module: object) -> bool:
    """Whether no import would give it. Native modules go by other names than their own, and have no `__spec__`."""
    if not isinstance(module, ModuleType):
        return True
    name = vars(module).get("__name__", "")
    file = vars(module).get("__file__")
    if is_importable(module) or is_framework(name) or name == "__main__":
        return False
    if file:
        return bool(file.endswith(".py"))
    return "." not in name


def is_telling(name: str, value: object) -> bool:
    """False for what Python itself keeps in a module or a class."""
    if name.startswith("__") and name.endswith("__"):
        return isinstance(value, FunctionType)
    return name != "_abc_impl"


def kept_setting(cached: Any) -> tuple[Any, ...]:
    """What a function under `functools.cache` keeps for a call without arguments, since a test can change that object.

    Empty if it keeps nothing, or what the other process must make for itself, such as a library or a handle.
    """
    if not cached.cache_info().currsize:
        return ()
    try:
        if inspect.signature(cached).parameters:
            return ()
        kept = cached()
        pickle.dumps(kept)
    except Exception:  # Each type refuses in its own way.
        return ()
    if isinstance(kept, _SETTINGS) or not is_framework(type(kept).__module__):
        return (kept,)
    return ()


def _state_of(value: Any) -> list[Any]:
    """What an instance holds. One that shows nothing, such as a lock, is known by its type alone."""
    kind, attributes = type(value), getattr(value, "__dict__", {})
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return [str(value.dtype), str(value.device), tuple(value.shape), flat.numpy().tobytes()]
    if isinstance(value, ctypes.CDLL):
        return [str(value._name)]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if kind is CACHED:
        return [value.__wrapped__, kept_setting(value)]
    if kind.__module__ in _RESOURCES:
        return [attributes.get("__name__"), attributes.get("_flag")]
    # A compiler's or a cache's wrapper counts as the function inside it, whatever it has compiled so far.
    if is_framework(kind.__module__) and kind is not functools.partial:
        if "__wrapped__" in attributes:
            return [attributes["__wrapped__"]]
        if kind.__module__.startswith("triton") and "fn" in attributes:
            return [attributes["fn"], attributes.get("configs")]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Each type refuses in its own way.
        return [dict(attributes)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__module__", None), dict(attributes)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With those of the functions inside it."""
    found = list(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += _instructions(constant)
    return found


def _meanings(imported: str, package: str) -> Iterator[str]:
    """The modules that an import in this package could name, be it absolute or relative."""
    yield from (imported, imported.partition(".")[0])
    while package:
        yield f"{package}.{imported}".rstrip(".")
        package = package.rpartition(".")[0]
