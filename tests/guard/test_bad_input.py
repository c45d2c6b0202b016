import pickle

import numpy as np
import pytest

from support import batch, mlp, parsed

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"

CASES = {
    "no model": ({"model": None}, "no model is declared", "trt_model"),
    "missing model": ({"model": '"nope.onnx"'}, "nope.onnx does not exist", "test file's folder"),
    "folder as model": ({"model": '"data"'}, "data cannot be read"),
    "not a model": ({"model": "3"}, "a int is not a model"),
    "corrupt model": ({"model": '"corrupt.onnx"'}, "corrupt.onnx is corrupt", "Export the model again"),
    "empty model": ({"model": '"empty.onnx"'}, "empty.onnx is empty or cut short"),
    "unloadable model": ({"model": '"unloadable.onnx"'}, "cannot load unloadable.onnx", "NoSuchOperator"),
    "model function raises": ({"model": "lambda: 1 / 0"}, "raised ZeroDivisionError", "test_guard.py:"),
    "no data": ({"data": None}, "no data is declared"),
    "empty list": ({"data": "[]"}, "no samples in a list"),
    "empty holdout": ({"holdout": "[]"}, "holdout: there are no samples"),
    "empty glob": ({"data": '"data/*.npy"'}, "no file matches data/*.npy"),
    "used generator": ({"data": "iter([])"}, "another test may have used it up"),
    "wrong name": ({"data": '{"X1": support.batch(0)}'}, 'no input or output "X1"', "Use one of: x"),
    "missing input": ({"data": '{"y": support.batch(0)}'}, 'input "x" is missing'),
    "wrong rank": ({"data": '{"x": support.batch(0)[0]}'}, "has shape (32,); the model takes (?, 32)", "batch axis"),
    "wrong width": ({"data": '{"x": support.batch(0)[:, :5]}'}, "has shape (8, 5)"),
    "wrong dtype": ({"data": '{"x": np.ones((1, 32), "int64")}'}, 'input "x" is int64; the model takes float32'),
    "overflow": ({"data": '{"x": np.full((1, 32), 1e300)}'}, "cannot hold its value 1e+300"),
    "pickle": ({"data": '"samples.pkl"'}, "is pickled", "numpy.savez"),
    "pickle in npz": ({"data": '"objects.npz"'}, "holds pickled objects"),
    "corrupt data": ({"data": '"corrupt.npz"'}, "corrupt.npz is not a valid .npz file"),
    "NaN computed": ({"data": '{"x": support.batch(0) * np.nan}'}, 'reference for output "y" has NaN at sample 0'),
    "NaN supplied": ({"data": '{"x": support.batch(0), "y": support.batch(0) * np.nan}'}, "has NaN"),
    "no tolerance": ({"tolerance": None}, "no tolerance is declared", 'Tolerance("cos", 0.01)'),
    "empty tolerance": ({"tolerance": "[]"}, "no tolerance is declared"),
    "bare number": ({"tolerance": "0.01"}, "0.01 is not a Tolerance"),
    "toothless": ({"tolerance": 'Tolerance("lInf", 1000)'}, "guards nothing", "Lower the threshold"),
    "toothless view": ({"tolerance": 'Tolerance("cos", 0.1, on=lambda out, feed: feed["x"])'}, "guards nothing"),
    "view raises": ({"tolerance": 'Tolerance("cos", 0.1, on=lambda out, feed: out["z"])'}, "raised KeyError"),
    "metric raises": ({"tolerance": "Tolerance(lambda a, r: 1 / 0, 0.1)"}, "raised ZeroDivisionError"),
    "metric returns nothing": ({"tolerance": "Tolerance(lambda a, r: None, 0.1)"}, "returned None", "one number"),
    "metric returns an array": ({"tolerance": "Tolerance(lambda a, r: a - r, 0.1)"}, "one number"),
    "pairs": ({"data": "[(support.batch(0), support.batch(1))]"}, "a tuple of 2 values", "as a dict"),
    "one pair": ({"data": "(support.batch(0), support.batch(1))"}, "a tuple of 2 values"),
    "unknown home": ({"model": '"~nobody-at-all/m.onnx"'}, "does not exist"),
    "other output": ({"tolerance": '{"z": Tolerance("cos", 0.1)}'}, 'no output "z"'),
    "latency": ({"latency": "0.05"}, "is not a Latency"),
    "malformed": ({"routes": '"-precision=[fp32|int8"'}, "unpaired bracket", "-name=[a|b]"),
    "unknown knob": ({"routes": '"-ort:intra_op_threads=1"'}, "Did you mean -ort:intra_op_num_threads?"),
    "native knob": ({"routes": '"-precison=int8"'}, "no database of build routes", "Did you mean -precision?"),
    "TensorRT's knob": ({"routes": '"-builder:tiling=2"'}, "onnxruntime has no knob -builder:tiling"),
    "unknown value": ({"routes": '"-precision=[fp32|int2]"'}, "does not take int2", "fp32, fp16, bf16, int8"),
    "unknown variant": ({"routes": '"-model=small"'}, "-model does not take small"),
    "unknown group": ({"routes": '"-precision:ffn=int8"'}, "groups= does not declare"),
    "other backend's routes": ({"routes": '{"tensorrt": "-a=1"}'}, "no entry for onnxruntime"),
    "module name": ({"groups": '{"g": "model.first"}'}, '"g" matches no node', "/first/Gemm"),
    "no node names": ({"model": '"nameless.onnx"', "groups": '{"g": "*"}'}, "have no names"),
    "overlap": ({"groups": '{"a": "/first/*", "b": "*Gemm"}'}, "share the node /first/Gemm"),
    "search": ({"search": '"ful"'}, "Did you mean full?"),
    "backend": ({"backend": '"onnx"'}, "there is no backend 'onnx'"),
    "keyword": ({"tolerence": "1"}, "no keyword tolerence", "Did you mean tolerance?"),
    "outside shapes": ({"shapes": '{"x": ((1, 32), (2, 32), (4, 32))}'}, "outside the declared 1x32/2x32/4x32"),
    "one shape": ({"shapes": '{"x": (8, 32)}'}, "not (min, opt, max)"),
    "fixed axis": ({"shapes": '{"x": ((1, 8), (8, 32), (8, 32))}'}, "Only a free axis can vary"),
}


