"""Messages between a guard and its own worker, which may run under another Python and another NumPy."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import IO, Any

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.store.arrays import dtype_named

FOLDER_VARIABLE = "PYTEST_GPT_WORKER_FOLDER"

_GREETING = b"pytest-gpt worker\n"


def greet(pipe: IO[bytes]) -> None:
    pipe.write(_GREETING)
    pipe.flush()


def await_greeting(pipe: IO[bytes]) -> None:
    """Pass over whatever a wrapper script or `sitecustomize` printed first."""
    for line in pipe:
        if line.endswith(_GREETING):
            return


def send(pipe: IO[bytes], message: object) -> None:
    _PortablePickler(pipe, protocol=5).dump(message)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)


class _PortablePickler(pickle.Pickler):
    """Arrays and paths pickle by private names that differ between versions, so they travel in parts."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):
            return _path, (str(value),)
        if isinstance(value, np.ndarray):
            return _array, (_content(value), value.dtype.name, value.shape)
        return NotImplemented


def _content(array: Array) -> pickle.PickleBuffer | list[str]:
    """An array's strings, or else its memory, which is written without a copy and arrives as `bytes`."""
    if array.dtype.kind == "O":
        return list(array.flat)
    return pickle.PickleBuffer(array.ravel().view(np.uint8).data.toreadonly())


def _path(text: str) -> Path:
    return Path(text)


def _array(content: bytes | list[str], kind: str, shape: tuple[int, ...]) -> Array:
    if isinstance(content, list):
        return np.array(content, object).reshape(shape)
    return np.frombuffer(content, dtype_named(kind)).reshape(shape)
