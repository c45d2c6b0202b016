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
    listed = {
        knob: {"default": f.default, "values": list(f.allowed) or None, "help": f.help, "promising": list(f.promising)}
        for knob, f in chosen.items()
    }
    # Of hundreds, those that are worth a build come first.
    marked = {
        knob: _marked(chosen[knob])
        for knob in sorted(chosen, key=lambda k: chosen[k].native and not chosen[k].promising)
    }
    kind = registry.automatic().get(name)
    notes = [f"A guard adds {'-precision:GROUP for each of its groups, and ' if kind else ''}-model for its variants."]
    if kind and kind.native_knobs_advice and not any(knob.native for knob in offered.values()):
        notes.append(f"This runtime has no database of build routes. {kind.native_knobs_advice}")
    lines = [f"Knobs of {name}:", "", *listings.knobs(marked), "", *notes]
    return output.result(arguments, {"backend": name, "knobs": listed}, lines)


def _marked(knob: Knob) -> Knob:
    tried = f"auto tries {', '.join(knob.promising)}." if knob.promising else ""
    return replace(knob, help=f"{knob.help} {tried}".strip())


def _offered(wanted: str) -> tuple[str, dict[str, Knob]]:
    """A backend that is named needs no device for this."""
    for name in registry.AUTO if wanted == "auto" else [wanted]:
        try:
            runtime = Runtime(registry.find(name))
            if wanted == "auto":
                runtime.device()
            return name, runtime.knobs
        except Problem:
            raise
        except Exception as error:  # A runtime that cannot start raises anything.
            absence = str(error) if isinstance(error, Unavailable) else reason(error)
    raise Problem(f"{name} is not available: {absence}", verdict=Verdict.UNAVAILABLE)
