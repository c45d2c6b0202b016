"""Collects an explanation piece by piece. A step that fails leaves a note of what is missing, and raises nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.explain.subject import CannotTell
from pytest_gpt.worker.client import WorkerError


class Findings:
    def __init__(self) -> None:
        self.explanation = Explanation()

    def set(self, **fields: Any) -> None:
        self.explanation = replace(self.explanation, **fields)

    def gap(self, text: str) -> None:
        """Note something that the explanation lacks, unless that is noted already."""
        self.set(gaps=list(dict.fromkeys([*self.explanation.gaps, text])))

    @contextmanager
    def attempt(self, lack: str) -> Iterator[None]:
        """Turn any error in the block into a gap. `lack` says what is then missing."""
        try:
            yield
        except CannotTell as error:
            self.gap(f"{lack}: {error}")
        except WorkerError as fault:
            text = f"{lack}: {fault}"
            if fault.status is Verdict.TIMEOUT:
                text += f" ({Placeholder.TIMEOUT})"
            self.gap(text)
        except Problem as problem:
            self.gap(f"{lack}: {problem.headline}")
        except Exception as error:  # A verdict stands, whatever a graph or a profiler's output does to this code.
            self.gap(f"{lack}: {reason(error, 300)}")
