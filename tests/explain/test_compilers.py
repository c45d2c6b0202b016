"""The profilers of compilers. A real Inductor package waits for PYTEST_GPT_BUILD_PACKAGES=1, and TensorRT for a GPU."""

import os

import numpy as np
import pytest

from pytest_gpt import Tolerance, tune
from pytest_gpt.backends.protocol import Unavailable

from support import runtime


@pytest.mark.skipif(not os.environ.get("PYTEST_GPT_BUILD_PACKAGES"), reason="set PYTEST_GPT_BUILD_PACKAGES=1")
@pytest.mark.parametrize(
    ("backend", "routes"), [("inductor-cpu", "-inductor:cpp.enable_kernel_profile=on"), ("inductor-cuda", None)]
)
def test_a_packages_kernels_are_matched_to_their_modules(backend, routes):
    torch = pytest.importorskip("torch")
    try:
        runtime(backend).device()
    except Unavailable as error:
        pytest.skip(f"{backend} is not available: {error}")
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(32, 1024), torch.nn.GELU(), linear(1024, 1024), torch.nn.ReLU(), linear(1024, 8))
    data = {"input": np.random.default_rng(0).normal(size=(512, 32)).astype("f")}
    found = tune(model=model, data=data, tolerance=Tolerance("cos", 1e-3), backend=backend, routes=routes).explain()
    assert found.operators[0].layer == "2", found
    assert {row.layer for row in found.operators} == {"0", "2", "4"}, found
