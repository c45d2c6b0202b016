"""A pipeline of two ONNX files, as a user runs it: on ONNX Runtime, under pytest and the command."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import load
from pytest_gpt.cli import main
from pytest_gpt.core import plain_values

from support import ONE_THREAD, batch, mlp

PIPELINE = """
from pytest_gpt import Part, Score

def pipeline(engines, sample):
    x = engines["encoder"](x=sample["x"])["y"]
    for _ in range(3):
        x = engines["decoder"](x=x)["y"]
    return {"x": x}
"""


def test_parts_are_calibrated_pinned_exported_and_raced(project):
    project.model(mlp(seed=1), "decoder.onnx")
    project.pinned(
        body='assert sorted(trt_engine) == ["decoder", "encoder"] and pipeline(trt_engine, {"x": support.batch(0)})',
        prelude=PIPELINE,
        model=None,
        parts='{"encoder": Part("model.onnx", routes="-precision=int8 -int8:mode=static"), "decoder": "decoder.onnx"}',
        run="pipeline",
        tolerance='Tolerance("cos", 0.1)',
        latency='Latency(1.0, part="decoder")',
    )
    assert project.pin["route"] == f"decoder:{ONE_THREAD} encoder:-precision=int8 encoder:-int8:mode=static"
    assert 1e-6 < project.run().passes().guard["loss"] < 0.1
    assert [main(words) for words in (["verify"], ["show", "test_model"], ["export", "test_model", "out"])] == [0] * 3
    with load("out") as engines, load("out/decoder") as decoder:
        np.testing.assert_array_equal(engines["decoder"](x=batch(0))["y"], decoder(x=batch(0))["y"])
    project.model(mlp(seed=1, delay=4), "decoder.onnx")
    project.run("--trt-replay").fails("slower", "decoder: the time over the pinned engine's is")


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
arrays = st.lists(st.integers(0, 9)).map(lambda items: np.array(items, "i2")) | st.integers(0, 9).map(np.float32)
nests = st.recursive(
    leaves | arrays, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(leaves, inner), max_leaves=6
)


@given(nests)
def test_any_nest_comes_back_with_its_types(value):
    assert repr(plain_values.from_text(plain_values.to_text(value))) == repr(value)
    assert repr(plain_values.for_user(plain_values.as_rows([value, None]))) == repr([value, None])


def test_a_string_that_only_starts_like_an_encoded_row_stays_a_string():
    cut_off = plain_values.as_rows([[1, 2]])[0][:-1]
    assert plain_values.for_user(np.array([cut_off], object)).tolist() == [cut_off]
