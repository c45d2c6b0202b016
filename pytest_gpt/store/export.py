"""An export: a folder with an engine, the pin that says what it was checked against, and their hashes."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.engine import PIN_FILE, SUMS_FILE, Engine, refuse_reserved
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store import documents
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pin_json import decode, encode

_AGAIN = "Copy the whole folder again as binary files, or export it again."


def require_unused(folder: Path) -> None:
    """Raise a Problem unless the folder is empty, or can be made."""
    if os.path.lexists(os.path.realpath(folder)) and (not folder.is_dir() or any(folder.iterdir())):
        raise Problem(f"{folder} is in use, and was left as it is", "Name a new or empty folder.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Problem(f"{folder} cannot be made, since {nearest} is not a folder that takes files", "Name another.")


def write(folder: Path, pin: Pin, engine: Engine) -> dict[str, str]:
    """Write an export, and return each file's SHA-256. Their list is placed last, so a folder with it is whole."""
    refuse_reserved(pin.engine_parts)
    require_unused(folder)
    folder = Path(os.path.realpath(folder))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        partial = Path(name)
        blobs = pin.exported
        for file, source in zip(blobs, engine.paths, strict=True):
            files.copy(source, partial / file)
        (partial / PIN_FILE).write_bytes(encode(pin))
        sums = {file: files.sha256(partial / file) for file in [*blobs, PIN_FILE]}
        if any(sums[file] != blob.sha256 for file, blob in blobs.items()):
            raise Problem("the engine changed while it was copied", "Export it again.", verdict=Verdict.ERROR)
        for part in dict.fromkeys(pin.engine_parts):  # Each folder is an export by itself too.
            own = pin.of_part(part)
            (partial / part / PIN_FILE).write_bytes(encode(own))
            sums[f"{part}/{PIN_FILE}"] = files.sha256(partial / part / PIN_FILE)
            _write_sums(partial / part, {file: sums[f"{part}/{file}"] for file in [*own.exported, PIN_FILE]})
            sums[f"{part}/{SUMS_FILE}"] = files.sha256(partial / part / SUMS_FILE)
        _write_sums(partial, sums)
        for file in [*sums, SUMS_FILE]:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (partial / file).replace(folder / file)
    return sums


def _write_sums(folder: Path, sums: dict[str, str]) -> None:
    (folder / SUMS_FILE).write_bytes("".join(f"{digest}  {file}\n" for file, digest in sums.items()).encode())


def read_pin(folder: Path) -> Pin:
    """An export's pin, with its own hash checked."""
    if not folder.is_dir():
        fault = "is a file, not an exported folder" if folder.exists() else "does not exist"
        raise Problem(f"{folder} {fault}", f"Give the folder that an export wrote. It has a {PIN_FILE}.")
    missing = [name for name in (PIN_FILE, SUMS_FILE) if not (folder / name).is_file()]
    if len(missing) == 2:
        raise Problem(f"{folder} is not an export: it has no {PIN_FILE}", "Give the folder that an export wrote.")
    if missing:
        raise _damaged(folder, missing[0], "is missing")
    sums = documents.content_of(folder / SUMS_FILE, str(folder / SUMS_FILE))
    content = documents.content_of(folder / PIN_FILE, str(folder / PIN_FILE))
    files.refuse_lfs_content(content, str(folder / PIN_FILE))
    if hashlib.sha256(content).hexdigest().encode() not in sums.lower():
        raise _damaged(folder, PIN_FILE, f"has changed: its SHA-256 is not in {SUMS_FILE}")
    return decode(content, str(folder / PIN_FILE))


def read(folder: Path) -> tuple[Pin, list[Path]]:
    """The pin and the engine's files, with every hash checked."""
    pin = read_pin(folder)
    for name, blob in pin.exported.items():
        fault = blob.fault_of(folder / name, str(folder / name))
        if fault:
            raise _damaged(folder, name, fault)
    return pin, [folder / name for name in pin.exported]


def copy_checked(folder: Path, pin: Pin, paths: Sequence[Path], private: Path) -> list[Path]:
    """Copy some of an export's files, and check the hashes of the copies, which nobody else can change."""
    blobs = pin.exported
    copies = []
    for path in paths:
        name = path.relative_to(folder).as_posix()
        if not path.is_file():
            raise _damaged(folder, name, "is missing")
        copy = private / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
        fault = blobs[name].fault_of(copy, str(path))
        if fault:
            raise _damaged(folder, name, fault)
        copies.append(copy)
    return copies


def _damaged(folder: Path, name: str, fault: str) -> Problem:
    return Problem(f"the export {folder} is damaged: {name} {fault}", _AGAIN)
