"""The one exception that a guard reports to its user, and helpers for wording it."""

from __future__ import annotations

import difflib
import math
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Final

from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.verdicts import Verdict


class Problem(Exception):
    """A guard cannot pass. The headline stands alone; details are labelled lines."""

    def __init__(
        self,
        headline: str,
        *steps: Step | str,
        verdict: Verdict = Verdict.INVALID,
        details: Iterable[tuple[str, str]] = (),
    ) -> None:
        super().__init__(headline)
        self.headline: Final = headline
        self.verdict: Final = verdict
        self.details: Final = tuple(details)
        self.steps: Final = tuple(Step(step) if isinstance(step, str) else step for step in steps)

    def but(
        self,
        headline: str | None = None,
        steps: Iterable[Step | str] | None = None,
        details: Iterable[tuple[str, str]] | None = None,
    ) -> Problem:
        """A copy with other parts. A Problem is never edited, since whoever raised it may still hold it."""
        if headline is None:
            headline = self.headline
        if steps is None:
            steps = self.steps
        if details is None:
            details = self.details
        return Problem(headline, *steps, verdict=self.verdict, details=details)


def undeclared(headline: str, keyword: str, example: str) -> Problem:
    fixture = Step(f"Or define a trt_{keyword} fixture.", Action.DEFINE_FIXTURE)
    return Problem(headline, f"Add {keyword}={example} to {Placeholder.DECLARATION}.", fixture)


class DiskProblem(Problem):
    """A file could not be read or written, which says nothing about the guard or its engine."""

    @classmethod
    def of(cls, error: OSError) -> DiskProblem:
        return cls(
            f"a file could not be read or written: {error.strerror or error}",
            "Check the free space and the permissions, then run it again. No pin was harmed.",
            verdict=Verdict.ERROR,
            details=[("file", str(error.filename))] if error.filename else [],
        )


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or else lists the choices."""
    known = list(choices)
    close = difflib.get_close_matches(word, known, n=1)
    if close:
        return f"Did you mean {close[0]}?"
    return f"Use one of: {listing(known, 24)}."


def listing(names: Sequence[str], most: int = 6) -> str:
    """The first few names, with a count of the rest."""
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun += "s"
    return f"{count:,} {noun}"


def reason(error: BaseException, most: int = 1500) -> str:
    """An exception as one line of text."""
    text = " ".join(str(error).split())
    if len(text) > most:
        text = text[:most] + " [...]"
    if not text:
        return type(error).__name__
    return f"{type(error).__name__}: {text}"


def checked_number(what: str, value: object, signed: bool = False) -> float:
    """A number that the user declared, as a float. It must be finite and, unless `signed`, not negative."""
    __tracebackhide__ = True
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not math.isfinite(value) or (float(value) < 0 and not signed):
        demand = "finite" if signed else "finite and not negative"
        raise ValueError(f"{what} must be {demand}, not {value!r}.")
    return float(value)


@contextmanager
def user_code(what: str, kind: type[Problem] = Problem) -> Iterator[None]:
    """Turn an exception from a user's function into a Problem that names the line it came from."""
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if "pytest_gpt" not in frame.filename]
        own = [frame for frame in theirs if "site-packages" not in frame.filename] or theirs
        place = []
        if own:
            place.append(("at", f"{own[-1].filename}:{own[-1].lineno}"))
        raise kind(f"{what} raised {reason(error)}", details=place) from None
