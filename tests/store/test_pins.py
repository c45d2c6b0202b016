import json

import pytest

from store.helpers import command, pinned
from support import mlp


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "is truncated: 99 of"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "has changed"),
    ],
    ids=["missing", "truncated", "changed"],
)
@pytest.mark.parametrize("kind", ["engines", "references"])
def test_a_damaged_file(project, harm, words, kind):
    pinned(project)
    harm(*project.path.glob(f"trt_pins/{kind}/*"))
    before = project.stored()
    assert words in command("verify", status=1)
    for flags in ([], ["--trt-update"]):
        project.run(*flags).fails("broken-pin", words, "version control", "--trt-update --trt-accept")
    assert project.stored() == before
    project.run("--trt-update", "--trt-accept").passes()
    project.run().passes()
    command("verify")


def test_a_pin_that_cannot_be_read_is_never_overwritten(project):
    pinned(project)
    good = project.pin
    texts = {
        json.dumps({"format": 3}): "format 3, from a newer pytest-gpt",
        json.dumps(good)[:99]: "is not a valid pin",
        json.dumps({**good, "route": 3}): '"route" cannot be 3',
        json.dumps({**good, "engine": [{"file": "../../model.onnx", "bytes": 1}]}): "is not a SHA-256",
        "{\n<<<<<<< HEAD\n": "merge conflict",
    }
    for text, words in texts.items():
        project.pin_path.write_text(text)
        project.run("--trt-update", "--trt-accept").fails("broken-pin", words)
        assert project.pin_path.read_text() == text
    project.pin_path.write_bytes(b"\xef\xbb\xbf" + json.dumps(good, indent=1).replace("\n", "\r\n").encode())
    project.run().passes()


@pytest.mark.parametrize(
    "body", ["assert False", "pytest.skip('later')", "pytest.xfail('later')", "raise KeyboardInterrupt"]
)
def test_a_body_that_does_not_pass_writes_no_pin(project, body):
    pinned(project)
    before = project.stored()
    project.model(mlp(seed=1))
    project.declare(body)
    run = project.run("--trt-update", "--trt-accept", "-x", subprocess="Interrupt" in body)
    assert "1 passed" not in run.text
    assert project.stored() == before


def test_a_failed_subtest_or_testcase_writes_no_pin(project):
    project.source(f"""
        import unittest

        @{project.marker()}
        class TestOld(unittest.TestCase):
            def test_fails(self): self.assertTrue(False)
            def test_passes(self): pass
            def test_subtest(self):
                with self.subTest(): self.assertTrue(False)
    """)
    run = project.run("--trt-update")
    assert [guard["pin_written"] for guard in run.guards] == [False, True, False]
    assert "test_passes" in project.pin["test"]


def test_a_partial_update_leaves_other_pins_byte_for_byte(project):
    project.model(mlp(), "other.onnx")
    source = "".join(
        f"@{project.marker(model=repr(model))}\ndef test_{name}(): pass\n"
        for name, model in {"a": "model.onnx", "b": "other.onnx", "c": "other.onnx"}.items()
    )
    project.source(source)
    project.run("--trt-update").passes(count=3)
    before = {path: content for path, content in project.stored().items() if "test_a" not in path.name}
    assert len(before) == 4
    project.source(source.replace("def test_c", "@pytest.mark.skip\ndef test_c"))
    for seed, selection in enumerate([["-k", "test_a"], ["test_guard.py::test_a"], []], 1):
        project.model(mlp(seed=seed))
        run = project.run("--trt-update", "--trt-accept", *selection).says("1 pin written")
        assert run.result.ret == 0
        assert before.items() <= project.stored().items()


def test_updating_again_grows_nothing_and_leaves_the_users_files(project):
    project.model(mlp(), save_as_external_data=True, location="weights.bin")
    theirs = {name: (project.path / name).read_bytes() for name in ("model.onnx", "weights.bin")}
    project.pinned(routes='"-precision=int8"')
    names = project.stored().keys()
    for _ in range(2):
        project.run("--trt-update", "--trt-tune").passes("1 pin written")
    assert project.stored().keys() == names
    assert {name: (project.path / name).read_bytes() for name in theirs} == theirs


def test_awkward_ids_each_get_a_short_safe_pin(project):
    ids = ["a/b", "a:b", "A_b", "a_b", "é [x]", "x" * 300]
    project.source(f"""
        pytestmark = {project.marker()}
        @pytest.mark.parametrize("_", {ids})
        def test_ids(_): pass
        class TestOne:
            def test_same(self): pass
        class TestTwo:
            def test_same(self): pass
    """)
    project.run("--trt-update").passes(count=8)
    names = {path.name for path in project.path.glob("trt_pins/*.json")}
    assert len(names) == 8
    assert all(len(name) < 110 and set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-.") for name in names)


def test_a_pin_that_changed_during_the_update_is_left(project):
    pinned(project)
    project.declare(f"""
        import pathlib
        pin = pathlib.Path("trt_pins", {project.pin_path.name!r})
        pin.write_text(pin.read_text().replace('"ok"', '"crashed"'))
    """)
    project.run("--trt-update", "--trt-tune").fails("invalid", "changed by something else")


def test_pins_can_live_elsewhere_and_commands_keep_the_flag(project):
    project.run("--trt-pins=my pins").fails("no-pin", "--trt-update '--trt-pins=my pins'")
    project.run("--trt-update", "--trt-pins=my pins").passes()
    project.ini("trt_pins = my pins")
    project.run().passes()
    assert project.stored() == {}
