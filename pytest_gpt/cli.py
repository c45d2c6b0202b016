"""The `pytest-gpt` command. It exits with 0 on success, 1 if the work failed, and 2 on bad usage or input."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_gpt import __version__, backends
from pytest_gpt.core.problem import Problem, nearest, reason
from pytest_gpt.core.schema import to_plain
from pytest_gpt.core.text import printable
from pytest_gpt.report import listings
from pytest_gpt.store import files, pin, tuning_cache

JSON_FORMAT = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, for_pytest = parser.parse_known_args(argv)
    if for_pytest and arguments.command != "import":
        parser.error(f"unrecognized arguments: {' '.join(for_pytest)}")
    try:
        if arguments.command == "import":
            from pytest_gpt.hooks.importing import run_import

            return run_import(arguments.cache, arguments.engine, [arguments.test, *for_pytest])
        return _knobs(arguments) if arguments.command == "knobs" else _show(arguments)
    except Problem as problem:
        lines = [f"pytest-gpt: {problem.headline}", *(step.text for step in problem.steps)]
        print(printable("\n".join(lines)), file=sys.stderr)
        return 1 if problem.verdict == "unavailable" else 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-gpt", description="Work with pins, knobs and trtexec's tuning caches."
    )
    parser.add_argument("--version", action="version", version=f"pytest-gpt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    knobs = commands.add_parser("knobs", help="list the knobs that the installed backend offers")
    knobs.add_argument("text", nargs="?", default="", help="list only the knobs whose name has this text")
    knobs.add_argument("--backend", choices=("auto", *backends.NAMES), default="auto")

    show = commands.add_parser("show", help="describe a pin, or a tuning cache of trtexec or Torch-TensorRT")
    show.add_argument("file", type=Path)
    for command in (knobs, show):
        command.add_argument("--json", action="store_true", help="print JSON")

    pinning = commands.add_parser(
        "import",
        help="pin the engine that trtexec tuned, once it has passed a test's guard",
        epilog="Any other option goes to pytest, such as --trt-accept.",
        allow_abbrev=False,
    )
    pinning.add_argument("cache", type=Path, help="the file from trtexec --tuningCacheFile")
    pinning.add_argument("test", help="the id of one test, as in tests/test_models.py::test_encoder")
    pinning.add_argument(
        "--engine", type=Path, help="the file from --saveEngine (default: the one that the cache names)"
    )
    return parser


def _knobs(arguments: argparse.Namespace) -> int:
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
    if arguments.json:
        listed = {
            k: {"default": f.default, "values": list(f.allowed) or None, "help": f.help} for k, f in chosen.items()
        }
        return _print_json({"backend": name, "knobs": listed})
    notes = ["", "A guard adds -precision:GROUP for each of its groups, and -model for its variants."]
    if name == "tensorrt" and not any(knob.native for knob in offered.values()):
        notes.append("This TensorRT has no database of build routes; that takes TensorRT 11.1 or later on Linux.")
    return _print([f"Knobs of {name}:", "", *listings.knobs(chosen), *notes])


def _show(arguments: argparse.Namespace) -> int:
    path: Path = arguments.file
    if not path.is_file():
        raise Problem(f"{path} is not a file", "Give a pin from trt_pins/, or a tuning cache.")
    files.require_file(path, str(path), "show")
    text = files.text_of(path)
    if '"tuning_expr"' not in text.lstrip().partition("\n")[0] and '"format"' in text:
        stored = pin.decode(path.read_bytes(), str(path))
        return _print_json({"pin": to_plain(stored)}) if arguments.json else _print(listings.pin(stored))
    cache = tuning_cache.parse(text, str(path))
    if not arguments.json:
        return _print(listings.tuning_cache(cache))
    rows = [{**to_plain(row), "status": row.status, "winner": row is cache.winner} for row in cache.rows]
    return _print_json({"tuning_cache": {**to_plain(cache), "rows": rows}})


def _print(lines: Iterable[str]) -> int:
    print(printable("\n".join(lines)))
    return 0


def _print_json(document: dict[str, object]) -> int:
    print(json.dumps({"format": JSON_FORMAT, **document}, indent=2))
    return 0
