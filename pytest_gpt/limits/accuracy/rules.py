"""A declared `tolerance=` as a flat list of rules, each over known outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, listing, nearest, undeclared
from pytest_gpt.limits.accuracy.findings import AskedShare
from pytest_gpt.limits.accuracy.score import Score
from pytest_gpt.limits.accuracy.tolerance import RuleSpec, Tolerance, stored_name

_EXAMPLE = 'Tolerance("cos", 0.01)'


@dataclass(frozen=True)
class Rule:
    """One tolerance, with the names of the outputs that it was declared for."""

    tolerance: Tolerance
    outputs: tuple[str, ...]

    @property
    def metric(self) -> str:
        """The metric's name, or that of the user's function."""
        metric = self.tolerance.metric
        if isinstance(metric, str):
            return metric
        return function_name(metric)

    def spec(self) -> RuleSpec:
        """As a pin stores it, but without the probes that `fingerprint.spec` adds."""
        tolerance = self.tolerance
        return RuleSpec(
            metric=stored_name(tolerance.metric),
            threshold=tolerance.threshold,
            outputs=sorted(self.outputs),
            atol=tolerance.atol,
            rtol=tolerance.rtol,
            on=None if tolerance.on is None else stored_name(tolerance.on),
            k=tolerance.k,
            scores=None if tolerance.scores is None else stored_name(tolerance.scores),
            share=tolerance.share,
        )

    @cached_property
    def asked_share(self) -> AskedShare | None:
        if self.tolerance.share is None:
            return None
        return AskedShare(self.tolerance.share, str(self.spec()))

    def on_every_sample(self) -> Rule:
        """Without any `share=`."""
        keywords: dict[str, Any] = {**vars(self.tolerance), "share": None}
        return Rule(Tolerance(**keywords), self.outputs)

    @property
    def has_function(self) -> bool:
        return any(map(callable, (self.tolerance.metric, self.tolerance.on, self.tolerance.scores)))

    def judges_directly(self, output: str) -> bool:
        """Whether it compares this output itself, and not what an `on=` makes of it."""
        return output in self.outputs and not self.tolerance.on


def rules_for(declared: object, outputs: Sequence[str], main: Sequence[str] = ()) -> list[Rule]:
    """Flatten the declaration, and refuse one that leaves an output unjudged.

    If some outputs are the `main` ones, a bare tolerance is for those, and the others need none.
    """
    found = []
    main = main or outputs
    if declared is not None:
        found = list(_flatten(declared, tuple(outputs), tuple(main)))
    if not found:
        raise undeclared("no tolerance is declared, so any engine would pass", "tolerance", _EXAMPLE)
    for score in scores_in(declared):
        if isinstance(score.on, str) and score.on not in outputs:
            raise Problem(f'tolerance: there is no output "{score.on}" to score', nearest(score.on, outputs))
    covered = {name for _, names in found for name in names}
    missing = [name for name in main if name not in covered]
    viewed = not isinstance(declared, Mapping) and any(limit.on for limit, _ in found)
    if missing and not viewed:
        raise Problem(f"tolerance: none covers the output {listing(missing)}", "Give every output a tolerance.")
    return [Rule(limit, names) for limit, names in found if isinstance(limit, Tolerance)]


def scores_in(declared: object) -> list[Score]:
    """The declared scores. They say which keys of a sample are labels, so they are needed before the outputs are."""
    if isinstance(declared, Score):
        return [declared]
    if isinstance(declared, Mapping):
        declared = list(declared.values())
    scores = []
    if isinstance(declared, list | tuple):
        for item in declared:
            scores += scores_in(item)
    return scores


def _flatten(
    declared: object, outputs: tuple[str, ...], main: tuple[str, ...]
) -> Iterator[tuple[Tolerance | Score, tuple[str, ...]]]:
    """Each tolerance and score in a nest of lists and dicts, with the outputs that it is for."""
    if isinstance(declared, Tolerance | Score):
        yield declared, main
    elif isinstance(declared, list | tuple):
        for item in declared:
            yield from _flatten(item, outputs, main)
    elif isinstance(declared, Mapping):
        for name, item in declared.items():
            named = _outputs_named(name, outputs)
            yield from _flatten(item, named, named)
    else:
        raise Problem(
            f"tolerance: {declared!r} is not a Tolerance or a Score",
            f"Write tolerance={_EXAMPLE}, a list of them, or a dict of them by output name.",
        )


def _outputs_named(name: str, outputs: tuple[str, ...]) -> tuple[str, ...]:
    """The output with this name, or else all that a nested output of this name was flattened into."""
    if name in outputs:
        return (name,)
    nested = tuple(output for output in outputs if output.removeprefix("output_").startswith(f"{name}_"))
    if not nested:
        raise Problem(f'tolerance: the model has no output "{name}"', nearest(str(name), outputs))
    return nested
