"""All that we use of PyTorch beyond its documentation. After an upgrade of PyTorch, look here first."""

from __future__ import annotations

import json
import operator
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_gpt.backends.protocol import Unavailable

_TRIED_WITH = "2.9 to 2.14"
_PLACES = re.compile(rb"(?<=[\s\"'])/[\w.-][\w./-]*/|\bc[a-z0-9]{51}(?=\.(?:kernel|wrapper|py)\b)")
"""In generated code: folders, and file names that are hashes of text with folders in it."""
_SIZES = re.compile(rb"^ *(?:static )?const(?:expr)? int64_t \*?(int_array_\d+)(?:\[\])? ?= ?(.*);\n", re.MULTILINE)
"""A named list of sizes or strides. PyTorch 2.11 reuses a name or makes a new one by chance."""


def annotation(setting: str) -> Any:
    """The type of one of Inductor's settings. Its default does not tell what else it takes."""
    from torch._inductor import config

    return _member(config, "get_type")(setting)


@contextmanager
def empty_caches(folder: Path, triton_folder: Path) -> Iterator[None]:
    """Give Inductor empty caches in `folder`. `TORCHINDUCTOR_CACHE_DIR` alone would keep those in memory."""
    from torch._inductor import utils

    with _member(utils, "fresh_cache")(dir=str(folder)):
        os.environ["TRITON_CACHE_DIR"] = str(triton_folder)  # `fresh_cache` restores it.
        yield


def autocast_blocks(part: Any) -> dict[str, bool]:
    """Whether each `with torch.autocast(...)` of an exported graph is enabled, by the name of its submodule."""
    blocks = {}
    for node in part.graph.nodes:
        if getattr(node.target, "__name__", "") == "wrap_with_autocast":
            _device, _dtype, is_enabled, _caches, body, *_ = node.args
            blocks[body.target] = is_enabled
    return blocks


def flat_call(model: Any) -> Callable[[list[Any]], list[Any]]:
    """A loaded package as C++ calls it. Calling the model itself parses `call_structure` each time."""
    run: Callable[[list[Any]], list[Any]] = _member(model, "loader.run")
    return run


def call_structure(model: Any) -> list[Any]:
    """How a loaded package nests its inputs, and its outputs."""
    return [json.loads(spec)[1] for spec in _member(model, "loader.get_call_spec")()]


def generated_code(package: Path) -> list[bytes]:
    """A package's C++, flags and GPU kernels, less what differs between equal builds. Empty if it holds no C++."""
    with zipfile.ZipFile(package) as archive:
        sources = [_comparable(archive.read(name)) for name in archive.namelist() if name.endswith(".cpp")]
        kernels = [archive.read(name) for name in archive.namelist() if name.endswith(".cubin")]
    if not sources:
        return []
    return sorted(sources + kernels)


def _comparable(source: bytes) -> bytes:
    sizes = dict(_SIZES.findall(source))
    inlined = re.sub(rb"\bint_array_\d+\b", lambda name: sizes.get(name[0], name[0]), _SIZES.sub(b"", source))
    return _PLACES.sub(b"", inlined)


def _member(owner: object, name: str) -> Any:
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError:
        raise Unavailable(f"this PyTorch's Inductor has no {name}; install a PyTorch from {_TRIED_WITH}") from None
