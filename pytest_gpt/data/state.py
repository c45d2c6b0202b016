"""State: an output that a loop only hands back to an engine, such as a KV cache. It stays where the engine left it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pytest_gpt.core.arrays import Array


@dataclass(eq=False)
class Keeper:
    """The loaded engine that some state came from."""

    model: str
    """Stands for the models behind the engine. State means something only to engines of the same models."""
    read: Callable[[Any], Array]
    """Makes a NumPy array of what a `State` holds."""
    is_closed: bool = False


class State(NDArrayOperatorsMixin):
    """It reads as a NumPy array. The first look copies it to the host, and from then on that copy is what counts.

    An engine never writes into it, so it stays valid however often it is used, until its engine is closed.
    """

    def __init__(self, held: object, shape: tuple[int, ...], dtype: np.dtype[Any], keeper: Keeper) -> None:
        self.shape = shape
        self.dtype = dtype
        self._held = held
        self._keeper = keeper
        self._on_host: Array | None = None

    @property
    def was_looked_at(self) -> bool:
        return self._on_host is not None

    def held_for(self, model: str) -> Any:
        """What an engine of this model is to be given: the state where it lies, or else the copy that was looked at."""
        if model != self._keeper.model:
            raise ValueError(
                "This state is from an engine of another model. Hand it back to the engine that gave it, "
                "or convert it with np.asarray() if this is what you mean."
            )
        if self._on_host is not None:
            return self._on_host
        self._require_open()
        return self._held

    def peek(self) -> Array:
        """Its values, for a reader that will not change them. This does not count as a look."""
        if self._on_host is not None:
            return self._on_host
        self._require_open()
        return self._keeper.read(self._held)

    def _require_open(self) -> None:
        if self._keeper.is_closed:
            raise ValueError("This state is from an engine that is closed. To keep it, call np.asarray() on it first.")

    # The rest is what an array does.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._on_host is None:
            self._on_host = np.require(self.peek(), requirements="W")
            self._held = None
        if copy:
            return np.array(self._on_host, dtype)
        return np.asarray(self._on_host, dtype)

    def __array_ufunc__(self, function: Any, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if "out" in keywords:
            keywords["out"] = tuple(map(_plain, keywords["out"]))
        return getattr(function, method)(*map(_plain, arguments), **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an engine's state has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        np.asarray(self)[index] = value

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __index__(self) -> int:
        return operator.index(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec)

    def __dlpack__(self, **keywords: Any) -> Any:
        return np.asarray(self).__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return np.asarray(self).__dlpack_device__()

    def __reduce__(self) -> Any:
        """A pickle or a copy of it is a plain array."""
        return np.array, (self.peek(),)

    def __repr__(self) -> str:
        return f"<state of shape {self.shape}, {self.dtype}>"


def peeked(arrays: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays with the values of each state in its place, for a reader that will not change them."""
    return {name: value.peek() if isinstance(value, State) else value for name, value in arrays.items()}


def _plain(value: object) -> object:
    return np.asarray(value) if isinstance(value, State) else value
