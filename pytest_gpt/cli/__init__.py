"""The `pytest-gpt` command. It exits with 0 on success, 1 if the work failed, and 2 on bad usage or input."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from pytest_gpt.cli import output, parser
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser.parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A test's id can have any letter, and a console may not.
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = getattr(arguments, "json", False)
    try:
        status: int = import_module(f"{__name__}.{arguments.module}").run(arguments)
        sys.stdout.flush()
        return status
    except Problem as problem:
        output.failure(problem, as_json)
        if problem.verdict in (Verdict.UNAVAILABLE, Verdict.ERROR, Verdict.STALE):
            return 1
        return 2
    except ModuleNotFoundError as error:  # A service installs this package without what only its commands need.
        headline = f"{arguments.command} needs {error.name}, which is not installed"
        advice = "Run it in an environment where pytest-gpt is installed with its dependencies."
        output.failure(Problem(headline, advice), as_json)
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python flushes again as it exits, which would print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        headline = f"{error.filename or 'a file'} could not be read or written: {error.strerror or error}"
        advice = "Check the path, the free space and the permissions."
        output.failure(Problem(headline, advice), as_json)
        return 1
    except KeyboardInterrupt:
        return 130
