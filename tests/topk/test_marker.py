"""The `trt_topk` marker and its fixtures, through pytest."""

import json
import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

import pytest_gpt.hooks.topk
import pytest_gpt.hooks.topk_summary  # noqa: F401

HEADER = """
import numpy as np, pytest

def highest(scores, k):
    return np.argsort(scores, axis=1, kind="stable")[:, -k:]

def lowest(scores, k):
    return scores.shape[1] - 1 - highest(scores[:, ::-1], k)

def coarse(scores, k):
    return highest(scores.view("i4") >> 1, k)
"""
FEW = 'k=4, max_width=300, skip=["lengths", "starts"]'


@pytest.fixture
def write(project):
    def write(options, body="topk_case.check(highest)", arguments="topk_case", above=""):
        test = f"{above}\n@pytest.mark.trt_topk({options})\ndef test_kernel({arguments}):\n    {body}\n"
        (project.path / "test_guard.py").write_text(HEADER + textwrap.dedent(test))

    return write


def outcomes(run):
    return {kind: count for kind, count in run.result.parseoutcomes().items() if not kind.startswith("warning")}


def test_each_case_is_a_test_with_a_readable_id_and_skips_are_visible(project, write):
    write("k=[2, 5], max_width=300")
    run = project.run("-v", "-rs", "--strict-markers", "-k", "plateau and k5")
    assert (outcomes(run)["passed"], outcomes(run)["skipped"]) == (4, 1)
    run.says("test_kernel[plateau-k5-float32-8x10] PASSED", "test_guard.py:13: the kernel takes no lengths")
    run.says("test_guard.py::test_kernel: 4 passed, 1 skipped", "widths over 300 (max_width)")


def test_a_failure_is_shrunk_and_its_command_runs_that_case(project, write):
    write(f'{FEW}, only=["ulp", "constant"]', "topk_case.check(coarse)")
    run = project.run().says("Failed in: ulp\n", "shrunk   to 1 x 5", "pytest_gpt.replay_topk(coarse, '.topk_failures/")
    assert "pytest_gpt/" not in run.text
    assert "During handling" not in run.text
    command = shlex.split(re.search(r"Run this case:  pytest (.*)", run.text)[1])
    assert outcomes(project.run(*command)) == {"failed": 1}


def test_the_arrays_serve_a_call_of_ones_own_and_what_that_leaves_out_is_skipped(project, write):
    body = "tie_aware_check(topk_case.scores, highest(topk_case.scores, topk_case.k))"
    write('k=4, max_width=300, only=["zeros", "repeat"]', body, "topk_case, tie_aware_check")
    run = project.run("-rs").says("repeat probe runs only in topk_case.check", "did not use topk_case.lengths")
    assert outcomes(run)["passed"] == 4
    write(f'{FEW}, only="ulp"', body.replace("highest", "coarse"), "topk_case, tie_aware_check")
    assert outcomes(project.run().says("selection"))["failed"] == 4


@pytest.mark.parametrize(
    ("options", "body", "arguments", "words"),
    [
        ('k=4, only="ulp-k4-float32-7x9"', "pass", "topk_case", "did not check its case"),
        ('k=4, only="ulp-k4-float32-7x9", pin=True', "topk_case.scores", "topk_case", "did not check its case"),
        ("k=4", "pass", "", "must take the fixture topk_case"),
        ("", "pass", "topk_case", "k= is missing"),
        ("4", "pass", "topk_case", "keywords only"),
        ("k=4, max_widht=9", "pass", "topk_case", "Did you mean max_width?"),
        ('k=4, pin=True, determinism="valid"', "pass", "topk_case", "answers that repeat"),
    ],
)
def test_a_test_that_checks_nothing_is_red(project, write, options, body, arguments, words):
    write(options, body, arguments, above="def test_other(): pass")
    run = project.run().says(words)
    assert (run.result.ret, outcomes(run)["passed"]) == (1, 1)


def test_the_fixture_needs_the_marker_and_a_missing_device_is_a_skip(project, write):
    write('k=4, only="zeros", device="cuda:99"', above="def test_bare(topk_case): pass")
    run = project.run("-rs", subprocess=True).says("topk_case needs @pytest.mark.trt_topk", "cuda:99")
    assert set(outcomes(run)) == {"errors", "skipped"}


