"""The pretrained examples that no guide resembles, unchanged, on tiny models of the same classes."""

import importlib.util
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_the_examples_for_text_pin(project, monkeypatch):
    if not all(map(importlib.util.find_spec, ("transformers", "sklearn", "pandas", "onnxscript"))):
        pytest.skip("the examples' requirements are not installed")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(HERE.parents[1] / "example_project/pretrained", project.path / "pretrained")
    shutil.copy(HERE / "tiny_models.py", project.path / "pretrained/conftest.py")
    flags = ["--trt-update", "--trt-budget=0.01", "--trt-accept-only=inconclusive"]
    flags += [f"--ignore=pretrained/test_{name}.py" for name in ("minilm", "chat", "speech", "translation")]
    own_loop, sentiment = project.run("pretrained", *flags, subprocess=True).passes(count=2).guards
    assert list(own_loop["budgets"]) == ["later tokens"]
    assert sentiment["scores"][0]["score"] > 0.9
    assert sentiment["throughput"]["per_second"] > 5
