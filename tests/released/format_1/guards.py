import numpy as np
import pytest

from pytest_gpt import Latency, Tolerance


def pooled(outputs, inputs):
    return outputs["y"].mean(axis=0)


@pytest.mark.trt_tune(
    model="model.onnx",
    data="data",
    holdout="holdout.npz",
    groups={"second": "/second/*"},
    routes="-ort:intra_op_num_threads=1 -precision:second=int8 -int8:reduce_range=on",
    search="full",
    shapes={"x": ((1, 32), (2, 32), (2, 32))},
    tolerance=[Tolerance("lInf", 0.2), Tolerance("cos", 0.01, on=pooled)],
    latency=Latency(max_regression=1.0),
    max_engine_mb=1,
    backend="onnxruntime",
)
def test_model(trt_engine, trt_result):
    assert trt_engine(x=np.ones((1, 32), "f"))["y"].shape == (1, 32)
    assert "int8" in trt_result.route


def stable(scores, k):
    return np.argsort(-scores, kind="stable")[:, :k]


@pytest.mark.trt_topk(k=2, pin=True, nan="forbid", only="plateau", max_width=64)
def test_kernel(topk_case):
    topk_case.check(stable)
