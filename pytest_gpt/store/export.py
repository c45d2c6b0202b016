"""An export: a folder with an engine, its assets and requirements, the pin that it passed, and their hashes."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.engine import PIN_FILE, SUMS_FILE, Engine, refuse_reserved
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store import documents
from pytest_gpt.store.blob import Blob
from pytest_gpt.store.pin import ASSETS, Pin
from pytest_gpt.store.pin_json import decode, encode

REQUIREMENTS_FILE = "requirements.txt"
_AGAIN = "Copy the whole folder again as binary files, or export it again."


def require_unused(folder: Path) -> None:
    """Raise a Problem unless the folder is empty, or can be made."""
    if os.path.lexists(os.path.realpath(folder)) and (not folder.is_dir() or any(folder.iterdir())):
        raise Problem(f"{folder} is in use, and was left as it is", "Name a new or empty folder.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Problem(f"{folder} cannot be made, since {nearest} is not a folder that takes files", "Name another.")


def write(folder: Path, pin: Pin, engine: Engine, assets: Mapping[str, Path], requirements: str) -> dict[str, str]:
    """Write an export, and return each file's SHA-256. Their list is placed last, so a folder with it is whole."""
    refuse_reserved(pin.engine_parts)
    require_unused(folder)
    folder = Path(os.path.realpath(folder))
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        partial = Path(name)
        sums = {}
        for (file, blob), source in zip(pin.exported.items(), engine.paths, strict=True):
            sums[file] = _copy(source, blob, partial, file)
        sums |= _write_beside_the_engine(partial, pin, assets, requirements)
        for part in dict.fromkeys(pin.engine_parts):  # Each folder is an export by itself too.
            own = pin.of_part(part)
            own_sums = {file: blob.sha256 for file, blob in own.exported.items()}
            own_sums |= _write_beside_the_engine(partial / part, own, assets, requirements)
            _write_sums(partial / part, own_sums)
            own_sums[SUMS_FILE] = files.sha256(partial / part / SUMS_FILE)
            sums |= {f"{part}/{file}": digest for file, digest in own_sums.items()}
        _write_sums(partial, sums)
        for file in [*sums, SUMS_FILE]:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (partial / file).replace(folder / file)
    return sums


def _write_beside_the_engine(folder: Path, pin: Pin, assets: Mapping[str, Path], requirements: str) -> dict[str, str]:
    sums = {}
    for name, blob in pin.matched.assets.items():
        file = f"{ASSETS}/{name}"
        if (folder / file).exists():
            raise Problem(f"the engine has a file {file}, where an asset belongs", "Rename the asset, and pin again.")
        sums[file] = _copy(assets[name], blob, folder, file)
    if not (folder / REQUIREMENTS_FILE).exists():  # A backend's engine may bring its own.
        (folder / REQUIREMENTS_FILE).write_bytes(requirements.encode())
        sums[REQUIREMENTS_FILE] = files.sha256(folder / REQUIREMENTS_FILE)
    (folder / PIN_FILE).write_bytes(encode(pin))
    sums[PIN_FILE] = files.sha256(folder / PIN_FILE)
    return sums


def _copy(source: Path, blob: Blob, folder: Path, name: str) -> str:
    files.copy(source, folder / name)
    if files.sha256(folder / name) != blob.sha256:
        raise Problem(f"{name} changed while it was copied", "Export it again.", verdict=Verdict.ERROR)
    return blob.sha256


def _write_sums(folder: Path, sums: dict[str, str]) -> None:
    (folder / SUMS_FILE).write_bytes("".join(f"{digest}  {file}\n" for file, digest in sums.items()).encode())


def require_an_export(folder: Path) -> None:
    """Raise a Problem unless the folder is an export, if only a damaged one."""
    if not folder.is_dir():
        fault = "is a file, not an exported folder" if folder.exists() else "does not exist"
        raise Problem(f"{folder} {fault}", f"Give the folder that an export wrote. It has a {PIN_FILE}.")
    if not any((folder / name).is_file() for name in (PIN_FILE, SUMS_FILE)):
        raise Problem(f"{folder} is not an export: it has no {PIN_FILE}", "Give the folder that an export wrote.")


def read_pin(folder: Path) -> Pin:
    """An export's pin, with its own hash checked."""
    require_an_export(folder)
    for name in (PIN_FILE, SUMS_FILE):
        if not (folder / name).is_file():
            raise _damaged(folder, name, "is missing")
    sums = documents.content_of(folder / SUMS_FILE, str(folder / SUMS_FILE))
    content = documents.content_of(folder / PIN_FILE, str(folder / PIN_FILE))
    files.refuse_lfs_content(content, str(folder / PIN_FILE))
    if hashlib.sha256(content).hexdigest().encode() not in sums.lower():
        raise _damaged(folder, PIN_FILE, f"has changed: its SHA-256 is not in {SUMS_FILE}")
    return decode(content, str(folder / PIN_FILE))


def read(folder: Path) -> tuple[Pin, list[Path]]:
    """The pin and the engine's files, with their hashes and those of the assets checked."""
    pin = read_pin(folder)
    for name, blob in (pin.exported | pin.exported_assets).items():
        fault = blob.fault_of(folder / name, str(folder / name))
        if fault:
            raise _damaged(folder, name, fault)
    return pin, [folder / name for name in pin.exported]


def faults(folder: Path) -> list[Problem]:
    """What is wrong with the files that the pin names, or else with the others in the list of hashes."""
    try:
        pin, _ = read(folder)
    except Problem as problem:
        return [problem]
    checked = {*pin.exported, *pin.exported_assets, PIN_FILE}
    found = []
    for line in files.text_of(folder / SUMS_FILE).splitlines():
        digest, name = line[:64].lower(), line[66:]
        if name in checked or not files.stays_inside(name):
            continue
        if not (folder / name).is_file():
            found.append(_damaged(folder, name, "is missing"))
        elif files.sha256(folder / name) != digest:
            found.append(_damaged(folder, name, f"has changed: its SHA-256 is not the one in {SUMS_FILE}"))
    return found


def copy_checked(folder: Path, pin: Pin, paths: Sequence[Path], private: Path) -> list[Path]:
    """Copy some of an export's files, and check the hashes of the copies, which nobody else can change."""
    blobs = pin.exported | pin.exported_assets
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
