"""An ONNX input that also has an initializer."""

import numpy as np
import pytest

from pytest_gpt import Tolerance, load, tune

from support import batch, parsed

MODEL = "g (float[n, 32] x, float[1] t = {2}) => (float[n, 32] y) { y = Div (x, t) }"


def test_it_is_an_input_while_the_samples_give_it_and_else_a_weight(project):
    project.model(parsed(MODEL))
    project.pinned(
        data='[{"x": support.batch(n), "t": [4.0 + n]} for n in range(4)]',
        tolerance='Tolerance("lInf", 1e-6)',
        body='assert (trt_engine(x=support.batch(0), t=[8.0])["y"] == support.batch(0) / 8).all()',
    )
    project.run().passes()
    project.declare(
        tolerance='Tolerance("lInf", 1e-6)',
        body='assert (trt_engine(x=support.batch(0))["y"] == support.batch(0) / 2).all()',
    )
    project.run().fails("weaker", "shapes t: 1/1/1 -> none")
    project.run("--trt-update", "--trt-accept").passes()


def test_a_loop_can_give_it(tmp_path):
    def run(engine, sample):
        return engine(x=sample["x"], t=np.full(1, 4, "f"))

    data = [{"x": batch(n)} for n in range(2)]
    result = tune(model=parsed(MODEL), run=run, data=data, tolerance=Tolerance("lInf", 1e-6), backend="onnxruntime")
    with load(result.export(tmp_path / "export")) as engine:
        assert (run(engine, data[0])["y"] == batch(0) / 4).all()


def test_samples_that_disagree_are_told_so():
    data = [{"x": batch(0)}, {"x": batch(1), "t": [4.0]}]
    with pytest.raises(ValueError, match=r'(?s)"t" has its default built in.*in every sample'):
        tune(model=parsed(MODEL), data=data, tolerance=Tolerance("lInf", 1e-6), backend="onnxruntime")
