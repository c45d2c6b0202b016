"""Today's references: how they are taken, what they cannot show, and how they stand against a pin's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpt.backends import registry
from pytest_gpt.core import accuracy, blind_spots
from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.record import GateResult
from pytest_gpt.core.verdicts import GateName, Status, Verdict
from pytest_gpt.data.samples import Sample
from pytest_gpt.gates import thin_data
from pytest_gpt.gates.accuracy import result_of
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.references import References
from pytest_gpt.measure.worker.client import Loaded, WorkerError
from pytest_gpt.measure.workload import Workload
from pytest_gpt.models.source import ONNX
from pytest_gpt.store import files
from pytest_gpt.store.arrays import Archive, write_archive

if TYPE_CHECKING:
    from pytest_gpt.guard.pin_status import PinStatus

_BRING_REFERENCES = "give each sample its references, under the names of the outputs"


def take(bench: Bench, runtimes: Runtimes) -> Path:
    """Write today's references: those that came with the samples, and the source model's outputs for the rest."""
    path = bench.workload.paths.scratch / "references.zip"
    with ExitStack() as stack:
        write_archive(path, _entries(bench.workload, cache(lambda: _load_source(bench, runtimes, stack))))
    return files.name_by_content(path, path.parent)


def doubts(workload: Workload, references: References) -> list[str]:
    """Refuse a tolerance that guards nothing. Returns warnings for whatever else makes a pass mean less."""
    found = blind_spots.refuse_vacuous_tolerance(
        workload.rules, lambda: ((part.inputs(sample), references[sample]) for part, sample in workload.each_sample())
    )
    model, data = workload.reference, workload.data
    computes = len(data.supplied(data.items[0])) < len(workload.signature.outputs)
    if computes and not model.eager and ONNX in model.formats and workload.graph(model, ONNX).quantised:
        found.append(
            f"{model.fingerprint.name} is quantised already, so it is its own reference and the loss from quantising "
            "is not measured; give the float model as model=, and this file as engine="
        )
    return [*found, *thin_data.warnings(workload)]


def missing_from(pinned: Archive, workload: Workload) -> bool:
    return any(sample.key not in pinned.entries for _, sample in workload.each_sample())


def gone_from(pinned: Archive, workload: Workload) -> dict[str, int]:
    """How many of the pin's samples are no longer in `data` and in `holdout`. A repeat does not count."""
    today = {sample.key for _, sample in workload.each_sample()}
    gone = [key.partition("/")[0] for key in pinned.entries if key not in today and "-" not in key]
    return {part: gone.count(part) for part in ("data", "holdout")}


def other_outputs(pinned: Archive, workload: Workload) -> str | None:
    """The change in words, if the model's outputs are not the pinned ones by name."""
    before = sorted(name for name, _ in next(iter(pinned.entries.values())))
    after = sorted(workload.signature.outputs)
    return None if before == after else f"its outputs were {listing(before)}, and are now {listing(after)}"


def drift(workload: Workload, status: PinStatus, today: Callable[[], Archive]) -> GateResult | None:
    """Today's references, judged against the pin's like an engine's outputs. None if they share no sample."""
    pinned, what = status.references, "the model moved, not the route"
    if pinned is None:
        return None
    if other := other_outputs(pinned, workload):
        return GateResult(GateName.ACCURACY, Status.FAILED, f"{what}: {other}", verdict=Verdict.MOVED)
    summary = _against_pin(workload, pinned, lambda sample, inputs, supplied: today()[sample.key])
    if summary.worst is None:
        return None
    result = result_of(summary)
    if summary.passed:
        # A loss of 0 does not say that they are the same: `cos` ignores scale.
        shared = today().entries.keys() & pinned.entries.keys()
        same = all(arrays_digest(today()[key]) == arrays_digest(pinned[key]) for key in shared)
        moved = "did not move" if same else f"moved within the tolerance: {summary.worst}"
        return replace(result, message=f"the references {moved}")
    if any(part.supplied(part.items[0]) for part in workload.sets) and "model" not in status.changes:
        what = "the references that come with the samples moved"
    message = f"{what}: against the pinned references, {summary.worst}"
    return replace(result, message=message, verdict=Verdict.MOVED, advice=())


