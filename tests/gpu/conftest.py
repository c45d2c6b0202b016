from contextlib import suppress

import pytest

from pytest_gpt.backends.protocol import Unavailable

from support import runtime


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """This also imports the native modules before pytester takes its snapshot of them."""
    try:
        platform = runtime("tensorrt").device().platform
    except Unavailable as error:
        pytest.skip(f"needs TensorRT on a GPU: {error}")
    with suppress(ImportError):
        import torch  # noqa: F401
    return platform
