"""Choosing a backend, and keeping its worker warm from one guard to the next."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextlib import suppress

from pytest_gpt.backends import registry
from pytest_gpt.backends.machine import has_gpu
from pytest_gpt.backends.registry import AUTO, REFERENCE
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import pinned_runtime
from pytest_gpt.guard.settings import Settings
from pytest_gpt.store import scratch
from pytest_gpt.worker.client import Worker, WorkerError
from pytest_gpt.worker.process import surroundings


class Runtimes:
    def __init__(self, settings: Settings) -> None:
        scratch.remove_abandoned()
        self._settings = settings
        self._workers: dict[tuple[str, str], Worker] = {}
        self._faults: dict[tuple[str, Hashable], WorkerError] = {}
        """By backend and surroundings: one test may hide a GPU that the next one has."""

    def wanted(self, declared: object) -> object:
        return self._settings.backend if declared is None else declared

    def launch(self, declared: object) -> None:
        """Let a guard's likely worker start while this process does other work. `choose` reports any fault."""
        wanted = self.wanted(declared)
        likely = wanted
        if wanted == "auto":
            likely = next(name for name in AUTO if not registry.automatic()[name].absence())
        if isinstance(likely, str) and likely in registry.OURS and not self._workers:
            with suppress(WorkerError):
                self.worker(likely).launch()

    def choose(self, declared: object) -> Worker:
        """The worker of a guard's backend. Raises a Problem, with the verdict `SKIPPED` if it is merely absent."""
        for worker in self._workers.values():
            worker.start_afresh_if_needed()
        wanted = self.wanted(declared)
        if isinstance(wanted, list | tuple):
            raise Problem(
                f"backend: a guard has one backend, not the list {wanted!r}",
                "Name one. To find the fastest of several, give their list to pytest_gpt.tune().",
            )
        if wanted == "auto":
            candidates = list(AUTO)
        elif isinstance(wanted, str):
            candidates = [wanted]
        else:
            candidates = [repr(wanted)]
        for name in candidates:
            fault = self._fault(name)
            if fault is None:
                return self.worker(name)
            if name in self._settings.require:
                raise Problem(
                    f"{name} is required ({Placeholder.REQUIRE}), and is not available: {fault}",
                    f"Run this where {name} works, or drop {Placeholder.REQUIRE}={name}.",
                    verdict=Verdict.UNAVAILABLE,
                )
        assert fault is not None
        if name == REFERENCE:
            repair = f"Repair it with: pip install --force-reinstall {name}"
        elif name in AUTO or fault.status is Verdict.SKIPPED:
            verdict = Verdict.SKIPPED if self._settings.pins else Verdict.UNAVAILABLE  # Only a test can be skipped.
            raise Problem(f"{name} is not available: {fault}", verdict=verdict)
        else:
            repair = "Guards on other backends are not affected."
        raise Problem(f"{name} cannot start: {fault}", repair, verdict=Verdict.UNAVAILABLE)

    def auto_note(self, declared: object) -> str | None:
        """What `auto` comes to and why, if this guard leaves the choice to it."""
        if self.wanted(declared) != "auto":
            return None
        preferred, fallback = AUTO
        try:
            fault = self._fault(preferred)
            if fault and not has_gpu():  # There is nothing to install or repair.
                return None
            if fault:
                return f"backend auto is {fallback}, on the CPU, since {fault}"
        except Problem:  # Each guard reports it.
            return None
        platform = self.worker(preferred).describe().device.platform
        return f"backend auto is {preferred}: {platform.runtime} on {platform.device}"

    def worker(self, backend: str, python: str = sys.executable) -> Worker:
        if (backend, python) not in self._workers:
            self._workers[backend, python] = Worker(registry.find(backend), self._settings.timeout, python)
        return self._workers[backend, python]

    def as_pinned(self, platform: Platform, python: str) -> Worker:
        """A worker under another Python, which must have the runtime that a pin was made with."""
        if python == pinned_runtime.AUTO:
            today = self.worker(platform.backend)
            python = pinned_runtime.python_for(platform, today.describe().device.platform, today.progress.say)
        worker = self.worker(platform.backend, python)
        try:
            found = worker.describe().device.platform.runtime
        except WorkerError as fault:
            found = f"no working {platform.backend}: {fault}"
        if found != platform.runtime:
            raise Problem(
                f"{Placeholder.PINNED_PYTHON} has {found}, and the pin was made with {platform.runtime}",
                f"Give the Python of an environment with {platform.runtime} and filelock.",
            )
        return worker

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _fault(self, name: str) -> WorkerError | None:
        """Why this backend cannot run here."""
        if name in AUTO:
            absence = registry.automatic()[name].absence()  # Known without a worker's cost.
            if absence:
                return WorkerError(absence, Verdict.SKIPPED)
        key = name, surroundings()
        if key not in self._faults:
            try:
                self.worker(name).describe()
            except WorkerError as fault:
                self._faults[key] = fault
        return self._faults.get(key)
