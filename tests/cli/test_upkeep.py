"""list, show, verify, export, prune, rename and doctor."""

import dataclasses
import hashlib
import json
import shutil
import sys
from pathlib import Path

import onnxruntime
import pytest

from pytest_gpt.topk.harness.pins import Pins

from store.helpers import TEST, command, pinned, save, with_matched
from support import batch, mlp


def on_gpu(pin):
    return with_matched(pin, platform=dataclasses.replace(pin.matched.platform, target="tensorrt-other-gpu"))


def answers(project, test="test_guard.py::test_kernel"):
    pins = Pins.of(project.path / "trt_pins", project.path, test, None)
    pins.write({"ties": "aa bb"})
    return pins.path


def pinned_tests(*flags):
    return [entry["test"] for entry in command("list", "--json", *flags)["pins"]]


def test_the_command_finds_the_pins_as_pytest_does_and_runs_no_user_code(project, monkeypatch):
    assert "there are no pins" in command("verify", status=2)
    pinned(project)
    shutil.move("trt_pins", "my pins")
    project.pytester.makeconftest("raise SystemExit('imported')")
    assert (pinned_tests(), pinned_tests("--trt-pins=my pins")) == ([], [TEST])
    project.ini("addopts = --their-own-flag '--trt-pins=my pins'")
    assert pinned_tests() == [TEST]
    project.ini("trt_pins = my pins")
    monkeypatch.chdir("data")
    result = project.pytester.run(sys.executable, "-m", "pytest_gpt", "list")
    assert (result.ret, result.errlines, result.outlines[1].split()[0]) == (0, [], TEST)
    assert "cannot read its settings" in command("list", "-c", "absent.ini", status=2)
    (project.path / "tox.ini").write_text("[pytest")
    assert "tox.ini" in command("list", status=2)


def test_show_takes_a_file_an_id_or_a_name(project):
    pin, path = pinned(project), project.pin_path
    assert command("show", path) == command("show", TEST) == command("show", "test_model")
    save(project, on_gpu(pin))
    assert "several pins" in command("show", TEST, status=2)
    assert command("show", TEST, "--target", pin.target, "--json")["pin"]["route"] == pin.route
    assert f"Did you mean {TEST}?" in command("show", TEST + "s", status=2)
    assert "ties  aa      bb" in command("show", answers(project))
    assert "top-k: test_guard.py::test_kernel" in command("list")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_top_k_answers_that_an_editor_saved_are_not_taken_for_another_kind_of_file(project, encoding):
    path = answers(project)
    saved = project.path / "saved.json"
    saved.write_bytes(path.read_text().encode(encoding))
    assert command("show", saved) == command("show", path)
    assert "1 same" in command("diff", path, saved)
    assert "pins top-k answers" in command("log", saved, status=2)


