"""The folder of pins, with the engines and references that they name."""

from __future__ import annotations

import hashlib
import shutil
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core.problem import Problem, Step
from pytest_gpt.store import files
from pytest_gpt.store.pin import Blob, Pin, decode, encode

LARGE_BYTES = 50_000_000


class DamagedBlob(Problem):
    """A pinned file is missing, or is not what the pin says."""


def blob_of(path: Path) -> Blob:
    return Blob(path.name, path.stat().st_size)


@dataclass(frozen=True)
class PinStore:
    folder: Path
    root: Path
    """Where the paths in messages start."""
    url: str | None = None

    def path(self, test: str, target: str) -> Path:
        return self.folder / f"{_stem(test)}.{target}.json"

    def name(self, path: Path) -> str:
        return files.shown(path, self.root) if path.is_relative_to(self.root) else str(path)

    def targets(self, test: str) -> list[str]:
        """The targets for which this test has a pin."""
        return sorted(path.name.split(".")[1] for path in self.folder.glob(f"{_stem(test)}.*.json"))

    def read(self, test: str, target: str) -> Pin | None:
        path = self.path(test, target)
        try:
            files.refuse_lfs_pointer(path, self.name(path))
            return decode(path.read_bytes(), self.name(path))
        except FileNotFoundError:
            return None

    def engine(self, pin: Pin) -> list[Path]:
        """The pinned engine's files, with their hashes checked."""
        return [self._checked("engine", "engines", blob) for blob in pin.engine]

    def references(self, pin: Pin) -> Path:
        return self._checked("reference file", "references", pin.references)

    def write(self, pin: Pin, engine: Sequence[Path], references: Path, replaces: Pin | None) -> None:
        """Store the files, then the pin. `replaces` is the pin that the guard judged against."""
        target = pin.matched.platform.target
        path = self.path(pin.test, target)
        with files.machine_lock(str(self.folder.resolve())):
            if self.read(pin.test, target) != replaces:
                raise Problem(
                    f"{self.name(path)} was changed by something else during this update, and was left as it is",
                    Step("Judge against the new pin:", "--trt-update"),
                )
            for kind, source in [*(("engines", part) for part in engine), ("references", references)]:
                stored = self.folder / kind / source.name
                if not (stored.is_file() and files.sha256(stored) == stored.stem):
                    with source.open("rb") as reader, files.atomic(stored) as writer:
                        shutil.copyfileobj(reader, writer)
            with files.atomic(path) as writer:
                writer.write(encode(pin))

    def size_warnings(self, pin: Pin) -> list[str]:
        sizes = {"engines": sum(blob.bytes for blob in pin.engine), "references": pin.references.bytes}
        return [
            f"this pin has {size / 1e6:.0f} MB in {self.name(self.folder / kind)}/; keep that under Git LFS with: "
            f'git lfs track "{self.name(self.folder / kind)}/**"'
            for kind, size in sizes.items()
            if size > LARGE_BYTES
        ]

    def _checked(self, what: str, kind: str, blob: Blob) -> Path:
        path = self.folder / kind / blob.file
        if not path.is_file():
            fault = "is missing"
        else:
            files.refuse_lfs_pointer(path, f"the pinned {what} {self.name(path)}")
            size = path.stat().st_size
            if size < blob.bytes:
                fault = f"is truncated: {size:,} of {blob.bytes:,} bytes"
            elif files.sha256(path) != path.stem:
                fault = "has changed: its SHA-256 is not the pinned one"
            else:
                return path
        raise DamagedBlob(
            f"the pinned {what} {fault}",
            f"Restore it from version control. All of {self.name(self.folder)}/ must be committed.",
            Step("Or pin again without it:", "--trt-update --trt-accept"),
            verdict="broken-pin",
            details=[("file", self.name(path))],
        )


def _stem(test: str) -> str:
    """The readable end of a test's id, and a digest of all of it, since ids can differ in case or punctuation alone."""
    whole = unicodedata.normalize("NFC", test).encode(errors="backslashreplace")
    return f"{files.slug(test.partition('::')[2]) or 'test'}-{hashlib.sha256(whole).hexdigest()[:10]}"


def folder_name(test: str, target: str) -> str:
    """A name for the files that a guard keeps elsewhere, which matches its pin's."""
    return f"{_stem(test)}.{target}"
