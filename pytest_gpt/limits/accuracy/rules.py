"""A declared `tolerance=` as a flat list of rules, each over known outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, listing, nearest, undeclared
from pytest_gpt.limits.accuracy.score import Score
from pytest_gpt.limits.accuracy.tolerance import RuleSpec, Tolerance

_EXAMPLE = 'Tolerance("cos", 0.01)'


@dataclass(frozen=True)
class Rule:
    tolerance: Tolerance
    outputs: tuple[str, ...]

    @property
    def metric(self) -> str:
        metric = self.tolerance.metric
        return metric if isinstance(metric, str) else function_name(metric)

    def spec(self) -> RuleSpec:
        t = self.tolerance
        metric, on, scores = (f"{function_name(p)}()" if callable(p) else p for p in (t.metric, t.on, t.scores))
        return RuleSpec(metric or "", t.threshold, sorted(self.outputs), t.atol, t.rtol, on, t.k, scores)

    @property
    def has_function(self) -> bool:
        return any(map(callable, (self.tolerance.metric, self.tolerance.on, self.tolerance.scores)))


def rules_for(declared: object, outputs: Sequence[str]) -> list[Rule]:
    """Flatten the declaration, and refuse one that leaves an output unjudged."""
    found = list(_flatten(declared, tuple(outputs))) if declared is not None else []
    if not found:
        raise undeclared("no tolerance is declared, so any engine would pass", "tolerance", _EXAMPLE)
    for score in scores_in(declared):
        if isinstance(score.on, str) and score.on not in outputs:
            raise Problem(f'tolerance: there is no output "{score.on}" to score', nearest(score.on, outputs))
    covered = {name for _, names in found for name in names}
    missing = [name for name in outputs if name not in covered]
    viewed = not isinstance(declared, Mapping) and any(limit.on for limit, _ in found)
    if missing and not viewed:
        raise Problem(f"tolerance: none covers the output {listing(missing)}", "Give every output a tolerance.")
    return [Rule(limit, names) for limit, names in found if isinstance(limit, Tolerance)]


def scores_in(declared: object) -> list[Score]:
    """They are needed before the outputs are known, since they say which keys of a sample are labels."""
    if isinstance(declared, Mapping | list | tuple):
        items = declared.values() if isinstance(declared, Mapping) else declared
        return [score for item in items for score in scores_in(item)]
    return [declared] if isinstance(declared, Score) else []


def _flatten(declared: object, outputs: tuple[str, ...]) -> Iterator[tuple[Tolerance | Score, tuple[str, ...]]]:
    if isinstance(declared, Tolerance | Score):
        yield declared, outputs
    elif isinstance(declared, list | tuple):
        for item in declared:
            yield from _flatten(item, outputs)
    elif isinstance(declared, Mapping):
        for name, item in declared.items():
            under = tuple(output for output in outputs if output.removeprefix("output_").startswith(f"{name}_"))
            if name not in outputs and not under:
                raise Problem(f'tolerance: the model has no output "{name}"', nearest(str(name), outputs))
            yield from _flatten(item, (name,) if name in outputs else under)
    else:
        raise Problem(
            f"tolerance: {declared!r} is not a Tolerance or a Score",
            f"Write tolerance={_EXAMPLE}, a list of them, or a dict of them by output name.",
        )