def test_export_gives_the_pinned_bytes_and_overwrites_nothing(project):
    pinned(project)
    command("export", "test_model", "out/v 1")
    folder = project.path / "out" / "v 1"
    assert (folder / "engine.onnx").read_bytes() == project.engine_path.read_bytes()
    assert json.loads((folder / "pin.json").read_text()) == project.pin
    sums = dict(line.split("  ")[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert sums == {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.glob("[!S]*")}
    assert onnxruntime.InferenceSession(folder / "engine.onnx").run(None, {"x": batch(0)})[0].shape == (8, 32)
    assert "is in use" in command("export", "test_model", folder, status=2)
    project.engine_path.write_bytes(b"other")
    assert "truncated" in command("export", "test_model", "second", status=2)
    assert not (project.path / "second").exists()


def test_doctor_warns_of_a_model_that_changed_since_its_pin(project):
    pin = pinned(project)
    project.model(mlp(seed=1))
    assert "model.onnx has changed" in command("doctor")
    outside = shutil.copy(project.path / "model.onnx", project.path.parent / "outside.onnx")
    for name in [str(outside), "../outside.onnx", "a\0b", "x" * 5000, "data"]:
        source = dataclasses.replace(pin.matched.model["default"], name=name)
        save(project, with_matched(pin, model={"default": source}))
        assert "has changed" not in command("doctor")


def test_prune_takes_only_orphans_and_only_when_told(project):
    pin = pinned(project)
    engines = project.engine_path.parent
    theirs, orphan = (engines / f"{digit * 64}.engine" for digit in "ab")
    for path in (theirs, orphan, engines / "notes.txt", answers(project).with_name(f".{'0' * 32}.partial")):
        path.write_text("x")
    save(project, on_gpu(pin), engine=[dataclasses.replace(pin.engine[0], file=theirs.name)])
    before = project.stored()
    assert "Would delete 1 file" in command("prune")
    assert project.stored() == before
    command("prune", "--delete")
    assert before.keys() - project.stored().keys() == {orphan.relative_to(project.path)}


def test_prune_does_not_follow_a_link_out_of_the_folder(project):
    pinned(project)
    shutil.move("trt_pins/engines", "common")
    Path("trt_pins/engines").symlink_to("../common")
    Path("common", "a" * 64 + ".onnx").touch()
    assert "it is a link" in command("prune", "--delete")
    assert len(list(Path("common").iterdir())) == 2


def test_prune_takes_a_pin_only_if_its_test_is_surely_gone(project):
    pin = pinned(project)
    project.ini("addopts = -k nothing")
    project.source("""
        def test_model(): pass
        @pytest.mark.skip
        def test_skipped(): pass
        @pytest.mark.parametrize("device", ["cpu"])
        def test_cases(device): pass
        if False:
            def test_elsewhere(): pass
        class TestChild(object): pass
    """)
    project.pytester.makepyfile(test_gpu="import pytest; pytest.importorskip('absent')", test_broken="1 / 0")
    kept = [f"test_guard.py::{name}" for name in ("test_skipped", "test_cases[gpu]", "test_elsewhere")]
    kept += ["test_guard.py::TestChild::test_inherited", "test_gpu.py::test_a", "test_broken.py::test_a"]
    for test in (*kept, "test_guard.py::test_gone", "test_guard.py::TestGone::test_model", "test_gone.py::test_a"):
        save(project, pin, test=test)
    assert "nothing to prune" in command("prune", "--delete")
    assert "Deleted 3 files" in command("prune", "--tests", "--delete")
    assert pinned_tests() == sorted([TEST, *kept])
    command("verify")


def test_a_renamed_test_takes_its_pins_on_every_target(project):
    save(project, on_gpu(pinned(project)))
    project.source(f"@{project.marker()}\n@pytest.mark.parametrize('_', ['é/b'])\ndef test_new(_): pass")
    project.run().fails("no-pin", f"pytest-gpt rename {TEST} 'test_guard.py::test_new[")
    assert "Renamed 2 pins" in command("rename", TEST, r"test_guard.py::test_new[\xe9/b]")
    project.run().passes()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("a/t.py::test_x", "a/t.py::test_y", ["a/t.py::test_xx", "a/t.py::test_y[1]", "ab/t.py::test_x"]),
        (".\\a\\t.py", "b/t.py", ["ab/t.py::test_x", "b/t.py::test_x[1]", "b/t.py::test_xx"]),
        ("a/", "b", ["ab/t.py::test_x", "b/t.py::test_x[1]", "b/t.py::test_xx"]),
    ],
)
def test_rename_takes_the_start_of_an_id(project, old, new, expected):
    pin = pinned(project)
    project.pin_path.unlink()
    project.pytester.makepyfile(**{"a/t": "", "b/t": ""})
    for test in ("a/t.py::test_x[1]", "a/t.py::test_xx", "ab/t.py::test_x"):
        save(project, pin, test=test)
    command("rename", old, new)
    assert pinned_tests() == expected


def test_rename_moves_top_k_answers_and_loses_nothing(project):
    save(project, pinned(project), test="test_guard.py::test_taken", loss=0.005)
    answers(project)
    before = project.stored()
    assert "already has a pin" in command("rename", TEST, "test_guard.py::test_taken", status=2)
    assert "is not the id of a test" in command("rename", TEST, "test_new", status=2)
    assert "has no pin" in command("rename", "test_guard.py::test_mode", "test_guard.py::test_x", status=2)
    assert project.stored() == before
    command("rename", "test_guard.py::test_kernel", "test_guard.py::test_select")
    moved = Pins.of(project.path / "trt_pins", project.path, "test_guard.py::test_select", None)
    assert not moved.needs_writing("ties", "aa bb", update=False, accept=False)


def test_doctor(project):
    pinned(project)
    project.edit_pin(platform={"runtime": "onnxruntime 1.0"})
    checks = {(c["subject"], c["status"]): c["message"] for c in command("doctor", "--json")["checks"]}
    assert onnxruntime.__version__ in checks["onnxruntime", "ok"]
    assert "a tiny engine: error" in checks["onnxruntime", "ok"]
    assert "some are for onnxruntime 1.0" in checks["pins", "warn"]
    project.engine_path.unlink()
    assert "the pinned engine is missing" in command("doctor", status=1)
