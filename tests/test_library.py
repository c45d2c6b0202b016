"""`tune`, `load` and `pytest-gpt tune`."""

import gc
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from html import unescape
from pathlib import Path

import numpy as np
import onnx
import pytest

from pytest_gpt import GuardFailed, Latency, Tolerance, load, tune
from pytest_gpt.cli import main
from pytest_gpt.core import files
from pytest_gpt.store.pin_json import _seal

from support import ONE_THREAD, batch, endless, mlp

COMMON = {"model": "model.onnx", "data": "data/*.npz", "tolerance": Tolerance("cos", 0.01), "backend": "onnxruntime"}
ROUTES = f"{ONE_THREAD} -model=[slow|fast|wrong]"
COMMAND = ["tune", "model.onnx", "--data=data/*.npz", "--backend=onnxruntime", "--output=deploy"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    models = {"slow": mlp(delay=8), "fast": mlp(), "wrong": mlp(seed=1)}
    result = tune(**{**COMMON, "model": models, "data": [batch(0), batch(1)]}, routes=ROUTES)
    return result, result.export(tmp_path_factory.mktemp("tuned") / "deploy")


@pytest.fixture
def deploy(tuned, tmp_path):
    return Path(shutil.copytree(tuned[1], tmp_path / "deploy"))


def test_the_result_has_its_figures_a_summary_and_a_page(tuned):
    result, _ = tuned
    assert (result.route, result.backend, result.ratio) == (f"{ONE_THREAD} -model=fast", "onnxruntime", None)
    assert result.speedup > 2
    assert json.dumps([trial.status for trial in result.trials]) == '["ok", "ok", "inaccurate"]'
    assert all(words in str(result) for words in ("loss / limit", "-model=wrong", f"{result.speedup:.2f}x"))
    assert "Loss against latency" in unescape(result._repr_html_())
    with pytest.raises(ValueError, match="is in use, and was left as it is"):
        result.export(tuned[1])


def test_a_script_tunes_without_pytest_and_a_service_loads_without_onnx(project):
    first = """
import logging, os, signal, sys
sys.modules["pytest"] = None
import pytest_gpt
def state():
    return logging.root.handlers[:], logging.root.manager.disable, signal.getsignal(signal.SIGINT), {**os.environ}
before = state()
pytest_gpt.tune(
    model="model.onnx", data="data", tolerance=pytest_gpt.Tolerance("cos", 0.01), backend="onnxruntime",
    routes="-precision=int8 -ort:intra_op_num_threads=1",
).export("deploy")
assert state() == before"""
    second = """
import os, sys
sys.modules.update(dict.fromkeys(["pytest", "onnx", "torch", "google", "ml_dtypes", "openvino"]))
import numpy, pytest_gpt
with pytest_gpt.load("deploy") as engine:
    numpy.save("y.npy", engine(numpy.load("data/0.npz"))["y"])
    assert engine._runner.inner._session.get_session_options().intra_op_num_threads == 1"""
    for script in (first, second):
        subprocess.run([sys.executable, "-W", "error", "-c", script], check=True)
    body = "assert (trt_engine(x=support.batch(0))['y'] == np.load('y.npy')).all()\ntrt_result.export('again')"
    project.declare(body, routes=repr(f"-precision=int8 {ONE_THREAD}"))
    project.run("--trt-tune").passes()
    assert (project.stored(), files.sha256(Path("again/engine.onnx"))) == ({}, files.sha256(Path("deploy/engine.onnx")))


def test_a_result_leaves_no_files_behind(project, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = tune(**COMMON)
    assert len(list(tmp_path.glob("*/"))) >= 1
    del result
    gc.collect()
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(
    ("keywords", "verdict", "words"),
    [
        ({"routes": "-precision=int8", "tolerance": Tolerance("cos", 1e-12)}, "inaccurate", r"print\(error.result\)"),
        ({"latency": Latency(budget_ms=1e-5)}, "over-budget", "Widen routes="),
        ({"model": endless(), "data": {"x": batch(0), "y": batch(0)}, "timeout": 0.5}, "timeout", "with timeout=."),
    ],
)
def test_a_failure_has_its_verdict_and_advice_for_python(project, keywords, verdict, words):
    with pytest.raises(GuardFailed, match=words) as caught:
        tune(**{**COMMON, **keywords})
    failure = caught.value
    assert (isinstance(failure, AssertionError), failure.verdict) == (True, verdict)
    assert pickle.loads(pickle.dumps(failure)).result.trials == failure.result.trials != []
    assert not any(word in f"{failure}{failure.result}" for word in ("--trt", "pytest ", "⟨"))
    with pytest.raises(ValueError, match="no engine passed"):
        failure.result.export("deploy")
    assert not os.path.exists("deploy")


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"model": "nowhere.onnx"}, "starts at the working folder"),
        ({"tolerance": None}, r'Add tolerance=Tolerance\("cos", 0.01\) to the call.$'),
        ({"backend": "onxruntime"}, "Did you mean onnxruntime"),
        ({"engine": "model.onnx", "routes": "auto"}, "cannot be combined"),
        ({"budget": 0}, "seconds above 0"),
        ({"timeout": "1"}, "number of seconds"),
        ({"tolerances": 1}, "unexpected keyword"),
    ],
)
def test_a_bad_argument(project, keywords, words):
    with pytest.raises((ValueError, TypeError), match=words):
        tune(**{**COMMON, **keywords})


