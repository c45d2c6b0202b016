"""The user's project as pytest sees it: its rootdir, its pins and its store."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core import files
from pytest_gpt.core.problem import Problem, listing, nearest
from pytest_gpt.hooks import query_pytest
from pytest_gpt.store import answers, pin_json
from pytest_gpt.store.answers import Answers
from pytest_gpt.store.names import composed
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore


@dataclass(frozen=True)
class Contents:
    """Every file of a folder of pins is in one of these."""

    pins: dict[Path, Pin]
    answers: dict[Path, Answers]
    broken: dict[Path, Problem]

    def __len__(self) -> int:
        return len(self.pins) + len(self.answers) + len(self.broken)


@dataclass(frozen=True)
class Project:
    store: PinStore
    ini: Path | None
    options: list[str]
    """The options that make pytest find this project again."""

    @classmethod
    def of(cls, arguments: Namespace) -> Project:
        options = []
        if arguments.ini:
            options += ["-c", os.path.abspath(arguments.ini)]
        if arguments.rootdir:
            options.append(f"--rootdir={os.path.abspath(arguments.rootdir)}")
        config = query_pytest.early_config(options)
        given = config.known_args_namespace
        chosen = arguments.trt_pins or given.trt_pins
        folder = os.path.expanduser(chosen) if chosen else config.rootpath / config.getini("trt_pins")
        url = arguments.trt_store or given.trt_store or config.getini("trt_store") or None
        return cls(PinStore(Path(os.path.abspath(folder)), config.rootpath, url), config.inipath, options)

    def contents(self) -> Contents:
        found = Contents({}, {}, {})
        for path in [*self.store.paths(), *answers.paths(self.store.folder)]:
            try:
                if path.parent == self.store.folder:
                    found.pins[path] = self.store.load(path)
                else:
                    found.answers[path] = answers.load(path, self.store.name(path))
            except Problem as problem:
                found.broken[path] = problem
        return found

    def no_pins(self) -> Problem:
        return Problem(
            f"there are no pins in {self.store.folder}",
            "Run this in your project, or add --trt-pins=DIR. The first pins come from:  pytest --trt-update",
        )

    def choose(self, wanted: str, target: str | None) -> Pin:
        """The one pin that a file, a test's id or the end of an id stands for."""
        if wanted.endswith(".json") and "::" not in wanted:
            if not os.path.isfile(wanted):
                raise Problem(f"{wanted} is not a file", "See the pins with:  pytest-gpt list")
            pins = [pin_json.load(Path(wanted), wanted)]
        else:
            pins = self._of_test(wanted)
        chosen = [pin for pin in pins if target in (None, pin.target)]
        if len(chosen) == 1:
            return chosen[0]
        fault = "several pins" if chosen else f"no pin on {target}"
        choices = [f"{pin.test} on {pin.target}" for pin in chosen or pins]
        raise Problem(f"{wanted} has {fault}: {listing(choices)}", "Give the whole id and --target, or the pin's file.")

    def _of_test(self, wanted: str) -> list[Pin]:
        """The pins, on every target, of the test with this id or else of those whose ids end with it."""
        exact = [self.store.read(wanted, target) for target in self.store.targets(wanted)]
        if exact:
            return [pin for pin in exact if pin]
        contents = self.contents()
        if not contents:
            raise self.no_pins()
        pins = list(contents.pins.values())
        found = [pin for pin in pins if composed(pin.test).endswith(composed(f"::{wanted}"))]
        if found:
            return found
        for path, problem in contents.broken.items():
            if path.name.startswith(f"{files.slug(wanted)}-"):
                raise problem
        advice = ["See:  pytest-gpt list"]
        if pins:
            advice.insert(0, nearest(wanted, sorted({pin.test for pin in pins})))
        raise Problem(f"{wanted} is not a file, nor a test with a pinned engine", *advice)
