"""Flags and ini keys, checked and turned into settings."""

from __future__ import annotations

import math
import os
import shutil
from pathlib import Path

import pytest

from pytest_gpt.backends import registry
from pytest_gpt.core.platform import in_ci
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.verdicts import ACCEPTABLE, KEYWORDS, PLATFORM_PARTS, Outcome, Verdict
from pytest_gpt.guard import modes
from pytest_gpt.guard.settings import Import, Settings
from pytest_gpt.store.remote import check_url

IMPORT = pytest.StashKey[Import]()

_STALE_ON = (*KEYWORDS, "runtime")
_CLASHES = (("replay", "tune"), ("dry_run", "update"), ("dry_run", "replay"))
_PATHS = {
    **dict.fromkeys(("trt_json", "trt_junit", "trt_html"), False),
    **dict.fromkeys(("trt_pins", "trt_keep_engines", "trt_tuning_cache"), True),
}
"""Whether each flag takes a folder."""


def _check(config: pytest.Config) -> None:
    """Refuse flags that clash, before any test runs."""
    given = config.option
    for one, other in _CLASHES:
        if getattr(given, f"trt_{one}") and getattr(given, f"trt_{other}"):
            raise pytest.UsageError(f"--trt-{one.replace('_', '-')} and --trt-{other} cannot be combined. Choose one.")
    if (given.trt_accept or given.trt_accept_only is not None) and not given.trt_update:
        flag = "--trt-accept" if given.trt_accept else "--trt-accept-only"
        raise pytest.UsageError(f"{flag} only applies to an update. Add --trt-update.")
    if given.trt_update and in_ci() and not given.trt_update_in_ci:
        raise pytest.UsageError(
            "--trt-update is refused, since the environment variable CI is set: a job that rewrites its pins "
            "checks nothing. Update on your own machine, or add --trt-update-in-ci."
        )
    named = [("--trt-require", name) for name in given.trt_require]
    if given.trt_backend != "auto":
        named.append(("--trt-backend", given.trt_backend))
    for flag, name in named:
        if name not in registry.names():
            raise pytest.UsageError(f"{flag}: invalid choice: {name!r}. {nearest(name, registry.names())}")
    for part in _stale_on(config):
        if part not in KEYWORDS + PLATFORM_PARTS:
            raise pytest.UsageError(f"trt_stale_on: {part!r} is none of: {' '.join(KEYWORDS + PLATFORM_PARTS)}.")
    for name, is_folder in _PATHS.items():
        path = path_of(config, name)
        if path and path.exists() and path.is_dir() != is_folder:
            flag = f"--{name.replace('_', '-')}"
            if is_folder:
                raise pytest.UsageError(f"{flag} takes a folder, and {path} is a file.")
            raise pytest.UsageError(f"{flag} takes a file, and {path} is a folder.")
    try:
        check_url(given.trt_store or config.getini("trt_store"))
    except Problem as problem:
        raise pytest.UsageError(f"trt_store: {problem.headline}. {problem.steps[0].text}") from None
    if given.trt_pinned_python not in (None, "", "auto") and not shutil.which(given.trt_pinned_python):
        raise pytest.UsageError(
            f"--trt-pinned-python: {given.trt_pinned_python} is not a program. Give auto, or a Python's path."
        )


def path_of(config: pytest.Config, name: str) -> Path | None:
    """A flag's path, from the folder that pytest was started in."""
    text = config.getoption(name)
    if not text:
        return None
    return Path(os.path.abspath(config.invocation_params.dir / os.path.expanduser(text)))


