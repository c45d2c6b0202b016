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
"""How many of the worst layers are searched for an overflow."""
_HIDDEN_OVERFLOW = "the engine is accurate all the same, as its runtime skips that rounding; another device may not"


@dataclass
class _Ranking:
    """The losses of one part's layers."""

    versions: Versions
    losses: dict[str, Loss] = field(default_factory=dict)
    """In the graph's order."""
    enough: int = 1
    """An estimate of how many of them must stay in fp32."""

    def worst_first(self) -> list[str]:
        return sorted(self.losses, key=self.losses.__getitem__, reverse=True)


@dataclass(frozen=True)
class _Ranked:
    versions: Versions
    layer: str
    loss: Loss


def explain_layers(subject: Subject, found: Findings) -> None:
    """Add the layers' losses to the findings, with any overflow, and a route that passes if the engine failed."""
    parts: list[_Ranking] = []
    for name in subject.bench.workload.parts:
        lack = f"the layers of {name} are not ranked" if name else "the layers are not ranked"
        with found.attempt(lack):
            part = _Ranking(Versions(subject, name))
            parts.append(part)
            _measure(subject, part, found)
    ranked = [_Ranked(part.versions, layer, loss) for part in parts for layer, loss in part.losses.items()]
    ranked.sort(key=lambda one: one.loss, reverse=True)
    found.set(layers=[_entry(subject, one.versions, one.layer, one.loss) for one in ranked])
    for part in parts:
        if found.explanation.overflow is None:
            _look_for_overflow(subject, part, found)
    if not subject.is_inaccurate:
        if found.explanation.overflow:
            found.gap(_HIDDEN_OVERFLOW)
        return
    # Only a part that was built from the route can be built again with other precisions.
    culprits = [(one.versions.part, one.layer) for one in ranked if one.versions.by_route]
    if culprits:
        precisions = {part.versions.part: part.versions.layer_precisions for part in parts if part.versions.by_route}
        with found.attempt("no route that passes was found"):
            found.set(remedy=confirm(subject, culprits, precisions, max(part.enough for part in parts)))


def _measure(subject: Subject, part: _Ranking, found: Findings) -> None:
    """Fill in the losses of a part's layers."""
    versions = part.versions
    with versions.running() as running:
        meter = Meter(subject, versions.part, running)
        found.set(layers_on=meter.label)
        lowered = [layer for layer in running.layers if versions.layer_precisions.get(layer) != "fp32"]
        for layer, loss in meter.each(lowered):  # One by one, so that a timeout leaves those that were measured.
            part.losses[layer] = loss
        if len(part.losses) < len(lowered):
            found.gap(f"of {len(lowered):,} layers, only the {len(part.losses)} in the worst stretches are ranked")
        if subject.is_inaccurate and versions.by_route:
            part.enough = meter.fewest_to_restore(part.worst_first(), lowered)
    if versions.by_route:
        return
    every = dict.fromkeys(node.layer for node in versions.layer_map.nodes)
    unseen = [of_part(versions.part, layer) for layer in every if layer not in running.layers]
    if unseen:
        found.gap(
            f"the engine shows no result of {counted(len(unseen), 'layer')}, whose loss counts toward the next: "
            + listing(unseen, 3)
        )


def _look_for_overflow(subject: Subject, part: _Ranking, found: Findings) -> None:
    suspects = _may_overflow(subject, part)
    if suspects:
        with found.attempt("no overflow was looked for"):
            _, calls = telling_calls(subject, part.versions.part)
            found.set(overflow=first_overflow(part.versions, suspects, calls[0]))


def _may_overflow(subject: Subject, part: _Ranking) -> list[str]:
    """The layers whose tensors are worth a look."""
    broken = [layer for layer, loss in part.losses.items() if loss.error == math.inf]
    if not subject.is_inaccurate:
        if subject.moved:
            return []
        return broken[:1]
    # An infinity may end in finite outputs, as in a norm, so whatever may run in fp16 is looked at too.
    may_be_fp16 = "fp16" in subject.route.values() or not part.versions.by_route
    if broken or subject.figures.loss == math.inf or may_be_fp16:
        return [*broken[:1], *part.worst_first()[:_WATCHED]]
    return []


def _entry(subject: Subject, versions: Versions, layer: str, loss: Loss) -> LayerLoss:
    """A layer's row in the explanation."""
    share = subject.searched_shares.get(of_part(versions.part, layers.knob(layer)))
    searched_loss = None
    if share is not None and loss.limit:
        searched_loss = share * loss.limit
    return LayerLoss(
        of_part(versions.part, layer),
        loss.loss if math.isfinite(loss.loss) else None,  # A record has no infinity.
        loss.metric,
        loss.limit,
        versions.layer_precisions.get(layer, ""),
        searched_loss,
    )
