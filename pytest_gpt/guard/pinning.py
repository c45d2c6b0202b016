"""Making a pin from a guard's result."""

from __future__ import annotations

import dataclasses
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.core.creep import Creep
from pytest_gpt.core.record import Record, Trial
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.selection import Choice
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import blob_of

_MOST_TRIALS = 256
_MOST_ACCEPTED = 32


def make_pin(
    record: Record, case: Case, choice: Choice, references: Path, latency_ms: dict[str, float], old: Pin | None
) -> Pin:
    assert record.route is not None
    assert record.loss is not None
    places = [case.places.scratch, case.places.root, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()]
    trials = [
        dataclasses.replace(
            trial,
            loss=trial.loss and _rounded(trial.loss),
            latency_ms=trial.latency_ms and _rounded(trial.latency_ms),
            speedup=trial.speedup and _rounded(trial.speedup),
            message=_without_paths(trial.message, places),
            log="",
        )
        for trial in _telling(record.trials, record.route)
    ]
    # Earlier entries stay, or a second update on a branch would hide the first from its reviewer.
    accepted = [*(old.accepted if old else []), *(_without_paths(text, places) for text in record.accepted)]
    return Pin(
        test=record.test,
        matched=case.matched,
        route=record.route,
        recipe=choice.engine.recipe,
        engine=[blob_of(path) for path in choice.engine.files],
        references=blob_of(references),
        loss=_rounded(record.loss),
        latency_ms={shape: _rounded(ms) for shape, ms in latency_ms.items()},
        speedup=record.speedup and _rounded(record.speedup),
        trials=trials,
        accepted=accepted[-_MOST_ACCEPTED:],
        creep=record.creep or Creep(),
        outlines={name: model.outline for name, model in case.variants.items() if model.outline},
        reasons=choice.reasons,
        cut=choice.cut,
    )


def _telling(trials: list[Trial], winner: str) -> list[Trial]:
    """A pin is read in a pull request, so of a huge sweep it keeps the winner, the default and the fastest."""
    ranked = sorted(trials, key=lambda t: (t.route != winner, t.speedup != 1, t.status != "ok", -(t.speedup or 0)))
    kept = {trial.route for trial in ranked[:_MOST_TRIALS]}
    return [trial for trial in trials if trial.route in kept]


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _without_paths(text: str, places: Sequence[Path]) -> str:
    """Cut each path in a runtime's message down to its last part. Node names look like paths, and stay."""
    starts = "|".join(re.escape(str(place)) for place in places if place.name)
    text = re.sub(rf"(?:{starts})[/\\](?:\S*[/\\])?", "", text) if starts else text
    return re.sub(r"(?<![\w.])/\S*/(?=[\w.-]+\.(?:cc|cpp|cu|h|so|py|onnx|engine)\b)", "", text)
