"""The layout and the example, as the docs describe them."""

import ast
import graphlib
import importlib.util
import re
import shutil
from pathlib import Path

import pytest

import pytest_gpt
from pytest_gpt.backends import registry

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pytest_gpt"
LAYERS = [
    ["__init__", "__main__", "plugin", "hooks", "cli", "api", "testing"],
    ["report"],
    ["guard"],
    ["explain"],
    ["search"],
    ["measure"],
    ["workloads"],
    ["worker"],
    ["topk"],
    ["serving"],
    ["backends"],
    ["models"],
    ["data", "store"],
    ["limits"],
    ["core"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
BACKEND_FOLDERS = {
    "tensorrt": "trt",
    "onnxruntime": "ort",
    "openvino": "openvino",
    "inductor-cpu": "inductor",
    "inductor-cuda": "inductor",
}


def depth_of(file):
    return DEPTH[file.partition("/")[0].removesuffix(".py")]


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(file):
    return [
        name.split(".")[1:] for name in imports(ast.walk(ast.parse(SOURCES[file]))) if name.startswith("pytest_gpt.")
    ]


def test_imports_run_down_the_layers():
    assert [(file, name) for file in SOURCES for name in ours(file) if DEPTH.get(name[0], 99) < depth_of(file)] == []


def test_no_files_import_each_other():
    """Not even through others, nor inside a function."""

    def file_of(name):
        stems = ["/".join(name[:length]) for length in range(len(name), 0, -1)]
        return next((f"{stem}.py" for stem in stems if f"{stem}.py" in SOURCES), None)

    imported = {file: set(map(file_of, ours(file))) - {None} for file in SOURCES}
    assert set(graphlib.TopologicalSorter(imported).static_order()) == SOURCES.keys()


def test_only_workloads_know_their_kinds():
    knowing = {
        file.partition("/")[0]
        for file in SOURCES
        for name in ours(file)
        if name[:2] in (["workloads", "loop"], ["workloads", "one_call"])
    }
    assert knowing == {"workloads"}


def test_top_k_needs_no_backend_and_openvino_only_the_public_class():
    assert not {name[0] for file in SOURCES if file.startswith("topk/") for name in ours(file)} & {"backends", "models"}
    own = {file for file in SOURCES if file.startswith("backends/openvino/")}
    own -= {"backends/openvino/precision.py", "backends/openvino/onnx_engine.py"}
    used = [name for file in own for name in ours(file)]
    assert {name[0] for name in used if name[:2] != ["backends", "openvino"]} == {"Backend"}


def test_only_the_ways_in_for_pytest_import_it():
    knowing = {
        file.partition("/")[0]
        for file, source in SOURCES.items()
        if any(re.match(r"_?pytest\b", name) for name in imports(ast.walk(ast.parse(source))))
    }
    assert knowing == {"plugin.py", "hooks", "testing.py"}


def test_no_flag_of_pytest_is_spelled_below_the_reports():
    assert [file for file, source in SOURCES.items() if depth_of(file) > DEPTH["report"] and "--trt-" in source] == []


@pytest.mark.parametrize(("backend", "folder"), BACKEND_FOLDERS.items())
def test_a_backend_is_named_only_in_its_folder_and_the_registry(backend, folder):
    """The precision rewrites calibrate with ONNX Runtime as a library, for every backend."""
    assert BACKEND_FOLDERS.keys() == registry.OURS.keys()
    naming = {file for file, source in SOURCES.items() if re.search(rf"{backend}|backends\.{folder}\b", source)}
    naming -= {"backends/ort/backend.py", "models/onnx/precision/calibration.py"}
    assert {file for file in naming if not file.startswith(f"backends/{folder}/")} == {"backends/registry.py"}


def test_every_export_resolves():
    assert all(getattr(pytest_gpt, name).__doc__ for name in pytest_gpt.__all__)


def test_the_classifier_example_refuses_all_int8_and_passes_a_mix(project):
    if not importlib.util.find_spec("sklearn"):
        pytest.skip("scikit-learn is not installed")
    ignored = shutil.ignore_patterns("models", "trt_pins", ".*")
    shutil.copytree(ROOT / "example_project", project.path / "example", ignore=ignored)
    trials = project.run("example/tests/test_classifier.py", "--trt-update", subprocess=True).passes().guard["trials"]
    assert [trial["status"] for trial in trials] == ["ok"] * 8 + ["inaccurate"] * 8
