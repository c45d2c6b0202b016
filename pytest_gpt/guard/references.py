"""Today's references: how they are taken, what they cannot show, and how they stand against a pin's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.progress import tracked
from pytest_gpt.core.routes import of_part
from pytest_gpt.core.verdicts import Status, Verdict
from pytest_gpt.data.batches import Batch
from pytest_gpt.guard import confidence
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.pin_status import PinStatus
from pytest_gpt.limits.accuracy import vacuity
from pytest_gpt.limits.accuracy.limit import ACCURACY, result_of
from pytest_gpt.limits.figures import GateResult
from pytest_gpt.models.source import ONNX, Traced
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.workloads import scoring
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.references import References, other_outputs, shared_samples
from pytest_gpt.workloads.workload import Workload

_MODEL_MOVED = "the model moved, not the route"


def take(workload: Workload) -> Path:
    """Write today's archive of references."""
    path = workload.paths.scratch / "references.zip"
    count = sum(len(samples.items) for samples in workload.sets)
    outputs = tracked(workload.source_models.worker.progress, "taking references", workload.references(), count)
    rows = [samples.row_calls.entry(samples.items[0].split) for samples in workload.sets if samples.row_calls]
    write_archive(path, itertools.chain(outputs, scoring.truths(workload), rows))
    return files.name_by_content(path, path.parent)


def doubts(case: Case, references: References) -> list[str]:
    """Refuse a tolerance that guards nothing. Returns warnings for whatever else makes a pass mean less."""
    workload, found = case.workload, []
    confidence.require_enough(workload, references)
    scoring.refuse_vacuous(workload, references)
    if workload.rules:
        found += vacuity.refuse_vacuous_tolerance(
            [rule.on_every_sample() for rule in workload.rules],
            lambda: ((workload.inputs(one), references[one]) for _, one in workload.each_sample()),
        )
    found += _quantised_models(workload)
    if not case.matched.supplied:
        for part in workload.parts.keys() - case.with_declared_shapes:
            found += _fixed_batch(case, part)
    found += dict.fromkeys(warning for samples in workload.sets for warning in samples.warnings)
    return [*found, *workload.thin_data()]


def _quantised_models(workload: Workload) -> Iterator[str]:
    data = workload.data
    if len(data.supplied(data.items[0])) >= len(workload.outputs):  # The samples bring every reference.
        return
    for source in workload.parts.values():
        model = source.reference
        if not model.eager and ONNX in model.formats and model.export(ONNX, {}, {}, []).quantised:
            yield (
                f"{model.fingerprint.name} is quantised already, so it is its own reference and the loss from "
                "quantising is not measured; give the float model as model=, and this file as engine="
            )


def _fixed_batch(case: Case, part: str) -> Iterator[str]:
    """An engine that is built for a range has a free axis only where the calls differ, and so may a module's export."""
    workload, model = case.workload, case.workload.parts[part].reference
    if not (model.eager or (model.stated and case.backend.device.fixes_shapes)):
        return
    usage = workload.usage(part)
    usual = {name: tuple(span.opt) for name, span in usage.spans.items()}
    batch = Batch.of_inputs(usual, usage.signature, usage.spans)
    if workload.chooses_its_batch and batch.rows == 1:
        return
    if any(usage.spans[name].min[axis] != usage.spans[name].max[axis] for name, axis in batch.axes.items()):
        return
    may_be_free = not case.backend.device.fixes_shapes
    if may_be_free and isinstance(model, Traced) and model.frees_batch(workload.format(model) or "", usage.example()):
        return
    for name, axis in batch.axes.items():
        stated = usage.signature.inputs[name].shape
        if not stated or stated[axis] is None:
            yield (
                f'the batch axis of "{of_part(part, name)}" is fixed at {batch.rows}, since all samples agree, so the '
                "engine takes no other; add a sample of another size, or say what you serve with shapes="
            )
            return


def drift(workload: Workload, status: PinStatus, today: Callable[[], Archive]) -> GateResult | None:
    """Today's references, judged against the pin's like an engine's outputs. None if they share no sample."""
    pinned = status.references
    if pinned is None:
        return None
    other = other_outputs(pinned, workload)
    if other:
        return GateResult(ACCURACY, Status.FAILED, f"{_MODEL_MOVED}: {other}", verdict=Verdict.MOVED)
    shared = shared_samples(pinned, workload)
    judge = Judge(workload, estimates_only=True)
    for sample in shared:
        before = pinned[sample.key]
        judge.add(sample, workload.comparable(sample, today()[sample.key], before), before, workload.inputs(sample))
    summary = judge.finish()
    if summary.worst is None:
        return None
    result, what = result_of(summary), _MODEL_MOVED
    moved = replace(result, status=Status.FAILED, verdict=Verdict.MOVED, advice=())
    code = workload.code_that_moved(status.pin)
    if code:
        what = f"{code} moved, not the route"
        for scored, one in judge.scores:
            # With the same models, a much better score is another way of counting.
            if -one.drop > abs(scored.allowed_drop(one.source)):
                return replace(
                    moved, message=f"{what}: the score {one.name} went from {one.source:.4g} to {one.score:.4g}"
                )
    if summary.passed:
        # A loss of 0 does not say that they are the same: `cos` ignores scale.
        if all(arrays_digest(today()[sample.key]) == arrays_digest(pinned[sample.key]) for sample in shared):
            return replace(result, message="")
        return replace(result, message=f"the references moved within the tolerance: {summary.worst}")
    if any(samples.supplied(samples.items[0]) for samples in workload.sets) and "model" not in status.changes:
        what = "the references that come with the samples moved"
    return replace(moved, message=f"{what}: against the pinned references, {summary.worst}")
