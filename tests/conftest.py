import os

import hypothesis
import pytest

from pytest_gpt.backends import registry

os.environ.update({**registry.NO_TELEMETRY, **os.environ})  # Before any test imports a runtime.
pytest.register_assert_rewrite("support", "fake")

# pytester forgets the modules that a run imported, and native ones cannot be imported twice.
import pytest_gpt.api  # noqa: E402
import pytest_gpt.backends.ort.runner  # noqa: E402
import pytest_gpt.hooks.guarded  # noqa: E402
import pytest_gpt.measure.cluster  # noqa: E402, F401

import fake  # noqa: E402
from support import Project  # noqa: E402

registry.ours()

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """One for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["PYTEST_GPT_CACHE"] = str(shared / "cache")


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's project, with a small model and four samples."""
    for name in ("CI", "GITHUB_ACTIONS", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:anyio -p no:huggingface_hub")  # They would slow every start.
    return Project(pytester)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A guard on the scripted backend, with no pytest and no process of its own."""
    monkeypatch.setattr(registry, "entries", lambda: [registry.Entry(*entry) for entry in registry.OURS.items()])
    monkeypatch.setitem(registry.OURS, "fake", "fake:FakeBackend")
    monkeypatch.setattr("pytest_gpt.worker.client.Process", fake.InProcess)
    monkeypatch.setattr("pytest_gpt.measure.served_sources.prepare", fake.ScriptedSource.of)
    return fake.Lab(tmp_path)
