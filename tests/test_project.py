"""The layout and the example, as the docs describe them."""

import ast
import shutil
from pathlib import Path

import pytest

import pytest_gpt

ROOT = Path(__file__).parents[1]
LAYERS = [["plugin"], ["hooks", "cli"], ["report"], ["guard"], ["topk"], ["backends"], ["inputs", "store"], ["core"]]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_down_the_layers_and_only_the_top_two_know_pytest():
    package = ROOT / "pytest_gpt"
    upward = []
    for path in package.rglob("*.py"):
        depth = DEPTH.get(path.relative_to(package).parts[0].removesuffix(".py"), 0)
        for name in imports(path):
            top, layer, *_ = [*name.split("."), ""]
            if (top == "pytest_gpt" and DEPTH.get(layer, depth) < depth) or (
                top in ("pytest", "_pytest") and depth > 1
            ):
                upward.append((path.name, name))
    assert upward == []


def test_every_export_resolves():
    assert all(getattr(pytest_gpt, name).__doc__ for name in pytest_gpt.__all__)


def test_the_classifier_example_refuses_all_int8_and_passes_a_mix(project):
    pytest.importorskip("sklearn")
    ignored = shutil.ignore_patterns("models", "trt_pins", ".*")
    shutil.copytree(ROOT / "example_project", project.path / "example", ignore=ignored)
    trials = project.run("example/tests/test_classifier.py", "--trt-update", subprocess=True).passes().guard["trials"]
    assert [trial["status"] for trial in trials] == ["ok"] * 8 + ["inaccurate"] * 8
