"""Pins as git, Windows and editors hand them back."""

import json
import shutil
import subprocess

import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.store import pins

from fake import engine_file
from store.helpers import TEST, command, commit, git, pinned, save, store_of, with_matched


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(item) for key, item in reversed(value.items())}
    return int(value) if isinstance(value, float) and value.is_integer() else value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_pin_that_an_editor_saved_is_the_same_pin(project, encoding):
    pin = pinned(project)
    commit()
    text = json.dumps(reordered(project.pin), indent="\t").replace("\n", " \r\n\r\n")
    project.pin_path.write_bytes(f"\r\n{text}".encode(encoding))
    assert store_of(project).read(TEST, pin.target) == pin
    assert "1 same" in command("diff", "HEAD")
    assert TEST in command("show", project.pin_path)


def test_a_windows_checkout_in_another_place_passes_from_any_folder(project, monkeypatch):
    pinned(project)
    commit()
    git("clone", "--config=core.autocrlf=true", ".", "é [copy]")
    shutil.rmtree(project.path / "trt_pins")
    assert b"\r\n" in next((project.path / "é [copy]").glob("trt_pins/*.json")).read_bytes()
    monkeypatch.chdir(project.path / "é [copy]" / "data")
    project.run("../test_guard.py").passes()
    assert "1 same" in command("diff", "HEAD")
    command("verify")


def test_an_engine_that_is_text_keeps_its_line_ends_in_a_windows_checkout(lab):
    own = engine_file(lab.path / "own.fake")
    own.write_text(own.read_text() + "\n")
    lab.pinned(engine=own)
    (stored,) = lab.path.glob("**/engines/*.fake")
    git("-C", lab.path, "init")
    git("-C", lab.path, "add", ".")
    stored.unlink()
    git("-C", lab.path, "-c", "core.autocrlf=true", "checkout", "--", stored)
    assert stored.read_bytes() == own.read_bytes()


def test_a_real_merge_conflict_is_named_and_the_advice_ends_it(project):
    pin = pinned(project)
    commit()
    git("switch", "--create", "other")
    save(project, pin, loss=0.001)
    commit()
    git("switch", "main")
    save(project, pin, loss=0.002)
    commit()
    with pytest.raises(subprocess.CalledProcessError):
        git("merge", "other")
    before = project.stored()
    for words, status in [(["list"], 1), (["verify"], 1), (["diff", "HEAD"], 1), (["prune", "--delete"], 2)]:
        assert "unresolved merge conflict" in command(*words, status=status)
    assert project.stored() == before
    git("checkout", "--theirs", project.pin_path)
    command("verify")


def test_a_merge_that_kept_both_sides_is_refused(project):
    pinned(project)
    project.pin_path.write_text(project.pin_path.read_text().replace("{", '{"loss": 0.5,', 1))
    assert "the key 'loss' twice" in command("verify", status=1)


def test_a_pin_under_another_tests_name_is_not_taken_for_its_own(project):
    pin, store = pinned(project), store_of(project)
    shutil.copy(project.pin_path, store.path("test_guard.py::test_other", pin.target))
    with pytest.raises(Problem, match=f"holds the pin of {TEST}"):
        store.read("test_guard.py::test_other", pin.target)


def test_a_link_to_nowhere_is_a_broken_pin_and_not_a_missing_one(project):
    pin, path = pinned(project), project.pin_path
    path.unlink()
    path.symlink_to("gone")
    with pytest.raises(Problem, match="leads nowhere"):
        store_of(project).read(TEST, pin.target)


def test_lookalikes_have_the_same_model_or_data_and_those_with_both_come_first(project):
    pin, store = pinned(project), store_of(project)
    save(project, with_matched(pin, data=pin.matched.model["default"]), test="test_guard.py::test_other_data")
    store.path("test_guard.py::test_broken", pin.target).write_text("{")
    found = store.lookalikes("test_guard.py::test_renamed", pin.matched)
    assert [other.test for other in found] == [TEST, "test_guard.py::test_other_data"]


def test_an_engine_that_git_would_drop_or_rewrite_is_pointed_out(project):
    pin, store = pinned(project), store_of(project)
    git("init")
    assert store.git_warnings(pin) == []
    (project.path / ".gitignore").write_text("*.onnx\n")
    (project.path / ".gitattributes").write_text("* text eol=crlf\n")
    ignored, rewritten = store.git_warnings(pin)
    assert ignored.endswith("!/trt_pins/ and !/trt_pins/**")
    assert rewritten.endswith("trt_pins/*/** -text")
    project.run("--trt-update", "--trt-replay").passes(ignored, rewritten)
    assert ignored in command("doctor", status=1)
    (project.path / ".gitignore").write_text("*.onnx\n!/trt_pins/\n!/trt_pins/**\n")
    (project.path / ".gitattributes").write_text("* text eol=crlf\ntrt_pins/*/** -text\n")
    assert store.git_warnings(pin) == []


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="Git LFS is not installed")
def test_git_lfs_from_the_warning_to_a_clone_without_its_files(project, monkeypatch):
    pin, store = pinned(project), store_of(project)
    monkeypatch.setattr(pins, "LARGE_BYTES", pin.engine[0].bytes - 1)
    git("init", "--initial-branch=main")
    git("lfs", "install")  # Into the test's own home folder.
    assert store.size_warnings(pin)[0].endswith("git lfs track 'trt_pins/engines/**'")
    git("lfs", "track", "trt_pins/engines/**", "trt_pins/references/**")
    assert store.size_warnings(pin) == []
    commit()
    git("clone", project.path.as_uri(), "clone", GIT_LFS_SKIP_SMUDGE="1")
    monkeypatch.chdir("clone")
    project.run("--trt-update", "--trt-accept").fails("invalid", "is a Git LFS pointer", "git lfs pull")
    assert "git lfs pull" in command("export", "test_model", "out", status=2)
    git("lfs", "pull")
    command("verify")
