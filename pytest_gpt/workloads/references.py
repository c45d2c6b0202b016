"""The outputs that an engine is judged against, and how a pin's stand against today's samples."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import listing
from pytest_gpt.data.samples import Sample, is_repeat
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


def samples_gone(pinned: Archive, workload: Workload) -> dict[str, int]:
    """How many of the pin's samples are no longer in `data` and in `holdout`. A repeat does not count."""
    today = {sample.key for _, sample in workload.each_sample()}
    gone = [key.partition("/")[0] for key in pinned.entries if key not in today and not is_repeat(key)]
    return {name: gone.count(name) for name in ("data", "holdout")}


def other_outputs(pinned: Archive, workload: Workload) -> str | None:
    """The change in words, if the model's outputs are not the pinned ones by name."""
    before = sorted(name for name, _ in next(iter(pinned.entries.values())))
    after = sorted(workload.outputs)
    if before == after:
        return None
    return f"its outputs were {listing(before)}, and are now {listing(after)}"
