import errno
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.core.problem import Problem
from pytest_gpt.store import pin as pin_format
from pytest_gpt.store.arrays import Archive, dtype_named, write_archive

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
    project.pinned()
    harm(*project.path.glob(f"trt_pins/{kind}/*"))
    before = project.stored()
    for flags in ([], ["--trt-update"]):
        project.run(*flags).fails("broken-pin", words, "version control", "--trt-update --trt-accept")
    assert project.stored() == before
    project.run("--trt-update", "--trt-accept").passes()
    project.run().passes()


def test_a_pin_that_cannot_be_read_is_never_overwritten(project):
    project.pinned()
    good = project.pin
    texts = {
        json.dumps({"format": 2}): "format 2, from a newer pytest-gpt",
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
    project.pinned()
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


def test_a_full_disk_keeps_the_old_pin_whole(project, monkeypatch):
    project.pinned()
    before = project.pin_path.read_bytes()
    project.model(mlp(seed=1))
    replace = os.replace

    def no_room_for_the_pin(source, target):
        if str(target) == str(project.pin_path):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", no_room_for_the_pin)
    project.run("--trt-update", "--trt-accept").fails("error", "No space left", "No pin was written")
    assert project.pin_path.read_bytes() == before
    assert not list(project.path.glob("trt_pins/**/.*"))


def test_a_pin_that_changed_during_the_update_is_left(project):
    project.pinned()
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


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["file", "bytes", "model", "data"]), inner)
    ),
    max_leaves=4,
)


@given(st.binary(max_size=40) | st.dictionaries(st.sampled_from(["test", "matched", "engine"]), json_values))
def test_any_other_content_is_a_problem_and_no_crash(content):
    with pytest.raises(Problem):
        pin_format.decode(
            content if isinstance(content, bytes) else json.dumps({"format": 1, **content}).encode(), "pin"
        )


def test_an_archive_keeps_every_type_and_is_the_same_each_time(tmp_path):
    arrays = {
        "text/é": np.array([["a", ""], ["ü", "long one"]], object),
        "flags": np.array([True, False]),
        "scalar": np.array(2**60),
        "empty": np.zeros((2, 0), "f"),
        "brain": np.array([1.5, -2], dtype_named("bfloat16")),
    }
    for name in "ab":
        write_archive(tmp_path / name, [("key", arrays)])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with Archive(tmp_path / "a") as archive:
        for name, array in archive["key"].items():
            assert (array.dtype, array.shape, array.tolist()) == (
                arrays[name].dtype,
                arrays[name].shape,
                arrays[name].tolist(),
            )
