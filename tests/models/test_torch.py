"""Modules on ONNX Runtime. These run without pytester, whose reset of the modules PyTorch does not survive."""

import importlib.util
import sys

import numpy as np
import onnx
import pytest

from pytest_gpt import Latency, Tolerance, load, tune
from pytest_gpt.guard.modes import TUNE

from support import ONE_THREAD, batch, parsed

torch = pytest.importorskip("torch")

NET = """
import torch

def activation(x):
    return torch.tanh(x)

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Dropout(0.5))
        self.options, self.checkpoint = {"gain": 1}, __file__
        self.head = torch.nn.Linear(32, 4)

    def forward(self, x, mask):
        hidden = activation(self.blocks(x)) * mask
        return {"logits": self.head(hidden), "hidden": hidden}
"""
X = batch(0)
COMMON = {"backend": "onnxruntime", "routes": ONE_THREAD, "tolerance": Tolerance("cos", 0.01), "latency": Latency(1.0)}


@pytest.fixture
def guard(lab):
    lab.declare(**COMMON, data={"x": X}, model=lambda: torch.nn.Sequential(torch.nn.Linear(32, 4)))
    return lab


def test_a_module_is_exported_judged_against_eager_and_watched_for_changes(guard, monkeypatch):
    def declare(name, source):
        (path := guard.path / f"{name}.py").write_text(source)
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])
        guard.declare(model=sys.modules[name].Net())

    declare("first_net", NET)
    data = [{"mask": torch.ones(rows, 1), "x": batch(0, rows).astype(float)} for rows in (1, 4)]
    routes = f"{ONE_THREAD} -precision:body=int8 -int8:reduce_range=on"
    assert 1e-9 < guard.pinned(data=data, groups={"body": "/blocks.0/*"}, routes=routes).loss < 0.01
    assert guard.keywords["model"].training
    assert not any(b"first_net" in content for path, content in guard.stored().items() if path.suffix == ".onnx")
    declare("moved_net", NET.replace("class Net", "# A comment.\nclass Net"))
    with guard.run().result.winner.load("engine") as engine:
        assert engine(x=batch(1, 3), mask=torch.ones(3, 1))["logits"].shape == (3, 4)
    declare("other_helper", NET.replace("torch.tanh(x)", "torch.tanh(x) if x.shape[0] == 1 else -x"))
    guard.run().fails("stale", "Net gives other outputs")
    declare("other_weights", NET.replace("manual_seed(0)", "manual_seed(1)"))
    guard.run().fails("stale", "model (Net) changed")


class Cell(torch.nn.Module):
    def forward(self, x, state, **more):
        return {"mean": x - x.mean(0), "state": x + state * more.get("gain", 1)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keywords",
    [
        {"data": [X]},
        {"model": {"file": "tanh.onnx", "module": torch.nn.Tanh()}, "routes": "-model=module"},
        {"model": lambda: torch.export.export(torch.nn.Tanh(), (torch.ones(8, 32),)).module()},
        {"model": lambda: torch.compile(Cell(), backend="eager"), "data": {"x": X, "state": 2.0, "gain": 3}},
    ],
    ids=["bare array", "variant", "exported", "compiled"],
)
def test_plain_modules_and_variants(guard, keywords):
    onnx.save(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Tanh (x) }"), guard.path / "tanh.onnx")
    guard.declare(**keywords)
    guard.run(TUNE).passes()


def test_a_wrapped_module_with_kwargs_and_names_that_clash(tmp_path):
    data = {"x": X, "state": X, "gain": X, "mean": X - X.mean(0)}
    with load(tune(**COMMON, model=torch.nn.DataParallel(Cell()), data=data).export(tmp_path / "out")) as engine:
        np.testing.assert_allclose(engine(x=X, state=X, gain=-X)["output_state"], X - X * X, atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "phrase"),
    [
        ({"groups": {"g": "0.weight"}}, "/0/Gemm"),
        ({"data": {"x": np.ones((1, 5))}}, "Sequential.forward() raised RuntimeError"),
        ({"model": lambda: torch.jit.trace(torch.nn.Tanh(), torch.ones(1))}, "TorchScript module cannot be exported"),
        ({"model": lambda: torch.nn.LazyLinear(4)}, "LazyLinear has lazy weights"),
    ],
)
def test_mistakes(guard, keywords, phrase):
    guard.declare(**keywords)
    guard.run(TUNE).fails("invalid", phrase)


def test_a_loop_that_fixes_a_length_is_told_of_the_axis(guard):
    class Scan(torch.nn.Module):
        def forward(self, x):
            return sum(x[step] for step in range(len(x)))

    guard.declare(model=Scan(), data=[batch(0, 3), batch(1, 4)])
    guard.run(TUNE).fails("invalid", "fixes an axis that varies")
