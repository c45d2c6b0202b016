import json
import shutil

import pytest

from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import UPDATE_BY_REPLAY

from store.helpers import command, commit, git


@pytest.fixture
def updated(lab, monkeypatch):
    """Three commits: an engine of 10 ms, one of 5 ms, and one of 8 ms that was accepted."""
    monkeypatch.chdir(lab.path)
    (lab.path / "pytest.ini").write_text("[pytest]")
    lab.pinned()
    commit()
    for ms, loss in ((5, 0.25), (8, 0.5)):
        lab.script.by_label(ms={"on1": ms}, loss={"on1": loss})
        lab.run(UPDATE_BY_REPLAY, accept=(Verdict.SLOWER,)).passes()
        commit()
    return lab


def log(pin="test", *flags):
    return command("log", pin, "--json", *flags)


def column(key, pin="test"):
    return [entry[key] for entry in log(pin)["entries"]]


def test_each_change_has_its_figures_its_race_and_what_was_accepted(updated):
    assert column("status") == ["accepted", "changed", "added"]
    assert column("loss") == [0.5, 0.25, 0]
    assert [race and race["value"] for race in column("race")] == [1.6, 0.5, None]
    assert column("relative_speed") == [1.25, 2, 1]
    assert (log()["uncommitted"], log()["gaps"]) == (None, [])
    text = command("log", "test")
    assert column("commit")[0][:7] in text
    assert "accepted  slower: " in text
    assert "1.60 (1.60-1.60)" in text


def test_it_follows_renames_and_moves_but_not_a_likeness(updated):
    (updated.path / "test.py").write_text("def renamed(): pass")
    command("rename", "test.py::test", "test.py::renamed")
    assert log("renamed")["uncommitted"]["renamed_from"] == "test.py::test"
    assert len(column("commit", "renamed")) == 3
    commit()
    shutil.move("trt_pins", "a folder")
    commit()
    (path,) = updated.path.glob("a folder/*.json")
    assert column("status", path) == ["moved", "renamed", "accepted", "changed", "added"]
    assert column("race", path)[:2] == [None, None]
    twin = path.with_name(f"twin-{path.name}")
    shutil.copy(path, twin)
    commit()
    assert column("status", twin) == ["added"]


def test_two_updates_in_one_commit_break_the_chain_of_races(updated):
    for ms in (4, 2):
        updated.script.by_label(ms={"on1": ms})
        updated.run(UPDATE_BY_REPLAY).passes()
    commit()
    newest = log()["entries"][0]
    assert (newest["relative_speed"], newest["since"]) == (1, newest["commit"][:7])


def test_a_broken_or_deleted_pin_keeps_its_history(updated):
    (path,) = updated.path.glob("trt_pins/*.json")
    whole = path.read_bytes()
    path.write_text("<<<<<<< ours")
    assert "merge conflict" in log(path)["uncommitted"]["changes"][0]
    commit()
    path.write_bytes(whole)
    commit()
    path.unlink()
    commit()
    assert column("status", path)[:4] == ["deleted", "repaired", "broken", "accepted"]
    assert "name its file" in command("log", "test", status=2)
    assert "git knows none" in command("log", "other.json", status=2)
    (updated.path / "other.json").write_text(json.dumps([]))
    assert "not a valid pin" in command("log", "other.json", status=2)


def test_a_shallow_clone_or_no_git_gives_a_part_and_says_why(updated, monkeypatch, tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    git("clone", "--depth=1", updated.path.as_uri(), clone)
    monkeypatch.chdir(clone)
    assert len(column("commit")) == 1
    assert "git fetch --unshallow" in command("log", "test")
    monkeypatch.setenv("PATH", "")
    found = log()
    assert (found["entries"], found["uncommitted"]["loss"]) == ([], 0.5)
    assert "git did not start" in found["gaps"][0]


def test_a_page_that_cannot_be_written_is_named_as_it_was_given(updated):
    assert "trt_pins could not be read or written" in command("log", "test", "--html=trt_pins", status=1)
