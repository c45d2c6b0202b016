"""The outputs that an engine is judged against."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.arrays import Array
from pytest_gpt.data.samples import Sample
from pytest_gpt.store.arrays import Archive


@dataclass(frozen=True)
class References:
    """For each sample, the first of these archives that has it. The last has them all."""

    archives: list[Archive]

    def __getitem__(self, sample: Sample) -> dict[str, Array]:
        return next(archive for archive in self.archives if sample.key in archive.entries)[sample.key]
