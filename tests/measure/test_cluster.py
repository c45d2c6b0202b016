"""Sweeps on a real Dask cluster of processes."""

import json
import socket

import pytest

from support import ONE_THREAD, mlp, parsed

distributed = pytest.importorskip("distributed")

ROUTES = f"{ONE_THREAD} -int8:reduce_range=on -precision=[fp32|int8] -model=[model|wrong|broken]"


@pytest.fixture
def client(tmp_path):
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**settings, local_directory=tmp_path) as cluster, cluster.get_client() as client:
        yield client


def sweep(project, *flags):
    project.model(mlp(delay=1), save_as_external_data=True, location="weights.bin")
    project.model(mlp(seed=1), "wrong.onnx")
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = NoSuchOperator (x) }"), "broken.onnx")
    models = '{name: name + ".onnx" for name in ("model", "wrong", "broken")}'
    tolerance = "Tolerance(lambda a, r: abs(a - r).max(), 0.5)"
    project.declare(model=models, routes=repr(ROUTES), search='"full"', tolerance=tolerance)
    run = project.run("--trt-tune", *flags).passes()
    assert list(run.statuses().values()) == ["ok", "inaccurate", "crashed"] * 2
    return run


def test_the_cluster_finds_what_this_machine_finds_and_keeps_no_files(project, client, tmp_path):
    def figures(run):
        return [trial["loss"] for trial in run.guard["trials"] if trial["status"] == "ok"]

    spread = sweep(project, f"--trt-scheduler={client.scheduler.address}").says("6 routes built on 2 Dask workers")
    (project.path / "weights.bin").unlink()
    assert figures(spread) == figures(sweep(project))
    assert not list(tmp_path.glob("**/pytest-gpt-*"))
    assert "NoSuchOperator" in json.dumps(spread.guard["trials"])


def test_a_worker_with_another_version_is_left_out(project, client):
    odd = next(iter(client.nthreads()))
    client.run(exec, "import pytest_gpt.worker.remote as r; r.__version__ = '0.0'", workers=[odd])
    run = sweep(project, f"--trt-scheduler={client.scheduler.address}")
    run.says("1 Dask worker left out", f"{odd} has pytest-gpt 0.0", "6 routes built on 1 Dask worker")


@pytest.mark.parametrize(
    ("lost", "words"), [(1, "6 routes built on 1 Dask worker; 1 worker lost"), (2, "left to this machine")]
)
def test_the_routes_of_lost_workers_run_again(project, client, lost, words):
    dying = "import os, pytest_gpt.worker.remote as r; r.write_archive = lambda *_, exit=os._exit: exit(1)"
    client.run(exec, dying, workers=list(client.nthreads())[:lost])
    sweep(project, f"--trt-scheduler={client.scheduler.address}").says(words)


def test_a_scheduler_without_workers(project):
    with distributed.LocalCluster(n_workers=0, dashboard_address=None, host="127.0.0.1") as empty:
        sweep(project, f"--trt-scheduler={empty.scheduler_address}").says("the Dask scheduler has no workers")


def test_no_scheduler(project, monkeypatch):
    monkeypatch.setattr("pytest_gpt.measure.cluster._CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = project.run("--trt-tune", f"--trt-scheduler=tcp://127.0.0.1:{unused.getsockname()[1]}")
    run.fails("unavailable", "there is no Dask scheduler at")
