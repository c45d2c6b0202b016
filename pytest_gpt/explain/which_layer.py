"""Which layer loses the accuracy: rank them, look for an overflow, and confirm."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytest_gpt.core.explanation import LayerLoss
from pytest_gpt.core.problem import counted, listing
from pytest_gpt.core.routes import of_part
from pytest_gpt.explain.findings import Findings
from pytest_gpt.explain.layer_losses import Loss, Meter, telling_calls
from pytest_gpt.explain.overflow import first_overflow
from pytest_gpt.explain.remedy import confirm
from pytest_gpt.explain.subject import Subject
from pytest_gpt.explain.versions import Versions
from pytest_gpt.models import layers

_WATCHED = 3
_HIDDEN_OVERFLOW = "the engine is accurate all the same, as its runtime skips that rounding; another device may not"


@dataclass
class _Part:
    versions: Versions
    losses: dict[str, Loss] = field(default_factory=dict)
    """In the graph's order."""
    enough: int = 1
    """How many layers it looks as if it must keep in fp32."""

    def worst_first(self) -> list[str]:
        return sorted(self.losses, key=self.losses.__getitem__, reverse=True)


def explain_layers(subject: Subject, found: Findings) -> None:
    parts: list[_Part] = []
    for name in subject.bench.workload.parts:
        with found.attempt(f"the layers of {name} are not ranked" if name else "the layers are not ranked"):
            parts.append(_Part(Versions(subject, name)))
            _measure(subject, parts[-1], found)
    ranked = sorted(
        ((part.versions, layer, loss) for part in parts for layer, loss in part.losses.items()),
        key=lambda entry: entry[2],
        reverse=True,
    )
    found.set(layers=[_entry(subject, *entry) for entry in ranked])
    for part in parts:
        if found.explanation.overflow is None and (suspects := _may_overflow(subject, part)):
            with found.attempt("no overflow was looked for"):
                inputs = telling_calls(subject, part.versions.part)[1][0]
                found.set(overflow=first_overflow(part.versions, suspects, inputs))
    if subject.failed_against is None:
        if found.explanation.overflow:
            found.gap(_HIDDEN_OVERFLOW)
    elif culprits := [(versions.part, layer) for versions, layer, _ in ranked if versions.by_route]:
        precisions = {part.versions.part: part.versions.layer_precisions for part in parts if part.versions.by_route}
        with found.attempt("no route that passes was found"):
            found.set(remedy=confirm(subject, culprits, precisions, max(part.enough for part in parts)))


def _measure(subject: Subject, part: _Part, found: Findings) -> None:
    versions = part.versions
    with versions.running() as running:
        meter = Meter(subject, versions.part, running)
        found.set(layers_on=meter.label)
        lowered = [layer for layer in running.layers if versions.layer_precisions.get(layer) != "fp32"]
        for layer, loss in meter.each(lowered):  # One by one, so that a timeout leaves those that were measured.
            part.losses[layer] = loss
        if len(part.losses) < len(lowered):
            found.gap(f"of {len(lowered):,} layers, only the {len(part.losses)} in the worst stretches are ranked")
        if subject.failed_against and versions.by_route:
            part.enough = meter.fewest_to_restore(part.worst_first(), lowered)
    every = dict.fromkeys(node.layer for node in versions.layout.nodes)
    if not versions.by_route and (unseen := [of_part(versions.part, n) for n in every if n not in running.layers]):
        found.gap(
            f"the engine shows no result of {counted(len(unseen), 'layer')}, whose loss counts toward the next: "
            + listing(unseen, 3)
        )


def _may_overflow(subject: Subject, part: _Part) -> list[str]:
    """An infinity may end in finite outputs, as in a norm, so the worst layers of an fp16 route are looked at too."""
    broken = [layer for layer, loss in part.losses.items() if loss.error == math.inf]
    if subject.failed_against is None:
        return [] if subject.moved else broken[:1]
    if broken or subject.figures.loss == math.inf or "fp16" in subject.route.values() or not part.versions.by_route:
        return [*broken[:1], *part.worst_first()[:_WATCHED]]
    return []


def _entry(subject: Subject, versions: Versions, layer: str, loss: Loss) -> LayerLoss:
    share = subject.searched_shares.get(of_part(versions.part, layers.knob(layer)))
    return LayerLoss(
        of_part(versions.part, layer),
        loss.loss if math.isfinite(loss.loss) else None,
        loss.metric,
        loss.limit,
        versions.layer_precisions.get(layer, ""),
        share * loss.limit if share is not None and loss.limit else None,
    )
