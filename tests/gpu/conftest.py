import pytest

from pytest_gpt import backends
from pytest_gpt.backends.protocol import Unavailable


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """This also imports the native modules before pytester takes its snapshot of them."""
    try:
        return backends.get("tensorrt").device().platform
    except Unavailable as error:
        pytest.skip(f"needs TensorRT on a GPU: {error}")
