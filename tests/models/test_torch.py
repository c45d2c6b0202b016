"""These run pytest in a process of its own, since PyTorch does not survive pytester's reset of the modules."""

import importlib.util
import shutil

import pytest

from support import ONE_THREAD, parsed

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="PyTorch is not installed")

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

net = Net()
data = [{"mask": torch.ones(rows, 1), "x": support.batch(0, rows).astype(float)} for rows in (1, 4)]
"""


def test_a_module_is_exported_judged_against_eager_and_watched_for_changes(project, tmp_path):
    def declare(prelude):
        project.declare(
            """
            assert net.training
            assert trt_engine(x=support.batch(1, 3), mask=torch.ones(3, 1))["logits"].shape == (3, 4)
            """,
            prelude,
            model="net",
            data="data",
            groups='{"body": "/blocks.0/*"}',
            routes=repr(f"{ONE_THREAD} -precision:body=int8 -int8:reduce_range=on"),
        )

    declare(NET)
    assert 1e-9 < project.run("--trt-update", subprocess=True).passes().guard["loss"] < 0.01
    assert not any(b"test_guard.py" in content for path, content in project.stored().items() if path.suffix == ".onnx")
    declare(NET.replace("class Net", "# A comment.\nclass Net"))
    moved = shutil.copytree(project.path, tmp_path / "moved")
    project.run(str(moved), subprocess=True).passes()
    declare(NET.replace("torch.tanh(x)", "torch.tanh(x) if x.shape[0] == 1 else -x"))
    project.run(subprocess=True).fails("stale", "Net gives other outputs")
    declare(NET.replace("manual_seed(0)", "manual_seed(1)"))
    project.run(subprocess=True).fails("stale", "model (Net) changed")


def test_plain_modules_variants_and_mistakes(project):
    project.source(f"""
        import torch
        pytestmark = {project.marker(model="lambda: torch.nn.Sequential(torch.nn.Linear(32, 4))")}

        class Branching(torch.nn.Module):
            def forward(self, x):
                return x if x.sum().item() > 0 else -x

        def test_a_lone_input_takes_any_name(trt_engine):
            assert list(trt_engine(x=support.batch(0))) == ["output"]

        @pytest.mark.trt_tune(model={{"file": "tanh.onnx", "module": torch.nn.Tanh()}}, routes="-model=module")
        def test_b_variant(): pass

        @pytest.mark.trt_tune(groups={{"g": "0.weight"}})
        def test_c_module_name(): pass

        @pytest.mark.trt_tune(model=Branching())
        def test_d_no_export(): pass

        @pytest.mark.trt_tune(data={{"x": np.ones((1, 5))}})
        def test_e_wrong_width(): pass

        @pytest.mark.trt_tune(data=[support.batch(0)])
        def test_f_bare_array(): pass

        @pytest.mark.trt_tune(model=lambda: torch.jit.trace(torch.nn.Tanh(), torch.ones(1)))
        def test_g_traced(): pass

        @pytest.mark.trt_tune(model=torch.nn.LazyLinear(4))
        def test_h_lazy(): pass

        @pytest.mark.trt_tune(model=lambda: torch.export.export(torch.nn.Tanh(), (torch.ones(8, 32),)).module())
        def test_i_exported(): pass

        class Cell(torch.nn.Module):
            def forward(self, x, state, **more):
                return {{"mean": x - x.mean(0), "state": x + state * more.get("gain", 1)}}

        x = support.batch(0)
        with_state = {{"x": x, "state": x, "gain": x, "mean": x - x.mean(0)}}

        @pytest.mark.trt_tune(model=torch.nn.DataParallel(Cell()), data=with_state)
        def test_j_wrapped_with_kwargs_and_names_that_clash(trt_engine):
            np.testing.assert_allclose(trt_engine(x=x, state=x, gain=-x)["output_state"], x - x * x, atol=1e-5)

        @pytest.mark.trt_tune(model=torch.compile(Cell(), backend="eager"), data={{"x": x, "state": 2.0, "gain": 3}})
        def test_k_compiled_with_numbers(): pass
    """)
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] y) { y = Tanh (x) }"), "tanh.onnx")
    run = project.run("--trt-update", "-W", "error", "--show-capture=no", subprocess=True)
    run.says("/0/Gemm", "Branching cannot be exported to ONNX", "Sequential.forward() raised RuntimeError")
    run.says(
        "TorchScript module cannot be exported", "LazyLinear has lazy weights", "in forward (Branching)", "torch.cond"
    )
    assert [guard["verdict"] == "ok" for guard in run.guards] == [letter in "abfijk" for letter in "abcdefghijk"]
