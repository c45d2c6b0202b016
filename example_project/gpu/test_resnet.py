"""torchvision's ResNet-18 on TensorRT. Its weights are seeded, not trained, so that nothing is downloaded."""

import numpy as np
import pytest

from pytest_gpt import Tolerance

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")


def resnet():
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    return model


def images(seed, batch):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 3, 224, 224), dtype=np.float32)}


@pytest.mark.trt_tune(
    model=resnet,
    data=lambda: [images(0, 32), images(1, 32)],
    holdout=lambda: [images(2, 1), images(3, 8)],
    shapes={"x": ((1, 3, 224, 224), (32, 3, 224, 224), (32, 3, 224, 224))},
    # The exporter folds each convolution into its batch norm, and the node takes the latter's name.
    groups={"backbone": ["/bn1/*", "/relu/*", "/maxpool/*", "/layer*"], "head": ["/avgpool/*", "/fc/*"]},
    routes="-precision:backbone=[fp32|fp16|bf16] -precision:head=[fp32|fp16]",
    search="full",
    tolerance=Tolerance("cos", 1e-4),
    backend="tensorrt",
)
def test_resnet(trt_engine):
    assert trt_engine(images(4, 5))["output"].shape == (5, 1000)
