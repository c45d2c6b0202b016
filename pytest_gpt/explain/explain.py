"""Find the layers that lose accuracy and the operators that cost time."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from pytest_gpt.core.explanation import Explanation
from pytest_gpt.explain.findings import Findings
from pytest_gpt.explain.subject import Subject
from pytest_gpt.explain.which_layer import explain_layers
from pytest_gpt.explain.which_operator import explain_operators
from pytest_gpt.limits.accuracy.limit import result_of


def explain(subject: Subject) -> Explanation:
    """Explain as much as one timeout allows. What could not be found out is listed in the result's gaps."""
    found = Findings()
    found.set(about_accuracy=subject.moved or subject.is_inaccurate, moved=subject.moved)
    workers = [subject.bench.worker]
    if subject.pinned_worker:
        workers.append(subject.pinned_worker)
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker.one_timeout())
        if subject.engine is None and not subject.moved:
            with found.attempt("the nearest miss was not built again"):
                subject = _rebuilt(subject)
        questions = [("the layers are not ranked", explain_layers)]
        if subject.engine:
            questions.append(("the engine is not profiled", explain_operators))
        if not subject.is_inaccurate:  # The question that the failure raises goes first, in case the time runs out.
            questions.reverse()
        for lack, question in questions:
            with found.attempt(lack):
                question(subject, found)
    for worker in workers:
        with found.attempt("the engines were not unloaded"):
            worker.release()
        worker.take_log()  # Or the next guard's first trial would have it.
    return found.explanation


def _rebuilt(subject: Subject) -> Subject:
    """The subject with its route built and checked again, since a search keeps no engine that failed."""
    bench = subject.bench
    engine = bench.build(subject.route, bench.workload.paths.scratch)
    summary = bench.accuracy(engine, bench.workload.sets)
    return replace(subject, engine=engine, figures=result_of(summary).figures)
