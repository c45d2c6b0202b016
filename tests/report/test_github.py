"""The job summary, as GitHub's own Markdown parser reads it, and the annotations."""

import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest

from pytest_gpt.core.verdicts import Outcome, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.report import markdown
from pytest_gpt.report.run import Run


def rendered(text):
    html = pytest.importorskip("cmarkgfm").github_flavored_markdown_to_html(text)
    assert "raw HTML omitted" not in html
    return ElementTree.fromstring(f"<body>{html}</body>")


def words(element):
    return "".join(element.itertext())


@pytest.fixture
def summary(project, monkeypatch):
    path = project.path / "summary.md"
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    return path


def test_the_summary_has_a_row_for_each_guard_worst_first_and_keeps_text_as_text(story):
    page = rendered((story.path / "summary.md").read_text(encoding="utf-8"))
    assert [words(part) for part in page[:2]] == [
        "An earlier step.",
        "pytest-gpt: 1 failed, 1 passed, 1 undecided, 1 not checked",
    ]
    rows = [[words(cell) for cell in row] for row in page.findall("table/tbody/tr")]
    assert [(row[0].partition(" ")[2], row[2].partition("::")[2]) for row in rows] == [
        ("failed", "test_slower"),
        ("not checked", "test_skipped[<i>|`a`,50%]"),
        ("undecided", "test_undecided"),
        ("passed", "test_routes"),
    ]
    assert rows[0][7].startswith(f"{story.guards['test_slower']['ratio']:.2f} (")
    assert rows[1][3:] == ["-"] * 5
    assert story.readable in words(page.findall("pre")[1])


def test_a_guard_that_did_not_pass_is_annotated_at_its_place_in_the_checkout(story):
    found = [re.fullmatch(r"::(\w+) ([^:]*)::(.*)", line) for line in story.run.result.outlines if line[:2] == "::"]
    assert [match[1] for match in found] == ["error", "warning", "warning"]
    failed, skipped, _ = [dict(field.split("=", 1) for field in match[2].split(",")) for match in found]
    assert failed["file"] == f"{story.path.name}/test_guard.py"
    lines = (story.path / "test_guard.py").read_text(encoding="utf-8").splitlines()
    assert lines[int(failed["line"])] == "def test_slower(): pass"
    assert unquote(found[0][3]).startswith(story.guards["test_slower"]["message"])
    assert unquote(skipped["title"]) == "pytest-gpt, not checked: test_guard.py::test_skipped[<i>|`a`,50%]"
    assert story.readable in unquote(found[1][3])


def test_elsewhere_and_without_guards_nothing_is_written(project, summary, monkeypatch):
    project.run("-k", "nothing")
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert "::error" not in project.run().fails("no-pin").text
    assert not summary.exists()


@pytest.mark.parametrize(
    ("other", "flags", "caveat"),
    [
        ("def test_other(): assert False", [], "1 test failed"),
        ("import not_there", ["--continue-on-collection-errors"], "could not be collected"),
        ("def test_other(): __import__('pytest').exit('enough')", [], "stopped early"),
    ],
)
def test_the_summary_admits_what_its_guards_do_not_show(project, summary, other, flags, caveat):
    project.pytester.makepyfile(test_other=other)
    project.run("--trt-dry-run", *flags)
    (warning,) = rendered(summary.read_text(encoding="utf-8")).findall("p/strong")
    assert caveat in warning.text


def test_a_summary_that_cannot_be_written_is_named_and_fails_nothing(project, summary):
    summary.mkdir()
    assert project.run("--trt-dry-run").says("the job summary could not be written").result.ret == 0


def test_a_huge_suite_stays_under_the_limit_and_keeps_its_failures():
    passed = [Record(f"a.py::test[{index}{'é' * 100}]", "check", notes=["n" * 500]) for index in range(5000)]
    text = markdown.summary(
        Run([*passed, Record("z.py::test_last", "check", Verdict.SLOWER, Outcome.FAILED, "x" * 10**7)])
    )
    assert len(text.encode()) < 2**20
    assert text.count("z.py::test_last") == 2
    assert "1 failed, 5000 passed" in text
    assert "Left out for size" in text
