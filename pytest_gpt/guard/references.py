"""The outputs that an engine is judged against: today's, or those that a pin holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core import accuracy, blind_spots
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.metrics import Array, Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.worker.client import Fault, Loaded, Worker
from pytest_gpt.inputs.samples import Sample
from pytest_gpt.store import files
from pytest_gpt.store.arrays import Archive, write_archive


@dataclass(frozen=True)
class References:
    """For each sample, the first of these archives that has it."""

    archives: list[Archive]

    def __getitem__(self, sample: Sample) -> dict[str, Array]:
        return next(archive for archive in self.archives if sample.key in archive.entries)[sample.key]

    def check_teeth(self, case: Case) -> list[str]:
        return blind_spots.check_teeth(
            case.rules, lambda: ((part.inputs(sample), self[sample]) for part, sample in case.each_sample())
        )


def take(case: Case, cpu: Worker) -> Path:
    """Write today's references: those that came with the samples, and the source model's outputs for the rest."""
    path = case.places.scratch / "references.zip"
    with ExitStack() as stack:
        write_archive(path, _entries(case, cpu, stack))
    return files.name_by_content(path, path.parent)


def missing_from(pinned: Archive, case: Case) -> bool:
    return any(sample.key not in pinned.entries for _, sample in case.each_sample())


def gone_from(pinned: Archive, case: Case) -> dict[str, int]:
    """How many of the pin's samples are no longer in `data` and in `holdout`. A repeat does not count."""
    today = {sample.key for _, sample in case.each_sample()}
    gone = [key.partition("/")[0] for key in pinned.entries if key not in today and "-" not in key]
    return {part: gone.count(part) for part in ("data", "holdout")}


def other_outputs(pinned: Archive, case: Case) -> str | None:
    """The change in words, if the model's outputs are not the pinned ones by name."""
    before = sorted(name for name, _ in next(iter(pinned.entries.values())))
    after = sorted(case.signature.outputs)
    return None if before == after else f"its outputs were {listing(before)}, and are now {listing(after)}"


def drift(case: Case, today: Archive, pinned: Archive) -> Tally:
    """Today's references, judged as if they were an engine's outputs."""
    tally = Tally()
    for part, sample in case.each_sample():
        if sample.key in pinned.entries:
            findings = accuracy.judge(case.rules, today[sample.key], pinned[sample.key], part.inputs(sample))
            tally.add(sample.label, findings, sample.part)
    return tally


def same(today: Archive, pinned: Archive) -> bool:
    """Whether the samples in both have the very same references. A loss of 0 does not say that: `cos` ignores scale."""
    shared = today.entries.keys() & pinned.entries.keys()
    return all(arrays_digest(today[key]) == arrays_digest(pinned[key]) for key in shared)


def eager_moved(case: Case, pinned: Archive) -> bool:
    """A module can change through code that its digest does not cover, so the samples are run through it."""
    if case.reference.eager is None:
        return False
    tally = Tally()
    for part, sample in case.each_sample():
        if sample.key in pinned.entries:
            inputs, reference = part.inputs(sample), pinned[sample.key]
            outputs = {**case.reference.eager(inputs), **{name: reference[name] for name in part.supplied(sample)}}
            tally.add(sample.label, accuracy.judge(case.rules, outputs, reference, inputs), sample.part)
    return tally.seen > 0 and not tally.passed


def _entries(case: Case, cpu: Worker, stack: ExitStack) -> Iterator[tuple[str, Arrays]]:
    loaded = None
    for part, sample in case.each_sample():
        outputs: Arrays = part.supplied(sample)
        if len(outputs) < len(case.signature.outputs):
            if case.reference.eager:
                computed = case.reference.eager(part.inputs(sample))
            else:
                loaded = loaded or _load_source(case, cpu, stack)
                computed = _run_source(loaded, part.inputs(sample), sample)
            outputs = {**computed, **outputs}
        for name in case.signature.outputs:
            if name not in outputs:
                raise Problem(
                    f'{sample.label}: the model gave no output "{name}"', "Return the same outputs for every sample."
                )
            if accuracy.has_nan(outputs[name]):
                raise Problem(
                    f'the reference for output "{name}" has NaN at {sample.label}',
                    "Nothing can be judged against NaN. Correct the sample or the model, or remove the sample.",
                )
        yield sample.key, {name: outputs[name] for name in case.signature.outputs}


def _load_source(case: Case, cpu: Worker, stack: ExitStack) -> Loaded:
    folder = case.places.scratch / "source"
    folder.mkdir()
    route = {"-ort:graph_optimization_level": "ORT_DISABLE_ALL"}
    try:
        engine = cpu.ask("build", case.job(route, folder))
        return stack.enter_context(cpu.load(engine.files))
    except Fault as fault:
        raise Problem(
            f"model: ONNX Runtime cannot load {case.reference.source.name} to compute the references",
            "Repair the model, or give each sample its references, under the names of the outputs.",
            details=[("reason", str(fault))],
        ) from None


def _run_source(loaded: Loaded, inputs: Arrays, sample: Sample) -> Arrays:
    try:
        outputs: Arrays = loaded.worker.ask("run", loaded.handle, inputs)
    except Fault as fault:
        raise Problem(
            f"the source model fails on {sample.label}",
            "Correct the sample or the model.",
            details=[("reason", str(fault))],
        ) from None
    return outputs
