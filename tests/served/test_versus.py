"""The race against what a team serves today, on ONNX Runtime."""

import hashlib
import sys
import threading
import time

import onnx
import pytest

from pytest_gpt import Tolerance, tune
from pytest_gpt.backends import cpu

from support import batch, mlp

DATA = [{"x": batch(seed)} for seed in range(3)]
ONE_THREAD = "-ort:intra_op_num_threads=1"


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield torch
    torch.set_num_threads(before)


def tuned(model, **keywords):
    return tune(model=model, **{"data": DATA, "tolerance": Tolerance("l1", 0.01), "backend": "onnxruntime", **keywords})


def test_a_given_function(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    result = tuned(tmp_path / "model.onnx", versus=lambda sample: time.sleep(0.03))
    assert result.versus_ms >= 30 > result.served_ms
    assert result.versus_speedup > 2
    with pytest.raises(AssertionError, match="slower: served, the engine takes"):
        tuned(tmp_path / "model.onnx", versus=len)


def test_an_onnx_file_runs_on_the_engines_threads(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    result = tuned(tmp_path / "model.onnx", routes=ONE_THREAD)
    assert result.versus_speedup == 1
    assert "the source model on onnxruntime with 1 thread" in str(result)


def test_a_loop_runs_around_its_sources_and_leaves_pytorch_as_it_was(torch, tmp_path):
    seen = set()

    class Step(torch.nn.Linear):
        def forward(self, x):
            if not torch.compiler.is_compiling() and torch.get_num_threads() == 1:
                seen.add((self.training, torch.is_grad_enabled()))
                time.sleep(0.01)
            return {"next": super().forward(x).tanh()}

    def run(engines, sample):
        x = engines["first"](x=sample["x"])["y"]
        for _ in range(3):
            x = engines["step"](x=x)["next"]
        return {"last": x}

    onnx.save(mlp(), tmp_path / "model.onnx")
    torch.manual_seed(0)
    width = mlp().graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    step = Step(width, width)
    result = tuned(None, parts={"first": tmp_path / "model.onnx", "step": step}, run=run, routes=ONE_THREAD)
    assert result.versus_ms >= 30
    assert "in PyTorch with 1 thread and the source model on onnxruntime with 1 thread" in str(result)
    assert (seen, step.training, torch.get_num_threads()) == ({(False, False)}, True, 3)


def test_a_module_that_fails_in_the_race_costs_only_the_figure(torch):
    class Fussy(torch.nn.Linear):
        def forward(self, x):
            assert torch.compiler.is_compiling() or torch.get_num_threads() > 1
            return super().forward(x)

    result = tuned(Fussy(DATA[0]["x"].shape[1], 8), routes=ONE_THREAD)
    assert (result.versus_ms, torch.get_num_threads()) == (None, 3)
    assert "the source model was not raced" in str(result)


def test_a_module_is_copied_to_another_device_and_not_moved(torch):
    from pytest_gpt.models.torch.serving import moved_to

    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    module[2].weight, module.table = module[0].weight, torch.ones(2)
    moved = moved_to(module, "meta")
    assert moved[2].weight is moved[0].weight
    for one, device in ((moved, "meta"), (module, "cpu")):
        assert {tensor.device.type for tensor in (*one.state_dict().values(), one.table)} == {device}
    assert moved_to(module, "cpu") is module


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which threads run")
def test_a_turn_waits_for_threads_that_still_run():
    busy = threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 1_000_000))  # It frees the GIL.
    start = time.monotonic()
    busy.start()
    time.sleep(0.02)
    cpu.wait_until_idle(seconds=60)
    waited = time.monotonic() - start
    busy.join()
    assert waited > (time.monotonic() - start) / 2
