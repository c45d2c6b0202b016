"""The `pytest-gpt` command, git, and a pinned project that is tuned only once."""

import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys

from pytest_gpt import cli
from pytest_gpt.cli import project as _project  # noqa: F401  pytester would forget it after each test.
from pytest_gpt.store.pin_json import encode
from pytest_gpt.store.pins import PinStore

TEST = "test_guard.py::test_model"

_PINNED = {}


def pinned(project):
    """As `project.pinned()`."""
    if not _PINNED:
        project.pinned()
        _PINNED.update(project.stored())
    for path, content in _PINNED.items():
        (project.path / path).parent.mkdir(parents=True, exist_ok=True)
        (project.path / path).write_bytes(content)
    return store_of(project).load(project.pin_path)


def store_of(project, url=None):
    return PinStore(project.path / "trt_pins", project.path, url)


def save(project, pin, **changes):
    pin = dataclasses.replace(pin, **changes)
    path = store_of(project).path(pin.test, pin.target)
    path.write_bytes(encode(pin))
    return path


def edited(matched, **changes):
    """A matched set with other values under some keys, be they its own or those of its limits."""
    for limit in matched.limits:
        own = {key: changes.pop(key) for key in vars(limit) if key in changes}
        matched = matched.with_limit(dataclasses.replace(limit, **own))
    return dataclasses.replace(matched, **changes)


def with_matched(pin, **changes):
    return dataclasses.replace(pin, matched=edited(pin.matched, **changes))


def command(*arguments, status=0):
    """What it printed; with --json, the document."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        found = (_in_a_process if arguments[0] == "doctor" else cli.main)(list(map(str, arguments)))
    assert found == status, out.getvalue() + err.getvalue()
    if "--json" not in arguments:
        return out.getvalue() + err.getvalue()
    document = json.loads(out.getvalue())
    assert document["format"] == 1
    return document


def _in_a_process(arguments):
    """For a command that loads native libraries, which cannot be imported again once pytester has forgotten them."""
    done = subprocess.run([sys.executable, "-m", "pytest_gpt", *arguments], capture_output=True, text=True, check=False)
    print(done.stdout, end="")
    print(done.stderr, end="", file=sys.stderr)
    return done.returncode


def git(*arguments, **variables):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    environment = {**os.environ, "GIT_CONFIG_NOSYSTEM": "1", **variables}
    subprocess.run(["git", *who, *map(str, arguments)], check=True, capture_output=True, env=environment)


def commit():
    git("init", "--initial-branch=main")
    git("add", ".")
    git("commit", "--allow-empty", "--message=Work")
