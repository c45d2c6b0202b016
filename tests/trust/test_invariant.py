"""A project is edited at random. Unless `diff` objects, whatever is exported meets the first tolerance.

For a long run, set PYTEST_GPT_HISTORIES to a number of histories.
"""

import collections
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import hypothesis
import onnxruntime
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from pytest_gpt import load
from pytest_gpt.cli import main

from store.helpers import commit, git
from support import ONE_THREAD, batch, mlp

LIMIT, ATOL = 0.01, 0.005
"""int8 is off by about 0.03, so only a loosened guard admits it."""
FIRST_SAMPLES = range(4)
METRIC = "def beyond(a, r):\n    return float(np.maximum(abs(a - r) - ATOL, 0).max())\n"
LOOPS = """
def whole(engine, sample):
    return engine(x=sample["x"])
def chunked(engine, sample):
    return {"y": np.concatenate([engine(x=rows)["y"] for rows in np.split(sample["x"], 4)])}
def cached(engine, sample, first_rows={}):
    x = sample["x"]
    if x.tobytes() not in first_rows:
        first_rows[x.tobytes()] = engine(x=x[:7])["y"].copy()
    return {"y": np.concatenate([first_rows[x.tobytes()], engine(x=x[7:])["y"]])}
def scaled(engine, sample):
    return {"y": engine(x=sample["x"])["y"] * 0.01}
"""
MODES = [[], ["--trt-replay"], ["--trt-tune"], ["--trt-update"], ["--trt-update", "--trt-replay"]]

EDITS = st.one_of(
    st.tuples(st.just("weights"), st.sampled_from([1.0, 1.001, 1.003, 1.006, 1.5])),
    st.tuples(st.just("sample"), st.integers(0, 5)),
    st.tuples(st.just("limit"), st.sampled_from([0.008, LIMIT, 0.5])),
    st.tuples(st.just("atol"), st.sampled_from([0.002, ATOL, 0.4])),
    st.tuples(st.just("name"), st.sampled_from(["test_model", "test_renamed"])),
    st.tuples(st.just("run"), st.sampled_from(["whole", "chunked", "cached", "scaled"])),
    st.tuples(st.just("engine"), st.sampled_from([None, 1.0, 1.001, 1.1])),
    st.tuples(st.just("pins"), st.none()),
    st.tuples(st.just("marked"), st.booleans()),
    st.tuples(st.just("routes"), st.sampled_from(["", "-precision=int8", "-ort:enable_mem_pattern=off"])),
)


def quietly(*words):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return main(words)


class History(RuleBasedStateMachine):
    """Each keyword of the guard is a file of its own, so that git merges edits as it would lines."""

    def __init__(self, project, counts):
        super().__init__()
        self.project, self.counts = project, counts
        git("reset", "--hard", "first")
        git("clean", "-fdq")

    @rule(edit=EDITS, mode=st.sampled_from(MODES))
    def edit_and_run(self, edit, mode):
        apply(self.project, *edit)
        self.run(mode)
        self.check()

    @rule(edit=EDITS)
    def edit_and_pin_int8(self, edit):
        apply(self.project, "routes", "-precision=int8")
        self.edit_and_run(edit, ["--trt-update"])

    @rule(ours=EDITS, theirs=EDITS, accept=st.booleans(), side=st.sampled_from(["ours", "theirs"]))
    def merge(self, ours, theirs, accept, side):
        """A branch may accept what it likes: the merge must not hide that."""
        commit()
        for branch, edit in (("other", theirs), ("main", ours)):
            git("checkout", "-q", *(["-B"] if branch == "other" else []), branch)
            apply(self.project, *edit)
            self.run(["--trt-update", *(["--trt-accept"] if accept else [])])
            commit()
        try:
            git("merge", "-q", "-X", side, "-X", "no-renames", "-m", "Merge", "other")
        except subprocess.CalledProcessError:  # One side deleted a file that the other changed.
            commit()
        write_test(self.project)
        self.check()

    def run(self, flags):
        return self.project.run(*flags, "--benchmark-disable").result.ret

    def check(self):
        self.counts["checks"] += 1
        if quietly("diff", "first"):
            return
        green, now = not self.run([]), keywords()
        shutil.rmtree("out", ignore_errors=True)
        if quietly("export", now["name"], "out"):
            assert not green or now["engine"]  # Today's own engine can pass while an older one is pinned.
            return
        self.counts["exported"] += 1
        if now["engine"]:
            assert Path("out/engine.onnx").read_bytes() == Path("built.onnx").read_bytes()
        today = onnxruntime.InferenceSession("model.onnx")
        with load("out") as engine:
            for x in map(batch, FIRST_SAMPLES):
                assert abs(engine(x=x)["y"] - today.run(None, {"x": x})[0]).max() - ATOL < LIMIT + 1e-6


def apply(project, what, value):
    if what == "weights":
        project.model(mlp(scale=value))
    elif what == "pins":
        shutil.rmtree("trt_pins", ignore_errors=True)
    elif what == "sample" and Path(f"data/{value}.npz").exists():
        Path(f"data/{value}.npz").unlink()
    elif what == "sample":
        project.sample(value, x=batch(value))
    elif what != "run" or keywords()["run"]:  # A loop has other samples, so one stays a loop, or never is.
        Path(f"{what}.json").write_text(json.dumps(value))
    write_test(project)


def keywords():
    return {path.stem: json.loads(path.read_text()) for path in Path().glob("*.json")}


def write_test(project):
    now = keywords()
    project.model(mlp(scale=now["engine"] or 1), "built.onnx")
    marker = project.marker(
        tolerance=f"Tolerance(beyond, {now['limit']})",
        routes=None if now["engine"] else repr(f"{ONE_THREAD} {now['routes']}"),
        engine='"built.onnx"' if now["engine"] else None,
        run=now["run"],
        latency="Latency(9)",
    )
    test = f"{'@' if now['marked'] else '# '}{marker}\ndef {now['name']}(): pass"
    project.source(f"ATOL = {now['atol']}\n{METRIC}{LOOPS}\n{test}")


@pytest.mark.parametrize("run", [None, "whole"])
def test_whatever_is_exported_meets_the_first_tolerance(project, monkeypatch, run):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first = {"limit": LIMIT, "atol": ATOL, "name": "test_model", "marked": True, "routes": "", "engine": None}
    for name, value in {**first, "run": run}.items():
        Path(f"{name}.json").write_text(json.dumps(value))
    Path(".gitignore").write_text("record.json\nout/\nbuilt.onnx\ntest_guard.py\n.pytest_cache/\n")
    write_test(project)
    project.run("--trt-update").passes()
    commit()
    git("tag", "first")
    counts, histories = collections.Counter(), int(os.environ.get("PYTEST_GPT_HISTORIES", 2))
    History(project, counts).check()
    assert counts["exported"] == 1
    quick = hypothesis.settings(
        max_examples=histories, stateful_step_count=5, suppress_health_check=list(hypothesis.HealthCheck)
    )
    run_state_machine_as_test(lambda: History(project, counts), settings=quick)
    print(dict(counts))
