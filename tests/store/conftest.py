import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_GPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