def reseal(folder, change):
    pin = json.loads((folder / "pin.json").read_text())
    change(pin)
    (folder / "pin.json").write_text(json.dumps({**pin, "seal": _seal(pin)}))
    (folder / "SHA256SUMS").write_text(f"{files.sha256(folder / 'pin.json')}  pin.json\n")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "engine.onnx").unlink(), "engine.onnx is missing"),
        (lambda folder: os.truncate(folder / "engine.onnx", 99), "engine.onnx is truncated: 99 of"),
        (lambda folder: onnx.save(mlp(scale=9, delay=1), folder / "engine.onnx"), "engine.onnx has changed"),
        (lambda folder: (folder / "SHA256SUMS").unlink(), "SHA256SUMS is missing"),
        (lambda folder: (folder / "pin.json").write_text("{}"), "pin.json has changed"),
        (lambda folder: [(folder / name).unlink() for name in ("pin.json", "SHA256SUMS")], "is not an export"),
        (shutil.rmtree, "does not exist"),
        (lambda folder: reseal(folder, lambda pin: pin.update(format=99)), "from a newer pytest-gpt"),
        (lambda folder: reseal(folder, lambda pin: pin.update(engine_names=["../x"])), "cannot be named"),
        (lambda folder: reseal(folder, lambda pin: pin["matched"]["platform"].update(target="z")), "is for z, and"),
        (lambda folder: reseal(folder, lambda pin: pin["matched"]["platform"].update(backend="z")), "not installed"),
    ],
)
def test_a_damaged_or_foreign_export_is_refused(deploy, damage, words):
    damage(deploy)
    with pytest.raises(ValueError, match=words) as caught:
        load(deploy)
    assert "--trt" not in str(caught.value)


def test_another_runtime_version_is_a_warning(deploy):
    reseal(deploy, lambda pin: pin["matched"]["platform"].update(runtime="onnxruntime 1.0"))
    with pytest.warns(UserWarning, match="checked with onnxruntime 1.0, and runs with"), load(deploy) as engine:
        assert engine(x=batch(0))["y"].shape == (8, 32)


def test_a_loaded_engine_is_called_like_trt_engine(deploy):
    with load(deploy) as engine:
        assert np.array_equal(engine({"x": batch(0).tolist()})["y"], engine(x=batch(0))["y"])
        with pytest.raises(TypeError, match="by name"):
            engine(batch(0))
        with pytest.raises(ValueError, match=r"add the batch axis"):
            engine(x=batch(0)[0])
        with pytest.raises(ValueError, match='no input or output "z"'):
            engine(z=batch(0))
    with pytest.raises(ValueError, match="is closed"):
        engine(x=batch(0))


