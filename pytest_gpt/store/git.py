"""What git knows of the pins: their history, and whether a commit would keep them as they are."""

from __future__ import annotations

import io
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


@dataclass(frozen=True)
class Commit:
    id: str
    date: str
    subject: str


@dataclass(frozen=True)
class Checkout:
    """Files go by git's names for them, which start at `top`."""

    top: Path

    @classmethod
    def around(cls, path: Path) -> Checkout:
        folder = next(parent for parent in path.parents if parent.is_dir())
        found = _git(folder, "rev-parse", "--show-toplevel")
        if found.returncode:
            raise Problem(_reason(found))
        return cls(Path(os.fsdecode(found.stdout.removesuffix(b"\n"))).resolve())

    def name(self, path: Path) -> str:
        return (path.parent.resolve() / path.name).relative_to(self.top).as_posix()

    def head(self) -> str | None:
        """None before the first commit."""
        return _git(self.top, "rev-parse", "--verify", "--quiet", "HEAD").stdout.decode().strip() or None

    def is_shallow(self) -> bool:
        return self._ask("rev-parse", "--is-shallow-repository").strip() == b"true"

    def commits(self, start: str, name: str) -> list[Commit]:
        """Those that changed a file, newest first."""
        lines = self._ask("rev-list", "--topo-order", "--format=%H %cI %s", start, "--", f":(literal){name}")
        return [Commit(*line.decode(errors="replace").split(" ", 2)) for line in lines.split(b"\n")[1::2]]

    def deleted(self, before: str, after: str | None) -> list[str]:
        """With no `after`, in the work tree. None, if `before` is the parent of a first commit."""
        command = ["diff-tree", "-r", before, after] if after else ["diff-index", before]
        return _fields(_git(self.top, *command, "--diff-filter=D", "--name-only", "-z", "--").stdout)

    def contents(self, files: Sequence[tuple[str, str]]) -> list[bytes | None]:
        """For each revision and name; None where there is no such file."""
        asked = b"".join(os.fsencode(f"{revision}:{name}\n") for revision, name in files)
        answers, found = io.BytesIO(self._ask("cat-file", "--batch=%(objectsize)", stdin=asked)), []
        for _ in files:
            size = answers.readline().strip()
            found.append(answers.read(int(size) + 1)[:-1] if size.isdigit() else None)
        return found

    def _ask(self, *arguments: str, stdin: bytes = b"") -> bytes:
        done = _git(self.top, *arguments, stdin=stdin)
        if done.returncode:
            raise Problem(_reason(done))
        return done.stdout


def _reason(process: subprocess.CompletedProcess[bytes]) -> str:
    return process.stderr.decode(errors="replace").strip().partition("\n")[0]