def test_pins_show_a_changed_tie_break(project, write, monkeypatch):
    options = f'{FEW}, only="constant", pin=True'
    write(options)
    assert outcomes(project.run().says("no-pin: ", "pytest test_guard.py::test_kernel --trt-update")) == {"failed": 4}
    monkeypatch.setenv("CI", "true")
    project.run("--trt-update").says("--trt-update is refused")
    assert not project.stored()
    assert outcomes(project.run("--trt-update", "--trt-update-in-ci").says("4 answers pinned")) == {"passed": 4}
    monkeypatch.delenv("CI")
    assert outcomes(project.run()) == {"passed": 4}

    before = project.stored()
    write(options, "topk_case.check(lowest)")
    for flags in ([], ["--trt-update"]):
        assert outcomes(project.run(*flags).says("breaks ties another way")) == {"failed": 4}
    write(options, "topk_case.check(lowest); assert False")
    project.run("--trt-update", "--trt-accept")
    assert project.stored() == before
    write(options, "topk_case.check(lowest)")
    assert outcomes(project.run("--trt-update", "--trt-accept")) == outcomes(project.run()) == {"passed": 4}
    write(f'{options}, determinism="order"', "topk_case.check(lowest)")
    assert outcomes(project.run().says("stale: ")) == {"failed": 4}

    (path,) = project.path.glob("trt_pins/topk/*.json")
    for content, words in {"<<<<<<< HEAD": "merge conflict", '{"format": 2}': "has format 2"}.items():
        path.write_text(content)
        assert outcomes(project.run("--trt-update").says(words)) == {"failed": 4}


def test_no_pinned_answer_goes_unchecked(project, write):
    options, twice = f'{FEW}, only=["constant", "other_k"]', "topk_case.check(lowest); topk_case.check(highest)"
    write(f"{options}, pin=True", twice)
    assert outcomes(project.run("--trt-update")) == {"passed": 8}
    write(options, twice)
    assert outcomes(project.run().says("weaker: the test no longer checks the pinned answers")) == {"failed": 8}
    write(f'{FEW}, only="constant", pin=True', twice)
    assert outcomes(project.run("--trt-update").says("pinned answers to other_k-")) == {"failed": 4}
    write(f"{options}, pin=True", "topk_case.check(lowest)")
    assert outcomes(project.run().says("#2 has a pinned answer, and the test now gives none")) == {"failed": 8}
    write(f"{options}, pin=True", twice.replace("lowest", "lambda s, k: lowest(s, 4)"))
    assert outcomes(project.run().says("the test now gives none")) == {"passed": 4, "failed": 4}


def test_pins_from_before_a_family_was_added_stay_green_until_an_update_adds_it(project, write):
    write(f'{FEW}, only="constant", pin=True')
    project.run("--trt-update")
    write(f'{FEW}, only=["constant", "queued"], pin=True')
    assert outcomes(project.run("-rs").says("newer than the pinned ones")) == {"passed": 4, "skipped": 1}
    assert outcomes(project.run("--trt-update").says("1 answer pinned")) == {"passed": 5}
    write(f'{FEW}, only=["constant", "queued", "other_k"], pin=True')
    assert outcomes(project.run().says("no-pin: "))["passed"] == 5


def test_a_failure_says_which_option_fits_and_a_refused_k_is_a_skip(project, write):
    write(f'{FEW}, only=["constant", "other_k"], ties="lowest"', "topk_case.check(lambda s, k: highest(s, 4))")
    run = project.run("-rs").says('ties="highest" fits it', "Failed in: ties\n", "need not take this k")
    assert outcomes(run) == {"failed": 4, "skipped": 4}


def test_xdist_workers_share_a_file_of_pins_for_each_other_parameter(project, write):
    pytest.importorskip("xdist")
    above = '@pytest.mark.parametrize("kernel", [lowest, highest])'
    write(f'{FEW}, only=["plateau", "repeat"], pin=True', "topk_case.check(kernel)", "topk_case, kernel", above)
    run = project.run("-n2", "--trt-update", "--trt-pins=my pins", subprocess=True).says("test_kernel[lowest]: ")
    pins = [json.loads(path.read_text()) for path in project.path.glob("my pins/topk/*")]
    assert {pin["test"] for pin in pins} == {f"test_guard.py::test_kernel[{name}]" for name in ("lowest", "highest")}
    assert {"passed": sum(len(pin["cases"]) for pin in pins)} == outcomes(run)
    project.ini("trt_pins = my pins")
    assert outcomes(project.run()) == outcomes(run)


def test_the_example_passes(project):
    shutil.copy(Path(__file__).parents[2] / "example_project/tests/test_topk.py", project.path / "test_example.py")
    assert set(outcomes(project.run("test_example.py"))) == {"passed"}


def test_pinned_answers_whose_test_is_gone_fail_the_run(project):
    kernel = "lambda scores, k: np.argsort(-scores, axis=1, kind='stable')[:, :k]"
    test = (
        f"@pytest.mark.trt_topk(k=4, only=['normal'], pin=True)\ndef test_kernel(topk_case): topk_case.check({kernel})"
    )
    project.source(test)
    assert project.run("--trt-update").result.ret == project.run().result.ret == 0
    project.source("def test_other(): pass")
    assert project.run().says("Nothing checks trt_pins/topk/").result.ret == 1
