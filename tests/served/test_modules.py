"""PyTorch models as people have them."""

import collections
import dataclasses

import numpy as np
import pytest

from pytest_gpt import GuardFailed, Part, Score, Tolerance, load, tune
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.nesting import Named
from pytest_gpt.data.state import State

from support import ONE_THREAD

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

from pytest_gpt.models.torch.model import TorchModel  # noqa: E402

X = np.random.default_rng(0).normal(size=(2, 4)).astype("f")
COMMON = {"tolerance": Tolerance("l1", 1e-4), "routes": ONE_THREAD, "backend": "onnxruntime"}
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: object


def module(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def signature(forward, **sample):
    return TorchModel(module(forward), None, {}).signature(sample)


@pytest.mark.parametrize(
    ("forward", "value", "inputs", "constant"),
    [
        (lambda self, x, a: x * a, 2.0, ["a"], None),
        (lambda self, x, a: torch.where(a, x, -x), True, ["a"], None),
        (lambda self, x, a: x * a.item(), 2, ["a"], None),
        (lambda self, x, a: x[a], 1, ["a"], None),
        (lambda self, x, a: x + a, [[1.0] * 4], ["a"], None),
        (lambda self, x, a: x + a[0], [X, X], ["a"], None),
        (lambda self, x, a: x if a else -x, True, [], "True"),
        (lambda self, x, a: x if a is True else -x, True, [], "True"),
        (lambda self, x, a: x if a + 1 > 2 else -x, 0.5, [], "0.5"),
        (lambda self, x, a: x.softmax(a), 1, [], "1"),
        (lambda self, x, a: x.sum(a), (0, 1), [], "['0', '1']"),
        (lambda self, x, a: x if a is None else x * a, None, [], "None"),
        (lambda self, x, a: getattr(x, a)(), "relu", [], "'relu'"),
        (lambda self, x, a: torch.cat([x, *a]) + torch.cat(a).sum(), [X, X], ["a_0", "a_1"], None),
        (lambda self, x, a: x + a["p"].left + a["q"].content, {"p": Pair(X, X), "q": Box(X)}, None, None),
    ],
)
def test_what_is_an_input_and_what_a_constant(forward, value, inputs, constant):
    found = signature(forward, x=X, a=value)
    assert list(found.inputs) == ["x", *(["a_p_left", "a_p_right", "a_q_content"] if inputs is None else inputs)]
    assert found.constants.get("a") == constant


def test_outputs_are_named_by_path():
    found = signature(lambda self, x: {"x": x, "a": [x, None, {"b": Pair(x, Box(x))}]}, x=X)
    assert list(found.outputs) == ["output_x", "a_0", "a_2_b_left", "a_2_b_right_content"]
    outputs = Named(dict.fromkeys(found.outputs, 1))
    assert ("a" in outputs, outputs.get("b"), outputs.get("a_0")) == (True, None, 1)
    assert (outputs["x"], outputs["a_2"]) == (1, {"b_left": 1, "b_right_content": 1})


def test_a_constant_must_be_the_same_in_every_sample():
    found = signature(lambda self, x, on=False: x if on else -x, x=X, on=True)
    for other in ({"on": False}, {}):
        with pytest.raises(Problem, match="exported with the constant True"):
            found.flat({"x": X, **other}, "sample 1")


def test_a_program_is_known_by_its_graph_and_its_weights():
    def digest(activation, seed=0):
        torch.manual_seed(seed)
        program = torch.export.export(torch.nn.Sequential(torch.nn.Linear(4, 4), activation), (torch.tensor(X),))
        return TorchModel(program, None, {}).fingerprint.sha256

    assert (
        digest(torch.nn.ELU(1)) == digest(torch.nn.ELU(1)) not in (digest(torch.nn.ELU(2)), digest(torch.nn.ELU(), 1))
    )


def test_a_program_with_a_convolution_that_has_two_names(tmp_path):
    layers = {"conv": torch.nn.Conv1d(4, 4, 1), "norm": torch.nn.BatchNorm1d(4)}
    images = X[..., None]
    program = torch.export.export(torch.nn.Sequential(collections.OrderedDict(layers)).eval(), (torch.tensor(images),))
    groups = {"own": "/conv/*"}
    routes = f"{ONE_THREAD} -precision:own=fp16"
    result = tune(
        **COMMON | {"routes": routes, "tolerance": Tolerance("l1", 0.01)}, model=program, data=images, groups=groups
    )
    assert result.loss > 1e-6
    assert any("the batch axis of" in warning for warning in result.warnings)


class Cache:
    def __init__(self, keys):
        self.keys, self.kind = keys, "growing"


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.key = torch.nn.Linear(4, 4)

    def forward(self, x, mask, cache=None, squash=False):
        keys = self.key(x) if cache is None else torch.cat([cache.keys, self.key(x)], 1)
        mixed = (keys * mask[..., None]).mean(1, keepdim=True)
        return {"next": mixed.tanh() if squash else mixed, "cache": Cache(keys)}


def generate(engine, sample):
    x, cache, length = sample["x"], None, sample["x"].shape[1]
    for step in range(4):
        out = engine(x=x, mask=np.ones((len(x), length + step)), cache=cache, squash=True)
        x, cache = out["next"], out["cache"]
    return {"x": x}


def test_a_cache_that_starts_empty_through_tune_export_and_load(tmp_path):
    data = [{"x": np.random.default_rng(0).normal(size=(rows, length, 4))} for rows, length in ((1, 5), (2, 3), (3, 2))]
    run = lambda engines, sample: generate(engines["decoder"], sample)  # noqa: E731
    folder = tune(**COMMON, parts={"decoder": Part(Decoder())}, run=run, data=data).export(tmp_path / "out")
    x = torch.tensor(data[1]["x"], dtype=torch.float32)
    expected = generate(lambda mask, **given: Decoder()(mask=torch.tensor(mask).float(), **given), {"x": x})["x"]
    with load(folder) as engines, load((folder / "decoder").rename(tmp_path / "alone")) as engine:
        for found in (run(engines, data[1]), generate(engine, data[1])):
            np.testing.assert_allclose(found["x"], expected.detach(), atol=1e-5)
        assert isinstance(engine(x=x, mask=np.ones((2, 3)))["cache"]["keys"], State)
        with pytest.raises(ValueError, match='"squash" is False, and the model is exported with the constant True'):
            engine(x=x, mask=np.ones((2, 3)), squash=False)


@pytest.mark.parametrize(
    ("forward", "calls", "phrase"),
    [
        (
            lambda self, x, on: x if on else -x,
            [{"on": True}, {"on": False}],
            '"on" is False, and the model is exported with the constant True',
        ),
        (lambda self, x, a=None: x if a is None else x * a, [{}, {"a": X}], "zeros or empty arrays there change"),
        (lambda self, x, a=0, b=0: x + a + b, [{"a": X}, {"b": X}], 'called with "b" at times'),
    ],
)
def test_calls_that_no_one_graph_serves_are_refused(forward, calls, phrase):
    def run(engine, sample):
        return {"y": sum(engine(x=sample["x"], **call)["output"] for call in calls)}

    with pytest.raises(ValueError, match=phrase):
        tune(**COMMON, model=module(forward), run=run, data={"x": X})


def test_text_for_a_score_is_not_swallowed_by_kwargs():
    def on(outputs, sample):
        return [f"{sample['note']} {row}" for row in outputs["output"].argmax(-1)]

    data = [{"x": np.roll(X, shift, 1), "note": f"n{shift}"} for shift in range(4)]
    score = Score(lambda truth, predicted: np.mean(np.equal(truth, predicted)), on=on, limit=1)
    assert tune(**COMMON | {"tolerance": score}, model=module(lambda self, x, **rest: x * 2), data=data).scores


def test_a_failed_export_names_the_module_and_the_ways_out():
    net = torch.nn.Sequential(torch.nn.Identity(), module(lambda self, x: x if x.sum() > 0 else -x))
    net.config = type("Config", (), {"_attn_implementation": "sdpa"})
    with pytest.raises((ValueError, GuardFailed), match=r'(?s)in 1 \(Net\).*torch\.cond.*attn_implementation="eager"'):
        tune(**COMMON, model=net, data=X)


def test_the_batch_is_free_though_all_samples_have_two_rows(tmp_path):
    result = tune(**COMMON, model=module(lambda self, x: x * 2), data=X)
    assert not [warning for warning in result.warnings if "batch axis" in warning]
    with load(result.export(tmp_path / "deploy")) as engine:
        assert [len(engine(x=np.ones((rows, 4), "f"))["output"]) for rows in (1, 5)] == [1, 5]


def test_a_module_in_bf16_runs_where_the_runtime_has_none():
    torch.manual_seed(0)
    assert (
        tune(**COMMON | {"tolerance": Tolerance("cos", 1e-3)}, model=torch.nn.Linear(4, 4).bfloat16(), data=X).loss
        < 1e-3
    )


def test_a_cache_is_reordered_and_passed_to_another_part():
    def step(self, x, cache=None):
        seen = x if cache is None else x + cache.left
        return {"y": seen * 2, "cache": Pair(seen, x)}

    def run(engines, sample):
        cache = engines["first"](x=sample["x"])["cache"]
        return {"y": engines["later"](x=sample["x"], cache={name: array[[1, 0]] for name, array in cache.items()})["y"]}

    net = module(step)
    assert tune(**COMMON, parts={"first": net, "later": net}, run=run, data={"x": X}).loss < 1e-6
