"""The limit that docs/internals/design.md adds as its example, in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pytest_gpt.core.verdicts import Status
from pytest_gpt.limits.figures import GateResult

from store.helpers import commit
from support import ONE_THREAD

ROOT = Path(__file__).parents[1]
LIMIT = 0.006
"""In megabytes: between the model's sizes in int8 and in fp32."""


@pytest.fixture
def extended(tmp_path, monkeypatch):
    section = (
        (ROOT / "docs" / "internals" / "design.md").read_text(encoding="utf-8").split("### A limit")[1].split("###")[0]
    )
    source, keyword, importing = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", section, re.DOTALL))
    package = shutil.copytree(ROOT / "pytest_gpt", tmp_path / "pytest_gpt")
    (package / "limits" / "file_size.py").write_text(source)
    keywords, kinds = package / "core" / "keywords.py", package / "limits" / "kinds.py"
    keywords.write_text(keywords.read_text().replace("\n\nNAMES", f"    {keyword}\n\nNAMES"))
    kinds.write_text(kinds.read_text().replace("\nKINDS", f"{importing}\nKINDS").replace(",\n]", ", FileSizeLimit]"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))


def test_the_example_works_in_searches_pins_diffs_and_every_report(project, extended, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "r.md"))

    def run(*flags, most):
        project.declare(routes=repr(f"{ONE_THREAD} -precision=[fp32|int8]"), max_file_mb=most)
        return project.run(*flags, subprocess=True)

    reports = ["--trt-html=r.html", "--trt-junit=r.xml"]
    tuned = run("--trt-update", *reports, most=LIMIT).passes("the largest file has")
    assert "int8" in tuned.guard["route"]
    assert tuned.guard["trials"][0]["message"].startswith("over budget: the largest file has")
    assert tuned.guard["readings"][0]["numbers"]["file_mb"] < LIMIT
    assert json.loads(project.pin_path.read_text())["matched"]["max_file_mb"] == LIMIT
    for name in ("r.html", "r.md", "r.xml"):
        assert f"MB, limit {LIMIT} MB" in (project.path / name).read_text(encoding="utf-8")
    assert 'name="trt_file_mb"' in (project.path / "r.xml").read_text(encoding="utf-8")
    commit()

    run(most=0.001).fails("stale", f"max_file_mb {LIMIT} -> 0.001", "over-budget: the largest file has")
    run("--trt-update", most=1).fails("weaker", f"max_file_mb was {LIMIT}, and is now 1")
    run("--trt-update", "--trt-replay", "--trt-accept-only=weaker", most=1).passes()
    diff = subprocess.run(
        [sys.executable, "-m", "pytest_gpt", "diff", "HEAD"], capture_output=True, text=True, check=False
    )
    assert diff.returncode == 1
    assert f"max_file_mb was {LIMIT}, and is now 1" in diff.stdout


@pytest.mark.parametrize("status", [Status.FAILED, Status.UNDECIDED])
def test_a_result_that_does_not_pass_needs_a_verdict(status):
    with pytest.raises(ValueError, match="needs a verdict"):
        GateResult("mine", status, "too large")
