"""The keywords that limit time and size: `latency=`, `throughput=` and the three `max_*`."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.limits import Latency, Throughput
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.specs import Footprint, LatencySpec, ThroughputSpec
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.measure.bench import THROUGHPUT


@dataclass(frozen=True)
class Choice:
    """What a `when` says of one call, with digests of the call."""

    shape: str
    inputs: str
    selected: bool


@dataclass(frozen=True)
class Budgets:
    whole: Latency
    """For all calls, or for a whole run."""
    others: dict[str, Latency]
    """By name."""
    throughput: ThroughputSpec | None
    footprint: Footprint

    @classmethod
    def of(cls, declared: Declaration, parts: Collection[str]) -> Budgets:
        listed = _latencies(declared.latency, parts)
        whole = next((one for one in listed if not one.selects and one.name is None), None)
        others: dict[str, Latency] = {}
        for one in (one for one in listed if one is not whole):
            others[_name(one, others)] = one
        return cls(
            # Where only some calls have a limit, the whole is still raced, with the widest of their margins.
            whole or Latency(max(one.max_regression for one in listed)),
            others,
            _throughput(declared.throughput),
            Footprint(
                _positive("max_engine_mb", declared.max_engine_mb, "megabytes"),
                _positive("max_memory_mb", declared.max_memory_mb, "megabytes"),
                _positive("max_load_ms", declared.max_load_ms, "milliseconds"),
            ),
        )

    @property
    def selections(self) -> dict[str, Latency]:
        return {name: one for name, one in self.others.items() if one.selects}

    def specs(self, choices: Mapping[str, list[Choice]]) -> tuple[LatencySpec, list[LatencySpec]]:
        def spec(name: str, one: Latency) -> LatencySpec:
            plain = LatencySpec(one.max_regression, one.budget_ms, one.percentile, name, one.part or "")
            return (
                plain.with_calls(*(_known_by(choices[name], side) for side in (True, False))) if one.selects else plain
            )

        return spec("", self.whole), [spec(name, one) for name, one in sorted(self.others.items())]


def _known_by(choices: list[Choice], selected: bool) -> list[str]:
    """The shapes that are all on this side, which outlast a retraining; then the calls, if `when` reads values."""
    ours, others = ([one for one in choices if one.selected is side] for side in (selected, not selected))
    shapes = {one.shape[:8] for one in ours} - {one.shape[:8] for one in others}
    return [*sorted(shapes), *sorted({one.inputs[:8] for one in ours} - {one.inputs[:8] for one in others})]


def _latencies(declared: object, parts: Collection[str]) -> list[Latency]:
    listed: list[Any] = (
        [Latency()] if declared is None else list(declared) if isinstance(declared, list | tuple) else [declared]
    )
    for one in listed or [declared]:
        if not isinstance(one, Latency):
            advice = "Write latency=Latency(max_regression=0.05, budget_ms=80), or a list of them."
            raise Problem(f"latency: {one!r} is not a Latency", advice)
        if one.part is not None and one.part not in parts:
            advice = "Remove part=, which is for a guard with parts=." if "" in parts else nearest(one.part, parts)
            raise Problem(f'latency: there is no part "{one.part}"', advice)
    return listed


def _name(latency: Latency, taken: Collection[str]) -> str:
    if latency.name is not None:
        if latency.name in (*taken, THROUGHPUT):
            raise Problem(f'latency: the name "{latency.name}" is taken', "Give each Latency a name of its own.")
        return latency.name
    when = f"when {function_name(latency.when)}" if latency.when else None
    stem = " ".join(filter(None, [latency.part, when])) or f"p{latency.percentile:g}"
    names = (stem if count == 1 else f"{stem} #{count}" for count in range(1, len(taken) + 3))
    return next(name for name in names if name not in (*taken, THROUGHPUT))


def _throughput(declared: object) -> ThroughputSpec | None:
    if declared is None:
        return None
    if not isinstance(declared, Throughput):
        advice = "Write throughput=Throughput(clients=4, min_per_second=200)."
        raise Problem(f"throughput: {declared!r} is not a Throughput", advice)
    return ThroughputSpec(declared.clients, declared.min_per_second, declared.max_regression)


def _positive(keyword: str, declared: object, unit: str) -> float | None:
    if declared is None:
        return None
    if isinstance(declared, bool) or not isinstance(declared, Real) or not 0 < float(declared) < math.inf:
        raise Problem(f"{keyword}: {declared!r} is not a number above 0", f"Give {unit}, as in {keyword}=200.")
    return float(declared)
