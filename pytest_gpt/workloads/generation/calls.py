"""The calls that `engine.model` makes for a text, recorded with the source model in the place of the engines."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Arrays
from pytest_gpt.data.signature import as_array
from pytest_gpt.limits.latency import DECODE, PREFILL
from pytest_gpt.models.generation.front import Engines, Front
from pytest_gpt.models.generation.source import GenerativeModel
from pytest_gpt.workloads.generation import runs
from pytest_gpt.workloads.generation.challenges import Text


@dataclass(frozen=True)
class RecordedCall:
    part: str
    inputs: Arrays
    phase: str
    count: int
    """How many calls of a generation it stands for."""

    @property
    def shape(self) -> str:
        """As reports show it: that of the new tokens, and of all so far."""
        shapes = [array.shape for name, array in self.inputs.items()][:2]
        text = ",".join(dict.fromkeys("x".join(map(str, shape)) for shape in shapes))
        return f"{self.part} {text}".strip()


class SourceCalls:
    def __init__(self, source: GenerativeModel, front: Front) -> None:
        self._source = source
        self._front = front

    def engines(self, seen: list[tuple[str, Arrays]] | None = None) -> Engines:
        """The source model's steps. Each call is added to `seen`."""

        def call(part: str, given: Mapping[str, Any]) -> Arrays:
            inputs = {name: np.array(as_array(value, name), order="C") for name, value in given.items()}
            model = self._source.parts[part]
            if seen is not None:
                seen.append((part, {name: inputs[name] for name in model.signature().inputs}))
            return model.eager(inputs)

        return {part: functools.partial(call, part) for part in self._source.parts}

    def of_a_generation(self, text: Text, beams: int) -> list[RecordedCall]:
        """All that lead to the first token, and the middle one of those for later tokens."""
        model, seen = self._front.model, list[tuple[str, Arrays]]()
        self._front.engines = self.engines(seen)
        tokens = text.tokens.repeat(beams, 0)
        later = runs.choices(model, tokens).shape[1] - 1
        pieces = [count for count in (1, later // 2, min(later, 1)) if count]
        feeding = runs.feed(model, text.tensors, tokens, pieces)
        next(feeding)
        calls = [RecordedCall(part, inputs, PREFILL, 1) for part, inputs in seen]
        if list(feeding):
            calls.append(RecordedCall(*seen[-1], DECODE, later))
        return calls

    def of_a_whole_text(self, text: Text) -> list[tuple[str, Arrays]]:
        """The fewest calls in which each layer sees every token, as calibration wants."""
        model, seen = self._front.model, list[tuple[str, Arrays]]()
        self._front.engines = self.engines(seen)
        steps = runs.choices(model, text.tokens).shape[1]
        list(runs.feed(model, text.tensors, text.tokens, [steps], all_logits=True))
        return seen
