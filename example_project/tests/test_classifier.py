import pytest
import train

from pytest_gpt import Latency, Tolerance


@pytest.mark.trt_tune(
    model="../models/classifier.onnx",
    data=train.patients("tune"),
    holdout=train.patients("holdout"),
    groups={f"block{n}": f"/block{n}/*" for n in (1, 2, 3, 4)},
    routes="""
        -ort:intra_op_num_threads=1 -int8:reduce_range=on
        -precision:block1=[fp32|int8] -precision:block2=[fp32|int8]
        -precision:block3=[fp32|int8] -precision:block4=[fp32|int8]
    """,
    search="full",
    tolerance=Tolerance("lInf", 0.05),  # No probability may move by 5 points.
    latency=Latency(max_regression=0.05),
    backend="onnxruntime",
)
def test_classifier(trt_engine):
    features, labels = train.split()["holdout"]
    benign = trt_engine(features=features)["benign"][:, 0] > 0.5
    assert (benign == labels).mean() > 0.9
