"""The command line. Each command is a module of this package with a function `run`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_gpt import __version__


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and arguments.command != "import":
        # Only the names, since a value may be a URL with a password.
        names = " ".join(word.partition("=")[0].partition("://")[0] for word in rest)
        message = f"unrecognized arguments: {names}"
        if getattr(arguments, "data", None) and not rest[0].startswith("-"):  # The shell has expanded a glob.
            message += '; quote a glob, as in --data="samples/*.npz"'
        parser.error(message)
    arguments.for_pytest = rest
    return arguments


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-gpt", description="Tune a model, start a guard, and look after its pins."
    )
    parser.add_argument("--version", action="version", version=f"pytest-gpt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, module: str = "", finds_pins: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text[0].upper() + text[1:] + ".", allow_abbrev=False)
        sub.set_defaults(module=module or name)
        if name != "import":
            sub.add_argument("--json", action="store_true", help="print JSON")
        if finds_pins:
            group = sub.add_argument_group("as for pytest")
            group.add_argument("-c", dest="ini", metavar="FILE", help="the ini file")
            group.add_argument("--rootdir", metavar="DIR")
            group.add_argument("--trt-pins", metavar="DIR", help="the folder of pins")
            group.add_argument("--trt-store", metavar="URL", help="the store of engines and references")
        return sub

    init = command("init", "write a first test for an ONNX model")
    init.add_argument("model", type=Path)
    init.add_argument("--data", metavar="PATH", help="real samples: a file, folder or glob (default: made-up ones)")
    init.add_argument("--shape", metavar="NAME=2x128", action="append", default=[], help="of a made-up input")
    init.add_argument("--output", metavar="FILE", type=Path, help="default: test_MODEL.py, in tests/ if that exists")

    tune = command("tune", "find the fastest accurate engine of a model, and export it", finds_pins=False)
    tune.add_argument("model")
    tune.add_argument("--data", metavar="GLOB", action="append", required=True, help="samples: a file, folder or glob")
    tune.add_argument("--tolerance", metavar="cos:0.01", action="append", required=True, help="a metric and its limit")
    tune.add_argument("--output", metavar="FOLDER", required=True, help="a new or empty folder for the export")
    tune.add_argument("--routes", metavar="EXPRESSION", help="as in --routes='-precision=[fp32|int8]' (default: auto)")
    tune.add_argument("--engine", metavar="PATH", help="check and export this engine of your own, and search nothing")
    tune.add_argument(
        "--holdout",
        metavar="GLOB",
        action="append",
        help="samples that the search does not steer by, or a share such as 0.3",
    )
    tune.add_argument("--determinism", choices=("repeat", "batch"), help="drop engines whose outputs vary")
    tune.add_argument("--search", metavar="ORDER", help="fast, mixed, mixed-fast, full or screen (default: mixed)")
    tune.add_argument("--backend", metavar="NAME[,NAME]", help="with several, their winners race; default: auto")
    tune.add_argument("--budget", metavar="SECONDS", type=_seconds, help="start no new route after this long")
    tune.add_argument("--timeout", metavar="SECONDS", type=_seconds, default=1800, help="for one route (default: 1800)")

    check = command("check", "hold an export to its own limits, on this machine and these samples", finds_pins=False)
    check.add_argument("folder", type=Path, help="an export")
    check.add_argument("--data", metavar="GLOB", action="append", required=True, help="samples: a file, folder or glob")
    check.add_argument(
        "--model",
        action="append",
        default=[],
        help="its source, as a file or MODULE:NAME; PART=MODEL for each part; none if the samples have references",
    )
    check.add_argument("--tolerance", metavar="cos:0.01", action="append", default=[], help="beside the pinned ones")
    check.add_argument("--run", metavar="MODULE:NAME", help="the guard's run=, for the export of a loop")
    check.add_argument("--plugin", metavar="PATH", action="append", default=[], help="each of the guard's plugins=")
    check.add_argument("--timeout", metavar="SECONDS", type=_seconds, default=1800, help="for a step (default: 1800)")

    command("list", "list the pins", "listing")

    show = command("show", "describe a pin, an export, or a tuning cache of trtexec or Torch-TensorRT")
    show.add_argument("pin", metavar="PATH_OR_TEST")

    diff = command("diff", "say how the pins changed, and exit with 1 if a guard got weaker or a pin was deleted")
    diff.add_argument("old", metavar="REV_OR_OLD.json", help="a git revision to compare the work tree with, or a pin")
    diff.add_argument("new", metavar="NEW.json", nargs="?", type=Path)
    diff.add_argument("--markdown", action="store_true", help="print text for a pull request")
    diff.add_argument(
        "--strict", action="store_true", help="exit with 1 for what was accepted, and for a pin without a test"
    )

    log = command("log", "list a pin's changes from git: route, loss, speed and what was accepted")
    log.add_argument("pin", metavar="FILE_OR_TEST")
    log.add_argument("--html", metavar="PATH", type=Path, help="also write a page that plots loss and speed")

    verify = command("verify", "check that every pin can be read, and that its files are there and unchanged")
    verify.add_argument("folder", nargs="?", type=Path, help="an export, to check in place of the pins")
    command("push", "upload every pin's engine and references to the store")

    export = command("export", "copy a pin's engine and matched set to a new folder, for deployment")
    export.add_argument("pin", metavar="FILE_OR_TEST")
    export.add_argument("folder", type=Path)
    export.add_argument("--allow-stale", action="store_true", help="do not compare the pin with today's guard")
    for sub in (tune, export):
        sub.add_argument("--layout", choices=("plain", "triton"), default="plain", help="triton: a model repository")
    for sub in (show, log, export):
        sub.add_argument("--target", help="for a test with pins on several targets")

    prune = command("prune", "list the files that no pin names")
    prune.add_argument("--delete", action="store_true", help="remove what is listed")
    prune.add_argument("--tests", action="store_true", help="also list the pins whose test is gone")

    rename = command("rename", "move the pins of a renamed test, class, file or folder")
    rename.add_argument("old", help="an id from the rootdir, as in tests/test_models.py::test_encoder")
    rename.add_argument("new")

    command("doctor", "check the installation, the backends, git and the store")
    selftest = command("selftest", "build, check and time tiny engines with a backend's knobs", finds_pins=False)
    selftest.add_argument("backend", help="the backend's name")

    knobs = command("knobs", "list the knobs that the installed backend offers", finds_pins=False)
    knobs.add_argument("text", nargs="?", default="", help="list only the knobs whose name has this text")
    knobs.add_argument("--backend", metavar="NAME", default="auto")

    pinning = command("import", "pin the engine that trtexec tuned, once it has passed a guard", "importing", False)
    pinning.epilog = "Any other option goes to pytest, such as --trt-accept."
    pinning.add_argument("cache", type=Path, help="the file from trtexec --tuningCacheFile")
    pinning.add_argument("test", help="the id of one test, as in tests/test_models.py::test_encoder")
    pinning.add_argument("--engine", type=Path, help="the file from --saveEngine (default: the one in the cache)")
    return parser
