"""What a test is called: in its pin, and in the commands that run it again."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_gpt.hooks import options
from pytest_gpt.report.spelling import Spelling, for_pytest

_CARRIED_FLAGS = ("trt_pins", "trt_store", "trt_pinned_python")


def pin_id(item: pytest.Item | pytest.Collector) -> str:
    """The node id, less what depends on the run: xdist's group suffix, and the checkout's path in a parameter."""
    root = item.config.rootpath
    path = Path(os.path.relpath(item.path, root)).as_posix()
    return "::".join([path, *names(item)]).replace(f"{root}{os.sep}", "")


def names(item: pytest.Item | pytest.Collector) -> list[str]:
    return [node.name for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item)]


def spelling(item: pytest.Item, selected: Sequence[str] | None = None) -> Spelling:
    mode = " ".join(f"--trt-{name}" for name in ("replay", "tune") if item.config.getoption(f"trt_{name}"))
    return for_pytest(lambda flags: command(item, flags, selected), mode, options.accepted_kinds(item.config))


def command(item: pytest.Item, flags: str = "", selected: Sequence[str] | None = None) -> str:
    """A pytest command for this test, or for `selected` in its file, with these flags and those that find its pin."""
    config = item.config
    given = config.option
    path = Path(os.path.relpath(item.path, config.invocation_params.dir)).as_posix()
    words = ["pytest", "::".join([path, *(selected or names(item))]), *flags.split()]
    if "--trt-update" in words and given.trt_update_in_ci:
        words.append("--trt-update-in-ci")
    if given.inifilename:
        words += ["-c", given.inifilename]
    if given.rootdir:
        words.append(f"--rootdir={given.rootdir}")
    if given.trt_backend != "auto":
        words.append(f"--trt-backend={given.trt_backend}")
    words += [f"--{name.replace('_', '-')}={getattr(given, name)}" for name in _CARRIED_FLAGS if getattr(given, name)]
    return shlex.join(dict.fromkeys(words))
