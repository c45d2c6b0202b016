"""Installing the runtime that a pin was made with, so that an upgrade can be raced against it."""

from __future__ import annotations

import re
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from pytest_gpt.backends import registry
from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.identity import digest
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store import cache

AUTO = "auto"

_RELEASE = re.compile(r"(?P<package>\w+)==[0-9][\w.+]*")
_WORKER_NEEDS = ("filelock", "ml_dtypes", "numpy", "packaging")
_DONE = "installed"


def python_for(pinned: Platform, today: Platform, say: Callable[[str], None]) -> str:
    """The Python of a cached environment with the pinned runtime. pip fills it, with the user's own settings."""
    wanted = [*_runtime_packages(pinned, today), *(f"{name}=={metadata.version(name)}" for name in _WORKER_NEEDS)]
    folder = cache.folder_of("runtimes") / digest([wanted, sys.version, sys.base_prefix])[:16]
    paths = sysconfig.get_paths(vars={"base": str(folder), "platbase": str(folder)}, scheme=_scheme())
    with files.machine_lock(str(folder)):
        if not (folder / _DONE).exists():
            say(f"installing {pinned.runtime}, to race against it")
            venv.create(folder, clear=True, symlinks=sys.platform != "win32")
            _install(pinned, wanted, paths["purelib"])
            (folder / _DONE).touch()
    return str(Path(paths["scripts"], "python"))


def _scheme() -> str:
    return "nt" if sys.platform == "win32" else "posix_prefix"


def _runtime_packages(pinned: Platform, today: Platform) -> list[str]:
    """A pin is a file from the repository, so it may choose a version of today's package and nothing else."""
    runtime, *others = registry.requirements(pinned)
    then, now = _RELEASE.fullmatch(runtime), _RELEASE.fullmatch(registry.requirements(today)[0])
    if not (then and now and then["package"] == now["package"]):
        raise _cannot_install(pinned, f"it is no release of the package that has {today.runtime}")
    return [runtime, *others]


def _install(pinned: Platform, wanted: list[str], target: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    command += ["--only-binary=:all:", f"--target={target}", *wanted]
    if pinned.backend in registry.WHOLE_IN_ONE_PACKAGE:
        command.append("--no-deps")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise _cannot_install(pinned, done.stderr.strip().rpartition("\n")[2])


def _cannot_install(pinned: Platform, why: str) -> Problem:
    return Problem(
        f"{Placeholder.PINNED_PYTHON}={AUTO} cannot install {pinned.runtime}: {why}",
        "Check that pip reaches your package index. Or give the path of a Python that has that runtime and filelock.",
        verdict=Verdict.UNAVAILABLE,
    )
