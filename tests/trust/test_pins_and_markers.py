"""A pin is whole or broken, and a guard cannot vanish or be swapped in silence."""

import json
import subprocess

import pytest

from pytest_gpt import Tolerance
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard.modes import UPDATE

from store.helpers import command, commit, git, pinned
from support import batch, mlp


@pytest.mark.parametrize("part", ["matched", "engine", "references"])
def test_a_pin_with_one_part_from_another_branch_is_broken_everywhere(project, part):
    pinned(project)
    commit()
    theirs = project.pin
    project.model(mlp(seed=1))
    project.run("--trt-update", "--trt-accept").passes()
    project.pin_path.write_text(json.dumps({**project.pin, part: theirs[part]}))
    project.run("--trt-update", "--trt-accept").fails("broken-pin", "is not whole")
    for words, status in ((["verify"], 1), (["diff", "HEAD"], 1), (["export", "test_model", "out"], 2)):
        assert "is not whole" in command(*words, status=status)


def test_a_pin_that_a_tool_has_reformatted_is_whole(project):
    pinned(project)
    project.pin_path.write_text(
        json.dumps(dict(reversed(project.pin.items()))).replace("50.0,", "50,").replace("50.0}", "50}")
    )
    command("verify")


@pytest.mark.parametrize("words", [["init", "model.onnx"], ["doctor"]])
def test_git_is_set_up_not_to_merge_pins_by_lines(project, words):
    project.ini("trt_pins = my [pins]")
    (project.path / ".gitattributes").write_text("*.bin -text")
    commit()
    command(*words)
    said = subprocess.check_output(["git", "check-attr", "merge", "text", "--", "my [pins]/a.json", "a.bin"], text=True)
    assert ("a.json: merge: unset" in said, "a.bin: text: unset" in said) == (True, True)
    if words == ["doctor"]:
        git("diff", "--exit-code")


def test_a_pinned_test_without_its_marker_fails(project):
    pinned(project)
    project.source("def test_model(): pass\ndef test_other(): pass")
    result = project.pytester.runpytest_inprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["no-marker: this test has a pin and no trt_tune marker*"])


@pytest.mark.parametrize("change", ["function", "file", "case"])
def test_a_pin_without_a_test_is_reported_by_a_run_that_would_have_collected_it(project, change):
    def cases(*values):
        return f"@pytest.mark.parametrize('n', {values})\n@{project.marker()}\ndef test_model(n): pass"

    project.source(cases(1))
    project.run("--trt-update").passes()
    commit()
    (project.path / "test_other.py").write_text("def test_other(): pass")
    project.source("# def test_model(n): pass" if change == "function" else cases(2).replace("@pytest.mark.trt", "#"))
    if change == "file":
        (project.path / "test_guard.py").unlink()
    assert project.run("-k", "other").says("Nothing checks trt_pins/test_model-1-").result.ret == 1
    assert project.run().result.ret == 1
    assert project.run("test_other.py").result.ret == 0
    if change != "case":
        assert "Nothing checks" in command("diff", "HEAD")
        command("diff", "HEAD", "--strict", status=1)


def test_an_orphan_is_seen_under_xdist_and_a_skipped_file_has_none(project):
    pinned(project)
    (project.path / "test_other.py").write_text("def test_other(): pass")
    project.source("pytest.importorskip('not_installed')")
    assert project.run().result.ret == 0
    project.source("")
    assert project.run("-n", "1", subprocess=True).says("Nothing checks").result.ret == 1


@pytest.mark.parametrize("retrained", [False, True])
def test_a_renamed_test_is_held_to_its_old_pin_and_takes_it_along(project, retrained):
    def renamed(**keywords):
        project.source(f"@{project.marker(**keywords)}\ndef test_renamed(): pass")

    pinned(project)
    project.model(mlp(scale=1.001 if retrained else 1))
    renamed(tolerance='Tolerance("cos", 0.5)')
    project.run("--trt-update").fails("weaker", "held to the pin of test_guard.py::test_model")
    renamed()
    project.run("--trt-update", "--trt-strict", "--trt-accept-only=inconclusive").passes("1 pin written")
    assert project.pin["test"] == "test_guard.py::test_renamed"


def in_class(project, name, limits):
    markers = {case: project.marker(tolerance=f'Tolerance("cos", {limit})') for case, limit in limits.items()}
    marks = ", ".join(f"pytest.param(0, id={case!r}, marks={marker})" for case, marker in markers.items())
    project.source(f"class {name}:\n    @pytest.mark.parametrize('n', [{marks}])\n    def test_x(self, n): pass")


def test_a_run_by_node_id_sees_the_cases_that_are_gone(project):
    in_class(project, "TestA", {"tight": 0.01})
    project.run("--trt-update").passes()
    in_class(project, "TestA", {"loose": 0.1})
    project.run("--trt-update", "test_guard.py::TestA::test_x[loose]").fails("weaker", "held to the pin of")
    for asked, reported in {"TestA": True, "TestA::test_x": True, "TestA::test_x[loose]": False}.items():
        assert ("Nothing checks" in project.run(f"test_guard.py::{asked}").result.stdout.str()) == reported


