"""What a module keeps from one call for the next. An engine keeps nothing."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from pytest_gpt.models.torch.writes import contents, is_unchanged

_PYTORCHS_OWN = frozenset(vars(torch.nn.Module()))


class Memory:
    """A module's buffers and attributes, as they were before its first call."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._first = self._copied(self._values())
        self._first_places = self._places()
        self._contents = _all_contents(self._first)
        self._checksums: dict[str, int] = {}
        self._versions: list[tuple[int, int]] = []
        self._looks = 0

    def changed(self) -> list[str]:
        """The buffers and attributes that hold something else now, in words such as `the buffer blocks.0.mean`."""
        now = _all_contents(self._values())
        return [name for name in {**now, **self._contents} if not _is_same(now.get(name), self._contents.get(name))]

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Give the module its first buffers and attributes, and its present ones again afterwards."""
        first = self._copied(self._first)
        kept = []
        for submodule in self._module.modules():
            for store in (vars(submodule), submodule._buffers):
                kept.append((store, dict(store)))
        try:
            for store, key in self._places().values():
                store.pop(key, None)
            for name, (store, key) in self._first_places.items():
                store[key] = first[name]
            yield
        finally:
            # In their own order, which is part of the module's digest.
            for store, content in kept:
                store.clear()
                store.update(content)

    def moving_parameters(self) -> list[str]:
        """The parameters whose values differ from those at the first look, in words.

        That look comes after a call, so a mask that each call applies again is no change. Reading all weights is slow,
        so after two looks it is done only if PyTorch has counted a write.
        """
        parameters = dict(self._module.named_parameters())
        versions = [(id(weight), _writes_counted(weight)) for weight in parameters.values()]
        self._looks += 1
        if self._looks > 2 and versions == self._versions:
            return []
        self._versions = versions
        moved = []
        for name, weight in parameters.items():
            checksum = zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
            if self._checksums.setdefault(name, checksum) != checksum:
                moved.append(f"the parameter {name}")
        return moved

    def _values(self) -> dict[str, Any]:
        """What each buffer and attribute holds now, by its name in words."""
        return {name: store[key] for name, (store, key) in self._places().items()}

    def _places(self) -> dict[str, tuple[dict[str, Any], str]]:
        """For each buffer and attribute, by its name in words, the dict that holds it and its key there."""
        places = {}
        for path, submodule in self._module.named_modules():
            prefix = f"{path}." if path else ""
            for key in submodule._buffers:
                places[f"the buffer {prefix}{key}"] = submodule._buffers, key
            for key in vars(submodule):
                if key not in _PYTORCHS_OWN:
                    places[f"the attribute {prefix}{key}"] = vars(submodule), key
        return places

    def _copied(self, values: dict[str, Any]) -> dict[str, Any]:
        """Copy the values deeply, but for modules, parameters and functions. What several share stays shared."""
        copies = {id(one): one for one in (*self._module.modules(), *self._module.parameters())}
        for found in _all_contents(values).values():
            for leaf in found.values():
                if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
                    copies[id(leaf)] = leaf.detach().clone()  # deepcopy refuses a tensor that has a gradient's history.
        copied = dict(values)
        for name, value in values.items():
            if not callable(value):
                with suppress(Exception):  # A lock or an open file cannot be copied.
                    copied[name] = copy.deepcopy(value, copies)
        return copied


def _writes_counted(weight: Any) -> int:
    if weight.is_inference():  # PyTorch does not count for these.
        return 0
    return int(weight._version)


def _all_contents(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The `contents` of each value. An object that many layers share, such as a config, is looked into once."""
    seen: set[int] = set()
    return {name: contents(value, "", seen) for name, value in values.items()}


def _is_same(now: dict[str, Any] | None, before: dict[str, Any] | None) -> bool:
    if now is None or before is None or now.keys() != before.keys():
        return False
    return all(is_unchanged(value, before[path]) for path, value in now.items())
