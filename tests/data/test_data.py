import base64
import io
import json

import numpy as np
import onnx
import pytest
import safetensors.numpy

from pytest_gpt.core.problem import Problem
from pytest_gpt.data.signature import Tensor, fit

from support import ONE_THREAD, batch, mlp, parsed


def polygraphy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}


def same_data_in_each_form(project, forms):
    """Pin each form, and return their digests."""
    cases = ", ".join(f"pytest.param({n}, marks=pytest.mark.trt_tune(data={form}))" for n, form in enumerate(forms))
    project.source(f'@{project.marker(data=None)}\n@pytest.mark.parametrize("_", [{cases}])\ndef test_form(_): pass')
    project.run("--trt-update").passes(count=len(forms))
    return {json.loads(path.read_text())["matched"]["data"]["sha256"] for path in project.path.glob("trt_pins/*.json")}


def test_every_form_and_format_gives_the_same_samples(project):
    writers = {
        "npy": np.save,
        "npz": np.savez_compressed,
        "safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path, {"a": "b"}),
        "bin": lambda path, x: x.tofile(path),
    }
    for suffix, write in writers.items():
        (project.path / suffix).mkdir()
        (project.path / suffix / "README.md").touch()
        for index, number in enumerate((9, 10)):
            write(project.path / suffix / f"s{number}.{suffix}", batch(index))
    for index in range(2):
        folder = project.path / "zoo" / f"test_data_set_{index}"
        folder.mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(batch(index)), folder / "input_0.pb")
    (project.path / "inputs.json").write_text(json.dumps([{"x": polygraphy(batch(n))} for n in range(2)]), "utf-8-sig")
    forms = [
        *map(repr, [*writers, "zoo", "zoo/test_data_set_*", "npy/**/*.npy", "inputs.json", "data/[01].npz"]),
        '["data/0.npz", {"x": "bin/s10.bin"}]',
        "[support.batch(0), {'x': support.batch(1).tolist()}]",
        'lambda: ({"x": support.batch(n).astype(">f8")} for n in range(2))',
    ]
    assert len(same_data_in_each_form(project, forms)) == 1


def test_inputs_bind_by_name_in_any_order_and_width(project):
    project.model(parsed("g (int64[n] a, int64[n] b) => (int64[n] y) { y = Sub (a, b) }"))
    (project.path / "pair").mkdir()
    np.save(project.path / "pair" / "a.npy", [9, 8])
    np.array([1, 2]).tofile(project.path / "pair" / "b.bin")
    forms = ['{"a": [9, 8], "b": [1, 2]}', '{"b": np.int32([1, 2]), "a": np.int32([9, 8])}', '"pair"']
    assert len(same_data_in_each_form(project, forms)) == 1


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([2**31]), "int32"),
        (np.array([-1]), "uint64"),
        (np.array([2.0**24 + 1]), "float32"),
        (np.array([7e4]), "float16"),
    ],
)
def test_a_conversion_that_loses_something_is_refused(value, dtype):
    with pytest.raises(Problem, match=f"is {value.dtype}; the model takes {dtype}, which cannot hold"):
        fit(value, Tensor(np.dtype(dtype), None), "x")


def test_strings_booleans_and_bfloat16_are_compared_and_pinned(project):
    project.model(
        parsed(
            """g (string[n] s, float[n] x) => (string[n] t, bool[n] same) <string[1] a = {"é"}> {
                t = Identity (s)  same = Equal (s, a) }""",
            opset=19,
        )
    )
    body = 'assert trt_engine(s=["é"], x=[1])["same"].tolist() == [True]'
    project.pinned(body=body, data='{"s": ["é", "b"], "x": [1, 2]}')
    project.run().passes()
    project.declare(data='{"s": ["é"], "x": [1], "t": ["e"]}', tolerance='Tolerance("l0", 0.9)')
    project.run("--trt-tune", "--trt-pins=none").fails("inaccurate", "must match exactly", "t[0] is 'é', reference 'e'")
    project.model(parsed("g (bfloat16[n] x) => (bfloat16[n] y) { y = Identity (x) }"))
    project.declare('assert trt_engine(x=[1.5])["y"].astype(float) == 1.5', data='{"x": [1.5, 2.0]}')
    project.run("--trt-update", "--trt-pins=none").passes()


def test_an_output_that_is_no_tensor_is_refused_by_name(project):
    project.model(parsed("g (float[n, 32] x) => (seq(float[n, 32]) rows) { rows = SequenceConstruct (x) }"))
    project.run("--trt-update").fails("invalid", 'output "rows" is a sequence')


def test_an_output_whose_length_varies(project):
    project.model(parsed("g (float[n] x) => (int64[1, k] y) { y = NonZero (x) }"))
    project.pinned(data='[{"x": [0, 1, 1]}, {"x": [0, 0]}]', tolerance='Tolerance("lInf", 0.5)')
    project.declare(data='{"x": [0, 1, 1], "y": [[1]]}', tolerance='Tolerance("lInf", 0.5)')
    project.run("--trt-tune", "--trt-pins=none").fails("inaccurate", "has shape (1, 2), the reference (1, 1)")


def test_a_weight_listed_as_an_input_is_not_asked_for_under_any_route(project):
    model = mlp()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [32, 32]))
    project.model(model)
    project.declare(routes=repr(f"{ONE_THREAD} -precision=[fp32|fp16|int8]"), search='"fast"')
    assert set(project.run("--trt-tune").passes().statuses().values()) == {"ok"}


def test_three_shapes_at_most_are_timed(project):
    project.pinned(data="[support.batch(0, rows) for rows in (5, 1, 9, 2, 7, 5)]")
    assert list(project.pin["latency_ms"]) == ["1x32", "5x32", "9x32"]
    assert project.pin["matched"]["shapes"] == {"x": {"min": [1, 32], "opt": [5, 32], "max": [9, 32]}}


@pytest.mark.parametrize("names", [("input_{}", "output_{}"), ("{}_x", "{}_y")])
@pytest.mark.parametrize("data", ['"pairs"', '"pairs/*.npy"'])
def test_numbered_inputs_and_references_pair_up(project, names, data):
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Neg (x) }"))
    (project.path / "pairs").mkdir()
    for index, sign in enumerate((-1, 1)):
        np.save(project.path / "pairs" / names[0].format(index), batch(index))
        np.save(project.path / "pairs" / names[1].format(index), sign * batch(index))
    project.declare(data=data)
    project.run("--trt-tune").fails("inaccurate", "1 of 2 samples")
    np.save(project.path / "pairs" / names[1].format(7), batch(0))
    project.run("--trt-tune").fails("invalid")


def test_cos_on_one_number_is_called_out(project):
    project.model(parsed("g (float[n, 32] x) => (float[1, 1] y) { y = ReduceMax (x) }"))
    project.run("--trt-tune").passes('cos sees only the sign of "y"')
    project.declare(tolerance='[Tolerance("cos", 0.01), Tolerance("l1", 0.01)]')
    assert "only the sign" not in project.run("--trt-tune").passes().text
