import pytest
from gvr import routes


@pytest.fixture
def cramped(monkeypatch):
    """A buffer that barely holds k=512. No fixed input makes a good guess miss often, and with this nearly all do."""
    tier = routes.Tier("cramped", threads=128, blocks=1, capacity=544, reads_hint=True)
    monkeypatch.setattr(routes, "tier_for", lambda rows, width: tier)


@pytest.fixture
def switch(monkeypatch):
    """Sets GVR_DISABLE as if the process had started with it."""

    def set_to(value):
        monkeypatch.setenv("GVR_DISABLE", value)
        routes.switched_off.cache_clear()

    yield set_to
    routes.switched_off.cache_clear()
