"""Routes that crash, hang or run out of memory, and runs that are killed."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ONE_THREAD, endless, mlp, parsed

linux = pytest.mark.skipif(sys.platform != "linux", reason="finds the worker through /proc")


def with_bad_route(project, model):
    project.model(mlp(delay=16), "slow.onnx")
    project.model(model, "bad.onnx")
    project.model(mlp(delay=2), "good.onnx")
    project.declare(
        model='{name: name + ".onnx" for name in ("slow", "model", "bad", "good")}',
        routes=repr(f"{ONE_THREAD} -model=[slow|model|bad|good]"),
        search='"fast"',
    )


def start_and_reach_the_endless_route(project):
    """pytest in a process of its own, and the id of its worker once that is busy with the third route."""
    with_bad_route(project, endless())
    command = [sys.executable, "-m", "pytest", "--trt-update", "--trt-json=record.json"]
    process = subprocess.Popen(
        command,
        cwd=project.path,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert any("route 3 of 4" in line for line in process.stderr)
    time.sleep(0.5)
    children = [path.parent for path in Path("/proc").glob("[0-9]*/stat") if parent_of(path) == process.pid]
    (worker,) = children
    return process, int(worker.name)


def parent_of(stat):
    try:
        state, parent = stat.read_text().rpartition(")")[2].split()[:2]
    except (OSError, ValueError):
        return None
    return None if state == "Z" else int(parent)


def test_a_hung_route_times_out_and_the_sweep_goes_on(project):
    with_bad_route(project, endless())
    run = project.run("--trt-tune", "--trt-timeout=5").passes("1 route did not run", "timed out after 5 s")
    assert list(run.statuses().values()) == ["ok", "ok", "timeout", "ok"]


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("{ y = NoSuchOperator (x) }", "NoSuchOperator"),
        ("<int64[2] n = {9000000, 9000000}> { s = ReduceSum (x)  big = Expand (s, n)  y = ReduceSum (big) }", "Expand"),
    ],
    ids=["does not load", "out of memory"],
)
def test_a_route_that_raises_is_recorded_as_crashed(project, graph, words):
    with_bad_route(project, parsed(f"g (float[n, 32] x) => (float[a, b] y) {graph}"))
    run = project.run("--trt-update").passes()
    assert list(run.statuses().values()) == ["ok", "ok", "crashed", "ok"]
    assert words in run.guard["trials"][2]["message"]
    assert " /" not in project.pin["trials"][2]["message"]


@linux
@pytest.mark.parametrize(("kill", "words"), [(signal.SIGSEGV, "SIGSEGV"), (signal.SIGKILL, "lack of memory")])
def test_a_worker_that_dies_costs_one_route(project, kill, words):
    process, worker = start_and_reach_the_endless_route(project)
    os.kill(worker, kill)
    process.communicate(timeout=120)
    trials = json.loads((project.path / "record.json").read_text())["guards"][0]["trials"]
    assert (process.returncode, [trial["status"] for trial in trials]) == (0, ["ok", "ok", "crashed", "ok"])
    assert words in trials[2]["message"]


@linux
@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_leaves_no_pin_and_no_worker_and_resumes_with_its_best(project, kill):
    process, worker = start_and_reach_the_endless_route(project)
    process.send_signal(kill)
    process.communicate(timeout=60)
    time.sleep(0.5)
    assert parent_of(Path(f"/proc/{worker}/stat")) is None
    assert project.stored() == {}
    run = project.run("--trt-update", "--trt-timeout=4").passes("2 routes came from its journal")
    assert "route 2 of 4" not in run.text
    assert run.guard["route"].endswith("-model=model")


def test_a_worker_starts_despite_noise_and_a_broken_runtime_is_never_a_skip(project, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    project.run("--trt-tune").passes()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "onnxruntime.py").write_text("raise ImportError('no such DLL')")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    project.run("--trt-tune").fails("unavailable", "no such DLL", "--force-reinstall")


def test_a_view_that_raises_between_two_samples_leaves_no_reply_for_the_next_guard(project):
    marker = project.marker(tolerance='Tolerance("cos", 0.01, on=view)')
    project.source(f"""
        import os
        broken = []

        def view(outputs, inputs):
            if broken:
                raise broken.pop()
            return outputs["y"]

        @pytest.fixture
        def breaking():
            broken.extend([KeyError("planted")] * os.path.exists("break"))

        @{marker}
        def test_first(breaking):
            pass

        @{marker}
        def test_second():
            pass
    """)
    project.run("--trt-update").passes(count=2)
    (project.path / "break").touch()
    first, second = project.run().says("planted").guards
    assert (first["outcome"], second["verdict"]) == ("failed", "ok")
