"""An engine of a module takes the shapes for which its export is valid, and no others."""

import json
from pathlib import Path

import numpy as np
import pytest

from pytest_gpt import Part, Tolerance, load, tune
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.conditions import Condition
from pytest_gpt.models.source import PT2
from pytest_gpt.store import pin_json

from support import ONE_THREAD, parsed

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from pytest_gpt.core.arrays import Span  # noqa: E402
from pytest_gpt.models.torch.model import TorchModel  # noqa: E402

COMMON = {"tolerance": Tolerance("lInf", 1e-4), "routes": ONE_THREAD, "backend": "onnxruntime"}


def module(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def x(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def truncating(self, x):
    return x[:, :16].sum(1) if x.shape[1] > 16 else x.sum(1)


@pytest.mark.parametrize(
    ("forward", "lengths", "served", "refused"),
    [
        (truncating, (4, 12), [(40, 16), (1, 2), (2, 1), (1, 1)], [(2, 17), (0, 4), (2, 0)]),
        (lambda self, x: -x if x.shape[1] % 4 else x * 2, (4, 12), [(9, 400)], [(2, 6), (2, 1)]),
        (lambda self, x: x * 2 if x.numel() < 100 else -x, (4, 12), [(9, 11)], [(10, 10)]),
        (lambda self, x: -x if x.shape[0] == 1 else x * 2, (4, 12), [(9, 1)], [(1, 4)]),
        (lambda self, x: -x if x.numel() == 1 else x * 2, (4, 12), [(9, 1), (1, 9)], [(1, 1)]),
        (lambda self, x: x * 2 if x.shape[1] > 8 else x + x, (4, 12), [(2, 4), (2, 7), (2, 99)], [(2, 3)]),
        (lambda self, x: x * 2, (4, 4), [(9, 4)], [(2, 5)]),
    ],
    ids=["a limit", "a multiple", "a product", "one row", "one element", "both branches checked", "a fixed axis"],
)
def test_load_takes_what_the_export_is_valid_for(tmp_path, forward, lengths, served, refused):
    net, data = module(forward), [x(rows, length) for rows, length in zip((2, 3), lengths, strict=True)]
    with load(tune(**COMMON, model=net, data=data).export(tmp_path / "out")) as engine:
        for shape in served * 2:
            np.testing.assert_allclose(engine(x=x(*shape))["output"], net(torch.tensor(x(*shape))), atol=1e-5)
        for shape in refused * 2:
            with pytest.raises(ValueError, match=rf'input "x" has shape \({shape[0]}, {shape[1]}\)'):
                engine(x=x(*shape))


def test_a_convolutional_network_takes_any_batch(tmp_path):
    class Residual(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.convolve = torch.nn.Conv2d(3, 3, 3, padding=1, bias=False)

        def forward(self, x):
            return x + self.convolve(x).relu()

    net = torch.nn.Sequential(Residual(), torch.nn.BatchNorm2d(3), torch.nn.MaxPool2d(2), Residual())
    with load(tune(**COMMON, model=net, data=[x(2, 3, 8, 8), x(3, 3, 12, 10)]).export(tmp_path / "out")) as engine:
        assert [len(engine(input=x(rows, 3, 64, 48))["output"]) for rows in (1, 64)] == [1, 64]


def test_a_part_has_the_range_of_the_variant_that_won_and_it_is_sealed(tmp_path):
    def run(engines, sample):
        return engines["pool"](x=sample["x"])

    variants = {"plain": module(lambda self, x: x.sum(1)), "short": module(truncating)}
    parts = {"pool": Part(variants, routes=f"{ONE_THREAD} -model=short")}
    keywords = {"tolerance": COMMON["tolerance"], "backend": "onnxruntime", "data": [{"x": x(2, n)} for n in (4, 12)]}
    folder = tune(**keywords, parts=parts, run=run).export(tmp_path / "out")
    with load(folder) as engines, load(folder / "pool") as alone:
        for engine in (engines["pool"], alone):
            with pytest.raises(ValueError, match="<= 16"):
                engine(x=x(2, 17))
    edited = json.dumps(json.loads((folder / "pin.json").read_text())).replace("<= 16", "<= 99")
    with pytest.raises(Problem, match="do not match their seal"):
        pin_json.decode(edited.encode(), "pin.json")


def test_the_engine_in_a_tests_body_has_the_pins_range(lab):
    lab.pinned(**COMMON, model=module(truncating), data=[x(2, 4), x(3, 12)])
    with lab.run().result.winner.load("trt_engine") as engine:
        assert engine(x=x(9, 16))["output"].shape == (9,)
        with pytest.raises(ValueError, match="<= 16"):
            engine(x=x(2, 17))


@pytest.mark.filterwarnings("ignore:The engine in")
@pytest.mark.parametrize(("project", "shape"), [("format_1_all_kinds", (2, 32)), ("format_2", (3, 4, 16))])
def test_an_earlier_releases_export_takes_the_shapes_that_it_was_checked_on(project, shape):
    with load(Path(__file__).parents[1] / "released" / project / "exports" / "module") as engine:
        assert len(engine(x=x(*shape))["output"]) == shape[0]
        with pytest.raises(ValueError, match="An earlier release pinned it"):
            engine(x=x(9, *shape[1:]))


def test_a_program_for_inductor_relates_its_axes_too(tmp_path):
    model = TorchModel(module(lambda self, x, y: torch.cat([x, x]) + y), tmp_path, {})
    example, spans = {"x": x(3), "y": x(6)}, {"x": Span([2], [3], [3]), "y": Span([4], [6], [6])}
    model.export(PT2, example, spans, ["output"])
    conditions = model.conditions(PT2, example, spans, [{"x": (2,), "y": (4,)}, {"x": (3,), "y": (6,)}])
    valid = [n for n in range(30) if all(Condition(text).holds({"x": (9,), "y": (n,)}) for text in conditions)]
    assert valid == [18]


def test_a_model_proto_that_states_no_output_shape_is_not_held_to_its_samples(tmp_path):
    model = parsed("g (float[n, 4] a) => (float[n, 4] y) { y = Neg (a) }")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with load(tune(**COMMON, model=model, data={"a": x(2, 4)}).export(tmp_path / "out")) as engine:
        assert engine(a=x(5, 4))["y"].shape == (5, 4)


def test_a_shape_that_the_runtime_refuses_is_a_value_error(tmp_path):
    model = parsed("g (float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add (a, b) }")
    folder = tune(**COMMON, model=model, data={"a": x(2, 4), "b": x(2, 4)}).export(tmp_path / "out")
    with load(folder) as engine, pytest.raises(ValueError, match=r'"a" of shape \(2, 4\), "b" of shape \(3, 4\)'):
        engine(a=x(2, 4), b=x(3, 4))


@pytest.mark.parametrize("text", ["open('f')", "().__class__", "size(size('x', 0), 0)", "'a' * 9", "1 +"])
def test_a_condition_is_only_arithmetic(text):
    with pytest.raises(ValueError, match="is not a condition"):
        Condition(text)
