import numpy as np
import pytest

from pytest_gpt import Latency, Tolerance

COMMON = {"data": "data", "latency": Latency(max_regression=1.0), "backend": "onnxruntime"}


def worst_relative(output, reference, floor=1.0):
    return float(np.max(np.abs(output - reference) / np.maximum(np.abs(reference), floor)))


def first_columns(outputs, inputs):
    return outputs["y"][:, :4]


def module():
    torch = pytest.importorskip("torch")
    made = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh())
    with torch.no_grad():
        made[0].weight.copy_(torch.arange(256).reshape(8, 32) % 7 / 16 - 0.25)
        made[0].bias.zero_()
    return made


@pytest.mark.trt_tune(
    model="model.onnx",
    routes="-ort:intra_op_num_threads=1 -ort:enable_mem_pattern=off",
    tolerance=[Tolerance(worst_relative, 0.01), Tolerance("lInf", 0.01, on=first_columns)],
    **COMMON,
)
def test_custom_metrics():
    pass


@pytest.mark.trt_tune(model=module, routes="-ort:intra_op_num_threads=1", tolerance=Tolerance("cos", 0.001), **COMMON)
def test_module():
    pass


@pytest.mark.trt_topk(k=3, pin=True, nan="forbid", only="plateau", max_width=64)
def test_kernel(topk_case):
    topk_case.check(lambda scores, k: np.argsort(-scores, kind="stable")[:, :k])
