import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from pytest_gpt import cli
from pytest_gpt.cli import init

from store.helpers import command
from support import mlp, model_of, parsed

ODD = 'a "b"\\\n{é}'


def mixed():
    """Token ids, a mask, an image, text and an awkward name; several kinds of output."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Mul", ["ids", "attention_mask"], ["kept"]),
        helper.make_node("ReduceMean", [ODD], ["score"], axes=[1, 2, 3], keepdims=0),
        helper.make_node("Identity", ["text"], ["echo"]),
    ]
    tokens, text = (TensorProto.INT64, ["batch", "length"]), (TensorProto.STRING, ["batch"])
    inputs = {"ids": tokens, "attention_mask": tokens, ODD: (TensorProto.FLOAT, ["batch", 3, "h", "w"]), "text": text}
    outputs = {"rows": (TensorProto.FLOAT, ["batch", "length", 4]), "score": (TensorProto.FLOAT, ["batch"])}
    table = np.random.default_rng(0).normal(size=(50, 4)).astype("f")
    return model_of(nodes, inputs, {**outputs, "kept": tokens, "echo": text}, {"table": table})


def first_sample(path):
    return next(runpy.run_path(path)["made_up_samples"]())


def test_the_first_test_pins_and_passes(project):
    for name in ("tox.ini", "test_guard.py"):
        (project.path / name).unlink()
    (project.path / "tests").mkdir()
    project.model(mixed(), "My 'é' [1].onnx")
    assert command("init", "My 'é' [1].onnx", "--json")["written"] == [
        "tests/test_my_e_1.py",
        "pytest.ini",
        ".gitattributes",
    ]
    sample = first_sample("tests/test_my_e_1.py")
    assert (sample["ids"].max(), sample["attention_mask"].min(), sample[ODD].shape) == (49, 1, (2, 3, 32, 32))
    project.run("--trt-update", "--trt-backend=onnxruntime").passes("1 pin written")
    project.run("--trt-backend=onnxruntime").passes()
    assert {rule["metric"] for rule in project.pin["matched"]["tolerance"]} == {"cos", "l0", "lInf"}


def test_real_samples_get_a_search(project):
    command("init", "model.onnx", "--data=data/*.npz", "--output=sub/test_first.py")
    run = project.run("sub", "--trt-tune", "--trt-backend=onnxruntime").passes()
    assert "-precision=int8" in run.statuses()


def test_a_shape_that_cannot_be_guessed_is_asked_for(project):
    project.model(parsed("g (float[n, m] x) => (float[7, 5] y) <int64[2] s = {7, 5}> { y = Reshape (x, s) }"))
    assert "--shape=" in command("init", "model.onnx", status=2)
    assert not (project.path / "test_model.py").exists()
    command("init", "model.onnx", "--shape=x=5x7")
    assert first_sample("test_model.py")["x"].shape == (5, 7)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.onnx"], "is not a file"),
        (["tox.ini"], "is not an ONNX file"),
        (["guard.onnx"], "test_guard.py exists"),
        (["model.onnx", "--data=absent/*"], "nothing is at"),
        (["model.onnx", "--shape=z=1"], 'no input "z"'),
        (["model.onnx", "--shape=x=2x3"], "takes (?, 32)"),
        (["model.onnx", "--shape=x=two"], "not a name and sizes"),
    ],
)
def test_bad_input_writes_nothing(project, arguments, words):
    project.model(mlp(), "guard.onnx")
    before = {path: path.read_bytes() for path in project.path.glob("*.*") if path.is_file()}
    assert words in command("init", *arguments, status=2)
    assert {path: path.read_bytes() for path in project.path.glob("*.*") if path.is_file()} == before


def test_advice_on_a_large_model_and_on_a_glob_that_the_shell_expanded(project, monkeypatch, capsys):
    assert "Git LFS" not in command("init", "model.onnx", "--output=test_small.py")
    monkeypatch.setattr(init, "LARGE_BYTES", 100)
    assert "Before the first commit, put it under Git LFS" in command("init", "model.onnx")
    with pytest.raises(SystemExit):
        cli.main(["init", "model.onnx", "--data", "data/0.npz", "data/1.npz"])
    assert "quote a glob" in capsys.readouterr().err


def test_the_first_test_and_the_readme_s_do_not_pass_where_the_plugin_is_not_loaded(project, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    project.source(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    command("init", "model.onnx", "--data=data")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.pytester.runpytest_subprocess().assert_outcomes(errors=2)
