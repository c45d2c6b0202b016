"""What a module keeps from one call for the next. An engine keeps nothing."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpt.models.torch.writes import contents, is_unchanged

_PYTORCHS_OWN = frozenset(vars(torch.nn.Module()))


class Memory:
    """A module's buffers and attributes, as they were before its first call."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._first = self._copied({name: store[key] for name, (store, key) in self._places().items()})
        self._first_places = self._places()
        self._contents = _all_contents(self._first)
        self._checksums: dict[str, int] = {}
        self._versions: list[tuple[int, int]] = []
        self._looks = 0

    def changed(self) -> list[str]:
        """Those that hold something else now, as in `the buffer blocks.0.mean`."""
        now = _all_contents({name: store[key] for name, (store, key) in self._places().items()})
        return [name for name in {**now, **self._contents} if not _is_same(now.get(name), self._contents.get(name))]

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Put them all back for a while."""
        first = self._copied(self._first)
        kept = [(store, dict(store)) for part in self._module.modules() for store in (vars(part), part._buffers)]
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
        """Those with other values than at the first look. A mask that each call applies again changes nothing.

        Reading all weights is slow, so after two looks it is done only where PyTorch has counted a write.
        """
        parameters = dict(self._module.named_parameters())
        versions = [(id(weight), 0 if weight.is_inference() else weight._version) for weight in parameters.values()]
        self._looks += 1
        if self._looks > 2 and versions == self._versions:
            return []
        self._versions, moved = versions, []
        for name, weight in parameters.items():
            checksum = zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
            if self._checksums.setdefault(name, checksum) != checksum:
                moved.append(f"the parameter {name}")
        return moved

    def _places(self) -> dict[str, tuple[dict[str, Any], str]]:
        """For each name in words, the dict that holds it and its key there."""
        places = {}
        for path, part in self._module.named_modules():
            prefix = f"{path}." if path else ""
            for key in part._buffers:
                places[f"the buffer {prefix}{key}"] = part._buffers, key
            for key in vars(part):
                if key not in _PYTORCHS_OWN:
                    places[f"the attribute {prefix}{key}"] = vars(part), key
        return places

    def _copied(self, values: dict[str, Any]) -> dict[str, Any]:
        """What several of them share stays shared. Submodules and parameters are not copied."""
        copies = {id(one): one for one in (*self._module.modules(), *self._module.parameters())}
        for found in _all_contents(values).values():
            for leaf in found.values():
                if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
                    copies[id(leaf)] = leaf.detach().clone()  # deepcopy refuses a tensor that has a gradient's history.
        copied = {}
        for name, value in values.items():
            try:
                copied[name] = value if callable(value) else copy.deepcopy(value, copies)
            except Exception:  # Such as a lock, or an open file.
                copied[name] = value
        return copied


def _all_contents(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An object that many layers share, such as a config, is looked into once."""
    seen: set[int] = set()
    return {name: contents(value, "", seen) for name, value in values.items()}


def _is_same(now: dict[str, Any] | None, before: dict[str, Any] | None) -> bool:
    if now is None or before is None or now.keys() != before.keys():
        return False
    return all(is_unchanged(value, before[path]) for path, value in now.items())