def test_each_bad_declaration_names_its_cause_and_fix(project):
    (project.path / "corrupt.onnx").write_bytes(mlp().SerializeToString()[:999])
    (project.path / "empty.onnx").touch()
    (project.path / "corrupt.npz").write_bytes(b"PK junk")
    (project.path / "samples.pkl").write_bytes(pickle.dumps([{"x": batch(0)}]))
    np.savez(project.path / "objects.npz", x=np.array([{}]))
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = NoSuchOperator (x) }"), "unloadable.onnx")
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Relu (x) }"), "nameless.onnx")
    cases = ", ".join(
        f"pytest.param(0, id={name!r}, marks={project.marker(**case[0])})" for name, case in CASES.items()
    )
    project.source(f'@pytest.mark.parametrize("_", [{cases}])\ndef test_bad(_): pass')

    run = project.run("--trt-update").says()
    run.result.assert_outcomes(failed=len(CASES))
    assert "pytest_gpt/" not in run.text
    assert project.stored() == {}
    unsaid = {}
    for guard in run.guards:
        name = guard["test"].partition("[")[2][:-1]
        assert guard["next_steps"] or "test_guard.py:" in guard["message"], name
        text = " ".join([guard["message"], *guard["next_steps"]])
        if guard["verdict"] != "invalid" or not all(words in text for words in CASES[name][1:]):
            unsaid[name] = text
    assert unsaid == {}


def test_a_huge_full_search_is_refused_with_its_count_unless_the_limit_is_raised(project):
    groups = {f"g{n}": f"/delay/MatMul_{n}" for n in range(30)}
    project.model(mlp(delay=30))
    project.declare(
        groups=groups, routes=repr(" ".join(f"-precision:{g}=[fp32|int8]" for g in groups)), search='"full"'
    )
    project.run("--trt-update").fails("invalid", "1,073,741,824 routes, over the limit of 10,000", "--trt-max-routes")
    project.declare(routes='"-precision=[fp32|fp16|int8]"', search='"full"')
    project.ini("trt_max_routes = 2")
    project.run("--trt-dry-run").fails("invalid", "3 routes")
    project.run("--trt-dry-run", "--trt-max-routes=3").skips("dry-run")


@pytest.mark.parametrize(
    "victim", ["model.onnx", "weights.bin", "data/1.npz", "trt_pins/engines/*", "trt_pins/references/*"]
)
def test_a_git_lfs_pointer_is_named_and_never_pinned_over(project, victim):
    project.model(mlp(), save_as_external_data=True, location="weights.bin")
    project.pinned()
    (path,) = project.path.glob(victim)
    path.write_bytes(LFS_POINTER)
    before = project.stored()
    for flags in ([], ["--trt-update", "--trt-accept"]):
        assert "stale" not in project.run(*flags).fails("invalid", path.name, "Git LFS pointer", "git lfs pull").text
    assert project.stored() == before
