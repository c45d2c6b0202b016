import hypothesis
import pytest

# pytester forgets the modules that a run imported, and native ones cannot be imported twice.
import pytest_gpt.backends.ort.backend
import pytest_gpt.guard.cluster
import pytest_gpt.hooks.guarded  # noqa: F401

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's project, with a small model and four samples."""
    for name in ("CI", "GITHUB_ACTIONS", "PYTEST_ADDOPTS", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    return Project(pytester)
