"""For the `pytest-gpt` command: what pytest makes of a project's settings, and which tests it collects."""

from __future__ import annotations

import io
from collections.abc import Generator, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress

import pytest

from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.hooks.naming import pin_id
from pytest_gpt.store.remote import without_secrets


def early_config(options: Sequence[str]) -> pytest.Config:
    """With the ini file read, and none of the user's code imported."""
    try:
        said = _quiet_pytest(options, _StopAtSettings())
    except _Found as found:
        return found.config
    raise Problem(f"pytest cannot read its settings: {said}", "Correct them, and run it again.")


def collected_tests(options: Sequence[str]) -> set[str]:
    collected = _Collected()
    _quiet_pytest([*options, "--collect-only"], collected)
    return collected.tests


def _quiet_pytest(options: Sequence[str], plugin: object) -> str:
    """Run pytest for what `plugin` sees. Returns the last line that it printed."""
    text = io.StringIO()
    with redirect_stdout(text), redirect_stderr(text):
        try:
            pytest.main([*options, "--assert=plain"], plugins=[plugin])
        except Exception as error:  # A missing ini file, or another plugin that cannot be imported.
            print(reason(error))
    return without_secrets(text.getvalue().strip().rpartition("\n")[2])


class _Found(BaseException):
    def __init__(self, config: pytest.Config) -> None:
        self.config = config


class _StopAtSettings:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        with suppress(ValueError):
            early_config.getini("trt_pins")
            raise _Found(early_config)
        raise pytest.UsageError("pytest does not load this plugin; add -p gpt to addopts")
        yield


class _Collected:
    def __init__(self) -> None:
        self.tests: set[str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """This comes before -k and -m deselect anything."""
        self.tests.add(pin_id(item))
