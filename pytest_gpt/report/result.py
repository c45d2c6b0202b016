"""A guard's result as its user holds it: from `tune`, or as the fixture `trt_result`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from xml.etree import ElementTree

from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.trials import Trial
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.accuracy.findings import ScoreResult
from pytest_gpt.report import explanation, terminal
from pytest_gpt.report.run import Run
from pytest_gpt.report.spelling import PYTHON
from pytest_gpt.serving.exportable import Exportable
from pytest_gpt.serving.triton import repository


@dataclass(frozen=True)
class ResultData:
    record: Record
    winner: Exportable | None
    """None if no engine passed."""
    explain: Callable[[], Explanation] | None = None
    """None in another process than the guard's."""


class ExplainedResult(Explanation):
    """Print it for the worst layers and operators."""

    def __str__(self) -> str:
        return "\n".join([*explanation.lines(self), *explanation.steps(self)])


class Result:
    """What a guard measured. Print it for a summary. In a failure's result, what was not reached is None."""

    route: str
    backend: str
    loss: float
    """The worst loss, holdout included, under the tolerance that comes nearest to its threshold."""
    served_ms: float
    """The wall time of one sample through the code that `load()` runs."""
    versus_ms: float | None
    """The time of one sample through `versus=`, or else the source model. In a plain check it is the pin's figure."""
    versus_speedup: float | None
    """That time over the served time, from their race."""
    latency_ms: float
    """The engine's call alone, by `clock`."""
    clock: str
    """`wall`, or `gpu` for the time on the device."""
    speedup: float | None
    """Over the default route. In a plain check it is the pin's figure."""
    ratio: float | None
    """This engine's time over the pinned engine's; None when there was no race."""
    scores: list[ScoreResult]
    """For `data` and the holdout. Each has its `score`, the `source` model's, the `drop`, and its `low` and `high`."""
    trials: list[Trial]
    warnings: list[str]

    def __init__(self, found: Callable[[], ResultData], is_ready: Callable[[], bool] = lambda: True) -> None:
        """A fixture's result is made before its guard has run."""
        self._found = found
        self._is_ready = is_ready

    @classmethod
    def of(cls, found: ResultData) -> Result:
        return cls(lambda: found)

    def __reduce__(self) -> tuple[object, ...]:
        """So that a failure can come back from a pool of processes."""
        if self._found().winner:
            raise TypeError(
                "A result's engine lives in this process's temporary files. Export it, and pass the folder."
            )
        return Result.of, (replace(self._found(), explain=None),)

    def explain(self) -> Explanation:
        """Which layers lose the accuracy, and which operators take the time. This builds and profiles, once."""
        __tracebackhide__ = True
        explain = self._found().explain
        if explain is None:
            raise ValueError("A result can be explained only in the process that made it.")
        return ExplainedResult(**vars(explain()))

    def export(self, folder: str | os.PathLike[str], *, layout: Literal["plain", "triton"] = "plain") -> Path:
        """Write the engine, and what it was checked against, to a new or empty folder that `load` opens.

        With `layout="triton"`, the folder is a model repository for Triton Inference Server.
        """
        __tracebackhide__ = True
        if layout not in ("plain", "triton"):
            raise ValueError(f'layout must be "plain" or "triton", not {layout!r}.')
        winner, path = self._found().winner, Path(folder).expanduser()
        if winner is None:
            raise ValueError("There is nothing to export, since no engine passed.")
        try:
            if layout == "triton":
                repository.write(path, winner)
            else:
                winner.write(path)
        except Problem as problem:
            raise ValueError(PYTHON.in_full(problem, verdict=False)) from None
        return path

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            __tracebackhide__ = True
            if name not in Result.__annotations__:
                raise AttributeError(f"The result has no {name!r}. It has: {', '.join(Result.__annotations__)}.")
            return getattr(self._found().record, name)

    def __dir__(self) -> list[str]:
        return [*Result.__annotations__, "explain", "export"]

    def __repr__(self) -> str:
        return f"<trt_result of {self.route!r}>" if self._is_ready() else "<trt_result, not filled in yet>"

    def __str__(self) -> str:
        return "\n".join(terminal.single(self._found().record)) if self._is_ready() else repr(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles stay out of the notebook's."""
        from pytest_gpt.report.html import page

        attributes = {"srcdoc": page.document(Run([self._found().record])), "sandbox": "", "title": "pytest-gpt"}
        frame = ElementTree.Element("iframe", attributes, style="width:100%;height:720px;border:0")
        return ElementTree.tostring(frame, encoding="unicode", method="html")
