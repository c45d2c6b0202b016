import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from pytest_gpt import Tolerance, cli, tune
from pytest_gpt.cli import first_tolerance, init
from pytest_gpt.models.onnx import onnx_files

from store.helpers import command
from support import batch, mlp, model_of, parsed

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
    assert {rule["metric"] for rule in project.pin["matched"]["tolerance"]} == {"cos", "lInf"}


def test_real_samples_get_a_search(project):
    command("init", "model.onnx", "--data=data/*.npz", "--output=sub/test_first.py")
    assert 'routes="auto"' in Path("sub/test_first.py").read_text()
    project.run("sub", "--trt-tune", "--trt-budget=0.001", "--trt-backend=onnxruntime").passes()


def head(ending, width, weight):
    shapes = {"x": (TensorProto.FLOAT, ["n", 32])}, {"y": (TensorProto.FLOAT, ["n", width])}
    mask = np.where(np.arange(width) % 2, -10_000, 0).astype("f")
    last = helper.make_node(ending, ["logits", "mask"] if ending == "Add" else ["logits"], ["y"])
    return model_of([helper.make_node("MatMul", ["x", "w"], ["logits"]), last], *shapes, {"w": weight, "mask": mask})


@pytest.mark.parametrize(
    ("ending", "width", "classes"),
    [("Softmax", 20, 3), ("Softmax", 20, 1), ("Add", 20, 3), ("Identity", 1, 3)],
    ids=["probabilities, sorted by class", "of one class", "logits under a mask", "a single score"],
)
def test_sound_int8_meets_the_first_tolerance_and_broken_outputs_do_not(tmp_path, ending, width, classes):
    centres = batch(0, 20)
    model = head(ending, width, centres.T[:, :width].copy())
    onnx.save(model, tmp_path / "model.onnx")
    samples = [{"x": centres[n // 8 % classes] + batch(n + 1, 1) / 3} for n in range(24)]
    (line,) = first_tolerance.lines(tmp_path / "model.onnx", onnx_files.signature(model, ""), samples)
    keywords = eval(f"dict({line})", {"Tolerance": Tolerance})
    result = tune(model=model, data=samples, routes="-precision=int8", backend="onnxruntime", **keywords)
    # Where every answer is the same, no tolerance can tell a constant engine from a right one.
    assert any("blind" in warning for warning in result.warnings) == (classes == 1)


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