def test_an_engine_says_what_it_takes_and_gives(deploy):
    with load(deploy) as engine:
        tensors = {**engine.inputs, **engine.outputs}
    assert {name: (one.dtype, one.shape) for name, one in tensors.items()} == dict.fromkeys("xy", ("f4", (None, 32)))


def test_outputs_on_a_cpu_device_are_dlpack_arrays(deploy):
    with load(deploy, outputs="device") as engine, load(deploy) as usual:
        assert np.array_equal(np.from_dlpack(engine(x=batch(0))["y"]), usual(x=batch(0))["y"])
    with pytest.raises(ValueError, match='outputs must be "numpy" or "device", not'):
        load(deploy, outputs="cuda")


def test_the_command_exports_its_winner(project, capsys):
    assert main([*COMMAND, "--tolerance=COS:0.01", "--budget=1e-9", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["ok"], list(document["files"])) == (True, ["engine.onnx", "requirements.txt", "pin.json"])
    assert document["guard"]["warnings"][0].startswith("--budget cut the search after 1 of")
    with load("deploy") as engine:
        assert engine(x=batch(0))["y"].shape == (8, 32)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--tolerance=cos:1e-12", "--routes=-precision=int8"], 1, "inaccurate: no route passes"),
        (["--tolerance=0.01"], 2, "Write it as in --tolerance=cos:0.01"),
        (["--tolerance=cosine:0.01"], 2, "Did you mean cos?"),
        (["--tolerance=cos:0.01", "--output=model.onnx/x"], 2, "cannot be made"),
        (["--tolerance=cos:0.01", "--output=data"], 2, "data is in use"),
        (["--tolerance=cos:0.01", "--engine=model.onnx", "--routes=auto"], 2, "--engine= and --routes= cannot be"),
    ],
)
def test_a_command_that_fails_writes_nothing(project, capsys, arguments, status, words):
    assert main([*COMMAND, *arguments]) == status
    said = "".join(capsys.readouterr())
    assert (words in said, "--trt" in said, os.path.exists("deploy")) == (True, False, False)


@pytest.mark.parametrize("chosen", [None, "0"])
def test_telemetry_is_off_wherever_we_start_a_runtime_unless_the_user_chose(project, monkeypatch, chosen):
    hook = """
import os, sys
def note(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(*map(os.environ.get, ["ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"]), file=open("seen", "a"))
        os.putenv("ORT_DISABLE_TELEMETRY", "1")  # So that this test sends nothing, whatever it finds.
sys.addaudithook(note)"""
    (project.path / "sitecustomize.py").write_text(hook)
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    environment |= {"PYTHONPATH": str(project.path), **({"ORT_DISABLE_TELEMETRY": chosen} if chosen else {})}
    arguments = [*COMMAND, "--tolerance=cos:0.01", "--budget=1e-9"]
    script = f"from pytest_gpt import cli, load; cli.main({arguments}); load('deploy')"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True)
    assert Path("seen").read_text().splitlines() == [f"{chosen or 1} 1"] * 2


def test_a_store_mutes_its_clients_and_no_other_logger(tmp_path, caplog):
    pytest.importorskip("fsspec")
    from pytest_gpt.store.remote import Remote

    def send(system, path):
        for name in ("botocore.auth", "my.service"):
            logging.getLogger(name).debug("from %s", name)
        system.pipe_file(path, b"")

    caplog.set_level(logging.DEBUG)
    logging.getLogger("botocore.auth").setLevel(logging.DEBUG)
    Remote(str(tmp_path), tmp_path)._upload("name", send)
    assert ("from my.service" in caplog.text, "botocore" in caplog.text) == (True, False)
    assert logging.getLogger("botocore.auth").level == logging.DEBUG
    logging.getLogger("botocore.auth").setLevel(logging.NOTSET)
