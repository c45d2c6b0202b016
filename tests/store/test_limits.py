"""Files that are too large to be a pin, and names that a part cannot have."""

import json
import os
import shutil
from pathlib import Path

import pytest

from pytest_gpt import load
from pytest_gpt.core import files
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.guard.declaration import Declaration
from pytest_gpt.store import documents, export, git, pin_json

from store.helpers import command, commit, pinned

LOOP = Path(__file__).parents[1] / "released/format_2/exports/loop"


@pytest.mark.parametrize("name", ["pin.json", "SHA256SUMS"])
def test_an_oversized_file_of_an_export_is_refused_unhashed(tmp_path, monkeypatch, name):
    folder = shutil.copytree(LOOP, tmp_path / "loop")
    os.truncate(folder / name, documents.MOST_BYTES + 1)
    monkeypatch.delattr(files, "sha256")
    with pytest.raises(ValueError, match=f"{name} is over the limit of 16 MB"):
        load(folder)


def test_an_oversized_pin_in_git_is_broken_and_unread(project, monkeypatch):
    pinned(project)
    whole = project.pin_path.read_bytes()
    os.truncate(project.pin_path, documents.MOST_BYTES + 1)
    assert "over the limit of 16 MB" in command("verify", status=1)
    assert "over the limit of 16 MB" in command("show", project.pin_path, status=2)
    commit()
    project.pin_path.write_bytes(whole)
    read, run = [], git._git

    def watched(*arguments, **named):
        done = run(*arguments, **named)
        read.append(len(done.stdout))
        return done

    monkeypatch.setattr(git, "_git", watched)
    assert "at HEAD is over the limit of 16 MB" in command("diff", "HEAD", status=1)
    (entry,) = command("log", "test_model", "--json")["entries"]
    assert (entry["status"], entry["changes"][0].endswith("over the limit of 16 MB")) == ("broken", True)
    assert max(read) < documents.MOST_BYTES


@pytest.mark.parametrize("names", [["SHA256SUMS"], ["sha256sums"], ["pin.json"], ["Decoder", "decoder"]])
def test_a_part_cannot_be_declared_under_a_name_that_an_export_uses(names):
    with pytest.raises(Problem, match=r"cannot name a part|differ only in letter case"):
        Declaration({"parts": dict.fromkeys(names, "model.onnx"), "run": print}).by_part()


def with_encoder_named(name):
    """The bytes of such a pin, as a release that took the name would have sealed them."""
    text = (LOOP / "pin.json").read_text().replace("encoder", name)
    document = json.loads(text)
    return json.dumps({**document, "seal": pin_json._seal(document)}).encode()


def test_a_pin_whose_parts_differ_only_in_case_is_broken():
    with pytest.raises(Problem, match="differ only in letter case"):
        pin_json.decode(with_encoder_named("Decoder"), "pin")


def test_a_stored_pin_with_a_reserved_name_opens_and_is_not_exported(tmp_path):
    pin = pin_json.decode(with_encoder_named("SHA256SUMS"), "pin")
    assert pin.engine_parts == ["decoder", "SHA256SUMS"]
    with pytest.raises(Problem, match="'SHA256SUMS' cannot name a part"):
        export.write(tmp_path / "deploy", pin, Engine.of(export.read(LOOP)[1]), {}, "")
    assert not list(tmp_path.glob("deploy/*"))
