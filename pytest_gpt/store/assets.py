"""The `assets=` keyword: files that belong to an engine, such as a tokenizer. A pin knows each by its content."""

from __future__ import annotations

import os
import shutil
import tempfile
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from pytest_gpt.core import files
from pytest_gpt.core.engine import MOST_FILES, is_plain_name
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.paths import Paths

_SUFFIX = ".asset"
"""Of every stored asset, so that no formatter or ignore rule takes it for one of the project's own files."""


def declared(given: object, paths: Paths) -> dict[str, Path]:
    """A copy of each file, named by its content, so that what is pinned is what the guard saw.

    The keys are paths in the folder of assets, where each listed file or folder lies under its own name.
    """
    found: dict[str, Path] = {}
    tops: dict[str, Path] = {}
    for top in _listed(given, paths):
        other = tops.setdefault(top.name.casefold(), top)
        if other is not top:
            raise Problem(
                f"assets: {paths.shown(other)} and {paths.shown(top)} would have one name in the folder of assets",
                "List each once. Rename one of two namesakes, or list the folder that holds it.",
            )
        for path in _files_of(top, paths):
            found[unicodedata.normalize("NFC", path.relative_to(top.parent).as_posix())] = path
            if len(found) > MOST_FILES:
                headline = f"assets: with {paths.shown(top)}, they are over the limit of {MOST_FILES:,} files"
                raise Problem(headline, "List only what the service needs, or pack the files into an archive.")
    try:
        check_names(found)
    except ValueError as error:
        raise Problem(f"assets: {error}", "Rename the file.") from None
    return {name: _copied(found[name], paths) for name in sorted(found)}


def with_folder(assets: Mapping[str, Path], folder: Path, paths: Paths) -> dict[str, Path]:
    """The user's assets, and the files of a folder that the guard itself has written."""
    if any(PurePosixPath(name).parts[0].casefold() == folder.name for name in assets):
        raise Problem(f'assets: "{folder.name}" is the name of the folder that Generate adds', "Rename yours.")
    return dict(sorted({**assets, **declared(folder, paths)}.items()))


def check_names(names: Collection[str]) -> None:
    """Raise ValueError unless assets can have these paths in one folder, on any file system."""
    if len(names) > MOST_FILES:
        raise ValueError(f"the assets are over the limit of {MOST_FILES:,} files")
    taken = {folder.as_posix().casefold() for name in names for folder in PurePosixPath(name).parents}
    for name in names:
        if not is_plain_name(name):
            raise ValueError(f"an asset cannot be named {name[:80]!r}")
        if name.casefold() in taken:
            raise ValueError(f"{name[:80]!r} has the name of another asset, on a disk that ignores letter case")
        taken.add(name.casefold())


def unpack(assets: Mapping[str, Path], folder: Path) -> None:
    """Copy the files into a folder, under their own names."""
    for name, source in assets.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)


def _listed(given: object, paths: Paths) -> list[Path]:
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        given = [given]
    if not isinstance(given, list | tuple) or not all(isinstance(path, str | os.PathLike) for path in given):
        raise Problem(f"assets: {repr(given)[:60]} is not a list of paths", 'Write assets=["tokenizer", "labels.txt"].')
    return [Path(os.path.abspath(paths.resolve(os.fspath(path)))) for path in given]


def _files_of(top: Path, paths: Paths) -> Iterator[Path]:
    """A listed file, or the files in a listed folder. What is listed may itself be a link to anywhere."""
    shown = paths.shown(top)
    if not top.is_dir():
        yield _checked_file(top, shown)
        return
    if files.lies_under(paths.root, top):  # It would have the pins, so each update would make the pin stale.
        raise Problem(f"assets: {top} holds the whole project", "List only what the service needs.")
    is_empty = True
    for path in _walk(top, top, shown, above=()):
        is_empty = False
        yield path
    if is_empty:
        raise Problem(f"assets: the folder {shown} has no files", "Fill it, or take it out of assets=.")


def _walk(folder: Path, top: Path, shown: str, above: tuple[str, ...]) -> Iterator[Path]:
    """`above` has the real paths of the folders on the way here."""
    real = os.path.realpath(folder)
    if real in above:
        raise Problem(f"assets: {shown} is a link to a folder that holds it", "Remove the link.")
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":  # Tools leave these, and others on each machine.
            continue
        name = f"{shown}/{path.name}"
        if not files.lies_under(path, top):
            raise Problem(
                f"assets: {name} is a link that leaves its folder",
                "Put a copy in its place. Or, if it is meant to ship, list the link itself in assets=.",
                details=[("target", os.path.realpath(path))],
            )
        if path.is_dir():
            yield from _walk(path, top, name, (*above, real))
        else:
            yield _checked_file(path, name)


def _checked_file(path: Path, shown: str) -> Path:
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise Problem(f"assets: {shown} is not a plain file", "Remove it.")
    files.require_file(path, shown, "assets")
    return path


def _copied(path: Path, paths: Paths) -> Path:
    folder = Path(tempfile.mkdtemp(dir=paths.scratch))
    return files.name_by_content(shutil.copyfile(path, folder / f"copy{_SUFFIX}"), folder)
