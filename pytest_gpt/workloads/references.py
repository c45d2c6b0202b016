"""The outputs that an engine is judged against, and how a pin's stand against today's samples."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import listing
from pytest_gpt.data.samples import Contents, Sample
from pytest_gpt.store.arrays import Archive
from pytest_gpt.workloads.workload import Workload


@dataclass(frozen=True)
class References:
    """For each sample, the first of these archives that has it. The last has them all."""

    archives: list[Archive]

    def __getitem__(self, sample: Sample) -> dict[str, Array]:
        return next(archive for archive in self.archives if sample.key in archive.entries)[sample.key]


def covers_every_sample(pinned: Archive, workload: Workload) -> bool:
    return all(sample.key in pinned.entries for _, sample in workload.each_sample())


def shared_samples(pinned: Archive, workload: Workload) -> list[Sample]:
    return [sample for _, sample in workload.each_sample() if sample.key in pinned.entries]


def has_other_calls(pinned: Archive, workload: Workload) -> bool:
    """Whether any of the pin's calls is not made today."""
    today = {sample.key for _, sample in workload.each_sample()}
    return any(Contents.stored(pinned, split).keys - today for split in ("data", "holdout"))


def samples_gone(pinned: Archive, workload: Workload) -> dict[str, int]:
    """How many of the pin's samples or rows are no longer in `data` and in `holdout`."""
    today = {"data": workload.data, "holdout": workload.holdout}
    gone = {}
    for split, samples in today.items():
        contents = Contents(set(), None)
        if samples:
            contents = Contents({sample.key for sample in samples.items}, samples.row_calls)
        gone[split] = Contents.stored(pinned, split).count_missing_from(contents)
    return gone


def other_outputs(pinned: Archive, workload: Workload) -> str | None:
    """The change in words, if the model's outputs are not the pinned ones by name."""
    before = sorted(name for name, _ in next(iter(pinned.entries.values())))
    after = sorted(workload.outputs)
    if before == after:
        return None
    return f"its outputs were {listing(before)}, and are now {listing(after)}"
