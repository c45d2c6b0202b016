"""Backends from other packages: the one in the docs, and broken ones."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import GuardFailed, Tolerance, load, tune
from pytest_gpt.cli import main
from pytest_gpt.testing import BackendContract

from support import batch, install

PAGE = (Path(__file__).parents[2] / "docs/reference/own-backend.md").read_text()
EXAMPLE = re.search(r"```python\n(# numpy_backend.py\n.*?)```", PAGE, re.DOTALL)[1]
COMMON = {"model": "model.onnx", "data": "data", "tolerance": Tolerance("cos", 0.01)}


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    install(folder, "numpy_backend", EXAMPLE, numpy="NumpyBackend")
    monkeypatch.syspath_prepend(folder)
    return folder


class TestTheExample(BackendContract):
    backend = "numpy"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def installed(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            install(folder := tmp_path_factory.mktemp("site"), "numpy_backend", EXAMPLE, numpy="NumpyBackend")
            patch.syspath_prepend(folder)
            yield


class TestOnnxRuntime(BackendContract):
    backend = "onnxruntime"


def test_the_example_through_every_mode_an_upgrade_export_and_load(project, site):
    assert len(EXAMPLE.splitlines()) < 60
    body = "np.save('y.npy', trt_engine(x=support.batch(0))['y'])"
    project.declare(body, backend='"numpy"', routes='"auto"', latency="Latency(3)")
    assert len(project.run("--trt-update").passes("1 pin written").guard["trials"]) == 3
    assert (project.pin["format"], project.pin["engine_names"]) == (2, ["graph.np1", "settings.json"])
    project.run().passes()
    project.run("--trt-replay", "-v").passes("byte for byte")
    project.run("--trt-tune", "--trt-keep-engines=kept").passes()
    assert len(list(project.path.glob("kept/*/*/settings.json"))) == 3

    install(site, "numpy_backend", EXAMPLE.replace("onnx.__version__", '"99"'), numpy="NumpyBackend")
    project.edit_pin(latency_ms={"8x32": 1000})
    project.run().fails("stale", "-> numpy 99")
    project.run("--trt-update", "--trt-replay").passes("a recorded time is weaker")

    assert main(["export", "test_model", "deploy"]) == main(["verify"]) == 0
    assert {path.name for path in Path("deploy").iterdir()} == {
        "graph.np1",
        "settings.json",
        "requirements.txt",
        "pin.json",
        "SHA256SUMS",
    }
    with load("deploy") as engine:
        assert np.array_equal(engine(x=batch(0))["y"], np.load("y.npy"))


def variant(site, body):
    source = f"from numpy_backend import *\nclass Mine(NumpyBackend):\n    {body}\n"
    install(site, "mine", source, mine="Mine")


@pytest.mark.parametrize(
    ("body", "verdict", "words"),
    [
        ("import no_such_runtime", "unavailable", "cannot be loaded: ModuleNotFoundError.*package mine"),
        ("version = lambda self: 1 / 0", "unavailable", "mine cannot start: ZeroDivisionError"),
        ("def version(self): raise Backend.Unavailable('no NPU')", "unavailable", "mine is not available: no NPU"),
        ("knobs = lambda self: {'-mine:a': [1, 2]}", "unavailable", r"gives -mine:a the values \[1, 2\]"),
        ("build = lambda self, job: None", "crashed", r"returned no file from build\(\), but None"),
        ("build = lambda self, job: [job.folder / 'gone']", "crashed", "returned gone from build.*not a file"),
        ("build = lambda self, job: __import__('os').abort()", "crashed", "killed by SIGABRT"),
        ("load = lambda self, files: lambda inputs: [1]", "crashed", "returned a list. Make it return a dict"),
    ],
)
def test_a_broken_backend_is_named_with_its_fault(project, site, body, verdict, words):
    variant(site, body)
    with pytest.raises(GuardFailed, match=words) as caught:
        tune(**COMMON, backend="mine")
    assert caught.value.verdict == verdict
    assert "--trt-" not in str(caught.value)


def test_a_broken_or_doubled_backend_spoils_only_its_own_guards(project, site, capsys):
    variant(site, "import no_such_runtime")
    install(site, "rival", EXAMPLE, numpy="NumpyBackend")
    tests = (
        f"@{project.marker(backend=repr(name), routes=None)}\ndef test_{name}(): pass"
        for name in ("mine", "numpy", "onnxruntime")
    )
    project.source("\n".join(tests))
    run = project.run("--trt-tune").says("the packages numpy_backend and rival each offer a backend named 'numpy'")
    assert [guard["verdict"] for guard in run.guards] == ["unavailable", "unavailable", "ok"]
    main(["doctor"])
    assert re.search(r"warn +mine +the backend mine cannot be loaded", capsys.readouterr().out)


COUNTING = """def load(self, files):
        run, calls = super().load(files), []
        def counting(inputs):
            calls.append(1)
            return {"y": run(inputs)["y"] * len(calls)}
        counting.reset = %s
        return counting"""


@pytest.mark.parametrize(("reset", "passed"), [("calls.clear", 3), ("lambda: None", 1)])
def test_the_contract_takes_state_only_with_a_reset_that_clears_it(pytester, site, reset, passed):
    variant(site, COUNTING % reset)
    pytester.makepyfile("from pytest_gpt.testing import BackendContract as B\nclass TestIt(B): backend = 'mine'")
    run = pytester.runpytest_inprocess("-k", "earlier_ones or side_by_side or callers_own", "-p", "no:hypothesispytest")
    assert run.parseoutcomes().get("passed", 0) == passed


def test_files_that_a_build_only_points_to_are_copied_and_subfolders_are_kept(project, site):
    variant(
        site,
        """def build(self, job):
        (job.folder / "Sub").mkdir()
        for name in ("Sub/NO SUFFIX", "twin"):
            (job.folder / name).write_text("same")
        return [job.model, job.folder / "Sub/NO SUFFIX", job.folder / "twin"]
    def load(self, files):
        from onnx.reference import ReferenceEvaluator
        assert (files[0].name, files[0].with_name("Sub").joinpath("NO SUFFIX").read_text()) == ("model.onnx", "same")
        return lambda inputs: {"y": ReferenceEvaluator(str(files[0])).run(None, inputs)[0]}""",
    )
    tune(**COMMON, backend="mine").export("deploy")
    with load("deploy") as engine:
        assert engine(x=batch(0))["y"].shape == (8, 32)
    assert Path("model.onnx").read_bytes() == Path("deploy/model.onnx").read_bytes()


def test_a_model_in_the_backends_own_format_needs_no_onnx(project, site):
    variant(
        site,
        """formats = ("gain",)
    knobs = lambda self: {"-precision": ["full", "rough"]}
    def build(self, job):
        gain = json.loads(job.model.read_text())
        (job.folder / "e").write_text(str(round(gain) if job.route["-precision"] == "rough" else gain))
        return [job.folder / "e"]
    load = lambda self, files: lambda inputs: {"y": inputs["x"] * float(files[0].read_text())}""",
    )
    Path("model.gain").write_text("2.4")
    keywords = {"model": '"model.gain"', "backend": '"mine"', "routes": '"auto"', "tolerance": 'Tolerance("l1", 0.01)'}
    assert project.pinned(**keywords).statuses() == {"": "ok", "-precision=rough": "inaccurate"}
    Path("model.gain").write_text("3")
    project.run("--trt-replay").fails("moved")
    with pytest.raises(ValueError, match=r"mine cannot build from model.onnx\n\nGive a .gain file"):
        tune(**COMMON, backend="mine")


def test_a_module_reaches_a_backend_as_pt2(project, site):
    torch = pytest.importorskip("torch")
    variant(
        site,
        """formats = ("pt2",)
    build = lambda self, job: [job.model]
    def load(self, files):
        import torch
        module = torch.export.load(files[0]).module()
        return lambda inputs: module({name: torch.tensor(array) for name, array in inputs.items()})""",
    )
    data = [{"x": batch(0)}, {"x": batch(1, 3)}]
    result = tune(model=torch.nn.Linear(32, 4), data=data, tolerance=Tolerance("lInf", 1e-6), backend="mine")
    assert json.loads((result.export("deploy") / "pin.json").read_text())["engine_names"] == ["model.pt2"]


@pytest.fixture(autouse=True)
def forget_the_packages():
    yield
    for name in ("mine", "numpy_backend"):
        sys.modules.pop(name, None)
