import pytest

from pytest_gpt import Latency

from explain.planted import INT8, KEYWORDS, stack


@pytest.fixture
def real(lab):
    """The lab, on ONNX Runtime in this process."""
    lab.declare(**KEYWORDS, model=stack(), routes=INT8, latency=Latency(1.0))
    return lab
