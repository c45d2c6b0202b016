"""All that we use of PyTorch beyond its documentation. After an upgrade of PyTorch, look here first."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def annotation(setting: str) -> Any:
    """The type of one of Inductor's settings. Its default does not tell what else it takes."""
    from torch._inductor import config

    return config.get_type(setting)


@contextmanager
def empty_caches(folder: Path, triton_folder: Path) -> Iterator[None]:
    """`TORCHINDUCTOR_CACHE_DIR` alone would leave the caches in memory as they are."""
    from torch._inductor.utils import fresh_cache

    with fresh_cache(dir=str(folder)):
        os.environ["TRITON_CACHE_DIR"] = str(triton_folder)  # `fresh_cache` restores it.
        yield


def flat_call(model: Any) -> Callable[[list[Any]], list[Any]]:
    """A loaded package as C++ calls it. Calling the model itself parses `call_structure` each time."""
    run: Callable[[list[Any]], list[Any]] = model.loader.run
    return run


def call_structure(model: Any) -> list[Any]:
    """How a loaded package nests its inputs, and its outputs."""
    return [json.loads(spec)[1] for spec in model.loader.get_call_spec()]