def test_the_cases_of_a_renamed_class_keep_their_own_pins(project):
    in_class(project, "TestA", {"a": 0.01, "b": 0.1})
    project.run("--trt-update")
    in_class(project, "TestB", {"a": 0.1, "b": 0.1})
    assert [guard["verdict"] for guard in project.run("--trt-update").guards] == ["weaker", "ok"]


@pytest.mark.parametrize("deleted", [False, True])
def test_diff_cannot_vouch_for_a_function_whose_pin_was_made_anew(project, deleted):
    project.pinned(tolerance="Tolerance(lambda a, r: abs(a - r).max(), 0.01)")
    commit()
    project.sample(9, x=batch(9))
    if deleted:
        project.pin_path.unlink()
    project.run("--trt-update").passes()
    assert ("unknown if a function was loosened" in command("diff", "HEAD", status=int(deleted))) == deleted


def test_two_markers_may_add_to_each_other_but_not_disagree(project):
    project.source(f"@pytest.mark.trt_tune(search='fast', data='data')\n@{project.marker()}\ndef test_model(): pass")
    project.run("--trt-tune").passes()
    project.source(f"@pytest.mark.trt_tune(model='other.onnx')\n@{project.marker()}\ndef test_model(): pass")
    project.run("--trt-tune").fails("invalid", "disagree about model=")


def test_trt_stale_on_adds_what_is_off_by_default_and_says_what_it_drops(project):
    pinned(project)
    project.model(mlp(seed=1))
    project.ini("trt_stale_on = driver device")
    project.run().fails("stale")
    project.ini("trt_stale_on = data driver")
    project.run().passes("trt_stale_on lets this pin pass whatever becomes of the model")


def test_accepting_one_kind_accepts_no_other(lab):
    lab.pinned()
    lab.model(scale=2)
    lab.run(UPDATE).fails("moved", "--trt-update --trt-accept-only=moved")
    lab.declare(tolerance=Tolerance("l1", 2))
    lab.run(UPDATE, accept=(Verdict.MOVED,)).fails("weaker")
    lab.declare(tolerance=Tolerance("l1", 1))
    lab.run(UPDATE, accept=(Verdict.MOVED,)).passes("1 pin written")


def test_the_narrow_flag_is_checked_and_its_advice_adds_to_it(project):
    pinned(project)
    project.model(mlp(seed=1))
    project.declare(tolerance='Tolerance("cos", 0.02)')
    project.run("--trt-update", "--trt-accept-only= Weaker").fails("moved", "--trt-accept-only=weaker,moved")
    for flags, words in (
        (["--trt-accept-only=moved"], "Add --trt-update"),
        (["--trt-update", "--trt-accept-only=inaccurate"], "cannot be accepted"),
        (["--trt-update", "--trt-accept", "--trt-accept-only=moved"], "cannot be combined"),
    ):
        assert project.run(*flags).says(words).result.ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    "excuse",
    [
        "pytest.importorskip('not_installed')",
        "pytestmark = pytest.mark.skip",
        "pytestmark = pytest.mark.xfail",
        "pytestmark = pytest.mark.xfail(run=False)",
        "@pytest.fixture(autouse=True)\ndef early(): pytest.skip()",
        "def last_step(): pytest.skip()",
        "def last_step(): pytest.xfail()",
    ],
)
def test_strict_lets_nothing_excuse_a_guard_that_has_a_pin_for_this_machine(project, excuse):
    pinned(project)
    (project.path / "test_other.py").write_text("import pytest\ndef test_other(): pytest.skip()")
    project.declare("last_step()", prelude=f"def last_step(): pass\n{excuse}")
    assert project.run().result.ret == 0
    assert project.run("--trt-strict").says("lets nothing excuse it").result.ret != 0
    project.pin_path.unlink()
    assert "lets nothing excuse it" not in project.run("--trt-strict", "--trt-tune").text


def pin_on_a_gpu(project, monkeypatch, installed):
    """The pin is copied to an H100's target, and the driver's tool reports the `installed` GPU."""
    copy = project.pin_path.with_name(project.pin_path.name.partition(".")[0] + ".tensorrt-nvidia-h100-pcie.json")
    copy.write_bytes(project.pin_path.read_bytes())
    tool = project.path / "bin" / "nvidia-smi"
    tool.parent.mkdir()
    tool.write_text(f"#!/bin/sh\necho {installed}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("backend", ['"tensorrt"', None])
@pytest.mark.parametrize("installed", ["NVIDIA H100 PCIe", "NVIDIA L4"])
def test_a_backend_that_cannot_start_fails_where_the_pinned_gpu_is(project, monkeypatch, backend, installed):
    pinned(project)
    on_the_cpu = project.pin_path
    pin_on_a_gpu(project, monkeypatch, installed)
    if backend:
        on_the_cpu.unlink()
    project.declare(backend=backend)
    if "H100" in installed:
        project.run().fails("unavailable", "tensorrt is not available", "this machine has that device")
    else:
        assert project.run("--trt-strict").result.ret == 0
