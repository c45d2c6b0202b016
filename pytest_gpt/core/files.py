"""Hashing, locking and atomic writing of files."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
import shutil
import tempfile
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from filelock import FileLock

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.problem import Problem

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
"""What `atomic` leaves behind if its process is killed."""


def sha256(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            total.update(chunk)
    return total.hexdigest()


def shown(path: Path, root: Path) -> str:
    """A path as messages and pins give it: from the root, or the name alone if it lies elsewhere."""
    path = Path(os.path.abspath(path))
    if path.is_relative_to(root):
        return path.relative_to(root).as_posix()
    return path.name


def lies_under(path: Path, folder: Path) -> bool:
    """Whether a path is inside a folder, once all links are followed."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def stays_inside(location: str) -> bool:
    """Whether a relative path that a file gives, joined to a folder, names something in that folder."""
    # As a Windows path, both kinds of slash separate and a drive letter is seen.
    place = PureWindowsPath(location)
    return bool(location) and "\0" not in location and not place.anchor and ".." not in place.parts


def slug(text: str, most: int = 60) -> str:
    """Text as a part of a file name that every file system takes."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", letters.lower())[:most].strip("-")


def json_text(content: bytes) -> str:
    """The text of JSON in any encoding that `json` reads, such as UTF-16. Bytes that are not text are replaced."""
    return content.decode(json.detect_encoding(content), errors="replace")


def text_of(path: Path) -> str:
    """A text file as editors and Windows shells save it: in UTF-8, or in UTF-16 with a byte order mark."""
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    return content.decode("utf-8-sig", errors="replace")


def refuse_lfs_pointer(path: Path, name: str) -> None:
    with path.open("rb") as file:
        refuse_lfs_content(file.read(100), name)


def refuse_lfs_content(content: bytes, name: str) -> None:
    if content[:100].removeprefix(codecs.BOM_UTF8).startswith(_LFS_POINTER):
        raise Problem(f"{name} is a Git LFS pointer, not the file itself", "Fetch it with: git lfs pull")


def require_file(path: Path, name: str, what: str) -> None:
    """Raise a Problem unless one of the user's files is there and can be read."""
    try:
        refuse_lfs_pointer(path, name)
    except FileNotFoundError:
        raise Problem(
            f"{what}: {name} does not exist",
            f"Correct the path. A relative one starts at {Placeholder.BASE_FOLDER}.",
            details=[("looked", str(path))],
        ) from None
    except OSError as error:
        raise Problem(f"{what}: {name} cannot be read: {error.strerror}", "Name a readable file.") from None


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a reader, or a crash, finds the old content or the new and nothing between."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that a power cut cannot keep a pin and lose the engine written before it."""
    with suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy(source: Path, path: Path) -> None:
    with source.open("rb") as reader, atomic(path) as writer:
        shutil.copyfileobj(reader, writer, 1 << 20)


def name_by_content(path: Path, folder: Path) -> Path:
    """Move a file into `folder`, under its SHA-256 and its suffix."""
    return path.replace(folder / f"{sha256(path)}{path.suffix}")


def machine_lock(subject: str) -> FileLock:
    """A lock among this user's processes on this machine. It ends with its owner and stays out of the repository."""
    user = os.getuid() if hasattr(os, "getuid") else ""
    key = hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir()) / f"pytest-gpt-{user}-{key}.lock")
