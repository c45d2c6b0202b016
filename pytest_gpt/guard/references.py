"""Today's references: how they are taken, what they cannot show, and how they stand against a pin's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.routes import of_part
from pytest_gpt.core.verdicts import GateName, Status, Verdict
from pytest_gpt.data.batches import Batch
from pytest_gpt.data.samples import Sample, is_repeat
from pytest_gpt.gates.accuracy import result_of
from pytest_gpt.guard import modules
from pytest_gpt.guard.case import Case
from pytest_gpt.limits.accuracy import fingerprint, judging, vacuity
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.limits.figures import GateResult
from pytest_gpt.models.source import ONNX, ModelSource
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads import scoring, thin_data
from pytest_gpt.workloads.judge import Judge
from pytest_gpt.workloads.loop import call_tally
from pytest_gpt.workloads.loop.loop import WHOLE_RUN, Loop
from pytest_gpt.workloads.one_call import OneCall
from pytest_gpt.workloads.references import References
from pytest_gpt.workloads.source_models import BRING_REFERENCES, RunSource
from pytest_gpt.workloads.workload import Workload

if TYPE_CHECKING:
    from pytest_gpt.guard.pin_status import PinStatus

_PROBED_SAMPLES, _PROBED_ELEMENTS = 3, 20_000


def take(case: Case) -> Path:
    """Write today's references: those that came with the samples, and the source's outputs for the rest."""
    workload, path = case.workload, case.workload.paths.scratch / "references.zip"
    with ExitStack() as stack:
        entries: Iterable[tuple[str, Arrays]]
        if isinstance(workload, OneCall):
            run_source = stack.enter_context(case.source_models.running(workload.spans))
            entries = itertools.chain(_entries(workload, run_source), modules.own_outputs(workload))
        else:
            assert isinstance(workload, Loop)
            results = workload.source_pass.results
            calls = call_tally.entries(workload.source_pass.tallies, workload.traffic().by_shape[WHOLE_RUN])
            entries = itertools.chain(((key, results[key]) for key in results.entries), calls)
        write_archive(path, itertools.chain(entries, scoring.truths(workload)))
    return files.name_by_content(path, path.parent)


def doubts(case: Case, references: References) -> list[str]:
    """Refuse a tolerance that guards nothing. Returns warnings for whatever else makes a pass mean less."""
    workload, found = case.workload, []
    scoring.refuse_vacuous(workload, references)
    if workload.rules:
        found += vacuity.refuse_vacuous_tolerance(
            workload.rules, lambda: ((workload.inputs(one), references[one]) for _, one in workload.each_sample())
        )
    data = workload.data
    if len(data.supplied(data.items[0])) < len(workload.outputs):
        found += [
            f"{model.fingerprint.name} is quantised already, so it is its own reference and the loss from quantising "
            "is not measured; give the float model as model=, and this file as engine="
            for model in (source.reference for source in workload.parts.values())
            if not model.eager and ONNX in model.formats and model.export(ONNX, {}, {}, []).quantised
        ]
    if not case.matched.supplied:
        found += [
            text for part in workload.parts.keys() - case.with_declared_shapes for text in _fixed_batch(case, part)
        ]
    return [*found, *thin_data.warnings(workload)]


def _fixed_batch(case: Case, part: str) -> list[str]:
    """A module's export has a free axis only where the calls differ, and so has an engine that is built for a range.

    A loop that serves one text at a time has chosen that.
    """
    workload, model = case.workload, case.workload.parts[part].reference
    if not (model.eager or (model.stated and case.backend.device.fixes_shapes)):
        return []
    usage = workload.usage(part)
    usual = {name: tuple(span.opt) for name, span in usage.spans.items()}
    batch = Batch.of_inputs(usual, usage.signature, usage.spans)
    free = [name for name in batch.axes if (usage.signature.inputs[name].shape or [None])[batch.axes[name]] is None]
    varies = any(usage.spans[name].min[axis] != usage.spans[name].max[axis] for name, axis in batch.axes.items())
    if varies or not free or (isinstance(workload, Loop) and batch.rows == 1):
        return []
    return [
        f'the batch axis of "{of_part(part, free[0])}" is fixed at {batch.rows}, since all samples agree, so the '
        "engine takes no other; add a sample of another size, or say what you serve with shapes="
    ]


def missing_from(pinned: Archive, workload: Workload) -> bool:
    return any(sample.key not in pinned.entries for _, sample in workload.each_sample())


def gone_from(pinned: Archive, workload: Workload) -> dict[str, int]:
    """How many of the pin's samples are no longer in `data` and in `holdout`. A repeat does not count."""
    today = {sample.key for _, sample in workload.each_sample()}
    gone = [key.partition("/")[0] for key in pinned.entries if key not in today and not is_repeat(key)]
    return {part: gone.count(part) for part in ("data", "holdout")}


def other_outputs(pinned: Archive, workload: Workload) -> str | None:
    """The change in words, if the model's outputs are not the pinned ones by name."""
    before = sorted(name for name, _ in next(iter(pinned.entries.values())))
    after = sorted(workload.outputs)
    return None if before == after else f"its outputs were {listing(before)}, and are now {listing(after)}"


