"""A declared `tolerance=` as a flat list of rules, each over known outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.limits import Tolerance
from pytest_gpt.core.matched import RuleSpec
from pytest_gpt.core.problem import Problem, listing, nearest, undeclared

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
    rules = list(_flatten(declared, tuple(outputs))) if declared is not None else []
    if not rules:
        raise undeclared("no tolerance is declared, so any engine would pass", "tolerance", _EXAMPLE)
    covered = {name for rule in rules for name in rule.outputs}
    missing = [name for name in outputs if name not in covered]
    viewed = not isinstance(declared, Mapping) and any(rule.tolerance.on for rule in rules)
    if missing and not viewed:
        raise Problem(f"tolerance: none covers the output {listing(missing)}", "Give every output a tolerance.")
    return rules


def _flatten(declared: object, outputs: tuple[str, ...]) -> Iterator[Rule]:
    if isinstance(declared, Tolerance):
        yield Rule(declared, outputs)
    elif isinstance(declared, list | tuple):
        for item in declared:
            yield from _flatten(item, outputs)
    elif isinstance(declared, Mapping):
        for name, item in declared.items():
            if name not in outputs:
                raise Problem(f'tolerance: the model has no output "{name}"', nearest(str(name), outputs))
            yield from _flatten(item, (name,))
    else:
        raise Problem(
            f"tolerance: {declared!r} is not a Tolerance",
            f"Write tolerance={_EXAMPLE}, a list of them, or a dict of them by output name.",
        )
