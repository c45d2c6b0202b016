"""A kernel's pinned answers: for each case, a digest of the inputs and one of the answer."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_gpt.core import files
from pytest_gpt.core.advice import Action, Placeholder, Step
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.store.answers import FOLDER, Answers, encode, load
from pytest_gpt.store.names import folder_name
from pytest_gpt.store.pins import PinStore
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import plan
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import Rules


def entry(inputs: Inputs, chosen: Array, suite: Suite) -> str:
    """The question's digest, then the answer's."""
    rules, answer = suite.rules, hashlib.sha256()
    asked = f"{inputs.digest()} {suite.compared} {rules.relative} {rules.largest} {rules.nan}"
    for name in ("zeros", "masked", "output"):  # Only where they are set, or older pins would go stale.
        asked += f" {getattr(rules, name)}" if getattr(rules, name) != getattr(Rules, name) else ""
    for row in arrays.to_host(chosen):
        indices = row if suite.compared == "order" or row.dtype == bool else np.sort(row)
        answer.update((np.packbits(row) if row.dtype == bool else indices.astype("<i8")).tobytes())
    return f"{hashlib.sha256(asked.encode()).hexdigest()[:12]} {answer.hexdigest()[:12]}"


@dataclass(frozen=True)
class Pins:
    """The file of one test function on one kind of device."""

    path: Path
    shown: str
    test: str
    target: str

    @classmethod
    def of(cls, folder: Path, root: Path, test: str, device: str | None) -> Pins:
        target = files.slug(devices.describe(device))
        path = folder / FOLDER / f"{folder_name(test, target)}.json"
        return cls(path, PinStore(folder, root).name(path), test, target)

    def predate(self, family: str) -> bool:
        """Whether the file was written before there was such a family."""
        families = {case.partition("-")[0] for case in self._read()}
        return family in plan.ADDED and bool(families) and families.isdisjoint(plan.ADDED)

    def require_checked(self, cases: Collection[str]) -> None:
        """Raise a Problem if the file has an answer to any other case than these, since nothing would check it."""
        dropped = sorted({name.partition(" #")[0] for name in self._read()}.difference(cases))
        if dropped:
            raise self._weaker(f"the test no longer checks the pinned answers to {listing(dropped)}")

    def require_answered(self, case: str, answered: Collection[str]) -> None:
        """Raise a Problem if the file has an answer to this case that the test did not give."""
        for name in self._read():
            if name.partition(" #")[0] == case and name not in answered:
                raise self._weaker(f"{name} has a pinned answer, and the test now gives none")

    def _weaker(self, headline: str) -> Problem:
        return Problem(
            headline,
            "Undo that. Or delete the file, which shows in pytest-gpt diff, and pin what is left.",
            verdict=Verdict.WEAKER,
            details=[("pins", self.shown)],
        )

    def needs_writing(self, case: str, found: str, update: bool, accept: bool) -> bool:
        """Raise a Problem if the answer is not the pinned one, and this run may not pin it."""
        pinned = self._read().get(case)
        if pinned == found:
            return False
        details = [("pins", self.shown)]
        if pinned and pinned.split()[0] == found.split()[0]:
            if not accept:
                raise Problem(
                    f"the answer to {case} is valid, but it is not the pinned one: the kernel breaks ties another way",
                    Step("If that is meant, pin it:", Action.UPDATE_AND_ACCEPT, Verdict.CHANGED),
                    verdict=Verdict.CHANGED,
                    details=details,
                )
        elif not update:
            missing = f"{case} has no pinned answer for {self.target}"
            stale = f"the answer to {case} was pinned for other inputs: the options, the seed or a library changed"
            headline, verdict = (stale, Verdict.STALE) if pinned else (missing, Verdict.NO_PIN)
            raise Problem(headline, Step("Pin it:", Action.UPDATE), verdict=verdict, details=details)
        return True

    def write(self, entries: dict[str, str]) -> None:
        try:
            with files.machine_lock(str(self.path.resolve())):
                content = encode(Answers(self.test, self.target, self._read() | entries))
                with files.atomic(self.path) as file:
                    file.write(content)
        except OSError as error:
            raise Problem(
                f"{self.shown} could not be written: {error.strerror}",
                f"Choose another folder with {Placeholder.PINS}.",
            ) from None

    def _read(self) -> dict[str, str]:
        return load(self.path, self.shown).cases if os.path.lexists(self.path) else {}
