"""What a user is told when TensorRT does not fit the machine. TensorRT and the driver are doubles."""

import enum
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.trt import library

Severity = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


def double(name="tensorrt", version="11.4.0"):
    logger = type("ILogger", (), {"Severity": Severity})
    return library.Library(MagicMock(__name__=name, __version__=version, ILogger=logger))


def test_a_folder_with_the_librarys_name_is_not_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "MODULES", ("just_a_folder", "a_package"))
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in library.MODULES:
        (tmp_path / name).mkdir()
    (tmp_path / "a_package/__init__.py").touch()
    assert library.installed() == "a_package"


def test_the_fatal_error_leads_those_of_skipped_tactics():
    installed = double()
    for text in [*(f"Skipping tactic {number}" for number in range(6)), "No implementation for /head/Conv"]:
        installed.logger.log(Severity.ERROR, text)
    assert str(installed.failure("No engine")).startswith("No engine: No implementation for /head/Conv; Skipping")


@pytest.mark.parametrize(("name", "extra"), [("tensorrt", "tensorrt-cu12"), ("tensorrt_rtx", "tensorrt-rtx-cu12")])
def test_a_build_that_is_newer_than_the_driver_gives_its_cause_and_the_extra(name, extra, tmp_path):
    def null_pointer(logger):
        logger.log(Severity.ERROR, "CUDA initialization failure with error: 35.")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    installed = double(name)
    installed.trt.Builder = installed.trt.Runtime = null_pointer
    for start in (installed.builder, lambda: installed.load(tmp_path / "a.engine")):
        with pytest.raises(Unavailable, match=rf"with error: 35\. .* driver 580.*\[{extra}\]"):
            start()


@pytest.mark.parametrize(
    ("name", "version", "takes"),
    [("tensorrt_rtx", "1.4.0.76", False), ("tensorrt_rtx", "1.7.1.116", True), ("tensorrt", "11.4.0.106", True)],
)
def test_only_one_release_gets_its_scales_in_fp32(name, version, takes):
    assert double(name, version).takes_fp16_scales == takes


@pytest.mark.parametrize(
    ("bindings", "driver", "fits"), [("13.5.1", 12060, False), ("12.9.4", 12060, True), ("13.5.1", 12080, True)]
)
def test_bindings_that_cannot_time_a_call_are_refused_at_once(monkeypatch, bindings, driver, fits):
    pytest.importorskip("cuda.bindings")
    pytest.importorskip("pynvml")
    from pytest_gpt.backends.trt import cuda

    identity = SimpleNamespace(bytes=bytes(16))
    answers = {"cuDriverGetVersion": driver, "cuDeviceGetName": b"Orin\0"}
    answers |= {"cuDeviceGetUuid": identity, "cuDeviceGetUuid_v2": identity}
    monkeypatch.setattr(cuda, "call", lambda name, *arguments: answers.get(name, 0))
    monkeypatch.setattr(cuda, "activate", lambda: None)
    monkeypatch.setattr(cuda.bindings, "__version__", bindings)
    if fits:
        assert cuda.gpu().name == "Orin"
    else:
        with pytest.raises(Unavailable, match=r'CUDA 12\.6; pip install "cuda-bindings<13"'):
            cuda.gpu()
