"""The folder of pins, with the engines, references and assets that they name."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import BaseFileLock

from pytest_gpt.core import files
from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store import git
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.blob import Blob
from pytest_gpt.store.matched import MatchedSet, likeness, same_subject
from pytest_gpt.store.names import folder_name, stem
from pytest_gpt.store.pin import ASSETS, ENGINES, REFERENCES, Pin
from pytest_gpt.store.pin_json import decode, encode, load
from pytest_gpt.store.remote import BadCopy, Remote, StoreFailure, check_url

LARGE_BYTES = 50_000_000
PIN_NAME = re.compile(r"[a-z0-9_-]+-[0-9a-f]{10}\.[\w-]+\.json")

_NOUNS = {ENGINES: "engine", REFERENCES: "reference file", ASSETS: "asset"}


class DamagedBlob(Problem):
    """A pinned file that belongs beside the pins is missing, or is not what the pin says."""


@dataclass(frozen=True)
class PinStore:
    folder: Path
    root: Path
    """Where the paths in messages start."""
    url: str | None = None

    def __post_init__(self) -> None:
        if self.url:
            check_url(self.url)

    @cached_property
    def remote(self) -> Remote | None:
        return Remote(self.url, self.root) if self.url else None

    def path(self, test: str, target: str) -> Path:
        return self.folder / f"{folder_name(test, target)}.json"

    def name(self, path: Path) -> str:
        if path.is_relative_to(self.root):
            return files.shown(path, self.root)
        return str(path)

    def name_of(self, test: str, target: str) -> str:
        """What messages call this test's pin."""
        return self.name(self.path(test, target))

    def paths(self) -> list[Path]:
        """Every file that may be a pin. Names that start with a dot belong to editors and to macOS."""
        return sorted(self.folder.glob("[!.]*.json"))

    def targets(self, test: str) -> list[str]:
        """The targets for which this test has a pin."""
        return sorted(path.name.split(".")[1] for path in self.folder.glob(f"{stem(test)}.*.json"))

    def read(self, test: str, target: str) -> Pin | None:
        path = self.path(test, target)
        try:
            path.lstat()
        except FileNotFoundError:
            return None
        return self.load(path)

    def load(self, path: Path) -> Pin:
        """The pin in one of `paths`, which must be the file of its own test and target."""
        pin = load(path, self.name(path))
        own = self.path(pin.test, pin.target)
        if path.name != own.name:
            raise Problem(
                f"{self.name(path)} holds the pin of {pin.test} on {pin.target}, which belongs in {own.name}",
                "Undo the copy or the edit. A renamed test takes its pin along with:  pytest-gpt rename OLD NEW",
                verdict=Verdict.BROKEN_PIN,
            )
        return pin

    def lookalikes(self, test: str, matched: MatchedSet) -> list[Pin]:
        """Other tests' pins on this target with the same model or the same data. Those with both come first."""
        found = []
        for path in sorted(self.folder.glob(f"*.{matched.platform.target}.json")):
            with suppress(Problem):  # That is its own test's failure.
                pin = self.load(path)
                if stem(pin.test) != stem(test) and any(likeness(pin.matched, matched)):
                    found.append(pin)
        return sorted(found, key=lambda pin: not same_subject(pin.matched, matched))

    def engine(self, pin: Pin) -> Engine:
        """With its files in one folder, and their hashes checked."""
        paths = self._located(pin, ENGINES, pin.engine)
        return replace(Engine.of(paths, pin.engine_names, pin.engine_parts), recipe=pin.recipe)

    def references(self, pin: Pin) -> Path:
        (path,) = self._located(pin, REFERENCES, [pin.references])
        with Archive(path) as archive:
            if not archive.entries:
                raise self._damaged(REFERENCES, path, "has no samples")
        return path

    def assets(self, pin: Pin) -> dict[str, Path]:
        """The file of each asset, with its hash checked."""
        pinned = pin.matched.assets
        return dict(zip(pinned, self._located(pin, ASSETS, list(pinned.values())), strict=True))

    def beside_pins(self, blob: Blob, kind: str) -> Path:
        """The file in this folder, with its hash checked."""
        path = self.folder / kind / blob.file
        fault = blob.fault_of(path, f"the pinned {_NOUNS[kind]} {self.name(path)}")
        if fault:
            raise self._damaged(kind, path, fault)
        return path

    def require_remote(self) -> Remote:
        if self.remote is None:
            raise StoreFailure(
                "the pin's engine and references are in a store, and this run was given none",
                f"Set trt_store in pytest's ini file, or add {Placeholder.STORE}=URL.",
            )
        return self.remote

    def require_writable(self) -> None:
        """Fail before a search, and not after it, if the store would not take the winner."""
        if self.remote:
            self.remote.require_writable()

    def lock(self) -> BaseFileLock:
        return files.machine_lock(str(self.folder.resolve()))

    def write(
        self, pin: Pin, engine: Sequence[Path], references: Path, assets: Mapping[str, Path], replaces: Pin | None
    ) -> None:
        """Store the files, then the pin. `replaces` is the pin that the guard judged against, under any test's id."""
        pin = pin.placed(in_store=self.remote is not None)
        path = self.path(pin.test, pin.target)
        content = encode(pin)
        decode(content, f"the new {self.name(path)}")
        if replaces and replaces.in_store:
            self.require_remote()
        sources = [*engine, references, *(assets[name] for name in pin.matched.assets)]
        parts = list(zip(pin.blobs, sources, strict=True))
        if self.remote:
            for (kind, blob), source in parts:
                self.remote.put(blob, kind, source)
        with self.lock():
            renamed = replaces is not None and stem(replaces.test) != stem(pin.test)
            expected = None if renamed else replaces  # A renamed test has no pin under its new id yet.
            if self.read(pin.test, pin.target) != expected:
                raise Problem(
                    f"{self.name(path)} was changed by something else during this update, and was left as it is",
                    Step("Judge against the new pin:", Action.UPDATE),
                )
            if not self.remote:
                for (kind, blob), source in parts:
                    stored = self.folder / kind / blob.file
                    if not (stored.is_file() and files.sha256(stored) == blob.sha256):
                        files.copy(source, stored)
                        self.beside_pins(blob, kind)
                if assets:
                    # Many are text, and git may change the line ends of text in a checkout.
                    (self.folder / ASSETS / ".gitattributes").write_bytes(b"*.asset -text\n")
                if any(map(git.may_change_line_ends, engine)):
                    # The second line keeps this file out of Git LFS, where that tracks the whole folder.
                    (self.folder / ENGINES / ".gitattributes").write_bytes(b"* -text\n.gitattributes !filter\n")
            with files.atomic(path) as writer:
                writer.write(content)
            if replaces and renamed:
                self.path(replaces.test, replaces.target).unlink(missing_ok=True)

    def size_warnings(self, pin: Pin) -> list[str]:
        """For large files that are about to be committed as they are."""
        if self.remote:
            return []
        found = []
        for kind in _NOUNS:
            blobs = [blob for its_kind, blob in pin.blobs if its_kind == kind]
            size = sum(blob.bytes for blob in blobs)
            folder = self.folder / kind
            if size > LARGE_BYTES and not git.having(self.root, [folder / blobs[0].file], "filter", "lfs"):
                found.append(
                    f"this pin has {size / 1e6:.0f} MB in {self.name(folder)}/; set trt_store, or keep that under "
                    f"Git LFS with: git lfs track {shlex.quote(self.name(folder) + '/**')}"
                )
        return found

    def git_warnings(self, pin: Pin) -> list[str]:
        """For files that a commit would leave out or rewrite, so that only a fresh clone would fail."""
        blobs = []
        if not self.remote:
            blobs = [self.folder / kind / blob.file for kind, blob in pin.blobs]
        folder = self.name(self.folder)
        found = []
        left_out = git.ignored(self.root, [self.path(pin.test, pin.target), *blobs])
        if left_out:
            found.append(
                f"git ignores {self.name(left_out[0])}, so a fresh clone will fail; "
                f"end .gitignore with the lines !/{folder}/ and !/{folder}/**"
            )
        rewritten = git.having(self.root, blobs, "text", "set")
        if rewritten:
            found.append(
                f"git takes {self.name(rewritten[0])} for text and may change its line ends; "
                f"end .gitattributes with the line {folder}/*/** -text"
            )
        return found

    def _located(self, pin: Pin, kind: str, blobs: Sequence[Blob]) -> list[Path]:
        try:
            return [self.beside_pins(blob, kind) for blob in blobs]
        except Problem:
            if pin.in_store:
                return [self.require_remote().fetch(blob, kind) for blob in blobs]
            if self.remote:  # They may have been moved there by hand.
                with suppress(BadCopy):
                    return [self.remote.fetch(blob, kind) for blob in blobs]
            raise

    def _damaged(self, kind: str, path: Path, fault: str) -> DamagedBlob:
        return DamagedBlob(
            f"the pinned {_NOUNS[kind]} {fault}",
            f"Restore it from version control. All of {self.name(self.folder)}/ must be committed.",
            Step("Or pin again without it:", Action.UPDATE_AND_ACCEPT, Verdict.BROKEN_PIN),
            verdict=Verdict.BROKEN_PIN,
            details=[("file", self.name(path))],
        )
