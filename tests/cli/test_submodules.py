"""Pins that lie in a submodule, or behind a link."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from store.helpers import command, commit, git, pinned, save, store_of, with_matched


@pytest.fixture
def pin(project):
    return pinned(project)


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    yield
    os.chdir(before)


def commit_in(*folders):
    """Innermost first, so that each is a submodule of the next, and the last one of the project."""
    for folder in (*folders, "."):
        with inside(folder):
            commit()


def move_pins(place):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    shutil.move("trt_pins", place)
    os.symlink(place, "trt_pins")


def loosen(project, pin):
    save(project, with_matched(pin, tolerance=[dataclasses.replace(pin.matched.accuracy.tolerance[0], threshold=0.5)]))


def statuses(*flags, status):
    return [found["status"] for found in command("diff", *flags, "--json", status=status)["pins"]]


@pytest.mark.parametrize(
    ("place", "submodules"),
    [
        (None, ["trt_pins"]),
        ("elsewhere/pins", []),
        ("shared/deep/pins", ["shared"]),
        ("shared/inner/pins", ["shared/inner", "shared"]),
    ],
)
def test_diff_and_log_follow_the_pins(project, pin, place, submodules):
    if place:
        move_pins(place)
    commit_in(*submodules)
    assert statuses("HEAD", status=0) == ["same"]
    loosen(project, pin)
    assert statuses("HEAD", status=1) == ["weaker"]
    commit_in(*submodules)
    assert statuses("HEAD~", status=1) == ["weaker"]
    assert statuses("HEAD~", f"--trt-pins={place or 'trt_pins'}", status=1) == ["weaker"]
    assert [entry["status"] for entry in command("log", "test_model", "--json")["entries"]] == ["weaker", "added"]
    project.pin_path.unlink()
    assert statuses("HEAD", status=1) == ["deleted"]


def test_a_hook_sees_into_a_submodule_too(project, pin, monkeypatch):
    commit_in("trt_pins")
    loosen(project, pin)
    monkeypatch.setenv("GIT_DIR", str(project.path / ".git"))
    assert statuses("HEAD", status=1) == ["weaker"]


def test_a_link_counts_as_it_was_at_the_revision(project, pin):
    move_pins("strict")
    shutil.copytree("strict", "loose")
    os.unlink("trt_pins")
    os.symlink("loose", "trt_pins")
    loosen(project, pin)
    os.unlink("trt_pins")
    os.symlink("strict", "trt_pins")
    commit()
    os.unlink("trt_pins")
    os.symlink("loose", "trt_pins")
    assert statuses("HEAD", status=1) == ["weaker"]


def test_a_pin_that_is_a_link_is_followed(project, pin):
    path = project.pin_path
    path.rename(path.name)
    path.symlink_to(f"../{path.name}")
    commit()
    assert statuses("HEAD", status=0) == ["same"]
    loosen(project, pin)
    assert statuses("HEAD", status=1) == ["weaker"]


def test_a_submodule_that_has_moved_is_still_compared(project, pin):
    shutil.move("trt_pins", "old")
    commit_in("old")
    shutil.move("old", "trt_pins")
    loosen(project, pin)
    assert statuses("HEAD", status=1) == ["weaker"]


def test_a_submodule_without_its_commit_or_its_files_is_refused(project, pin):
    commit_in("trt_pins")
    loosen(project, pin)
    shutil.rmtree("trt_pins/.git")
    with inside("trt_pins"):
        commit()
    assert "lacks its commit" in command("diff", "HEAD", status=2)
    path = project.pin_path
    shutil.rmtree("trt_pins")
    os.mkdir("trt_pins")
    for arguments in (["diff", "HEAD"], ["log", path]):
        assert "git submodule update --init" in command(*arguments, status=2)


def test_a_new_submodule_is_added_and_an_unrelated_one_need_not_be_there(project, pin):
    os.mkdir("vendor")
    Path(".gitignore").write_text("trt_pins")
    commit_in("vendor")
    shutil.rmtree("vendor/.git")
    with inside("trt_pins"):
        commit()
    assert "neither in this repository nor in a submodule" in command("diff", "HEAD", status=2)
    git("add", "--force", "trt_pins")
    assert statuses("HEAD", status=0) == ["added"]


def test_pins_outside_the_repository_are_refused(project, pin, tmp_path):
    move_pins(tmp_path / "pins")
    commit()
    for flags in ([], [f"--trt-pins={tmp_path / 'pins'}"]):
        assert "HEAD does not hold them" in command("diff", "HEAD", *flags, status=2)


def test_an_engine_that_a_submodule_ignores_is_found(project, pin):
    Path("trt_pins/.gitignore").write_text("*.onnx")
    commit_in("trt_pins")
    (warning,) = store_of(project).git_warnings(pin)
    assert warning.startswith("git ignores trt_pins/engines/")
