"""The workflows and the action: linted, and their scripts run as a runner would run them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import mlp

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "example_project"
WORKFLOWS = [*ROOT.glob(".github/workflows/*.yml"), *EXAMPLE.glob(".github/workflows/*.yml")]
ACTIONS = [ROOT / "action.yml", *EXAMPLE.glob(".github/actions/*/action.yml")]

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def load(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def steps(path):
    document = load(path)
    return [step for job in document.get("jobs", {"action": document.get("runs")}).values() for step in job["steps"]]


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


class Runner:
    """Runs single steps in a project, with the variables of GitHub's runner."""

    def __init__(self, project, temporary):
        self.folder, self.temporary = project.path, temporary
        (temporary / "bin").mkdir()
        self.env = {
            **os.environ,
            "PATH": os.pathsep.join([str(temporary / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "CI": "true",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_OUTPUT": str(temporary / "output"),
            "GITHUB_STEP_SUMMARY": str(temporary / "summary"),
            "GITHUB_REF_NAME": "main",
            "GITHUB_RUN_ID": "7",
            "GITHUB_RUN_ATTEMPT": "1",
            "RUNNER_TEMP": str(temporary),
        }

    def step(self, path, name, **inputs):
        (step,) = (step for step in steps(path) if step.get("name", "").startswith(name))
        given = {key: facts["default"] for key, facts in load(path).get("inputs", {}).items()} | inputs
        own = {
            key: re.sub(r"\$\{\{ inputs\.(\S+) }}", lambda match: given[match[1]], text)
            for key, text in step.get("env", {}).items()
        }
        command = ["bash", "-e", *(["-o", "pipefail"] if step.get("shell") == "bash" else []), "-c", step["run"]]
        return subprocess.run(command, cwd=self.folder, env=self.env | own, capture_output=True, text=True)

    def guards(self, **inputs):
        return self.step(ROOT / "action.yml", "Run the guards", **inputs)

    def read(self, name):
        return (self.temporary / name).read_text(encoding="utf-8")


@pytest.fixture
def runner(project, tmp_path):
    return Runner(project, tmp_path)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
@pytest.mark.parametrize("source", [ROOT, EXAMPLE], ids=["project", "example"])
def test_actionlint_finds_nothing(source, tmp_path):
    """In a copy that is laid out as on the runner, so that the action's inputs are checked too."""
    shutil.copytree(source / ".github", tmp_path / ".github")
    for folder in (tmp_path, tmp_path / ".pytest-gpt"):
        folder.mkdir(exist_ok=True)
        shutil.copy(ROOT / "action.yml", folder)
    git(tmp_path, "init")
    linted = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")


def test_only_the_jobs_that_run_no_code_of_the_project_can_write():
    assert [load(path)["permissions"] for path in WORKFLOWS] == [{"contents": "read"}] * 5
    jobs = {name: job for path in WORKFLOWS for name, job in load(path)["jobs"].items()}
    writing = sorted(name for name, job in jobs.items() if "permissions" in job)
    assert writing == ["add", "propose"]
    assert not any(step.get("uses", "").startswith("./") for name in writing for step in jobs[name]["steps"])


@pytest.mark.parametrize("path", [*WORKFLOWS, *ACTIONS], ids=lambda path: path.relative_to(ROOT).as_posix())
def test_no_expression_is_pasted_into_a_script(path):
    assert steps(path)
    assert [step["run"] for step in steps(path) if "${{" in step.get("run", "")] == []


def test_the_oldest_job_names_every_lower_bound():
    def releases(lines, sign):
        return {name: version.split(".")[:2] for name, version in (line.split(sign) for line in lines)}

    listed = (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\ndependencies = [")[2].partition("]")[0]
    required = re.findall('"(.*)"', listed)
    oldest = (ROOT / ".github" / "oldest.txt").read_text(encoding="utf-8").splitlines()[1:]
    assert releases(oldest, "==") == releases(required, ">=")


@needs_bash
def test_the_action_pins_then_turns_red_and_leaves_its_reports(project, runner):
    pinned = runner.guards(mode="update", require="onnxruntime", args='-k "model or other" -o "x=$(touch ran)"')
    assert pinned.returncode == 0, pinned.stdout
    assert project.pin_path.exists()
    assert not (project.path / "ran").exists()
    project.model(mlp(seed=1))
    moved = runner.guards(mode="replay")
    assert moved.returncode == 1
    assert "\n::error file=test_guard.py,line=" in moved.stdout
    assert re.findall("## pytest-gpt: (.*)", runner.read("summary")) == ["1 passed", "1 failed"]
    assert runner.read("summary").count("Layers, by the loss that each one's change since the pin causes") == 1
    reports = Path(runner.read("output").splitlines()[-1].removeprefix("reports="))
    assert {path.name for path in reports.iterdir() if "moved" in path.read_text(encoding="utf-8")} == {
        "report.html",
        "guards.json",
        "gates.xml",
        "junit.xml",
    }


@needs_bash
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"mode": "CallMix"}, "mode takes one of: check, replay"),
        ({"args": '-k "open'}, "cannot be split"),
        ({"args": "--trt-dry-run"}, "No guard checked an engine"),
    ],
)
def test_the_action_fails_on_bad_input_and_when_nothing_was_checked(runner, inputs, message):
    result = runner.guards(**inputs)
    assert (result.returncode, result.stderr) == (1, "")
    assert message in result.stdout.splitlines()[-1]


@needs_bash
def test_a_new_pin_is_proposed_and_its_deletion_is_refused(project, runner):
    retune, check = (EXAMPLE / ".github" / "workflows" / name for name in ("retune.yml", "check.yml"))
    origin, gh = runner.temporary / "origin.git", runner.temporary / "bin" / "gh"
    gh.write_text('#!/bin/sh\necho "$@" > "$RUNNER_TEMP/request"\n')
    gh.chmod(0o755)
    git(project.path, "init", "--bare", str(origin))
    git(project.path, "init")
    git(project.path, "remote", "add", "origin", str(origin))
    git(project.path, "commit", "--allow-empty", "-m", "Start")
    project.pinned()
    for name in ("Describe the new pins", "Open a pull request"):
        result = runner.step(retune, name)
        assert result.returncode == 0, result.stderr
    assert project.pin_path.name in git(origin, "ls-tree", "-r", "retune/7-1")
    assert runner.read("request").startswith("pr create --base main --head retune/7-1")
    assert "test_model" in runner.read("proposal/body.md").replace("\\", "")
    assert [runner.step(check, name).returncode for name in ("Verify", "Refuse")] == [0, 0]

    upgrade, runner.env["GITHUB_HEAD_REF"] = EXAMPLE / ".github/workflows/upgrade.yml", "bot/runtime"
    git(project.path, "reset", "HEAD^")
    assert runner.step(upgrade, "Add the pins").returncode == 0
    assert project.pin_path.name in git(origin, "ls-tree", "-r", "bot/runtime")
    assert runner.read("request").startswith("pr comment bot/runtime --body-file")

    git(project.path, "rm", str(project.pin_path))
    git(project.path, "commit", "-m", "Delete the pin")
    assert runner.step(check, "Refuse").returncode == 1
    assert "deleted" in runner.read("summary")
