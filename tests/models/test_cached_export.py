"""An export is paid for once, and never stands for a module that does something else."""

import importlib
import sys

import numpy as np
import pytest
import torch

from pytest_gpt.core.arrays import Span
from pytest_gpt.models.torch.model import TorchModel

MODULE = """
import torch
from cached_helper import is_long

class Net(torch.nn.Linear):
    def forward(self, x):
        is_over = is_long(x) or x.shape[0] > min(LONGEST, self._settings["longest"])
        return super().forward(x) * (2 if is_over else 3)
"""


@pytest.fixture
def is_fetched(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_GPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_net.py").write_text(MODULE)

    def is_fetched(limit=16, seed=0, a_global=16, an_attribute=16):
        (tmp_path / "cached_helper.py").write_text(f"def is_long(x):\n    return x.shape[0] > {limit}\n")
        for name in ("cached_net", "cached_helper"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        torch.manual_seed(seed)
        code = importlib.import_module("cached_net")
        net = code.Net(4, 4)
        code.LONGEST, net._settings = a_global, {"longest": an_attribute}
        model = TorchModel(net, tmp_path, {})
        example = {"x": np.ones((3, 4), "f")}
        outputs = list(model.signature(example).outputs)
        return model.export("pt2", example, {"x": Span([2, 4], [3, 4], [5, 4])}, outputs).is_from_cache

    return is_fetched


def test_other_weights_or_another_limit_of_a_branch_export_again(is_fetched):
    assert [is_fetched(), is_fetched()] == [False, True]
    assert [name for name in ("seed", "limit", "a_global", "an_attribute") if is_fetched(**{name: 12})] == []


def test_a_damaged_entry_is_replaced(is_fetched, tmp_path):
    is_fetched()
    (path,) = tmp_path.glob("cache/exports/*/model.pt2")
    path.write_bytes(b"torn")
    assert [is_fetched(), is_fetched()] == [False, True]


def test_a_cache_that_cannot_be_written_costs_only_time(is_fetched, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [is_fetched(), is_fetched()] == [False, False]
