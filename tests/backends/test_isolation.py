"""An engine depends neither on what happens around it, nor on an earlier engine or test; and it leaves no trace."""

import gc
import importlib.util
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from pytest_gpt import Tolerance, load, tune
from pytest_gpt.store import export

from support import batch, install, mlp, parsed

BACKEND = """
import ctypes, os
import numpy as np
from pytest_gpt import Backend

UPWARD = 0x800


class Lazy(Backend):
    '''It reads its file at each call, and may change the rounding as it loads.'''

    def version(self):
        if "NO_LAZY" in os.environ:
            raise Backend.Unavailable("it is switched off")
        with open(os.path.join(os.path.dirname(__file__), "starts"), "a") as file:
            print(os.getpid(), file=file)
        return "1"

    def knobs(self):
        return {"-lazy:round": ["nearest", "up"]}

    def build(self, job):
        (job.folder / "factor").write_text("1")
        (job.folder / "round").write_text(job.route["-lazy:round"])
        return [job.folder / "factor", job.folder / "round"]

    def load(self, files):
        if files[1].read_text() == "up":
            ctypes.CDLL(None).fesetround(UPWARD)
        error = np.float32(float(os.environ.get("LAZY_ERROR", 0)) + os.path.exists("error"))
        return lambda inputs: {"y": inputs["x"] * np.float32(files[0].read_text()) + error + np.float32(1e-30)}
"""
ONES = np.ones((2, 32), "f")
LAZY = {"model": "model.onnx", "data": {"x": ONES}, "backend": "lazy"}

on_x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86's constants")


@pytest.fixture
def site(project, tmp_path, monkeypatch):
    install(tmp_path, "lazy_backend", BACKEND, lazy="Lazy")
    monkeypatch.syspath_prepend(tmp_path)
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Identity (x) }"))
    return tmp_path


def test_mapped_weights_stay_as_they_were_checked(project, monkeypatch):
    project.model(mlp(delay=1), save_as_external_data=True, location="weights")
    keywords = {"model": "model.onnx", "engine": "model.onnx", "data": "data", "backend": "onnxruntime"}
    folder = tune(**keywords, tolerance=Tolerance("cos", 0.01)).export("deploy")
    copy_checked = export.copy_checked

    def overwritten_after_the_check(*arguments):
        copies = copy_checked(*arguments)
        (folder / "weights").write_bytes(bytes((folder / "weights").stat().st_size))
        return copies

    with load(folder) as early:
        expected = early(x=batch(0))["y"]
        monkeypatch.setattr(export, "copy_checked", overwritten_after_the_check)
        with load(folder) as late:
            onnx.save(mlp(seed=1), folder / "model.onnx")
            assert np.array_equal(early(x=batch(0))["y"], expected)
            assert np.array_equal(late(x=batch(0))["y"], expected)


def test_a_file_that_is_read_late_stays_as_it_was_checked_and_its_copy_goes_with_the_engine(site, monkeypatch):
    folder = tune(**LAZY, tolerance=Tolerance("lInf", 0.01)).export("deploy")
    monkeypatch.setattr(tempfile, "tempdir", str(site / "temporary"))
    with pytest.raises(ValueError, match="set TMPDIR"):
        load(folder)
    (site / "temporary").mkdir()
    closed, dropped = load(folder), load(folder)
    (folder / "factor").write_text("2")
    assert np.array_equal(closed(x=ONES)["y"], ONES)
    closed.close()
    del dropped
    gc.collect()
    assert list((site / "temporary").iterdir()) == []


@on_x86_linux
def test_a_rounding_mode_is_the_engines_alone(site):
    exact = tune(**LAZY, routes="-lazy:round=[up|nearest]", search="full", tolerance=Tolerance("lInf", 1e-9))
    assert {trial.route: trial.status for trial in exact.trials} == {
        "-lazy:round=up": "inaccurate",
        "-lazy:round=nearest": "ok",
    }
    folder = tune(**LAZY, routes="-lazy:round=up", tolerance=Tolerance("lInf", 0.01)).export("deploy")
    with load(folder) as engine, ThreadPoolExecutor(1) as elsewhere:
        assert (engine(x=ONES)["y"] > 1).all()
        assert (elsewhere.submit(engine, x=ONES).result()["y"] > 1).all()
        assert (ONES + np.float32(1e-30) == 1).all()


@on_x86_linux
@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="openvino is not installed")
def test_openvino_flushes_denormal_numbers_only_in_the_engine_that_asks_for_it(tmp_path):
    model = parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Add (x, x) }")
    keywords = {"model": model, "data": {"x": ONES}, "tolerance": Tolerance("lInf", 0.01), "backend": "openvino"}
    for value in ("YES", "NO"):
        tune(**keywords, routes=f"-openvino:CPU_DENORMALS_OPTIMIZATION={value}").export(tmp_path / value)
    tiny = np.ones((2, 32), "i4").view("f4")
    with load(tmp_path / "YES") as flushing, load(tmp_path / "NO") as exact:
        results = flushing(x=tiny)["y"], exact(x=tiny)["y"], tiny + tiny
    assert [int(result.view("i4").max()) for result in (*results, tiny + tiny)] == [0, 2, 2, 2]


def test_a_worker_follows_each_tests_environment_and_restarts_for_nothing_else(project, site):
    marker = project.marker(backend='"lazy"', routes=None, tolerance='Tolerance("lInf", 0.01)')
    project.source(f"""
        @pytest.fixture
        def change(request, monkeypatch, tmp_path):
            if request.param == "folder":
                (tmp_path / "error").touch()
                monkeypatch.chdir(tmp_path)
            elif request.param:
                monkeypatch.setenv(request.param, "1")

        @pytest.mark.parametrize("change", ["NO_LAZY", "", "", "LAZY_ERROR", "", "folder"], indirect=True)
        @{marker}
        def test_it(change): ...
    """)
    verdicts = {guard["test"].partition("[")[2][:-1]: guard["verdict"] for guard in project.run("--trt-tune").guards}
    assert verdicts.pop("NO_LAZY") != "ok"
    assert verdicts == {"0": "ok", "1": "ok", "LAZY_ERROR": "inaccurate", "2": "ok", "folder": "inaccurate"}
    assert len(set((site / "starts").read_text().split())) == 4
