"""Flags and ini keys. Every pytest run loads this, so it imports nothing of ours until it must."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_gpt.guard.settings import Settings

_BACKENDS = ("tensorrt", "onnxruntime")
_STALE_ON = ("model", "data", "holdout", "tolerance", "latency", "routes", "search", "groups", "shapes", "runtime")
_ALSO_STALE_ON = ("driver", "device")
_CLASHES = (("replay", "tune"), ("dry_run", "update"), ("dry_run", "replay"))


def add(parser: pytest.Parser) -> None:
    option = parser.getgroup("trt", "engine guards (pytest-gpt)").addoption
    for flag, text in {
        "replay": "build each pinned route again, and race it against the pinned engine",
        "tune": "search for the best route, and hold it to the pin",
        "update": "tune and pin each guard whose pin is missing or stale",
        "accept": "let --trt-update pin a weaker guard, a slower engine or references that moved",
        "update-in-ci": "allow --trt-update although the variable CI is set",
        "strict": "fail, not skip, when a speed gate cannot decide",
        "dry-run": "list the routes and build nothing",
    }.items():
        option(f"--trt-{flag}", action="store_true", help=text)
    option(
        "--trt-backend", choices=("auto", *_BACKENDS), default="auto", help="for guards that name none (default: auto)"
    )
    option(
        "--trt-require", choices=_BACKENDS, action="append", default=[], help="fail, not skip, if it is not available"
    )
    option("--trt-timeout", metavar="SECONDS", type=_positive, help="time limit for one route (default: 1800)")
    option("--trt-budget", metavar="SECONDS", type=_positive, help="start no new route after this long in a sweep")
    option("--trt-max-routes", metavar="N", type=_positive, help="most routes in a full search (default: 10000)")
    option("--trt-keep-engines", metavar="DIR", help="keep every engine of a sweep here")
    option("--trt-pins", metavar="DIR", help="the folder of pins (default: trt_pins in the rootdir)")
    option("--trt-pinned-python", metavar="PATH", help="race the pinned engine under this Python's older runtime")
    option("--trt-json", metavar="PATH", help="write every guard's record to this file")
    parser.addini("trt_stale_on", "the changes that make a pin stale", type="args", default=list(_STALE_ON))
    parser.addini("trt_pins", "the folder of pins, from the rootdir", default="trt_pins")
    parser.addini("trt_timeout", "time limit for one route, in seconds", default="1800")
    parser.addini("trt_max_routes", "most routes in a full search", default="10000")


def check(config: pytest.Config) -> None:
    """Refuse flags that clash, before any test runs."""
    given = config.option
    for one, other in _CLASHES:
        if getattr(given, f"trt_{one}") and getattr(given, f"trt_{other}"):
            raise pytest.UsageError(f"--trt-{one.replace('_', '-')} and --trt-{other} cannot be combined. Choose one.")
    if given.trt_accept and not given.trt_update:
        raise pytest.UsageError("--trt-accept only applies to an update. Add --trt-update.")
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if given.trt_update and in_ci and not given.trt_update_in_ci:
        raise pytest.UsageError(
            "--trt-update is refused, since the environment variable CI is set: a job that rewrites its pins "
            "checks nothing. Update on your own machine, or add --trt-update-in-ci."
        )
    for part in _stale_on(config):
        if part not in (*_STALE_ON, *_ALSO_STALE_ON):
            raise pytest.UsageError(f"trt_stale_on: {part!r} is none of: {' '.join(_STALE_ON + _ALSO_STALE_ON)}.")
    for name in ("trt_timeout", "trt_max_routes"):
        _number(config, name)
    for name, is_folder in (("trt_json", False), ("trt_pins", True), ("trt_keep_engines", True)):
        path = path_of(config, name)
        if path and path.exists() and path.is_dir() != is_folder:
            kinds = ("a folder", "a file") if is_folder else ("a file", "a folder")
            raise pytest.UsageError(f"--{name.replace('_', '-')} takes {kinds[0]}, and {path} is {kinds[1]}.")
    if given.trt_pinned_python and not shutil.which(given.trt_pinned_python):
        raise pytest.UsageError(
            f"--trt-pinned-python: {given.trt_pinned_python} is not a program. Give a Python's path."
        )


def path_of(config: pytest.Config, name: str) -> Path | None:
    """A flag's path, from the folder that pytest was started in."""
    text = config.getoption(name)
    return Path(os.path.abspath(config.invocation_params.dir / os.path.expanduser(text))) if text else None


def settings(config: pytest.Config) -> Settings:
    from pytest_gpt.guard.settings import Settings

    given = config.option
    python = given.trt_pinned_python
    cache = getattr(config, "cache", None)
    try:
        journals = cache.mkdir("pytest-gpt") if cache and (given.trt_tune or given.trt_update) else None
    except OSError:  # A read-only checkout can still be tuned; it only cannot resume.
        journals = None
    return Settings(
        root=config.rootpath,
        pins=path_of(config, "trt_pins") or Path(os.path.abspath(config.rootpath / config.getini("trt_pins"))),
        journals=journals,
        replay=given.trt_replay,
        tune=given.trt_tune,
        update=given.trt_update,
        accept=given.trt_accept,
        strict=given.trt_strict,
        dry_run=given.trt_dry_run,
        backend=given.trt_backend,
        require=tuple(given.trt_require),
        stale_on=_stale_on(config),
        timeout=_number(config, "trt_timeout"),
        budget=given.trt_budget,
        max_routes=int(_number(config, "trt_max_routes")),
        keep_engines=path_of(config, "trt_keep_engines"),
        pinned_python=str(path_of(config, "trt_pinned_python")) if python and os.path.dirname(python) else python,
    )


def _stale_on(config: pytest.Config) -> tuple[str, ...]:
    return tuple(" ".join(config.getini("trt_stale_on")).replace(",", " ").split())


def _number(config: pytest.Config, name: str) -> float:
    try:
        return float(config.getoption(name) or _positive(config.getini(name)))
    except (argparse.ArgumentTypeError, TypeError) as error:
        raise pytest.UsageError(f"{name}: {error}") from None


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
