"""`pytest-gpt check`: an export against its own limits, on this machine and on samples such as logged traffic."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from pytest_gpt.cli import output
from pytest_gpt.cli.tune import tolerance_of
from pytest_gpt.core.problem import Problem, counted, listing, reason, user_code
from pytest_gpt.core.verdicts import Outcome, Verdict
from pytest_gpt.guard import standalone
from pytest_gpt.guard.held_export import HeldExport
from pytest_gpt.guard.record import Record
from pytest_gpt.models.generation import layout
from pytest_gpt.report import json_file, terminal
from pytest_gpt.report.progress import progress_for
from pytest_gpt.report.spelling import COMMAND
from pytest_gpt.serving.export import open_export
from pytest_gpt.store import export
from pytest_gpt.store.pin import ASSETS
from pytest_gpt.workloads.generation.generate import Generate

_IMPORTED = re.compile(r"[\w.]+:[\w.]+")
_ADVICE = {
    Verdict.INACCURATE: "If these samples are what you serve, add some to the guard's, and tune and export it again.",
    Verdict.NONDETERMINISTIC: "Tune and export it on this machine.",
    Verdict.OVER_BUDGET: "Tune and export it on this machine and such samples, or raise the guard's budget.",
}
"""In place of a guard's own, which is about a test and its pin."""


def run(arguments: Namespace) -> int:
    folder = arguments.folder.expanduser()
    pin, _ = export.read(folder)
    held = HeldExport(folder, pin, _loop(arguments.run) or Generate.saved_in(folder / ASSETS))
    tolerances = [tolerance_of(text) for text in arguments.tolerance]
    _require_what_cannot_travel(held, arguments)
    keywords = held.keywords(_models(held, arguments.model), tolerances)
    keywords["data"] = arguments.data[0] if len(arguments.data) == 1 else arguments.data
    keywords["plugins"] = arguments.plugin

    progress = progress_for("check")
    record, problem = standalone.check(held, keywords, arguments.timeout, progress)
    if problem is None and not arguments.model and record.loss == 0 < pin.loss:
        problem = Problem(
            "the samples' references are this engine's own outputs, so nothing was checked",
            "Give --model, which computes the references, or log the source model's outputs.",
            details=[("loss", f"0 on every sample, where its guard measured {pin.loss:.3g}")],
        )
    if problem and problem.verdict in (Verdict.INVALID, Verdict.UNAVAILABLE):
        output.failure(problem, arguments.json, COMMAND)
        return 2 if problem.verdict is Verdict.INVALID else 1
    if problem is None:
        problem = _refusal_of_load(held, arguments.plugin)
    if problem:
        record = replace(record, verdict=problem.verdict, outcome=Outcome.FAILED)
        if problem.verdict in _ADVICE:
            problem = problem.but(steps=[_ADVICE[problem.verdict]])
    record = COMMAND.record(_with_remarks(record, held), problem)

    if problem:
        last = COMMAND.in_full(problem).splitlines()
    elif held.unchecked:
        last = [f"{folder} passes, but for {counted(len(held.unchecked), 'limit')} that only its guard can check."]
    else:
        last = [f"{folder} is within its limits, on this machine and these samples."]
    document = {"ok": not problem, "folder": str(folder), "unchecked": held.unchecked, "guard": json_file.entry(record)}
    return output.result(arguments, document, [*terminal.single(record), "", *last], failed=problem is not None)


