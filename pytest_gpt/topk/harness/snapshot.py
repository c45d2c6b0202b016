"""A kernel as the test set it up, and how another process is brought to the same state.

That process imports the kernel's modules afresh, which loses every patch. So both take a digest of each attribute of a
module or a class that the kernel's code can reach. Those that differ are sent over, and the digests are compared again.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from pytest_gpt.core.problem import reason
from pytest_gpt.topk.harness import digests
from pytest_gpt.topk.harness.digests import Digester, Owner

Slot = tuple[Owner, str]
"""An attribute of a module or a class."""

KERNEL: Slot = (("", ""), "the kernel itself")
_MODULES: Owner = ("sys", "modules")


class Unsendable(Exception):
    def __init__(self, slot: Slot, error: Exception) -> None:
        super().__init__(reason(error))
        self.slot = slot


def spelled(slot: Slot) -> str:
    owner, name = slot
    return ".".join(part for part in (*owner, name) if part)


@dataclass(frozen=True)
class Reach:
    """The part of a process that a kernel can read."""

    owners: list[Owner]
    names: set[str]
    stand_ins: list[str]
    """The entries of `sys.modules` that no import would give."""
    rewritten: set[str]

    def values(self) -> dict[Slot, Any]:
        found = {(_MODULES, name): sys.modules[name] for name in self.stand_ins if name in sys.modules}
        for owner in self.owners:
            for name, value in list(getattr(digests.find(owner), "__dict__", {}).items()):
                if self._is_read(owner, name, value):
                    found[owner, name] = value
        return found

    def _is_read(self, owner: Owner, name: str, value: object) -> bool:
        if digests.is_framework(owner[0]):
            return name in self.names and not name.startswith("__") and (callable(value) or type(value) is ModuleType)
        return digests.is_telling(name, value) and (name in self.names or name.startswith("__"))


class Snapshot:
    """The side of the test's process."""

    def __init__(self, kernel: Callable[..., Any]) -> None:
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        rewritten = {module.get("__file__", "") for module in modules if "@pytest_ar" in module}
        digester = Digester(rewritten)
        digester.names.add("forward")  # PyTorch calls it.
        digester.owners.add(("builtins", ""))
        self.digests: dict[Slot, str] = {}
        self._values: dict[Slot, Any] = {}
        new: dict[Slot, Any] = {KERNEL: kernel}
        while new:
            self._values |= new
            self.digests |= {slot: digester.digest(value) for slot, value in new.items()}
            self.reach = _reach(digester, rewritten)
            new = {slot: value for slot, value in self.reach.values().items() if slot not in self._values}

    def differences(self, theirs: dict[Slot, str]) -> list[Slot]:
        return sorted(slot for slot in {*self.digests, *theirs} if self.digests.get(slot) != theirs.get(slot))

    def patch(self, theirs: dict[Slot, str]) -> bytes:
        """What `Copy.apply` needs, in a process that has these digests. One pickle keeps shared objects shared."""
        differing = self.differences(theirs)
        same = {id(value): slot for slot, value in self._values.items() if slot not in differing}
        changed = {slot: self._values[slot] for slot in differing if slot in self._values}
        deleted = [slot for slot in differing if slot not in self._values]
        try:
            return _Pickler.dumps((changed, deleted), same)
        except Exception as whole:  # Each type refuses in its own way.
            for slot, value in changed.items():
                try:
                    _Pickler.dumps(value, same)
                except Exception as error:
                    raise Unsendable(slot, error) from None
            raise Unsendable(KERNEL, whole) from None


def _reach(digester: Digester, rewritten: set[str]) -> Reach:
    stand_ins = []
    for name in sorted(digester.imports & sys.modules.keys()):
        if digests.is_stand_in(sys.modules[name]):
            stand_ins.append(name)
        else:
            digester.digest(sys.modules[name])
    if digester.computes_names:
        # Any string may then be a name, and any attribute of a module of the project may be meant.
        digester.names.update(digester.strings)
        for name in digester.held:
            attributes = vars(sys.modules[name])
            if not digests.is_framework(name) and not digests.is_installed(attributes.get("__file__")):
                digester.names.update(attributes)
    return Reach(sorted(digester.owners), set(digester.names), stand_ins, rewritten)


class Copy:
    """The side of the other process."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self.kernel: Any = None
        for module, _ in reach.owners:
            importlib.import_module(module)

    def digests(self) -> dict[Slot, str]:
        digester = Digester(self._reach.rewritten)
        values = self._reach.values() | {KERNEL: self.kernel}
        return {slot: digester.digest(value) for slot, value in values.items()}

    def apply(self, patch: bytes) -> None:
        changed, deleted = _Unpickler(patch, self._reach.values()).load()
        self.kernel = changed.pop(KERNEL)
        for owner, name in deleted:
            delattr(digests.find(owner), name)
        # In order, so that a class is in its module before it gets its attributes.
        for (owner, name), value in changed.items():
            if owner == _MODULES:
                sys.modules[name] = value
            else:
                setattr(digests.find(owner), name, value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickle sends a function by its name, and in the other process that name is the unpatched function."""

    _same: dict[int, Slot]

    @classmethod
    def dumps(cls, value: object, same: dict[int, Slot]) -> bytes:
        """`same` tells where the other process has its own equal of an object, by that object's id."""
        file = io.BytesIO()
        pickler = cls(file)
        pickler._same = same
        pickler.dump(value)
        return file.getvalue()

    def persistent_id(self, value: object) -> Slot | None:
        return self._same.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ctypes.CDLL):
            raise TypeError("a loaded library belongs to its process")
        if type(value) is CodeType:  # cloudpickle drops the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is digests.CACHED:
            return _cached, (value.__wrapped__, value.cache_parameters(), list(digests.kept_setting(value)))
        if type(value) is ModuleType and digests.is_stand_in(value):
            attributes = {name: held for name, held in vars(value).items() if name != "__builtins__"}
            return ModuleType, (value.__name__,), attributes
        if type(value) is FunctionType and not digests.is_framework(value.__globals__.get("__name__")):
            home = digests.home_of(value)
            attributes = {name: getattr(value, name) for name in _OF_A_FUNCTION}
            if home:
                cells = [digests.cell_contents(cell) for cell in value.__closure__ or ()]
                return _function, (value.__code__, home), (attributes, cells), None, None, _fill
            # No name leads to a twin, so cloudpickle sends that whole, with its globals.
            twin = FunctionType(value.__code__, value.__globals__, closure=value.__closure__)
            for name, attribute in attributes.items():
                setattr(twin, name, attribute)
            return super().reducer_override(twin)
        if type(value) is ModuleType and digests.is_importable(value):
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


_OF_A_FUNCTION = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")


def _function(code: CodeType, home: str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(home)), closure=cells)


def _fill(function: FunctionType, state: tuple[dict[str, Any], list[Collection[Any]]]) -> None:
    """A step of its own, since a function's closure can hold the function."""
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, contents in zip(function.__closure__ or (), cells, strict=True):
        for value in contents:
            cell.cell_contents = value


def _cached(function: Callable[..., Any], parameters: dict[str, Any], kept: list[Any]) -> Any:
    """The function under a new cache, which starts with the result in `kept`, if there is one."""

    def call(*arguments: Any, **named: Any) -> Any:
        if kept:
            return kept.pop()
        return function(*arguments, **named)

    cached = functools.update_wrapper(functools.lru_cache(**parameters)(call), function)
    if kept:
        cached()
    return cached


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, own: dict[Slot, Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._own = own

    def persistent_load(self, slot: Slot) -> Any:
        return self._own[slot]
