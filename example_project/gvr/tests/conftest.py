import numpy as np
import pytest
from gvr import routes


@pytest.fixture
def cramped(monkeypatch):
    """A buffer that barely holds k=512. No fixed input makes a good guess miss often, and with this nearly all do."""
    tier = routes.Tier("cramped", threads=128, blocks=1, capacity=544, reads_hint=True)
    monkeypatch.setattr(routes, "tier_for", lambda rows, width: tier)


@pytest.fixture(params=[(2, 1), (1, 4), (3, 4)], ids="next_n={0[0]},ratio={0[1]}".format)
def decoding(request):
    """Options, the requests' lengths, and the columns that each of their rows must see in a width of 20,000."""
    next_n, ratio = request.param
    columns = [0, 1, 511, 512, 513, 8192, 8193, 12_345, 20_000]
    lengths = [-(2**31), -1, 2**31 - 1] + [count * ratio + extra for count in columns for extra in range(ratio + 1)]
    seen = [(length - next_n + row + 1) // ratio for length in lengths for row in range(next_n)]
    return {"next_n": next_n, "compress_ratio": ratio}, np.array(lengths, np.int32), np.clip(seen, 0, 20_000)


@pytest.fixture
def switch(monkeypatch):
    """Sets GVR_DISABLE as if the process had started with it."""

    def set_to(value):
        monkeypatch.setenv("GVR_DISABLE", value)
        routes.switched_off.cache_clear()

    yield set_to
    routes.switched_off.cache_clear()
