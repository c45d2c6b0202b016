"""What git knows of the pins: their history, and whether a commit would keep them as they are."""

from __future__ import annotations

import io
import json
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_gpt.core.problem import Problem
from pytest_gpt.store import documents

# The modes that git lists them with.
_SUBMODULE = "160000"
_LINK = "120000"
_MOST_LINKS = 40
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def _git(folder: Path, *arguments: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = ["git", *arguments]
    environment = dict(os.environ)
    if any(os.path.exists(above / ".git") for above in (folder, *folder.parents)):
        # A hook gets these for its own repository, and they would hide a submodule's.
        for name in _OF_ONE_REPOSITORY:
            environment.pop(name, None)
    try:
        return subprocess.run(command, cwd=folder, env=environment, input=stdin, capture_output=True, check=False)
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, b"", f"git did not start: {error.strerror}".encode())


def _fields(output: bytes) -> list[str]:
    """Split the output of a command that was given `-z`."""
    return [os.fsdecode(field) for field in output.split(b"\0")[:-1]]


def _input(paths: Iterable[Path]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def is_checkout(folder: Path) -> bool:
    return _git(folder, "rev-parse", "--show-toplevel").returncode == 0


def has_lfs(folder: Path) -> bool:
    return _git(folder, "lfs", "version").returncode == 0


def _printed_path(process: subprocess.CompletedProcess[bytes]) -> Path:
    return Path(os.fsdecode(process.stdout.removesuffix(b"\n"))).resolve()


def _nearest_folder(path: Path) -> Path:
    """The path if it is a folder, or else the nearest folder above it, once all links are followed."""
    real = Path(os.path.realpath(path))
    return next(folder for folder in (real, *real.parents) if folder.is_dir())


def _top_around(path: Path) -> Path | None:
    """The top folder of the checkout that holds a path, if one does."""
    found = _git(_nearest_folder(path), "rev-parse", "--show-toplevel")
    if found.returncode:
        return None
    return _printed_path(found)


def _by_folder(root: Path, paths: Sequence[Path]) -> dict[Path, dict[Path, Path]]:
    """Group paths by the folder to ask git in. Each group maps a real path to the path as it was given.

    Git answers for a file only in its own checkout, and not through a link.
    """
    found: dict[Path, dict[Path, Path]] = {}
    for path in paths:
        real = Path(os.path.realpath((root / path).parent), path.name)
        found.setdefault(_nearest_folder(real.parent), {})[real] = path
    return found


def ignored(root: Path, paths: Sequence[Path]) -> list[Path]:
    """The paths that `git add` would pass over. Empty outside a checkout."""
    found = []
    for folder, given in _by_folder(root, paths).items():
        names = _fields(_git(folder, "check-ignore", "-z", "--stdin", stdin=_input(given)).stdout)
        found += [given[Path(name)] for name in names]
    return found


def having(root: Path, paths: Sequence[Path], attribute: str, value: str) -> list[Path]:
    """The paths for which `.gitattributes` gives an attribute this value."""
    found = []
    for folder, given in _by_folder(root, paths).items():
        fields = _fields(_git(folder, "check-attr", "-z", "--stdin", attribute, stdin=_input(given)).stdout)
        # For each path git prints its name, the attribute and the value.
        for name, its_value in zip(fields[::3], fields[2::3], strict=True):
            if its_value == value:
                found.append(given[Path(name)])
    return found


def may_change_line_ends(path: Path) -> bool:
    """Whether `core.autocrlf` could rewrite a file. Git leaves alone any that has a zero byte."""
    has_lines = False
    with path.open("rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            if b"\0" in block:
                return False
            has_lines |= b"\n" in block
    return has_lines


def merge_rule(root: Path, pins: Path) -> str:
    """The line of a `.gitattributes` in `root` that makes two branches' changes to one pin a conflict."""
    pattern = re.sub(r"([*?\[\\])", r"\\\1", pins.relative_to(root).as_posix()) + "/*.json"
    pattern = "/" + pattern.removeprefix("./")
    if " " in pattern:
        pattern = json.dumps(pattern, ensure_ascii=False)
    return f"{pattern} -merge"


def merges_by_lines(root: Path, pins: Path) -> bool:
    return not any(having(root, [pins / "any.json"], "merge", value) for value in ("unset", "binary"))


def forbid_merges(root: Path, pins: Path, attributes: Path) -> bool:
    """Add the rule to a file of attributes whose patterns start at `root`. False if that was not needed or possible."""
    if not pins.is_relative_to(root) or not merges_by_lines(root, pins):
        return False
    line = merge_rule(root, pins).encode()
    before = attributes.read_bytes() if attributes.exists() else b""
    if line in before.splitlines():
        return False
    attributes.parent.mkdir(parents=True, exist_ok=True)
    with attributes.open("ab") as file:
        if before and not before.endswith(b"\n"):
            file.write(b"\n")
        file.write(line + b"\n")
    return True


def forbid_merges_in_this_clone(root: Path, pins: Path) -> bool:
    """Add the rule to the attributes in git's own folder, so that no tracked file changes."""
    to_top = os.fsdecode(_git(root, "rev-parse", "--show-cdup").stdout.strip())
    attributes = os.fsdecode(_git(root, "rev-parse", "--git-path", "info/attributes").stdout.strip())
    return forbid_merges(Path(os.path.normpath(root / to_top)), pins, root / attributes)


def require_checked_out(path: Path) -> None:
    """Raise a Problem if the path lies in a submodule whose folder is still empty."""
    folder = _nearest_folder(path)
    if any(folder.iterdir()):
        return
    entries = _fields(_git(folder.parent, "ls-files", "--stage", "-z", "--", f":(literal){folder.name}").stdout)
    if any(entry.startswith(_SUBMODULE) for entry in entries):
        raise Problem(
            f"the pins lie in the submodule {folder}, which is not checked out",
            "Get it with:  git submodule update --init --recursive",
        )


@dataclass(frozen=True)
class _File:
    checkout: Path
    """The project's, or a submodule's."""
    id: str
    size: int
    is_link: bool


@dataclass
class Revision:
    """The files of a commit and of its submodules, by the real paths that they would have in the work tree."""

    name: str
    top: Path
    files: dict[Path, _File] = field(default_factory=dict)
    absent: dict[Path, str] = field(default_factory=dict)
    """The submodules whose commit is not on this machine, with that commit."""

    @classmethod
    def of(cls, root: Path, name: str, pins: Path) -> Revision:
        """`pins` is today's folder of pins, whose checkout also has the commits of a submodule that has moved."""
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
        revision = cls(name, _printed_path(inside))
        revision._add(revision.top, revision.top, found.stdout.decode().strip(), _top_around(pins))
        return revision

    def _add(self, place: Path, checkout: Path, commit: str, spare: Path | None) -> None:
        """Add a commit's files under `place`. A submodule's commit is looked for in its folder, then in `spare`."""
        listed = _git(checkout, "ls-tree", "-r", "-z", "--long", "--full-tree", commit)
        if listed.returncode:
            raise Problem(f"git could not list {self.name}: {_reason(listed)}", "Fetch that revision in full.")
        for entry in _fields(listed.stdout):
            facts, _, name = entry.partition("\t")
            mode, _, content, size = facts.split()
            path = place / name
            if mode != _SUBMODULE:
                size_in_bytes = int(size) if size.isdigit() else 0
                self.files[path] = _File(checkout, content, size_in_bytes, is_link=mode == _LINK)
                continue
            holders = [folder for folder in (path, spare) if folder and _has_commit(folder, content)]
            if holders:
                self._add(path, holders[0], content, spare)
            else:
                self.absent[path] = content

    def resolve(self, path: Path) -> Path:
        """Where a path led at this revision, through its links. A Problem if git cannot tell what lay there."""
        reached = Path(path.anchor)
        rest = list(path.parts[1:])
        links = 0
        while rest:
            step = Path(os.path.normpath(reached / rest.pop(0)))
            if step in self.absent:
                raise self.lacks_submodule(step)
            if step not in self.files or not self.files[step].is_link:
                reached = step
                if not step.is_relative_to(self.top):  # Outside the checkout, today's links are all that is known.
                    reached = Path(os.path.realpath(step))
                continue
            links += 1
            if links > _MOST_LINKS:
                raise Problem(f"{path} is a loop of links at {self.name}", "Give two pin files.")
            link = self.files[step]
            target = os.fsdecode(_git(link.checkout, "cat-file", "blob", link.id).stdout)
            rest = [*Path(target).parts, *rest]
        if not reached.is_relative_to(self.top):
            raise self._not_held(reached)
        return reached

    def require_in_history(self, folder: Path) -> None:
        """Raise a Problem if today's folder belongs to a repository that is no submodule of this one."""
        checkout = _top_around(folder)
        if checkout is None:
            raise self._not_held(folder)
        while checkout != self.top:
            above = _git(checkout, "rev-parse", "--show-superproject-working-tree")
            if not above.stdout.strip():
                raise self._not_held(folder)
            checkout = _printed_path(above)

    def lacks_submodule(self, path: Path) -> Problem:
        return Problem(
            f"the pins at {self.name} cannot be read: the submodule {path} lacks its commit {self.absent[path][:12]}",
            "Check the submodule out, and fetch it in full. A CI job's checkout often has only its newest commit.",
        )

    def _not_held(self, path: Path) -> Problem:
        return Problem(
            f"the pins in {path} are neither in this repository nor in a submodule, so {self.name} does not hold them",
            "Commit them here, make their folder a submodule, or give two pin files.",
        )

    def read(self, path: Path) -> bytes:
        """A file as a checkout would write it. With Git LFS that is the content, not its pointer."""
        file = self.files[path]
        # If its submodule has moved since, the folder and the name are enough to find the file's filter.
        inside = Path(*path.parts[-2:])
        if path.is_relative_to(file.checkout):
            inside = path.relative_to(file.checkout)
        shown = _git(file.checkout, "cat-file", "--filters", f"--path={inside.as_posix()}", file.id)
        if shown.returncode:
            raise Problem(f"git could not read {inside.as_posix()}: {_reason(shown)}", "Fetch that revision in full.")
        return shown.stdout

    def read_document(self, path: Path, name: str) -> bytes:
        """Read a pin's file through any links. One that is too large is refused unread."""
        path = self.resolve(path)
        if path not in self.files:
            raise Problem(f"{name} is a link that leads nowhere")
        if self.files[path].size > documents.MOST_BYTES:
            raise documents.too_large(name)
        return self.read(path)


def _has_commit(checkout: Path, commit: str) -> bool:
    if not os.path.exists(checkout / ".git"):
        return False
    return _git(checkout, "cat-file", "-e", f"{commit}^{{commit}}").returncode == 0


@dataclass(frozen=True)
class Commit:
    id: str
    date: str
    subject: str


@dataclass(frozen=True)
class Checkout:
    """A checkout whose history can be read. Files go by git's names for them, which start at `top`."""

    top: Path

    @classmethod
    def around(cls, path: Path) -> Checkout:
        """The checkout that holds the file itself, which is a submodule's if it lies in one."""
        found = _git(_nearest_folder(path), "rev-parse", "--show-toplevel")
        if found.returncode:
            raise Problem(_reason(found))
        return cls(_printed_path(found))

    def name(self, path: Path) -> str:
        return Path(os.path.realpath(path)).relative_to(self.top).as_posix()

    def head(self) -> str | None:
        """The current commit, or None before the first."""
        return _git(self.top, "rev-parse", "--verify", "--quiet", "HEAD").stdout.decode().strip() or None

    def is_shallow(self) -> bool:
        return self._ask("rev-parse", "--is-shallow-repository").strip() == b"true"

    def commits(self, start: str, name: str) -> list[Commit]:
        """The commits up to `start` that changed a file, newest first."""
        lines = self._ask("rev-list", "--topo-order", "--format=%H %cI %s", start, "--", f":(literal){name}")
        formatted = lines.split(b"\n")[1::2]  # Before each, git prints a line of its own.
        return [Commit(*line.decode(errors="replace").split(" ", 2)) for line in formatted]

    def deleted(self, before: str, after: str | None) -> list[str]:
        """The files that `before` has and `after` lacks. Without `after`, those that the work tree lacks.

        Empty if `before` does not exist, as with the parent of a first commit.
        """
        command = ["diff-tree", "-r", before, after] if after else ["diff-index", before]
        return _fields(_git(self.top, *command, "--diff-filter=D", "--name-only", "-z", "--").stdout)

    def contents(self, files: Sequence[tuple[str, str]]) -> list[bytes | Problem | None]:
        """The bytes for each revision and name. None where there is no such file, and a Problem if it is too large."""
        questions = [os.fsencode(f"{revision}:{name}\n") for revision, name in files]
        sizes = self._ask("cat-file", "--batch-check=%(objectsize)", stdin=b"".join(questions)).splitlines()
        found: list[bytes | Problem | None] = [None] * len(files)
        wanted = []
        for at, size in enumerate(sizes):
            if size.isdigit() and int(size) > documents.MOST_BYTES:
                found[at] = documents.too_large(files[at][1])
            elif size.isdigit():
                wanted.append(at)
        asked = b"".join(questions[at] for at in wanted)
        answers = io.BytesIO(self._ask("cat-file", "--batch=%(objectsize)", stdin=asked))
        for at in wanted:
            found[at] = answers.read(int(answers.readline()) + 1)[:-1]
        return found

    def _ask(self, *arguments: str, stdin: bytes = b"") -> bytes:
        done = _git(self.top, *arguments, stdin=stdin)
        if done.returncode:
            raise Problem(_reason(done))
        return done.stdout


def _reason(process: subprocess.CompletedProcess[bytes]) -> str:
    return process.stderr.decode(errors="replace").strip().partition("\n")[0]
