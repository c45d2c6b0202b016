"""The rows of a table that one call was made from."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_gpt.core.problem import listing


@dataclass(frozen=True, slots=True)
class RowsInCall:
    noun: str
    numbers: tuple[int, ...]
    """Their positions in the table, from 0."""
    size: int
    """The call's batch size. If that is more than there are rows, they are repeated."""

    @property
    def labels(self) -> list[str]:
        return [f"{self.noun} {number}" for number in self.numbers]

    @property
    def filled(self) -> list[int]:
        return [self.numbers[place % len(self.numbers)] for place in range(self.size)]

    def __str__(self) -> str:
        if len(self.numbers) == 1:
            return self.labels[0]
        return f"{self.noun}s {listing(list(map(str, self.numbers)), 8)}"
