"""Making a pin from a guard's result."""

from __future__ import annotations

import math
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path

from pytest_gpt.core import routes
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.race import Race, Ratio
from pytest_gpt.core.routes import Route
from pytest_gpt.core.text import to_digits
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Origin, Verdict
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.limits.bench import Candidate
from pytest_gpt.models import outline
from pytest_gpt.models.source import Traced
from pytest_gpt.store import pin_json
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.blob import blob_of
from pytest_gpt.store.pin import Outline, Pin, PinRace
from pytest_gpt.workloads import known_functions

_MOST_TRIALS = 256
_MOST_ACCEPTED = 32


def make_pin(
    test: str, case: Case, candidate: Candidate, evidence: Evidence, references: Archive
) -> tuple[Pin, tuple[str, ...]]:
    """Also returns warnings for what the pin will not be able to see."""
    figures, workload = evidence.figures(), case.workload
    assert figures.loss is not None
    earlier = evidence.pin_status.pin if evidence.pin_status else None
    places = [workload.paths.scratch, workload.paths.root, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()]
    # Earlier entries stay, or a second update on a branch would hide the first from its reviewer.
    accepted = list(earlier.accepted) if earlier else []
    accepted += [_without_paths(text, places) for text in evidence.accepted]
    accuracy, warnings = known_functions.for_a_new_pin(workload, references)
    limits = [limit.for_a_pin() for limit in case.matched.limits]
    pin = Pin(
        test=test,
        matched=replace(case.matched, limits=limits).with_limit(accuracy),
        route=candidate.route,
        recipe=candidate.engine.recipe,
        engine=[blob_of(path) for path in candidate.engine.paths],
        engine_names=candidate.engine.names,
        engine_parts=candidate.engine.parts,
        references=blob_of(references.path),
        loss=to_digits(figures.loss),
        latency_ms=_rounded_times(figures.shape_ms),
        named_ms={name: _rounded_times(times) for name, times in figures.named_ms.items()},
        served_ms=_rounded_if_any(figures.served_ms),
        versus=figures.versus,
        speedup=_rounded_if_any(candidate.speedup),
        trials=[_for_a_pin(trial, places) for trial in _telling(evidence.trials, candidate.route)],
        accepted=accepted[-_MOST_ACCEPTED:],
        creep=figures.creep or Creep(),
        drift=figures.drift or Drift(),
        outlines=_outlines(case, candidate, earlier),
        first_seal=pin_json.lineage(earlier) if earlier else "",
        spread=figures.spread,
        joined_rows=figures.joined_rows,
        reasons=candidate.reasons,
        cut=candidate.cut,
        layer_losses=candidate.layer_losses,
        most_calls=workload.most_calls,
        engine_calls=evidence.engine_calls or "",
        scores=figures.scores,
        race=_race(figures.race, earlier),
    )
    return pin, tuple(warnings)


def _outlines(case: Case, candidate: Candidate, earlier: Pin | None) -> dict[str, Outline]:
    """The outline of each part's reference has the conditions of its engine, whichever variant that is built from."""
    workload, outlines = case.workload, {}
    only_own_parts_are_new = bool(case.own_engines) and candidate.origin is Origin.SUPPLIED
    for name, (part, model) in workload.models.items():
        made = outline.of(model.fingerprint.sha256, model.stated or workload.signature(part), model.weight_files)
        source = workload.parts[part]
        if model is not source.reference:
            outlines[name] = made
            continue
        made = replace(made, state=list(workload.state_of(part)))
        if earlier and only_own_parts_are_new and part not in case.own_engines:
            pinned = earlier.outlines.get(name)
            if pinned and pinned.conditions_seal:
                made = made.with_conditions(pinned.conditions)
        elif any(isinstance(variant, Traced) for variant in source.variants.values()):
            made = made.with_conditions(_conditions(case, candidate, part))
        outlines[name] = made
    return outlines


def _conditions(case: Case, candidate: Candidate, part: str) -> list[str]:
    """Of an engine that the user built, only its runtime knows what it takes."""
    if part in case.own_engines:
        return []
    workload = case.workload
    model = workload.parts[part].variant(routes.within(part, Route.parse(candidate.route)))
    format = workload.format(model)
    if not (format and isinstance(model, Traced)):
        return []
    usage = workload.usage(part)
    workload.graph(part, model)  # A sweep that was resumed has not exported it yet.
    checked = {repr(shapes): shapes for shapes in usage.shapes.values()}
    return model.conditions(format, usage.example(), usage.spans, list(checked.values()))


def _race(race: Race | None, earlier: Pin | None) -> PinRace | None:
    if race is None or earlier is None:
        return None
    ends = [round(end, 5) for end in astuple(race.ratio)]
    if not all(0 < end < math.inf for end in ends):  # JSON cannot hold an open interval.
        return None
    return PinRace(earlier.engine_digest, Ratio(*ends))


def _telling(trials: Sequence[Trial], winner: str) -> list[Trial]:
    """A pin is read in a pull request, so of a huge sweep it keeps the winner, the default and the fastest."""

    def rank(trial: Trial) -> tuple[bool, bool, bool, float]:
        return trial.route != winner, trial.speedup != 1, trial.status is not Verdict.OK, -(trial.speedup or 0)

    kept = {trial.route for trial in sorted(trials, key=rank)[:_MOST_TRIALS]}
    return [trial for trial in trials if trial.route in kept]


def _for_a_pin(trial: Trial, places: Sequence[Path]) -> Trial:
    return replace(
        trial,
        loss=_rounded_if_any(trial.loss),
        latency_ms=_rounded_if_any(trial.latency_ms),
        speedup=_rounded_if_any(trial.speedup),
        message=_without_paths(trial.message, places),
        log="",
    )


def _rounded_if_any(value: float | None) -> float | None:
    return to_digits(value) if value else value


def _rounded_times(times: Mapping[str, float]) -> dict[str, float]:
    return {shape: to_digits(ms) for shape, ms in times.items()}


def _without_paths(text: str, places: Sequence[Path]) -> str:
    """Cut each path in a runtime's message down to its last part. Node names look like paths, and stay."""
    starts = "|".join(re.escape(str(place)) for place in places if place.name)
    text = re.sub(rf"(?:{starts})[/\\](?:\S*[/\\])?", "", text) if starts else text
    return re.sub(r"(?<![\w.])/\S*/(?=[\w.-]+\.(?:cc|cpp|cu|h|so|py|onnx|engine)\b)", "", text)
