"""An export that is held to its own limits, on this machine and on other samples than its guard's.

Its engine goes through a guard as if `engine=` had given it. A pin holds its limits as data, so they apply as they are.
Those that are functions stayed with the guard: each is named in `unchecked`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pytest_gpt.core import routes
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.data import conditions
from pytest_gpt.data.conditions import ValidShapes
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.declaration import Part
from pytest_gpt.limits.accuracy.tolerance import RuleSpec, Tolerance
from pytest_gpt.limits.determinism import DeterminismLimit
from pytest_gpt.limits.latency import DECODE, PREFILL, Latency, LatencyLimit, LatencySpec
from pytest_gpt.limits.limit import Limit
from pytest_gpt.limits.resources import ResourceLimit
from pytest_gpt.limits.throughput import ThroughputLimit
from pytest_gpt.models import outline
from pytest_gpt.models.opaque import NoModel
from pytest_gpt.store.matched import Source
from pytest_gpt.store.pin import Pin
from pytest_gpt.workloads.generation.generate import Generate
from pytest_gpt.workloads.source_models import BRING_REFERENCES

_OTHER_SHAPES = "To serve such shapes, add them to the guard's samples, and tune and export it again."


@dataclass(frozen=True)
class HeldExport:
    folder: Path
    pin: Pin
    run: object = None
    """The guard's `run=`. Without it, each sample is one call, even where the guard's were whole runs."""

    # The limits

    @property
    def unchecked(self) -> list[str]:
        """Each pinned limit that this check cannot apply."""
        found = self.unchecked_accuracy
        for limit in self.pin.matched.limits:
            if isinstance(limit, LatencyLimit):
                budgets = [spec for spec in (limit.latency, *limit.latencies) if spec.budget_ms]
                found += [f"latency {spec}" for spec in budgets if not self._applies(spec)]
            elif str(limit) and limit is not self.pin.matched.accuracy and not self._travels(limit):
                found.append(str(limit))
        return found

    @property
    def unchecked_accuracy(self) -> list[str]:
        accuracy = self.pin.matched.accuracy
        rules = [f"tolerance {rule}" for rule in accuracy.tolerance if rule not in self._rules]
        return [*rules, *(f"score {score}" for score in accuracy.scores)]

    @property
    def lacks_run(self) -> bool:
        """Whether the pinned limits are about the runs of a loop that is not here."""
        return bool(self.pin.matched.run) and self.run is None

    @property
    def is_one_part(self) -> bool:
        return bool(self.pin.matched.parts) and not self.pin.engine_parts

    @property
    def _rules(self) -> list[RuleSpec]:
        if self.lacks_run:
            return []
        return [rule for rule in self.pin.matched.accuracy.tolerance if not rule.unprobed().has_function]

    def _travels(self, limit: Limit) -> bool:
        """A kind that is not named here is reported as unchecked, so that a new one cannot be skipped in silence."""
        if isinstance(limit, ResourceLimit):
            return not self.is_one_part  # The limit is for all parts together.
        if isinstance(limit, ThroughputLimit):
            return not self.lacks_run
        return isinstance(limit, DeterminismLimit)

    def _applies(self, spec: LatencySpec) -> bool:
        return not self.lacks_run and (not spec.selected or self._selecting(spec) is not None)

    def _selecting(self, spec: LatencySpec) -> Latency | None:
        """A latency that selects the same calls, unless that took a function. Only its name tells."""
        part = spec.part or None
        if spec.name == spec.part and not spec.passed_over:
            return Latency(part=part)
        phase = spec.name.removeprefix(f"{spec.part} ")
        if isinstance(self.run, Generate) and phase in (PREFILL, DECODE):
            return Latency(part=part, when=phase)
        return None

    def _limit(self, pinned: Limit, declared: Limit) -> Limit:
        """The pinned limit as far as it applies, or else the one that `keywords` declared."""
        if isinstance(pinned, LatencyLimit) and not self.lacks_run:
            return replace(pinned, latencies=[spec for spec in pinned.latencies if self._applies(spec)])
        return pinned if self._travels(pinned) else declared

    # The guard

    def keywords(self, models: Mapping[str, object], more: Sequence[Tolerance]) -> dict[str, object]:
        """All but the samples. `models` is by part, and `more` are held beside the pinned tolerances."""
        keywords: dict[str, object] = {"backend": self.pin.matched.platform.backend, "run": self.run}
        keywords["tolerance"] = [*map(_as_declared, self._rules), *more]
        if self.run:
            # They have the workload sort its calls. Their numbers are the pin's.
            selecting = [self._selecting(spec) for spec in self.pin.matched.limit(LatencyLimit).latencies]
            keywords["latency"] = [Latency(), *filter(None, selecting)]
        if isinstance(self.run, Generate):
            keywords["shapes"] = {name: (one.min, one.opt, one.max) for name, one in self.pin.matched.shapes.items()}
        if not self.pin.engine_parts:
            return {**keywords, "model": models.get(""), "engine": self.folder}
        keywords["parts"] = {part: Part(models[part], engine=self.folder / part) for part in self.pin.matched.parts}
        return keywords

    def holding(self, case: Case) -> Case:
        """The case of `keywords`, with the pinned limits. Raises a Problem if its models or samples do not fit."""
        for part, source in case.workload.parts.items():
            if isinstance(source.reference, NoModel):
                _require_references(case)
            else:
                self._require_pinned_model(part, source.reference.fingerprint)
                # Logged traffic often holds the engine's own answers, which it would match whatever they are.
                case.workload.data = replace(case.workload.data, has_references=False)
        for part in case.workload.parts:
            self._require_valid_shapes(case, part)
        case.workload.estimates_only = True  # The guard has shown its shares. Logged traffic need only bear them out.
        pairs = zip(self.pin.matched.limits, case.matched.limits, strict=True)
        return replace(case, matched=replace(case.matched, limits=[self._limit(*pair) for pair in pairs]))

    def _require_pinned_model(self, part: str, given: Source) -> None:
        """The tolerances are about the distance from that model, and say nothing of another."""
        matched = self.pin.matched
        pinned = [matched.model[matched.reference]]
        if matched.parts:  # The pin does not say which of each part's variants gave the references.
            owner = part or matched.reference.partition(":")[0]
            pinned = [model for name, model in matched.model.items() if name.partition(":")[0] == owner]
        if pinned == [NoModel().fingerprint] or any(map(given.same_as, pinned)):
            return
        names = listing([f"{model.name} ({model.sha256[:12]})" for model in pinned])
        raise Problem(
            f"{given.name} is not the model that {self.folder / part} was checked against",
            "Give that one: its file, or for a PyTorch module the MODULE:NAME that makes it.",
            f"Or leave the model out, and {BRING_REFERENCES}.",
            details=[("pinned", names), ("given", f"{given.name} ({given.sha256[:12]})")],
        )

    def _require_valid_shapes(self, case: Case, part: str) -> None:
        """Refuse what `load()` would, and what lies outside the range that the runtime built the engine for."""
        ranges = [outline.valid_shapes(self.pin, part)]
        if case.backend.device.fixes_shapes and not self.pin.matched.supplied:
            spans = routes.within(part, self.pin.matched.shapes)
            ranges.append(ValidShapes(conditions.within(spans), _OTHER_SHAPES))
        for valid in ranges:
            if valid is None:
                continue
            for label, shapes in case.workload.usage(part).shapes.items():
                valid.require({name: np.broadcast_to(0, shapes[name]) for name in sorted(shapes)}, label)


def _as_declared(rule: RuleSpec) -> dict[str, Tolerance]:
    """A pinned rule that has no function, as `tolerance=` takes it."""
    tolerance = Tolerance(
        rule.metric, rule.threshold, atol=rule.atol, rtol=rule.rtol, k=rule.k, scores=rule.scores, share=rule.share
    )
    return dict.fromkeys(rule.outputs, tolerance)


def _require_references(case: Case) -> None:
    for samples, sample in case.workload.each_sample():
        given = samples.supplied(sample)
        for name in case.workload.outputs:
            if name not in given:
                raise Problem(
                    f'{sample.label} has no reference for the output "{name}", and no model is given to compute it',
                    f"Give the model that the export was checked against, or {BRING_REFERENCES}.",
                )