def settings(config: pytest.Config) -> Settings:
    _check(config)
    given = config.option
    python = given.trt_pinned_python
    if python and os.path.dirname(python):  # A bare name is no path, and stays as it is.
        python = str(path_of(config, "trt_pinned_python"))
    return Settings(
        mode=_mode(config),
        root=config.rootpath,
        pins=path_of(config, "trt_pins") or Path(os.path.abspath(config.rootpath / config.getini("trt_pins"))),
        store=given.trt_store or config.getini("trt_store") or None,
        accept=ACCEPTABLE if given.trt_accept else accepted_kinds(config),
        skip_undecided=skips_undecided(config),
        explain=_outcomes_to_explain(config),
        backend=given.trt_backend,
        require=tuple(given.trt_require),
        stale_on=_stale_on(config),
        timeout=_flag_or_ini(config, "trt_timeout"),
        budget=given.trt_budget and _number(config, "trt_budget", given.trt_budget),
        max_routes=int(_flag_or_ini(config, "trt_max_routes")),
        keep_engines=path_of(config, "trt_keep_engines"),
        tuning_cache=path_of(config, "trt_tuning_cache"),
        scheduler=given.trt_scheduler,
        imported=config.stash.get(IMPORT, None),
        pinned_python=python,
    )


def skips_undecided(config: pytest.Config) -> bool:
    choice = config.getini("trt_undecided").strip().lower()
    if choice not in ("fail", "skip"):
        raise pytest.UsageError(f"trt_undecided: {choice!r} is neither fail nor skip.")
    return choice == "skip" and not config.option.trt_strict


def _outcomes_to_explain(config: pytest.Config) -> tuple[Outcome, ...]:
    if config.option.trt_explain:
        return tuple(Outcome)
    if config.option.trt_explain_failures:
        return (Outcome.FAILED,)
    return ()


def _mode(config: pytest.Config) -> modes.Mode:
    given = config.option
    if given.trt_dry_run:
        return modes.DRY_RUN
    if given.trt_update:
        if given.trt_replay:
            return modes.UPDATE_BY_REPLAY
        if given.trt_tune:
            return modes.UPDATE_BY_SEARCH
        return modes.UPDATE
    if given.trt_replay:
        return modes.REPLAY
    if given.trt_tune:
        return modes.TUNE
    return modes.CHECK


def _stale_on(config: pytest.Config) -> tuple[str, ...]:
    """The changes that make a pin stale. A list that names none of the defaults is added to them."""
    parts = tuple(" ".join(config.getini("trt_stale_on")).replace(",", " ").split())
    if parts and set(parts).isdisjoint(_STALE_ON):
        return (*_STALE_ON, *parts)
    return parts


def accepted_kinds(config: pytest.Config) -> tuple[Verdict, ...]:
    text = config.option.trt_accept_only
    if text is None:
        return ()
    if config.option.trt_accept:
        raise pytest.UsageError("--trt-accept accepts every kind, so it cannot be combined with --trt-accept-only.")
    kinds = text.lower().replace(",", " ").split() or [""]
    for kind in kinds:
        if kind not in ACCEPTABLE:
            raise pytest.UsageError(f"--trt-accept-only: {kind!r} cannot be accepted. {nearest(kind, ACCEPTABLE)}")
    return tuple(map(Verdict, kinds))


def _number(config: pytest.Config, name: str, given: str | float) -> float:
    try:
        if 0 < float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    where = f"--{name.replace('_', '-')}" if config.getoption(name) else name
    raise pytest.UsageError(f"{where}: {given!r} is not a number above 0.")


def _flag_or_ini(config: pytest.Config, name: str) -> float:
    try:
        given = config.getoption(name) or config.getini(name)
    except (TypeError, ValueError) as error:  # Before 9.2, pytest lets these through.
        raise pytest.UsageError(f"{name} takes a number above 0: {error}") from None
    return _number(config, name, given)


def journals(config: pytest.Config) -> Path | None:
    """A folder in pytest's cache, for a run that searches."""
    cache = getattr(config, "cache", None)
    may_search = config.option.trt_tune or config.option.trt_update
    if not (cache and may_search):
        return None
    try:
        return Path(cache.mkdir("pytest-gpt"))
    except OSError:  # A read-only checkout can still be tuned; it only cannot resume.
        return None
