"""Today's references: how they are taken, what they cannot show, and how they stand against a pin's."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpt.backends import registry
from pytest_gpt.core import accuracy, blind_spots, probes
from pytest_gpt.core.findings import AccuracySummary
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.core.record import GateResult
from pytest_gpt.core.verdicts import GateName, Status, Verdict
from pytest_gpt.data.samples import Sample
from pytest_gpt.gates import thin_data
from pytest_gpt.gates.accuracy import result_of
from pytest_gpt.guard import modules
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.measure.bench import Bench
from pytest_gpt.measure.references import References
from pytest_gpt.measure.worker.client import Loaded, WorkerError
from pytest_gpt.measure.workload import Workload
from pytest_gpt.models.source import ONNX
from pytest_gpt.search.finals import MORE_TIME
from pytest_gpt.store import files
from pytest_gpt.store.arrays import Archive, write_archive

if TYPE_CHECKING:
    from pytest_gpt.guard.pin_status import PinStatus

_PROBED_SAMPLES, _PROBED_ELEMENTS = 3, 20_000
_BRING_REFERENCES = "give each sample its references, under the names of the outputs"


def take(bench: Bench, runtimes: Runtimes) -> Path:
    """Write today's references: those that came with the samples, and the source model's outputs for the rest."""
    path = bench.workload.paths.scratch / "references.zip"
    with ExitStack() as stack:
        entries = _entries(bench.workload, cache(lambda: _load_source(bench, runtimes, stack)))
        write_archive(path, itertools.chain(entries, modules.own_outputs(bench.workload)))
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
    summary = AccuracySummary()
    for part, sample in workload.each_sample():
        if sample.key in pinned.entries:
            findings = accuracy.judge(workload.rules, today()[sample.key], pinned[sample.key], part.inputs(sample))
            summary.add(sample.label, findings, sample.part)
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


def probed(workload: Workload, references: Archive, keys: Sequence[str] | None = None) -> dict[str, probes.Pair]:
    """The samples that functions are known by: those with these keys, if all are still there; or else a new choice."""
    samples = {sample.key: sample for sample in workload.data.items}
    if not any(rule.has_function for rule in workload.rules) or not samples.keys() >= set(keys or ()):
        return {}
    found: dict[str, probes.Pair] = {}
    for key in sorted(key for key in samples if "-" not in key)[:_PROBED_SAMPLES] if keys is None else keys:
        found[key] = workload.inputs(samples[key]), references[key]
        if keys is None and sum(array.size for _, one in found.values() for array in one.values()) > _PROBED_ELEMENTS:
            break
    return found


def _entries(workload: Workload, source: Callable[[], Loaded]) -> Iterator[tuple[str, Arrays]]:
    model, names = workload.reference, workload.signature.outputs
    first: tuple[Sample, Arrays] | None = None

    def computed(sample: Sample) -> Arrays:
        inputs = workload.inputs(sample)
        return model.eager(inputs) if model.eager else _run_source(source(), inputs, sample)

    for part, sample in workload.each_sample():
        outputs: Arrays = part.supplied(sample)
        if lacking := [name for name in names if name not in outputs]:
            if not model.formats:
                raise Problem(
                    f'there is no model=, and {sample.label} brings no reference for the output "{lacking[0]}"',
                    f"Add the model that the engine was built from, or {_BRING_REFERENCES}.",
                )
            outputs = {**(own := computed(sample)), **outputs}
            first = first or (sample, own)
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
    if first:
        sample, before = first
        _require_a_repeat(workload, sample, before, computed(sample))


def _require_a_repeat(workload: Workload, sample: Sample, before: Arrays, again: Arrays) -> None:
    """The model's second outputs for its first sample, after all the others, must pass as an engine's would."""
    if arrays_digest(before) == arrays_digest(again) or before.keys() < workload.signature.outputs.keys():
        return
    summary = AccuracySummary()
    summary.add(sample.label, accuracy.judge(workload.rules, again, before, workload.inputs(sample)))
    if not summary.passed:
        raise Problem(
            "the model's own outputs vary from call to call by more than the tolerance, so no engine can match them",
            "Make the model repeat, or give each sample its references.",
            verdict=Verdict.NONDETERMINISTIC,
            details=[("again", f"{summary.worst}, at {sample.label}")],
        )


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
            *([MORE_TIME] if fault.status is Verdict.TIMEOUT else []),
            verdict=Verdict.TIMEOUT if fault.status is Verdict.TIMEOUT else Verdict.INVALID,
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
