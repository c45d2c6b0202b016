"""Where reports go: the files that flags name, and what GitHub Actions offers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_gpt.hooks import options

if TYPE_CHECKING:
    from pytest_gpt.report.run import Run

_FLAGS = {"trt_json": "--trt-json", "trt_junit": "--trt-junit", "trt_html": "--trt-html"}


class Outputs:
    def __init__(self, config: pytest.Config) -> None:
        """The environment is read now, before a test can change it."""
        self.files: dict[str, Path] = {}
        for name, flag in _FLAGS.items():
            path = options.path_of(config, name)
            if path:
                self.files[flag] = path
        self.on_github = os.environ.get("GITHUB_ACTIONS") == "true"
        self._summary = os.environ.get("GITHUB_STEP_SUMMARY") if self.on_github else None
        self._root = config.rootpath
        self._workspace = Path(os.environ.get("GITHUB_WORKSPACE") or config.rootpath)
        taken = {}
        if getattr(config.option, "xmlpath", None):  # The option is absent if pytest's JUnit plugin is off.
            junitxml = options.path_of(config, "xmlpath")
            taken[os.path.realpath(str(junitxml))] = "--junitxml"
        for flag, path in self.files.items():
            other = taken.setdefault(os.path.realpath(path), flag)
            if other != flag:
                raise pytest.UsageError(f"{other} and {flag} both name {path}. Give each report a file of its own.")

    def write_files(self, run: Run) -> Iterator[str]:
        """Yields a complaint for each file that could not be written, and goes on with the others."""
        for flag, path in self.files.items():
            try:
                _write(path, _content(flag, run).encode())
            except OSError as error:
                yield f"{flag}: {path} could not be written: {error.strerror}. Choose another path."

    def write_summary(self, run: Run) -> Iterator[str]:
        if self._summary:
            from pytest_gpt.report import markdown

            try:
                with open(self._summary, "ab") as file:
                    file.write(markdown.summary(run).encode())
            except OSError as error:
                yield (
                    f"pytest-gpt: the job summary could not be written to {self._summary}: {error.strerror}. "
                    "In a container, mount the file that GITHUB_STEP_SUMMARY names."
                )

    def in_checkout(self, file: str) -> str:
        """A path from the rootdir, as GitHub knows it."""
        path = (self._root / file).resolve()
        workspace = self._workspace.resolve()
        if path.is_relative_to(workspace):
            return path.relative_to(workspace).as_posix()
        return Path(file).as_posix()


def _content(flag: str, run: Run) -> str:
    if flag == "--trt-json":
        from pytest_gpt.report import json_file

        return json_file.document(run)
    if flag == "--trt-junit":
        from pytest_gpt.report import junit

        return junit.document(run)
    from pytest_gpt.report.html import page

    return page.document(run)


def _write(path: Path, content: bytes) -> None:
    from pytest_gpt.core import files

    if path.is_symlink() or (path.exists() and not path.is_file()):  # A link, pipe or device must not be replaced.
        path.write_bytes(content)
    else:
        with files.atomic(path) as file:
            file.write(content)