def eager_moved(workload: Workload, pinned: Archive) -> bool:
    """A module can change through code that its digest does not cover, so the samples are run through it."""
    eager = workload.reference.eager
    if eager is None:
        return False

    def outputs(sample: Sample, inputs: Arrays, supplied: Arrays) -> Arrays:
        reference = pinned[sample.key] if supplied else {}
        return {**eager(inputs), **{name: reference[name] for name in supplied}}

    summary = _against_pin(workload, pinned, outputs)
    return summary.seen > 0 and not summary.passed


def _against_pin(
    workload: Workload, pinned: Archive, outputs: Callable[[Sample, Arrays, Arrays], Arrays]
) -> AccuracySummary:
    """`outputs` gets each pinned sample, its inputs, and the references that came with it."""
    summary = AccuracySummary()
    for part, sample in workload.each_sample():
        if sample.key in pinned.entries:
            inputs = part.inputs(sample)
            found = outputs(sample, inputs, part.supplied(sample))
            summary.add(sample.label, accuracy.judge(workload.rules, found, pinned[sample.key], inputs), sample.part)
    return summary


def _entries(workload: Workload, source: Callable[[], Loaded]) -> Iterator[tuple[str, Arrays]]:
    model, names = workload.reference, workload.signature.outputs
    for part, sample in workload.each_sample():
        outputs: Arrays = part.supplied(sample)
        if lacking := [name for name in names if name not in outputs]:
            if not model.formats:
                raise Problem(
                    f'there is no model=, and {sample.label} brings no reference for the output "{lacking[0]}"',
                    f"Add the model that the engine was built from, or {_BRING_REFERENCES}.",
                )
            inputs = part.inputs(sample)
            outputs = {**(model.eager(inputs) if model.eager else _run_source(source(), inputs, sample)), **outputs}
        for name in names:
            if name not in outputs:
                raise Problem(
                    f'{sample.label}: the model gave no output "{name}"', "Return the same outputs for every sample."
                )
            if accuracy.has_nan(outputs[name]):
                raise Problem(
                    f'the reference for output "{name}" has NaN at {sample.label}',
                    "Nothing can be judged against NaN. Correct the sample or the model, or remove the sample.",
                )
        yield sample.key, {name: outputs[name] for name in names}


def _load_source(bench: Bench, runtimes: Runtimes, stack: ExitStack) -> Loaded:
    """ONNX runs unoptimised on the reference runtime. A backend's own format runs by that backend's default route."""
    workload, model = bench.workload, bench.workload.reference
    folder = workload.paths.scratch / "source"
    folder.mkdir()
    if ONNX in model.formats:
        worker, job = runtimes.worker(registry.REFERENCE), workload.job(registry.REFERENCE_ROUTE, folder, ONNX)
    else:
        worker, job = bench.worker, workload.job({}, folder)
    try:
        return stack.enter_context(worker.load(worker.ask("build", job)))
    except WorkerError as fault:
        raise Problem(
            f"model: {worker.backend.name} cannot load {model.fingerprint.name} to compute the references",
            f"Repair the model, or {_BRING_REFERENCES}.",
            details=[("reason", str(fault))],
        ) from None


def _run_source(loaded: Loaded, inputs: Arrays, sample: Sample) -> Arrays:
    try:
        outputs: Arrays = loaded.worker.ask("run", loaded.handle, inputs)
    except WorkerError as fault:
        raise Problem(
            f"the source model fails on {sample.label}",
            "Correct the sample or the model.",
            details=[("reason", str(fault))],
        ) from None
    return outputs
