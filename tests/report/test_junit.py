"""pytest's own JUnit file, and --trt-junit."""

import re
from xml.etree import ElementTree

import pytest

from support import ONE_THREAD, mlp

# What Jenkins' xUnit plugin accepts, as far as these files go: the attributes and the children of each element.
ALLOWED = {
    "testsuites": ("name time tests failures errors", "testsuite"),
    "testsuite": ("name time tests failures errors skipped timestamp hostname", "properties testcase"),
    "properties": ("", "property"),
    "property": ("name value", ""),
    "testcase": ("name classname time", "failure error skipped system-out"),
    "system-out": ("", ""),
    **dict.fromkeys(("failure", "error", "skipped"), ("type message", "")),
}


def valid(path):
    root = ElementTree.parse(path).getroot()
    for element in root.iter():
        attributes, children = ALLOWED[element.tag]
        assert set(element.attrib) <= set(attributes.split())
        assert {child.tag for child in element} <= set(children.split())
    for suite in root:
        assert re.fullmatch(r"\d+\.\d{3}", suite.get("time"))
        for count, path in {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped"}.items():
            assert int(suite.get(count)) == len(suite.findall(path))
    return root


def properties(element):
    return {entry.get("name"): entry.get("value") for entry in element.findall("properties/property")}


def outcomes(suite):
    """By case: failure, skipped, or None for a pass."""
    return {
        case.get("name").replace(f"{ONE_THREAD} ", ""): next((c.tag for c in case if c.tag != "system-out"), None)
        for case in suite.iter("testcase")
    }


def gates(project, *flags):
    project.run(*flags, "--trt-junit=gates.xml")
    return outcomes(valid(project.path / "gates.xml"))


@pytest.fixture
def suites(story):
    return {suite.get("name").split("::")[1].split("[")[0]: suite for suite in valid(story.path / "gates.xml")}


def test_there_is_a_case_for_each_gate_and_route_and_a_dropped_route_fails_nothing(suites):
    assert outcomes(suites["test_routes"]) == {
        "guard": None,
        "gate pin": "skipped",
        "gate accuracy": None,
        "gate size": None,
        "gate budget": None,
        "gate speed": "skipped",
        "route -model=slow": None,
        "route -model=model": None,
        "route -model=wrong": "skipped",
        "route -model=broken": "skipped",
    }


def test_the_gate_that_failed_is_named_and_an_undecided_or_skipped_guard_is_no_pass(suites):
    parts = ("guard", "gate accuracy", "gate speed")
    assert [outcomes(suites["test_slower"])[part] for part in parts] == ["failure", None, "failure"]
    assert [outcomes(suites["test_undecided"])[part] for part in parts] == ["skipped", None, "skipped"]
    assert set(outcomes(suites["test_skipped"]).values()) == {"skipped"}
    assert "--trt-accept" in suites["test_slower"].find("testcase/failure").text


def test_both_files_carry_the_figures_of_the_record(story, suites):
    guard, ours = story.guards["test_slower"], properties(suites["test_slower"])
    assert (ours["trt_verdict"], ours["trt_route"]) == ("slower", guard["route"])
    for name in ("loss", "threshold", "latency_ms", "ratio"):
        assert float(ours[f"trt_{name}"]) == guard[name]
    own = properties(valid(story.path / "own.xml")[0])
    assert {name: own[f"test_guard.py::test_slower::{name}"] for name in ours} == ours
    assert "trt_loss" not in properties(suites["test_skipped"])


def test_colour_codes_nul_and_markup_leave_readable_text(story, suites):
    crashed = suites["test_routes"].findall("testcase")[-1].find("skipped").get("message")
    assert crashed.startswith("crashed")
    assert " ".join(story.readable.split()) in " ".join(crashed.split())
    assert story.readable in suites["test_skipped"].find("testcase/skipped").get("message")
    assert story.readable in valid(story.path / "own.xml").findall("*/testcase/skipped")[-1].get("message")


def test_the_older_family_has_the_figures_on_the_test_case_under_xdist_too(project):
    pytest.importorskip("xdist")
    project.ini("junit_family = xunit1")
    run = project.run("--trt-tune", "--junitxml=own.xml", "--trt-junit=gates.xml", "-n1", subprocess=True).passes()
    (case,) = ElementTree.parse(project.path / "own.xml").iter("testcase")
    assert float(properties(case)["trt_latency_ms"]) == run.guard["latency_ms"]
    assert len(case.find("properties")) == len(properties(case))
    assert properties(case) == properties(valid(project.path / "gates.xml")[0])


def test_each_way_to_fail_lands_on_its_gate(project):
    def failures(*flags):
        return [name for name, outcome in gates(project, *flags).items() if outcome == "failure"]

    assert failures() == ["guard", "gate pin"]
    project.declare(max_engine_mb="1e-6")
    assert failures("--trt-tune") == ["guard", "gate size"]
    project.pinned()
    assert gates(project) == {"guard": None, "gate pin": None, "gate accuracy": None, "gate speed": "skipped"}
    project.declare(body="assert False")
    assert failures() == ["guard"]
    project.model(mlp(seed=1))
    assert failures("--trt-replay") == ["guard", "gate accuracy"]
    project.declare(prelude="@pytest.mark.xfail")
    assert set(gates(project, "--trt-replay").values()) == {"skipped"}


def test_a_recorded_time_decides_the_speed_gate_where_no_race_can(project):
    project.pinned()
    project.edit_pin(platform={"driver": "older"}, latency_ms={"8x32": 5000})
    assert gates(project)["gate speed"] is None


def test_routes_fail_when_none_is_left(project):
    project.declare(routes=repr(f"{ONE_THREAD} -precision=fp16"), tolerance='Tolerance("lInf", 1e-9)')
    found = gates(project, "--trt-tune")
    assert (found["gate accuracy"], found["route -precision=fp16"]) == ("failure", "failure")


def test_a_run_without_guards_replaces_an_old_report_with_a_skip(project):
    (project.path / "gates.xml").write_text("yesterday's")
    assert gates(project, "-k", "nothing") == {"run": "skipped"}


def test_two_reports_cannot_share_a_file_and_a_lost_one_does_not_take_the_others(project):
    run = project.run("--junitxml=a.xml", "--trt-junit=./a.xml").says("--junitxml and --trt-junit both name")
    assert run.result.ret == pytest.ExitCode.USAGE_ERROR
    (project.path / "link.html").symlink_to("real.html")
    run = project.run("--trt-dry-run", "--trt-junit=model.onnx/a.xml", "--trt-html=link.html")
    assert run.says("--trt-junit:", "could not be written").result.ret == pytest.ExitCode.USAGE_ERROR
    assert "1 not checked" in (project.path / "real.html").read_text(encoding="utf-8")
