"""`assets=`: files that are pinned, stored and exported with the engine."""

import json
import os
import shutil
from pathlib import Path

import pytest

import pytest_gpt
from pytest_gpt.core.engine import MOST_FILES
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.paths import Paths
from pytest_gpt.store import assets, pin_json

from store.helpers import command, commit, git
from support import ONE_THREAD, batch

FILES = {"labels.txt": b"cat\ndog\n", "tokenizer/more/empty": b"", "tokenizer/vocab.json": b'{"a": 1}\n'}
LISTED = ["tokenizer/", "labels.txt"]
BODY = 'assert (trt_engine.assets / "labels.txt").read_text().split()[0] == "cat"'


def lay_out(folder):
    for name, content in {**FILES, "tokenizer/.DS_Store": b"clutter"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def with_assets(project):
    lay_out(project.path)
    project.pinned(assets=repr(LISTED), body=BODY)
    return project


def test_a_changed_asset_makes_the_pin_stale_until_an_update(with_assets):
    project = with_assets
    commit()
    project.run().passes()
    (project.path / "labels.txt").write_text("cat\nbird\n")
    project.run().fails("stale", "assets (labels.txt) changed")
    assert "assets (labels.txt) changed" in command("export", "test_model", "out", status=1)
    command("export", "test_model", "pinned", "--allow-stale")
    assert contents(project.path / "pinned/assets") == FILES

    project.run("--trt-update", "--trt-replay").passes("1 pin written")
    assert "assets (labels.txt)" in command("diff", "HEAD")
    (orphan,) = command("prune", "--delete", "--json")["orphans"]
    assert (Path(orphan["file"]).parent.name, orphan["bytes"]) == ("assets", len(FILES["labels.txt"]))
    command("rename", "test_guard.py::test_model", "test_guard.py::test_other")
    command("verify")
    assert "exported as assets/tokenizer/vocab.json" in command("show", "test_other")


def test_a_pinned_asset_outlasts_a_checkout_that_changes_line_ends_and_is_missed_if_lost(with_assets):
    project = with_assets
    commit()
    shutil.rmtree(project.path / "trt_pins/assets")
    assert "the pinned asset is missing" in command("verify", status=1)
    project.run().fails("broken-pin", "the pinned asset is missing")
    git("-c", "core.autocrlf=true", "checkout", "--", "trt_pins/assets")
    command("verify")


def test_assets_move_to_a_store(with_assets, tmp_path, monkeypatch):
    project = with_assets
    monkeypatch.setenv("PYTEST_GPT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "store").mkdir()
    project.ini(f"trt_store = {tmp_path / 'store'}")
    command("push")
    command("prune", "--delete")
    assert not list(project.path.glob("trt_pins/assets/*.asset"))
    shutil.rmtree(tmp_path / "cache")
    project.run().passes()
    command("export", "test_model", "out")
    assert contents(project.path / "out/assets") == FILES


def test_a_service_keeps_its_assets_when_the_export_is_overwritten(with_assets):
    command("export", "test_model", "out")
    with pytest_gpt.load("out") as engine:
        Path("out/assets/labels.txt").write_text("dog\ncat\n")
        assert contents(engine.assets) == FILES
    assert not engine.assets.exists()
    with pytest.raises(ValueError, match=r"assets/labels.txt has changed"):
        pytest_gpt.load("out")


def test_assets_are_sealed_and_stay_inside_their_folder(with_assets):
    pin = with_assets.pin
    blob = pin["matched"]["assets"].pop("labels.txt")
    with pytest.raises(Problem, match="do not match its seal"):
        pin_json.decode(json.dumps(pin).encode(), "pin")
    pin["matched"]["assets"]["../labels.txt"] = blob
    with pytest.raises(Problem, match="an asset cannot be named"):
        pin_json.decode(json.dumps({**pin, "seal": pin_json._seal(pin)}).encode(), "pin")


def test_each_part_has_the_assets(project):
    def run(engines, sample):
        return engines["second"](x=engines["first"](x=sample["x"])["y"])

    lay_out(project.path)
    result = pytest_gpt.tune(
        parts={"first": "model.onnx", "second": "model.onnx"},
        run=run,
        data=[{"x": batch(0)}, {"x": batch(1)}],
        tolerance=pytest_gpt.Tolerance("cos", 0.01),
        routes=ONE_THREAD,
        backend="onnxruntime",
        assets=LISTED,
    )
    Path("labels.txt").unlink()
    result.export("out")
    with pytest_gpt.load("out") as engines, pytest_gpt.load("out/second") as alone:
        engines["first"].close()
        assert contents(engines.assets) == contents(engines["second"].assets) == contents(alone.assets) == FILES


def too_many(folder):
    for index in range(MOST_FILES):
        (folder / "tokenizer" / str(index)).touch()


@pytest.mark.parametrize(
    ("listed", "edit", "phrase"),
    [
        (["absent.txt"], None, "absent.txt does not exist"),
        ({"a": "labels.txt"}, None, "is not a list of paths"),
        (".", None, "holds the whole project"),
        (["labels.txt", "tokenizer/Labels.txt"], None, "would have one name"),
        ("empty", lambda folder: (folder / "empty").mkdir(), "has no files"),
        (LISTED, lambda folder: (folder / "tokenizer/out").symlink_to("../labels.txt"), "leaves its folder"),
        (LISTED, lambda folder: (folder / "tokenizer/more/up").symlink_to(".."), "a folder that holds it"),
        (LISTED, lambda folder: (folder / "tokenizer/lost").symlink_to("absent"), "tokenizer/lost does not exist"),
        (LISTED, lambda folder: os.mkfifo(folder / "tokenizer/pipe"), "not a plain file"),
        (LISTED, too_many, "over the limit of 1,000 files"),
    ],
)
def test_bad_assets_are_refused(tmp_path, listed, edit, phrase):
    lay_out(tmp_path)
    if edit:
        edit(tmp_path)
    with pytest.raises(Problem, match=phrase):
        assets.declared(listed, Paths(tmp_path, tmp_path, tmp_path))


@pytest.mark.parametrize("names", [["a/Vocab", "a/vocab"], ["a/b", "A"]])
def test_names_must_differ_in_more_than_case(names):
    with pytest.raises(ValueError, match="the name of another asset"):
        assets.check_names(names)
