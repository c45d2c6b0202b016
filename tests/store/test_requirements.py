"""An export's `requirements.txt` is all that `load()` needs."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_gpt.backends import registry
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.platform import Platform
from pytest_gpt.serving.exportable import Exportable, requirements
from pytest_gpt.store import export

EXPORTS = Path(__file__).parents[1] / "released/format_2/exports"
SERVICE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # An import of any of these now fails.
import numpy, pytest_gpt
with pytest_gpt.load(sys.argv[1]) as engine:
    print(engine(x=numpy.ones((4, 16), "float32"))["y"].shape)
try:
    pytest_gpt.load("absent")
except ValueError as error:
    print(error)
from pytest_gpt import cli
sys.exit(cli.main(['list']))
"""


def packages(text):
    return [line for line in text.splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(("name", "runtime"), [("int8", "onnxruntime"), ("openvino", "openvino")])
def test_a_service_needs_neither_pytest_nor_onnx(tmp_path, name, runtime):
    pytest.importorskip(runtime)
    pin, paths = export.read(EXPORTS / name)
    Exportable(pin, Engine.of(paths), {}).write(tmp_path)
    listed = packages((tmp_path / "requirements.txt").read_text())
    assert listed == ["filelock>=3.13", "numpy>=1.26", pin.matched.platform.runtime.replace(" ", "==")]
    others = {"pytest", "_pytest", "onnx", "cloudpickle", "junit_xml", "ml_dtypes", "torch", "onnxruntime"} - {runtime}
    done = subprocess.run(
        [sys.executable, "-c", SERVICE, tmp_path, *others], capture_output=True, text=True, check=False
    )
    assert done.stdout.startswith("(4, 16)\nabsent does not exist"), done.stderr
    assert done.stderr.endswith("is installed with its dependencies.\n")


def test_our_own_needs_are_those_of_the_package():
    pin = export.read_pin(EXPORTS / "int8")
    outline = replace(pin.outlines["default"], inputs=["bfloat16[?,16] x"])
    *own, _ = packages(requirements(replace(pin, outlines={"default": outline})))
    declared = re.findall(r'"(.*)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert "ml_dtypes>=0.5" in own
    assert set(own) <= set(declared)


@pytest.mark.parametrize(
    ("backend", "runtime", "first"),
    [
        ("tensorrt", "tensorrt 10.13.0.35 for CUDA 12", "tensorrt_cu12==10.13.0.35"),
        ("tensorrt", "tensorrt_rtx 1.7.1.116", "tensorrt_rtx==1.7.1.116"),
        ("inductor-cuda", "torch 2.9.0+cu128", "torch==2.9.0+cu128"),
    ],
)
def test_the_runtime_is_the_pin_s_even_where_it_is_not_installed(backend, runtime, first):
    lines = registry.requirements(Platform(backend, "target", runtime, "device"))
    assert lines[0] == first
    assert any(line.startswith("cuda-bindings") for line in lines) == (backend == "tensorrt")


@pytest.mark.parametrize(
    ("runtime", "driver", "bindings"),
    [
        ("tensorrt 11.4 for CUDA 13", "580.65 (CUDA 13.0)", "cuda-bindings>=12.8"),
        ("tensorrt 11.4 for CUDA 12", "580.65 (CUDA 13.0)", "cuda-bindings>=12.8,<13"),
        ("tensorrt 10.3.0", "unknown (CUDA 12.6)", "cuda-bindings>=12.8,<13"),
    ],
)
def test_cuda_12_gets_its_own_bindings(runtime, driver, bindings):
    assert bindings in registry.requirements(Platform("tensorrt", "target", runtime, "device", driver))
