"""One run of a loop, with engines that are loaded in a worker."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem, counted
from pytest_gpt.core.timing import Call, weighted_sum
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.data.signature import Signature
from pytest_gpt.worker.client import Loaded, WorkerError
from pytest_gpt.workloads.loop.run_thread import MOST_CALLS, Driver
from pytest_gpt.workloads.loop.state import RunInWorker
from pytest_gpt.workloads.workload import RunFailed

_LONGER, _MORE_CALLS = 4, 16
"""Engines may take a loop this many times as far as the source models ever did, and this many calls more."""


def allowed_calls(most_by_the_source: int) -> int:
    return min(MOST_CALLS, _LONGER * most_by_the_source) + _MORE_CALLS


def run_with_engines(
    driver: Driver,
    loaded: Loaded,
    signatures: Mapping[str, Signature],
    inputs: Arrays,
    *,
    most_by_the_source: int | None = None,
    note: Callable[[str, Arrays], None] | None = None,
    is_timed: bool = False,
) -> tuple[Arrays, Call]:
    """The time is that of the engines and of `run`'s own code, without the way to the worker and back.

    `signatures` are by part, and name its state. `note` sees each call.
    """
    not_the_engines_fault: list[Problem] = []
    in_worker = RunInWorker(loaded, is_timed)

    def serve(part: str, arguments: Mapping[str, Any]) -> Arrays:
        signature, where = signatures[part], f"a call of {part or 'the engine'}"
        given = signature.bind(signature.flat(arguments, where), where, keep_state=True)
        try:
            if note:
                note(part, given)
        except Problem as problem:
            not_the_engines_fault.append(problem)
            raise
        try:
            return in_worker.call(part, signature.completed(given), signature.state)
        except ValueError as error:  # State that was kept from an earlier run.
            raise Problem(f"{where}: {error}") from None

    try:
        allowed = None if most_by_the_source is None else allowed_calls(most_by_the_source)
        finished = driver(copy.deepcopy(dict(inputs)), serve, allowed)
    except Problem as problem:
        if problem in not_the_engines_fault:
            raise
        if problem.verdict is Verdict.TIMEOUT:
            raise WorkerError(problem.headline, Verdict.TIMEOUT) from None
        message = f"{problem.headline}; with the source models it works"
        if most_by_the_source is not None:
            message += f", in at most {counted(most_by_the_source, 'call')}"
        raise RunFailed(message) from None
    finally:
        in_worker.close()
    own = _time_own_code(driver, signatures, inputs, in_worker) or finished.own
    return finished.outputs, weighted_sum([in_worker.time_in_engines(), own], [1, 1])


def _time_own_code(
    driver: Driver, signatures: Mapping[str, Signature], inputs: Arrays, finished: RunInWorker
) -> Call | None:
    """`run` once more, on the outputs that it has just got."""
    if not finished.can_be_replayed:
        return None
    answers = finished.answers()

    def answer(part: str, arguments: Mapping[str, Any]) -> Arrays:
        if arguments.keys() != signatures[part].inputs.keys():  # `load()` pays for this too.
            signatures[part].flat(arguments, part)
        return next(answers)

    return driver.time_alone(copy.deepcopy(dict(inputs)), answer)
