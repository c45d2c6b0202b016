"""Taking turns at a device, among all of this user's runs on the machine."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from filelock import Timeout

from pytest_gpt.core import files
from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.worker.client import Worker

_QUIET_SECONDS = 3.0
"""After a wait this long, the user is told of it."""
_LEAST_WAIT = 15.0
"""A short limit for one's own routes says nothing of how long another run's turn takes."""


@contextmanager
def timing(worker: Worker) -> Iterator[None]:
    """Hold the worker's device, so that no other run times anything on it meanwhile."""
    lock = files.machine_lock(f"timing on {worker.describe().device.lock}")
    limit = max(worker.timeout, _LEAST_WAIT)
    try:
        lock.acquire(timeout=_QUIET_SECONDS)
    except Timeout:
        worker.progress.say(f"waiting up to {limit:g} s for another run to end its timing on this device")
        try:
            lock.acquire(timeout=limit - _QUIET_SECONDS)
        except Timeout:
            raise Problem(
                f"nothing was timed: after a wait of {limit:g} s, another run still holds this device",
                f"End that run, which may be suspended; or wait longer, with {Placeholder.TIMEOUT}.",
                verdict=Verdict.INCONCLUSIVE,
                details=[("lock", str(lock.lock_file))],
            ) from None
    try:
        yield
    finally:
        lock.release()


def untimed_use(worker: Worker) -> AbstractContextManager[object]:
    """Hold the device for work that is not timed, if it is a GPU: there any work spoils another run's timing."""
    if worker.describe().device.exclusive:
        return timing(worker)
    return nullcontext()
