"""The names for arrays, and for the shapes that an input takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Span:
    """The shapes that one input takes."""

    min: list[int]
    opt: list[int]
    max: list[int]

    def covers(self, low: Collection[int], high: Collection[int]) -> bool:
        return len(low) == len(self.min) and all(
            least <= a and b <= most for least, a, b, most in zip(self.min, low, high, self.max, strict=False)
        )

    def __str__(self) -> str:
        return "/".join("x".join(map(str, shape)) or "scalar" for shape in (self.min, self.opt, self.max))
