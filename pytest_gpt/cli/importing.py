"""`pytest-gpt import`: trtexec's engine as a pin."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt.hooks.importing import run_import


def run(arguments: Namespace) -> int:
    return run_import(arguments.cache, arguments.engine, [arguments.test, *arguments.for_pytest])
