"""An explanation in the making. Whatever goes wrong leaves a gap in it, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pytest_gpt.core.advice import Term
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
        self.set(gaps=list(dict.fromkeys([*self.explanation.gaps, text])))

    @contextmanager
    def attempt(self, lack: str) -> Iterator[None]:
        """`lack` says what is missing if the block fails."""
        try:
            yield
        except CannotTell as error:
            self.gap(f"{lack}: {error}")
        except WorkerError as fault:
            self.gap(f"{lack}: {fault}" + (f" ({Term.TIMEOUT})" if fault.status is Verdict.TIMEOUT else ""))
        except Problem as problem:
            self.gap(f"{lack}: {problem.headline}")
        except Exception as error:  # A verdict stands, whatever a graph or a profiler's output does to this code.
            self.gap(f"{lack}: {reason(error, 300)}")