def drift(workload: Workload, status: PinStatus, today: Callable[[], Archive]) -> GateResult | None:
    """Today's references, judged against the pin's like an engine's outputs. None if they share no sample."""
    pinned, what = status.references, "the model moved, not the route"
    if pinned is None:
        return None
    if other := other_outputs(pinned, workload):
        return GateResult(GateName.ACCURACY, Status.FAILED, f"{what}: {other}", verdict=Verdict.MOVED)
    judge = Judge(workload)
    for _, sample in workload.each_sample():
        if sample.key in pinned.entries:
            judge.add(sample, today()[sample.key], pinned[sample.key], workload.inputs(sample))
    summary = judge.finish()
    if summary.worst is None:
        return None
    result = result_of(summary)
    if isinstance(workload, Loop) and all(
        _is_pinned(model, name, status.pin) for name, (_, model) in workload.models.items()
    ):
        what = f"{workload.driver.name} moved, not the route"
        # With the same models, a much better score is another way of counting.
        if better := [one for scored, one in judge.scores if -one.drop > abs(scored.allowed_drop(one.source))]:
            message = f"{what}: the score {better[0].name} went from {better[0].source:.4g} to {better[0].score:.4g}"
            return replace(result, status=Status.FAILED, message=message, verdict=Verdict.MOVED, advice=())
    if summary.passed:
        # A loss of 0 does not say that they are the same: `cos` ignores scale.
        shared = [sample.key for _, sample in workload.each_sample() if sample.key in pinned.entries]
        same = all(arrays_digest(today()[key]) == arrays_digest(pinned[key]) for key in shared)
        moved = "did not move" if same else f"moved within the tolerance: {summary.worst}"
        return replace(result, message=f"the references {moved}")
    if any(part.supplied(part.items[0]) for part in workload.sets) and "model" not in status.changes:
        what = "the references that come with the samples moved"
    message = f"{what}: against the pinned references, {summary.worst}"
    return replace(result, message=message, verdict=Verdict.MOVED, advice=())


def _is_pinned(model: ModelSource, name: str, pin: Pin) -> bool:
    return name in pin.matched.model and pin.matched.model[name].same_as(model.fingerprint)


def probed(workload: Workload, references: Archive, keys: Sequence[str] | None = None) -> dict[str, fingerprint.Pair]:
    """The samples that functions are known by: those with these keys, if all are still there; or else a new choice."""
    samples = {sample.key: sample for sample in workload.data.items}
    if not any(rule.has_function for rule in workload.rules) or not samples.keys() >= set(keys or ()):
        return {}
    found: dict[str, fingerprint.Pair] = {}
    for key in sorted(key for key in samples if not is_repeat(key))[:_PROBED_SAMPLES] if keys is None else keys:
        found[key] = workload.inputs(samples[key]), references[key]
        if keys is None and sum(array.size for _, one in found.values() for array in one.values()) > _PROBED_ELEMENTS:
            break
    return found


def _entries(workload: OneCall, run_source: RunSource) -> Iterator[tuple[str, Arrays]]:
    model, names = workload.parts[""].reference, workload.outputs
    first: tuple[Sample, Arrays] | None = None

    def computed(sample: Sample) -> Arrays:
        return run_source(model, workload.inputs(sample), sample.label)

    for part, sample in workload.each_sample():
        outputs: Arrays = part.supplied(sample)
        if lacking := [name for name in names if name not in outputs]:
            if not model.formats:
                raise Problem(
                    f'there is no model=, and {sample.label} brings no reference for the output "{lacking[0]}"',
                    f"Add the model that the engine was built from, or {BRING_REFERENCES}.",
                )
            outputs = {**(own := computed(sample)), **outputs}
            first = first or (sample, own)
        for name in names:
            if name not in outputs:
                raise Problem(
                    f'{sample.label}: the model gave no output "{name}"', "Return the same outputs for every sample."
                )
            if judging.has_nan(outputs[name]):
                raise Problem(
                    f'the reference for output "{name}" has NaN at {sample.label}',
                    "Nothing can be judged against NaN. Correct the sample or the model, or remove the sample.",
                )
        yield sample.key, {name: outputs[name] for name in names}
    if first:
        sample, before = first
        _require_a_repeat(workload, sample, before, computed(sample))


def _require_a_repeat(workload: Workload, sample: Sample, before: Arrays, again: Arrays) -> None:
    """The model's second outputs for its first sample, after all the others, must pass as an engine's would."""
    if arrays_digest(before) == arrays_digest(again) or before.keys() < set(workload.outputs):
        return
    summary = AccuracySummary()
    summary.add(sample.label, judging.judge(workload.rules, again, before, workload.inputs(sample)))
    if not summary.passed:
        raise Problem(
            "the model's own outputs vary from call to call by more than the tolerance, so no engine can match them",
            "Make the model repeat, or give each sample its references.",
            verdict=Verdict.NONDETERMINISTIC,
            details=[("again", f"{summary.worst}, at {sample.label}")],
        )
