"""`pytest-gpt doctor`: what would keep a guard from running here, or in a fresh clone. It changes no tracked file."""

from __future__ import annotations

import platform
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

from pytest_gpt import __version__
from pytest_gpt.backends import machine, registry
from pytest_gpt.cli import output, tiny_models
from pytest_gpt.cli.project import Contents, Project
from pytest_gpt.cli.tryout import Check, Tryout
from pytest_gpt.core import files
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem, counted, listing
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.models.onnx.model import OnnxModel
from pytest_gpt.report.spelling import UPKEEP
from pytest_gpt.report.text_table import table
from pytest_gpt.store import git
from pytest_gpt.store.pin import Outline, Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.store.remote import cache_folder
from pytest_gpt.worker.client import Worker, WorkerError


def run(arguments: Namespace) -> int:
    checks = list(_installation())
    platforms = []
    for name in registry.names():
        check, found = _backend(name)
        checks.append(check)
        if found:
            platforms.append(found)
    checks += _project(arguments, platforms)
    failed = any(check.status == "fail" for check in checks)
    lines = table([[check.status, check.subject, check.message] for check in checks])
    return output.result(arguments, {"ok": not failed, "checks": checks}, lines, failed)


def _failed(subject: str, problem: Problem) -> Check:
    details = "".join(f" ({label}: {text})" for label, text in problem.details)
    return Check("fail", subject, " ".join([f"{problem.headline}{details}.", *UPKEEP.steps(problem)]))


def _installed(*names: str) -> list[str]:
    """The name and version of each of these packages that is installed."""
    found = []
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def _installation() -> Iterator[Check]:
    own = [f"pytest-gpt {__version__}", f"Python {platform.python_version()}"]
    yield Check("ok", "versions", ", ".join([*own, *_installed("pytest", "numpy", "onnx", "torch", "fsspec")]))
    for kind in registry.automatic().values():
        builds = _installed(*kind.distributions)
        if len(builds) > 1:
            rivals = " and ".join(builds)
            yield Check("warn", "versions", f"{rivals} overwrite each other; uninstall them and install one")


def _backend(name: str) -> tuple[Check, Platform | None]:
    """Start a backend in a worker. If it runs, also return what it runs on."""
    tiny = None
    try:
        with closing(Worker(registry.find(name), timeout=120)) as worker:
            worker.lists_knobs = name not in registry.OURS  # Only another package's can be wrong.
            found = worker.describe().device.platform
            if name in registry.AUTO:  # A runtime can start, and still not fit the driver.
                with closing(Tryout(worker)) as tryout:
                    tiny = tryout.check(name, tiny_models.NETWORK, {})
    except Problem as problem:
        return _failed(name, problem), None
    except WorkerError as fault:
        if name == registry.REFERENCE:  # References come from it, whichever backend is guarded.
            status = "fail"
        elif name in registry.AUTO and not registry.automatic()[name].absence() and machine.has_gpu():
            status = "fail"  # It was installed for this GPU, and `auto` would take the CPU.
        elif fault.status is Verdict.SKIPPED or name in registry.AUTO:
            status = "note"
        else:
            status = "warn"
        return Check(status, name, str(fault)), None
    facts = [found.runtime, found.device, found.driver, f"target {found.target}"]
    status = "ok"
    if tiny:
        status = tiny.status
        facts.append(f"a tiny engine: {tiny.message}")
    return Check(status, name, "; ".join(fact for fact in facts if fact)), found


def _project(arguments: Namespace, platforms: list[Platform]) -> Iterator[Check]:
    try:
        project = Project.of(arguments)
    except Problem as problem:
        yield _failed("rootdir", problem)
        return
    store = project.store
    contents = project.contents()
    if project.ini:
        yield Check("ok", "rootdir", f"{store.root}, from {project.ini.name}")
    else:
        yield Check("warn", "rootdir", f"{store.root} depends on where pytest starts; add a pytest.ini")
    yield from _pins(store, contents, platforms)
    for subject, examine in (("git", _git), ("store", _store)):
        try:
            yield from list(examine(store, contents))  # A check that breaks off gives only its failure.
        except Problem as problem:
            yield _failed(subject, problem)


def _pins(store: PinStore, contents: Contents, platforms: list[Platform]) -> Iterator[Check]:
    yield Check("ok" if contents else "note", "pins", f"{counted(len(contents), 'pin')} in {store.name(store.folder)}/")
    yield from (_failed("pins", problem) for problem in contents.broken.values())
    runtimes = {found.target: found.runtime for found in platforms}
    pinned = {(pin.target, pin.matched.platform.runtime) for pin in contents.pins.values()}
    for target, runtime in sorted(pinned):
        if runtimes.get(target, runtime) != runtime:
            yield Check("warn", "pins", f"some are for {runtime}, and {runtimes[target]} is installed: they are stale")
    elsewhere = sorted({target for target, _ in pinned} - runtimes.keys())
    if elsewhere:
        yield Check("note", "pins", f"this machine cannot check those for {listing(elsewhere)}")
    models = _ModelFiles(store.root)
    for path, pin in contents.pins.items():
        yield from (Check("warn", "pins", text) for text in models.changed(pin))
        if pin.in_store:
            continue
        try:
            for kind, blob in pin.blobs:
                store.beside_pins(blob, kind)
        except Problem as problem:
            yield _failed("pins", problem.but(headline=f"{store.name(path)}: {problem.headline}"))


def _git(store: PinStore, contents: Contents) -> Iterator[Check]:
    if not git.is_checkout(store.root):
        yield Check("note", "git", "this is no git checkout, so pytest-gpt diff takes only files")
        return
    failures: list[Check] = []
    warnings: list[Check] = []
    local: list[Path] = []
    for pin in contents.pins.values():
        failures += [Check("fail", "git", text) for text in store.git_warnings(pin)]
        warnings += [Check("warn", "git", text) for text in store.size_warnings(pin)]
        if not pin.in_store:
            local += [store.folder / kind / blob.file for kind, blob in pin.blobs]
    found = failures + warnings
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
    if found:
        yield from dict.fromkeys(found)  # Pins may share a file.
    else:
        yield Check("ok", "git", "no pinned file is ignored, taken for text or too large")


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
    local = sum(not pin.in_store for pin in contents.pins.values())
    if local:
        yield Check("warn", "store", f"it is not used by {counted(local, 'pin')} yet; run pytest-gpt push")


class _ModelFiles:
    """The project's ONNX files. Each is read once, however many pins name it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._digests: dict[str, str | None] = {}

    def changed(self, pin: Pin) -> Iterator[str]:
        """A sentence for each file that is no longer the one in the pin."""
        for variant, source in pin.matched.model.items():
            if source.name not in self._digests:
                self._digests[source.name] = self._digest(source.name, pin.outlines.get(variant))
            if self._digests[source.name] not in (None, source.sha256):
                yield f"{source.name} has changed since {pin.test} was pinned, and the engine is of the earlier model"

    def _digest(self, name: str, outline: Outline | None) -> str | None:
        # A pin's text names the file, so it may be no path at all, or lead out of the project.
        with suppress(Problem, OSError, ValueError):
            path = self._root / name
            if files.lies_under(path, self._root) and path.is_file():
                return OnnxModel(path, name, outline).fingerprint.sha256
        return None
