"""Choosing a backend, and keeping its worker warm from one guard to the next."""

from __future__ import annotations

import sys

from pytest_gpt import backends
from pytest_gpt.backends.trt import library
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.worker.client import Fault, Worker

CHOICES = ("auto", *backends.NAMES)


class Runtimes:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._workers: dict[tuple[str, str], Worker] = {}
        self._absent: dict[str, str] = {}

    def choose(self, declared: object) -> Worker:
        """The worker of a guard's backend. Raises a Problem, with the verdict `skipped` unless it is required."""
        wanted = self._settings.backend if declared is None else declared
        if wanted not in CHOICES:
            raise Problem(f"backend: there is no backend {wanted!r}", nearest(str(wanted), CHOICES))
        for name in backends.NAMES if wanted == "auto" else [str(wanted)]:
            absence = self.absence(name)
            if absence is None:
                return self.worker(name)
            if name in self._settings.require:
                raise Problem(
                    f"{name} is required (--trt-require), and is not available: {absence}",
                    f"Run this where {name} works, or drop --trt-require={name}.",
                    verdict="unavailable",
                )
        if name == "onnxruntime":  # It is installed with this plugin, so the environment is broken.
            raise Problem(
                f"onnxruntime cannot start: {absence}",
                "Repair it with: pip install --force-reinstall onnxruntime",
                verdict="unavailable",
            )
        raise Problem(f"{name} is not available: {absence}", verdict="skipped")

    def auto_note(self, declared: object) -> str | None:
        """What `auto` comes to and why, if this guard leaves the choice to it."""
        if (self._settings.backend if declared is None else declared) != "auto":
            return None
        if absence := self.absence("tensorrt"):
            return f"backend auto is onnxruntime, on the CPU, since {absence}"
        platform = self.worker("tensorrt").describe()[0].platform
        return f"backend auto is tensorrt: {platform.runtime} on {platform.device}"

    def absence(self, name: str) -> str | None:
        """Why this backend cannot run here, or None if it can."""
        if name == "tensorrt" and library.installed() is None:  # Known without the cost of a worker.
            return library.NOT_INSTALLED
        if name not in self._absent:
            try:
                self.worker(name).describe()
            except Fault as fault:
                self._absent[name] = str(fault)
        return self._absent.get(name)

    def worker(self, backend: str, python: str = sys.executable) -> Worker:
        return self._workers.setdefault((backend, python), Worker(backend, self._settings.timeout, python))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
