"""Confirming the culprits: real builds that keep them in fp32, checked on every sample."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from pytest_gpt.core.explanation import Remedy
from pytest_gpt.core.routes import KnobValues, Route, for_parts, of_part, split, within
from pytest_gpt.explain.ablation_graph import HEAD
from pytest_gpt.explain.subject import PRECISION, CannotTell, Subject
from pytest_gpt.models import layers

_MOST_BUILDS = 5


def confirm(
    subject: Subject, worst_first: Sequence[tuple[str, str]], precisions: Mapping[str, dict[str, str]], start: int
) -> Remedy:
    """Build with more and more of the worst layers in fp32, from `start` of them, until an engine passes.

    `worst_first` are pairs of a part and a layer. `precisions` are each layer's under the route, by part.
    """
    bench = subject.bench
    workload = bench.workload
    lowered = []
    for part, own in precisions.items():
        lowered += [(part, layer) for layer, precision in own.items() if precision != "fp32"]
    for count in _counts(start, len(worst_first), len(lowered)):
        restored = worst_first[:count] if count < len(lowered) else lowered
        route = {knob: value for knob, value in subject.route.items() if split(knob)[0] not in precisions}
        for part, own in precisions.items():
            kept = {layer for owner, layer in restored if owner == part}
            route |= for_parts([part], restoring(within(part, subject.route), own, kept))
        with tempfile.TemporaryDirectory(dir=workload.paths.scratch, ignore_cleanup_errors=True) as folder:
            engine = bench.build(route, Path(folder))
            summary = bench.accuracy(engine, workload.sets, stop_early=True)
        assert summary.worst is not None
        if summary.passed:
            texts = {part: str(Route(within(part, route))) for part, _ in restored}
            return Remedy([of_part(*one) for one in restored], texts, summary.worst.loss, summary.worst.limit)
    raise CannotTell(f"with every layer in fp32, {summary.worst}; so the cause is another knob or the runtime")


def restoring(route: KnobValues, precisions: Mapping[str, str], kept: Collection[str]) -> KnobValues:
    """The route with these layers in fp32. `precisions` are every layer's under it."""
    wanted = {layer: "fp32" if layer in kept else precision for layer, precision in precisions.items()}
    if HEAD in kept or set(wanted.values()) == {"fp32"}:  # No knob names it, so it is the other layers that are named.
        route = {knob: value for knob, value in route.items() if not knob.startswith(PRECISION)}
        route[PRECISION] = "fp32"
        kept = {layer for layer in wanted if wanted[layer] != "fp32"}
    knobs: dict[str, str] = {}
    for family, members in layers.families(layer for layer in wanted if layer != HEAD).items():
        if all(layer in kept for layer in members) and len({wanted[layer] for layer in members}) == 1:
            knobs[family] = wanted[members[0]]
        else:
            knobs |= {layers.knob(layer): wanted[layer] for layer in members if layer in kept}
    others = {knob: value for knob, value in route.items() if knob not in knobs}
    return others | knobs  # The later knob wins.


def _counts(start: int, ranked: int, every: int) -> Iterator[int]:
    """How many layers each build restores: more and more of the `ranked` ones, and at last `every` one."""
    count = start
    for attempt in range(_MOST_BUILDS - 1):
        if count > ranked or count >= every:
            break
        yield count
        count = max(count + 1, round(count * (1.5 + attempt)))
    yield every
