import numpy as np
import pytest

from pytest_gpt import Latency, Part, Score, Throughput, Tolerance

ONE_THREAD = "-ort:intra_op_num_threads=1"
# No machine is too slow or too noisy for these limits.
WIDE = Latency(max_regression=1.0)
MINUTE_MS = 60_000


def rows(count, start=0):
    """Small multiples of 1/8, which every machine computes alike."""
    numbers = np.arange(start, start + count * 16).reshape(count, 16)
    return ((numbers * numbers % 23 - 11) / 8).astype("float32")


LABELS = [6, 7, 1, 3, 4, 8, 5, 5, 7, 10, 3, 3, 5, 1, 3, 1, 12, 3, 1, 0, 3, 14, 6, 6]
SAMPLES = [{"x": rows(4, start=3)}, {"x": rows(8, start=100)}]
LABELLED = [{"x": rows(24), "label": LABELS}]
PROMPTS = [{"x": rows(2), "steps": 3}, {"x": rows(3, start=50), "steps": 5}]
SEQUENCES = [{"x": rows(6).reshape(2, 3, 16)}, {"x": rows(15, start=7).reshape(3, 5, 16)}]


def generate(engines, sample):
    cache = engines["encoder"](x=sample["x"])["y"]
    for _ in range(sample["steps"]):
        cache = engines["decoder"](cache=cache)["longer"]
    return {"states": cache}


def is_short(inputs):
    return len(inputs["cache"]) < 4


def accuracy(truth, predicted):
    return float(np.mean(np.array(truth) == np.array(predicted)))


def label(outputs, sample):
    return outputs["y"].argmax(-1)


def module():
    torch = pytest.importorskip("torch")
    made = torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.Tanh())
    with torch.no_grad():
        made[0].weight.copy_(torch.from_numpy(rows(4, start=9)) / 4)
        made[0].bias.zero_()
    return made


def lowest_first(scores, k):
    return np.argsort(-scores, kind="stable")[:, :k]


@pytest.mark.trt_tune(
    parts={
        "encoder": "model.onnx",
        "decoder": Part("decoder.onnx", routes=f"{ONE_THREAD} -ort:enable_mem_pattern=off"),
    },
    run=generate,
    data=PROMPTS,
    routes=ONE_THREAD,
    tolerance=Tolerance("lInf", 0.001),
    latency=[WIDE, Latency(budget_ms=MINUTE_MS, max_regression=1.0, part="decoder", when=is_short, name="first steps")],
    backend="onnxruntime",
)
def test_loop():
    pass


@pytest.mark.trt_tune(
    model="model.onnx",
    data=LABELLED,
    routes=ONE_THREAD,
    tolerance=Score(accuracy, on=label, truth="label", max_drop=0.1),
    latency=WIDE,
    throughput=Throughput(clients=2, min_per_second=0.01, max_regression=1.0),
    backend="onnxruntime",
)
def test_score():
    pass


@pytest.mark.trt_tune(
    model="model.onnx",
    engine="own.onnx",
    data=SAMPLES,
    tolerance=Tolerance("lInf", 0.01),
    latency=WIDE,
    backend="onnxruntime",
)
def test_own():
    pass


@pytest.mark.trt_tune(
    model="model.onnx",
    data=SAMPLES,
    holdout=[{"x": rows(6, start=200)}],
    routes=f"{ONE_THREAD} -precision=int8",
    tolerance=Tolerance("cos", 0.05),
    latency=WIDE,
    determinism="repeat",
    backend="onnxruntime",
)
def test_int8():
    pass


@pytest.mark.trt_tune(
    model="model.onnx",
    data=SAMPLES,
    routes="-openvino:INFERENCE_NUM_THREADS=1",
    tolerance=Tolerance("lInf", 0.001),
    latency=WIDE,
    backend="openvino",
)
def test_openvino():
    pass


@pytest.mark.trt_tune(
    model=module,
    data=SEQUENCES,
    routes=ONE_THREAD,
    tolerance=Tolerance("lInf", 0.001),
    latency=WIDE,
    backend="onnxruntime",
)
def test_module():
    pass


@pytest.mark.trt_topk(k=3, pin=True, nan="forbid", only="plateau", max_width=64)
def test_kernel(topk_case):
    topk_case.check(lowest_first)