def _require_what_cannot_travel(held: HeldExport, arguments: Namespace) -> None:
    """Refuse a check that would pass without the limits on accuracy, or without what the engine needs."""
    matched, folder = held.pin.matched, held.folder
    if held.run and not matched.run:
        raise Problem(f"--run: the guard of {folder} had no run=", "Leave it out. Each sample is then one call.")
    if held.run and not arguments.model:
        raise Problem(f"{matched.run}() needs the model too, for the references", "Add --model.")
    if held.run and held.is_one_part:
        raise Problem(f"--run: {folder} is one part, and {matched.run}() calls them all", "Check the whole export.")
    if len(arguments.plugin) < len(matched.plugins):
        names = listing([plugin.name for plugin in matched.plugins])
        raise Problem(f"{folder} was checked with plugins, which an export does not hold", f"Add --plugin for {names}.")
    details = [("pinned", text) for text in held.unchecked_accuracy]
    if held.lacks_run and (held.pin.engine_parts or not arguments.tolerance):
        steps = ["Or add --tolerance, to check samples that are single calls."]
        if held.pin.engine_parts:
            steps = [f"Or check single calls of one part, such as {folder / matched.parts[0]}, with --tolerance."]
        if held.is_one_part:
            steps.insert(0, "Check the whole export, with --run.")
        else:
            steps.insert(0, f"Say where it is, as in --run=my_module:{matched.run}.")
        headline = f"the limits of {folder} are about what {matched.run}() returns, and an export holds no function"
        raise Problem(headline, *steps, details=details)
    if details and not arguments.tolerance:
        headline = f"{folder} was held to functions, which an export does not hold"
        raise Problem(headline, "Give a limit in their place, as in --tolerance=cos:0.01.", details=details)


def _loop(name: str | None) -> object:
    if name is None:
        return None
    if not _IMPORTED.fullmatch(name):
        raise Problem(f"--run: {name!r} does not name a function", "Write it as in --run=tests.test_chat:generate.")
    return _imported(name, "--run")


def _models(held: HeldExport, given: list[str]) -> dict[str, object]:
    """By part. A lone model is the part without a name."""
    saved = layout.folder_in(held.folder / ASSETS)
    if saved and len(given) == 1:
        return dict.fromkeys(held.pin.matched.parts or [""], _generative_model(given[0], saved))
    if not held.pin.engine_parts:
        if len(given) > 1:
            raise Problem(f"--model: {held.folder} has one engine, and {len(given)} models are given", "Give one.")
        return {"": _model(given[0])} if given else {}
    parts = held.pin.matched.parts
    named = [text.partition("=") for text in given]
    if sorted(part for part, _, model in named if model) != sorted(parts) or len(given) != len(parts):
        example = " ".join(f"--model={part}=MODEL" for part in parts)
        raise Problem(f"--model: {held.folder} needs one model for each of its parts", f"Write {example}")
    return {part: _model(model) for part, _, model in named}


def _model(text: str) -> object:
    if _IMPORTED.fullmatch(text) and not os.path.exists(text):
        return _imported(text, "--model")
    return text


def _generative_model(text: str, saved: Path) -> object:
    """It may also be a folder, or a name on the hub."""
    model = _model(text)
    if not isinstance(model, str):
        return model
    with user_code(f"--model: loading {text}"):
        return pkgutil.resolve_name(f"transformers:{layout.Layout.read(saved).model_class}").from_pretrained(text)


def _imported(name: str, flag: str) -> object:
    if os.getcwd() not in sys.path:  # An installed command starts without the working folder.
        sys.path.insert(0, os.getcwd())
    with user_code(f"{flag}: importing {name}"):
        return pkgutil.resolve_name(name)


def _refusal_of_load(held: HeldExport, plugins: list[str]) -> Problem | None:
    """An engine may pass on these samples where `load()` refuses it, as on a CPU whose int8 products can saturate."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The record says if the runtime is another.
            open_export(held.folder, plugins).close()
    except Problem as problem:
        return Problem(f"load() refuses it: {problem.headline}", *problem.steps, verdict=Verdict.UNAVAILABLE)
    except RuntimeError as error:
        return Problem(f"load() fails: {reason(error)}", verdict=Verdict.CRASHED)
    return None


def _with_remarks(record: Record, held: HeldExport) -> Record:
    """Say what was not checked, and how this machine differs from the pin's."""
    notes = ["max_regression is for an engine that would replace this one, so nothing was raced"]
    if record.platform:
        for name in ("runtime", "driver", "device"):
            pinned, here = getattr(held.pin.matched.platform, name), getattr(record.platform, name)
            if pinned != here:
                notes.append(f"the {name} was {pinned} for the guard, and is {here} here")
    unchecked = [f"not checked: {text}" for text in held.unchecked]
    return replace(record, notes=[*record.notes, *notes], warnings=[*unchecked, *record.warnings])
