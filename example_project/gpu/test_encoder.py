"""A 4-layer transformer encoder on TensorRT. Its weights are seeded, not trained."""

import numpy as np
import pytest

from pytest_gpt import Tolerance

torch = pytest.importorskip("torch")


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.TransformerEncoderLayer(384, nhead=6, dim_feedforward=1536, batch_first=True) for _ in range(4)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def encoder():
    torch.manual_seed(0)
    model = Encoder()
    return model


def tokens(seed, batch):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 128, 384), dtype=np.float32)}


@pytest.mark.trt_tune(
    model=encoder,
    data=lambda: [tokens(0, 32), tokens(1, 32)],
    holdout=lambda: [tokens(2, 1), tokens(3, 8)],
    shapes={"x": ((1, 128, 384), (32, 128, 384), (32, 128, 384))},
    groups={"attention": "*/self_attn/*", "rest": ["*/linear?/*", "*/norm?/*", "/layers.?/[A-Z]*"]},
    routes="-precision:attention=[fp32|fp16|bf16] -precision:rest=[fp32|fp16]",
    search="full",
    tolerance=[Tolerance("cos", 1e-4), Tolerance("lInf", 0.1)],
    backend="tensorrt",
)
def test_encoder(trt_engine):
    on_the_gpu = torch.from_numpy(tokens(4, 5)["x"]).cuda()
    assert trt_engine(x=on_the_gpu)["output"].shape == (5, 128, 384)
