"""The example's top-k kernel: its own tests as a user would run them, and the host code around the kernel."""

import importlib
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from pytest_gpt import assert_topk, check_topk

try:
    import torch  # Here, because `project` unloads what a test imports, and PyTorch cannot be loaded twice.
except ImportError:
    torch = None

EXAMPLE = Path(__file__).parents[2] / "example_project"


@pytest.fixture
def routes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.delenv("GVR_DISABLE", raising=False)
    module = importlib.import_module("gvr.routes")
    module.switched_off.cache_clear()
    yield module
    module.switched_off.cache_clear()


@pytest.fixture
def topk(routes):
    pytest.importorskip("torch")
    return importlib.import_module("gvr.gpu").topk


def passed(project, *arguments):
    """How many of the example's tests ran, all of which must have passed."""
    shutil.copytree(EXAMPLE / "gvr", project.path / "gvr")
    run = project.run(*arguments, "-o", "pythonpath=.", "--junitxml=gvr.xml", subprocess=True)
    suite = ElementTree.parse(project.path / "gvr.xml").find("testsuite")
    assert [suite.get(outcome) for outcome in ("errors", "failures", "skipped")] == ["0"] * 3, run
    return int(suite.get("tests"))


def test_the_numpy_version_passes(project):
    assert passed(project, "gvr/tests/test_reference.py") > 200


@pytest.mark.skipif(torch is None or not torch.cuda.is_available(), reason="no CUDA device")
def test_the_cuda_kernel_passes(project):
    assert passed(project, "gvr/tests/test_gpu.py", "-k", "not k512 and not k1024 and not float16") > 200


def test_the_fallback_keeps_the_promises(topk):
    check_topk(topk, k=16, device="cpu", ties="lowest", max_width=512, max_rows=16, save_to=False)


def test_the_fallback_shares_lengths_between_rows(topk):
    scores, options = torch.randn(4, 9, dtype=torch.bfloat16), {"next_n": 2, "compress_ratio": 4}
    indices = topk(scores, 3, torch.tensor([8, -1], dtype=torch.int32), **options)
    assert_topk(scores, indices, lengths=[1, 2, 0, 0], ties="lowest")
    assert_topk(scores, topk(scores, 9, **options), lengths=[8, 9, 8, 9], ties="lowest")


def test_routes(routes, monkeypatch):
    assert routes.route(1024, 8192, 2048) is routes.DIRECT
    assert routes.route(132, 8193, 2048) is routes.HINTED
    assert routes.route(133, 262_144, 512) is routes.STREAMING
    assert routes.route(1, 262_145, 512) is None
    assert routes.route(1, 65_536, 2049) is None
    monkeypatch.setattr(routes, "FALLBACK", {(16, 65_536)})
    assert [routes.route(rows, 60_000, 512) for rows in (11, 12, 22, 23)] == [routes.HINTED, None, None, routes.HINTED]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "off"), [("1", True), (" True ", True), ("0", False), ("", False)])
def test_the_switch(routes, monkeypatch, value, off):
    monkeypatch.setenv("GVR_DISABLE", value)
    assert (routes.route(1, 65_536, 512) is None) == off


def test_an_unreadable_switch_warns_once_and_leaves_the_kernel_on(routes, monkeypatch):
    monkeypatch.setenv("GVR_DISABLE", "maybe")
    with pytest.warns(RuntimeWarning, match="GVR_DISABLE='maybe'.*Set it to 1 or 0") as caught:
        assert [routes.route(1, 65_536, 512) for _ in range(2)] == [routes.HINTED] * 2
    assert len(caught) == 1


def test_bad_arguments_are_named(topk):
    scores, indices = torch.zeros(2, 8), torch.zeros(2, 8, dtype=torch.int32)
    for error, words, change in [
        (TypeError, "gvr.reference.topk", {"scores": np.zeros((2, 8), np.float32)}),
        (ValueError, "scores must be float32", {"scores": scores.double()}),
        (ValueError, "k must be .* 8, not 9", {"k": 9}),
        (ValueError, "next_n=3 does not divide", {"next_n": 3}),
        (ValueError, "compress_ratio must be", {"compress_ratio": 0}),
        (TypeError, "lengths must be a tensor", {"lengths": [1, 2]}),
        (ValueError, "lengths must be int32", {"lengths": torch.tensor([1, 2])}),
        (ValueError, r"hint must be int32 of shape \(2, 4\)", {"hint": indices}),
        (ValueError, "out has the strides", {"out": indices[:, :4]}),
    ]:
        with pytest.raises(error, match=words):
            topk(**{"scores": scores, "k": 4} | change)
