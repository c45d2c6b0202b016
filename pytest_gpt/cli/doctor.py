"""`pytest-gpt doctor`: what would keep a guard from running here, or in a fresh clone. It changes no tracked file."""

from __future__ import annotations

import platform
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata

from pytest_gpt import __version__
from pytest_gpt.backends import registry
from pytest_gpt.cli import output
from pytest_gpt.cli.models import ModelFiles
from pytest_gpt.cli.project import Contents, Project
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem, counted, listing
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.report.spelling import UPKEEP
from pytest_gpt.report.text_table import table
from pytest_gpt.store import git
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import cache_folder
from pytest_gpt.worker.client import Worker, WorkerError


@dataclass(frozen=True)
class Check:
    status: str
    """`ok`, `note`, `warn` or `fail`."""
    subject: str
    message: str


def run(arguments: Namespace) -> int:
    platforms: list[Platform] = []
    checks = [*_installation(), *_backends(platforms)]
    try:
        project = Project.of(arguments)
    except Problem as problem:
        checks.append(_failed("rootdir", problem))
    else:
        contents, store = project.contents(), project.store
        if project.ini:
            checks.append(Check("ok", "rootdir", f"{store.root}, from {project.ini.name}"))
        else:
            checks.append(Check("warn", "rootdir", f"{store.root} depends on where pytest starts; add a pytest.ini"))
        checks += [*_pins(store, contents, platforms)]
        for subject, examine in (("git", _git), ("store", _store)):
            try:
                checks += [*examine(store, contents)]
            except Problem as problem:
                checks.append(_failed(subject, problem))
    failed = any(check.status == "fail" for check in checks)
    lines = table([[check.status, check.subject, check.message] for check in checks])
    return output.result(arguments, {"ok": not failed, "checks": checks}, lines, int(failed))


def _failed(subject: str, problem: Problem) -> Check:
    details = "".join(f" ({label}: {text})" for label, text in problem.details)
    return Check("fail", subject, " ".join([f"{problem.headline}{details}.", *UPKEEP.steps(problem)]))


def _installed(*names: str) -> list[str]:
    return [f"{name} {found.version}" for name in names for found in list(metadata.distributions(name=name))[:1]]


def _installation() -> Iterator[Check]:
    own = [f"pytest-gpt {__version__}", f"Python {platform.python_version()}"]
    yield Check("ok", "versions", ", ".join([*own, *_installed("pytest", "numpy", "onnx", "torch", "fsspec")]))
    for kind in registry.automatic().values():
        if len(builds := _installed(*kind.distributions)) > 1:
            rivals = " and ".join(builds)
            yield Check("warn", "versions", f"{rivals} overwrite each other; uninstall them and install one")


def _backends(platforms: list[Platform]) -> Iterator[Check]:
    for name in registry.names():
        try:
            with closing(Worker(registry.find(name), timeout=60)) as worker:
                worker.lists_knobs = name not in registry.OURS  # Only another package's can be wrong.
                found = worker.describe().device.platform
        except Problem as problem:
            yield _failed(name, problem)
        except WorkerError as fault:
            # References come from one runtime, whichever backend is guarded.
            absent = fault.status is Verdict.SKIPPED or name in registry.AUTO
            yield Check("fail" if name == registry.REFERENCE else "note" if absent else "warn", name, str(fault))
        else:
            platforms.append(found)
            facts = filter(None, [found.runtime, found.device, found.driver, f"target {found.target}"])
            yield Check("ok", name, "; ".join(facts))


def _pins(store: PinStore, contents: Contents, platforms: list[Platform]) -> Iterator[Check]:
    yield Check("ok" if contents else "note", "pins", f"{counted(len(contents), 'pin')} in {store.name(store.folder)}/")
    yield from (_failed("pins", problem) for problem in contents.broken.values())
    runtimes = {found.target: found.runtime for found in platforms}
    pinned = {(pin.target, pin.matched.platform.runtime) for pin in contents.pins.values()}
    for target, runtime in sorted(pinned):
        if runtimes.get(target, runtime) != runtime:
            yield Check("warn", "pins", f"some are for {runtime}, and {runtimes[target]} is installed: they are stale")
    if elsewhere := sorted({target for target, _ in pinned} - runtimes.keys()):
        yield Check("note", "pins", f"this machine cannot check those for {listing(elsewhere)}")
    models = ModelFiles(store.root)
    for path, pin in contents.pins.items():
        yield from (Check("warn", "pins", text) for text in models.changed(pin))
        try:
            for kind, blob in [] if pin.in_store else pin.blobs:
                store.beside_pins(blob, kind)
        except Problem as problem:
            yield _failed("pins", problem.but(headline=f"{store.name(path)}: {problem.headline}"))


def _git(store: PinStore, contents: Contents) -> Iterator[Check]:
    if not git.is_checkout(store.root):
        yield Check("note", "git", "this is no git checkout, so pytest-gpt diff takes only files")
        return
    pins = contents.pins.values()
    found = [Check("fail", "git", text) for pin in pins for text in store.git_warnings(pin)]
    found += [Check("warn", "git", text) for pin in pins for text in store.size_warnings(pin)]
    local = [store.folder / kind / blob.file for pin in pins if not pin.in_store for kind, blob in pin.blobs]
    if git.having(store.root, local, "filter", "lfs") and not git.has_lfs(store.root):
        found.append(Check("fail", "git", "the engines are under Git LFS, which is not installed; install git-lfs"))
    with suppress(OSError):
        if git.forbid_merges_in_this_clone(store.root, store.folder):
            rule = git.merge_rule(store.root, store.folder)
            yield Check(
                "note",
                "git",
                f"pins are no longer merged by lines in this clone; for all, add to .gitattributes: {rule}",
            )
    yield from dict.fromkeys(found) or [Check("ok", "git", "no pinned file is ignored, taken for text or too large")]


def _store(store: PinStore, contents: Contents) -> Iterator[Check]:
    needed = any(pin.in_store for pin in contents.pins.values())
    if not (store.url or needed):
        yield Check("ok", "store", "none: engines lie beside the pins")
        return
    remote = store.require_remote()
    if remote.exists():
        yield Check("ok", "store", f"{remote.name} answers; the cache is {cache_folder()}")
    else:
        yield Check("fail" if needed else "note", "store", f"{remote.name} is empty, or does not exist")
    if local := sum(not pin.in_store for pin in contents.pins.values()):
        yield Check("warn", "store", f"it is not used by {counted(local, 'pin')} yet; run pytest-gpt push")
