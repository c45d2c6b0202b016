"""`pytest-gpt knobs`: what the installed backend offers."""

from __future__ import annotations

from argparse import Namespace

from pytest_gpt import backends
from pytest_gpt.cli import output
from pytest_gpt.core.problem import Problem, nearest, reason
from pytest_gpt.report import listings


def run(arguments: Namespace) -> int:
    automatic = arguments.backend == "auto"
    for name in backends.NAMES if automatic else [arguments.backend]:
        try:
            backend = backends.get(name)
            if automatic:
                backend.device()
            offered = backend.knobs()
            break
        except Exception as error:  # A runtime that cannot start raises anything.
            absence = reason(error).removeprefix("Unavailable: ")
    else:
        raise Problem(f"{name} is not available: {absence}", verdict="unavailable")
    chosen = {knob: facts for knob, facts in offered.items() if arguments.text in knob}
    if not chosen:
        raise Problem(f"{name} has no knob with {arguments.text!r} in its name", nearest(arguments.text, offered))
    listed = {k: {"default": f.default, "values": list(f.allowed) or None, "help": f.help} for k, f in chosen.items()}
    notes = ["", "A guard adds -precision:GROUP for each of its groups, and -model for its variants."]
    if name == "tensorrt" and not any(knob.native for knob in offered.values()):
        notes.append("This TensorRT has no database of build routes; that takes TensorRT 11.1 or later on Linux.")
    lines = [f"Knobs of {name}:", "", *listings.knobs(chosen), *notes]
    return output.result(arguments, {"backend": name, "knobs": listed}, lines)
