"""Other runs, killed runs, and names that could be read as commands."""

import itertools
import os
import subprocess
import sys
import tempfile

from pytest_gpt.core import files
from pytest_gpt.guard.modes import TUNE, UPDATE, UPDATE_BY_SEARCH
from pytest_gpt.store import scratch

from store.helpers import pinned
from support import mlp


def test_a_wait_for_the_device_is_announced_and_ends(lab, monkeypatch):
    monkeypatch.setattr("pytest_gpt.worker.locks._QUIET_SECONDS", 0.01)
    monkeypatch.setattr("pytest_gpt.worker.locks._LEAST_WAIT", 0.05)
    with files.machine_lock(f"timing on fake {os.getpid()}"):
        lab.run(UPDATE, timeout=0.1).fails("inconclusive", "after a wait of 0.1 s", "--trt-timeout")
    assert lab.said == ["waiting up to 0.1 s for another run to end its timing on this device"]


def test_a_killed_runs_folder_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    killed = "import os; from pytest_gpt.store.scratch import Scratch; kept = Scratch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], env={**os.environ, "TMPDIR": str(tmp_path)}, check=True)
    live, foreign = scratch.Scratch(), tmp_path / "pytest-gpt-checkout"
    foreign.mkdir()
    assert len(list(tmp_path.iterdir())) == 3
    scratch.remove_abandoned()
    assert set(tmp_path.iterdir()) == {live.path, foreign}
    live.close()


def test_a_damaged_journal_is_reported_and_its_good_lines_are_used(lab):
    lab.declare(routes="-tile=[0|1|2]")
    lab.run(TUNE, budget=1e-9).passes()
    (journal,) = lab.path.glob("journals/*/journal.jsonl")
    journal.write_bytes(journal.read_bytes() + b"\x00\xff garbage\n")
    lab.run(TUNE).passes("has 1 damaged line", "1 route came from its journal")


def test_an_undecided_last_race_does_not_cost_the_search(lab):
    lab.script.by_label({"on0": 5})
    lab.pinned(routes="-tile=[0|1|2]")
    lab.script.by_label({"on0": 5.001})
    noise = itertools.cycle([0.5, 2])
    lab.script.timed_ms = lambda label, ms: ms * next(noise) if ms == 5 else ms
    lab.run(UPDATE_BY_SEARCH).fails("inconclusive")
    lab.script.timed_ms, lab.script.built = lambda label, ms: ms, []
    lab.run(UPDATE_BY_SEARCH).passes("3 routes came from its journal", "1 pin written")
    assert (lab.script.built, list(lab.path.glob("journals/*/*"))) == ([], [])


def test_a_line_break_in_a_name_starts_no_line(project):
    pinned(project)
    for index, path in enumerate(sorted(project.path.glob("data/*"))):
        path.rename(path.with_name(f"{index}\n::notice::a\r::notice::b.npz"))
    project.model(mlp(seed=1))
    run = project.run("--trt-replay", "-v").fails("moved", "::notice::a")
    assert not any(line.lstrip().startswith("::") for line in run.text.splitlines())
