"""`pytest-gpt knobs`: what an installed backend offers."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from pytest_gpt.backends import registry
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.cli import output
from pytest_gpt.core.problem import Problem, nearest, reason
from pytest_gpt.core.routes import Knob
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.report import listings


def run(arguments: Namespace) -> int:
    name, offered = _offered(arguments.backend)
    chosen = {knob: facts for knob, facts in offered.items() if arguments.text in knob}
    if arguments.text and not chosen:
        raise Problem(f"{name} has no knob with {arguments.text!r} in its name", nearest(arguments.text, offered))
    listed = {knob: _as_json(facts) for knob, facts in chosen.items()}
    # Of hundreds, those that are worth a build come first.
    in_order = sorted(chosen, key=lambda knob: chosen[knob].native and not chosen[knob].promising)
    marked = {knob: _marked(chosen[knob]) for knob in in_order}
    kind = registry.automatic().get(name)
    notes = []
    if kind:
        notes.append("A guard adds -precision:GROUP for each of its groups, and -model for its variants.")
    else:
        notes.append("A guard adds -model for its variants.")
    if kind and kind.native_knobs_advice and not any(knob.native for knob in offered.values()):
        notes.append(f"This runtime has no database of build routes. {kind.native_knobs_advice}")
    lines = [f"Knobs of {name}:", "", *listings.knobs(marked), "", *notes]
    return output.result(arguments, {"backend": name, "knobs": listed}, lines)


def _as_json(knob: Knob) -> dict[str, object]:
    return {
        "default": knob.default,
        "values": list(knob.allowed) or None,
        "help": knob.help,
        "promising": list(knob.promising),
    }


def _marked(knob: Knob) -> Knob:
    """The knob, with the values that `auto` tries added to its help."""
    text = knob.help
    if knob.promising:
        text += f" auto tries {', '.join(knob.promising)}."
    return replace(knob, help=text.strip())


def _offered(wanted: str) -> tuple[str, dict[str, Knob]]:
    """A backend's name and knobs. `auto` takes the first that has a device; one that is named needs none."""
    candidates = registry.AUTO if wanted == "auto" else [wanted]
    for name in candidates:
        try:
            runtime = Runtime(registry.find(name))
            if wanted == "auto":
                runtime.device()
            return name, runtime.knobs
        except Problem:
            raise
        except Unavailable as error:
            absence = str(error)
        except Exception as error:  # A runtime that cannot start raises anything.
            absence = reason(error)
    raise Problem(f"{name} is not available: {absence}", verdict=Verdict.UNAVAILABLE)
