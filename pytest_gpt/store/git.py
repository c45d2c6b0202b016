"""What git knows of the pins: their files at a revision, and whether a commit would keep them as they are."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core.problem import Problem

_OWN_PLACES = (["--show-cdup"], ["--git-path", "info/attributes"])


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = ["git", *arguments]
    try:
        return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, check=False)
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, b"", f"git did not start: {error.strerror}".encode())


def _fields(output: bytes) -> list[str]:
    return [os.fsdecode(field) for field in output.split(b"\0")[:-1]]


def _input(paths: Sequence[Path]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def is_checkout(folder: Path) -> bool:
    return _git(folder, "rev-parse", "--show-toplevel").returncode == 0


def has_lfs(folder: Path) -> bool:
    return _git(folder, "lfs", "version").returncode == 0


def ignored(folder: Path, paths: Sequence[Path]) -> list[Path]:
    """Those that `git add` would pass over. None, outside a checkout."""
    return [Path(name) for name in _fields(_git(folder, "check-ignore", "-z", "--stdin", stdin=_input(paths)).stdout)]


def having(folder: Path, paths: Sequence[Path], attribute: str, value: str) -> list[Path]:
    """Those to which `.gitattributes` gives this value."""
    fields = _fields(_git(folder, "check-attr", "-z", "--stdin", attribute, stdin=_input(paths)).stdout)
    return [Path(name) for name, found in zip(fields[::3], fields[2::3], strict=True) if found == value]


def merge_rule(root: Path, pins: Path) -> str:
    """The line of a `.gitattributes` in `root` that makes two branches' changes to one pin a conflict."""
    pattern = re.sub(r"([*?\[\\])", r"\\\1", pins.relative_to(root).as_posix()) + "/*.json"
    pattern = "/" + pattern.removeprefix("./")
    return (json.dumps(pattern, ensure_ascii=False) if " " in pattern else pattern) + " -merge"


def merges_by_lines(root: Path, pins: Path) -> bool:
    return not any(having(root, [pins / "any.json"], "merge", value) for value in ("unset", "binary"))


def forbid_merges(root: Path, pins: Path, attributes: Path) -> bool:
    """Add the rule to a file of attributes whose patterns start at `root`. False if that was not needed or possible."""
    if not pins.is_relative_to(root) or not merges_by_lines(root, pins):
        return False
    line, before = merge_rule(root, pins).encode(), attributes.read_bytes() if attributes.exists() else b""
    if line in before.splitlines():
        return False
    attributes.parent.mkdir(parents=True, exist_ok=True)
    with attributes.open("ab") as file:
        file.write((b"" if before.endswith(b"\n") or not before else b"\n") + line + b"\n")
    return True


def forbid_merges_in_this_clone(root: Path, pins: Path) -> bool:
    """Through git's own folder, so that no tracked file changes."""
    up, own = (os.fsdecode(_git(root, "rev-parse", *ask).stdout.strip()) for ask in _OWN_PLACES)
    return forbid_merges(Path(os.path.normpath(root / up)), pins, root / own)


@dataclass(frozen=True)
class Revision:
    root: Path
    objects: dict[Path, str]
    """Git's name for the content of each file, by the path that it would have in the work tree."""

    @classmethod
    def of(cls, root: Path, name: str) -> Revision:
        inside = _git(root, "rev-parse", "--show-toplevel")
        if inside.returncode:
            raise Problem(
                f"{root} is not a git checkout: {_reason(inside)}", "Run it in a checkout, or give two pin files."
            )
        found = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        if found.returncode:
            raise Problem(
                f"git has no revision {name!r} here",
                "Correct the name, or fetch it. A CI job's checkout often has only the newest commit.",
            )
        listed = _git(root, "ls-tree", "-r", "-z", "--full-tree", found.stdout.decode().strip())
        if listed.returncode:
            raise Problem(f"git could not list {name}: {_reason(listed)}", "Fetch that revision in full.")
        top = Path(os.path.normpath(root / os.fsdecode(_git(root, "rev-parse", "--show-cdup").stdout.strip())))
        entries = (entry.partition("\t") for entry in _fields(listed.stdout))
        return cls(root, {top / path: facts.split()[2] for facts, _, path in entries if facts.split()[1] == "blob"})

    def read(self, path: Path) -> bytes:
        """As a checkout would write it, so with Git LFS the file and not its pointer."""
        relative = Path(os.path.relpath(path, self.root)).as_posix()
        shown = _git(self.root, "cat-file", "--filters", f"--path={relative}", self.objects[path])
        if shown.returncode:
            raise Problem(f"git could not read {relative}: {_reason(shown)}", "Fetch that revision in full.")
        return shown.stdout


def _reason(process: subprocess.CompletedProcess[bytes]) -> str:
    return process.stderr.decode(errors="replace").strip().partition("\n")[0]
