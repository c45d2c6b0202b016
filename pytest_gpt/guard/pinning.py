"""Making a pin from a guard's result."""

from __future__ import annotations

import dataclasses
import math
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.core import routes
from pytest_gpt.core.creep import Creep, Drift
from pytest_gpt.core.race import Race, Ratio
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import Origin, Verdict
from pytest_gpt.gates.gate import Candidate
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.evidence import Evidence
from pytest_gpt.guard.references import probed
from pytest_gpt.limits.accuracy import fingerprint
from pytest_gpt.models import outline
from pytest_gpt.models.source import Traced
from pytest_gpt.store import pin_json
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.matched import MatchedSet
from pytest_gpt.store.pin import Outline, Pin, PinRace
from pytest_gpt.store.pins import blob_of
from pytest_gpt.workloads.loop.loop import Loop
from pytest_gpt.workloads.scoring import probed_specs

_MOST_TRIALS = 256
_MOST_ACCEPTED = 32


def make_pin(test: str, case: Case, candidate: Candidate, evidence: Evidence, references: Archive) -> Pin:
    figures, workload = evidence.figures(), case.workload
    assert figures.loss is not None
    places = [workload.paths.scratch, workload.paths.root, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()]
    trials = [
        dataclasses.replace(
            trial,
            loss=trial.loss and _rounded(trial.loss),
            latency_ms=trial.latency_ms and _rounded(trial.latency_ms),
            speedup=trial.speedup and _rounded(trial.speedup),
            message=_without_paths(trial.message, places),
            log="",
        )
        for trial in _telling(evidence.trials, candidate.route)
    ]
    # Earlier entries stay, or a second update on a branch would hide the first from its reviewer.
    earlier = evidence.pin_status.pin.accepted if evidence.pin_status else []
    accepted = [*earlier, *(_without_paths(text, places) for text in evidence.accepted)]
    return Pin(
        test=test,
        matched=_with_probes(case, references, evidence),
        route=candidate.route,
        recipe=candidate.engine.recipe,
        engine=[blob_of(path) for path in candidate.engine.files],
        engine_names=candidate.engine.names,
        references=blob_of(references.path),
        loss=_rounded(figures.loss),
        latency_ms={shape: _rounded(ms) for shape, ms in figures.shape_ms.items()},
        speedup=candidate.speedup and _rounded(candidate.speedup),
        trials=trials,
        accepted=accepted[-_MOST_ACCEPTED:],
        creep=figures.creep or Creep(),
        outlines=_outlines(case, candidate, evidence),
        first_seal=pin_json.lineage(evidence.pin_status.pin) if evidence.pin_status else "",
        spread=figures.spread,
        drift=figures.drift or Drift(),
        reasons=candidate.reasons,
        cut=candidate.cut,
        layer_losses=candidate.layer_losses,
        engine_parts=candidate.engine.parts,
        most_calls=workload.source_pass.most_calls if isinstance(workload, Loop) else 0,
        scores=figures.scores,
        named_ms={name: {at: _rounded(ms) for at, ms in times.items()} for name, times in figures.named_ms.items()},
        race=_race(figures.race, evidence),
    )


def _outlines(case: Case, candidate: Candidate, evidence: Evidence) -> dict[str, Outline]:
    """The outline of each part's reference has the conditions of its engine, whichever variant that is built from."""
    workload, outlines = case.workload, {}
    for name, (part, model) in workload.models.items():
        made = outline.of(model.fingerprint.sha256, model.stated or workload.signature(part), model.weight_files)
        is_reference = model is workload.parts[part].reference
        if is_reference and part not in case.own_engines and case.own_engines and candidate.origin is Origin.SUPPLIED:
            # Only another part is new. This one's engine is the pinned one.
            assert evidence.pin_status is not None
            pinned = evidence.pin_status.pin.outlines.get(name)
            if pinned and pinned.conditions_seal:
                made = made.with_conditions(pinned.conditions)
        elif is_reference and any(isinstance(one, Traced) for one in workload.parts[part].variants.values()):
            made = made.with_conditions(_conditions(case, candidate, part))
        outlines[name] = made
    return outlines


def _conditions(case: Case, candidate: Candidate, part: str) -> list[str]:
    """Of an engine that the user built, only its runtime knows what it takes."""
    if part in case.own_engines:
        return []
    workload = case.workload
    model = workload.parts[part].variant(routes.within(part, routes.parse_route(candidate.route)))
    format = workload.format(model)
    if not (format and isinstance(model, Traced)):
        return []
    usage = workload.usage(part)
    workload.graph(part, model)  # A sweep that was resumed has not exported it yet.
    checked = {repr(shapes): shapes for shapes in usage.shapes.values()}
    return model.conditions(format, usage.example(), usage.spans, list(checked.values()))


def _race(race: Race | None, evidence: Evidence) -> PinRace | None:
    ends = [round(end, 5) for end in dataclasses.astuple(race.ratio)] if race else []
    if not (ends and evidence.pin_status and all(0 < end < math.inf for end in ends)):
        return None
    return PinRace(evidence.pin_status.pin.engine_digest, Ratio(*ends))


def _with_probes(case: Case, references: Archive, evidence: Evidence) -> MatchedSet:
    samples, specs = probed(case.workload, references), []
    for rule in case.workload.rules:
        spec, repeats = fingerprint.repeatable_spec(rule, list(samples.values()))
        specs.append(spec)
        if not repeats:
            evidence.warnings.append(f"{spec} gives other losses each time, so a change to its function cannot be seen")
    first, again = (probed_specs(case.workload, references) for _ in range(2))
    scores = [
        one if one == other else dataclasses.replace(one, probes="") for one, other in zip(first, again, strict=True)
    ]
    return dataclasses.replace(
        case.matched,
        tolerance=specs,
        probed=list(samples),
        scores=scores,
        latencies=[one.shortened() for one in case.matched.latencies],
    )


def _telling(trials: list[Trial], winner: str) -> list[Trial]:
    """A pin is read in a pull request, so of a huge sweep it keeps the winner, the default and the fastest."""
    ranked = sorted(
        trials, key=lambda t: (t.route != winner, t.speedup != 1, t.status is not Verdict.OK, -(t.speedup or 0))
    )
    kept = {trial.route for trial in ranked[:_MOST_TRIALS]}
    return [trial for trial in trials if trial.route in kept]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _without_paths(text: str, places: Sequence[Path]) -> str:
    """Cut each path in a runtime's message down to its last part. Node names look like paths, and stay."""
    starts = "|".join(re.escape(str(place)) for place in places if place.name)
    text = re.sub(rf"(?:{starts})[/\\](?:\S*[/\\])?", "", text) if starts else text
    return re.sub(r"(?<![\w.])/\S*/(?=[\w.-]+\.(?:cc|cpp|cu|h|so|py|onnx|engine)\b)", "", text)
